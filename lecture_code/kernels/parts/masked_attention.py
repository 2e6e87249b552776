"""Attention with padding or a sliding window. Read `attention.py` first, and `attention_masks.py` for the mask."""

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.attention_backward import Saved, sum_along_row, sum_down_column
from lecture_code.kernels.parts.attention_masks import is_token
from lecture_code.kernels.parts.attention_steps import store_lse, sum_over_keys, times
from lecture_code.kernels.parts.attention_tiles import (
    Problem,
    find_block,
    launch_attention,
    load_rows,
    store_rows,
)
from lecture_code.kernels.parts.tiling.attention import attention_tiling

# ---- Kernels ----


@triton.jit(do_not_specialize=["heads", "together", "queries", "keys"])
def masked_attention_kernel(
    Out: tl.tuple, lse_ptr: tl.tensor, Q: tl.tuple, K: tl.tuple, V: tl.tuple,
    key_mask_ptr: tl.tensor, window: tl.tensor,
    heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    head, place, block = find_block(heads, tl.cdiv(queries, BLOCK_M), together, LAST_FIRST=True)
    first = block * BLOCK_M
    q = load_rows(Q, place, first, queries, BLOCK_M, HEAD_DIM)
    m_i, denominator, acc = sum_over_keys(
        load_rows, q, K, V, place, head * queries, first, 0, keys, queries, keys, scale, dropout,
        CAUSAL, HEAD_DIM, BLOCK_M, BLOCK_N, FLOAT64, key_mask_ptr, window,
    )  # fmt: skip
    out = times(acc, tl.where(denominator == 0, 0.0, gain / denominator)[:, None])  # It may see only padding.
    store_rows(Out, place, first, queries, out, HEAD_DIM)
    if lse_ptr is not None:
        query = first + tl.arange(0, BLOCK_M)
        store_lse(lse_ptr + head * queries + query, query < queries, m_i, denominator, scale)


@triton.jit(do_not_specialize=["heads", "together", "queries", "keys"])
def masked_queries_kernel(
    GradQ: tl.tuple, Out: tl.tuple, delta_ptr: tl.tensor, GradOut: tl.tuple, lse_ptr: tl.tensor,
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, key_mask_ptr: tl.tensor, window: tl.tensor,
    heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    head, place, block = find_block(heads, tl.cdiv(queries, BLOCK_M), together, LAST_FIRST=True)
    grad_q = sum_along_row(
        load_rows, (Out, delta_ptr, GradOut, lse_ptr, Q, K, V), place, head * queries, block * BLOCK_M, 0, keys,
        queries, keys, scale, dropout, gain, CAUSAL, HEAD_DIM, BLOCK_M, BLOCK_N, FLOAT64, key_mask_ptr, window,
    )  # fmt: skip
    store_rows(GradQ, place, block * BLOCK_M, queries, grad_q, HEAD_DIM)


@triton.jit(do_not_specialize=["heads", "together", "keys"])
def masked_keys_kernel(
    GradK: tl.tuple, GradV: tl.tuple, delta_ptr: tl.tensor, GradOut: tl.tuple, lse_ptr: tl.tensor,
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, key_mask_ptr: tl.tensor, window: tl.tensor,
    heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    """No key's gradient depends on another's. So the loop takes padding for tokens, and its sums are dropped after."""
    head, place, block = find_block(heads, tl.cdiv(keys, BLOCK_N), together, LAST_FIRST=False)
    first = block * BLOCK_N
    grad_k, grad_v = sum_down_column(
        load_rows, (delta_ptr, GradOut, lse_ptr, Q, K, V), place, head * queries, first,
        queries, keys, scale, dropout, gain, CAUSAL, HEAD_DIM, BLOCK_M, BLOCK_N, FLOAT64, window,
    )  # fmt: skip
    token = is_token(key_mask_ptr, place[0], first + tl.arange(0, BLOCK_N)[:, None], keys)
    store_rows(GradK, place, first, keys, only_where(token, grad_k), HEAD_DIM)
    store_rows(GradV, place, first, keys, only_where(token, grad_v), HEAD_DIM)


@triton.jit
def only_where(wanted: tl.tensor, tile: tl.tuple) -> tl.tuple:
    return [tl.where(wanted, piece, 0.0) for piece in tile]


# ---- Launchers ----


def masked_backward_(grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, saved: Saved, problem: Problem) -> None:
    (q, k, v), masks = problem[:3], problem.masks
    tiling = attention_tiling("queries", q, k, masked=True)
    launch_attention(masked_queries_kernel, tiling, problem, grad_q, *saved, q, k, v, *masks)
    tiling = attention_tiling("keys", q, k, masked=True)
    launch_attention(masked_keys_kernel, tiling, problem, grad_k, grad_v, *saved[1:], q, k, v, *masks)
