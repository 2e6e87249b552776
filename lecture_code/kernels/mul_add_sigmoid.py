"""out = sigmoid(x * w + b)

`x`, `w` and `b` broadcast against one another, as in eager PyTorch.

Counted in tensors the size of `out`, and with all three of that size, eager PyTorch launches three kernels that
read 5 and write 3. The fused kernel reads 3 and writes 1. With a vector `w` and `b`, it is 3 and 3 against 1 and 1.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.alignment import aligned_like_rows
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.matmul import as_matrix, load_matrix, store_matrix
from lecture_code.kernels.parts.partial_sums import (
    add_all_partials,
    new_partials,
    rows_a_step,
    store_column_sums,
)
from lecture_code.kernels.parts.tiling.rows import column_sums_tile, pointwise_tile
from lecture_code.kernels.support import (
    check_tensors,
    flatten_rows,
    launch,
    promoted_dtype,
    tile_indices,
)


def mul_add_sigmoid_reference(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return torch.sigmoid(x * w + b)


# ---- Kernels ----


@triton.jit
def mul_add_sigmoid_kernel(
    out: tl.tuple, x: tl.tuple, w: tl.tuple, b: tl.tuple, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> None:
    """Broadcasting is a stride of 0: every row, or every column, reads the same memory."""
    row, col = tile_indices(out.cols, BLOCK_ROWS, BLOCK_COLS)
    col = aligned_like_rows(col, out.cols)
    z = load_matrix(x, row, col).to(tl.float32) * load_matrix(w, row, col) + load_matrix(b, row, col)
    store_matrix(out, row, col, tl.sigmoid(z))


@triton.jit
def take_gradient(
    ptr: tl.tensor, acc: tl.tensor, grad: tl.tensor, row: tl.tensor, col: tl.tensor, out: tl.tuple, SUM: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """An input that was broadcast gets the sum of its copies' gradients: "down" the columns, "across" or "both"."""
    if SUM == "down" or SUM == "both":
        acc += grad
    elif SUM == "across":
        part = (tl.program_id(0) % ((out.cols - 1) // grad.shape[1] + 1)).to(tl.int64)
        tl.store(ptr + part * out.rows + row, tl.sum(grad, axis=1, keep_dims=True), row < out.rows)
    elif ptr is not None:
        tl.store(ptr + row * out.cols + col, grad, (row < out.rows) & (col < out.cols))
    return acc


@triton.jit
def store_summed(ptr: tl.tensor, acc: tl.tensor, col: tl.tensor, cols: tl.tensor, SUM: tl.constexpr) -> None:
    if SUM == "down":
        store_column_sums(ptr, acc, col, cols)
    elif SUM == "both":
        tl.store(ptr + tl.program_id(0), tl.sum(acc))


@triton.jit
def mul_add_sigmoid_backward_kernel(
    out: tl.tuple, grad_out: tl.tuple, x: tl.tuple, w: tl.tuple,
    grad_x_ptr: tl.tensor, grad_w_ptr: tl.tensor, grad_b_ptr: tl.tensor,
    SUM_X: tl.constexpr, SUM_W: tl.constexpr, SUM_B: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    first_row, col = tile_indices(out.cols, BLOCK_ROWS, BLOCK_COLS)
    col = aligned_like_rows(col, out.cols)
    zeros = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    x_acc, w_acc, b_acc = zeros, zeros, zeros
    for start in range(0, out.rows, rows_a_step(tl.num_programs(0), out.cols, zeros)):
        row = first_row + start
        gate = load_matrix(out, row, col).to(tl.float32)
        grad_z = load_matrix(grad_out, row, col) * gate * (1 - gate)
        grad_x, grad_w = grad_z * load_matrix(w, row, col), grad_z * load_matrix(x, row, col)
        x_acc = take_gradient(grad_x_ptr, x_acc, grad_x, row, col, out, SUM_X)
        w_acc = take_gradient(grad_w_ptr, w_acc, grad_w, row, col, out, SUM_W)
        b_acc = take_gradient(grad_b_ptr, b_acc, grad_z, row, col, out, SUM_B)
    store_summed(grad_x_ptr, x_acc, col, out.cols, SUM_X)
    store_summed(grad_w_ptr, w_acc, col, out.cols, SUM_W)
    store_summed(grad_b_ptr, b_acc, col, out.cols, SUM_B)


# ---- Formulas, for higher derivatives ----


def _backward_formula(
    grad_out: Tensor, out: Tensor, x: Tensor, w: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    grad_z = torch.ops.aten.sigmoid_backward(grad_out, out)
    return grad_z * w, grad_z * x, grad_z


# ---- Launchers ----


def _broadcast(out: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [flatten_rows(tensor.expand_as(out)) for tensor in (out, *tensors)]


def _forward_output(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return x.new_empty(torch.broadcast_shapes(x.shape, w.shape, b.shape), dtype=promoted_dtype(x, w, b))


@opaque(_forward_output, formula=mul_add_sigmoid_reference)
def _forward(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    out = _forward_output(x, w, b)
    tile = pointwise_tile(*(matrices := _broadcast(out, x, w, b)))
    launch(
        mul_add_sigmoid_kernel, tile.programs, *map(as_matrix, matrices),
        BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return out


def _summed_way(shape: Sequence[int], out: Tensor) -> str | None:
    """Which way the kernel sums the gradient of an input of this shape, with `out` flattened to a matrix."""
    down = math.prod(shape[:-1]) == 1 and math.prod(out.shape[:-1]) != 1
    across = math.prod(shape[-1:]) == 1 and math.prod(out.shape[-1:]) != 1
    return "both" if down and across else "down" if down else "across" if across else None


def _new_gradient(shape: Sequence[int], dtype: torch.dtype | None, out: Tensor) -> Tensor:
    """An input that was broadcast over only some of the leading dimensions leaves that sum to autograd."""
    if dtype is None:
        return out.new_empty(0)
    leading = shape[:-1] if math.prod(shape[:-1]) == 1 else out.shape[:-1]
    last = shape[-1:] or (1,) * min(len(leading), 1)
    return out.new_empty(
        (*leading, *last), dtype=dtype if math.prod(leading) == math.prod(shape[:-1]) else out.dtype
    )


def _backward_outputs(
    grad_out: Tensor, out: Tensor, x: Tensor, w: Tensor, b_shape: Sequence[int], *dtypes: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor]:
    shapes = x.shape, w.shape, b_shape
    grad_x, grad_w, grad_b = (_new_gradient(*each, out) for each in zip(shapes, dtypes, strict=True))
    return grad_x, grad_w, grad_b


@opaque(_backward_outputs, formula=_backward_formula)
def _backward(
    grad_out: Tensor, out: Tensor, x: Tensor, w: Tensor, b_shape: Sequence[int],
    x_dtype: torch.dtype | None, w_dtype: torch.dtype | None, b_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """A gradient without a dtype is not wanted, and is left empty."""
    shapes, dtypes = (x.shape, w.shape, b_shape), (x_dtype, w_dtype, b_dtype)
    grads = _backward_outputs(grad_out, out, x, w, b_shape, *dtypes)
    ways = [_summed_way(shape, out) if dtype else None for shape, dtype in zip(shapes, dtypes, strict=True)]
    matrices = _broadcast(out, grad_out, x, w)
    tile = (column_sums_tile if "down" in ways or "both" in ways else pointwise_tile)(*matrices)
    parts = {None: 1, "down": tile.down, "across": tile.across, "both": tile.programs}
    partials = [
        new_partials(grad, parts[way]) if dtype else None
        for grad, way, dtype in zip(grads, ways, dtypes, strict=True)
    ]
    launch(
        mul_add_sigmoid_backward_kernel, tile.programs, *map(as_matrix, matrices), *partials,
        SUM_X=ways[0], SUM_W=ways[1], SUM_B=ways[2], BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    add_all_partials(list(zip(grads, partials, strict=True)))
    return grads


# ---- Autograd ----


class MulAddSigmoid(FusedFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        out = _forward(x, w, b)
        ctx.save_for_backward(out, x, w)
        ctx.b_shape, ctx.b_dtype = tuple(b.shape), b.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        (out, x, w), (for_x, for_w, for_b) = ctx.saved_tensors, ctx.needs_input_grad
        grad_x, grad_w, grad_b = _backward(
            grad_out, out, x, w, ctx.b_shape,
            x.dtype if for_x else None, w.dtype if for_w else None, ctx.b_dtype if for_b else None,
        )  # fmt: skip
        return grad_x if for_x else None, grad_w if for_w else None, grad_b if for_b else None


@planned
def mul_add_sigmoid(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """`sigmoid(x * w + b)`."""
    check_tensors(x=x, w=w, b=b)
    for axis in range(1, max(x.ndim, w.ndim, b.ndim) + 1):
        sizes = [t.shape[-axis] for t in (x, w, b) if t.ndim >= axis and t.shape[-axis] != 1]
        if any(size != sizes[0] for size in sizes):
            shapes = f"{list(x.shape)}, {list(w.shape)} and {list(b.shape)}"
            raise ValueError(f"x, w and b must have shapes that broadcast together, got {shapes}")
    return record(MulAddSigmoid, x, w, b) if needs_grad(x, w, b) else _forward(x, w, b)
