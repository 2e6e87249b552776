// Runs a CUDA kernel on one CPU core, block after block, and stops at the first thing that is undefined on a GPU.
// The parts are in runtime/. This file has the ways in: for cpu.py, for the kernel's own calls, and for the checks
// that g++ compiles into it.

#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#define STANDIN_FIXED
#include "runtime.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
unsigned standin::lane;
alignas(1024) char standin::dynamic_shared[228 * 1024];

namespace {

#include "runtime/state.h"
#include "runtime/races.h"
#include "runtime/junk.h"
#include "runtime/fibers.h"
#include "runtime/memory.h"
#include "runtime/blocks.h"
#include "runtime/signals.h"

// Finds the kernel's library in memory. Its thread-local variables are the kernel's __shared__ ones.
int find_library(dl_phdr_info* found, size_t, void*) {
    library = {found->dlpi_addr, 0, 0, 0, (size_t)found->dlpi_tls_data};
    for (const auto* segment = found->dlpi_phdr; segment < found->dlpi_phdr + found->dlpi_phnum; segment++) {
        if (segment->p_type != PT_LOAD) continue;
        library.bytes = segment->p_vaddr + segment->p_memsz;
        if (!(segment->p_flags & PF_X)) continue;
        library.code = library.base + segment->p_vaddr;
        library.code_bytes = segment->p_memsz;
    }
    return (size_t)launch->run_thread - library.code < library.code_bytes;
}

void meet(standin::Meeting meeting, unsigned mask, Site site, unsigned source = 0, unsigned bytes = 0) {
    if (!(mask >> standin::lane & 1)) fail({"left out", party(*current, site, mask)});
    current->meeting = meeting;
    current->mask = mask;
    current->waits_at = site;
    current->source = source;
    current->bytes = bytes;
    pause(AT_MEETING);
}

}  // namespace

// ---- For cpu.py ----

extern "C" void standin_launch(Launch* request) {
    launch = request;
    gridDim = launch->grid;
    blockDim = launch->block;
    thread_count = blockDim.x * blockDim.y * blockDim.z;
    launch->run_thread(nullptr);  // Calls `describe`.
    if (!launch->fault.name) {
        catch_signals();
        run_grid();
        restore_signals();
    }
    forget_memory();
    fflush(stdout);
}

// ---- For the kernel ----

void standin::describe(const void* kernel, unsigned long long read_only, const char* const* pads,
                       const char* const* pads_end) {
    dl_iterate_phdr(find_library, nullptr);
    map_memory(read_only);
#ifdef __x86_64__
    constexpr long NO_OP_BYTES = 1;
#else
    constexpr long NO_OP_BYTES = 4;
#endif
    for (; pads < pads_end; pads++) {
        long bytes = (const char*)kernel - *pads, bound = bytes / NO_OP_BYTES;
        bool is_its_pad = bytes > 0 && !memcmp(*pads, *pads + NO_OP_BYTES, bytes - NO_OP_BYTES);
        if (is_its_pad && thread_count > bound)
            launch->fault = {"bounds", {0, 0, site_of((char*)kernel + 4)}, {}, bound};
    }
}

int standin::barrier(bool vote) {
    current->waits_at = CALLER;
    current->value = vote;
    pause(AT_BARRIER);
    return barrier_votes;
}

void standin::sync_warp(unsigned mask) { meet(SYNC, mask, CALLER); }

unsigned long long standin::shuffle_bits(Meeting kind, unsigned mask, unsigned long long value, unsigned source,
                                         int width) {
    if (width < 1 || width > WARP || width & (width - 1)) fail("width", CALLER, width);
    current->value = value;
    meet(kind, mask, CALLER, source);
    if (current->present >> source & 1) return current->result;
    return 0x0101010101010101ull * read_junk("absent lane", CALLER, mask, source, 0);
}

unsigned char standin::unset_byte(const char* name) {
    unsigned char byte = read_junk("unset local", CALLER, 0, 0, 0);
    if (junk.reads == junk.altered) snprintf(junk.last_altered.text, sizeof junk.last_altered.text, "%s", name);
    return byte;
}

unsigned standin::ballot(unsigned mask, bool vote) {
    current->value = vote;
    meet(VOTE, mask, CALLER);
    return current->result;
}

unsigned standin::exchange(unsigned mask, const void* mine, unsigned bytes, void* all) {
    current->mine = mine;
    current->all = all;
    meet(EXCHANGE, mask, CALLER, 0, bytes);
    return current->present;
}

unsigned standin::active_lanes() {
    current->waits_at = CALLER;
    pause(AT_ACTIVEMASK);
    return current->present;
}

void standin::fence() { has_fences = true, current->fenced = advance(); }

standin::Bits standin::begin_atomic(void* pointer, unsigned bytes, bool compares) {
    size_t address = (size_t)pointer;
    if (address % bytes) fail("misaligned", CALLER, address);
    if (address - (size_t)stack < STACK_BYTES) fail("local atomic", CALLER);
    poll(address, CALLER);
    check_access<ATOMICS>(address, bytes, compares ? COMPARING_ATOMIC : ATOMIC, CALLER);
    acquire(address);
    release(address);
    Bits value{};
    if (bytes == 4) value.low = *(unsigned*)pointer;  // The usual size, without a call.
    else memcpy(&value, pointer, bytes);
    return value;
}

void standin::end_atomic(void* address, unsigned bytes, Bits value) {
    if (bytes == 4 ? *(unsigned*)address != unsigned(value.low) : memcmp(address, &value, bytes)) idle_polls = 0;
    if (bytes == 4) *(unsigned*)address = value.low;
    else memcpy(address, &value, bytes);
}

void standin::check_range(const void* address, size_t bytes, bool is_store) {
    if (bytes && is_store) check_access<STORES>((size_t)address, bytes, STORE, CALLER);
    if (bytes && !is_store) check_access<LOADS>((size_t)address, bytes, LOAD, CALLER);
}

void standin::begin_copy(void* to, size_t bytes) { check_access<STORES>((size_t)to, bytes, COPY_UNDER_WAY, CALLER); }

bool standin::is_shared(const void* address) {
    auto has_it = [&](Place& place) {
        return place.region.space >= STATIC_SHARED && place.region.holds((size_t)address, 1);
    };
    return std::any_of(places.begin(), places.end(), has_it);
}

void standin::fail_here(const char* message) { fail("misuse", CALLER, 0, message); }
void standin::trap() { fail("trap", CALLER); }
void standin::cannot_run(const char* what) { fail("cannot run", CALLER, 0, what); }

// ---- What g++'s -fsanitize options call, in place of the sanitizers' own libraries ----

extern "C" {

#define CHECK_ACCESSES(bytes)                                                                       \
    void __tsan_read##bytes(size_t address) { check_access<LOADS>(address, bytes, LOAD, CALLER); }   \
    void __tsan_write##bytes(size_t address) { check_access<STORES>(address, bytes, STORE, CALLER); } \
    void __tsan_volatile_read##bytes(size_t address) { load_volatile(address, bytes, CALLER); }      \
    void __tsan_volatile_write##bytes(size_t address) { store_volatile(address, bytes, CALLER); }
CHECK_ACCESSES(1) CHECK_ACCESSES(2) CHECK_ACCESSES(4) CHECK_ACCESSES(8) CHECK_ACCESSES(16)
void __tsan_read_range(size_t address, size_t bytes) { check_access<LOADS>(address, bytes, LOAD, CALLER); }
void __tsan_write_range(size_t address, size_t bytes) { check_access<STORES>(address, bytes, STORE, CALLER); }
void __tsan_init() {}
void __tsan_vptr_update() {}

void __ubsan_handle_type_mismatch_v1(void*, size_t address) {
    if (address - (size_t)stack >= STACK_BYTES) fail("misaligned", CALLER, address);  // A GPU has locals in registers.
}
void __ubsan_handle_out_of_bounds(void*, int index) { fail("index", CALLER, index); }
void __ubsan_handle_divrem_overflow() { fail("division", CALLER); }
void __ubsan_handle_missing_return() { fail("no return", CALLER); }

// The linker sends <assert.h>'s failures here, instead of to the C library, which would end Python.
void __wrap___assert_fail(const char* condition) { fail("assert", CALLER, 0, condition); }

}  // extern "C"
