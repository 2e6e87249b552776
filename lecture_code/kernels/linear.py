"""out = dropout(act(x Wᵀ + bias)) + residual

`x` is [..., inputs], W is [outputs, inputs] as in `nn.Linear`, and `residual` has the shape of the output.

After its matmul, eager PyTorch launches up to three kernels that read 4 output-sized tensors and write 3, and a
mask. Here all that happens to the tile while it is still in registers, and only the residual is read. The
backward pass is one kernel for dropout, activation and bias, and two matmuls.

`linear_kernel` is the kernel to read. A layer with too few tiles to fill the card takes split-K, and has its epilogue
in `finish_linear_kernel`. On a Hopper card, a large 16-bit layer runs `persistent_linear_kernel`, a tuned twin.
Where our tiles would fill the card badly, fusing does not pay: cuBLAS multiplies, and `epilogue_kernel` follows.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.bias_act import bias_act_reference
from lecture_code.kernels.parts.activation_backward import activation_backward
from lecture_code.kernels.parts.activations import activate, check_activation
from lecture_code.kernels.parts.cublas import compact, product
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.dropout import (
    Dropout,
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
    cast_operands,
    check_layer,
    grouped_tile,
    load_matrix,
    store_matrix,
)
from lecture_code.kernels.parts.operands import aligned, as_operand, gemm_of, is_unpadded, pack_operands
from lecture_code.kernels.parts.partial_sums import sum_partials
from lecture_code.kernels.parts.split_k import partial_products
from lecture_code.kernels.parts.tiling.matmul import beats_cublas, cublas_pays, gemv_tiling, matmul_tiling
from lecture_code.kernels.parts.tiling.rows import partial_sums_tile, pointwise_tile
from lecture_code.kernels.parts.tma import suits_tma
from lecture_code.kernels.parts.tma_linear import persistent_linear_, staged_bytes
from lecture_code.kernels.row_sum import _forward as sum_rows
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
    out: tl.tuple, z_out: tl.tuple, residual: tl.tuple, bias_ptr: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    x: tl.tuple, weight_t: tl.tuple, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row, col = grouped_tile(tl.program_id(0), out.rows, out.cols, BLOCK_M, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    acc = add_product(acc, aligned(x), aligned(weight_t), row, col, 0, x.cols, BLOCK_K, PRECISION)
    linear_epilogue(acc, row, col, out, z_out, residual, bias_ptr, dropout, gain, ACTIVATION)


@triton.jit
def linear_epilogue(
    acc: tl.tensor, row: tl.tensor, col: tl.tensor, out: tl.tuple, z_out: tl.tuple, residual: tl.tuple,
    bias_ptr: tl.tensor, dropout: tl.tuple, gain: tl.tensor, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    z = add_bias(acc, bias_ptr, col, out.cols)
    if z_out is not None:  # The backward pass will want the activation's slope.
        store_matrix(aligned(z_out), row, col, z)
    y = activate(z, ACTIVATION)
    if dropout is not None:
        y = tl.where(is_kept(dropout, row, col), gain * y, 0.0)
    if residual is not None:
        y += load_matrix(aligned(residual), row, col).to(tl.float32)
    store_matrix(aligned(out), row, col, y)


@triton.jit
def finish_linear_kernel(
    out: tl.tuple, z_out: tl.tuple, residual: tl.tuple, bias_ptr: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    partials_ptr: tl.tensor, parts: tl.tensor, size: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK_PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # Only a small output is split, so 32 bits will do.
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    acc = sum_partials(partials_ptr, index, parts, size, BLOCK_PARTS)
    row, col = index // out.cols, index % out.cols
    linear_epilogue(acc, row, col, out, z_out, residual, bias_ptr, dropout, gain, ACTIVATION)


@triton.jit
def epilogue_kernel(
    out: tl.tuple, z: tl.tuple, residual: tl.tuple, dropout: tl.tuple, gain: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tile_indices(out.cols, BLOCK_ROWS, BLOCK_COLS)
    tile = load_matrix(aligned(z), row, col).to(tl.float32)
    linear_epilogue(tile, row, col, out, None, residual, None, dropout, gain, ACTIVATION)


# ---- Formulas, for higher derivatives ----


def _forward_formula(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, _: bool,
    seed: Tensor | None, dropout_p: float, activation: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    z = F.linear(x, weight, bias)
    out = dropout_formula(bias_act_reference(z, activation=activation), seed, dropout_p)
    return out if residual is None else out + residual, z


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
    _linear_(
        out, z if keep_z else None, x, weight.T, None if bias is None else bias.contiguous(), residual,
        as_dropout(seed, dropout_p), dropout_gain(dropout_p), activation,
    )  # fmt: skip
    return out, z


def _linear_(
    out: Tensor, z: Tensor | None, x: Tensor, weight_t: Tensor, bias: Tensor | None, residual: Tensor | None,
    dropout: Dropout | None, gain: float, activation: str | None,
) -> None:  # fmt: skip
    """Choose a kernel for the shapes and the layouts, and launch it."""
    x, weight_t = pack_operands(x, weight_t, *out.shape)
    gemm = gemm_of(x, weight_t, *out.shape)
    tiling = gemv_tiling(gemm) if weight_t.stride(0) == 1 else None
    if tiling is None and suits_tma(gemm, x, weight_t):
        tuned = matmul_tiling(gemm._replace(tma=True), staged=staged_bytes(out, x, residual))
        if tuned.parts > 1 or suits_tma(gemm, x, weight_t, out, z, residual):  # Split-K stores by pointers.
            gemm, tiling = gemm._replace(tma=True), tuned
    tiling = tiling or matmul_tiling(gemm)
    epilogue = *map(as_operand, (out, z, residual)), bias, dropout, gain
    if tiling.parts > 1:
        partials = partial_products(x, weight_t, gemm, tiling)
        tile = partial_sums_tile(out, tiling.parts, out.numel())
        launch(
            finish_linear_kernel, tile.across, *epilogue, partials, tiling.parts, out.numel(),
            ACTIVATION=activation, BLOCK_PARTS=tile.rows, BLOCK=tile.cols, num_warps=tile.warps,
        )  # fmt: skip
    elif cublas_pays(gemm, tiling) and is_unpadded(x, weight_t, out):
        _unfused_(out, z, x, weight_t, bias, residual, dropout, gain, activation)
    elif gemm.tma:
        persistent_linear_(out, z, x, weight_t, bias, residual, dropout, gain, activation, tiling)
    else:
        launch(
            linear_kernel, tiling.programs, *epilogue, as_operand(x), as_operand(weight_t),
            ACTIVATION=activation, **tiling.constants,
        )  # fmt: skip


def _unfused_(
    out: Tensor, z: Tensor | None, x: Tensor, weight_t: Tensor, bias: Tensor | None, residual: Tensor | None,
    dropout: Dropout | None, gain: float, activation: str | None,
) -> None:  # fmt: skip
    if z is None:
        z = out if out.dtype == x.dtype else x.new_empty(out.shape)
    x, weight_t = compact(x), compact(weight_t)
    if bias is None:
        torch.mm(x, weight_t, out=z)
    else:
        torch.addmm(bias, x, weight_t, out=z)
    if z is not out or residual is not None or dropout is not None or activation is not None:
        tile = pointwise_tile(z, residual)
        launch(
            epilogue_kernel, tile.programs, *map(as_operand, (out, z, residual)), dropout, gain,
            ACTIVATION=activation, BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
        )  # fmt: skip


@opaque(lambda a, b: a.new_empty(a.shape[0], b.shape[1]), formula=torch.mm)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """A product of the backward pass. It has no epilogue, so it is ours only where cuBLAS is slow."""
    M, N = len(a), b.shape[1]
    if not beats_cublas(gemm_of(a, b, M, N)):
        return product(a, b)
    _linear_(out := a.new_empty(M, N), None, a, b, None, None, None, 1.0, None)
    return out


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
        if (
            grad_out is not None
            and ctx.activation is None
            and seed is None
            and grad_out.dtype == weight.dtype
        ):
            grad_z = flatten_rows(grad_out)
        elif grad_out is not None:
            grad_z, grad_bias = activation_backward(
                flatten_rows(grad_out), weight.dtype, weight.dtype if needed[2] else None, ctx.activation,
                saved, False, None, seed, ctx.dropout_p,
            )  # fmt: skip
        if grad_kept is not None:
            grad_z, grad_bias = grad_kept if grad_z is None else grad_z + grad_kept, None
        if grad_z is None:
            return (None,) * len(needed)
        return (
            _matmul(grad_z, weight) if needed[0] else None,
            _matmul(grad_z.T, x) if needed[1] else None,
            (sum_rows(grad_z.T, grad_z.dtype, 1.0, 0.0) if grad_bias is None else grad_bias) if needed[2] else None,
            grad_out if needed[3] else None,
            None, None, None,
        )  # fmt: skip


@planned
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None,
    *, activation: str | None = None, dropout_p: float = 0.0, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`dropout(act(x Wᵀ + bias)) + residual`.

    `act` is "relu", "sigmoid", "silu", "gelu" (the tanh form), "gelu_exact" (with the erf) or None.
    """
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
