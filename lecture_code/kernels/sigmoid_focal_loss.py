"""loss = sum(weight * p_wrong^gamma * binary_cross_entropy(logits, one_hot(labels))) / num_positives

`logits` is [..., classes] and `labels` is [...]. `p_wrong`, the paper's 1 - pₜ, is the probability of the wrong answer.
`weight` is alpha for a row's own class and 1 - alpha for the others. Label -1 is background, for which every class is
wrong. Label -2 is ignored, and so are the columns from `num_classes` on.

Counted in tensors the size of `logits`, eager PyTorch's two passes move over 50. Ours read 1 and write 1: the forward
pass writes the gradient too, on the guess that the loss will be sent a 1. The backward pass tests that guess on the
device, and only if it was wrong computes the gradient again.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import FusedFunction, can_launch, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.indices import WITH_ASSERTIONS, check_indices, check_range_on_cpu
from lecture_code.kernels.parts.tiling import block_for
from lecture_code.kernels.support import (
    cdiv,
    check_number,
    check_shape,
    check_tensors,
    launch,
    next_power_of_2,
)

COUNT_DTYPES = (torch.int64, torch.int32, torch.float32)
FOCAL_TILE = 1024
FOCAL_PROGRAMS = 4096


def sigmoid_focal_loss_reference(
    logits: Tensor, labels: Tensor, num_positives: Tensor, *, alpha: float = 0.25, gamma: float = 2.0,
    label_smoothing: float = 0.0, num_classes: int | None = None,
) -> Tensor:  # fmt: skip
    logits, labels = logits[..., :num_classes], labels[..., None]
    logits = logits.masked_fill(labels == -2, 0.0)
    target = (labels == torch.arange(logits.shape[-1], device=logits.device)).to(logits.dtype)
    if label_smoothing:
        target = (1 - label_smoothing) * target + label_smoothing / 2
    p = logits.sigmoid()
    p_wrong = p * (1 - target) + (1 - p) * target
    loss = p_wrong**gamma * F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    if alpha >= 0:
        loss = loss * (alpha * target + (1 - alpha) * (1 - target))
    total = loss.masked_fill(labels == -2, 0.0).sum(dtype=torch.promote_types(loss.dtype, torch.float32))
    return total / num_positives.reshape(()).clamp(min=1)


# ---- Kernels ----


@triton.jit
def log1p_up_to_1(u: tl.tensor) -> tl.tensor:
    """log(1 + u) for u in [0, 1], to float32's precision. `1 + u` would round an easy example's u away.

    The polynomial interpolates (log(1 + u) - u) / u² at 9 Chebyshev points, and costs half as much as `tl.log`.
    """
    tail = 0.115618452 + u * (-0.0667577237 + u * (0.0252240542 - u * 0.00446621142))
    tail = -0.249865264 + u * (0.19854106 + u * (-0.158475652 + u * tail))
    return u + u * u * (-0.49999997 + u * (0.333328426 + u * tail))


@triton.jit
def focal_terms(
    x: tl.tensor, sign: tl.tensor, gamma: tl.tensor, blur: tl.tensor, SQUARE: tl.constexpr
) -> tl.tensor:
    """Each logit's loss before the weights, and its slope along `sign * x`, the logit of the wrong answer.

    Smoothing moves each target by `blur` towards the other one.
    """
    odds = tl.exp2(-1.4426950408889634 * tl.abs(x))  # Of the less likely answer, so it never overflows.
    log_term, likely = log1p_up_to_1(odds), 1 / (1 + odds)
    wrong_logit = sign * x
    wrong = tl.where(wrong_logit >= 0, likely, odds * likely)
    right = tl.where(wrong_logit >= 0, odds * likely, likely)

    if blur is None:
        entropy = (0.5 + 0.5 * sign) * x - tl.minimum(x, 0.0) + log_term
        p_wrong, error, log_p_wrong_slope = wrong, wrong, right
        log2_p_wrong = 1.4426950408889634 * (tl.minimum(wrong_logit, 0.0) - log_term)
    else:
        entropy = tl.where(sign < 0, blur, 1 - blur) * x - tl.minimum(x, 0.0) + log_term
        p_wrong, error = blur + (1 - 2 * blur) * wrong, wrong - blur
        log_p_wrong_slope, log2_p_wrong = (1 - 2 * blur) * wrong * right / p_wrong, tl.log2(p_wrong)

    if gamma is None:  # It stands for 0, which times an infinite logarithm would be NaN.
        focus, slope = 1.0, error
    else:
        # The slope is in terms of log(p_wrong), since p_wrong^(gamma - 1) is infinite at 0 for a gamma below 1.
        focus = p_wrong * p_wrong if SQUARE else tl.exp2(gamma * log2_p_wrong)
        slope = error + gamma * log_p_wrong_slope * entropy
    return focus * entropy, focus * slope


@triton.jit
def focal_tile(
    logits_ptr: tl.tensor, grad_ptr: tl.tensor, labels_ptr: tl.tensor, start: tl.tensor, rows: tl.tensor,
    classes: tl.tensor, scale: tl.tensor, gamma: tl.tensor, blur: tl.tensor, on_label: tl.tensor, on_others: tl.tensor,
    COLS: tl.constexpr, RUNS: tl.constexpr, WIDTH: tl.constexpr, SQUARE: tl.constexpr, WHOLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The loss of each of RUNS runs of WIDTH logits, from offset `start` on.

    Rows of 91 classes would waste lanes and start off 16 bytes, so the runs ignore the ends of rows. Each lies in one
    row, or spills into the next.
    """
    first = start + WIDTH * tl.arange(0, RUNS)[:, None]
    row = first // COLS
    col = (first - row * COLS).to(tl.int32) + tl.arange(0, WIDTH)[None, :]
    label = tl.load(labels_ptr + row, row < rows, other=-2).to(tl.int32)
    if COLS % WIDTH != 0:
        next_label = tl.load(labels_ptr + row + 1, row + 1 < rows, other=-2).to(tl.int32)
        label, col = tl.where(col < COLS, label, next_label), tl.where(col < COLS, col, col - COLS)

    at = first + tl.arange(0, WIDTH)[None, :]
    inside = None if WHOLE else at < tl.cast(rows, tl.int64) * COLS
    counts = (label != -2) & (col < classes)
    x = tl.where(counts, tl.load(logits_ptr + at, inside).to(tl.float32), 0.0)  # 0 times a NaN would be NaN.
    sign = tl.where(col == label, -1.0, 1.0)
    weight = tl.where(counts, tl.where(col == label, on_label, on_others), 0.0)
    loss, slope = focal_terms(x, sign, gamma, blur, SQUARE)
    if grad_ptr is not None:
        tl.store(grad_ptr + at, scale * sign * weight * slope, inside)
    return tl.sum(weight * loss, axis=1)


@triton.jit
def focal_loss_kernel(
    logits_ptr: tl.tensor, sums_ptr: tl.tensor, grad_ptr: tl.tensor, labels_ptr: tl.tensor, count_ptr: tl.tensor,
    grad_loss_ptr: tl.tensor, rows: tl.tensor, classes: tl.tensor, gamma: tl.tensor, blur: tl.tensor,
    on_label: tl.tensor, on_others: tl.tensor, GUESSED: tl.constexpr, SQUARE: tl.constexpr, COLS: tl.constexpr,
    RUNS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Both passes. With GUESSED, `grad_ptr` already holds the gradient for a `grad_loss` of 1."""
    scale = 1 / tl.maximum(tl.load(count_ptr).to(tl.float32), 1.0, propagate_nan=tl.PropagateNan.ALL)
    if grad_loss_ptr is not None:
        grad_loss = tl.load(grad_loss_ptr).to(tl.float32)
        if GUESSED:  # noqa: SIM102 (one is decided by the compiler, and the other on the device)
            if grad_loss == 1:
                return
        scale *= grad_loss

    program, programs, size = tl.program_id(0), tl.num_programs(0), tl.cast(rows, tl.int64) * COLS
    whole_tiles, by_run = size // (RUNS * WIDTH), tl.zeros([RUNS], tl.float32)
    for tile in range(program, whole_tiles, programs):  # With no mask, the loads are vectorised at any size.
        by_run += focal_tile(
            logits_ptr, grad_ptr, labels_ptr, tl.cast(tile, tl.int64) * (RUNS * WIDTH), rows, classes, scale, gamma,
            blur, on_label, on_others, COLS, RUNS, WIDTH, SQUARE, True,
        )  # fmt: skip
    total = tl.sum(by_run.to(tl.float64))
    if program == programs - 1:
        # What is left needs scalar loads, with an address each. In one piece, those would claim the registers.
        for start in range(whole_tiles * (RUNS * WIDTH), size, RUNS // 8 * WIDTH):
            piece = focal_tile(
                logits_ptr, grad_ptr, labels_ptr, tl.cast(start, tl.int64), rows, classes, scale, gamma, blur,
                on_label, on_others, COLS, RUNS // 8, WIDTH, SQUARE, False,
            )  # fmt: skip
            total += tl.sum(piece.to(tl.float64))

    if sums_ptr is not None:
        tl.store(sums_ptr + program, total)
        # A label is only ever compared, so its check can wait. In the loop above, it cost a quarter more time.
        for block in range(program, tl.cdiv(rows, RUNS), programs):
            row = tl.cast(block, tl.int64) * RUNS + tl.arange(0, RUNS)
            label = tl.load(labels_ptr + row, row < rows, other=-2)
            tl.device_assert((label >= -2) & (label < classes), "labels must be classes, -1 or -2")


@triton.jit
def focal_total_kernel(
    loss_ptr: tl.tensor, sums_ptr: tl.tensor, count_ptr: tl.tensor, programs: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program adds up the others' sums. Unlike atomics, it does so in the same order every time."""
    program = tl.arange(0, BLOCK)
    total = tl.sum(tl.load(sums_ptr + program, program < programs, other=0.0))
    count = tl.maximum(tl.load(count_ptr).to(tl.float32), 1.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(loss_ptr, (total / count.to(tl.float64)).to(tl.float32))


# ---- Launchers ----


def _focal_pass(
    logits: Tensor, labels: Tensor, count: Tensor, classes: int, settings: list[float], grad: Tensor | None,
    grad_loss: Tensor | None = None, guessed: bool = False,
) -> Tensor | None:  # fmt: skip
    """Fills in `grad`, if there is one. The forward pass, which has no `grad_loss`, gets each program's sum."""
    (alpha, gamma, smoothing), cols = settings, logits.shape[-1]
    blur = smoothing / 2
    on_label = alpha + blur * (1 - 2 * alpha) if alpha >= 0 else 1.0
    on_others = 1 - on_label if alpha >= 0 else 1.0

    tile = block_for(logits, 8 * logits.numel() + 64, FOCAL_TILE, most=2**18)
    width = min(16 // logits.itemsize, next_power_of_2(cols + 1) // 2 or 1)
    programs = min(cdiv(logits.numel(), tile), FOCAL_PROGRAMS)
    sums = logits.new_empty(programs, dtype=torch.float64) if grad_loss is None else None
    launch(
        focal_loss_kernel, programs, logits.contiguous(), sums, grad, labels.contiguous(), count, grad_loss,
        labels.numel(), classes, gamma or None, blur if blur > 1e-37 else None, on_label, on_others,
        GUESSED=guessed, SQUARE=gamma == 2, COLS=cols, RUNS=tile // width, WIDTH=width,
        **(WITH_ASSERTIONS if grad_loss is None else {}),
    )  # fmt: skip
    return sums


def _forward_outputs(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return logits.new_empty((), dtype=torch.float32), logits.new_empty(logits.shape if rest[-1] else 0)


@opaque(_forward_outputs)
def _forward(
    logits: Tensor, labels: Tensor, count: Tensor, classes: int, settings: list[float], with_grad: bool
) -> tuple[Tensor, Tensor]:
    check_range_on_cpu(
        "labels", labels, classes, lowest=-2, remark=", with -1 for background and -2 for ignored"
    )
    loss, grad = _forward_outputs(logits, with_grad)
    sums = _focal_pass(logits, labels, count, classes, settings, grad if with_grad else None)
    assert sums is not None
    launch(focal_total_kernel, 1, loss, sums, count, len(sums), BLOCK=FOCAL_PROGRAMS, num_warps=8)
    return loss, grad


def _backward_output(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


@opaque(_backward_output)
def _backward(
    logits: Tensor, labels: Tensor, count: Tensor, classes: int, settings: list[float], grad_loss: Tensor
) -> Tensor:
    grad = _backward_output(logits)
    _focal_pass(logits, labels, count, classes, settings, grad, grad_loss)
    return grad


# ---- Autograd ----


class SigmoidFocalLoss(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, count: Tensor, classes: int, settings: list[float], guess: bool
    ) -> Tensor:  # fmt: skip
        loss, grad = _forward(logits, labels, count, classes, settings, guess)
        ctx.save_for_backward(logits, labels, count)
        ctx.classes, ctx.settings, ctx.guess = classes, settings, grad if guess else None
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, count = ctx.saved_tensors
        if ctx.guess is None or not can_launch(logits, labels, count, grad_loss):
            grad = _backward(logits, labels, count, ctx.classes, ctx.settings, grad_loss)
        else:
            # Scaling the guess would not do: in float16, what a loss scale is there to save has become 0 by now.
            grad, ctx.guess = ctx.guess, None  # Autograd keeps it, so a second pass makes its own.
            _focal_pass(logits, labels, count, ctx.classes, ctx.settings, grad, grad_loss, guessed=True)
        return grad, None, None, None, None, None


def _check_count(count: object, device: torch.device) -> None:
    if not isinstance(count, Tensor):
        raise TypeError(f"num_positives must be a tensor, got {type(count).__name__}")
    if count.dtype not in COUNT_DTYPES or count.layout != torch.strided:
        raise TypeError(
            f"num_positives must be a dense int64, int32 or float32 tensor, got {count.dtype} in layout {count.layout}"
        )
    if count.device != device:
        raise ValueError(f"num_positives must be on {device} like logits, got {count.device}")
    if count.numel() != 1:
        raise ValueError(f"num_positives must have one element, got shape {list(count.shape)}")
    if count.requires_grad:
        raise ValueError("num_positives must not require a gradient: it is a count, and gets none")


@planned
def sigmoid_focal_loss(
    logits: Tensor, labels: Tensor, num_positives: Tensor, *, alpha: float = 0.25, gamma: float = 2.0,
    label_smoothing: float = 0.0, num_classes: int | None = None, precompute_grad: bool = True,
) -> Tensor:  # fmt: skip
    """RetinaNet's loss, summed in float32 and divided by `max(num_positives, 1)`. An `alpha` of -1 weights nothing.

    Pass `precompute_grad=False` if the loss is multiplied by anything before `backward`, such as a loss scale.
    The result is the same, and the forward pass does not write a gradient in vain.
    """
    check_tensors(logits=logits)
    check_indices("labels", labels, logits.device)
    _check_count(num_positives, logits.device)
    if logits.ndim == 0 or logits.shape[-1] > 2**30:
        raise ValueError(
            f"logits must have a last dimension of at most 2³⁰ classes, got shape {list(logits.shape)}"
        )
    check_shape("labels", labels, logits.shape[:-1])
    classes = logits.shape[-1] if num_classes is None else num_classes
    if num_classes is not None and not isinstance(num_classes, int):
        raise TypeError(f"num_classes must be an int or None, got {type(num_classes).__name__}")
    if not 0 <= classes <= logits.shape[-1]:
        raise ValueError(
            f"num_classes must be from 0 to the {logits.shape[-1]} columns of logits, got {classes}"
        )
    if not (0 <= (alpha := check_number("alpha", alpha)) <= 1 or alpha == -1):
        raise ValueError(f"alpha must be between 0 and 1, or -1 for no weights, got {alpha}")
    if not 0 <= (gamma := check_number("gamma", gamma)) < math.inf:
        raise ValueError(f"gamma must be finite and at least 0, got {gamma}")
    if not 0 <= (smoothing := check_number("label_smoothing", label_smoothing)) <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {smoothing}")

    arguments = logits, labels, num_positives, classes, [alpha, gamma, smoothing]
    if not needs_grad(logits):
        return _forward(*arguments, False)[0]
    # A compiled backward pass may not write over what the forward pass saved.
    return record(SigmoidFocalLoss, *arguments, precompute_grad and not torch.compiler.is_compiling())
