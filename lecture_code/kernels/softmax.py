"""out = exp(x - max x) / sum(exp(x - max x)), along the last dimension

Written out in eager operations, that reads 5 tensors of x's size and writes 3. Here a row that fits in registers is
read once and written once, as in `torch.softmax`. A longer row is read twice, for the online softmax finds its maximum
and its sum in one pass. The backward pass needs only the output.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.tiling import card_of
from lecture_code.kernels.support import as_rows, cdiv, check_tensors, launch, next_power_of_2

WIDEST_SOFTMAX = 16384  # A longer row does not fit in a program's registers.
SOFTMAX_STEP = 4096  # It is read this many elements at a time.


def softmax_reference(x: Tensor) -> Tensor:
    return torch.softmax(x, dim=-1)


# ---- Kernels ----


@triton.jit
def softmax_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    WHOLE_ROW: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    col = tl.arange(0, BLOCK_COLS)[None, :]
    x_ptr, out_ptr = x_ptr + row * x_stride + col, out_ptr + row * cols + col
    if WHOLE_ROW:
        mask = (row < rows) & (col < cols)
        x = tl.load(x_ptr, mask, other=-float("inf")).to(tl.float32)
        weights = tl.exp(x - tl.max(x, axis=1, keep_dims=True))
        tl.store(out_ptr, weights * tl.div_rn(1.0, tl.sum(weights, axis=1, keep_dims=True)), mask)
    else:
        peak = tl.full([BLOCK_ROWS, 1], -3.4028234e38, tl.float32)  # Not -inf, for -inf - -inf is NaN.
        total = tl.zeros([BLOCK_ROWS, 1], tl.float32)
        for start in range(0, cols, BLOCK_COLS):
            mask = (row < rows) & (col < cols - start)
            x = tl.load(x_ptr + start, mask, other=-float("inf")).to(tl.float32)
            new_peak = tl.maximum(peak, tl.max(x, axis=1, keep_dims=True))
            total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak), axis=1, keep_dims=True)
            peak = new_peak
        for start in range(0, cols, BLOCK_COLS):
            mask = (row < rows) & (col < cols - start)
            x = tl.load(x_ptr + start, mask).to(tl.float32)
            tl.store(out_ptr + start, tl.exp(x - peak) * tl.div_rn(1.0, total), mask)


@triton.jit
def softmax_backward_kernel(
    grad_x_ptr: tl.tensor, out_ptr: tl.tensor, grad_ptr: tl.tensor, grad_stride: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, WHOLE_ROW: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """grad_x = out * (grad - its mean, weighted by out). Once rounded, `out` does not add up to exactly 1."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    col = tl.arange(0, BLOCK_COLS)[None, :]
    grad_x_ptr, out_ptr = grad_x_ptr + row * cols + col, out_ptr + row * cols + col
    grad_ptr += row * grad_stride + col
    weighted, total = tl.zeros([BLOCK_ROWS, 1], tl.float32), tl.zeros([BLOCK_ROWS, 1], tl.float32)
    if not WHOLE_ROW:
        for start in range(0, cols, BLOCK_COLS):
            mask = (row < rows) & (col < cols - start)
            out = tl.load(out_ptr + start, mask, other=0.0).to(tl.float32)
            weighted += tl.sum(out * tl.load(grad_ptr + start, mask, other=0.0), axis=1, keep_dims=True)
            total += tl.sum(out, axis=1, keep_dims=True)
    for start in range(0, BLOCK_COLS if WHOLE_ROW else cols, BLOCK_COLS):
        mask = (row < rows) & (col < cols - start)
        out = tl.load(out_ptr + start, mask, other=0.0).to(tl.float32)
        grad = tl.load(grad_ptr + start, mask, other=0.0).to(tl.float32)
        if WHOLE_ROW:
            weighted = tl.sum(out * grad, axis=1, keep_dims=True)
            total = tl.sum(out, axis=1, keep_dims=True)
        # In float16, all of a row may have underflowed.
        mean = tl.where(total > 0, tl.div_rn(weighted, total), weighted)
        tl.store(grad_x_ptr + start, out * (grad - mean), mask)


# ---- Formulas, for higher derivatives ----


def _forward_formula(x: Tensor, dtype: torch.dtype) -> Tensor:
    return softmax_reference(x.float()).to(dtype)


def _backward_formula(out: Tensor, grad_out: Tensor, dtype: torch.dtype) -> Tensor:
    out, grad_out = out.float(), grad_out.float()
    return (out * (grad_out - (grad_out * out).sum(-1, keepdim=True))).to(dtype)


# ---- Launchers ----


def _launch_on_rows(kernel: Any, result: Tensor, *args: Any) -> None:
    rows, cols = result.shape
    whole_row = cols <= WIDEST_SOFTMAX
    block_cols = next_power_of_2(cols) if whole_row else SOFTMAX_STEP
    block_rows = max((2**17 if card_of(result).interpreted else 2048) // block_cols, 1)
    block_rows = min(block_rows, next_power_of_2(rows))
    launch(
        kernel, cdiv(rows, block_rows) if cols else 0, result, *args, rows, cols, whole_row, block_rows, block_cols,
        num_warps=min(max(block_cols // 512, 4), 16),
    )  # fmt: skip


@opaque(lambda x, dtype: x.new_empty(x.shape, dtype=dtype), formula=_forward_formula)
def _forward(x: Tensor, dtype: torch.dtype) -> Tensor:
    out, x = x.new_empty(x.shape, dtype=dtype), as_rows(x)
    _launch_on_rows(softmax_kernel, out.view(x.shape), x, x.stride(0))
    return out


@opaque(lambda out, _, dtype: out.new_empty(out.shape, dtype=dtype), formula=_backward_formula)
def _backward(out: Tensor, grad_out: Tensor, dtype: torch.dtype) -> Tensor:
    grad_x, out, grad_out = out.new_empty(out.shape, dtype=dtype), out.contiguous(), as_rows(grad_out)
    _launch_on_rows(softmax_backward_kernel, grad_x.view(grad_out.shape), out, grad_out, grad_out.stride(0))
    return grad_x


# ---- Autograd ----


class FusedSoftmax(FusedFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
        out = _forward(x, dtype)
        ctx.save_for_backward(out)
        ctx.dtype = x.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        (out,) = ctx.saved_tensors
        return _backward(out, grad_out, ctx.dtype), None


@planned
def softmax(x: Tensor) -> Tensor:
    """The softmax over the last dimension. As in PyTorch, autocast on a GPU makes the result float32."""
    check_tensors(x=x)
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    dtype = torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype
    return record(FusedSoftmax, x, dtype) if needs_grad(x) else _forward(x, dtype)
