"""The tiled GEMM, [M, K] @ [K, N], that the linear layers are built on. Each adds its own start and epilogue."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.support import (
    check_shape,
    check_tensors,
    given,
)

IEEE = tl.constexpr("ieee")

# ---- In a kernel ----


class Matrix(NamedTuple):
    """A 2-D tensor as a kernel sees it. Any strides will do, so a transpose costs nothing."""

    ptr: Any
    rows: Any
    cols: Any
    row_stride: Any
    col_stride: Any


def as_matrix(tensor: Tensor | None) -> Any:
    return None if tensor is None else Matrix._make((tensor, *tensor.shape, *tensor.stride()))


@triton.jit
def load_matrix(matrix: tl.tuple, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    """What lies outside is 0, which adds nothing to a product."""
    ptr = matrix.ptr + row.to(tl.int64) * matrix.row_stride + col.to(tl.int64) * matrix.col_stride
    return tl.load(ptr, (row < matrix.rows) & (col < matrix.cols), other=0.0)


@triton.jit
def store_matrix(matrix: tl.tuple, row: tl.tensor, col: tl.tensor, tile: tl.tensor) -> None:
    ptr = matrix.ptr + row.to(tl.int64) * matrix.row_stride + col.to(tl.int64) * matrix.col_stride
    tl.store(ptr, tile, (row < matrix.rows) & (col < matrix.cols))


@triton.jit
def add_bias(tile: tl.tensor, bias_ptr: tl.tensor, col: tl.tensor, cols: tl.tensor) -> tl.tensor:
    if bias_ptr is not None:
        tile += tl.load(bias_ptr + col, col < cols, other=0.0).to(tl.float32)
    return tile


@triton.jit
def grouped_corner(
    program: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """The first row and the first column of a program's tile, in grouped ordering.

    Programs go down a group of 8 tiles before they move right. Those that run together then cover a squarish
    patch, and find most of their operands in the L2 cache.
    """
    group_size = 8 * ((N - 1) // BLOCK_N + 1)
    top, place = program // group_size * 8, program % group_size
    height = tl.minimum((M - 1) // BLOCK_M + 1 - top, 8)  # The last group may be lower.
    return (top + place % height) * BLOCK_M, place // height * BLOCK_N


@triton.jit
def grouped_tile(
    program: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """A program's rows, as a column vector, and its columns, as a row vector, in 64 bits."""
    down, across = grouped_corner(program, (M - 1) // BLOCK_M + 1, (N - 1) // BLOCK_N + 1, 1, 1)
    row = down.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    col = across.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    return row[:, None], col[None, :]


@triton.jit
def split_k_tile(
    program: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Under split-K, several programs share a tile. This gives a program's part of K, and its rows and columns."""
    tiles = ((M - 1) // BLOCK_M + 1) * ((N - 1) // BLOCK_N + 1)
    row, col = grouped_tile(program % tiles, M, N, BLOCK_M, BLOCK_N)
    return (program // tiles).to(tl.int64), row, col


@triton.jit
def round_off(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Round a float32's last bits away: 13 leave a TF32, and 16 a bfloat16."""
    half = tl.where(tl.abs(x) < 3.39e38, 1 << (BITS - 1), 0)  # The largest numbers, and NaN, would overflow.
    return ((x.to(tl.int32, bitcast=True) + half) & -(1 << BITS)).to(tl.float32, bitcast=True)


@triton.jit
def bfloat16_terms(x: tl.tensor) -> tl.tensor:
    """Three bfloat16 numbers whose sum is exactly x. Cutting bits off is quicker than converting there and back."""
    high = round_off(x, 16)
    middle = ((x - high).to(tl.int32, bitcast=True) & -(1 << 16)).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), middle.to(tl.bfloat16), (x - high - middle).to(tl.bfloat16)


@triton.jit
def dot_bf16x6(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a @ b in float32's precision, on the tensor cores. Of the terms' nine products, three are too small to count."""
    a_high, a_middle, a_low = bfloat16_terms(a)
    b_high, b_middle, b_low = bfloat16_terms(b)
    rest = tl.dot(a_middle, b_middle)
    rest = tl.dot(a_high, b_low, tl.dot(a_low, b_high, rest))
    rest = tl.dot(a_high, b_middle, tl.dot(a_middle, b_high, rest))
    # An infinity's other terms are NaN. The last product alone tells which infinity or NaN the result is.
    return tl.dot(a_high, b_high, tl.where(rest == rest, rest, 0.0))


@triton.jit
def add_dot(acc: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr = IEEE) -> tl.tensor:
    """acc + a @ b, with b rounded to a's dtype. PRECISION says how to multiply float32."""
    b = b.to(a.dtype)
    if a.dtype != tl.float32:
        acc = tl.dot(a, b, acc)
    elif (
        PRECISION == "tf32"
    ):  # As cuBLAS, round. The tensor cores would truncate, and so shrink every product.
        acc = tl.dot(round_off(a, 13), round_off(b, 13), acc, input_precision="tf32")
    else:  # Summing each step apart rounds the large total less often. The compiler would fold a `+` into the dot.
        step = dot_bf16x6(a, b) if PRECISION == "bf16x6" else tl.dot(a, b, input_precision="ieee")
        acc = tl.fma(step, 1.0, acc)
    return acc


@triton.jit
def add_product(
    acc: tl.tensor, a: tl.tuple, b: tl.tuple, row: tl.tensor, col: tl.tensor,
    first: tl.tensor, last: tl.tensor, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr = IEEE,
) -> tl.tensor:  # fmt: skip
    """acc + a[row, first:last] @ b[first:last, col]. `last` ends a step of BLOCK_K, or the matrices."""
    if (
        acc.shape[0] == 1
    ):  # One row has no use for the tensor cores. Each thread keeps sums of its own to the end.
        terms = tl.zeros([BLOCK_K, acc.shape[1]], tl.float32)
        for start in range(first, last, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)[:, None]
            terms += load_matrix(a, row, k).to(tl.float32) * load_matrix(b, k, col).to(tl.float32)
        acc += tl.sum(terms, axis=0, keep_dims=True)
    else:
        for start in range(first, last, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            acc = add_dot(acc, load_matrix(a, row, k[None, :]), load_matrix(b, k[:, None], col), PRECISION)
    return acc


# ---- Arguments ----


def check_layer(x: Tensor, weight: Tensor, bias: Tensor | None, power: int = 1) -> None:
    """Insist on a layer that takes x's last dimension, to the given power."""
    check_tensors(x=x, weight=weight, **given(bias=bias))
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1] ** power:
        raise ValueError(
            f"weight must be a matrix with {x.shape[-1] ** power} columns, got shape {list(weight.shape)}"
        )
    if bias is not None:
        check_shape("bias", bias, (weight.shape[0],))


def matmul_dtype(x: Tensor, **others: Tensor | None) -> torch.dtype:
    """The dtype that a matmul runs in: autocast's, or else x's, which the others must then share."""
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    for name, tensor in others.items():
        if tensor is not None and tensor.dtype != x.dtype:
            raise TypeError(f"{name} must be {x.dtype} like x, got {tensor.dtype}")
    return x.dtype


def cast_operands(x: Tensor, **others: Tensor | None) -> list[Any]:
    dtype = matmul_dtype(x, **others)
    return [t if t is None or t.dtype == dtype else t.to(dtype) for t in (x, *others.values())]
