"""out = (x - mean) / sqrt(variance + eps) * weight + bias, with the mean and variance of each row

`x` is [..., cols], and `weight` and `bias` are [cols]. `add_layer_norm` normalises x + residual, and returns both.

A program holds whole rows in registers, so however many passes it makes over them, memory sees one. Counted in
tensors the size of `x`, an add and then a norm read 3 and write 2, and the fused kernel reads 2 and writes 2. The
backward pass reads x and the gradient once for all three of its results, where eager PyTorch reads them twice.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.partial_sums import add_partials
from lecture_code.kernels.parts.tiling import card_of
from lecture_code.kernels.support import (
    as_rows,
    cdiv,
    check_number,
    check_shape,
    check_tensors,
    flatten_rows,
    given,
    launch,
    next_power_of_2,
    promoted_dtype,
)

WIDEST_NORM = 32768  # One program must hold a row.


def layer_norm_reference(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float = 1e-5) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def add_layer_norm_reference(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return layer_norm_reference(total, weight, bias, eps), total


# ---- Kernels ----


@triton.jit
def layer_norm_kernel(
    out_ptr: tl.tensor, total_ptr: tl.tensor, stats_ptr: tl.tensor, x_ptr: tl.tensor, x_stride: tl.tensor,
    residual_ptr: tl.tensor, residual_stride: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, eps: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    col = tl.arange(0, BLOCK_COLS)[None, :]
    mask = (row < rows) & (col < cols)

    x = tl.load(x_ptr + row * x_stride + col, mask, other=0.0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + row * residual_stride + col, mask, other=0.0).to(tl.float32)
        x = x.to(total_ptr.dtype.element_ty).to(tl.float32)  # The backward pass will see the rounded sum.
        tl.store(total_ptr + row * cols + col, x, mask)

    # Two passes. In one, as mean(x²) - mean(x)², a large mean would cancel the variance's digits.
    mean = tl.div_rn(tl.sum(x, axis=1, keep_dims=True), tl.cast(cols, tl.float32))
    if (  # The sum was rounded, and a constant row would magnify that by 1/√eps.
        x_ptr.dtype.element_ty == tl.float32
    ):
        mean += tl.sum(tl.where(mask, x - mean, 0.0), axis=1, keep_dims=True) / cols
    centred = tl.where(mask, x - mean, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, axis=1, keep_dims=True) / cols + eps)

    out = centred * inverse_std * tl.load(weight_ptr + col, col < cols).to(tl.float32)
    if bias_ptr is not None:
        out += tl.load(bias_ptr + col, col < cols).to(tl.float32)
    tl.store(out_ptr + row * cols + col, out, mask)
    if stats_ptr is not None:
        tl.store(stats_ptr + 2 * row, mean, row < rows)
        tl.store(stats_ptr + 2 * row + 1, inverse_std, row < rows)


@triton.jit
def layer_norm_backward_kernel(
    grad_x_ptr: tl.tensor, shares_ptr: tl.tensor, grad_out_ptr: tl.tensor, grad_out_stride: tl.tensor,
    grad_total_ptr: tl.tensor, grad_total_stride: tl.tensor, x_ptr: tl.tensor, x_stride: tl.tensor,
    stats_ptr: tl.tensor, weight_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Every row adds to the gradients of weight and bias. A program walks over many rows, and stores one share."""
    col = tl.arange(0, BLOCK_COLS)[None, :]
    weight = tl.load(weight_ptr + col, col < cols, other=0.0).to(tl.float32)
    grad_weight = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    grad_bias = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)

    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(tile, tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        mask = (row < rows) & (col < cols)
        x = tl.load(x_ptr + row * x_stride + col, mask, other=0.0).to(tl.float32)
        grad_out = tl.load(grad_out_ptr + row * grad_out_stride + col, mask, other=0.0).to(tl.float32)
        mean = tl.load(stats_ptr + 2 * row, row < rows, other=0.0)
        inverse_std = tl.load(stats_ptr + 2 * row + 1, row < rows, other=0.0)

        # Shifting or stretching a row leaves its output as it was, so the gradient loses those two components.
        normal, grad = (x - mean) * inverse_std, grad_out * weight
        shift = tl.sum(grad, axis=1, keep_dims=True) / cols
        stretch = tl.sum(grad * normal, axis=1, keep_dims=True) / cols
        grad_x = (grad - shift - stretch * normal) * inverse_std
        if grad_total_ptr is not None:
            grad_x += tl.load(grad_total_ptr + row * grad_total_stride + col, mask).to(tl.float32)
        tl.store(grad_x_ptr + row * cols + col, grad_x, mask)
        grad_weight += grad_out * normal
        grad_bias += grad_out

    if shares_ptr is not None:
        share_ptr = shares_ptr + tl.program_id(0) * 2 * cols + col
        tl.store(share_ptr, tl.sum(grad_weight, axis=0, keep_dims=True), col < cols)
        tl.store(share_ptr + cols, tl.sum(grad_bias, axis=0, keep_dims=True), col < cols)


# ---- Formulas, for higher derivatives ----


def _normalised(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    centred = x.float() - x.float().mean(-1, keepdim=True)
    rstd = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    return centred * rstd, rstd


def _forward_formula(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype, _: bool
) -> tuple[Tensor, Tensor, None]:  # fmt: skip
    total = x if residual is None else x + residual
    out = _normalised(total, eps)[0] * weight
    return (out if bias is None else out + bias).to(dtype), total, None


def _backward_formula(
    x: Tensor, dtype: torch.dtype | None, weight: Tensor, _: Tensor, eps: float, grad_out: Tensor,
    grad_total: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The saved statistics would count as constants, so this works them out again from x."""
    (x_hat, rstd), grad_out = _normalised(x, eps), grad_out.float()
    grad = grad_out * weight
    grad_x = rstd * (grad - grad.mean(-1, keepdim=True) - x_hat * (grad * x_hat).mean(-1, keepdim=True))
    both = torch.stack([flatten_rows(grad_out * x_hat).sum(0), flatten_rows(grad_out).sum(0)])
    return (grad_x if grad_total is None else grad_x + grad_total).to(x.dtype), both.to(dtype)


# ---- Launchers ----


def _norm_tile(x: Tensor) -> tuple[int, int, int]:
    """(rows, columns, warps) of a tile of whole rows. A thread gets 16 elements, unless a row is too long for that."""
    block_cols, elements = next_power_of_2(x.shape[1]), 2048
    if card_of(x).interpreted:
        elements = min(next_power_of_2(x.shape[0]) * block_cols, 2**17)
    block_rows = cdiv(elements, block_cols)
    return block_rows, block_cols, min(cdiv(block_rows * block_cols, 512), 16)


def _rows_and_stride(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    return (None, 0) if tensor is None else (rows := as_rows(tensor), rows.stride(0))


def _forward_outputs(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float,
    dtype: torch.dtype, keep_stats: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    total = x.new_empty(0 if residual is None else x.shape, dtype=promoted_dtype(x, residual))
    stats = x.new_empty((x.shape[:-1].numel() if keep_stats else 0, 2), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=dtype), total, stats


@opaque(_forward_outputs, formula=_forward_formula)
def _forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float,
    dtype: torch.dtype, keep_stats: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The output, x + residual, and each row's mean and 1 / deviation. What is not asked for is empty."""
    out, total, stats = _forward_outputs(x, residual, weight, bias, eps, dtype, keep_stats)
    if out.numel() > 0:
        x = as_rows(x)
        block_rows, block_cols, warps = _norm_tile(x)
        launch(
            layer_norm_kernel, cdiv(x.shape[0], block_rows), out, None if residual is None else total,
            stats if keep_stats else None, x, x.stride(0), *_rows_and_stride(residual), weight.contiguous(),
            None if bias is None else bias.contiguous(), *x.shape, eps, block_rows, block_cols, num_warps=warps,
        )  # fmt: skip
    return out, total, stats


def _backward_outputs(x: Tensor, dtype: torch.dtype | None, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((2, 0 if dtype is None else x.shape[-1]), dtype=dtype)


@opaque(_backward_outputs, formula=_backward_formula)
def _backward(
    x: Tensor, dtype: torch.dtype | None, weight: Tensor, stats: Tensor, eps: float, grad_out: Tensor,
    grad_total: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of x and, if they have a `dtype`, those of weight and bias as two rows."""
    grad_x, grad_parameters = _backward_outputs(x, dtype)
    if x.numel() == 0:
        return grad_x, grad_parameters.zero_()
    x = flatten_rows(x)
    block_rows, block_cols, warps = _norm_tile(x)
    programs = min(cdiv(x.shape[0], block_rows), max(16 * card_of(x).sms // warps, 1))
    # With 3 stages, the next two tiles of up to three float32 tensors load into shared memory meanwhile.
    stages = 3 if 2 * 3 * 4 * block_rows * block_cols + 1024 <= card_of(x).shared_bytes else 1
    shares = None if dtype is None else stats.new_empty(programs, 2 * x.shape[1])
    launch(
        layer_norm_backward_kernel, programs, grad_x, shares, *_rows_and_stride(grad_out),
        *_rows_and_stride(grad_total), *_rows_and_stride(x), stats.contiguous(), weight.contiguous(), *x.shape,
        block_rows, block_cols, stages, num_warps=warps,
    )  # fmt: skip
    if shares is not None:
        add_partials(grad_parameters, shares)
    return grad_x, grad_parameters


# ---- Autograd ----


def _norm_gradients(ctx: Any, grad_out: Tensor, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
    """Of x, weight and bias, which are the first three arguments of both functions below."""
    (x, weight, stats), (_, for_weight, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    dtype = ctx.parameter_dtype if for_weight or for_bias else None
    grad_x, both = _backward(x, dtype, weight, stats, ctx.eps, grad_out, grad_total)
    return grad_x, both[0] if for_weight else None, both[1] if for_bias else None


class FusedLayerNorm(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype
    ) -> Tensor:
        out, _, stats = _forward(x, None, weight, bias, eps, dtype, True)
        ctx.save_for_backward(x, weight, stats)
        ctx.eps, ctx.parameter_dtype = eps, promoted_dtype(weight, bias)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return *_norm_gradients(ctx, grad_out, None), None, None


class FusedAddLayerNorm(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        out, total, stats = _forward(x, residual, weight, bias, eps, dtype, True)
        ctx.save_for_backward(total, weight, stats)
        ctx.eps, ctx.parameter_dtype = eps, promoted_dtype(weight, bias)
        ctx.set_materialize_grads(False)  # An unused output sends None, and not a tensor of zeros.
        return out, total

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_out is None:
            return grad_total, None, None, grad_total, None, None
        grad_x, grad_weight, grad_bias = _norm_gradients(ctx, grad_out, grad_total)
        return grad_x, grad_weight, grad_bias, grad_x, None, None


def _check_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[float, torch.dtype]:
    """Return `eps` and the output's dtype, or say what is wrong with the arguments."""
    check_tensors(x=x, weight=weight, **given(bias=bias))
    if x.ndim == 0 or x.shape[-1] > WIDEST_NORM:
        raise ValueError(f"x must have a last dimension of at most {WIDEST_NORM}, got shape {list(x.shape)}")
    check_shape("weight", weight, (x.shape[-1],))
    if bias is not None:
        check_shape("bias", bias, (x.shape[-1],))
    if not (eps := check_number("eps", eps)) >= 0:
        raise ValueError(f"eps must be 0 or more, got {eps}")
    # Under autocast on a GPU, F.layer_norm returns float32.
    return eps, torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else promoted_dtype(
        x, residual
    )


@planned
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float = 1e-5) -> Tensor:
    """`F.layer_norm` over the last dimension."""
    eps, dtype = _check_norm(x, None, weight, bias, eps)
    if needs_grad(x, weight, bias):
        return record(FusedLayerNorm, x, weight, bias, eps, dtype)
    return _forward(x, None, weight, bias, eps, dtype, False)[0]


@planned
def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(x + residual, weight, bias, eps), x + residual)`."""
    check_tensors(x=x, residual=residual)
    eps, dtype = _check_norm(x, residual, weight, bias, eps)
    check_shape("residual", residual, x.shape)
    if needs_grad(x, residual, weight, bias):
        out, total = record(FusedAddLayerNorm, x, weight, bias, residual, eps, dtype)
    else:
        out, total, _ = _forward(x, residual, weight, bias, eps, dtype, False)
    return out, total
