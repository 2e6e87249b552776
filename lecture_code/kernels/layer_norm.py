"""out = (x - mean) / sqrt(variance + eps) * weight + bias, with the mean and variance of each row

`x` is [..., cols], and `weight` and `bias` are [cols]. `add_layer_norm` normalises x + residual, and returns both.

A program holds whole rows in registers, so however many passes it makes over them, memory sees one. Counted in
tensors the size of `x`, an add and then a norm read 3 and write 2, and the fused kernel reads 2 and writes 2. The
backward pass reads x and the gradient once for all three of its results, where eager PyTorch reads them twice.

Rows that would spill from the registers take `parts/long_layer_norm.py` and `parts/two_way_norm.py`.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.alignment import aligned_like_rows
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.long_layer_norm import load_summed, long_layer_norm_kernel
from lecture_code.kernels.parts.matmul import as_matrix, load_matrix
from lecture_code.kernels.parts.partial_sums import add_all_partials, new_partials
from lecture_code.kernels.parts.tiling import card_of
from lecture_code.kernels.parts.tiling.rows import (
    is_small,
    long_norm_tile,
    norm_backward_tiles,
    whole_rows_tile,
)
from lecture_code.kernels.parts.two_way_norm import load_normalised, two_way_norm_backward_kernel
from lecture_code.kernels.support import (
    check_number,
    check_shape,
    check_tensors,
    flatten_rows,
    given,
    launch,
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
def load_affine(weight_ptr: tl.tensor, bias_ptr: tl.tensor, col: tl.tensor, cols: tl.tensor) -> tl.tensor:
    weight = tl.load(weight_ptr + col, col < cols)
    return weight, tl.zeros_like(weight) if bias_ptr is None else tl.load(bias_ptr + col, col < cols)


@triton.jit
def layer_norm_kernel(
    out_ptr: tl.tensor, total_ptr: tl.tensor, stats_ptr: tl.tensor, source: tl.tuple, residual: tl.tuple,
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, eps: tl.tensor,
    LOAD_EARLY: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    rows, cols = source.rows, source.cols
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    col = aligned_like_rows(tl.arange(0, BLOCK_COLS)[None, :], cols)
    mask = (row < rows) & (col < cols)

    x = load_summed(source, residual, total_ptr, row, col)
    if LOAD_EARLY:  # These loads then share x's wait for memory, but take up registers meanwhile.
        weight, bias = load_affine(weight_ptr, bias_ptr, col, cols)
    if residual is not None:
        tl.store(total_ptr + row * cols + col, x, mask)

    # Two passes. In one, as mean(x²) - mean(x)², a large mean would cancel the variance's digits.
    mean = tl.div_rn(tl.sum(x, axis=1, keep_dims=True), tl.cast(cols, tl.float32))
    # The sum was rounded, and a constant row would magnify that by 1/√eps.
    if source.ptr.dtype.element_ty == tl.float32:
        mean += tl.sum(tl.where(mask, x - mean, 0.0), axis=1, keep_dims=True) / cols
    centred = tl.where(mask, x - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, axis=1, keep_dims=True) / cols + eps)

    if not LOAD_EARLY:
        weight, bias = load_affine(weight_ptr, bias_ptr, col, cols)
    tl.store(out_ptr + row * cols + col, centred * rstd * weight + bias, mask)
    if stats_ptr is not None:
        tl.store(stats_ptr + 2 * row, mean, row < rows)
        tl.store(stats_ptr + 2 * row + 1, rstd, row < rows)


@triton.jit
def layer_norm_backward_kernel(
    grad_x_ptr: tl.tensor, weight_partials_ptr: tl.tensor, bias_partials_ptr: tl.tensor,
    grad_out: tl.tuple, grad_total: tl.tuple, x: tl.tuple, stats_ptr: tl.tensor, weight_ptr: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Every row adds to the gradients of weight and bias. A program walks over many rows, and stores partial sums."""
    rows, cols = x.rows, x.cols
    col = aligned_like_rows(tl.arange(0, BLOCK_COLS)[None, :], cols)
    weight = tl.load(weight_ptr + col, col < cols, other=0.0).to(tl.float32)
    weight_acc = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    bias_acc = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)

    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(tile, tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        x_hat, rstd = load_normalised(x, stats_ptr, row, col)
        upstream = load_matrix(grad_out, row, col).to(tl.float32)

        # Shifting or stretching a row leaves its output as it was, so the gradient loses those two components.
        grad = upstream * weight
        shift = tl.sum(grad, axis=1, keep_dims=True) / cols
        stretch = tl.sum(grad * x_hat, axis=1, keep_dims=True) / cols
        grad_x = (grad - shift - stretch * x_hat) * rstd
        if grad_total is not None:
            grad_x += load_matrix(grad_total, row, col).to(tl.float32)
        tl.store(grad_x_ptr + row * cols + col, grad_x, (row < rows) & (col < cols))
        weight_acc += upstream * x_hat
        bias_acc += upstream

    partial = tl.program_id(0) * cols + col
    if weight_partials_ptr is not None:
        tl.store(weight_partials_ptr + partial, tl.sum(weight_acc, axis=0, keep_dims=True), col < cols)
    if bias_partials_ptr is not None:
        tl.store(bias_partials_ptr + partial, tl.sum(bias_acc, axis=0, keep_dims=True), col < cols)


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
    x: Tensor, weight_dtype: torch.dtype | None, bias_dtype: torch.dtype | None, weight: Tensor, _: Tensor,
    eps: float, grad_out: Tensor, grad_total: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The saved statistics would count as constants, so this works them out again from x."""
    (x_hat, rstd), grad_out = _normalised(x, eps), grad_out.float()
    grad = grad_out * weight
    grad_x = rstd * (grad - grad.mean(-1, keepdim=True) - x_hat * (grad * x_hat).mean(-1, keepdim=True))
    grad_x = grad_x if grad_total is None else grad_x + grad_total
    grad_weight, grad_bias = flatten_rows(grad_out * x_hat).sum(0), flatten_rows(grad_out).sum(0)
    return grad_x.to(x.dtype), grad_weight.to(weight_dtype), grad_bias.to(bias_dtype)


# ---- Launchers ----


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
    """The output, x + residual, and each row's mean and rstd. What is not asked for is empty."""
    out, total, stats = _forward_outputs(x, residual, weight, bias, eps, dtype, keep_stats)
    x, residual = flatten_rows(x), None if residual is None else flatten_rows(residual)
    arguments = (
        out, None if residual is None else total, stats if keep_stats else None, as_matrix(x), as_matrix(residual),
        weight.contiguous(), None if bias is None else bias.contiguous(), eps,
    )  # fmt: skip
    tile = (long_tile := long_norm_tile(x, residual)) or whole_rows_tile(x, residual)
    constants = {"BLOCK_ROWS": tile.rows, "BLOCK_COLS": tile.cols, "num_warps": tile.warps}
    if long_tile:
        launch(long_layer_norm_kernel, tile.programs, *arguments, **constants)
    else:
        early = is_small(x, 16384) and tile.cols <= 8192
        launch(layer_norm_kernel, tile.programs, *arguments, LOAD_EARLY=early, **constants)
    return out, total, stats


def _backward_outputs(
    x: Tensor, weight_dtype: torch.dtype | None, bias_dtype: torch.dtype | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    grad_weight = x.new_empty(0 if weight_dtype is None else x.shape[-1], dtype=weight_dtype)
    return (
        x.new_empty(x.shape),
        grad_weight,
        x.new_empty(0 if bias_dtype is None else x.shape[-1], dtype=bias_dtype),
    )


@opaque(_backward_outputs, formula=_backward_formula)
def _backward(
    x: Tensor, weight_dtype: torch.dtype | None, bias_dtype: torch.dtype | None, weight: Tensor, stats: Tensor,
    eps: float, grad_out: Tensor, grad_total: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of x, weight and bias. One without a dtype is not wanted, and is left empty."""
    grad_x, grad_weight, grad_bias = _backward_outputs(x, weight_dtype, bias_dtype)
    if x.numel() == 0:
        return grad_x, grad_weight.zero_(), grad_bias.zero_()
    x, grad_out = flatten_rows(x), flatten_rows(grad_out)
    grad_total = None if grad_total is None else flatten_rows(grad_total)
    tile, tall = norm_backward_tiles(x, grad_out, grad_total)
    sums = [
        (grad, new_partials(grad, (tall or tile).down) if len(grad) else None)
        for grad in (grad_weight, grad_bias)
    ]
    arguments = (
        grad_x, *(partials for _, partials in sums), *map(as_matrix, (grad_out, grad_total, x)),
        stats.contiguous(), weight.contiguous(),
    )  # fmt: skip
    constants = {"BLOCK_ROWS": tile.rows, "BLOCK_COLS": tile.cols, "num_warps": tile.warps}
    if tall is None:
        # With 3 stages, the next two tiles of up to three float32 tensors load into shared memory meanwhile.
        stages = 3 if 2 * 3 * 4 * tile.rows * tile.cols + 1024 <= card_of(x).shared_bytes else 1
        launch(layer_norm_backward_kernel, tile.down, *arguments, STAGES=stages, **constants)
    else:
        launch(
            two_way_norm_backward_kernel, tile.down + (tall.programs if weight_dtype or bias_dtype else 0), *arguments,
            TALL_ROWS=tall.rows, TALL_COLS=tall.cols, **constants,
        )  # fmt: skip
    add_all_partials(sums)
    return grad_x, grad_weight, grad_bias


# ---- Autograd ----


def _norm_gradients(ctx: Any, grad_out: Tensor, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
    """Of x, weight and bias, which are the first three arguments of both functions below."""
    (x, weight, stats), (_, for_weight, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    grad_x, grad_weight, grad_bias = _backward(
        x, weight.dtype if for_weight else None, ctx.bias_dtype if for_bias else None, weight, stats, ctx.eps,
        grad_out, grad_total,
    )  # fmt: skip
    return grad_x, grad_weight if for_weight else None, grad_bias if for_bias else None


class FusedLayerNorm(FusedFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        out, stats = _checked_forward(x, weight, bias, eps, True)
        ctx.save_for_backward(x, weight, stats)
        ctx.eps, ctx.bias_dtype = float(eps), None if bias is None else bias.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return *_norm_gradients(ctx, grad_out, None), None


class FusedAddLayerNorm(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        out, total, stats = _forward(x, residual, weight, bias, eps, dtype, True)
        ctx.save_for_backward(total, weight, stats)
        ctx.eps, ctx.bias_dtype = eps, None if bias is None else bias.dtype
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
    autocast = x.is_cuda and torch.is_autocast_enabled("cuda")
    return eps, torch.float32 if autocast else x.dtype if residual is None else promoted_dtype(x, residual)


@planned
def _checked_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, keep_stats: bool
) -> tuple[Tensor, Tensor]:
    """A call that autograd records has no plan as a whole. In here, a plan still spares it the checks."""
    eps, dtype = _check_norm(x, None, weight, bias, eps)
    out, _, stats = _forward(x, None, weight, bias, eps, dtype, keep_stats)
    return out, stats


@planned
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float = 1e-5) -> Tensor:
    """`F.layer_norm` over the last dimension."""
    are_tensors = (
        isinstance(x, Tensor) and isinstance(weight, Tensor) and (bias is None or isinstance(bias, Tensor))
    )
    if are_tensors and needs_grad(x, weight, bias):
        return record(FusedLayerNorm, x, weight, bias, eps)
    return _checked_forward(x, weight, bias, eps, False)[0]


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
