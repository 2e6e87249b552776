// What a kernel that is compiled for the CPU needs from runtime.cpp.
#pragma once

struct dim3 { unsigned x, y, z; };
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace standin {

// What the lanes of a warp brought to a meeting. A lane that took no part shows all ones: a NaN, or -1.
struct Meeting {
    unsigned present;
    unsigned long long values[32];
};

extern unsigned lane;
extern char dynamic_shared[];

void barrier();
void store_atomically(void* address, const void* value, unsigned bytes);
const Meeting& meet(unsigned mask, unsigned long long value);
[[noreturn]] void fail_assertion(const char* condition);

}  // namespace standin
