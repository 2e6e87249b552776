"""loss = log(sum(exp(logits))) - logits[target] for each row, and then their mean or their sum

`logits` is [..., classes] and `target` is [...]. A program takes one row, and keeps two numbers for the backward
pass, which makes the softmax again from those. There is no label smoothing.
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
from lecture_code.export.simple.parts.online_softmax import max_and_denominator


@triton.jit
def cross_entropy_kernel(
    loss_ptr: tl.tensor, stats_ptr: tl.tensor, logits_ptr: tl.tensor, target_ptr: tl.tensor, cols: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    row_ptr, target = logits_ptr + row * cols, tl.load(target_ptr + row)
    if target >= 0:
        row_max, denominator = max_and_denominator(row_ptr, cols, BLOCK)
        tl.store(loss_ptr + row, row_max - tl.load(row_ptr + target) + tl.log(denominator))
        tl.store(stats_ptr + 2 * row, row_max)
        tl.store(stats_ptr + 2 * row + 1, denominator)


@triton.jit
def cross_entropy_backward_kernel(
    grad_ptr: tl.tensor, grad_loss_ptr: tl.tensor, stats_ptr: tl.tensor, logits_ptr: tl.tensor,
    target_ptr: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row's gradient is its softmax, less 1 at the target."""
    row = tl.program_id(0)
    target, grad_loss = tl.load(target_ptr + row), tl.load(grad_loss_ptr + row)
    if target >= 0:
        row_max, denominator = tl.load(stats_ptr + 2 * row), tl.load(stats_ptr + 2 * row + 1)
        for start in range(0, cols, BLOCK):
            col = start + tl.arange(0, BLOCK)
            logits = tl.load(logits_ptr + row * cols + col, col < cols).to(tl.float32)
            p = tl.exp(logits - row_max) / denominator
            tl.store(grad_ptr + row * cols + col, grad_loss * tl.where(col == target, p - 1, p), col < cols)


class CrossEntropyFunction(torch.autograd.Function):
    """Each row's loss, in float32. A row whose target is -1 is never read, and its loss and gradient stay 0."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        loss = logits.new_zeros(target.shape, dtype=torch.float32)
        stats = loss.new_empty(target.numel(), 2)
        cross_entropy_kernel[(target.numel(),)](loss, stats, logits, target, logits.shape[-1], BLOCK=4096)
        ctx.save_for_backward(stats, logits, target)
        return loss

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, None]:
        grad_loss, stats, logits, target = backward_inputs(ctx, grad_loss)
        grad = torch.zeros_like(logits)
        cross_entropy_backward_kernel[(target.numel(),)](
            grad, grad_loss, stats, logits, target, logits.shape[-1], BLOCK=4096
        )
        return grad, None


@torch.compiler.disable
def cross_entropy(
    logits: Tensor, target: Tensor, *, label_smoothing: float = 0.0, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:  # fmt: skip
    expect_floats(logits=logits)
    expect_one_of("label_smoothing", label_smoothing, 0.0)
    expect_one_of("reduction", reduction, "mean", "sum", "none")
    expect_between("ignore_index", ignore_index, -(2**31), 2**31 - 1)
    expect_integers("target", target, logits)
    expect_shape("target", target, logits.shape[:-1])
    counts = target != ignore_index
    expect_integers("target", target[counts], logits, 0, logits.shape[-1] - 1)

    loss = CrossEntropyFunction.apply(*contiguous(logits, torch.where(counts, target, -1)))
    if reduction != "none":
        loss = loss.sum() / counts.sum() if reduction == "mean" else loss.sum()
    return loss.to(logits.dtype)
