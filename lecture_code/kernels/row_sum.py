"""out = (x * scale).sum(-1) + shift

`x` is [..., cols] and `out` is [...]. The sum is taken in float32, in an order that the shape and the layout
fix, so a call can be repeated bit for bit.

Counted in tensors the size of `x`, eager PyTorch reads 2 and writes 1. The fused kernel reads 1.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.alignment import split_at_16
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.matmul import as_matrix
from lecture_code.kernels.parts.partial_sums import add_partials, new_partials
from lecture_code.kernels.parts.spans import locate_span, pointers_at, span_of
from lecture_code.kernels.parts.tiling.rows import row_sum_tile
from lecture_code.kernels.support import (
    check_number,
    check_tensors,
    flatten_rows,
    launch,
)


def row_sum_reference(x: Tensor, *, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    return (x * scale).sum(-1) + shift


# ---- Kernels ----


@triton.jit
def load_scaled(pointers: tl.tensor, mask: tl.tensor, scale: tl.tensor) -> tl.tensor:
    # Each element is read once, so it should not push anything else out of the cache.
    return tl.load(pointers, mask, other=0.0, eviction_policy="evict_first").to(tl.float32) * scale


@triton.jit
def short_rows_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor, x_stride: tl.tensor,
    scale: tl.tensor, shift: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums BLOCK_ROWS whole rows."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    col = tl.arange(0, BLOCK_COLS)
    mask = (row < rows)[:, None] & (col < cols)[None, :]
    tile = load_scaled(x_ptr + row[:, None] * x_stride + col[None, :], mask, scale)
    tl.store(out_ptr + row, tl.sum(tile, axis=1) + shift, row < rows)


@triton.jit
def long_rows_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor, x_stride: tl.tensor, lead: tl.tensor,
    chunks: tl.tensor, scale: tl.tensor, shift: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums one of a row's `chunks` pieces. x starts `lead` elements after a multiple of 16 bytes."""
    row, chunk = (tl.program_id(0) // chunks).to(tl.int64), (tl.program_id(0) % chunks).to(tl.int64)
    x_ptr, row_start = tl.multiple_of(x_ptr - lead, 16), row * x_stride + lead
    start = row_start + chunk * BLOCK
    end = tl.minimum(start + BLOCK, row_start + cols)

    # A 16-byte load must start at a multiple of 16 bytes, and a row of odd width does not. So one load takes
    # the aligned middle of the piece, and another the few elements before and after it.
    middle_start, middle_end, edge, is_edge = split_at_16(start, end)
    middle = middle_start + tl.arange(0, BLOCK)

    edges = load_scaled(x_ptr + edge, is_edge, scale)
    values = load_scaled(x_ptr + middle, middle < middle_end, scale)
    tl.store(out_ptr + chunk * rows + row, tl.sum(values) + tl.sum(edges) + tl.where(chunk == 0, shift, 0.0))


@triton.jit
def strided_rows_kernel(
    x: tl.tuple, out_ptr: tl.tensor, span: tl.tensor, splits: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """In a transposed matrix, neighbouring rows lie side by side. So a program takes many, and walks along them."""
    row, split, positions = locate_span(x.cols, span, splits, None, BLOCK_ROWS)
    acc = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for step in range(0, span, BLOCK_COLS):
        col = positions[0] + step + tl.arange(0, BLOCK_COLS)[None, :]
        acc += load_scaled(pointers_at(x, row, col), (row < x.rows) & (col < x.cols), scale)
    total = tl.sum(acc, axis=1, keep_dims=True) + tl.where(split == 0, shift, 0.0)
    tl.store(out_ptr + split * x.rows + row, total, row < x.rows)


# ---- Formulas, for higher derivatives ----


def forward_formula(x: Tensor, dtype: torch.dtype, scale: float, shift: float) -> Tensor:
    return row_sum_reference(x.float(), scale=scale, shift=shift).to(dtype)


# ---- Launchers ----


def forward_output(x: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=dtype)


@opaque(forward_output, formula=forward_formula)
def _forward(x: Tensor, dtype: torch.dtype, scale: float, shift: float) -> Tensor:
    out = forward_output(x, dtype)
    if not math.isfinite(scale):  # The zeros that pad a tile would become NaN.
        x, scale = x * scale, 1.0
    x = flatten_rows(x)
    tile = row_sum_tile(x)
    chunks = max(tile.across, 1)  # An empty row still gets its shift.
    partials, programs = new_partials(out, chunks), tile.down * chunks
    if x.stride(1) != 1:
        launch(
            strided_rows_kernel, programs, as_matrix(x), partials, span_of(tile, x.shape[1]), chunks, scale, shift,
            BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
        )  # fmt: skip
    elif tile.rows == 1 and tile.cols > 1024:
        launch(
            long_rows_kernel, programs, x, partials, *x.shape, x.stride(0), x.data_ptr() % 16 // x.itemsize, chunks,
            scale, shift, BLOCK=tile.cols, num_warps=tile.warps,
        )  # fmt: skip
    else:
        launch(
            short_rows_kernel, programs, x, partials, *x.shape, x.stride(0), scale, shift,
            BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
        )  # fmt: skip
    return add_partials(out, partials)


# ---- Autograd ----


ROW_SUM_LAUNCHERS = {"Triton": _forward}  # The CUDA version adds its own.


class RowSum(FusedFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, scale: float, shift: float, language: str) -> Tensor:
        ctx.shape, ctx.dtype, ctx.scale = x.shape, x.dtype, scale
        return ROW_SUM_LAUNCHERS[language](x, dtype, scale, shift)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        # All of a row's elements get the same gradient. A stride of 0 says so, and no kernel has to write it.
        grad_row = (grad_out if ctx.scale == 1 else grad_out * ctx.scale).to(ctx.dtype)
        return grad_row.unsqueeze(-1).expand(ctx.shape), None, None, None, None


def check_arguments(x: Tensor, scale: float, shift: float) -> tuple[Tensor, torch.dtype, float, float]:
    """Return the arguments as the launcher takes them, or say what is wrong with them."""
    check_tensors(x=x)
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    # Under autocast on a GPU, torch.sum returns float32.
    dtype = torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype
    return x, dtype, check_number("scale", scale), check_number("shift", shift)


@planned
def row_sum(x: Tensor, *, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    """`(x * scale).sum(-1) + shift`."""
    arguments = check_arguments(x, scale, shift)
    return record(RowSum, *arguments, "Triton") if needs_grad(x) else _forward(*arguments)
