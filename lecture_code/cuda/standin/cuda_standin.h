// CUDA's words, as g++ can compile them for the CPU. runtime.cpp runs the threads.
#pragma once

#include <math.h>
#include <stdio.h>
#include <string.h>

#include <typeinfo>
#include <utility>

#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ thread_local  // All fibers share one thread of the CPU, and so its variables.
#define assert(condition) ((condition) ? void() : standin::fail_assertion(#condition))

// Inlined, so that a fault in one of these is reported at the kernel's line.
#define STANDIN [[gnu::always_inline]] inline

constexpr int warpSize = 32;

namespace standin {

template <class To, class From> STANDIN To bits_as(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <class T> [[gnu::no_sanitize_address]] T argument(void** args, size_t place) { return *(T*)args[place]; }

template <class... T, size_t... place> void call(void (*kernel)(T...), void** args, std::index_sequence<place...>) {
    kernel(argument<T>(args, place)...);
}

// Without `args`, this only makes the system allocate the thread-local variables, so that they can be found.
static thread_local volatile char anchor;
template <class... T> void call(void (*kernel)(T...), void** args) {
    if (args) call(kernel, args, std::index_sequence_for<T...>());
    else anchor = 0;
}

// A warp is cut into groups of `width` lanes. A lane whose `source` is outside its group keeps its own value.
template <class T> STANDIN T shuffle(unsigned mask, T value, int source, int width) {
    const Meeting& meeting = meet(mask, bits_as<unsigned long long>(value));
    return source < 0 || source >= width ? value : bits_as<T>(meeting.values[lane / width * width + source]);
}

template <class T> struct Same { using type = T; };
template <class T> using Like = typename Same<T>::type;

}  // namespace standin

// ---- Barriers, shuffles and votes ----

STANDIN void __syncthreads() { standin::barrier(); }
STANDIN void __syncwarp(unsigned mask = ~0u) { standin::meet(mask, 0); }
STANDIN void __threadfence() {}
STANDIN void __threadfence_block() {}

template <class T> STANDIN T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
    return standin::shuffle(mask, value, source & (width - 1), width);
}
template <class T> STANDIN T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
    return standin::shuffle(mask, value, standin::lane % width - delta % warpSize, width);
}
template <class T> STANDIN T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
    return standin::shuffle(mask, value, standin::lane % width + delta % warpSize, width);
}
template <class T> STANDIN T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {
    unsigned source = (standin::lane ^ flip) % warpSize;  // Unlike the others, it may read an earlier group.
    return standin::shuffle(mask, value, source / width > standin::lane / width ? -1 : source, warpSize);
}

STANDIN unsigned __ballot_sync(unsigned mask, int vote) {
    const standin::Meeting& meeting = standin::meet(mask, vote != 0);
    unsigned votes = 0;
    for (int lane = 0; lane < warpSize; lane++) votes |= unsigned(meeting.values[lane] & 1) << lane;
    return votes & meeting.present & mask;
}
STANDIN int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
STANDIN int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// ---- Arithmetic ----

// As on a GPU, max and min of floats drop a NaN.
template <class A, class B> STANDIN auto max(A a, B b) -> decltype(a + b) { return a > b || b != b ? a : b; }
template <class A, class B> STANDIN auto min(A a, B b) -> decltype(a + b) { return a < b || b != b ? a : b; }

#define __expf expf
#define __logf logf
#define __sinf sinf
#define __cosf cosf
#define __powf powf
STANDIN float rsqrtf(float x) { return 1 / sqrtf(x); }
STANDIN float __fdividef(float a, float b) { return a / b; }
STANDIN float __frcp_rn(float x) { return 1 / x; }
STANDIN int __popc(unsigned x) { return __builtin_popcount(x); }
STANDIN int __ffs(int x) { return __builtin_ffs(x); }
STANDIN int __clz(int x) { return x ? __builtin_clz(x) : 32; }
STANDIN unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
STANDIN int __float_as_int(float x) { return standin::bits_as<int>(x); }
STANDIN unsigned __float_as_uint(float x) { return standin::bits_as<unsigned>(x); }
STANDIN float __int_as_float(int x) { return standin::bits_as<float>(x); }
STANDIN float __uint_as_float(unsigned x) { return standin::bits_as<float>(x); }

// ---- Memory ----

// One thread runs at a time, so every update is atomic.
#define STANDIN_ATOMIC(name, result)                                        \
    template <class T> STANDIN T name(T* address, standin::Like<T> value) { \
        T old = *address, updated = result;                                 \
        standin::store_atomically(address, &updated, sizeof(T));            \
        return old;                                                         \
    }
STANDIN_ATOMIC(atomicAdd, old + value)
STANDIN_ATOMIC(atomicSub, old - value)
STANDIN_ATOMIC(atomicExch, value)
STANDIN_ATOMIC(atomicMax, max(old, value))
STANDIN_ATOMIC(atomicMin, min(old, value))
STANDIN_ATOMIC(atomicAnd, old & value)
STANDIN_ATOMIC(atomicOr, old | value)
STANDIN_ATOMIC(atomicXor, old ^ value)
template <class T> STANDIN T atomicCAS(T* address, standin::Like<T> expected, standin::Like<T> value) {
    return atomicExch(address, *address == expected ? value : *address);
}

template <class T> STANDIN T __ldg(const T* address) { return *address; }
template <class T> STANDIN T __ldcs(const T* address) { return *address; }
template <class T> STANDIN void __stcs(T* address, T value) { *address = value; }

#define STANDIN_VECTORS(name, T)                                       \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                 \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };           \
    STANDIN name##2 make_##name##2(T x, T y) { return {x, y}; }        \
    STANDIN name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
STANDIN_VECTORS(float, float)
STANDIN_VECTORS(int, int)
STANDIN_VECTORS(uint, unsigned)

// ---- 16-bit floats ----

// The rest of a type that has `bits`, a constructor from float and a conversion to float. `Pair` holds two.
#define STANDIN_HALF_ARITHMETIC(T, Pair)                                                      \
    STANDIN T operator+(T a, T b) { return float(a) + float(b); }                             \
    STANDIN T operator-(T a, T b) { return float(a) - float(b); }                             \
    STANDIN T operator*(T a, T b) { return float(a) * float(b); }                             \
    STANDIN T operator/(T a, T b) { return float(a) / float(b); }                             \
    STANDIN T& operator+=(T& a, T b) { return a = a + b; }                                    \
    STANDIN T& operator-=(T& a, T b) { return a = a - b; }                                    \
    STANDIN T& operator*=(T& a, T b) { return a = a * b; }                                    \
    STANDIN T& operator/=(T& a, T b) { return a = a / b; }                                    \
    STANDIN T __hadd(T a, T b) { return a + b; }                                              \
    STANDIN T __hmul(T a, T b) { return a * b; }                                              \
    struct alignas(4) Pair { T x, y; };                                                       \
    STANDIN Pair __hadd2(Pair a, Pair b) { return {a.x + b.x, a.y + b.y}; }                   \
    STANDIN Pair __hmul2(Pair a, Pair b) { return {a.x * b.x, a.y * b.y}; }
