"""score = the sum of the two largest magnitudes in every four neighbouring columns, for each row

That is what is left of a row after pruning it to 2:4 sparsity, and `sparsity_mask` says which elements those are.
`weight` is [..., cols]. A last group of fewer than four columns counts as filled up with zeros.

Eager PyTorch stores the magnitudes, and then sorts each group or makes several passes of comparisons. Here a group
lies in one thread's registers, and each kernel reads `weight` once.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.matmul import as_matrix, load_matrix, store_matrix
from lecture_code.kernels.parts.tiling import tile_for
from lecture_code.kernels.support import (
    cdiv,
    check_tensors,
    flatten_rows,
    launch,
    tile_indices,
)

# A tile's elements, its most columns, and its warps.


def sparsity_mask_reference(weight: Tensor) -> Tensor:
    cols = weight.shape[-1]
    groups = F.pad(weight.detach().abs(), (0, -cols % 4)).unflatten(-1, (cdiv(cols, 4), 4))
    largest = groups.argsort(dim=-1, descending=True, stable=True)[..., :2]
    return torch.zeros_like(groups, dtype=torch.bool).scatter(-1, largest, True).flatten(-2)[..., :cols]


def sparsity_score_reference(weight: Tensor) -> Tensor:
    kept = torch.where(sparsity_mask_reference(weight), weight.abs(), 0)
    return kept.sum(-1, dtype=torch.promote_types(weight.dtype, torch.float32))


# ---- Kernels ----


@triton.jit
def sorted_two(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL), tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def best_two_of(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """The sum of the two largest. The winner of each pair meets the loser of the other."""
    high_ab, low_ab = sorted_two(a, b)
    high_cd, low_cd = sorted_two(c, d)
    return tl.maximum(high_ab, low_cd, tl.PropagateNan.ALL) + tl.maximum(high_cd, low_ab, tl.PropagateNan.ALL)


@triton.jit
def split_in_four(tile: tl.tensor) -> tl.tensor:
    """Columns 0, 4, 8, ..., then 1, 5, 9, ..., and so on. This only renames registers."""
    even, odd = tl.split(tl.reshape(tile, [tile.shape[0], tile.shape[1] // 4, 2, 2]))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def sparsity_score_kernel(
    score_ptr: tl.tensor, weight: tl.tuple, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    score = tl.zeros([BLOCK_ROWS], tl.float64)
    for block in range(tl.cdiv(weight.cols, BLOCK_COLS)):
        col = tl.cast(block, tl.int64) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
        a, b, c, d = split_in_four(tl.abs(load_matrix(weight, row[:, None], col[None, :]).to(tl.float32)))
        score += tl.sum(best_two_of(a, b, c, d), axis=1)
    tl.store(score_ptr + row, score, row < weight.rows)


@triton.jit
def two_of_three(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return (a & b) | (c & (a | b))


@triton.jit
def sparsity_mask_kernel(
    out: tl.tuple, weight: tl.tuple, grad_score_ptr: tl.tensor, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """The mask or, given the scores' gradient, the weight's."""
    row, col = tile_indices(weight.cols, BLOCK_ROWS, BLOCK_COLS)
    x = load_matrix(weight, row, col).to(tl.float32)
    # As integers, magnitudes keep their order and NaN comes last. So every group keeps exactly two.
    a, b, c, d = split_in_four(tl.minimum(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0x7F800001))
    # An element stays if it beats two of the other three. Of equals, the left one wins.
    ab, ac, ad, bc, bd, cd = a >= b, a >= c, a >= d, b >= c, b >= d, c >= d
    even = tl.join(two_of_three(ab, ac, ad), two_of_three(~ac, ~bc, cd))
    odd = tl.join(two_of_three(~ab, bc, bd), two_of_three(~ad, ~bd, ~cd))
    result = tl.reshape(tl.join(even, odd), x.shape)
    if grad_score_ptr is not None:
        sign = (x > 0).to(tl.float32) - (x < 0).to(tl.float32)
        result = tl.where(result, sign * tl.load(grad_score_ptr + row, row < weight.rows), 0.0)
    store_matrix(out, row, col, result)


# ---- Launchers ----


def _score_output(weight: Tensor) -> Tensor:
    return weight.new_empty(weight.shape[:-1], dtype=torch.float32)


@opaque(_score_output)
def _score(weight: Tensor) -> Tensor:
    score, weight = _score_output(weight), flatten_rows(weight)
    tile = tile_for(weight, *weight.shape, elements=2048, min_cols=16, max_cols=2048, warps=2)
    launch(
        sparsity_score_kernel, tile.down, score, as_matrix(weight),
        BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return score


def _mask_output(weight: Tensor, grad_score: Tensor | None) -> Tensor:
    return weight.new_empty(weight.shape, dtype=torch.bool if grad_score is None else weight.dtype)


@opaque(_mask_output)
def _mask(weight: Tensor, grad_score: Tensor | None) -> Tensor:
    out, weight = _mask_output(weight, grad_score), flatten_rows(weight)
    tile = tile_for(weight, *weight.shape, elements=4096, min_cols=16, max_cols=1024)
    launch(
        sparsity_mask_kernel, tile.programs, as_matrix(flatten_rows(out)),
        as_matrix(weight), None if grad_score is None else grad_score.contiguous(),
        BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return out


# ---- Autograd ----


class SparsityScore(FusedFunction):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return _score(weight)

    @staticmethod
    def backward(ctx: Any, grad_score: Tensor) -> Tensor:
        return _mask(ctx.saved_tensors[0], grad_score)


def _check_has_columns(weight: Tensor) -> None:
    check_tensors(weight=weight)
    if weight.ndim == 0:
        raise ValueError("weight must have at least one dimension, got a scalar")


@planned
def sparsity_score(weight: Tensor) -> Tensor:
    """The magnitude that 2:4 pruning keeps of each row, in float32: [..., cols] to [...]."""
    _check_has_columns(weight)
    return record(SparsityScore, weight) if needs_grad(weight) else _score(weight)


@planned
def sparsity_mask(weight: Tensor) -> Tensor:
    """True at the two largest magnitudes of every four columns. Of equals the left wins, and NaN beats all."""
    _check_has_columns(weight)
    return _mask(weight.detach(), None)
