"""out = dropout(tokens[ids] + positions[start : start + length])

`ids` is [..., length], the tables are [vocabulary, cols] and [places, cols], and `out` is [..., length, cols].

Counted in tensors the size of `out`, eager PyTorch reads 3 and writes 3, and a mask. The fused kernel reads 1 and
writes 1. The backward pass sorts the ids, so it adds up a token's gradients without atomics, in a fixed order.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.dropout import as_dropout, check_dropout, draw_seed, dropout_gain, is_kept
from lecture_code.kernels.parts.indices import WITH_ASSERTIONS, check_indices, check_range_on_cpu
from lecture_code.kernels.parts.matmul import as_matrix, load_matrix, store_matrix
from lecture_code.kernels.parts.tiling import block_for, tile_for
from lecture_code.kernels.support import (
    cdiv,
    check_tensors,
    flatten_rows,
    launch,
    next_power_of_2,
    promoted_dtype,
    tile_indices,
)

SORTED_SPAN = 64  # The backward pass cuts the sorted ids into spans of this many.


def token_embedding_reference(
    ids: Tensor, tokens: Tensor, positions: Tensor, *, start: int = 0, dropout_p: float = 0.0
) -> Tensor:
    # On a GPU, an embedding's backward pass reads outside a table that has no columns.
    embedded = F.embedding(ids, tokens) if tokens.shape[1] else tokens[ids]
    return F.dropout(embedded + positions[start : start + ids.shape[-1]], dropout_p)


# ---- Kernels ----


@triton.jit
def token_embedding_kernel(
    out: tl.tuple, ids_ptr: tl.tensor, tokens: tl.tuple, positions: tl.tuple, dropout: tl.tuple, gain: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """`positions` holds just the rows of one sequence."""
    row, col = tile_indices(out.cols, BLOCK_ROWS, BLOCK_COLS)
    token = tl.load(ids_ptr + row, row < out.rows, other=0)
    total = load_matrix(tokens, tl.maximum(token, 0), col).to(tl.float32)
    total += load_matrix(positions, row % positions.rows, col).to(tl.float32)
    if dropout is not None:
        total = tl.where(is_kept(dropout, row, col), gain * total, 0.0)
    store_matrix(out, row, col, total)
    tl.device_assert((token >= 0) & (token < tokens.rows), "ids must be rows of tokens")


@triton.jit
def sum_places(
    grad_out: tl.tuple, order_ptr: tl.tensor, dropout: tl.tuple, first: tl.tensor, end: tl.tensor, col: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The sum of the kept gradients, from place `first` to place `end` of the sorted ids."""
    total = tl.zeros(col.shape, tl.float32)
    for step in range(first, end, 8):
        place = step + tl.arange(0, 8)[:, None]
        row = tl.load(order_ptr + place, place < end, other=grad_out.rows)
        grad = load_matrix(grad_out, row, col).to(tl.float32)
        if dropout is not None:
            grad = tl.where(is_kept(dropout, row, col), grad, 0.0)
        total += tl.sum(grad, axis=0, keep_dims=True)
    return total


@triton.jit
def span_sums_kernel(
    span_sums: tl.tuple, grad_out: tl.tuple, sorted_ids_ptr: tl.tensor, order_ptr: tl.tensor, dropout: tl.tuple,
    SPAN: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """A common token would keep one program busy for long. So each span that holds one id alone is summed first."""
    span, col = tile_indices(grad_out.cols, 1, BLOCK_COLS)
    first = tl.min(span) * SPAN
    if tl.load(sorted_ids_ptr + first) == tl.load(sorted_ids_ptr + first + SPAN - 1):
        store_matrix(span_sums, span, col, sum_places(grad_out, order_ptr, dropout, first, first + SPAN, col))


@triton.jit
def table_gradient_kernel(
    grad_table: tl.tuple, span_sums: tl.tuple, grad_out: tl.tuple, sorted_ids_ptr: tl.tensor, order_ptr: tl.tensor,
    ends_ptr: tl.tensor, dropout: tl.tuple, gain: tl.tensor, SPAN: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """There is a program for each place in the sorted ids. The first of a run of equal ids sums the whole run."""
    place, col = tile_indices(grad_out.cols, 1, BLOCK_COLS)
    first = tl.min(place)
    index = tl.load(sorted_ids_ptr + first)
    if (index >= 0) & (index != tl.load(sorted_ids_ptr + first - 1, first > 0, other=-1)):
        end = tl.load(ends_ptr + first)
        spans_start = tl.minimum(tl.cdiv(first, SPAN) * SPAN, end)
        spans_end = tl.maximum(end // SPAN * SPAN, spans_start)
        total = sum_places(grad_out, order_ptr, dropout, first, spans_start, col)
        for span in range(spans_start // SPAN, spans_end // SPAN):
            total += load_matrix(span_sums, tl.cast(span, tl.int64), col)
        total += sum_places(grad_out, order_ptr, dropout, spans_end, end, col)
        store_matrix(grad_table, index, col, gain * total)


# ---- Launchers ----


def _forward_output(ids: Tensor, tokens: Tensor, positions: Tensor, *_: Any) -> Tensor:
    return tokens.new_empty((*ids.shape, tokens.shape[1]), dtype=promoted_dtype(tokens, positions))


@opaque(_forward_output)
def _forward(ids: Tensor, tokens: Tensor, positions: Tensor, seed: Tensor | None, dropout_p: float) -> Tensor:
    check_range_on_cpu("ids", ids, len(tokens))
    out = _forward_output(ids, tokens, positions)
    tile = tile_for(out, ids.numel(), tokens.shape[1], elements=2048, max_cols=256)
    launch(
        token_embedding_kernel, tile.programs, as_matrix(flatten_rows(out)), ids.contiguous(), as_matrix(tokens),
        as_matrix(positions), as_dropout(seed, dropout_p), dropout_gain(dropout_p),
        BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, **WITH_ASSERTIONS,
    )  # fmt: skip
    return out


def _zero_table(grad_out: Tensor, size: int, dtype: torch.dtype, *_: Any) -> Tensor:
    return grad_out.new_zeros((size, grad_out.shape[-1]), dtype=dtype)


@opaque(_zero_table)
def _table_gradient(
    grad_out: Tensor, size: int, dtype: torch.dtype, ids: Tensor, seed: Tensor | None, dropout_p: float
) -> Tensor:
    """The gradient of a table of `size` rows, in which `ids` were looked up."""
    grad_table, cols = _zero_table(grad_out, size, dtype), grad_out.shape[-1]
    keys = ids.int() if size < 2**31 else ids  # A radix sort's time goes by the bits.
    sorted_ids, order = keys.flatten().contiguous().sort(stable=True)
    ends = torch.searchsorted(sorted_ids, sorted_ids, right=True)
    block_cols = min(next_power_of_2(cols), block_for(grad_out, cols, 256, most=4096))
    across, spans = cdiv(cols, block_cols), ids.numel() // SORTED_SPAN
    span_sums = as_matrix(grad_out.new_empty(spans, cols, dtype=torch.float32))
    grads, dropout = as_matrix(flatten_rows(grad_out)), as_dropout(seed, dropout_p)
    launch(
        span_sums_kernel, spans * across, span_sums, grads, sorted_ids, order, dropout,
        SPAN=SORTED_SPAN, BLOCK_COLS=block_cols, num_warps=1,
    )  # fmt: skip
    launch(
        table_gradient_kernel, ids.numel() * across, as_matrix(grad_table), span_sums, grads, sorted_ids, order, ends,
        dropout, dropout_gain(dropout_p), SPAN=SORTED_SPAN, BLOCK_COLS=block_cols, num_warps=1,
    )  # fmt: skip
    return grad_table


# ---- Autograd ----


class TokenEmbedding(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, tokens: Tensor, positions: Tensor, seed: Tensor | None, dropout_p: float
    ) -> Tensor:
        ctx.save_for_backward(ids, seed)
        ctx.vocabulary, ctx.dtypes, ctx.dropout_p = len(tokens), (tokens.dtype, positions.dtype), dropout_p
        return _forward(ids, tokens, positions, seed, dropout_p)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        (ids, seed), grad_tokens, grad_positions = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[1]:
            grad_tokens = _table_gradient(grad_out, ctx.vocabulary, ctx.dtypes[0], ids, seed, ctx.dropout_p)
        if ctx.needs_input_grad[2]:
            places = torch.arange(ids.shape[-1], device=ids.device).expand_as(ids)
            grad_positions = _table_gradient(
                grad_out, ids.shape[-1], ctx.dtypes[1], places, seed, ctx.dropout_p
            )
        return None, grad_tokens, grad_positions, None, None


@planned
def token_embedding(
    ids: Tensor, tokens: Tensor, positions: Tensor, *, start: int = 0, dropout_p: float = 0.0
) -> Tensor:
    """`dropout(tokens[ids] + positions[start : start + length])`, for `ids` of shape [..., length]."""
    check_tensors(tokens=tokens, positions=positions)
    check_indices("ids", ids, tokens.device)
    if ids.ndim == 0:
        raise ValueError("ids must have at least one dimension, got a scalar")
    if tokens.ndim != 2:
        raise ValueError(f"tokens must be a matrix, got shape {list(tokens.shape)}")
    if positions.ndim != 2 or positions.shape[1] != tokens.shape[1]:
        raise ValueError(
            f"positions must be a matrix with {tokens.shape[1]} columns like tokens, got shape {list(positions.shape)}"
        )
    if not isinstance(start, int):
        raise TypeError(f"start must be an int, got {type(start).__name__}")
    if start < 0:
        raise IndexError(f"start must be 0 or more, got {start}")
    if (end := start + ids.shape[-1]) > len(positions):
        raise IndexError(
            f"positions must have {end} rows for {ids.shape[-1]} ids from start={start}, got {len(positions)}"
        )
    dropout_p = check_dropout(dropout_p)

    arguments = ids, tokens, positions[start:end], draw_seed(dropout_p, ids.device), dropout_p
    return record(TokenEmbedding, *arguments) if needs_grad(tokens, positions) else _forward(*arguments)
