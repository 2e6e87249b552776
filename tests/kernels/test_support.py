"""The support module, and its uses of private names in torch and Triton."""

import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from lecture_code.kernels import support
from lecture_code.kernels.parts import plans, tiling


@triton.jit
def arithmetic_kernel(a_ptr, b_ptr, out_ptr, repeats, N: tl.constexpr):
    index = tl.arange(0, N)
    a, b = tl.load(a_ptr + index), tl.load(b_ptr + index)
    for _ in range(repeats):
        a = a + b
    tl.store(out_ptr + index, a)


@triton.jit
def dot_kernel(a_ptr, out_ptr):
    index = 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :]
    a = tl.load(a_ptr + index)
    tl.store(out_ptr + index, tl.dot(a, a) + a.to(tl.float32).sum())


@triton.jit
def maximum_kernel(x_ptr):
    tl.store(x_ptr, tl.maximum(tl.load(x_ptr), 0.0))


def test_bfloat16_adds_and_rounds_as_torch_does(device):
    a, b, out = torch.randn(3, 64, device=device, dtype=torch.bfloat16)
    support.launch(arithmetic_kernel, 1, a, b, out, 2, N=64)
    assert torch.equal(out, a + b + b)


def test_bfloat16_dots_and_library_functions(device):
    a, out = torch.randn(16, 16, device=device, dtype=torch.bfloat16), torch.empty(16, 16, device=device)
    support.launch(dot_kernel, 1, a, out)
    torch.testing.assert_close(out, a.float() @ a.float() + a.float().sum())


def test_maximum_drops_a_nan_as_a_gpu_does(device):
    x = torch.tensor([torch.nan], device=device)
    support.launch(maximum_kernel, 1, x)
    assert x.item() == 0


@pytest.mark.gpu
def test_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert plans.current_stream(torch.cuda.current_device()) == stream.cuda_stream


def test_shared_memory(device):
    assert 48 * 1024 <= tiling.card_of(torch.empty(0, device=device)).shared_bytes < 1024 * 1024


@given(rows=st.integers(1, 10**7), cols=st.integers(1, 10**7))
def test_tiles_cover_a_matrix(rows, cols):
    tile = tiling.cover(rows, cols, elements=2048, max_cols=256)
    assert tile.rows * tile.cols == 2048 and tile.cols <= 256
    assert tile.programs == len(range(0, rows, tile.rows)) * len(range(0, cols, tile.cols))


def test_an_interpreted_launch_leaves_the_compiler_working(tmp_path):
    """In a new process, since the first import of Triton's code generator is what counts."""
    (script := tmp_path / "script.py").write_text("""
import torch, triton, triton.language as tl
from lecture_code import kernels
from lecture_code.lab.internals import compile_triton

@triton.jit
def smaller(out_ptr, a, b):
    tl.store(out_ptr, min(a, b))

triton.knobs.compilation.always_compile = True
kernels.softmax(torch.ones(2, 3))
assert "minsi" in compile_triton(smaller, "sm_90", torch.zeros(1), 2, 3).asm["ttir"]
""")
    subprocess.run([sys.executable, script], check=True)
