"""A row's maximum and the sum of exp(x - maximum), its denominator, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.spans import (
    as_skewed,
    load_per_row,
    locate_span,
    pointers_at,
    skew_for,
    span_of,
)
from lecture_code.kernels.parts.tiling import Tile
from lecture_code.kernels.support import launch


@triton.jit
def quick_exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)  # tl.exp spends three more instructions on results below 10⁻³⁸.


@triton.jit
def absorb_logits(
    pointers: tl.tensor, mask: tl.tensor, row_max: tl.tensor, denominator: tl.tensor, row_sum: tl.tensor
) -> tl.tensor:
    """One step: when the running max rises, the denominator so far shrinks to match."""
    x = tl.load(pointers, mask, other=float("-inf")).to(tl.float32)
    new_max = tl.maximum(row_max, tl.max(x, axis=1, keep_dims=True))
    added = tl.sum(quick_exp(x - new_max), axis=1, keep_dims=True)
    denominator = denominator * quick_exp(row_max - new_max) + added
    return new_max, denominator, row_sum + tl.sum(tl.where(mask, x, 0.0), axis=1, keep_dims=True)


@triton.jit
def absorb_span(
    x: tl.tuple, row: tl.tensor, is_read: tl.tensor, positions: tl.tuple, span: tl.tensor, skew: tl.tensor,
    BLOCK_COLS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The max, the denominator and the plain sum of a span of each row."""
    first, end, edge, is_edge = positions
    # The running max starts finite, or a tile of masked logits would give exp(-inf - -inf).
    row_max = tl.full(row.shape, -3.4028234e38, tl.float32)
    denominator, row_sum = tl.zeros(row.shape, tl.float32), tl.zeros(row.shape, tl.float32)
    if skew is not None:
        row_max, denominator, row_sum = absorb_logits(
            pointers_at(x, row, edge), is_read & is_edge, row_max, denominator, row_sum
        )
    for step in range(0, span, BLOCK_COLS):
        at = first + step + tl.arange(0, BLOCK_COLS)[None, :]
        row_max, denominator, row_sum = absorb_logits(
            pointers_at(x, row, at), is_read & (at < end), row_max, denominator, row_sum
        )
    return row_max, denominator, row_sum


@triton.jit
def span_stats_kernel(
    partials_ptr: tl.tensor, x: tl.tuple, skew: tl.tensor, span: tl.tensor, splits: tl.tensor,
    target_ptr: tl.tensor, ignore_index: tl.tensor,
    WITH_SUM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """The first launch over split rows. It stores what `absorb_span` finds in partials [rows, 3, splits]."""
    row, split, positions = locate_span(x.cols, span, splits, skew, BLOCK_ROWS)
    is_read = row < x.rows
    if target_ptr is not None:
        is_read = load_per_row(target_ptr, 1, row, x.rows, ignore_index) != ignore_index
    row_max, denominator, row_sum = absorb_span(x, row, is_read, positions, span, skew, BLOCK_COLS)
    pointers = partials_ptr + row * 3 * splits + split
    tl.store(pointers, row_max, row < x.rows)
    tl.store(pointers + splits, denominator, row < x.rows)
    if WITH_SUM:
        tl.store(pointers + 2 * splits, row_sum, row < x.rows)


@triton.jit
def merge_spans(
    partials_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, splits: tl.tensor, BLOCK_SPLITS: tl.constexpr
) -> tl.tensor:
    """The three for whole rows. A sum that was not stored must not be used, and the compiler then drops its load."""
    split, row = tl.arange(0, BLOCK_SPLITS)[:, None], tl.reshape(row, [1, row.shape[0]])
    pointers, mask = partials_ptr + row * 3 * splits + split, (row < rows) & (split < splits)
    maxima = tl.load(pointers, mask, other=-3.4028234e38)
    denominators = tl.load(pointers + splits, mask, other=0.0)
    sums = tl.load(pointers + 2 * splits, mask, other=0.0)
    row_max = tl.max(maxima, axis=0)
    denominator = tl.sum(denominators * quick_exp(maxima - row_max[None, :]), axis=0)
    return row_max[:, None], denominator[:, None], tl.sum(sums, axis=0)[:, None]


def span_stats(
    x: Tensor, tile: Tile, target: Tensor | None = None, ignore_index: int = 0, with_sum: bool = False
) -> Tensor | None:
    """The partial results for `merge_spans`, or None if the tile does not split the rows."""
    if tile.across <= 1:
        return None
    partials, skew = x.new_empty(len(x), 3, tile.across, dtype=torch.float32), skew_for(x, x.stride(0))
    launch(
        span_stats_kernel, tile.programs, partials, as_skewed(x, skew), skew, span_of(tile, x.shape[1]), tile.across,
        target, ignore_index, WITH_SUM=with_sum, BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return partials
