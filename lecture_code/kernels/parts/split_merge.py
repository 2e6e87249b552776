"""Merges flash-decoding's partial results in the launch that made them: the last program to finish does it.

Each program stores its running max, denominator and accumulator, and then adds 1 to a counter. The one that completes
the count merges all the parts, always in the same order, and sets the counter back to 0. No program waits for another.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# A running max starts here, since -inf less -inf would be NaN.
LOWEST_SCORE = tl.constexpr(torch.finfo(torch.float32).min)


class SplitSums(NamedTuple):
    accs: Any  # [tiles, splits, ROWS, BLOCK_D]
    maxes: Any  # [tiles, splits, ROWS]
    denominators: Any
    counters: Any  # [tiles], of zeros


@triton.jit
def store_split(
    sums: tl.tuple,
    slot: tl.tensor,
    m_i: tl.tensor,
    denominator: tl.tensor,
    acc: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """The rows past ROWS only pad the matmuls."""
    row, col = tl.arange(0, acc.shape[0]), tl.arange(0, acc.shape[1])
    at = slot * ROWS + row
    tl.store(sums.maxes + at, m_i, row < ROWS)
    tl.store(sums.denominators + at, denominator, row < ROWS)
    tl.store(sums.accs + at[:, None] * acc.shape[1] + col[None, :], acc, (row < ROWS)[:, None])


@triton.jit
def is_last_to_finish(counter_ptr: tl.tensor, programs: tl.tensor) -> tl.tensor:
    tl.debug_barrier()  # One thread does the atomic, and its release must cover the stores of all.
    is_last = tl.atomic_add(counter_ptr, 1, sem="acq_rel") == programs - 1
    tl.store(counter_ptr, 0, is_last)
    return is_last


@triton.jit
def merged_splits(
    sums: tl.tuple, first_slot: tl.tensor, used: tl.tensor,
    BLOCK_SPLITS: tl.constexpr, ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The online softmax again, over the parts. Other SMs wrote them, so the loads go past the L1 cache."""
    SUMS: tl.constexpr = sums.accs.dtype.element_ty
    m_i, denominator = tl.full([ROWS], LOWEST_SCORE, SUMS), tl.zeros([ROWS], SUMS)
    acc = tl.zeros([ROWS, BLOCK_D], SUMS)
    for start in tl.range(0, used, BLOCK_SPLITS, num_stages=1):
        split = start + tl.arange(0, BLOCK_SPLITS)[:, None]
        at, mask = (first_slot + split) * ROWS + tl.arange(0, ROWS)[None, :], split < used
        acc_ptrs = sums.accs + at[:, :, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, None, :]
        accs = tl.load(acc_ptrs, mask[:, :, None], other=0.0, cache_modifier=".cg")
        maxes = tl.load(sums.maxes + at, mask, other=LOWEST_SCORE, cache_modifier=".cg")
        denominators = tl.load(sums.denominators + at, mask, other=0.0, cache_modifier=".cg")
        m_new = tl.maximum(m_i, tl.max(maxes, axis=0))
        alpha, weights = tl.exp2(m_i - m_new), tl.exp2(maxes - m_new[None, :])
        denominator = denominator * alpha + tl.sum(weights * denominators, axis=0)
        acc = acc * alpha[:, None] + tl.sum(weights[:, :, None] * accs, axis=0)
        m_i = m_new
    return acc / denominator[:, None]


def empty_split_sums(
    like: Tensor, shape: tuple[int, int, int, int], dtype: torch.dtype, counters: Tensor | None
) -> SplitSums:
    sizes = shape, shape[:3], shape[:3]
    accs, maxes, denominators = (like.new_empty(size, dtype=dtype) for size in sizes)
    counters = like.new_zeros(shape[0], dtype=torch.int32) if counters is None else counters
    return SplitSums(accs, maxes, denominators, counters)
