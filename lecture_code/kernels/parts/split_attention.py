"""Attention with the keys split among programs, for when the blocks of queries are too few to fill the card.

That is so at every step of decoding, where this is known as flash-decoding. Each program attends to its share of the
keys alone. A second kernel merges their outputs, each weighed by its share of the denominator, which its LSE tells.
In the backward pass the shares of a query's gradient are simply added.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.attention_backward import delta_of, gradient_scale, sum_along_row
from lecture_code.kernels.parts.attention_steps import (
    add_weighted,
    at_least_one_step,
    dropped,
    masked,
    row_dots,
    store_lse,
    sum_over_keys,
    times,
    visible_keys,
    weights_from,
    zeros_like_rows,
)
from lecture_code.kernels.parts.attention_tiles import (
    Problem,
    find_block,
    launch_attention,
    load_rows,
    store_rows,
)
from lecture_code.kernels.parts.partial_sums import add_partials
from lecture_code.kernels.parts.tiling.attention import AttentionTiling, merge_tile
from lecture_code.kernels.support import launch

# ---- Kernels ----


@triton.jit
def find_split(
    splits: tl.tensor, heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """As `find_block`, with the place of this program's partial result, its first query, and its range of keys.

    Partial results lie as if the batch were `splits` times as large.
    """
    blocks = tl.cdiv(queries, BLOCK_M) * splits
    head, place, block = find_block(heads, blocks, together, LAST_FIRST=True)
    split, share = block % splits, tl.cdiv(keys, splits * BLOCK_N) * BLOCK_N
    own_place = split * (tl.num_programs(0) // blocks // heads) + place[0], place[1], 0
    first, begin, end = block // splits * BLOCK_M, split * share, tl.minimum((split + 1) * share, keys)
    return head, place, own_place, first, begin, end


@triton.jit(do_not_specialize=["splits", "heads", "together", "queries", "keys"])
def split_attention_kernel(
    Partials: tl.tuple, lse_ptr: tl.tensor, Q: tl.tuple, K: tl.tuple, V: tl.tuple,
    key_mask_ptr: tl.tensor, window: tl.tensor, splits: tl.tensor,
    heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    head, place, own_place, first, begin, end = find_split(
        splits, heads, together, queries, keys, BLOCK_M, BLOCK_N
    )
    q = load_rows(Q, place, first, queries, BLOCK_M, HEAD_DIM)
    m_i, denominator, acc = sum_over_keys(
        load_rows, q, K, V, place, head * queries, first, begin, end, queries, keys, scale, dropout,
        CAUSAL, HEAD_DIM, BLOCK_M, BLOCK_N, FLOAT64, key_mask_ptr, window,
    )  # fmt: skip
    # A query that sees none of these keys gets 0, and an LSE of -inf.
    out = times(acc, tl.where(denominator == 0, 0.0, gain / denominator)[:, None])
    store_rows(Partials, own_place, first, queries, out, HEAD_DIM)
    query = first + tl.arange(0, BLOCK_M)
    row = (own_place[0].to(tl.int64) * heads + own_place[1]) * queries + query
    store_lse(lse_ptr + row, query < queries, m_i, denominator, scale)


@triton.jit(do_not_specialize=["splits", "rows", "heads", "queries", "head_step", "query_step"])
def merge_splits_kernel(
    out_ptr: tl.tensor, lse_ptr: tl.tensor, partials_ptr: tl.tensor, partial_lse_ptr: tl.tensor,
    splits: tl.tensor, rows: tl.tensor, heads: tl.tensor, queries: tl.tensor,
    head_step: tl.tensor, query_step: tl.tensor, scale: tl.tensor,
    PADDED: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some columns of one query. The partials are [splits, batch, heads, queries, head_dim].

    The output has no gaps. Its heads, and its queries, lie a step of so many rows apart.
    """
    ACROSS: tl.constexpr = (HEAD_DIM + BLOCK_D - 1) // BLOCK_D
    row, col = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * BLOCK_D + tl.arange(0, BLOCK_D)
    split = tl.arange(0, BLOCK_SPLITS)[:, None]
    partial_row = split.to(tl.int64) * rows + row
    partials = tl.load(
        partials_ptr + partial_row * HEAD_DIM + col[None, :],
        (split < splits) & (col < HEAD_DIM)[None, :],
        other=0.0,
    )
    lse = tl.load(partial_lse_ptr + partial_row, split < splits, other=-float("inf"))
    best = tl.max(lse)
    weights = tl.exp2(((lse - best) * scale).to(tl.float32))
    if PADDED:  # If the query sees only padding, every LSE is -inf and every partial 0.
        weights = tl.where(lse == best, 1.0, weights)
    denominator = tl.sum(weights)
    head, query = row // queries, row % queries
    out_row = (head // heads).to(tl.int64) * queries * heads + head % heads * head_step + query * query_step
    tl.store(
        out_ptr + out_row * HEAD_DIM + col, tl.sum(weights * partials, axis=0) / denominator, col < HEAD_DIM
    )
    if lse_ptr is not None:
        merged = best + tl.log2(denominator.to(lse_ptr.dtype.element_ty)) / scale
        tl.store(lse_ptr + row, merged, tl.program_id(0) % ACROSS == 0)


@triton.jit(do_not_specialize=["splits", "heads", "together", "queries", "keys"])
def split_queries_kernel(
    Partials: tl.tuple, Out: tl.tuple, delta_ptr: tl.tensor, GradOut: tl.tuple, lse_ptr: tl.tensor,
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, splits: tl.tensor,
    heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    head, place, own_place, first, begin, end = find_split(
        splits, heads, together, queries, keys, BLOCK_M, BLOCK_N
    )
    grad_q = sum_along_row(
        load_rows, (Out, delta_ptr, GradOut, lse_ptr, Q, K, V), place, head * queries, first, begin, end,
        queries, keys, scale, dropout, gain, CAUSAL, HEAD_DIM, BLOCK_M, BLOCK_N, FLOAT64,
    )  # fmt: skip
    store_rows(Partials, own_place, first, queries, grad_q, HEAD_DIM)


@triton.jit(do_not_specialize=["splits", "heads", "together", "queries", "keys"])
def few_queries_backward_kernel(
    Partials: tl.tuple, GradK: tl.tuple, GradV: tl.tuple, Out: tl.tuple, GradOut: tl.tuple, lse_ptr: tl.tensor,
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, splits: tl.tensor,
    heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    """With all the queries in one block, a column of tiles is one tile. So one pass over k and v finds everything."""
    head, place, own_place, _, begin, end = find_split(
        splits, heads, together, queries, keys, BLOCK_M, BLOCK_N
    )
    query = tl.arange(0, BLOCK_M)
    visible, _ = visible_keys(0, queries, keys, CAUSAL, BLOCK_M)
    q = load_rows(Q, place, 0, queries, BLOCK_M, HEAD_DIM)
    grad_out = load_rows(GradOut, place, 0, queries, BLOCK_M, HEAD_DIM)
    lse = tl.load(lse_ptr + head * queries + query, query < queries, other=0.0)
    delta = delta_of(grad_out, load_rows(Out, place, 0, queries, BLOCK_M, HEAD_DIM), lse.dtype)

    grad_q = zeros_like_rows(q)
    for start in range(begin, at_least_one_step(begin, end), BLOCK_N):
        k = load_rows(K, place, start, keys, BLOCK_N, HEAD_DIM)
        v = load_rows(V, place, start, keys, BLOCK_N, HEAD_DIM)
        scores, grad_weights = row_dots(q, k, FLOAT64), row_dots(grad_out, v, FLOAT64)
        weights = masked(weights_from(scores, lse[:, None], scale), visible, start, 0.0)
        grad_weights = gain * dropped(grad_weights, dropout, head * queries + query, start)
        grad_scores = (weights * (grad_weights - delta[:, None])).to(k[0].dtype)
        used = dropped(weights, dropout, head * queries + query, start).to(v[0].dtype)
        grad_q = add_weighted(grad_q, grad_scores, k, FLOAT64)
        grad_v = add_weighted(zeros_like_rows(v), tl.trans(used), grad_out, FLOAT64)
        store_rows(GradV, place, start, keys, times(grad_v, gain), HEAD_DIM)
        grad_k = add_weighted(zeros_like_rows(k), tl.trans(grad_scores), q, FLOAT64)
        store_rows(GradK, place, start, keys, times(grad_k, gradient_scale(keys, scale)), HEAD_DIM)
    store_rows(Partials, own_place, 0, queries, times(grad_q, gradient_scale(keys, scale)), HEAD_DIM)


# ---- Launchers ----


def split_forward_(out: Tensor, lse: Tensor | None, tiling: AttentionTiling, problem: Problem) -> None:
    (batch, heads, queries, head_dim), splits = out.shape, tiling.splits
    partials = out.new_empty((splits * batch, heads, queries, head_dim), dtype=torch.float32)
    partial_lse = out.new_empty(partials.shape[:3], dtype=torch.float64)  # Their differences must be exact.
    launch_attention(
        split_attention_kernel, tiling, problem, partials, partial_lse, *problem[:3], *problem.masks, splits
    )
    rows, tile = batch * heads * queries, merge_tile(splits, head_dim)
    launch(
        merge_splits_kernel, rows * tile.across, out, lse, partials, partial_lse,
        splits, rows, heads, queries, *(step // max(head_dim, 1) for step in out.stride()[1:3]), problem.exp2_scale,
        PADDED=problem.key_mask is not None, HEAD_DIM=head_dim, BLOCK_SPLITS=tile.rows, BLOCK_D=tile.cols,
        num_warps=tile.warps,
    )  # fmt: skip


def sum_splits_(
    grad_q: Tensor, kernel: object, tiling: AttentionTiling, problem: Problem, *others: object
) -> None:
    """Run a kernel that gives each split's share of `grad_q`, and add the shares."""
    if tiling.splits == 1:
        launch_attention(kernel, tiling, problem, grad_q, *others, 1)
        return
    total = grad_q.transpose(1, 2)
    partials = total.new_empty((tiling.splits, *total.shape), dtype=torch.float32)
    launch_attention(kernel, tiling, problem, partials.flatten(0, 1).transpose(1, 2), *others, tiling.splits)
    if total.is_contiguous():
        add_partials(total, partials)
    else:
        total.copy_(add_partials(total.new_empty(total.shape), partials))
