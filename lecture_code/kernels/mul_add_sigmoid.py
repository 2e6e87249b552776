"""out = sigmoid(x * w + b)

`x`, `w` and `b` broadcast against one another, as in eager PyTorch.

Counted in tensors the size of `out`, and with all three of that size, eager PyTorch launches three kernels that
read 5 and write 3. The fused kernel reads 3 and writes 1. With a vector `w` and `b`, it is 3 and 3 against 1 and 1.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.tiling import cover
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
def load_strided(
    ptr: tl.tensor, strides: tl.tuple, row: tl.tensor, col: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    # Broadcasting is a stride of 0: every row, or every column, reads the same memory.
    return tl.load(ptr + row * strides[0] + col * strides[1], mask).to(tl.float32)


@triton.jit
def mul_add_sigmoid_kernel(
    x_ptr: tl.tensor, x_strides: tl.tuple, w_ptr: tl.tensor, w_strides: tl.tuple,
    b_ptr: tl.tensor, b_strides: tl.tuple, out_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tile_indices(cols, BLOCK_ROWS, BLOCK_COLS)
    mask = (row < rows) & (col < cols)
    x = load_strided(x_ptr, x_strides, row, col, mask)
    w = load_strided(w_ptr, w_strides, row, col, mask)
    b = load_strided(b_ptr, b_strides, row, col, mask)
    tl.store(out_ptr + row * cols + col, tl.sigmoid(x * w + b), mask)


@triton.jit
def mul_add_sigmoid_backward_kernel(
    grad_out_ptr: tl.tensor, grad_out_strides: tl.tuple, out_ptr: tl.tensor, out_strides: tl.tuple,
    x_ptr: tl.tensor, x_strides: tl.tuple, w_ptr: tl.tensor, w_strides: tl.tuple,
    grad_x_ptr: tl.tensor, grad_w_ptr: tl.tensor, grad_b_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tile_indices(cols, BLOCK_ROWS, BLOCK_COLS)
    mask = (row < rows) & (col < cols)
    out = load_strided(out_ptr, out_strides, row, col, mask)
    grad_z = load_strided(grad_out_ptr, grad_out_strides, row, col, mask) * out * (1 - out)
    index = row * cols + col
    tl.store(grad_x_ptr + index, grad_z * load_strided(w_ptr, w_strides, row, col, mask), mask)
    tl.store(grad_w_ptr + index, grad_z * load_strided(x_ptr, x_strides, row, col, mask), mask)
    tl.store(grad_b_ptr + index, grad_z, mask)


# ---- Formulas, for higher derivatives ----


def _backward_formula(grad_out: Tensor, out: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grad_z = torch.ops.aten.sigmoid_backward(grad_out, out)
    return grad_z * w, grad_z * x, grad_z


# ---- Launchers ----


def _launch_elementwise(kernel: Any, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
    """Pass each input as a pointer and two strides, broadcast to the outputs' shape."""
    matrices = [flatten_rows(tensor.expand_as(outputs[0])) for tensor in inputs]
    rows, cols = matrices[0].shape
    tile = cover(rows, cols, elements=2048, max_cols=1024)
    pointers_and_strides = [argument for matrix in matrices for argument in (matrix, matrix.stride())]
    launch(
        kernel,
        tile.programs,
        *pointers_and_strides,
        *outputs,
        rows,
        cols,
        BLOCK_ROWS=tile.rows,
        BLOCK_COLS=tile.cols,
    )


def _forward_output(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return x.new_empty(torch.broadcast_shapes(x.shape, w.shape, b.shape), dtype=promoted_dtype(x, w, b))


@opaque(_forward_output, formula=mul_add_sigmoid_reference)
def _forward(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    out = _forward_output(x, w, b)
    _launch_elementwise(mul_add_sigmoid_kernel, (x, w, b), (out,))
    return out


def _backward_outputs(grad_out: Tensor, out: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return out.new_empty(out.shape), out.new_empty(out.shape), out.new_empty(out.shape)


@opaque(_backward_outputs, formula=_backward_formula)
def _backward(grad_out: Tensor, out: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grads = _backward_outputs(grad_out, out)
    _launch_elementwise(mul_add_sigmoid_backward_kernel, (grad_out, out, x, w), grads)
    return grads


# ---- Autograd ----


class MulAddSigmoid(FusedFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        out = _forward(x, w, b)
        ctx.save_for_backward(out, x, w)
        ctx.shapes = x.shape, w.shape, b.shape
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        # An input that was broadcast gets the sum of its copies' gradients.
        results = zip(_backward(grad_out, *ctx.saved_tensors), ctx.shapes, ctx.needs_input_grad, strict=True)
        return tuple(grad.sum_to_size(shape) if needed else None for grad, shape, needed in results)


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
