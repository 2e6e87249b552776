"""Whole files, with their host code and their headers, through `cuda.Module`. These run on the GPU if there is one."""

import ctypes

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lecture_code import cuda, lab
from lecture_code.cuda.frontend.selection import Selection
from lecture_code.cuda.source import Source
from lecture_code.hardware import CpuCannotRun

WHOLE_FILE = r"""
#include <iostream>
#include <vector>
#include <cfloat>
#include <cuda_runtime.h>
#include <torch/extension.h>
#include "shapes.cuh"  /* a comment that
                          goes on */
using namespace std;
using namespace at;
#define CHECK(call) do { if (call) std::cerr << "failed “" #call "”\n"; } while (0)
#define STEP(name) step_##name
static std::vector<float> x;
cublasHandle_t handle;
torch::Tensor forward(torch::Tensor input);
class Timer { cudaEvent_t e; public: Timer() { cudaEventCreate(&e); } };
enum Mode { PLAIN, DOUBLED };
typedef unsigned long long uint64_t;
typedef struct { float low, high; } Range;
const int FIRST = 1, SECOND = 2;
const int warpSize = 32;
__constant__ float gamma[2] = {3, 4};

__device__ Range operator*(Range r, float by) { return {r.low * by, r.high * by}; }
__device__ float lerp(float a, float b, float t) { return a + t * (b - a); }
__device__ float step_up(float v) { return v + SECOND; }
__device__ float broken(Missing m) { return m.x; }
__global__ void neighbour(float* x) { asm volatile("mov.f32 %0, 0f3f800000;" : "=f"(x[0])); }

template <class T>
__global__ void div(T* x, Mode mode, char offset) {
    extern __shared__ __align__(16)
        T tile[][WIDTH];
#if __CUDA_ARCH__ >= 700
    if (threadIdx.x == 0) {
#else
    if (false) {
#endif
        Range r = Range{1, gamma[0]} * (mode == DOUBLED ? 2 : 1);
        tile[1][2] = lerp(r.low, r.high, 0.5f);
        asm volatile("" ::: "memory");
        x[0] = STEP(up)(((T*)&tile)[WIDTH + 2]) + uint64_t(offset) + sqrt(warpSize / 8);
        x[1] = std::max<T>(-FLT_MAX, std::numeric_limits<T>::lowest());
    }
}

torch::Tensor forward(torch::Tensor input) {
    div<float><<<1, 32, 64>>>(input.data_ptr<float>(), DOUBLED, 1);
    return input;
}
int main() { CHECK(cudaDeviceSynchronize()); cout << '}' << endl; }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward); }
"""


def test_a_whole_file_runs_and_is_analysed(tmp_path, device):
    (tmp_path / "shapes.cuh").write_text("#pragma once\n#include <stdio.h>\nconstexpr int WIDTH = 4;\n")
    (tmp_path / "whole.cu").write_text(WHOLE_FILE)
    kernel, x = cuda.Module(tmp_path / "whole.cu")["div<float>"], torch.zeros(2, device=device)
    kernel(1, 32, x, 1, 10, shared_bytes=64)
    assert x.tolist() == [4 + 2 + 10 + 2, torch.finfo().min]
    assert kernel.compile("sm_75").startswith(b"\x7fELF")
    analyses = lab.analyze(
        kernel, time_limit=120
    )  # Its headers take seconds, and many more on a busy machine.
    assert [analysis.name for analysis in analyses] == ["div<float>"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("__global__ void k(float* x) {\n  if (x) x[0] = 1; }\n  x[1] = 2;\n}", r"cell\(3\)"),
        ("__global__ void k(float* x) {\n  if (x) { x[0] = 1;\n}", r"cell\(3\).*expected a \"}\""),
        (
            "struct A { int n; }\n__global__ void k(float* x) { *x = A{1}.n; }",
            r"cell\([12]\).*expected a \";\"",
        ),
        (
            "float one() { return 1; }\n__global__ void k(float* x) { *x = one(); }",
            "one is a host .* __device__",
        ),
        ("__global__ void k(float* x);", "declares k, but its body is in another file"),
        (
            "template <class T> __global__ void k(T* x) {}",
            "every argument of template <class T>, as in k<float>",
        ),
        ("const int expf = 2;\n__global__ void k(float* x) { *x = expf(0); }", r"cell\(1\).*expf"),
        ("void k(float* x) { *x = 1; }", "k is a host function: mark it __global__"),
        ('#include "mine.h"\n__global__ void k(float* x) { *x = SIZE; }', "(?s)SIZE.*not found: mine.h"),
        ("const Oops N = 1;\n__global__ void k(float* x) { *x = N; }", r"cell\(1\).*Oops"),
        (
            "const int N = 3;\nstatic_assert(N % 2 == 0);\n__global__ void k(float* x) { *x = N; }",
            "static assertion",
        ),
    ],
)
def test_a_mistake_is_reported_and_never_cut_away(source, words, device):
    with pytest.raises(cuda.CompileError, match=words):
        cuda.Module(source, name="cell")["k"](1, 1, torch.zeros(4, device=device))


@pytest.mark.parametrize(
    "declaration",
    [
        "template <class T, int N = (2 > 1)> struct alignas(sizeof(T) * N) Box { T v; }; using B = Box<int>;",
        "template <int> struct Base {}; struct __align__(8) B : Base<sizeof(int)> { int v; B(int) {} } ;",
        "struct B { int v, w; __device__ B(int); }; __device__ B::B(int n) : v{n}, w{n} {}",
        "struct B { int v; }; __device__ B pick(B a = {}, B b = {2}) { return a; }\n#define B pick",
        "struct B {\n int v;\n public: void show() { std::cout << v; }\n};",
        "typedef struct { int v; } *Pointer, B;",
    ],
)
def test_a_declaration_is_kept_whole(declaration):
    made = "B({1})" if "pick" in declaration else "B{1}"
    source = Source.read(f'{declaration}\n__global__ void k(int* x) {{ *x = {made}.v; printf("a" """b"); }}')
    assert cuda.Kernel(source, "k").compile("sm_90")


def test_an_extensions_accessors_take_tensors_of_any_strides(device):
    kernel = cuda.Module("""#include <torch/extension.h>
        #if CUDA_VERSION >= 11000
        template <typename scalar_t> __global__ void k(
            const torch::PackedTensorAccessor32<scalar_t, 2, torch::RestrictPtrTraits> x,
            at::PackedTensorAccessor64<scalar_t, 1> sums) {
            for (int i = 0; i < x.size(1); i++) sums[threadIdx.x] += x[threadIdx.x][i];
        }
        #endif""")["k<float>"]
    x, sums = torch.arange(12.0, device=device).view(4, 3).T, torch.zeros(6, device=device)[::2]
    kernel(1, 3, x, sums)
    assert torch.equal(sums, x.sum(1))
    with pytest.raises(TypeError, match=r"argument 1 .* 2 dimensions"):
        kernel(1, 3, sums, sums)


def test_printf(device, capfd):
    x = torch.full([1], 1.5, device=device)
    cuda.Module(r'__global__ void k(float* x) { printf("%.1f “%s” %lld\n", *x, "a", 1ll << 40); }')["k"](
        1, 1, x
    )
    if x.is_cuda:
        torch.cuda.synchronize()
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == f"1.5 “a” {2**40}\n"


def test_joined_modules_keep_their_names_and_lines(device):
    helper = cuda.Module("\n__device__ float one() { return ONE; }", name="helper_cu")
    kernel = cuda.Module("__global__ void k(float* x) { *x = one(); }", name="kernel_cu")
    x = torch.zeros(1, device=device)
    cuda.Module("#define ONE 1", helper, kernel)["k"](1, 1, x)
    assert x.item() == 1
    with pytest.raises(cuda.CompileError, match=r"helper_cu\(2\).*ONE"):
        cuda.Module(helper, kernel)["k"](1, 1, x)


@pytest.mark.parametrize(
    ("body", "lacking"),
    [
        ('asm("rcp.rz.f32 %0, %0;" : "+f"(x[0]));', "inline PTX with rcp.rz.f32"),
        ("cooperative_groups::this_grid().sync();", "a barrier across the grid"),
        ("*x = tex1Dfetch<float>(cudaTextureObject_t(x[1]), 0);", "cudaTextureObject_t|tex1Dfetch"),
        ("*x = cooperative_groups::this_cluster().num_blocks();", "cooperative_groups::this_cluster"),
        ("float* p = (float*)malloc(4); *p = 1; *x = *p; free(p);", "malloc in a kernel"),
    ],
)
def test_the_cpu_says_what_it_cannot_run(body, lacking):
    with pytest.raises(CpuCannotRun, match=f"^the CPU cannot run ({lacking})"):
        cuda.Module(f"__global__ void k(float* x) {{ {body} }}")["k"](1, 1, torch.zeros(4))


HOST_PIECES = [
    "int main() { k<<<1, 1>>>(0); }",
    'std::string s = "}";',
    "void log(std::ostream& o) { o << '{'; }",
    "__global__ void other() { oops; }",
    "namespace host { struct Timer { cudaEvent_t e; }; }",
    "template <class T> T twice(T t) { return 2 * t; }",
    "/* __global__ void k() { */",
]


@given(st.lists(st.sampled_from(HOST_PIECES), max_size=8), st.randoms())
def test_a_kernel_takes_what_it_needs_and_nothing_else(pieces, rng):
    needed = [
        "const int N = 2;",
        "__device__ int f() { return N; }",
        "__global__ void k(int* x) { *x = f(); }",
    ]
    lines = list(needed)
    for piece in pieces:
        lines.insert(rng.randint(0, len(lines)), piece)
    kept = Selection(Source.read("\n".join(lines)), ["k"]).text().splitlines()
    assert len(kept) == len(lines)
    assert [line for line in kept if line.strip() and not line.startswith(("namespace", "/*"))] == needed
