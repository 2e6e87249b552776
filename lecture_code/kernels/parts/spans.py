"""Rows that no tile holds. A program walks over a span of its rows, one tile a step.

With many rows the span is the whole row. With few, a row is split among programs, so that every SM has work. Each
then stores partial results for its span, and a second launch merges them.

A position `at` is a column plus `row * skew`. With a skew of the rows' length, it is an offset in a contiguous tensor,
so `split_at_16` can find the aligned middle of a row that starts anywhere. Without a skew, it is just the column.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.alignment import split_at_16
from lecture_code.kernels.parts.matmul import as_matrix
from lecture_code.kernels.parts.tiling import Tile
from lecture_code.kernels.parts.tiling.rows import is_small
from lecture_code.kernels.support import cdiv, next_power_of_2


def skew_for(x: Tensor, stride: int) -> int | None:
    """`stride`, if x's rows are ragged and long enough that vectorised loads repay a step for their edges."""
    is_long = x.stride(1) == 1 and x.shape[1] > 1024 and not is_small(x)
    return stride if is_long and (stride | x.shape[1]) % 16 else None


def as_skewed(x: Tensor, skew: int | None) -> Any:
    """A `Matrix` that is indexed by row and position."""
    return as_matrix(x)._replace(row_stride=x.stride(0) - (skew or 0) * x.stride(1))


def span_of(tile: Tile, cols: int) -> int:
    """The columns of a program, when `tile.across` of them share a row."""
    return cdiv(cols, tile.across * tile.cols) * tile.cols if cols else tile.cols


def splits_block(tile: Tile) -> int:
    return max(next_power_of_2(tile.across), 16)


@triton.jit
def row_start(row: tl.tensor, skew: tl.tensor) -> tl.tensor:
    return tl.zeros([1, 1], tl.int64) if skew is None else row * skew


@triton.jit
def locate_span(
    cols: tl.tensor, span: tl.tensor, splits: tl.tensor, skew: tl.tensor, BLOCK_ROWS: tl.constexpr
) -> tl.tensor:
    """This program's rows, which of the `splits` it is, and its positions: a range, and with a skew the edges."""
    row = (tl.program_id(0) // splits).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    split = (tl.program_id(0) % splits).to(tl.int64)
    start = row_start(row, skew)
    middle_start, middle_end, edge, is_edge = split_at_16(start, start + cols)
    if skew is None:
        middle_end = start + cols
    first = middle_start + split * span
    return row, split, (first, middle_end, edge, is_edge & (split == 0))


@triton.jit
def pointers_at(matrix: tl.tuple, row: tl.tensor, at: tl.tensor) -> tl.tensor:
    return matrix.ptr + row * matrix.row_stride + at * matrix.col_stride


@triton.jit
def load_per_row(
    ptr: tl.tensor, stride: tl.tensor, row: tl.tensor, rows: tl.tensor, other: tl.tensor
) -> tl.tensor:
    """One number a row. Loaded as a column vector, it would be loaded again for each column that a thread holds."""
    index = tl.reshape(row, [row.shape[0]])
    return tl.load(ptr + index * stride, index < rows, other=other)[:, None]
