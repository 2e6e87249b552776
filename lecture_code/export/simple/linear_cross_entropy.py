"""loss = cross_entropy(hidden Wᵀ, target) in float32, with the logits of only one chunk of tokens at a time

`hidden` is [..., features], W is [classes, features], and `target` is [...]. PyTorch does the matmuls. The forward pass
keeps no logits, so the backward pass makes them again, and a kernel writes their gradient over them. That is one matmul
more than the full version needs. There is no label smoothing.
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

TOKENS_A_CHUNK = 1024


@triton.jit
def token_loss_kernel(
    loss_ptr: tl.tensor, logits_ptr: tl.tensor, target_ptr: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    row_ptr, target = logits_ptr + row.to(tl.int64) * cols, tl.load(target_ptr + row)
    if target >= 0:
        row_max, denominator = max_and_denominator(row_ptr, cols, BLOCK)
        tl.store(loss_ptr + row, row_max - tl.load(row_ptr + target) + tl.log(denominator))


@triton.jit
def logits_to_gradient_kernel(
    logits_ptr: tl.tensor,
    grad_loss_ptr: tl.tensor,
    target_ptr: tl.tensor,
    cols: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A row's gradient is its softmax, less 1 at the target. That of an ignored row is 0."""
    row = tl.program_id(0)
    row_ptr, target = logits_ptr + row.to(tl.int64) * cols, tl.load(target_ptr + row)
    row_max, denominator = max_and_denominator(row_ptr, cols, BLOCK)
    grad_loss = tl.load(grad_loss_ptr + row)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        p = tl.exp(tl.load(row_ptr + col, col < cols).to(tl.float32) - row_max) / denominator
        grad = grad_loss * tl.where(col == target, p - 1, p)
        tl.store(row_ptr + col, tl.where(target >= 0, grad, 0.0), col < cols)


def token_chunks(*tensors: Tensor) -> Any:
    return zip(*(tensor.split(TOKENS_A_CHUNK) for tensor in tensors), strict=True)


class LinearCrossEntropyFunction(torch.autograd.Function):
    """Each token's loss. A token whose target is -1 has no loss and no gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        loss = hidden.new_zeros(target.shape, dtype=torch.float32)
        for x, targets, losses in token_chunks(hidden, target, loss):
            token_loss_kernel[(len(x),)](losses, x @ weight.T, targets, len(weight), BLOCK=4096)
        ctx.save_for_backward(hidden, weight, target)
        return loss

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, Tensor | None, None]:
        grad_loss, hidden, weight, target = backward_inputs(ctx, grad_loss)
        grad_hidden = torch.empty_like(hidden)
        # In 16 bits, a long sum would round away the later chunks.
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for x, targets, grad_losses, grad_x in token_chunks(hidden, target, grad_loss, grad_hidden):
            logits = x @ weight.T
            logits_to_gradient_kernel[(len(x),)](logits, grad_losses, targets, len(weight), BLOCK=4096)
            grad_x.copy_(logits @ weight)
            if grad_weight is not None:
                grad_weight += logits.T @ x
        return grad_hidden, grad_weight, None


@torch.compiler.disable
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor,
    *, label_smoothing: float = 0.0, ignore_index: int = -100, reduction: str = "mean",
) -> Tensor:  # fmt: skip
    expect_floats(hidden=hidden, weight=weight)
    expect_shape("weight", weight, ["classes", hidden.shape[-1]])
    expect_one_of("label_smoothing", label_smoothing, 0.0)
    expect_one_of("reduction", reduction, "mean", "sum", "none")
    expect_between("ignore_index", ignore_index, -(2**31), 2**31 - 1)
    expect_integers("target", target, hidden)
    expect_shape("target", target, hidden.shape[:-1])
    counts = target != ignore_index
    expect_integers("target", target[counts], hidden, 0, len(weight) - 1)

    flat = hidden.reshape(-1, hidden.shape[-1]), weight, torch.where(counts, target, -1).flatten()
    loss = LinearCrossEntropyFunction.apply(*contiguous(*flat))
    if reduction == "none":
        return loss.view(target.shape)
    return loss.sum() / counts.sum() if reduction == "mean" else loss.sum()
