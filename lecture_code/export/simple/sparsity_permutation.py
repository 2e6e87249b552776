"""An order of the columns in which 2:4 pruning keeps more

Two groups hold eight columns, and there are 35 ways to make two groups of those. A program scores all 35 for one pair
of groups. The host then pairs the groups off, makes each pair's best swap, and asks again. `weight` is a finite matrix
with a multiple of 4 columns, up to 16,384.
"""

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.checks import (
    contiguous,
    expect_between,
    expect_floats,
)
from lecture_code.export.simple.parts.two_of_four import sum_of_best_two


def all_groupings(device: torch.device) -> Tensor:
    """[35, 8]. The first changes nothing."""
    threes = itertools.combinations(range(1, 8), 3)
    return torch.tensor(
        [[0, *three, *(c for c in range(1, 8) if c not in three)] for three in threes], device=device
    )


@triton.jit
def load_slot(where: tl.tuple, slot: tl.constexpr) -> tl.tensor:
    """The column that each grouping puts in this slot: [64 groupings, some rows]."""
    columns_ptr, groupings_ptr, first, second, row, rows = where
    k = tl.arange(0, 64)[:, None]
    member = tl.load(groupings_ptr + 8 * k + slot, k < 35, other=0)
    column = 4 * tl.where(member < 4, first, second) + member % 4
    return tl.abs(tl.load(columns_ptr + column * rows + row, row < rows, other=0.0).to(tl.float32))


@triton.jit
def gains_kernel(
    gains_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    groupings_ptr: tl.tensor,
    rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    second, first, k = tl.program_id(0), tl.program_id(1), tl.arange(0, 64)
    if first < second:
        gain = tl.zeros([64], tl.float32)
        for start in range(0, rows, BLOCK):
            at = columns_ptr, groupings_ptr, first, second, start + tl.arange(0, BLOCK)[None, :], rows
            kept = sum_of_best_two(load_slot(at, 0), load_slot(at, 1), load_slot(at, 2), load_slot(at, 3))
            kept += sum_of_best_two(load_slot(at, 4), load_slot(at, 5), load_slot(at, 6), load_slot(at, 7))
            now = tl.sum(tl.where(k[:, None] == 0, kept, 0.0), axis=0, keep_dims=True)
            gain += tl.sum(kept - now, axis=1)
        tl.store(gains_ptr + (second * (second - 1) // 2 + first) * 35 + k, gain, k < 35)


def count_groups(weight: Tensor) -> int:
    expect_floats(weight=weight)
    if weight.ndim != 2 or weight.shape[1] % 4 or weight.shape[1] > 16384 or not weight.isfinite().all():
        raise ValueError("weight must be a finite matrix with a multiple of 4 columns, up to 16,384")
    return weight.shape[1] // 4


@torch.compiler.disable  # torch.compile then runs it as it is.
def swap_gains(weight: Tensor) -> Tensor:
    """What the score gains by each grouping: [pairs, 35], in the order of `torch.tril_indices(groups, groups, -1)`."""
    groups = count_groups(weight)
    gains = weight.new_empty(groups * (groups - 1) // 2, 35, dtype=torch.float32)
    columns, groupings = *contiguous(weight.detach().T), all_groupings(weight.device)
    gains_kernel[groups, groups](gains, columns, groupings, len(weight), BLOCK=32)
    return gains


@torch.compiler.disable
def sparsity_permutation(weight: Tensor, *, rounds: int = 100) -> Tensor:
    groups = count_groups(weight)
    expect_between("rounds", rounds, 0)
    order, groupings = torch.arange(4 * groups), all_groupings(torch.device("cpu"))
    for _ in range(rounds):
        gains, choices = swap_gains(weight[:, order]).cpu().max(-1)
        if not (gains > 0).any():
            break
        free = torch.ones(groups, dtype=torch.bool)
        for first in range(
            groups - 1
        ):  # Each group that is still free takes the best of the later ones that are.
            later = torch.arange(first + 1, groups)
            pairs = later * (later - 1) // 2 + first
            gain, best = (gains[pairs] * free[later]).max(0)
            if free[first] and gain > 0:
                free[later[best]] = False
                places = torch.cat([4 * group + torch.arange(4) for group in (first, later[best])])
                order[places] = order[places][groupings[choices[pairs[best]]]]
    return order.to(weight.device)
