"""out = softmax(scale * q kᵀ) v for one new token of each sequence, whose keys and values lie in a paged cache

q is [batch, heads, head_dim], and a cache is [blocks, kv_heads, block_size, head_dim]. Token t of sequence b is in
slot t % block_size of block block_table[b, t // block_size]. A program takes the query heads that share a kv head, and
one split of their keys (flash-decoding). A second kernel merges the splits. There is no backward pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.checks import (
    contiguous,
    expect_between,
    expect_floats,
    expect_integers,
    expect_no_gradient,
    expect_one_of,
    expect_shape,
)
from lecture_code.export.simple.parts.online_softmax import LOWEST_FLOAT
from lecture_code.export.simple.parts.sizes import padded


@triton.jit
def paged_split_kernel(
    accs_ptr: tl.tensor, maxes_ptr: tl.tensor, denominators_ptr: tl.tensor, q_ptr: tl.tensor, k_ptr: tl.tensor,
    v_ptr: tl.tensor, table_ptr: tl.tensor, lengths_ptr: tl.tensor, kv_heads: tl.tensor, group: tl.tensor,
    head_dim: tl.tensor, most_blocks: tl.tensor, block_size: tl.tensor, window: tl.tensor, scale: tl.tensor,
    SPLITS: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    sequence, kv_head, split = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads, tl.program_id(1)
    length = tl.load(lengths_ptr + sequence).to(tl.int32)
    seen = tl.minimum(length, window)
    begin = length - seen + split * tl.cdiv(seen, SPLITS)
    end = tl.minimum(begin + tl.cdiv(seen, SPLITS), length)
    member, col = tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_D)[None, :]
    head, q_mask = tl.program_id(0) * group + member, (member < group)[:, None] & (col < head_dim)
    q = tl.load(q_ptr + head[:, None] * head_dim + col, q_mask, other=0.0)

    m_i, denominator = tl.full([BLOCK_H], LOWEST_FLOAT, tl.float32), tl.zeros([BLOCK_H], tl.float32)
    acc = tl.zeros([BLOCK_H, BLOCK_D], tl.float32)
    for start in range(begin, end, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        block = tl.load(table_ptr + sequence * most_blocks + key // block_size, key < end, other=0)
        at = ((block * kv_heads + kv_head) * block_size + key % block_size)[:, None] * head_dim + col
        k = tl.load(k_ptr + at, (key < end)[:, None] & (col < head_dim), other=0.0)
        v = tl.load(v_ptr + at, (key < end)[:, None] & (col < head_dim), other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where((key < end)[None, :], scores, -float("inf"))
        m_new = tl.maximum(m_i, tl.max(scores, axis=1))
        alpha, weights = tl.exp(m_i - m_new), tl.exp(scores - m_new[:, None])
        denominator = denominator * alpha + tl.sum(weights, axis=1)
        acc = acc * alpha[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        m_i = m_new
    part = head.to(tl.int64) * SPLITS + split
    tl.store(accs_ptr + part[:, None] * head_dim + col, acc, q_mask)
    tl.store(maxes_ptr + part, m_i, member < group)
    tl.store(denominators_ptr + part, denominator, member < group)


@triton.jit
def paged_merge_kernel(
    out_ptr: tl.tensor, accs_ptr: tl.tensor, maxes_ptr: tl.tensor, denominators_ptr: tl.tensor, lengths_ptr: tl.tensor,
    heads: tl.tensor, head_dim: tl.tensor, SPLITS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A split's sums shrink by how far its max lies below the highest."""
    head, col = tl.program_id(0), tl.arange(0, BLOCK_D)
    part = head.to(tl.int64) * SPLITS + tl.arange(0, SPLITS)
    maxes = tl.load(maxes_ptr + part)
    alpha = tl.exp(maxes - tl.max(maxes))
    accs = tl.load(accs_ptr + part[:, None] * head_dim + col[None, :], (col < head_dim)[None, :], other=0.0)
    out = tl.sum(accs * alpha[:, None], axis=0) / tl.sum(tl.load(denominators_ptr + part) * alpha)
    is_empty = tl.load(lengths_ptr + head // heads) == 0
    tl.store(out_ptr + head * head_dim + col, tl.where(is_empty, 0.0, out), col < head_dim)


@torch.compiler.disable
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, lengths: Tensor, *,
    scale: float | None = None, window: int | None = None, counters: Tensor | None = None,
) -> Tensor:  # fmt: skip
    expect_floats(q=q, k_cache=k_cache, v_cache=v_cache)
    expect_no_gradient(q=q, k_cache=k_cache, v_cache=v_cache)
    expect_shape("q", q, ("batch", "heads", "head_dim"))
    batch, heads, head_dim = q.shape
    expect_shape("k_cache", k_cache, ("blocks", "kv_heads", "block_size", head_dim))
    expect_shape("v_cache", v_cache, k_cache.shape)
    blocks, kv_heads, block_size, _ = k_cache.shape
    if heads % kv_heads:
        raise ValueError(f"k_cache must have a number of heads that divides q's {heads}, got {kv_heads}")
    expect_between("q's head_dim", head_dim, 1, 128)
    expect_between("q's heads for each of k_cache's", group := heads // kv_heads, 1, 32)
    expect_between("scale", scale := head_dim**-0.5 if scale is None else scale, -1e30, 1e30)
    expect_between("window", window := 2**30 if window is None else window, 1, 2**30)
    expect_one_of("counters", counters, None)
    expect_integers("block_table", block_table, q)
    expect_shape("block_table", block_table, (batch, "most_blocks"))
    expect_between("block_table's tokens", block_table.numel() * block_size, 1, 2**30)
    expect_integers("lengths", lengths, q, 0, block_table.shape[1] * block_size)
    expect_shape("lengths", lengths, (batch,))
    end, start = lengths[:, None], torch.arange(block_table.shape[1], device=q.device) * block_size
    in_use = (start < end) & (start + block_size > end - window)
    expect_integers("block_table", block_table[in_use], q, 0, blocks - 1)

    q, k_cache, v_cache, block_table, lengths = contiguous(q, k_cache, v_cache, block_table, lengths)
    out, splits = torch.empty_like(q), 4
    parts = [q.new_empty(batch, heads, splits, width, dtype=torch.float32) for width in (head_dim, 1, 1)]
    paged_split_kernel[(batch * kv_heads, splits)](
        *parts, q, k_cache, v_cache, block_table, lengths, kv_heads, group, head_dim, block_table.shape[1],
        block_size, window, float(scale),
        SPLITS=splits, BLOCK_H=padded(group), BLOCK_N=32, BLOCK_D=padded(head_dim), num_stages=1,
    )  # fmt: skip
    paged_merge_kernel[(batch * heads,)](
        out, *parts, lengths, heads, head_dim, SPLITS=splits, BLOCK_D=padded(head_dim)
    )
    return out
