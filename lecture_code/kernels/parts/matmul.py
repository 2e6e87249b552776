"""The tiled matmul that the linear layers are built on. Each adds its own start and its own epilogue.

float32 is multiplied in full precision, never as TF32.
"""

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
    program: tl.tensor, rows: tl.tensor, cols: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> tl.tensor:
    """The first row and the first column of a program's tile.

    Programs go down a band of 8 tiles before they move right. Those that run together then cover a squarish
    patch, and find most of their operands in the L2 cache.
    """
    band_size = 8 * ((cols - 1) // BLOCK_COLS + 1)
    top, place = program // band_size * 8, program % band_size
    height = tl.minimum((rows - 1) // BLOCK_ROWS + 1 - top, 8)  # The last band may be lower.
    return (top + place % height) * BLOCK_ROWS, place // height * BLOCK_COLS


@triton.jit
def grouped_tile(
    program: tl.tensor, rows: tl.tensor, cols: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> tl.tensor:
    """A program's rows, as a column vector, and its columns, as a row vector, in 64 bits."""
    down, across = grouped_corner(program, (rows - 1) // BLOCK_ROWS + 1, (cols - 1) // BLOCK_COLS + 1, 1, 1)
    row = down.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    col = across.to(tl.int64) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    return row[:, None], col[None, :]


@triton.jit
def add_dot(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if left.dtype == tl.float32:
        # Summing each step apart rounds the large total less often. The compiler would fold a `+` into the dot.
        total = tl.fma(tl.dot(left, right, input_precision="ieee"), 1.0, total)
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def add_product(
    total: tl.tensor, a: tl.tuple, b: tl.tuple, row: tl.tensor, col: tl.tensor,
    first: tl.tensor, last: tl.tensor, BLOCK_DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """total + a[row, first:last] @ b[first:last, col]. `last` ends a step of BLOCK_DEPTH, or the matrices."""
    for start in range(first, last, BLOCK_DEPTH):
        inner = start + tl.arange(0, BLOCK_DEPTH)
        total = add_dot(total, load_matrix(a, row, inner[None, :]), load_matrix(b, inner[:, None], col))
    return total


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
