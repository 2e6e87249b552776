"""loss = log(sum(exp(logits))) - (1 - smoothing) * logits[target] - smoothing * mean(logits), for each row

`logits` is [..., classes] and `target` is [...]. A row whose target is `ignore_index` is never read.

Counted in tensors the size of `logits`, eager PyTorch's forward and backward passes read 3 and write 3: they store
the log-probabilities, and a gradient of them that is nearly all zeros. Ours read 2 and write 1, and keep two numbers
a row in between.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.alignment import split_at_16
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.indices import WITH_ASSERTIONS, check_indices, check_range_on_cpu
from lecture_code.kernels.parts.tiling import card_of
from lecture_code.kernels.support import (
    as_rows,
    cdiv,
    check_number,
    check_shape,
    check_tensors,
    launch,
    next_power_of_2,
)

REDUCTIONS = ("mean", "sum", "none")


def cross_entropy_reference(
    logits: Tensor, target: Tensor, *, label_smoothing: float = 0.0, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:  # fmt: skip
    loss = F.cross_entropy(
        logits.reshape(target.numel(), logits.shape[-1]), target.flatten(),
        label_smoothing=label_smoothing, ignore_index=ignore_index, reduction=reduction,
    )  # fmt: skip
    return loss.view(target.shape) if reduction == "none" else loss


# ---- Kernels ----


@triton.jit
def quick_exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)  # tl.exp spends three more instructions on results below 10⁻³⁸.


@triton.jit
def absorb_logits(
    pointers: tl.tensor, mask: tl.tensor, peak: tl.tensor, sum_exp: tl.tensor, sum_logits: tl.tensor
) -> tl.tensor:
    """One step of the online softmax: `sum_exp` is the sum of exp(logit - peak) so far, and `peak` may rise."""
    x = tl.load(pointers, mask, other=float("-inf")).to(tl.float32)
    new_peak = tl.maximum(peak, tl.max(x, axis=1, keep_dims=True))
    sum_exp = sum_exp * quick_exp(peak - new_peak) + tl.sum(quick_exp(x - new_peak), axis=1, keep_dims=True)
    return new_peak, sum_exp, sum_logits + tl.sum(tl.where(mask, x, 0.0), axis=1, keep_dims=True)


@triton.jit
def cross_entropy_kernel(
    loss_ptr: tl.tensor, stats_ptr: tl.tensor, logits_ptr: tl.tensor, stride: tl.tensor, target_ptr: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, ignore_index: tl.tensor, smoothing: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    target = tl.load(target_ptr + row, row < rows, other=ignore_index)
    counts, in_range = target != ignore_index, (target >= 0) & (target < cols)
    start = row * stride
    chosen = tl.load(logits_ptr + start + target, counts & in_range, other=0.0).to(tl.float32)
    middle_start, middle_end, edge, is_edge = split_at_16(start, start + tl.where(counts, cols, 0))

    # The peak starts finite, or a block of masked logits would give exp(-inf - -inf).
    peak, zero = tl.full([BLOCK_ROWS, 1], -3.4028234e38, tl.float32), tl.zeros([BLOCK_ROWS, 1], tl.float32)
    peak, sum_exp, sum_logits = absorb_logits(logits_ptr + edge, is_edge, peak, zero, zero)
    for step in range(0, cols, BLOCK_COLS):
        at = middle_start + step + tl.arange(0, BLOCK_COLS)[None, :]
        peak, sum_exp, sum_logits = absorb_logits(logits_ptr + at, at < middle_end, peak, sum_exp, sum_logits)

    # Adding the peak to the logarithm would round away its last digits, so the two stay apart.
    log_sum, below_peak = tl.log(sum_exp), peak - chosen
    if smoothing is not None:
        below_peak = (1 - smoothing) * below_peak + smoothing * (peak - sum_logits / cols)
    tl.store(loss_ptr + row, tl.where(counts, log_sum + below_peak, 0.0), row < rows)
    tl.store(stats_ptr + 2 * row, peak, row < rows)
    tl.store(stats_ptr + 2 * row + 1, log_sum, row < rows)
    tl.device_assert(in_range | (target == ignore_index), "target must be a class or ignore_index")


@triton.jit
def reduce_losses_kernel(
    out_ptr: tl.tensor, share_ptr: tl.tensor, loss_ptr: tl.tensor, target_ptr: tl.tensor, rows: tl.tensor,
    ignore_index: tl.tensor, MEAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program. It counts the rows that are not ignored here, so that the host never has to ask."""
    total, count = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.int32)
    for block in range(tl.cdiv(rows, BLOCK)):
        row = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        total += tl.load(loss_ptr + row, row < rows, other=0.0).to(tl.float64)
        count += (tl.load(target_ptr + row, row < rows, other=ignore_index) != ignore_index).to(tl.int32)
    share = 1 / tl.sum(count.to(tl.float64))
    tl.store(out_ptr, (tl.sum(total) * share if MEAN else tl.sum(total)).to(tl.float32))
    tl.store(share_ptr, share.to(tl.float32))


@triton.jit
def store_logits_gradient(
    grad_ptr: tl.tensor, logits_ptr: tl.tensor, at: tl.tensor, mask: tl.tensor, terms: tl.tuple
) -> None:
    """The gradient is the softmax, less the distribution that was wanted."""
    counts, target_at, peak, log_sum, scale, on_target, on_others = terms
    x = tl.load(logits_ptr + at, mask & counts).to(tl.float32)
    grad = quick_exp(x - peak - log_sum) - tl.where(at == target_at, on_target, on_others)
    tl.store(grad_ptr + at, tl.where(counts, scale * grad, 0.0), mask)


@triton.jit
def cross_entropy_backward_kernel(
    grad_ptr: tl.tensor, logits_ptr: tl.tensor, gap: tl.tensor, target_ptr: tl.tensor, stats_ptr: tl.tensor,
    grad_loss_ptr: tl.tensor, grad_loss_stride: tl.tensor, share_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    ignore_index: tl.tensor, on_target: tl.tensor, on_others: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one chunk of its rows. `gap` elements lie between two rows of the logits."""
    chunks = tl.cdiv(cols, BLOCK_COLS)
    row = (tl.program_id(0) // chunks).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    chunk = (tl.program_id(0) % chunks).to(tl.int64)
    target = tl.load(target_ptr + row, row < rows, other=ignore_index)
    peak = tl.load(stats_ptr + 2 * row, row < rows)
    log_sum = tl.load(stats_ptr + 2 * row + 1, row < rows)
    scale = tl.load(grad_loss_ptr + row * grad_loss_stride, row < rows).to(tl.float32)
    if share_ptr is not None:
        scale *= tl.load(share_ptr)

    start, shifted_ptr = row * cols, logits_ptr + row * gap  # Now one offset serves both tensors.
    terms = target != ignore_index, start + target, peak, log_sum, scale, on_target, on_others
    middle_start, middle_end, edge, is_edge = split_at_16(start, start + cols)
    at = middle_start + chunk * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    store_logits_gradient(grad_ptr, shifted_ptr, at, (row < rows) & (at < middle_end), terms)
    if chunk == 0:
        store_logits_gradient(grad_ptr, shifted_ptr, edge, (row < rows) & is_edge, terms)


# ---- Launchers ----


def _logits_tile(logits: Tensor) -> tuple[int, int]:
    """(rows, columns). Short rows share a tile, and a long one takes several."""
    block_cols, elements = max(next_power_of_2(logits.shape[1]), 32), 4096
    if card_of(logits).interpreted:
        elements = min(next_power_of_2(logits.shape[0]) * block_cols, 2**18)
    block_cols = min(block_cols, elements)
    return elements // block_cols, block_cols


def _forward_outputs(
    logits: Tensor, target: Tensor, dtype: torch.dtype, reduction: str, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    loss = logits.new_empty(target.shape if reduction == "none" else (), dtype=dtype)
    stats = logits.new_empty((target.numel(), 2), dtype=torch.float32)
    return loss, stats, stats.new_empty(0 if reduction == "none" else 1)


@opaque(_forward_outputs)
def _forward(
    logits: Tensor, target: Tensor, dtype: torch.dtype, reduction: str, smoothing: float, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss; each row's peak and log(sum(exp(logits - peak))); and a row's share of the mean."""
    check_range_on_cpu("target", target, logits.shape[-1], ignore_index)
    loss, stats, share = _forward_outputs(logits, target, dtype, reduction)
    logits, target = as_rows(logits), target.contiguous()
    (rows, cols), (block_rows, block_cols) = logits.shape, _logits_tile(logits)
    row_losses = loss if reduction == "none" else stats.new_empty(rows)
    launch(
        cross_entropy_kernel, cdiv(rows, block_rows), row_losses, stats, logits, logits.stride(0), target,
        rows, cols, ignore_index, smoothing or None, block_rows, block_cols, **WITH_ASSERTIONS,
    )  # fmt: skip
    if reduction != "none":
        launch(
            reduce_losses_kernel, 1, loss, share, row_losses, target, rows, ignore_index, reduction == "mean",
            4096, num_warps=16,
        )  # fmt: skip
    return loss, stats, share


def _backward_output(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


@opaque(_backward_output)
def _backward(
    logits: Tensor, target: Tensor, stats: Tensor, share: Tensor | None, grad_loss: Tensor,
    smoothing: float, ignore_index: int,
) -> Tensor:  # fmt: skip
    grad, logits = _backward_output(logits), as_rows(logits)
    (rows, cols), (block_rows, block_cols) = logits.shape, _logits_tile(logits)
    grad_loss, on_others = grad_loss.expand(target.shape).reshape(rows), smoothing / max(cols, 1)
    launch(
        cross_entropy_backward_kernel, cdiv(rows, block_rows) * cdiv(cols, block_cols), grad, logits,
        logits.stride(0) - cols, target.contiguous(), stats.contiguous(), grad_loss, grad_loss.stride(0), share,
        rows, cols, ignore_index, 1 - smoothing + on_others, on_others, block_rows, block_cols,
    )  # fmt: skip
    return grad


# ---- Autograd ----


class CrossEntropy(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, dtype: torch.dtype, reduction: str,
        smoothing: float, ignore_index: int,
    ) -> Tensor:  # fmt: skip
        loss, stats, share = _forward(logits, target, dtype, reduction, smoothing, ignore_index)
        ctx.save_for_backward(logits, target, stats, share if reduction == "mean" else None)
        ctx.smoothing, ctx.ignore_index = smoothing, ignore_index
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, stats, share = ctx.saved_tensors
        grad = _backward(logits, target, stats, share, grad_loss, ctx.smoothing, ctx.ignore_index)
        return grad, None, None, None, None, None


@planned
def cross_entropy(
    logits: Tensor, target: Tensor, *, label_smoothing: float = 0.0, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:  # fmt: skip
    """`F.cross_entropy`, with the classes in the last dimension however many there are before it."""
    check_tensors(logits=logits)
    check_indices("target", target, logits.device)
    if logits.ndim == 0 or logits.shape[-1] > 2**30:
        raise ValueError(
            f"logits must have a last dimension of at most 2³⁰ classes, got shape {list(logits.shape)}"
        )
    check_shape("target", target, logits.shape[:-1])
    if not 0 <= (smoothing := check_number("label_smoothing", label_smoothing)) <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {smoothing}")
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an int, got {type(ignore_index).__name__}")
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit in an int64, got {ignore_index}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, got {reduction!r}")

    dtype = torch.float32 if torch.is_autocast_enabled(logits.device.type) else logits.dtype
    arguments = logits, target, dtype, reduction, smoothing, ignore_index
    return record(CrossEntropy, *arguments) if needs_grad(logits) else _forward(*arguments)[0]
