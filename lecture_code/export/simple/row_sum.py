"""out = (x * scale).sum(-1) + shift

A program walks along one row, and keeps a running sum for each of its lanes. It adds those up once, at the end.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.checks import (
    contiguous,
    expect_between,
    expect_floats,
)


@triton.jit
def row_sum_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cols: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    acc = tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * cols + col, col < cols).to(tl.float32)
        acc += tl.where(col < cols, scale * x, 0.0)
    tl.store(out_ptr + row, tl.sum(acc) + shift)


class RowSumFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float, shift: float) -> Tensor:
        out = x.new_empty(x.shape[:-1])
        row_sum_kernel[(out.numel(),)](x, out, x.shape[-1], scale, shift, BLOCK=2048)
        ctx.shape, ctx.scale = x.shape, scale
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        # A row's elements all get the same gradient. `expand` says so with a stride of 0, and needs no kernel.
        return (ctx.scale * grad_out).unsqueeze(-1).expand(ctx.shape), None, None


@torch.compiler.disable
def row_sum(x: Tensor, *, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    expect_floats(x=x)
    expect_between("scale", scale)
    expect_between("shift", shift)
    return RowSumFunction.apply(*contiguous(x), float(scale), float(shift))
