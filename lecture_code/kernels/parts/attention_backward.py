"""Attention's backward pass. It computes the weights again, a tile at a time, from each query's LSE.

With P for the weights and g for the output's gradient:

    grad_v = Pᵀ g      grad_scores = P * (g vᵀ - delta)      grad_q = scale * grad_scores k
                       delta = g · out, for each query       grad_k = scale * grad_scoresᵀ q

A query's gradient is a sum along a row of tiles, and a key's a sum down a column. Each gets a kernel, so no two
programs add to one place. The loops are functions, which the variants of these kernels call too.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.attention_masks import hide, keys_to_visit
from lecture_code.kernels.parts.attention_steps import (
    add_weighted,
    at_least_one_step,
    dropped,
    masked,
    row_dots,
    times,
    visible_keys,
    weights_from,
    zeros_like_rows,
)
from lecture_code.kernels.parts.attention_tiles import find_block, load_rows, store_rows
from lecture_code.kernels.parts.dropout import is_kept


class Saved(NamedTuple):
    """What the backward kernels read beside q, k and v, in their order. The queries' kernel fills in `delta`."""

    out: Tensor
    delta: Tensor
    grad_out: Tensor
    lse: Tensor


def as_saved(out: Tensor, lse: Tensor, grad_out: Tensor) -> Saved:
    if grad_out.stride(3) != 1:  # It is read many times, so vectorised loads repay a copy.
        grad_out = grad_out.contiguous()
    lse = lse.contiguous()  # A saved-tensor hook may hand back any strides.
    return Saved(out, torch.empty_like(lse, dtype=torch.float32), grad_out, lse)


@triton.jit
def gradient_scale(keys: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A lone key has a weight of 1 whatever its score, so all that the sums hold then is rounding."""
    return tl.where(keys > 1, scale * 0.6931471805599453, 0.0)  # ln 2 takes the log₂e out.


@triton.jit
def delta_of(grad_out: tl.tuple, out: tl.tuple, WIDE: tl.constexpr) -> tl.tensor:
    delta = tl.zeros([out[0].shape[0]], WIDE)
    for i in tl.static_range(len(out)):
        delta += tl.sum(grad_out[i].to(WIDE) * out[i].to(WIDE), axis=1)
    return delta.to(tl.float32)


@triton.jit
def sum_along_row(
    load: tl.constexpr, tensors: tl.tuple, place: tl.tuple, first_row: tl.tensor, first: tl.tensor,
    begin: tl.tensor, end: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
    key_mask_ptr: tl.tensor = None, window: tl.tensor = None,
) -> tl.tuple:  # fmt: skip
    """What the keys from `begin` to `end` give to the gradient of a block of queries. It stores their deltas.

    `first_row` numbers the head's first query among those of all heads, and `load` is `load_rows` or its like.
    """
    Out, delta_ptr, GradOut, lse_ptr, Q, K, V = tensors
    query = first + tl.arange(0, BLOCK_M)
    q = load(Q, place, first, queries, BLOCK_M, HEAD_DIM)
    grad_out = load(GradOut, place, first, queries, BLOCK_M, HEAD_DIM)
    lse = tl.load(lse_ptr + first_row + query, query < queries, other=0.0)
    delta = delta_of(grad_out, load(Out, place, first, queries, BLOCK_M, HEAD_DIM), lse.dtype)
    tl.store(delta_ptr + first_row + query, delta, (query < queries) & (begin == 0))

    visible, most = visible_keys(first, queries, keys, CAUSAL, BLOCK_M)
    own, end = first + keys - queries, tl.minimum(end, most)
    if key_mask_ptr is not None or window is not None:
        begin, end, clear = keys_to_visit(
            key_mask_ptr, window, place[0], own, begin, end, keys, BLOCK_M, BLOCK_N
        )
    grad_q = zeros_like_rows(q)
    for start in range(begin, at_least_one_step(begin, end), BLOCK_N):
        k = load(K, place, start, keys, BLOCK_N, HEAD_DIM)
        v = load(V, place, start, keys, BLOCK_N, HEAD_DIM)
        scores, grad_weights = row_dots(q, k, FLOAT64), row_dots(grad_out, v, FLOAT64)
        weights = masked(weights_from(scores, lse[:, None], scale), visible, start, 0.0)
        if key_mask_ptr is not None or window is not None:
            weights = hide(weights, key_mask_ptr, window, place[0], own, clear, start, keys, 0.0)
        if dropout is not None:
            grad_weights = gain * dropped(grad_weights, dropout, first_row + query, start)
        grad_q = add_weighted(grad_q, weights * (grad_weights - delta[:, None]), k, FLOAT64)
    return times(grad_q, gradient_scale(keys, scale))


@triton.jit
def sum_down_column(
    load: tl.constexpr, tensors: tl.tuple, place: tl.tuple, first_row: tl.tensor, first: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
    window: tl.tensor = None,
) -> tl.tuple:  # fmt: skip
    """The gradients of a block of keys and of their values. Its tiles of scores are transposed: a key a row."""
    delta_ptr, GradOut, lse_ptr, Q, K, V = tensors
    key = first + tl.arange(0, BLOCK_N)[:, None]
    k = load(K, place, first, keys, BLOCK_N, HEAD_DIM)
    v = load(V, place, first, keys, BLOCK_N, HEAD_DIM)
    cached = keys - queries  # Under a causal mask, the first query to see a key is number key - cached.
    begin = tl.maximum(first - cached, 0) // BLOCK_M * BLOCK_M if CAUSAL else 0
    end = queries if window is None else tl.minimum(first - cached + BLOCK_N - 1 + window, queries)

    grad_k, grad_v = zeros_like_rows(k), zeros_like_rows(v)
    for start in range(begin, at_least_one_step(begin, end), BLOCK_M):
        query = start + tl.arange(0, BLOCK_M)
        q = load(Q, place, start, queries, BLOCK_M, HEAD_DIM)
        grad_out = load(GradOut, place, start, queries, BLOCK_M, HEAD_DIM)
        lse = tl.load(lse_ptr + first_row + query, query < queries, other=0.0)
        delta = tl.load(delta_ptr + first_row + query, query < queries, other=0.0)
        scores, grad_weights = row_dots(k, q, FLOAT64), row_dots(v, grad_out, FLOAT64)
        weights = weights_from(scores, lse[None, :], scale)
        if CAUSAL and start < first + BLOCK_N - 1 - cached:
            weights = tl.where(tl.arange(0, BLOCK_M)[None, :] >= key - cached - start, weights, 0.0)
        if window is not None and start + BLOCK_M > first - cached + window:
            weights = tl.where(tl.arange(0, BLOCK_M)[None, :] < key - cached - start + window, weights, 0.0)
        used = weights
        if dropout is not None:
            kept = is_kept(dropout, first_row + query[None, :], key)
            used, grad_weights = tl.where(kept, weights, 0.0), tl.where(kept, gain * grad_weights, 0.0)
        grad_scores = weights * (grad_weights - delta[None, :])
        grad_v = add_weighted(grad_v, used, grad_out, FLOAT64)
        grad_k = add_weighted(grad_k, grad_scores, q, FLOAT64)
    return times(grad_k, gradient_scale(keys, scale)), times(grad_v, gain)


@triton.jit(do_not_specialize=["heads", "together", "queries", "keys"])
def attention_queries_kernel(
    GradQ: tl.tuple, Out: tl.tuple, delta_ptr: tl.tensor, GradOut: tl.tuple, lse_ptr: tl.tensor,
    Q: tl.tuple, K: tl.tuple, V: tl.tuple,
    heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    head, place, block = find_block(heads, tl.cdiv(queries, BLOCK_M), together, LAST_FIRST=True)
    grad_q = sum_along_row(
        load_rows, (Out, delta_ptr, GradOut, lse_ptr, Q, K, V), place, head * queries, block * BLOCK_M, 0, keys,
        queries, keys, scale, dropout, gain, CAUSAL, HEAD_DIM, BLOCK_M, BLOCK_N, FLOAT64,
    )  # fmt: skip
    store_rows(GradQ, place, block * BLOCK_M, queries, grad_q, HEAD_DIM)


@triton.jit(do_not_specialize=["heads", "together", "keys"])
def attention_keys_kernel(
    GradK: tl.tuple, GradV: tl.tuple, delta_ptr: tl.tensor, GradOut: tl.tuple, lse_ptr: tl.tensor,
    Q: tl.tuple, K: tl.tuple, V: tl.tuple,
    heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    head, place, block = find_block(heads, tl.cdiv(keys, BLOCK_N), together, LAST_FIRST=False)
    grad_k, grad_v = sum_down_column(
        load_rows, (delta_ptr, GradOut, lse_ptr, Q, K, V), place, head * queries, block * BLOCK_N,
        queries, keys, scale, dropout, gain, CAUSAL, HEAD_DIM, BLOCK_M, BLOCK_N, FLOAT64,
    )  # fmt: skip
    store_rows(GradK, place, block * BLOCK_N, keys, grad_k, HEAD_DIM)
    store_rows(GradV, place, block * BLOCK_N, keys, grad_v, HEAD_DIM)
