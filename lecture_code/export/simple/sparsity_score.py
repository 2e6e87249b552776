"""score = the sum of the two largest magnitudes in every four neighbouring columns, for each row

That is what 2:4 pruning keeps, and `sparsity_mask` says which elements those are. `weight` is [..., cols], with up to
32,768 columns. A last group of fewer than four counts as filled up with zeros. A program takes one row.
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
)
from lecture_code.export.simple.parts.two_of_four import sum_of_best_two


@triton.jit
def score_kernel(score_ptr: tl.tensor, weight_ptr: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr) -> None:
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    size = tl.abs(tl.load(weight_ptr + row * cols + col, col < cols, other=0.0).to(tl.float32))
    even, odd = tl.split(tl.reshape(size, [BLOCK // 4, 2, 2]))  # A group is in one thread's registers.
    a, c = tl.split(even)
    b, d = tl.split(odd)
    any_nan = tl.sum(tl.where(size != size, size, 0.0))  # tl.maximum would drop it.
    tl.store(score_ptr + row, tl.sum(sum_of_best_two(a, b, c, d)) + any_nan)


@triton.jit
def load_rank(row_ptr: tl.tensor, col: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """A magnitude's bits, as an integer. Those sort as the magnitudes do, with every NaN just above infinity."""
    size = tl.abs(tl.load(row_ptr + col, col < cols, other=0.0).to(tl.float32))
    return tl.minimum(size.to(tl.int32, bitcast=True), 0x7F800001)


@triton.jit
def mask_kernel(mask_ptr: tl.tensor, weight_ptr: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr) -> None:
    """An element is kept if fewer than two of its group beat it. Of equals, the left one wins."""
    row_start, col = tl.program_id(0) * cols, tl.arange(0, BLOCK)
    mine, beaten = load_rank(weight_ptr + row_start, col, cols), tl.zeros([BLOCK], tl.int32)
    for slot in tl.static_range(4):
        rival_col = col // 4 * 4 + slot
        rival = load_rank(weight_ptr + row_start, rival_col, cols)
        beaten += ((rival > mine) | ((rival == mine) & (rival_col < col))).to(tl.int32)
    tl.store(mask_ptr + row_start + col, beaten < 2, col < cols)


def checked_block(weight: Tensor) -> int:
    expect_floats(weight=weight)
    expect_between("weight's number of columns", weight.shape[-1], 1, 32768)
    return max(triton.next_power_of_2(weight.shape[-1]), 4)


@torch.compiler.disable  # torch.compile then runs it as it is.
def sparsity_mask(weight: Tensor) -> Tensor:
    block, mask = checked_block(weight), weight.new_empty(weight.shape, dtype=torch.bool)
    mask_kernel[(weight.shape[:-1].numel(),)](
        mask, *contiguous(weight.detach()), weight.shape[-1], BLOCK=block
    )
    return mask


class SparsityScoreFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, block: int) -> Tensor:
        score = weight.new_empty(weight.shape[:-1], dtype=torch.float32)
        score_kernel[(score.numel(),)](score, weight, weight.shape[-1], BLOCK=block)
        ctx.save_for_backward(weight)
        return score

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad_score: Tensor) -> tuple[Tensor, None]:
        grad_score, weight = backward_inputs(ctx, grad_score)
        return torch.where(sparsity_mask(weight), grad_score[..., None], 0.0) * weight.sign(), None


@torch.compiler.disable
def sparsity_score(weight: Tensor) -> Tensor:
    """The result is float32."""
    block = checked_block(weight)
    return SparsityScoreFunction.apply(*contiguous(weight), block)
