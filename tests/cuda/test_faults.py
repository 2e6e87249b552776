"""How the stand-in words a fault, and that Python survives it. tests/oracle holds its verdicts to the sanitizer's."""

import contextlib
import os
import pickle
import signal
import threading

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lecture_code import cuda
from lecture_code.cuda import symbols
from lecture_code.cuda.faults import AddressFault, KernelFault
from lecture_code.cuda.source import Source
from lecture_code.hardware import CpuCannotRun

# One kernel, and so one build, for many faults. Each case is on a line of its own.
LINES = {
    "right": "out[t] = 3;",
    "past the end": "out[t + 1] = 1;",
    "index": "{ __shared__ int s[8]; s[t] = 1; out[0] = s[t]; }",
    "null": "spare[t] = 1;",
    "wild": "out[(1l << 40) + t] = 1;",
    "variable": "{ int* p = table; p[t] = t; }",
    "misaligned": "*(int4*)(out + 1) = int4{};",
    "misaligned atomic": "atomicAdd((unsigned long long*)(out + 1), 1);",
    "division": "out[0] = 1 / out[1];",
    "assert": "assert(t < 5);",
    "trap": "__trap();",
    "abort": "{ out[t] = 1; abort(); }",
    "constant": '*(volatile char*)"constant" = 1;',
    "function pointer": "((void (*)())(long)out[0])();",
    "recursion": "out[t] = deeper(out[t]);",
    "local array": "large(out);",
    "local atomic": "{ int mine = 0; out[t] = atomicAdd(&mine, 1); }",
    "no return": "out[t] = forgetful(t);",
    "static shared": "{ __shared__ int a[8000], b[8000]; a[t] = b[t] = 1; }",
    "waits": "if (t) __syncthreads(); else __syncwarp();",
    "one line": "if (t < 16) __syncthreads(); else __syncthreads();",
    "skips": "{ if (t < 16) __syncthreads(); out[t] = 1; }",
    "zeros": "out[0] += out[t + 1 - (t == 31)];",
    "reused": "{ __shared__ int s[32]; s[t] = t; if (!t) for (int i = 0; i < which; i++) s[i] += s[i] + 9; }",
    "unset index": "{ __shared__ int place; out[t] = out[t + place]; }",
    "unset divisor": "{ __shared__ int count; out[t] = 5 / count; }",
    "spins": "while (!atomicAdd(out, 0)) {}",
    "first block spins": "if (blockIdx.x) atomicExch(out, 1); else while (!*(volatile int*)out) {}",
    "all wait": "while (!__syncthreads_or(!t && atomicAdd(out, 0) + atomicAdd(out + 1, 0) + out[2])) {}",
    "loops": "while (which) {}",
    "loops in libm": "for (float y = t; which; y++) out[t] = tgammaf(y);",
    "loops at a barrier": "while (which) __syncthreads();",
    "prints junk": '{ __shared__ int s[32]; if (!t) printf("once %d\\n", s[1]); atomicAdd(out, 1); }',
    "reads for long": "{ for (int i = 0; i < 700000; i++) ((volatile int*)out)[t]; __syncthreads(); out[t] = 3; }",
    "local halves": "{ volatile short s[3] = {0, 3, 0}; out[t] = *(volatile int*)(s + out[t] + 1); }",
}
HEAD = """#include <assert.h>
#include <stdlib.h>
__device__ int table[8];
__device__ int deeper(int n) { volatile int kept = n; return n < 0 ? 0 : deeper(n + 1) * kept - kept; }
__device__ void fill(int* out) { volatile int room[1 << 20]; room[out[0]] = 1; out[1] = room[out[2]]; }
void (*volatile large)(int*) = fill;
__device__ int forgetful(int n) { if (n < 3) return n; }
__global__ void k(int* out, int* spare, int which) { int t = threadIdx.x;
"""
BODY = "".join(f"if (which == {i}) {{ {line} }}\n" for i, line in enumerate(LINES.values()))
KERNEL = cuda.Module(HEAD + BODY + "}")["k"]


def run(name, grid=1):
    out = torch.zeros(32, dtype=torch.int32)
    KERNEL(grid, 32, out, None, list(LINES).index(name))
    return out.tolist()


@pytest.mark.parametrize(
    ("name", "verdict", "words"),
    [
        (
            "past the end",
            "out of bounds",
            r"thread \(31, 0, 0\).*writes outside.*element 32 of `out`, which has 32",
        ),
        ("index", "out of bounds", "index 8"),
        ("null", "out of bounds", "null pointer"),
        ("wild", "out of bounds", "wild pointer"),
        ("variable", "out of bounds", "index 8|outside `table`"),
        ("misaligned", "misaligned access", "element 1 of `out`.* only 4 bytes"),
        ("misaligned atomic", "misaligned access", "element 1 of `out`"),
        ("division", "division by zero", "by zero"),
        ("assert", "failed assertion", r"thread \(5, 0, 0\).*assert\(t < 5\)"),
        ("trap", "failed assertion", "__trap"),
        ("abort", "crash", "Aborted"),
        ("constant", "crash", "Segmentation"),
        ("function pointer", "crash", "Segmentation"),
        ("local atomic", "invalid operation", "local variable"),
        ("static shared", "too much shared memory", "64,000 bytes"),
        ("waits", "wrong lane mask", "waits for ever"),
        ("one line", "divergent barrier", r"thread \(16, 0, 0\) at another"),
        ("skips", "divergent barrier", r"thread \(16, 0, 0\) skips"),
        ("zeros", "race in global memory", "element 0 of `out`"),
        ("reused", "missing barrier", r"thread \(0, 0, 0\).* reads `s`"),
        ("unset index", "unset shared memory", "`place`"),
        ("unset divisor", "unset shared memory", "`count`"),
        ("spins", "endless wait", "element 0 of `out`"),
    ],
)
def test_a_fault_names_its_line_and_the_module_carries_on(name, verdict, words):
    with pytest.raises(KernelFault, match=words) as caught:
        run(name)
    number = HEAD.count("\n") + 1 + list(LINES).index(name)
    assert f"source.cu, line {number}: " in str(caught.value) and LINES[name] in str(caught.value)
    assert caught.value.verdict == verdict
    assert isinstance(caught.value, IndexError) == (verdict == "out of bounds")
    assert run("right") == [3] * 32


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("recursion", "overflows its stack"),
        ("local array", "overflows its stack"),
        ("no return", r"must return a value\nsource.cu, line 7, called from line \d+: .*forgetful"),
    ],
)
def test_a_fault_inside_a_device_function(name, words):
    with pytest.raises(KernelFault, match=words):
        run(name)
    assert run("right") == [3] * 32


@pytest.mark.parametrize("name", ["reads for long", "local halves"])
def test_what_works_on_a_gpu_is_no_fault(name):
    assert run(name) == [3] * 32


@pytest.mark.parametrize("name", ["first block spins", "all wait"])
def test_a_block_that_waits_for_a_later_one_is_not_blamed(name):
    with pytest.raises(CpuCannotRun, match="the CPU cannot run a block that waits for a later one"):
        run(name, grid=2)


@pytest.mark.parametrize("name", ["loops", "loops in libm", "loops at a barrier"])
def test_interrupt_ends_an_endless_loop(name):
    run("right")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt, match="k was interrupted") as caught:
            run(name)
    finally:
        signal.signal(signal.SIGINT, before)
    assert LINES[name] in str(caught.value)
    assert run("right") == [3] * 32


def test_a_block_that_is_replayed_prints_and_adds_once(capfd):
    assert run("prints junk", grid=3)[0] == 96
    assert capfd.readouterr().out == "once 0\n" * 3


def test_a_fault_can_cross_to_another_process():
    with pytest.raises(AddressFault) as caught:
        run("past the end")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.verdict, copy.lines) == (str(caught.value), "out of bounds", caught.value.lines)


SHIFT = cuda.Module("""
template <class T, int MOST> __global__ void __launch_bounds__(2 * MOST) shift(const T* from, T* to) {
    to[threadIdx.x] = from[threadIdx.x + 1];
}""")["shift<float, 16>"]


def test_a_race_between_two_views_of_one_tensor():
    x = torch.arange(66.0)
    SHIFT(1, 32, x[:33], x[33:])
    assert x[33:65].tolist() == list(range(1, 33))
    with pytest.raises(KernelFault, match="reads element 1 of `from`"):
        SHIFT(1, 32, x, x)


def test_an_overrun_names_its_own_tensor_and_not_the_nearest():
    text = "__global__ void k(float* a, float* b) { a[threadIdx.x * 100] = 1; b[0] = 1; }"
    memory = torch.zeros(200)
    with pytest.raises(AddressFault, match="element 100 of `a`, which has 10"):
        cuda.Module(text)["k"](1, 2, memory[:10], memory[101:])


def test_a_view_may_be_read_but_not_written_before_its_start():
    text = """__global__ void k(const float* x, float* out, int from, int to) {
        for (int back = 1; back <= from; back++) out[to] += x[-back];
    }"""
    kernel, x, out = cuda.Module(text)["k"], torch.arange(1.0, 9), torch.zeros(4)
    kernel(1, 1, x[3:], out[1:], 3, 0)
    assert out.tolist() == [0, 6, 0, 0]
    with pytest.raises(AddressFault, match="reads outside its tensors, at element -4 of `x`, which has 5"):
        kernel(1, 1, x[3:], out[1:], 4, 0)
    with pytest.raises(AddressFault, match="writes outside its tensors, at element -1 of `out`"):
        kernel(1, 1, x[3:], out[1:], 3, -1)


def test_launch_bounds_of_a_template():
    with pytest.raises(KernelFault, match="33 threads, but __launch_bounds__ allows 32"):
        SHIFT(1, 33, torch.zeros(40), torch.zeros(40))


# Runs a random program. Each row is a step, and gives each thread a place to load (> 0) or store (< 0), or none.
# After it comes a barrier (-1), or a __syncwarp with that mask.
STEPS = cuda.Module("""
__global__ void k(const int* steps, const long long* syncs, int* memory, int count, bool in_shared) {
    __shared__ int shared[4];
    int t = threadIdx.x, *cells = in_shared ? shared : memory, sum = 0;
    if (t < 4) cells[t] = 0;
    __syncthreads();
    for (int i = 0; i < count; i++) {
        int place = steps[i * blockDim.x + t];
        if (place > 0) sum += cells[place - 1];
        if (place < 0) cells[-place - 1] = 1 + i * blockDim.x + t;
        if (syncs[i] < 0) __syncthreads();
        else if (syncs[i] >> t % 32 & 1) __syncwarp(syncs[i]);
    }
    memory[4 + t] = sum;
}""")["k"]
THREADS = [0, 1, 2, 3, 31, 32, 33, 64]
READERS = st.dictionaries(st.sampled_from(THREADS), st.sampled_from([1, 1, 1, 2]), max_size=5)
ACCESSES = READERS | st.dictionaries(
    st.sampled_from(THREADS), st.sampled_from([1, 2, -1, -1, -2]), max_size=2
)
SYNCS = (
    st.sampled_from([-1, 0, 2**32 - 1]) | st.integers(0, 15) | st.integers(0, 15).map(lambda low: 2**31 + low)
)


@settings(max_examples=2000)
@given(st.lists(st.tuples(ACCESSES, SYNCS), min_size=1, max_size=6), st.booleans())
@example([({0: 1, 1: 1, 2: 1}, 0b101), ({2: -1}, 0)], True)
@example([({0: 1, 1: 1, 2: 1, 3: 1}, 0b1011), ({0: -1}, 0)], False)
def test_races_are_exactly_the_unordered_conflicts(program, in_shared):
    syncs = [sync for _, sync in program]

    def after(thread, first, last):
        """The threads that come after it, by way of these steps' synchronisations."""
        reached = {thread}
        for sync in syncs[first:last]:
            members = {t for t in range(96) if sync < 0 or (t // 32 == thread // 32 and sync >> t % 32 & 1)}
            reached |= members if members & reached else set()
        return reached

    done = [(i, t, place) for i, (accesses, _) in enumerate(program) for t, place in accesses.items()]
    has_race = any(
        i <= j and abs(a) == abs(b) and min(a, b) < 0 and u not in after(t, i, j)
        for i, t, a in done
        for j, u, b in done
    )
    steps = [[accesses.get(t, 0) for t in range(96)] for accesses, _ in program]
    tensors = torch.tensor(steps).int(), torch.tensor(syncs), torch.zeros(100, dtype=torch.int32)
    try:
        STEPS(1, 96, *tensors, len(program), in_shared)
    except KernelFault:
        assert has_race
    else:
        assert not has_race


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("float sum;\n for (int i = 0; i < n; i++) sum += x[i];\n out[t] = sum;", "sum"),
        ("float a = 1, best, c;\n if (t < n) best = x[t];\n c = a * best; out[t] = c;", "best"),
        ("float v;\n if (t < n) v = x[t];\n out[t] = v + __shfl_xor_sync(255, v, 1);", "v"),
        (
            "float acc[2];\n for (int i = 0; i < n; i++) acc[0] += x[i], acc[1] += 1;\n out[t] = acc[0] * acc[1];",
            "acc",
        ),
        (
            "float a[2], c[2][2];\n for (int k = 0; k < n; k++) c[k % 2][0] += x[k];\n out[t] = c[t % 2][0];",
            "c",
        ),
        (
            "float c[2];\n memset(c, 0, 8); for (int k = 0; k < n; k++) c[k / 4] += x[k];\n out[t] = c[1];",
            None,
        ),
        ("float2 p;\n p.x = x[0];\n out[t] = p.x + p.y;", "p"),
        ("for (int i; i < n; i++)\n out[t] += 1;", "i"),
        ("float v;\n if (t < n) v = x[t];\n __syncthreads(); if (t < n && x[0] > 0) out[t] = v;", None),
        ("float v;\n if (t < n) v = x[t];\n v = __shfl_sync(255, v, 0); out[t] = v;", None),
    ],
)
def test_a_local_variable_that_is_used_before_it_is_set(body, name):
    text = "__global__ void k(const float* x, float* out, int n) { int t = threadIdx.x;\n" + body + " }"
    with pytest.raises(KernelFault, match=f"`{name}` before") if name else contextlib.nullcontext() as raised:
        cuda.Module(text)["k"](1, 8, torch.ones(5), out := torch.zeros(8), 5)
    assert [line.number for line in raised.value.lines] == [2] if name else out[:5].tolist() == [1] * 5


@pytest.mark.parametrize("reader", range(6))
def test_among_stores_of_one_value_only_a_storer_may_read(reader):
    text = """__global__ void k(int* out, int reader) {
        __shared__ int found;
        if (threadIdx.x == 0) found = 0;
        __syncthreads();
        if (threadIdx.x % 2) found = 1;
        __all_sync(0b111111, 1);
        if (threadIdx.x == reader) *out = found;
    }"""
    with (
        contextlib.nullcontext()
        if reader % 2
        else pytest.raises(KernelFault, match=r"`found`, and .* reads it")
    ):
        cuda.Module(text)["k"](1, 6, out := torch.zeros(1, dtype=torch.int32), reader)
        assert out == 1


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("__global__ void k(int n, float *__restrict__ pixels) {}", "pixels"),
        (
            "__global__ void other(int a, int* b) {}\n__global__ void k(Pair<int, int> p, // a, b\n T rows[]) {}",
            "rows",
        ),
        (
            "__global__ void k(int, float*);\n__global__ void __launch_bounds__(8) k(int n, float* x = 0) {}",
            "x",
        ),
        ("__global__ void k(int, float*) {}", None),
        ("__global__ void k(PARAMETERS) {}", None),
    ],
)
def test_a_parameters_name(text, name):
    assert symbols.parameter_name(Source.read(text), "space::k<int>", 1) == name
