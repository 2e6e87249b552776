"""loss = sum(weight * (1 - pₜ)^gamma * -log(pₜ)) / max(num_positives, 1)

`logits` is [..., classes], with up to 2,048 classes, and `labels` is [...]. pₜ is the probability of the right answer,
and `weight` is alpha for a row's own class and 1 - alpha for the others. Label -1 is background, and -2 is ignored.
The forward pass writes the gradient too, while it has everything at hand. There is no label smoothing.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.checks import (
    backward_inputs,
    contiguous,
    expect_between,
    expect_floats,
    expect_integers,
    expect_one_of,
    expect_shape,
)


@triton.jit
def softplus(z: tl.tensor) -> tl.tensor:
    return tl.where(z < 0, 0.0, z) + tl.log(1 + tl.exp(-tl.abs(z)))  # log(1 + exp(z)), with no overflow


@triton.jit
def focal_kernel(
    sums_ptr: tl.tensor, grad_ptr: tl.tensor, logits_ptr: tl.tensor, labels_ptr: tl.tensor, rows: tl.tensor,
    cols: tl.tensor, own_weight: tl.tensor, other_weight: tl.tensor, gamma: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    label = tl.load(labels_ptr + row, row < rows, other=-2)
    counts = (label != -2) & (col < cols)
    x = tl.load(logits_ptr + row * cols + col, counts, other=0.0).to(tl.float32)

    sign = tl.where(col == label, -1.0, 1.0)
    weight = tl.where(counts, tl.where(col == label, own_weight, other_weight), 0.0)
    z = sign * x  # The logit of the wrong answer: 1 - pₜ = sigmoid(z) = exp(-softplus(-z)).
    entropy = softplus(z)
    focus = weight * tl.exp(-gamma * softplus(-z))

    tl.store(sums_ptr + tl.program_id(0), tl.sum(focus * entropy))
    slope = focus * (tl.sigmoid(z) + gamma * tl.sigmoid(-z) * entropy)
    tl.store(grad_ptr + row * cols + col, sign * slope, (row < rows) & (col < cols))


class FocalLossFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> Tensor:
        rows, cols = labels.numel(), logits.shape[-1]
        block_cols = triton.next_power_of_2(cols)
        programs = triton.cdiv(rows, 2048 // block_cols)
        grad = torch.empty_like(
            logits, dtype=torch.float32
        )  # 16 bits would lose small ones before a loss scale.
        sums, weights = grad.new_empty(programs), (1.0, 1.0) if alpha == -1 else (alpha, 1 - alpha)
        focal_kernel[(programs,)](
            sums, grad, logits, labels, rows, cols, *weights, gamma, ROWS=2048 // block_cols, COLS=block_cols
        )
        ctx.save_for_backward(grad)
        return sums.sum()

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_loss, grad = backward_inputs(ctx, grad_loss)
        return grad_loss * grad, None, None, None


@torch.compiler.disable
def sigmoid_focal_loss(
    logits: Tensor, labels: Tensor, num_positives: Tensor, *, alpha: float = 0.25, gamma: float = 2.0,
    label_smoothing: float = 0.0, num_classes: int | None = None, precompute_grad: bool = True,
) -> Tensor:  # fmt: skip
    """An `alpha` of -1 weights nothing. The columns from `num_classes` on are ignored."""
    expect_floats(logits=logits)
    classes = logits.shape[-1] if num_classes is None else num_classes
    expect_between("num_classes, or else the width of logits,", classes, 1, min(logits.shape[-1], 2048))
    expect_integers("labels", labels, logits, -2, classes - 1)
    expect_shape("labels", labels, logits.shape[:-1])
    if not isinstance(num_positives, Tensor) or num_positives.numel() != 1 or num_positives.requires_grad:
        raise ValueError("num_positives must be a tensor of one element, with no gradient")
    expect_one_of("num_positives's dtype", num_positives.dtype, torch.int64, torch.int32, torch.float32)
    expect_one_of("num_positives's device", num_positives.device, logits.device)
    expect_between("alpha", alpha, -1.0 if alpha == -1 else 0.0, 1.0)
    expect_between("gamma", gamma, 0.0, 1e30)
    expect_one_of("label_smoothing", label_smoothing, 0.0)
    expect_one_of("precompute_grad", precompute_grad, True)
    total = FocalLossFunction.apply(*contiguous(logits[..., :classes], labels), float(alpha), float(gamma))
    return total / num_positives.reshape(()).clamp(min=1)
