"""out = silu(gate) * up, where silu(z) = z * sigmoid(z)

`gate` and `up` are [..., cols]. They are read with their strides, so they may be the two halves of one wider tensor.

Counted in tensors the size of `gate`, eager PyTorch reads 3 and writes 2, and its backward pass reads 6 and writes 3.
The kernels read 2 and write 1, and then read 3 and write 2. They work silu(gate) out again, where eager keeps it.
"""

from typing import Any

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.activation_backward import silu_slope_formula
from lecture_code.kernels.parts.activations import silu_slope
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.matmul import as_matrix, load_matrix
from lecture_code.kernels.parts.tiling.rows import pointwise_tile
from lecture_code.kernels.support import (
    check_shape,
    check_tensors,
    flatten_rows,
    launch,
    promoted_dtype,
    tile_indices,
)


def swiglu_reference(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


# ---- Kernels ----


@triton.jit
def swiglu_kernel(
    gate: tl.tuple, up: tl.tuple, out_ptr: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> None:
    row, col = tile_indices(gate.cols, BLOCK_ROWS, BLOCK_COLS)
    z, factor = load_matrix(gate, row, col).to(tl.float32), load_matrix(up, row, col).to(tl.float32)
    tl.store(
        out_ptr + row * gate.cols + col, z * tl.sigmoid(z) * factor, (row < gate.rows) & (col < gate.cols)
    )


@triton.jit
def swiglu_backward_kernel(
    grad_out: tl.tuple, gate: tl.tuple, up: tl.tuple, grad_gate_ptr: tl.tensor, grad_up_ptr: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tile_indices(gate.cols, BLOCK_ROWS, BLOCK_COLS)
    at, mask = row * gate.cols + col, (row < gate.rows) & (col < gate.cols)
    grad, z = load_matrix(grad_out, row, col).to(tl.float32), load_matrix(gate, row, col).to(tl.float32)
    if grad_gate_ptr is not None:
        tl.store(grad_gate_ptr + at, grad * load_matrix(up, row, col).to(tl.float32) * silu_slope(z), mask)
    if grad_up_ptr is not None:
        tl.store(grad_up_ptr + at, grad * (z * tl.sigmoid(z)), mask)


# ---- Formulas, for higher derivatives ----


def _backward_formula(gate: Tensor, up: Tensor, _: bool, __: bool, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    grad = grad_out.float()
    return (grad * up * silu_slope_formula(gate)).to(gate.dtype), (grad * F.silu(gate.float())).to(up.dtype)


# ---- Launchers ----


def _launch_over(kernel: Any, inputs: list[Tensor], outputs: list[Tensor | None]) -> None:
    matrices = [flatten_rows(tensor) for tensor in inputs]
    tile = pointwise_tile(*matrices)
    launch(
        kernel, tile.programs, *map(as_matrix, matrices), *outputs,
        BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
    )  # fmt: skip


def _forward_output(gate: Tensor, up: Tensor) -> Tensor:
    return gate.new_empty(gate.shape, dtype=promoted_dtype(gate, up))


@opaque(_forward_output, formula=swiglu_reference)
def _forward(gate: Tensor, up: Tensor) -> Tensor:
    out = _forward_output(gate, up)
    _launch_over(swiglu_kernel, [gate, up], [out])
    return out


def _backward_outputs(
    gate: Tensor, up: Tensor, for_gate: bool, for_up: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    return gate.new_empty(gate.shape if for_gate else 0), up.new_empty(up.shape if for_up else 0)


@opaque(_backward_outputs, formula=_backward_formula)
def _backward(
    gate: Tensor, up: Tensor, for_gate: bool, for_up: bool, grad_out: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up. One that is not asked for is empty."""
    grad_gate, grad_up = _backward_outputs(gate, up, for_gate, for_up)
    outputs = [grad_gate if for_gate else None, grad_up if for_up else None]
    _launch_over(swiglu_backward_kernel, [grad_out, gate, up], outputs)
    return grad_gate, grad_up


# ---- Autograd ----


class FusedSwiGLU(FusedFunction):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _forward(gate, up)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (gate, up), (for_gate, for_up) = ctx.saved_tensors, ctx.needs_input_grad
        grad_gate, grad_up = _backward(gate, up, for_gate, for_up, grad_out)
        return grad_gate if for_gate else None, grad_up if for_up else None


@planned
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`F.silu(gate) * up`, for two tensors of one shape."""
    check_tensors(gate=gate, up=up)
    check_shape("up", up, gate.shape)
    return record(FusedSwiGLU, gate, up) if needs_grad(gate, up) else _forward(gate, up)
