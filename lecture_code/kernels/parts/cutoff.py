"""Top-k and top-p without a sort: a radix search for the lowest logit that is kept, which is the cutoff.

Both ask for the highest cutoff at which the logits from there up reach a goal: a count of k, or a share p of the
weight. A pass tries 16 pivots, and so settles four bits of the cutoff. Each program tallies one chunk of a row against
them, and the programs of the next launch add those tallies up. With no atomics, the sums are the same in every run.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.logit_chunks import (
    LOWEST_KEY,
    load_chunk,
    load_per_chunk,
    max_and_weights,
    order_key,
)
from lecture_code.kernels.parts.matmul import as_matrix
from lecture_code.kernels.parts.tiling import Tile
from lecture_code.kernels.parts.tiling.decoding import SAMPLING
from lecture_code.kernels.support import launch, next_power_of_2


class SearchPass(NamedTuple):
    pivots: Any  # [rows, RADIX], as order keys. The first is known to reach the goal.
    tallies: Any  # [rows, chunks, RADIX]: the count or the weight of a chunk's logits from each pivot up.
    goal: Any  # k or p


class Weighing(NamedTuple):
    """What a pass of top-p needs besides."""

    maxes: Any  # [rows, chunks]. A chunk's weights are relative to its own max.
    first_tallies: Any  # The first pass's, whose first pivot takes in all that top-k kept.


@triton.jit
def cutoff_so_far(
    search: tl.tuple, weighing: tl.tuple, row: tl.tensor, chunks: tl.tensor, scale: tl.tensor,
    BLOCK_CHUNKS: tl.constexpr, RADIX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest pivot of this pass that reaches the goal, as a column with one for each row."""
    digit, chunk = tl.arange(0, RADIX)[None, :], tl.arange(0, BLOCK_CHUNKS)[None, :]
    at, mask = (row[:, None] * chunks + chunk) * RADIX, chunk < chunks
    pivots = tl.load(search.pivots + row[:, None] * RADIX + digit)
    tallies = tl.load(search.tallies + at[:, :, None] + digit[:, None, :], mask[:, :, None], other=0.0)
    if weighing is None:
        reached = tl.sum(tallies, axis=1) >= search.goal
    else:
        denominators = tl.load(weighing.first_tallies + at, mask, other=0.0)
        maxes = load_per_chunk(weighing.maxes, row, chunks, -float("inf"), BLOCK_CHUNKS)
        _, alpha = max_and_weights(maxes, scale)
        goal = search.goal * tl.sum(denominators * alpha, axis=1)
        reached = tl.sum(tallies * alpha[:, :, None], axis=1) >= goal[:, None]
    cutoff = tl.max(tl.where(reached | (digit == 0), pivots, LOWEST_KEY), axis=1)[:, None]
    if row.shape[0] == 1:
        # A scalar has no layout. The compiler would give the tallies' to a whole chunk, which then spills.
        cutoff = tl.max(cutoff)
    return cutoff


@triton.jit(do_not_specialize=["shift"])
def tally_kernel(
    pivots_ptr: tl.tensor, tallies_ptr: tl.tensor, maxes_ptr: tl.tensor, logits: tl.tuple,
    before: tl.tuple, weighing: tl.tuple, chunks: tl.tensor, shift: tl.tensor, scale: tl.tensor,
    FIRST: tl.constexpr, WEIGHED: tl.constexpr, RADIX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    """One pass, for the digit that lies `shift` bits up. Top-p's first pass starts from top-k's cutoff."""
    row, chunk, _, x = load_chunk(logits, chunks, BLOCK_ROWS, BLOCK_COLS)
    digit = tl.arange(0, RADIX)[None, :]
    lowest = tl.full([BLOCK_ROWS, 1], LOWEST_KEY, tl.int32)
    if before is not None:
        lowest = cutoff_so_far(before, weighing, row, chunks, scale, BLOCK_CHUNKS, RADIX)
    if FIRST:  # The first digit has the sign.
        pivots = tl.maximum(lowest, (digit - RADIX // 2) << shift)
    else:
        pivots = tl.maximum(lowest, ((lowest >> shift & -RADIX) + digit) << shift)

    reaches = order_key(x)[:, None, :] >= pivots[:, :, None]
    if WEIGHED:
        m, weights = max_and_weights(x, scale)
        tallies = tl.sum(tl.where(reaches, weights[:, None, :], 0.0), axis=2)
        if FIRST:
            tl.store(maxes_ptr + row * chunks + chunk, m)
    else:
        tallies = tl.sum(reaches.to(tl.int32), axis=2).to(tl.float32)
    tl.store(tallies_ptr + (row[:, None] * chunks + chunk) * RADIX + digit, tallies)
    tl.store(pivots_ptr + row[:, None] * RADIX + digit, pivots, chunk == 0)


def search_constants(tile: Tile) -> dict[str, int]:
    """Of a kernel that loads a chunk and calls `cutoff_so_far`."""
    return {
        "BLOCK_ROWS": tile.rows, "BLOCK_COLS": tile.cols, "BLOCK_CHUNKS": next_power_of_2(tile.across),
        "RADIX": 2 ** SAMPLING["radix_bits"], "num_warps": tile.warps,
    }  # fmt: skip


def search_cutoff(
    logits: Tensor, tile: Tile, scale: float, top_k: int | None, top_p: float | None
) -> tuple[SearchPass | None, Weighing | None]:
    """The last pass, of which `cutoff_so_far` makes the cutoff itself. With neither limit, there is none."""
    rows, bits, constants = tile.down * tile.rows, SAMPLING["radix_bits"], search_constants(tile)
    unused = 32 - 8 * logits.itemsize
    shifts = [*range(32 - bits, unused, -bits), unused]
    last = weighing = None
    for goal, weighed in (top_k, False), (top_p, True):
        if goal is None:
            continue
        maxes = logits.new_empty((rows, tile.across), dtype=torch.float32) if weighed else None
        for shift in shifts:
            pivots = logits.new_empty((rows, 2**bits), dtype=torch.int32)
            tallies = logits.new_empty((rows, tile.across, 2**bits), dtype=torch.float32)
            launch(
                tally_kernel, tile.programs, pivots, tallies, maxes, as_matrix(logits), last, weighing,
                tile.across, shift, scale, FIRST=shift == shifts[0], WEIGHED=weighed, **constants,
            )  # fmt: skip
            last = SearchPass(pivots, tallies, float(goal))
            if weighed and weighing is None:
                weighing = Weighing(maxes, tallies)
    return last, weighing
