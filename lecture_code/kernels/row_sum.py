"""out = (x * scale).sum(-1) + shift

`x` is [..., cols] and `out` is [...]. The sum is taken in float32, in an order that the shape and the layout
fix, so a call can be repeated bit for bit.

Counted in tensors the size of `x`, eager PyTorch reads 2 and writes 1. The fused kernel reads 1.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.alignment import split_at_16
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.support import as_rows, cdiv, check_number, check_tensors, launch, next_power_of_2

SHORT_ROW = 2048  # Rows up to this long are taken a tile at a time.
CHUNK = 8192  # Longer ones are cut into pieces of this size. Many brief programs keep memory busier than a few loops.


def row_sum_reference(x: Tensor, *, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    return (x * scale).sum(-1) + shift


# ---- Kernels ----


@triton.jit
def load_scaled(pointers: tl.tensor, mask: tl.tensor, scale: tl.tensor) -> tl.tensor:
    # Each element is read once, so it should not push anything else out of the cache.
    values = tl.load(pointers, mask, eviction_policy="evict_first").to(tl.float32)
    return tl.where(mask, values * scale, 0.0)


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
    x_ptr: tl.tensor, out_ptr: tl.tensor, cols: tl.tensor, x_stride: tl.tensor, chunks: tl.tensor,
    scale: tl.tensor, shift: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums one of a row's `chunks` pieces."""
    row, chunk = (tl.program_id(0) // chunks).to(tl.int64), (tl.program_id(0) % chunks).to(tl.int64)
    start = row * x_stride + chunk * BLOCK
    end = tl.minimum(start + BLOCK, row * x_stride + cols)

    # A 16-byte load must start at a multiple of 16 bytes, and a row of odd width does not. So one load takes
    # the aligned middle of the piece, and another the few elements before and after it.
    middle_start, middle_end, edge, is_edge = split_at_16(start, end)
    middle = middle_start + tl.arange(0, BLOCK)

    edges = load_scaled(x_ptr + edge, is_edge, scale)
    values = load_scaled(x_ptr + middle, middle < middle_end, scale)
    tl.store(out_ptr + tl.program_id(0), tl.sum(values) + tl.sum(edges) + shift)


# ---- Formulas, for higher derivatives ----


def forward_formula(x: Tensor, dtype: torch.dtype, scale: float, shift: float) -> Tensor:
    return row_sum_reference(x.float(), scale=scale, shift=shift).to(dtype)


# ---- Launchers ----


def _sum_rows(x: Tensor, out: Tensor, scale: float, shift: float) -> None:
    rows, cols = x.shape
    block, chunks = min(next_power_of_2(cols), CHUNK), cdiv(cols, CHUNK)
    if cols <= SHORT_ROW:
        block_rows = cdiv(1024, block)
        warps = max(min(block_rows, 4), block // 1024)  # A warp that has a row to itself needs no barrier.
        launch(
            short_rows_kernel, cdiv(rows, block_rows), x, out, rows, cols, x.stride(0), scale, shift,
            block_rows, block, num_warps=warps,
        )  # fmt: skip
        return

    sums = out if chunks == 1 else x.new_empty(rows, chunks, dtype=torch.float32)
    launch(
        long_rows_kernel, rows * chunks, x, sums, cols, x.stride(0), chunks, scale, shift if chunks == 1 else 0.0,
        block, num_warps=block // 512,  # With 16 elements, a thread has all its loads in flight at once.
    )  # fmt: skip
    if chunks > 1:  # Programs cannot wait for one another, so a second launch adds up their results.
        _sum_rows(sums, out, 1.0, shift)


def forward_output(x: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=dtype)


@opaque(forward_output, formula=forward_formula)
def _forward(x: Tensor, dtype: torch.dtype, scale: float, shift: float) -> Tensor:
    out = forward_output(x, dtype)
    if out.numel() > 0:
        _sum_rows(as_rows(x), out, scale, shift)
    return out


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
        grad_row = (grad_out * ctx.scale).to(ctx.dtype)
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
