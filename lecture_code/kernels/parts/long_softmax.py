"""The softmax of rows that no tile holds. Forward and backward, a row is read once for its sums and once more."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.online_softmax import absorb_span, merge_spans, span_stats
from lecture_code.kernels.parts.partial_sums import sum_partials
from lecture_code.kernels.parts.spans import (
    as_skewed,
    locate_span,
    pointers_at,
    skew_for,
    span_of,
    splits_block,
)
from lecture_code.kernels.parts.tiling.rows import spans_tile
from lecture_code.kernels.support import launch

# ---- Forward ----


@triton.jit
def store_softmax(
    out: tl.tuple, x: tl.tuple, row: tl.tensor, at: tl.tensor, mask: tl.tensor, row_max: tl.tensor, scale: tl.tensor
) -> None:  # fmt: skip
    # Neither will be needed again, and the L2 cache should keep the rows that wait for their second reading.
    values = tl.load(pointers_at(x, row, at), mask, eviction_policy="evict_first").to(tl.float32)
    tl.store(pointers_at(out, row, at), tl.exp(values - row_max) * scale, mask, eviction_policy="evict_first")


@triton.jit
def long_softmax_kernel(
    out: tl.tuple, x: tl.tuple, partials_ptr: tl.tensor, skew: tl.tensor, span: tl.tensor, splits: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row, _, positions = locate_span(x.cols, span, splits, skew, BLOCK_ROWS)
    if partials_ptr is None:
        row_max, denominator, _sum = absorb_span(x, row, row < x.rows, positions, span, skew, BLOCK_COLS)
    else:
        row_max, denominator, _sum = merge_spans(partials_ptr, row, x.rows, splits, BLOCK_SPLITS)
    scale = tl.div_rn(1.0, denominator)

    first, end, edge, is_edge = positions
    for step in range(
        0, span, BLOCK_COLS
    ):  # Backwards, since what was read last is likeliest to be in the cache.
        at = first + (span - BLOCK_COLS - step) + tl.arange(0, BLOCK_COLS)[None, :]
        store_softmax(out, x, row, at, (row < x.rows) & (at < end), row_max, scale)
    if skew is not None:
        store_softmax(out, x, row, edge, (row < x.rows) & is_edge, row_max, scale)


def long_softmax_(out: Tensor, x: Tensor) -> None:
    tile, cols = spans_tile(x, rereads=1), x.shape[1]
    skew = skew_for(x, cols)
    launch(
        long_softmax_kernel, tile.programs, as_skewed(out, skew), as_skewed(x, skew), span_stats(x, tile), skew,
        span_of(tile, cols), tile.across,
        BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, BLOCK_SPLITS=splits_block(tile), num_warps=tile.warps,
    )  # fmt: skip


# ---- Backward ----


@triton.jit
def weighted_mean(weighted: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Once rounded, a row of the output does not add up to exactly 1. In float16, all of it may have underflowed."""
    return tl.where(total > 0, tl.div_rn(weighted, total), weighted)


@triton.jit
def load_both(out: tl.tuple, grad: tl.tuple, row: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    weights = tl.load(pointers_at(out, row, at), mask & (row < out.rows), other=0.0).to(tl.float32)
    return weights, tl.load(pointers_at(grad, row, at), mask & (row < out.rows), other=0.0).to(tl.float32)


@triton.jit
def weigh_span(
    out: tl.tuple, grad: tl.tuple, row: tl.tensor, positions: tl.tuple, span: tl.tensor, skew: tl.tensor,
    BLOCK_COLS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sums of out * grad and of out, over a span of each row."""
    first, end, edge, is_edge = positions
    weighted_acc = tl.zeros([row.shape[0], BLOCK_COLS], tl.float32)
    total_acc = tl.zeros([row.shape[0], BLOCK_COLS], tl.float32)
    for step in range(0, span, BLOCK_COLS):
        at = first + step + tl.arange(0, BLOCK_COLS)[None, :]
        weights, values = load_both(out, grad, row, at, at < end)
        weighted_acc += weights * values
        total_acc += weights
    weighted, total = tl.sum(weighted_acc, axis=1), tl.sum(total_acc, axis=1)
    if skew is not None:
        edge_weights, edge_values = load_both(out, grad, row, edge, is_edge)
        weighted += tl.sum(edge_weights * edge_values, axis=1)
        total += tl.sum(edge_weights, axis=1)
    return weighted, total


@triton.jit
def weigh_spans_kernel(
    weighted_ptr: tl.tensor, total_ptr: tl.tensor, out: tl.tuple, grad: tl.tuple,
    skew: tl.tensor, span: tl.tensor, splits: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, split, positions = locate_span(out.cols, span, splits, skew, BLOCK_ROWS)
    weighted, total = weigh_span(out, grad, row, positions, span, skew, BLOCK_COLS)
    tl.store(weighted_ptr + split * out.rows + row, weighted[:, None], row < out.rows)
    tl.store(total_ptr + split * out.rows + row, total[:, None], row < out.rows)


@triton.jit
def store_softmax_gradient(
    grad_x: tl.tuple, out: tl.tuple, grad: tl.tuple, row: tl.tensor, at: tl.tensor, mask: tl.tensor, mean: tl.tensor
) -> None:  # fmt: skip
    weights, values = load_both(out, grad, row, at, mask)
    tl.store(pointers_at(grad_x, row, at), weights * (values - mean), mask & (row < out.rows))


@triton.jit
def long_softmax_backward_kernel(
    grad_x: tl.tuple, weighted_ptr: tl.tensor, total_ptr: tl.tensor, out: tl.tuple, grad: tl.tuple,
    skew: tl.tensor, span: tl.tensor, splits: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row, _, positions = locate_span(out.cols, span, splits, skew, BLOCK_ROWS)
    if weighted_ptr is None:
        weighted, total = weigh_span(out, grad, row, positions, span, skew, BLOCK_COLS)
    else:
        index = tl.reshape(row, [BLOCK_ROWS])
        weighted = sum_partials(weighted_ptr, index, splits, out.rows, BLOCK_SPLITS)
        total = sum_partials(total_ptr, index, splits, out.rows, BLOCK_SPLITS)
    mean = weighted_mean(weighted, total)[:, None]

    first, end, edge, is_edge = positions
    for step in range(0, span, BLOCK_COLS):
        at = first + (span - BLOCK_COLS - step) + tl.arange(0, BLOCK_COLS)[None, :]
        store_softmax_gradient(grad_x, out, grad, row, at, at < end, mean)
    if skew is not None:
        store_softmax_gradient(grad_x, out, grad, row, edge, is_edge, mean)


def long_softmax_backward_(grad_x: Tensor, out: Tensor, grad_out: Tensor) -> None:
    tile, (rows, cols) = spans_tile(out, grad_out, rereads=2), out.shape
    skew = skew_for(grad_out, cols)
    arguments = as_skewed(out, skew), as_skewed(grad_out, skew), skew, span_of(tile, cols), tile.across
    constants = {"BLOCK_ROWS": tile.rows, "BLOCK_COLS": tile.cols, "num_warps": tile.warps}
    weighted = total = None
    if tile.across > 1:
        weighted, total = (out.new_empty(tile.across, rows, dtype=torch.float32) for _ in range(2))
        launch(weigh_spans_kernel, tile.programs, weighted, total, *arguments, **constants)
    launch(
        long_softmax_backward_kernel, tile.programs, as_skewed(grad_x, skew), weighted, total, *arguments,
        BLOCK_SPLITS=splits_block(tile), **constants,
    )  # fmt: skip
