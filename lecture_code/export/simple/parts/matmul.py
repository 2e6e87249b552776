"""A tiled matmul, [M, K] @ [K, N]. A matrix reaches a kernel with its sizes and strides, so a transpose is free."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.checks import (
    expect_between,
)


def matrix(tensor: Tensor) -> tuple[Any, ...]:
    return tensor, *tensor.shape, *tensor.stride()


@triton.jit
def load(m: tl.tuple, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    ptr, rows, cols, row_stride, col_stride = m
    return tl.load(ptr + row * row_stride + col * col_stride, (row < rows) & (col < cols), other=0.0)


@triton.jit
def my_tile(BLOCK: tl.constexpr) -> tl.tensor:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return row[:, None], col[None, :]


@triton.jit
def accumulate(acc: tl.tensor, a: tl.tuple, b: tl.tuple, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    """acc + a[row, :] @ b[:, col]"""
    for start in range(0, a[2], 32):
        k = start + tl.arange(0, 32)
        acc = tl.dot(load(a, row, k[None, :]), load(b, k[:, None], col), acc, input_precision="ieee")
    return acc


def tile_grid(M: int, N: int, block: int) -> tuple[int, int]:
    expect_between("a product's number of elements", M * N, 1, 2**30)
    expect_between("a product's number of columns", N, 1, 65535 * block)  # A grid's second axis stops there.
    return triton.cdiv(M, block), triton.cdiv(N, block)


@triton.jit
def matmul_kernel(
    out_ptr: tl.tensor, a: tl.tuple, b: tl.tuple, M: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, col = my_tile(BLOCK)
    acc = accumulate(tl.zeros([BLOCK, BLOCK], tl.float32), a, b, row, col)
    tl.store(out_ptr + row * N + col, acc, (row < M) & (col < N))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    M, N = a.shape[0], b.shape[1]
    grid, out = tile_grid(M, N, 64), a.new_empty(M, N)
    matmul_kernel[grid](out, matrix(a), matrix(b), M, N, BLOCK=64)
    return out
