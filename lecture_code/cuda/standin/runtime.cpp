// Runs a CUDA kernel on one CPU core: block after block, with a fiber (a stack of its own) for each thread.
//
// A thread runs until it ends or has to wait, at a shuffle or at __syncthreads(). A warp runs until all its
// threads have ended or stand at __syncthreads(). Even blocks take their warps in rising order and odd blocks
// in falling order, and shared memory starts out as NaNs, so that a missing barrier gives a wrong result.

#include <link.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include <initializer_list>
#include <unordered_map>

#include "runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
unsigned standin::lane;
alignas(128) char standin::dynamic_shared[227 * 1024];

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = 256 * 1024 + 320;  // Stacks a power of two apart would fight over the cache.

enum State { READY, AT_MEETING, AT_BARRIER, ENDED };

struct Thread {
    void* resume_at[5];
    bool has_stack;
    State state;
    dim3 index;
    unsigned mask;
    unsigned long long value;
    void* waits_at;
};

struct Range {
    size_t start, end, item_bytes;
    bool holds(size_t address, size_t bytes) const { return address >= start && address < end && bytes <= end - address; }
};

struct Fault {
    bool is_access;
    size_t code_offset;
    char message[400];
};

// One entry of the log. `argument` is -1 for shared memory, and `phase` counts the block's barriers so far.
enum Kind : long { LOAD, STORE, ATOMIC };
struct Access {
    long argument, address, bytes, kind, thread, phase, code_offset, first_bytes;
};

struct Log {
    Access* entries;
    long room, count, settled, block, phase;
} access_log;

struct Launch {
    void (*run_thread)(void**);
    int count;
    void** args;
    const Range* tensors;
    Fault* fault;
    Range library, static_shared, dynamic_shared;
} launch;

Thread threads[MOST_THREADS], *current;
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
void *scheduler[5], *way_out[5];
standin::Meeting meeting;

// ---- The log of accesses ----

long first_bytes(const Access& access) {
    long bytes = 0;
    memcpy(&bytes, (void*)access.address, access.bytes < 8 ? access.bytes : 8);
    return bytes;
}

void append(Access access) {
    Log& log = access_log;
    if (log.count < log.room) log.entries[log.count] = access;
    log.count++;
}

void log_access(long argument, size_t address, size_t bytes, Kind kind, void* code) {
    if (!access_log.entries) return;
    long thread = access_log.block * blockDim.x * blockDim.y * blockDim.z + (current - threads);
    Access access{argument, long(address), long(bytes), kind, thread, access_log.phase,
                  long((size_t)code - 1 - launch.library.start)};
    access.first_bytes = first_bytes(access);
    append(access);
}

bool is_unchanged(const Access& access) { return first_bytes(access) == access.first_bytes; }

// g++ checks `a[i] += 1` once, as a load. Only this thread has run since, so what has changed, it stored.
// That store is added to the log, unless the log has it already.
void settle_log() {
    Log& log = access_log;
    long first = log.settled, end = log.count < log.room ? log.count : log.room;
    while (first < end && (log.entries[first].kind != LOAD || is_unchanged(log.entries[first]))) first++;

    std::unordered_map<long, long> last_store;  // For each byte, its place in the log.
    for (long i = first; i < end; i++)
        for (long byte = 0; log.entries[i].kind == STORE && byte < log.entries[i].bytes; byte++)
            last_store[log.entries[i].address + byte] = i;
    for (long i = first; i < end; i++) {
        Access access = log.entries[i];
        if (access.kind != LOAD || is_unchanged(access)) continue;
        bool is_logged = false;
        for (long byte = 0; byte < access.bytes; byte++) {
            auto store = last_store.find(access.address + byte);
            is_logged |= store != last_store.end() && store->second > i;
        }
        if (!is_logged) access.kind = STORE, append(access);
    }
    log.settled = log.count;
}

// ---- Fibers ----

// __builtin_setjmp is thirty times as fast as swapcontext, which makes a system call.
[[gnu::noipa, noreturn]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void pause(State state) {
    settle_log();
    current->state = state;
    if (!__builtin_setjmp(current->resume_at)) jump(scheduler);
}

void fiber() {
    while (true) {
        launch.run_thread(launch.args);
        pause(ENDED);
    }
}

void select(unsigned thread) {
    current = &threads[thread];
    threadIdx = current->index;
    standin::lane = thread % WARP;
}

[[gnu::noipa]] void resume(unsigned thread) {
    select(thread);
    if (__builtin_setjmp(scheduler)) return;
    if (current->has_stack) jump(current->resume_at);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, fiber, 0);
    current->has_stack = true;
    setcontext(&context);
}

[[noreturn]] void fail(bool is_access, void* code, const char* format, ...) {
    Fault& fault = *launch.fault;
    fault.is_access = is_access;
    fault.code_offset = (size_t)code - 1 - launch.library.start;
    int used = snprintf(fault.message, sizeof fault.message, "thread (%u, %u, %u) of block (%u, %u, %u) ",
                        threadIdx.x, threadIdx.y, threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z);
    va_list values;
    va_start(values, format);
    vsnprintf(fault.message + used, sizeof fault.message - used, format, values);
    va_end(values);
    for (Thread& thread : threads) thread.has_stack = false;  // Some stand in the middle of the kernel.
    jump(way_out);
}

// ---- Warps and blocks ----

void run_warp(unsigned first, unsigned lanes) {
    while (true) {
        unsigned waiting = 0, alive = 0;
        for (unsigned lane = 0; lane < lanes; lane++) {
            if (threads[first + lane].state == READY) resume(first + lane);
            waiting |= unsigned(threads[first + lane].state == AT_MEETING) << lane;
            alive |= unsigned(threads[first + lane].state != ENDED) << lane;
        }
        if (!waiting) return;

        meeting.present = 0;
        memset(meeting.values, 0xff, sizeof meeting.values);
        for (unsigned lane = 0; lane < lanes; lane++) {
            Thread& thread = threads[first + lane];
            if (thread.state != AT_MEETING || (thread.mask & alive & ~waiting)) continue;
            bool same_meeting = true;  // Lanes may meet in small groups before they all meet.
            for (unsigned others = thread.mask & waiting & ~meeting.present; others; others &= others - 1)
                same_meeting &= threads[first + __builtin_ctz(others)].mask == thread.mask;
            if (!same_meeting) continue;
            meeting.present |= 1u << lane;
            meeting.values[lane] = thread.value;
            thread.state = READY;
        }
        if (!meeting.present) {
            select(first + __builtin_ctz(waiting));
            fail(false, current->waits_at, "waits for ever: not every lane in the mask %#x comes here", current->mask);
        }
    }
}

void run_block(unsigned count, bool backwards) {
    for (const Range& shared : {launch.static_shared, launch.dynamic_shared})
        if (shared.start) memset((void*)shared.start, 0xff, shared.end - shared.start);
    for (unsigned thread = 0; thread < count; thread++) threads[thread].state = READY;

    unsigned warps = (count + WARP - 1) / WARP;
    for (bool at_barrier = true; at_barrier;) {
        for (unsigned turn = 0; turn < warps; turn++) {
            unsigned first = WARP * (backwards ? warps - 1 - turn : turn);
            run_warp(first, count - first < WARP ? count - first : WARP);
        }
        at_barrier = false;
        access_log.phase++;
        for (unsigned thread = 0; thread < count; thread++) {
            if (threads[thread].state != AT_BARRIER) continue;
            threads[thread].state = READY;
            at_barrier = true;
        }
    }
}

[[gnu::noipa]] void run_grid() {
    unsigned count = blockDim.x * blockDim.y * blockDim.z;
    for (unsigned thread = 0; thread < count; thread++)
        threads[thread].index = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++, access_log.block++)
                run_block(count, (blockIdx.x + blockIdx.y + blockIdx.z) % 2);
}

// ---- Checks ----

// Finds the kernel's library in memory. Its thread-local variables are the kernel's __shared__ ones.
int find_library(dl_phdr_info* library, size_t, void*) {
    Range image{library->dlpi_addr, library->dlpi_addr}, shared{};
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const auto& segment = library->dlpi_phdr[i];
        if (segment.p_type == PT_LOAD) image.end = image.start + segment.p_vaddr + segment.p_memsz;
        if (segment.p_type == PT_TLS && library->dlpi_tls_data)
            shared = {(size_t)library->dlpi_tls_data, (size_t)library->dlpi_tls_data + segment.p_memsz};
    }
    if (!library->dlpi_addr || !image.holds((size_t)launch.run_thread, 1)) return 0;
    launch.library = image;
    launch.static_shared = shared;
    return 1;
}

inline void check_access(size_t address, size_t bytes, Kind kind, void* code) {
    if (address - (size_t)stacks < sizeof stacks) return;
    for (int i = 0; i < launch.count; i++)
        if (launch.tensors[i].holds(address, bytes)) return log_access(i, address, bytes, kind, code);
    if (launch.static_shared.holds(address, bytes) || launch.dynamic_shared.holds(address, bytes))
        return log_access(-1, address, bytes, kind, code);
    Range ours{(size_t)&meeting, (size_t)(&meeting + 1)};
    if (ours.holds(address, bytes) || launch.library.holds(address, bytes)) return;
    for (const dim3* builtin : {&threadIdx, &blockIdx, &blockDim, &gridDim})
        if (address - (size_t)builtin < sizeof(dim3)) return;

    const char* verb = kind == LOAD ? "reads" : "writes";
    if (address - launch.dynamic_shared.start < sizeof standin::dynamic_shared)
        fail(true, code, "%s beyond the %zu bytes of shared memory that shared_bytes asked for", verb,
             launch.dynamic_shared.end - launch.dynamic_shared.start);
    int nearest = -1;
    size_t least = address;  // The distance from a null pointer.
    for (int i = 0; i < launch.count; i++) {
        const Range& tensor = launch.tensors[i];
        size_t distance = address < tensor.start ? tensor.start - address : address < tensor.end ? 0 : address - tensor.end;
        if (tensor.start && distance < least) nearest = i, least = distance;
    }
    if (nearest < 0) fail(true, code, "%s through a null pointer, or an empty tensor's", verb);
    const Range& tensor = launch.tensors[nearest];
    long element = long((tensor.holds(address, 1) ? tensor.end : address) - tensor.start) / long(tensor.item_bytes);
    fail(true, code, "%s outside its tensors, at element %ld of argument %d, which has %zu", verb, element,
         nearest + 1, (tensor.end - tensor.start) / tensor.item_bytes);
}

}  // namespace

#define CALLER __builtin_return_address(0)

void standin::barrier() { pause(AT_BARRIER); }

void standin::store_atomically(void* address, const void* value, unsigned bytes) {
    // The loads that the value came from are part of the atomic. A plain store just before it is not.
    for (Log& log = access_log; log.settled < log.count && log.count <= log.room; log.count--) {
        const Access& last = log.entries[log.count - 1];
        if (last.address != (long)address || last.kind != LOAD || !is_unchanged(last)) break;
    }
    settle_log();
    check_access((size_t)address, bytes, ATOMIC, CALLER);
    memcpy(address, value, bytes);
}

const standin::Meeting& standin::meet(unsigned mask, unsigned long long value) {
    if (!(mask >> lane & 1)) fail(false, CALLER, "is lane %u, which the mask %#x leaves out", lane, mask);
    current->mask = mask;
    current->value = value;
    current->waits_at = CALLER;
    pause(AT_MEETING);
    return meeting;
}

void standin::fail_assertion(const char* condition) { fail(false, CALLER, "failed assert(%s)", condition); }

extern "C" {

// From now on, accesses go into `entries`, if it is not null. Returns how many the last log was to take.
long standin_log(Access* entries, long room) {
    long count = access_log.count;
    access_log = {entries, room};
    return count;
}

// Returns 1 if the kernel ran to its end, and otherwise fills in `fault`.
int standin_launch(void (*run_thread)(void**), const dim3* shape, int shared_bytes, int count, void** args,
                   const Range* tensors, Fault* fault) {
    size_t shared = (size_t)standin::dynamic_shared;
    launch = {run_thread, count, args, tensors, fault, {}, {}, {shared, shared + shared_bytes}};
    gridDim = shape[0], blockDim = shape[1];
    run_thread(nullptr);
    dl_iterate_phdr(find_library, nullptr);
    if (!__builtin_setjmp(way_out)) run_grid();
    fflush(stdout);
    return !launch.fault->message[0];
}

// The functions that g++'s -fsanitize options call, in place of those in the sanitizers' own libraries.
#define CHECK_ACCESS(suffix, bytes, ...)                                                                         \
    void __asan_load##suffix##_noabort(size_t at __VA_ARGS__) { check_access(at, bytes, LOAD, CALLER); }        \
    void __asan_store##suffix##_noabort(size_t at __VA_ARGS__) { check_access(at, bytes, STORE, CALLER); }
CHECK_ACCESS(1, 1) CHECK_ACCESS(2, 2) CHECK_ACCESS(4, 4) CHECK_ACCESS(8, 8) CHECK_ACCESS(16, 16)
CHECK_ACCESS(N, bytes, , size_t bytes)

void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}
void __ubsan_handle_type_mismatch_v1(void*, size_t address) {
    fail(false, CALLER, "uses a misaligned address: it is a multiple of only %zu bytes", address & -address);
}
void __ubsan_handle_out_of_bounds(void*, int index) { fail(true, CALLER, "uses the index %d, which is outside the array", index); }
void __ubsan_handle_divrem_overflow() { fail(false, CALLER, "divides an integer by zero"); }

}  // extern "C"
