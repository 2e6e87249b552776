"""Programs cannot wait for one another. So those that share a sum each store a partial sum.

A second launch adds these, and unlike atomics it adds them in the same order every time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.tiling.rows import partial_sums_tile
from lecture_code.kernels.support import launch


@triton.jit
def rows_a_step(programs: tl.tensor, cols: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Programs that sum down columns lie side by side as in `tile_indices`, and move down together by so many rows."""
    return programs // ((cols - 1) // acc.shape[1] + 1) * acc.shape[0]


@triton.jit
def store_column_sums(partials_ptr: tl.tensor, acc: tl.tensor, col: tl.tensor, cols: tl.tensor) -> None:
    """Store such a program's part of the sums, in partials [programs down, cols]."""
    if partials_ptr is not None:
        part = (tl.program_id(0) // ((cols - 1) // acc.shape[1] + 1)).to(tl.int64)
        tl.store(partials_ptr + part * cols + col, tl.sum(acc, axis=0, keep_dims=True), col < cols)


@triton.jit
def sum_partials(
    partials_ptr: tl.tensor, index: tl.tensor, parts: tl.tensor, size: tl.tensor, BLOCK_PARTS: tl.constexpr
) -> tl.tensor:
    """partials[:, index].sum(0), for contiguous partials [parts, size] and a vector of indices."""
    acc = tl.zeros([BLOCK_PARTS, index.shape[0]], tl.float32)
    for start in range(0, parts, BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS).to(tl.int64)[:, None]
        mask = (part < parts) & (index < size)[None, :]
        acc += tl.load(partials_ptr + part * size + index[None, :], mask, other=0.0)
    return tl.sum(acc, axis=0)


@triton.jit
def add_partials_kernel(
    out_ptrs: tl.tuple, partials_ptrs: tl.tuple, bias_ptr: tl.tensor, parts: tl.tensor, size: tl.tensor,
    cols: tl.tensor, BLOCK_PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = (tl.program_id(0) // len(out_ptrs)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    for which in tl.static_range(len(out_ptrs)):
        if tl.program_id(0) % len(out_ptrs) == which:
            total = sum_partials(partials_ptrs[which], index, parts, size, BLOCK_PARTS)
            if bias_ptr is not None:
                total += tl.load(bias_ptr + index % cols).to(tl.float32)
            tl.store(out_ptrs[which] + index, total, index < size)


def new_partials(out: Tensor, parts: int) -> Tensor:
    """Room for so many partial sums of `out`. A single one is the sum itself: it goes to `out`, and saves a launch."""
    return out if parts == 1 else out.new_empty((parts, *out.shape), dtype=torch.float32)


def add_partials(out: Tensor, partials: Tensor, bias: Tensor | None = None) -> Tensor:
    """out = partials.sum(0) + bias, in out's dtype. All three are contiguous, and `partials` is [parts, *out.shape]."""
    add_all_partials([(out, partials)], bias)
    return out


def add_all_partials(pairs: list[tuple[Tensor, Tensor | None]], bias: Tensor | None = None) -> None:
    """`add_partials` for each `out` that has partial sums. Those of one size share a launch."""
    groups: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = {}
    for out, partials in pairs:
        if partials is not None and partials is not out:
            groups.setdefault((len(partials), out.numel()), []).append((out, partials))
    for (parts, size), group in groups.items():
        outs, sums = zip(*group, strict=True)
        tile = partial_sums_tile(outs[0], parts, size)
        launch(
            add_partials_kernel, len(group) * tile.across, outs, sums, bias, parts, size,
            1 if bias is None else bias.numel(), BLOCK_PARTS=tile.rows, BLOCK=tile.cols, num_warps=tile.warps,
        )  # fmt: skip
