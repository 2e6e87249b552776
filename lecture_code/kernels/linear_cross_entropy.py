"""loss = cross_entropy(hidden Wᵀ, target), without ever holding all the logits

`hidden` is [..., features], W is [classes, features] as in `nn.Linear`, and `target` is [...]. The loss is float32.

The logits of 8,192 tokens and 128,256 classes fill 2.1 GB in 16 bits, and eager PyTorch holds several tensors of that
size. Here cuBLAS makes the logits of one chunk of tokens, and a kernel finds their losses and writes their gradient
over them. Two more matmuls turn that into the gradients of `hidden` and W, and the next chunk takes the same buffer.

So the forward pass does nearly all the work, in three matmuls, or two with a frozen W. The backward pass multiplies by
the incoming gradient. Only `reduction="none"` with a trained W needs a fourth matmul: each token's part of W's gradient
then has a factor of its own, so the backward pass makes the logits again.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.cross_entropy import (
    check_loss_options,
    cross_entropy_reference,
    reduce_losses_kernel,
    store_logits_gradient,
)
from lecture_code.kernels.parts.cublas import product_into
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.indices import WITH_ASSERTIONS, check_indices, check_range_on_cpu
from lecture_code.kernels.parts.matmul import as_matrix, load_matrix
from lecture_code.kernels.parts.online_softmax import quick_exp
from lecture_code.kernels.parts.spans import load_per_row, pointers_at
from lecture_code.kernels.parts.tiling.chunks import chunk_tokens, class_spans
from lecture_code.kernels.parts.tiling.rows import chunk_logits_tile, pointwise_tile
from lecture_code.kernels.support import (
    as_rows,
    cdiv,
    check_shape,
    check_tensors,
    launch,
    tile_indices,
)

# The forward pass cannot know the loss scale, and most of 150,000 probabilities are too small for float16. So the
# logits' gradient, which lies between -1 and 1, is stored times this, and the backward pass divides again.
FLOAT16_GAIN = 2.0**15
# Adding a chunk to a bfloat16 gradient rounds by half an ulp. Over more chunks than this, the sum is kept in float32.
MOST_BFLOAT16_SUMS = 4


def linear_cross_entropy_reference(
    hidden: Tensor, weight: Tensor, target: Tensor,
    *, label_smoothing: float = 0.0, ignore_index: int = -100, reduction: str = "mean",
) -> Tensor:  # fmt: skip
    logits = F.linear(hidden, weight)
    return cross_entropy_reference(
        logits.to(torch.promote_types(logits.dtype, torch.float32)), target,
        label_smoothing=label_smoothing, ignore_index=ignore_index, reduction=reduction,
    )  # fmt: skip


# ---- Kernels ----


@triton.jit
def absorb_padded_rows(
    logits: tl.tuple, classes: tl.tensor, row: tl.tensor, is_read: tl.tensor, BLOCK_COLS: tl.constexpr
) -> tl.tensor:
    """The online softmax's max and denominator, and the plain sum. Loading the padding too keeps loads vectorised."""
    row_max = tl.full(row.shape, -3.4028234e38, tl.float32)  # With -inf, a tile of -inf would give NaN.
    denominator, row_sum = tl.zeros(row.shape, tl.float32), tl.zeros(row.shape, tl.float32)
    for start in range(0, classes, BLOCK_COLS):
        col = start + tl.arange(0, BLOCK_COLS)[None, :]
        x = tl.load(pointers_at(logits, row, col), is_read & (col < logits.cols), other=0.0).to(tl.float32)
        row_sum += tl.sum(tl.where(col < classes, x, 0.0), axis=1, keep_dims=True)
        x = tl.where(col < classes, x, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(x, axis=1, keep_dims=True))
        added = tl.sum(quick_exp(x - new_max), axis=1, keep_dims=True)
        row_max, denominator = new_max, denominator * quick_exp(row_max - new_max) + added
    return row_max, denominator, row_sum


@triton.jit
def chunk_loss_kernel(
    logits: tl.tuple, classes: tl.tensor, loss_ptr: tl.tensor, target_ptr: tl.tensor, grad_loss_ptr: tl.tensor,
    gain: tl.tensor, ignore_index: tl.tensor, smoothing: tl.tensor, on_target: tl.tensor, on_others: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """One walk along its rows gives a program their losses. With a `gain`, a second one writes their gradient.

    Past `classes`, a row of `logits` is padding, which no matmul reads.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    target = load_per_row(target_ptr, 1, row, logits.rows, ignore_index)
    counts, in_range = target != ignore_index, (target >= 0) & (target < classes)
    chosen = tl.load(pointers_at(logits, row, target), counts & in_range, other=0.0)
    row_max, denominator, row_sum = absorb_padded_rows(logits, classes, row, counts, BLOCK_COLS)
    log_sum, below_max = tl.log(denominator), row_max - chosen
    if smoothing is not None:
        below_max = (1 - smoothing) * below_max + smoothing * (row_max - row_sum / classes)
    if loss_ptr is not None:
        tl.store(loss_ptr + row, tl.where(counts, log_sum + below_max, 0.0), row < logits.rows)
    tl.device_assert(in_range | (target == ignore_index), "target must be a class or ignore_index")

    if gain is not None:
        tl.debug_barrier()  # Every thread has read the target's logit before one writes over it.
        scale = gain if grad_loss_ptr is None else load_per_row(grad_loss_ptr, 1, row, logits.rows, 0.0)
        terms = counts, counts, target.to(tl.int32), row_max, log_sum, scale, on_target, on_others
        steps = tl.cdiv(classes, BLOCK_COLS)
        for step in range(steps):  # Backwards, since what was read last is likeliest to be in the L2 cache.
            col = (steps - 1 - step) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
            store_logits_gradient(logits, logits, row, col, col < logits.cols, terms)


@triton.jit
def scale_gradient_kernel(
    out_ptr: tl.tensor, unscaled: tl.tuple, grad_loss_ptr: tl.tensor, grad_loss_stride: tl.tensor, share_ptr: tl.tensor,
    factor: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tile_indices(unscaled.cols, BLOCK_ROWS, BLOCK_COLS)
    grad = load_matrix(unscaled, row, col).to(tl.float32)
    scale = factor * load_per_row(grad_loss_ptr, grad_loss_stride, row, unscaled.rows, 0.0)
    if share_ptr is not None:
        scale *= tl.load(share_ptr)
    # If every target is ignored, a token's share of the mean is infinite, and the gradient is still 0.
    grad = tl.where(grad == 0, 0.0, grad * scale)
    tl.store(out_ptr + row * unscaled.cols + col, grad, (row < unscaled.rows) & (col < unscaled.cols))


# ---- Launchers ----


def _gain(dtype: torch.dtype) -> float:
    return FLOAT16_GAIN if dtype == torch.float16 else 1.0


def _walk_chunks(
    hidden: Tensor, weight: Tensor, target: Tensor, dtype: torch.dtype, smoothing: float, ignore_index: int,
    *, losses: Tensor | None = None, grad_hidden: Tensor | None = None, grad_weight: Tensor | None = None,
    grad_losses: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill in the results that are given. Each token's gradient counts `grad_losses` times, or else `_gain` times."""
    tokens, classes = target.numel(), len(weight)
    if tokens == 0:
        if grad_weight is not None:
            grad_weight.zero_()
        return
    hidden, weight, target = as_rows(hidden).to(dtype), weight.to(dtype), target.contiguous().view(tokens)
    size, on_others = chunk_tokens(tokens, classes), smoothing / classes
    gain = None if grad_hidden is None and grad_weight is None else _gain(dtype)
    buffer = hidden.new_empty(size, 64 * cdiv(classes, 64))  # cuBLAS's fast kernels need aligned rows.
    spans = class_spans(tokens, classes, hidden.shape[1])
    for start in range(0, tokens, size):
        chunk, padded = slice(start, start + size), buffer[: tokens - start]
        tile = chunk_logits_tile(padded)
        for span in spans:
            product_into(padded[:, span], hidden[chunk], weight[span].T)
        launch(
            chunk_loss_kernel, tile.down, as_matrix(padded), classes, None if losses is None else losses[chunk],
            target[chunk], None if grad_losses is None else grad_losses[chunk], gain, ignore_index, smoothing or None,
            1 - smoothing + on_others, on_others,
            BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps, **WITH_ASSERTIONS,
        )  # fmt: skip
        for span in spans:
            if grad_hidden is not None:
                product_into(grad_hidden[chunk], padded[:, span], weight[span], adds=span.start > 0)
            if grad_weight is not None:
                product_into(grad_weight[span], padded[:, span].T, hidden[chunk], adds=start > 0)


def _weight_sum_dtype(weight: Tensor, tokens: int, dtype: torch.dtype) -> torch.dtype:
    """In float32, the sum over chunks takes twice the weight's memory. A few chunks of bfloat16 can do without."""
    few = cdiv(tokens, chunk_tokens(tokens, len(weight))) <= MOST_BFLOAT16_SUMS
    return dtype if weight.dtype == dtype == torch.bfloat16 and few else torch.float32


def _forward_outputs(
    hidden: Tensor, weight: Tensor, target: Tensor, dtype: torch.dtype, reduction: str, for_hidden: bool,
    sum_dtype: torch.dtype | None, *_: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    loss = hidden.new_empty(target.shape if reduction == "none" else (), dtype=torch.float32)
    grad_hidden = loss.new_empty((target.numel(), hidden.shape[-1]) if for_hidden else 0)
    grad_weight = loss.new_empty(0 if sum_dtype is None else weight.shape, dtype=sum_dtype)
    return loss, loss.new_empty(0 if reduction == "none" else 1), grad_hidden, grad_weight


@opaque(_forward_outputs)
def _forward(
    hidden: Tensor, weight: Tensor, target: Tensor, dtype: torch.dtype, reduction: str, for_hidden: bool,
    sum_dtype: torch.dtype | None, smoothing: float, ignore_index: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The loss, a token's share of the mean, and the gradients of the losses' sum times `_gain`.

    The weight's is in `sum_dtype`. What is not asked for is empty.
    """
    check_range_on_cpu("target", target, len(weight), ignore_index)
    outputs = _forward_outputs(hidden, weight, target, dtype, reduction, for_hidden, sum_dtype)
    (loss, share, grad_hidden, grad_weight), tokens, target = outputs, target.numel(), target.contiguous()
    losses = loss.view(tokens) if reduction == "none" else loss.new_empty(tokens)
    _walk_chunks(
        hidden, weight, target, dtype, smoothing, ignore_index, losses=losses,
        grad_hidden=grad_hidden if for_hidden else None, grad_weight=None if sum_dtype is None else grad_weight,
    )  # fmt: skip
    if reduction != "none":
        launch(
            reduce_losses_kernel, 1, loss, share, losses, target, tokens, ignore_index,
            REDUCTION=reduction, BLOCK=2048, num_warps=8,
        )  # fmt: skip
    return outputs


def _gradient_like(tensor: Tensor, *_: Any) -> Tensor:
    return tensor.new_empty(tensor.shape)


@opaque(_gradient_like)
def _scale_gradient(
    tensor: Tensor, other: Tensor, unscaled: Tensor, grad_loss: Tensor, share: Tensor | None, factor: float
) -> Tensor:
    """The gradient of `tensor`. It depends on `other` too, which is here so that a second derivative is noticed.

    `unscaled` stays as it is, for another backward pass.
    """
    grad, tile = _gradient_like(tensor), pointwise_tile(unscaled)
    grad_loss = grad_loss.reshape(-1).expand(len(unscaled))
    launch(
        scale_gradient_kernel, tile.programs, grad, as_matrix(unscaled), grad_loss, grad_loss.stride(0), share, factor,
        BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return grad


@opaque(_gradient_like)
def _weight_gradient(
    weight: Tensor, hidden: Tensor, target: Tensor, grad_losses: Tensor, dtype: torch.dtype, smoothing: float,
    ignore_index: int,
) -> Tensor:  # fmt: skip
    """For losses that were not reduced."""
    grad = weight.new_empty(weight.shape, dtype=_weight_sum_dtype(weight, target.numel(), dtype))
    _walk_chunks(
        hidden, weight, target, dtype, smoothing, ignore_index,
        grad_weight=grad, grad_losses=grad_losses.contiguous().view(-1),
    )  # fmt: skip
    return grad.to(weight.dtype)


# ---- Autograd ----


class LinearCrossEntropy(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, target: Tensor, dtype: torch.dtype, reduction: str,
        smoothing: float, ignore_index: int,
    ) -> Tensor:  # fmt: skip
        for_hidden, for_weight = ctx.needs_input_grad[:2]
        sum_dtype = (
            _weight_sum_dtype(weight, target.numel(), dtype) if for_weight and reduction != "none" else None
        )
        loss, share, *unscaled = _forward(
            hidden, weight, target, dtype, reduction, for_hidden, sum_dtype, smoothing, ignore_index
        )
        ctx.save_for_backward(hidden, weight, target, share if reduction == "mean" else None, *unscaled)
        ctx.dtype, ctx.reduction, ctx.smoothing, ctx.ignore_index = dtype, reduction, smoothing, ignore_index
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, target, share, of_hidden, of_weight = ctx.saved_tensors
        (for_hidden, for_weight), factor = ctx.needs_input_grad[:2], 1 / _gain(ctx.dtype)
        grad_hidden = (
            _scale_gradient(hidden, weight, of_hidden, grad_loss, share, factor) if for_hidden else None
        )
        grad_weight = None
        if for_weight and ctx.reduction == "none":
            grad_weight = _weight_gradient(
                weight, hidden, target, grad_loss, ctx.dtype, ctx.smoothing, ctx.ignore_index
            )
        elif for_weight:
            grad_weight = _scale_gradient(weight, hidden, of_weight, grad_loss, share, factor)
        return grad_hidden, grad_weight, None, None, None, None, None


def _check_head(hidden: Tensor, weight: Tensor, target: Tensor) -> torch.dtype:
    """Return the dtype of the matmuls, or say what is wrong with the tensors."""
    check_tensors(hidden=hidden, weight=weight)
    check_indices("target", target, hidden.device)
    if hidden.ndim == 0:
        raise ValueError("hidden must have at least one dimension, got a scalar")
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1] or not 0 < len(weight) <= 2**30:
        raise ValueError(
            f"weight must be [classes, {hidden.shape[-1]}] with 1 to 2³⁰ classes, got shape {list(weight.shape)}"
        )
    check_shape("target", target, hidden.shape[:-1])
    if torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    if weight.dtype != hidden.dtype:
        raise TypeError(f"weight must be {hidden.dtype} like hidden, got {weight.dtype}")
    return hidden.dtype


@planned
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor,
    *, label_smoothing: float = 0.0, ignore_index: int = -100, reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """`cross_entropy(F.linear(hidden, weight).float(), target)`. If no backward pass follows, use `no_grad`."""
    dtype = _check_head(hidden, weight, target)
    smoothing = check_loss_options(label_smoothing, ignore_index, reduction)
    if needs_grad(hidden, weight):
        return record(LinearCrossEntropy, hidden, weight, target, dtype, reduction, smoothing, ignore_index)
    return _forward(hidden, weight, target, dtype, reduction, False, None, smoothing, ignore_index)[0]
