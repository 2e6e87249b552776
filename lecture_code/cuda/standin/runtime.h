// What a kernel that is compiled for the CPU needs from runtime.cpp.
#pragma once

struct uint3 { unsigned x, y, z; };
struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 other) : x(other.x), y(other.y), z(other.z) {}
    constexpr operator uint3() const { return {x, y, z}; }
};

// The runtime changes these whenever it turns to another thread. No thread ever sees them change.
#ifndef STANDIN_FIXED
#define STANDIN_FIXED const
#endif
extern STANDIN_FIXED uint3 threadIdx, blockIdx;
extern STANDIN_FIXED dim3 blockDim, gridDim;

namespace standin {

extern STANDIN_FIXED unsigned lane;
extern char dynamic_shared[];

// Before a launch. `read_only` has a bit for each parameter that points to const; sync.h explains the `pads`.
void describe(const void* kernel, unsigned long long read_only, const char* const* pads, const char* const* pads_end);

// Waits for the block's other live threads. Returns how many of them all came with a true `vote`.
int barrier(bool vote);

// These wait for the live lanes in `mask`. Of them only sync_warp orders accesses to memory.
enum Meeting { SYNC, SHUFFLE, SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_XOR, VOTE, EXCHANGE };
void sync_warp(unsigned mask);
unsigned long long shuffle_bits(Meeting kind, unsigned mask, unsigned long long value, unsigned source, int width);
unsigned ballot(unsigned mask, bool vote);
// Lane i's `bytes` go to `all + i * bytes`, for each lane that comes. Returns the mask of those lanes.
unsigned exchange(unsigned mask, const void* mine, unsigned bytes, void* all);

unsigned active_lanes();
void fence();

// No other thread runs between the two halves of an atomic.
struct Bits { unsigned long long low, high; };
Bits begin_atomic(void* address, unsigned bytes, bool compares);
void end_atomic(void* address, unsigned bytes, Bits value);

void check_range(const void* address, unsigned long bytes, bool is_store);
// An asynchronous copy to shared memory starts. Until it is stored, what lies there is undefined.
void begin_copy(void* to, unsigned long bytes);
bool is_shared(const void* address);

// The byte that a local variable is full of before it is set; see unset_locals.py.
unsigned char unset_byte(const char* name);
template <class T> [[gnu::always_inline]] inline decltype(nullptr) leave_unset(T& variable, const char* name) {
    __builtin_memset((void*)&variable, unset_byte(name), sizeof variable);
    return nullptr;
}

// These end the launch, and name the caller's line. A `message` follows the thread's name: "calls __trap()".
[[noreturn]] void fail_here(const char* message);
[[noreturn]] void trap();
[[noreturn]] void cannot_run(const char* what);

}  // namespace standin
