"""An order of the columns in which 2:4 pruning keeps more: one that raises `sparsity_score(weight[:, order]).sum()`.

Two groups hold eight columns, and there are 35 ways to make two groups of those: as they are, 16 swaps of one column,
and 18 swaps of two. One launch scores all 35 for every pair of groups. A second pairs the groups off, and makes each
pair's best swap. These rounds repeat until no swap gains anything.

Eager PyTorch stores a tensor of [pairs, rows] for each step of each candidate's score. Here a program loads its eight
columns once, and all 35 sums stay in registers. The work is 35 × rows × cols² / 32 candidate rows a round, and it is
the arithmetic that takes the time.
"""

import itertools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import opaque, planned
from lecture_code.kernels.parts.tiling import block_for
from lecture_code.kernels.sparsity_score import best_two_of
from lecture_code.kernels.support import cdiv, check_tensors, launch, next_power_of_2

MOST_COLUMNS = 16384  # One program pairs off all the groups.
MOST_ROUNDS = 10_000

# Column 0 stays in the first group, and picks three companions. The first grouping changes nothing.
GROUPINGS = tuple(
    (0, *three, *(col for col in range(1, 8) if col not in three))
    for three in itertools.combinations(range(1, 8), 3)
)
# The same for the kernels, each as a number with eight octal digits.
GROUPING_CODES = tl.constexpr(
    tuple(sum(col << 3 * slot for slot, col in enumerate(cols)) for cols in GROUPINGS)
)


def _best_two_reference(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    return a.maximum(b).maximum(c.minimum(d)) + c.maximum(d).maximum(a.minimum(b))


def swap_gains_reference(weight: Tensor) -> Tensor:
    groups = weight.shape[1] // 4
    sizes = weight.detach().abs().to(torch.promote_types(weight.dtype, torch.float32)).T.contiguous()
    second, first = torch.tril_indices(groups, groups, -1, device=weight.device)
    eight = [sizes[4 * group + slot] for group in (first, second) for slot in range(4)]

    def kept(grouping: tuple[int, ...]) -> Tensor:
        columns = [eight[col] for col in grouping]
        return _best_two_reference(*columns[:4]) + _best_two_reference(*columns[4:])

    now = kept(GROUPINGS[0])
    return torch.stack([(kept(grouping) - now).sum(-1) for grouping in GROUPINGS], -1)


def sparsity_permutation_reference(weight: Tensor, *, rounds: int = 100) -> Tensor:
    groups, order = weight.shape[1] // 4, list(range(weight.shape[1]))
    second, first = torch.tril_indices(groups, groups, -1)
    for _ in range(rounds):
        gains, choices = swap_gains_reference(weight[:, order]).nan_to_num(0).cpu().max(-1)
        if not (gains > 0).any():
            break
        best = gains.new_zeros(groups, groups).index_put((first, second), gains)
        choice = choices.new_zeros(groups, groups).index_put((first, second), choices)
        for group in range(groups):
            if best[group, partner := int(best[group].argmax())] > 0:
                best[partner], best[:, partner] = 0, 0
                places = [4 * each + slot for each in (group, partner) for slot in range(4)]
                columns = [order[places[col]] for col in GROUPINGS[choice[group, partner]]]
                for place, column in zip(places, columns, strict=True):
                    order[place] = column
    return torch.tensor(order, dtype=torch.int64, device=weight.device)


# ---- Kernels ----


@triton.jit
def kept_by(x: tl.tuple, CODE: tl.constexpr) -> tl.tensor:
    """The indices are constants, so this moves no data, and the compiler shares what two groupings both compare."""
    first = best_two_of(x[CODE & 7], x[CODE >> 3 & 7], x[CODE >> 6 & 7], x[CODE >> 9 & 7])
    return first + best_two_of(x[CODE >> 12 & 7], x[CODE >> 15 & 7], x[CODE >> 18 & 7], x[CODE >> 21 & 7])


@triton.jit
def sum_gains(
    columns_ptr: tl.tensor, order_ptr: tl.tensor, first: tl.tensor, second: tl.tensor, rows: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For some pairs of groups, what each grouping gains: a tuple of 35 tiles, still to be summed across."""
    starts: tl.tuple = ()
    sums: tl.tuple = ()
    for slot in tl.static_range(8):
        col = 4 * (first if slot < 4 else second) + slot % 4
        if order_ptr is not None:
            col = tl.load(order_ptr + col)
        starts += (columns_ptr + col.to(tl.int64)[:, None] * rows,)
    for _ in tl.static_range(35):
        sums += (tl.zeros([first.shape[0], BLOCK_ROWS], tl.float32),)

    for step in range(0, rows, BLOCK_ROWS):
        row = step + tl.arange(0, BLOCK_ROWS)[None, :]
        x: tl.tuple = ()
        new_sums: tl.tuple = ()
        for slot in tl.static_range(8):
            x += (tl.abs(tl.load(starts[slot] + row, row < rows, other=0.0).to(tl.float32)),)
        now = kept_by(x, GROUPING_CODES[0])
        # Subtracting row by row keeps a small gain from drowning in a large sum.
        for k in tl.static_range(35):
            new_sums += (sums[k] + (kept_by(x, GROUPING_CODES[k]) - now),)
        sums = new_sums
    return sums


@triton.jit
def pairs_of_groups(groups: tl.tensor, BLOCK_PAIRS: tl.constexpr) -> tl.tensor:
    """This program's pairs. On a ring, every group meets the next one, then the next but one, until halfway round."""
    pair = tl.program_id(0) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    one, other = pair % groups, (pair + pair // groups + 1) % groups
    return tl.minimum(one, other), tl.maximum(one, other), pair < groups * (groups - 1) // 2


@triton.jit
def swap_gains_kernel(
    gains_ptr: tl.tensor, columns_ptr: tl.tensor, rows: tl.tensor, groups: tl.tensor,
    BLOCK_PAIRS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    first, second, is_pair = pairs_of_groups(groups, BLOCK_PAIRS)
    sums = sum_gains(columns_ptr, None, first, second, rows, BLOCK_ROWS)
    for k in tl.static_range(35):
        tl.store(gains_ptr + 35 * (second * (second - 1) // 2 + first) + k, tl.sum(sums[k], axis=1), is_pair)


@triton.jit
def best_swaps_kernel(
    best_ptr: tl.tensor, codes_ptr: tl.tensor, columns_ptr: tl.tensor, order_ptr: tl.tensor, swaps_ptr: tl.tensor,
    rows: tl.tensor, groups: tl.tensor, BLOCK_PAIRS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The same for `weight[:, order]`, of which only each pair's best is stored, at [first, second]."""
    if tl.load(swaps_ptr) > 0:  # The host launches every round without asking whether the search has ended.
        first, second, is_pair = pairs_of_groups(groups, BLOCK_PAIRS)
        sums = sum_gains(columns_ptr, order_ptr, first, second, rows, BLOCK_ROWS)
        best, code = tl.zeros([BLOCK_PAIRS], tl.float32), tl.zeros([BLOCK_PAIRS], tl.int32)
        for k in tl.static_range(1, 35):
            gain = tl.sum(sums[k], axis=1)
            best, code = tl.where(gain > best, gain, best), tl.where(gain > best, GROUPING_CODES[k], code)
        tl.store(best_ptr + first * groups + second, best, is_pair)
        tl.store(codes_ptr + first * groups + second, code, is_pair)


@triton.jit
def make_swaps_kernel(
    order_ptr: tl.tensor, swaps_ptr: tl.tensor, best_ptr: tl.tensor, codes_ptr: tl.tensor, groups: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program. Each free group in turn takes its best free partner, so no swap changes another's gain."""
    group = tl.arange(0, BLOCK)
    partner = group  # A free group is its own partner.
    for turn in range(tl.where(tl.load(swaps_ptr) > 0, groups - 1, 0)):
        gains = tl.load(best_ptr + turn * groups + group, (group > turn) & (group < groups), other=0.0)
        # A group that is taken outbids every gain, and so chooses itself, which changes nothing.
        gains = tl.where(partner == group, gains, tl.where(group == turn, float("inf"), 0.0))
        gain, chosen = tl.max(gains, axis=0, return_indices=True)
        if (gain > 0) & (chosen != turn):
            partner = tl.where(group == turn, chosen, tl.where(group == chosen, turn, partner))

    own, slot, swaps = group[:, None], tl.arange(0, 4)[None, :], (partner != group)[:, None]
    first, second = tl.minimum(own, partner[:, None]), tl.maximum(own, partner[:, None])
    code = tl.load(codes_ptr + first * groups + second, swaps, other=0)
    source = code >> 3 * tl.where(own == first, slot, 4 + slot) & 7
    column = tl.load(order_ptr + 4 * tl.where(source < 4, first, second) + source % 4, swaps)
    tl.debug_barrier()  # Every warp has read the old order, and the old count, before any overwrites them.
    tl.store(order_ptr + 4 * own + slot, column, swaps)
    tl.store(swaps_ptr, tl.sum((partner > group).to(tl.int32)))


# ---- Launchers ----


def _gains_grid(weight: Tensor) -> tuple[int, dict[str, int]]:
    """The number of programs, and the launch's constants. A program walks down all the rows."""
    groups = weight.shape[1] // 4
    pairs = groups * (groups - 1) // 2
    block_rows = block_for(weight, len(weight), 32, most=2**12)
    block_pairs = block_for(weight, pairs, 8, most=2**18 // block_rows)
    return cdiv(pairs, block_pairs), {"BLOCK_PAIRS": block_pairs, "BLOCK_ROWS": block_rows}


def _gains_output(weight: Tensor) -> Tensor:
    groups = weight.shape[1] // 4
    return weight.new_empty((groups * (groups - 1) // 2, 35), dtype=torch.float32)


@opaque(_gains_output)
def _gains(weight: Tensor) -> Tensor:
    gains, (rows, cols), (programs, blocks) = _gains_output(weight), weight.shape, _gains_grid(weight)
    launch(swap_gains_kernel, programs, gains, weight.T.contiguous(), rows, cols // 4, **blocks)
    return gains


def _order_output(weight: Tensor, *_: Any) -> Tensor:
    return weight.new_empty(weight.shape[1], dtype=torch.int64)


@opaque(_order_output)
def _search(weight: Tensor, rounds: int) -> Tensor:
    rows, groups, (programs, blocks) = len(weight), weight.shape[1] // 4, _gains_grid(weight)
    columns = weight.T.contiguous()  # A warp then reads a column as one run, wherever the order puts it.
    order, swaps = torch.arange(4 * groups, device=weight.device), weight.new_ones(1, dtype=torch.int32)
    best, codes = (weight.new_empty((groups, groups), dtype=dtype) for dtype in (torch.float32, torch.int32))
    block = max(next_power_of_2(groups), 32)
    for _ in range(rounds if groups > 1 else 0):
        launch(
            best_swaps_kernel, programs, best, codes, columns, order, swaps, rows, groups, **blocks,
        )  # fmt: skip
        launch(
            make_swaps_kernel, 1, order, swaps, best, codes, groups, BLOCK=block, num_warps=cdiv(block, 256)
        )
        if swaps.is_cpu and not swaps.item():
            break
    return order


def _check_groups(weight: Tensor) -> None:
    check_tensors(weight=weight)
    if weight.ndim != 2 or weight.shape[0] > 2**30 or weight.shape[1] % 4 or weight.shape[1] > MOST_COLUMNS:
        raise ValueError(
            f"weight must be a matrix with at most 2³⁰ rows, and a multiple of 4 columns up to {MOST_COLUMNS}, "
            f"got shape {list(weight.shape)}"
        )


@planned
def swap_gains(weight: Tensor) -> Tensor:
    """What the score gains by each of `GROUPINGS`, for each pair of groups: [pairs, 35], in float32.

    The pairs are in the order of `torch.tril_indices(groups, groups, -1)`. A grouping's columns 0 to 3 are those of
    the pair's earlier group.
    """
    _check_groups(weight)
    return _gains(weight.detach())


def sparsity_permutation(weight: Tensor, *, rounds: int = 100) -> Tensor:
    """An `order` for which 2:4 pruning keeps at least as much of `weight[:, order]` as of `weight`.

    Unless the rounds run out first, no two groups can then be regrouped for a gain. With eight columns, that is the
    best order of all. A group that holds a NaN or an infinity stays as it is.
    """
    _check_groups(weight)
    if isinstance(rounds, bool) or not isinstance(rounds, int):
        raise TypeError(f"rounds must be an int, got {type(rounds).__name__}")
    if not 0 <= rounds <= MOST_ROUNDS:
        raise ValueError(f"rounds must be from 0 to {MOST_ROUNDS}, got {rounds}")
    return _search(weight.detach(), rounds)
