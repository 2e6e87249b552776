"""loss = log(sum(exp(logits))) - (1 - smoothing) * logits[target] - smoothing * mean(logits), for each row

`logits` is [..., classes] and `target` is [...]. A row whose target is `ignore_index` has no loss and no gradient.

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

from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.indices import WITH_ASSERTIONS, check_indices, check_range_on_cpu
from lecture_code.kernels.parts.online_softmax import absorb_span, merge_spans, quick_exp, span_stats
from lecture_code.kernels.parts.spans import (
    as_skewed,
    load_per_row,
    locate_span,
    pointers_at,
    row_start,
    skew_for,
    splits_block,
)
from lecture_code.kernels.parts.tiling import Tile
from lecture_code.kernels.parts.tiling.rows import is_small, logits_gradient_tile, losses_tile, merging_tile
from lecture_code.kernels.support import (
    check_number,
    check_shape,
    check_tensors,
    flatten_rows,
    launch,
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
def store_reduced(
    out_ptr: tl.tensor, share_ptr: tl.tensor, losses: tl.tensor, counts: tl.tensor, REDUCTION: tl.constexpr
) -> None:
    """The rows that are not ignored are counted here, so that the host never has to ask."""
    total, share = tl.sum(losses.to(tl.float64)), 1 / tl.sum(counts.to(tl.float64))
    tl.store(out_ptr, (total * share if REDUCTION == "mean" else total).to(tl.float32))
    tl.store(share_ptr, share.to(tl.float32))


@triton.jit
def cross_entropy_kernel(
    loss_ptr: tl.tensor, share_ptr: tl.tensor, stats_ptr: tl.tensor, logits: tl.tuple, skew: tl.tensor,
    target_ptr: tl.tensor, partials_ptr: tl.tensor, splits: tl.tensor, ignore_index: tl.tensor, smoothing: tl.tensor,
    SKIP: tl.constexpr, REDUCTION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """A program walks over its rows, unless an earlier launch has. It can reduce the losses if it has all the rows."""
    rows, cols = logits.rows, logits.cols
    row, _, positions = locate_span(cols, 0, 1, skew, BLOCK_ROWS)
    target = load_per_row(target_ptr, 1, row, rows, ignore_index)
    counts, in_range = target != ignore_index, (target >= 0) & (target < cols)
    chosen = tl.load(pointers_at(logits, row, row_start(row, skew) + target), counts & in_range, other=0.0)
    if partials_ptr is None:
        is_read = counts if SKIP else row < rows
        row_max, denominator, row_sum = absorb_span(logits, row, is_read, positions, cols, skew, BLOCK_COLS)
    else:
        row_max, denominator, row_sum = merge_spans(partials_ptr, row, rows, splits, BLOCK_COLS)

    # The log-sum-exp is the max plus this logarithm. Adding them would round away its last digits, so they stay apart.
    log_sum, below_max = tl.log(denominator), row_max - chosen
    if smoothing is not None:
        below_max = (1 - smoothing) * below_max + smoothing * (row_max - row_sum / cols)
    loss = tl.where(counts, log_sum + below_max, 0.0)
    if REDUCTION == "none":
        tl.store(loss_ptr + row, loss, row < rows)
    else:
        store_reduced(loss_ptr, share_ptr, loss, counts, REDUCTION)
    tl.store(stats_ptr + 2 * row, row_max, row < rows)
    tl.store(stats_ptr + 2 * row + 1, log_sum, row < rows)
    tl.device_assert(in_range | (target == ignore_index), "target must be a class or ignore_index")


@triton.jit
def reduce_losses_kernel(
    out_ptr: tl.tensor, share_ptr: tl.tensor, loss_ptr: tl.tensor, target_ptr: tl.tensor, rows: tl.tensor,
    ignore_index: tl.tensor, REDUCTION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program."""
    losses, counts = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.int32)
    for block in range(tl.cdiv(rows, BLOCK)):
        row = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        losses += tl.load(loss_ptr + row, row < rows, other=0.0).to(tl.float64)
        counts += (tl.load(target_ptr + row, row < rows, other=ignore_index) != ignore_index).to(tl.int32)
    store_reduced(out_ptr, share_ptr, losses, counts, REDUCTION)


@triton.jit
def store_logits_gradient(
    grad_logits: tl.tuple, logits: tl.tuple, row: tl.tensor, at: tl.tensor, mask: tl.tensor, terms: tl.tuple
) -> None:
    """The gradient is the softmax, less the distribution that was wanted."""
    is_read, counts, target_at, row_max, log_sum, scale, on_target, on_others = terms
    x = tl.load(pointers_at(logits, row, at), mask & is_read).to(tl.float32)
    grad = quick_exp(x - row_max - log_sum) - tl.where(at == target_at, on_target, on_others)
    tl.store(
        pointers_at(grad_logits, row, at), tl.where(counts, scale * grad, 0.0), mask & (row < logits.rows)
    )


@triton.jit
def cross_entropy_backward_kernel(
    grad_logits: tl.tuple, logits: tl.tuple, skew: tl.tensor, target_ptr: tl.tensor, stats_ptr: tl.tensor,
    grad_loss_ptr: tl.tensor, grad_loss_stride: tl.tensor, share_ptr: tl.tensor,
    ignore_index: tl.tensor, on_target: tl.tensor, on_others: tl.tensor,
    SKIP: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile."""
    rows, cols = logits.rows, logits.cols
    row, split, positions = locate_span(cols, BLOCK_COLS, tl.cdiv(cols, BLOCK_COLS), skew, BLOCK_ROWS)
    target = load_per_row(target_ptr, 1, row, rows, ignore_index)
    row_max = load_per_row(stats_ptr, 2, row, rows, 0.0)
    log_sum = load_per_row(stats_ptr + 1, 2, row, rows, 0.0)
    scale = load_per_row(grad_loss_ptr, grad_loss_stride, row, rows, 0.0).to(tl.float32)
    if share_ptr is not None:
        scale *= tl.load(share_ptr)

    counts, target_at = target != ignore_index, row_start(row, skew) + target
    terms = counts if SKIP else row < rows, counts, target_at, row_max, log_sum, scale, on_target, on_others
    first, end, edge, is_edge = positions
    at = first + tl.arange(0, BLOCK_COLS)[None, :]
    store_logits_gradient(grad_logits, logits, row, at, at < end, terms)
    if skew is not None and split == 0:
        store_logits_gradient(grad_logits, logits, row, edge, is_edge, terms)


# ---- Launchers ----


def _skips(logits: Tensor, tile: Tile) -> bool:
    """Whether to leave ignored rows unread. A row's load must then wait for its target, which only long ones repay."""
    return tile.rows == 1 and not is_small(logits)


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
    """The loss; each row's max and log(sum(exp(logits - max))); and a row's share of the mean."""
    check_range_on_cpu("target", target, logits.shape[-1], ignore_index)
    loss, stats, share = _forward_outputs(logits, target, dtype, reduction)
    logits, target = flatten_rows(logits), target.contiguous()
    tile, rows, skew = losses_tile(logits), len(logits), skew_for(logits, logits.stride(0))
    splits, skips = tile.across, _skips(logits, tile)
    partials = span_stats(logits, tile, target if skips else None, ignore_index, with_sum=smoothing > 0)
    if partials is not None:
        tile = merging_tile(logits, splits_block(tile))
    finishes = reduction == "none" or tile.down == 1
    row_losses = loss if finishes else stats.new_empty(rows)
    launch(
        cross_entropy_kernel, tile.down, row_losses, share, stats, as_skewed(logits, skew), skew, target,
        partials, splits, ignore_index, smoothing or None, SKIP=skips, REDUCTION=reduction if finishes else "none",
        BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps, **WITH_ASSERTIONS,
    )  # fmt: skip
    if not finishes:
        block = 128 if rows <= 128 else 1024 if rows <= 1024 else 8192
        launch(
            reduce_losses_kernel, 1, loss, share, row_losses, target, rows, ignore_index,
            REDUCTION=reduction, BLOCK=block, num_warps=min(block // 128, 16),
        )  # fmt: skip
    return loss, stats, share


def _backward_output(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


@opaque(_backward_output)
def _backward(
    logits: Tensor, target: Tensor, stats: Tensor, share: Tensor | None, grad_loss: Tensor,
    smoothing: float, ignore_index: int,
) -> Tensor:  # fmt: skip
    grad, logits = _backward_output(logits), flatten_rows(logits)
    (rows, cols), tile = logits.shape, logits_gradient_tile(logits)
    grad_loss, on_others = grad_loss.expand(target.shape).reshape(rows), smoothing / max(cols, 1)
    skew = skew_for(logits, cols)
    launch(
        cross_entropy_backward_kernel, tile.programs, as_skewed(grad.view(rows, cols), skew), as_skewed(logits, skew),
        skew, target.contiguous(), stats.contiguous(), grad_loss, grad_loss.stride(0), share, ignore_index,
        1 - smoothing + on_others, on_others,
        SKIP=_skips(logits, tile), BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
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


def check_loss_options(label_smoothing: float, ignore_index: int, reduction: str) -> float:
    """Return the smoothing as a float, or say what is wrong."""
    if not 0 <= (smoothing := check_number("label_smoothing", label_smoothing)) <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {smoothing}")
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an int, got {type(ignore_index).__name__}")
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit in an int64, got {ignore_index}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, got {reduction!r}")
    return smoothing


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
    smoothing = check_loss_options(label_smoothing, ignore_index, reduction)

    dtype = torch.float32 if torch.is_autocast_enabled(logits.device.type) else logits.dtype
    arguments = logits, target, dtype, reduction, smoothing, ignore_index
    return record(CrossEntropy, *arguments) if needs_grad(logits) else _forward(*arguments)[0]
