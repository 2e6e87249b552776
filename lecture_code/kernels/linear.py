"""out = dropout(act(x Wᵀ + bias)) + residual

`x` is [..., inputs], W is [outputs, inputs] as in `nn.Linear`, and `residual` has the shape of the output.

After its matmul, eager PyTorch launches up to three kernels that read 4 output-sized tensors and write 3, and a
mask. Here all that happens to the tile while it is still in registers, and only the residual is read. The
backward pass is one kernel for dropout, activation and bias, and two matmuls that it leaves to PyTorch.

On a Hopper card, a large 16-bit layer runs `persistent_linear_kernel`, a tuned twin of `linear_kernel`.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.bias_act import bias_act_reference
from lecture_code.kernels.parts.activations import activate, activation_backward, check_activation, gelu_slope
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.dropout import (
    as_dropout,
    check_dropout,
    draw_seed,
    dropout_formula,
    dropout_gain,
    is_kept,
)
from lecture_code.kernels.parts.matmul import (
    add_bias,
    add_product,
    as_matrix,
    cast_operands,
    check_layer,
    grouped_tile,
    load_matrix,
    store_matrix,
)
from lecture_code.kernels.parts.partial_sums import add_partials
from lecture_code.kernels.parts.tiling import tile_for
from lecture_code.kernels.parts.tiling_matmul import matmul_tiling
from lecture_code.kernels.parts.tma import can_describe, suits_tma
from lecture_code.kernels.parts.tma_linear import persistent_linear_
from lecture_code.kernels.support import (
    check_shape,
    check_tensors,
    flatten_rows,
    launch,
    promoted_dtype,
    tile_indices,
)


def linear_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None = None,
    *, activation: str | None = None, dropout_p: float = 0.0, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out = F.dropout(bias_act_reference(F.linear(x, weight, bias), activation=activation), dropout_p)
    return out if residual is None else out + residual


# ---- Kernels ----


@triton.jit
def linear_kernel(
    out_ptr: tl.tensor, z_ptr: tl.tensor, x: tl.tuple, weight_t: tl.tuple, bias_ptr: tl.tensor,
    residual: tl.tuple, dropout: tl.tuple, gain: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    rows, cols = x.rows, weight_t.cols
    row, col = grouped_tile(tl.program_id(0), rows, cols, BLOCK_ROWS, BLOCK_COLS)
    mask = (row < rows) & (col < cols)

    z = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    z = add_product(z, x, weight_t, row, col, 0, x.cols, BLOCK_DEPTH)

    z = add_bias(z, bias_ptr, col, cols)  # The epilogue starts here.
    if z_ptr is not None:  # The backward pass will want the activation's slope.
        tl.store(z_ptr + row * cols + col, z, mask)
    out = activate(z, ACTIVATION)
    if dropout is not None:
        out = tl.where(is_kept(dropout, row, col), gain * out, 0.0)
    if residual is not None:
        out += load_matrix(residual, row, col).to(tl.float32)
    tl.store(out_ptr + row * cols + col, out, mask)


@triton.jit
def linear_backward_kernel(
    column_sums_ptr: tl.tensor, grad_z: tl.tuple, grad_out: tl.tuple, saved: tl.tuple,
    dropout: tl.tuple, gain: tl.tensor, ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tile_indices(grad_z.cols, BLOCK_ROWS, BLOCK_COLS)
    grad = load_matrix(grad_out, row, col).to(tl.float32)
    if dropout is not None:
        grad = tl.where(is_kept(dropout, row, col), gain * grad, 0.0)
    if ACTIVATION is not None:
        z = load_matrix(saved, row, col).to(tl.float32)
        if ACTIVATION == "relu":
            grad = tl.where(z <= 0, 0.0, grad)
        elif ACTIVATION == "sigmoid":
            grad *= tl.sigmoid(z) * tl.sigmoid(-z)
        else:
            grad *= gelu_slope(z)
    store_matrix(grad_z, row, col, grad)

    # This tile's share of the bias's gradient.
    share_ptr = column_sums_ptr + tl.min(row) // BLOCK_ROWS * grad_z.cols
    tl.store(share_ptr + col, tl.sum(grad, axis=0, keep_dims=True), col < grad_z.cols)


# ---- Formulas, for higher derivatives ----


def _forward_formula(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, _: bool,
    seed: Tensor | None, dropout_p: float, activation: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    z = F.linear(x, weight, bias)
    out = dropout_formula(bias_act_reference(z, activation=activation), seed, dropout_p)
    return out if residual is None else out + residual, z


def _backward_formula(
    grad_out: Tensor, dtype: torch.dtype, saved: Tensor, seed: Tensor | None, dropout_p: float, activation: str | None
) -> tuple[Tensor, Tensor]:  # fmt: skip
    grad = dropout_formula(grad_out.to(dtype), seed, dropout_p)
    grad_z = activation_backward(grad, saved.sigmoid() if activation == "sigmoid" else saved, activation)
    return grad_z, grad_z.sum(0, dtype=torch.float32)


# ---- Launchers ----


def _forward_outputs(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, keep_z: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape[0], weight.shape[0], dtype=promoted_dtype(x, residual))
    return out, x.new_empty(out.shape if keep_z else 0)


@opaque(_forward_outputs, formula=_forward_formula)
def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, keep_z: bool,
    seed: Tensor | None, dropout_p: float, activation: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, z = _forward_outputs(x, weight, bias, residual, keep_z)
    kept, bias = z if keep_z else None, None if bias is None else bias.contiguous()
    epilogue = as_dropout(seed, dropout_p), dropout_gain(dropout_p), activation
    if suits_tma(x, weight.T, out) and all(each is None or can_describe(each) for each in (kept, residual)):
        persistent_linear_(out, kept, x, weight.T, bias, residual, *epilogue)
        return out, z
    # A shallow layer is mostly epilogue, which narrow tiles hide by taking turns on a multiprocessor.
    tiling = matmul_tiling(x, len(x), len(weight), x.shape[1], widest=256 if x.shape[1] > 64 else 128)
    launch(
        linear_kernel, tiling.programs, out, kept, as_matrix(x), as_matrix(weight.T), bias, as_matrix(residual),
        *epilogue, **tiling.constants,
    )  # fmt: skip
    return out, z


def _backward_outputs(grad_out: Tensor, dtype: torch.dtype, *_: Any) -> tuple[Tensor, Tensor]:
    grad_z = grad_out.new_empty(grad_out.shape, dtype=dtype)
    return grad_z, grad_out.new_empty(grad_out.shape[1], dtype=torch.float32)


@opaque(_backward_outputs, formula=_backward_formula)
def _backward(
    grad_out: Tensor, dtype: torch.dtype, saved: Tensor | None,
    seed: Tensor | None, dropout_p: float, activation: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of z = x Wᵀ + bias, and its sum over rows."""
    (grad_z, grad_bias), (rows, cols) = _backward_outputs(grad_out, dtype), grad_out.shape
    tile = tile_for(grad_out, rows, cols, elements=4096, max_cols=64)
    column_sums = grad_bias.new_empty(tile.down, cols)
    launch(
        linear_backward_kernel, tile.programs, column_sums, as_matrix(grad_z), as_matrix(grad_out), as_matrix(saved),
        as_dropout(seed, dropout_p), dropout_gain(dropout_p),
        ACTIVATION=activation, BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols,
    )  # fmt: skip
    return grad_z, add_partials(grad_bias, column_sums)


# ---- Autograd ----


class FusedLinear(FusedFunction):
    """It returns z too, so that a second derivative can find its way from the activation's slope to x and W."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None,
        seed: Tensor | None, dropout_p: float, activation: str | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        output_tells = activation == "relu" and residual is None  # It is positive where z is, or was dropped.
        keep_z = activation is not None and not output_tells
        flat = None if residual is None else flatten_rows(residual)
        out, z = _forward(x, weight, bias, flat, keep_z, seed, dropout_p, activation)
        saved = out if output_tells else z if keep_z else None
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, saved, seed)
        ctx.dropout_p, ctx.activation = dropout_p, activation
        ctx.set_materialize_grads(False)  # An unused output sends None, and not a tensor of zeros.
        # With a view outside, autograd would take the incoming gradient for a new tensor, and add to it in place.
        return out if residual is None else out.view(residual.shape).detach(), z

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_kept: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, weight, saved, seed), needed = ctx.saved_tensors, ctx.needs_input_grad
        grad_z = grad_bias = None
        if grad_out is not None and ctx.activation is None and seed is None:
            grad_z = flatten_rows(grad_out).to(weight.dtype)
        elif grad_out is not None:
            grad_z, grad_bias = _backward(
                flatten_rows(grad_out), weight.dtype, saved, seed, ctx.dropout_p, ctx.activation
            )
        if grad_kept is not None:
            grad_z, grad_bias = grad_kept if grad_z is None else grad_z + grad_kept, None
        if grad_z is None:
            return (None,) * len(needed)
        if needed[2] and grad_bias is None:
            grad_bias = grad_z.sum(0)
        return (
            grad_z @ weight if needed[0] else None,
            grad_z.T @ x if needed[1] else None,
            grad_bias if needed[2] else None,
            grad_out if needed[3] else None,
            None, None, None,
        )  # fmt: skip


@planned
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None,
    *, activation: str | None = None, dropout_p: float = 0.0, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`dropout(act(x Wᵀ + bias)) + residual`, where `act` is "relu", "sigmoid", "gelu" (the tanh form) or None."""
    check_layer(x, weight, bias)
    shape = (*x.shape[:-1], weight.shape[0])
    if residual is not None:
        check_tensors(x=x, residual=residual)
        check_shape("residual", residual, shape)
    check_activation(activation)
    dropout_p = check_dropout(dropout_p)

    x, weight, bias = cast_operands(flatten_rows(x), weight=weight, bias=bias)
    seed = draw_seed(dropout_p, x.device)
    if needs_grad(x, weight, bias, residual):
        out, _ = record(FusedLinear, x, weight, bias, residual, seed, dropout_p, activation)
    else:
        flat = None if residual is None else flatten_rows(residual)
        out, _ = _forward(x, weight, bias, flat, False, seed, dropout_p, activation)
    return out if out.shape == shape else out.view(shape)
