"""out = exp(x - max x) / sum(exp(x - max x)), along the last dimension

Written out in eager operations, that reads 5 tensors of x's size and writes 3. Here a row that fits in registers is
read once and written once, as in `torch.softmax`. A longer row is read twice, for the online softmax finds its max
and its denominator in one pass (`parts/long_softmax.py`). The backward pass needs only the output.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.long_softmax import long_softmax_, long_softmax_backward_, weighted_mean
from lecture_code.kernels.parts.matmul import as_matrix, load_matrix, store_matrix
from lecture_code.kernels.parts.tiling.rows import holds_rows, whole_rows_tile
from lecture_code.kernels.support import check_tensors, flatten_rows, launch


def softmax_reference(x: Tensor) -> Tensor:
    return torch.softmax(x, dim=-1)


# ---- Kernels ----


@triton.jit
def softmax_kernel(
    out_ptr: tl.tensor, x: tl.tuple, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    col = tl.arange(0, BLOCK_COLS).to(tl.int64)[None, :]
    mask = (row < x.rows) & (col < x.cols)
    logits = tl.load(x.ptr + row * x.row_stride + col * x.col_stride, mask, other=-float("inf")).to(
        tl.float32
    )
    weights = tl.exp(logits - tl.max(logits, axis=1, keep_dims=True))
    denominator = tl.sum(weights, axis=1, keep_dims=True)
    tl.store(out_ptr + row * x.cols + col, weights * tl.div_rn(1.0, denominator), mask)


@triton.jit
def softmax_backward_kernel(
    grad_x: tl.tuple, out: tl.tuple, grad_out: tl.tuple, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> None:
    """grad_x = out * (grad_out - its mean, weighted by out)."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    col = tl.arange(0, BLOCK_COLS)[None, :]
    weights, grad = load_matrix(out, row, col).to(tl.float32), load_matrix(grad_out, row, col).to(tl.float32)
    mean = weighted_mean(tl.sum(weights * grad, axis=1), tl.sum(weights, axis=1))
    store_matrix(grad_x, row, col, weights * (grad - mean[:, None]))


# ---- Formulas, for higher derivatives ----


def _forward_formula(x: Tensor, dtype: torch.dtype) -> Tensor:
    return softmax_reference(x.float()).to(dtype)


def _backward_formula(out: Tensor, grad_out: Tensor, dtype: torch.dtype) -> Tensor:
    out, grad_out = out.float(), grad_out.float()
    return (out * (grad_out - (grad_out * out).sum(-1, keepdim=True))).to(dtype)


# ---- Launchers ----


@opaque(lambda x, dtype: x.new_empty(x.shape, dtype=dtype), formula=_forward_formula)
def _forward(x: Tensor, dtype: torch.dtype) -> Tensor:
    out, x = x.new_empty(x.shape, dtype=dtype), flatten_rows(x)
    if holds_rows(x):
        tile = whole_rows_tile(x)
        launch(
            softmax_kernel, tile.programs, out, as_matrix(x),
            BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
        )  # fmt: skip
    else:
        long_softmax_(out.view(x.shape), x)
    return out


@opaque(lambda out, _, dtype: out.new_empty(out.shape, dtype=dtype), formula=_backward_formula)
def _backward(out: Tensor, grad_out: Tensor, dtype: torch.dtype) -> Tensor:
    grad_x = out.new_empty(out.shape, dtype=dtype)
    matrices = [flatten_rows(tensor) for tensor in (grad_x, out, grad_out)]
    if holds_rows(*matrices):
        tile = whole_rows_tile(*matrices)
        launch(
            softmax_backward_kernel, tile.programs, *map(as_matrix, matrices),
            BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
        )  # fmt: skip
    else:
        long_softmax_backward_(*matrices)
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
