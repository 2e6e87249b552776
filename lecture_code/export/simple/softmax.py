"""out = exp(x - max x) / sum(exp(x - max x)), along the last dimension

A program reads its row twice: once for the max and the denominator together, and once to write the result.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.checks import (
    backward_inputs,
    contiguous,
    expect_floats,
)
from lecture_code.export.simple.parts.online_softmax import max_and_denominator


@triton.jit
def softmax_kernel(out_ptr: tl.tensor, x_ptr: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr) -> None:
    row_start = tl.program_id(0) * cols
    row_max, denominator = max_and_denominator(x_ptr + row_start, cols, BLOCK)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row_start + col, col < cols).to(tl.float32)
        tl.store(out_ptr + row_start + col, tl.exp(x - row_max) / denominator, col < cols)


@triton.jit
def softmax_backward_kernel(
    grad_x_ptr: tl.tensor, grad_out_ptr: tl.tensor, out_ptr: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """grad_x = out * (grad_out - delta), where delta is the row's sum of out * grad_out."""
    row_start, delta = tl.program_id(0) * cols, 0.0
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        out = tl.load(out_ptr + row_start + col, col < cols, other=0.0).to(tl.float32)
        delta += tl.sum(out * tl.load(grad_out_ptr + row_start + col, col < cols, other=0.0))
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        out = tl.load(out_ptr + row_start + col, col < cols).to(tl.float32)
        grad_out = tl.load(grad_out_ptr + row_start + col, col < cols).to(tl.float32)
        tl.store(grad_x_ptr + row_start + col, out * (grad_out - delta), col < cols)


class SoftmaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        softmax_kernel[(x.shape[:-1].numel(),)](out, x, x.shape[-1], BLOCK=1024)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> Tensor:
        grad_out, out = backward_inputs(ctx, grad_out)
        grad_x = torch.empty_like(out)
        softmax_backward_kernel[(out.shape[:-1].numel(),)](grad_x, grad_out, out, out.shape[-1], BLOCK=1024)
        return grad_x


@torch.compiler.disable
def softmax(x: Tensor) -> Tensor:
    expect_floats(x=x)
    return SoftmaxFunction.apply(*contiguous(x))
