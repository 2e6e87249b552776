"""out = softmax(scale * q kᵀ) v for one new token of each sequence, whose keys and values lie in a paged cache

q is [batch, heads, head_dim], and a cache is [blocks, kv_heads, block_size, head_dim]. Token t of sequence b is in
slot t % block_size of block block_table[b, t // block_size], and the sequence has lengths[b] tokens.

Eager PyTorch gathers every block of the table into a copy, masks that, and then reads it. Here each key and value in
use is read once, for all the query heads that share it. So few queries would leave most SMs idle, so the keys are
split among programs (flash-decoding). The grid follows from the table's width, and the programs divide the lengths
that they find: a CUDA graph serves every length, and a program that gets no keys leaves at once.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.attention_steps import add_matmul
from lecture_code.kernels.parts.dispatch import opaque, planned
from lecture_code.kernels.parts.early_launch import early_options, let_next_start
from lecture_code.kernels.parts.indices import WITH_ASSERTIONS, check_range_on_cpu
from lecture_code.kernels.parts.inference import refuse_gradient
from lecture_code.kernels.parts.paged_checks import (
    check_block_table,
    check_cache_dtypes,
    check_integers,
    check_k_cache,
    check_window,
)
from lecture_code.kernels.parts.split_merge import (
    LOWEST_SCORE,
    empty_split_sums,
    is_last_to_finish,
    merged_splits,
    store_split,
)
from lecture_code.kernels.parts.tiling.decoding import paged_tiling
from lecture_code.kernels.support import cdiv, check_number, check_shape, check_tensors, launch

WIDEST_PAGED_HEAD = 256


def paged_attention_reference(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, lengths: Tensor, *,
    scale: float | None = None, window: int | None = None, counters: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """It has no use for `counters`."""
    (_, kv_heads, block_size, head_dim), end = k_cache.shape, lengths[:, None]
    position = torch.arange(block_table.shape[1] * block_size, device=q.device)
    seen = (position < end) & (position >= (0 if window is None else end - min(window, len(position))))
    block, slot = torch.where(seen, block_table[:, position // block_size], 0), position % block_size
    k, v = (torch.where(seen[..., None, None], cache[block, :, slot], 0) for cache in (k_cache, v_cache))
    scores = q.unflatten(1, (kv_heads, q.shape[1] // kv_heads)) @ k.permute(0, 2, 3, 1)
    scores = scores * (max(head_dim, 1) ** -0.5 if scale is None else scale)
    weights = scores.masked_fill(~seen[:, None, None], -math.inf).softmax(-1)
    return (torch.where(seen[:, None, None], weights, 0) @ v.transpose(1, 2)).flatten(1, 2)


# ---- Kernels ----


class Queries(NamedTuple):
    ptr: Any
    batch_stride: Any
    head_stride: Any
    col_stride: Any


class PagedCache(NamedTuple):
    ptr: Any
    block_stride: Any
    head_stride: Any
    slot_stride: Any
    col_stride: Any


@triton.jit
def load_slots(
    cache: tl.tuple, block: tl.tensor, kv_head: tl.tensor, slot: tl.tensor, mask: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[keys, BLOCK_D]. A masked slot gives zeros: its weight of 0 would not cancel a NaN."""
    start = block.to(tl.int64) * cache.block_stride + slot.to(tl.int64) * cache.slot_stride
    col = tl.arange(0, BLOCK_D).to(tl.int64)[None, :]
    ptrs = cache.ptr + kv_head * cache.head_stride + col * cache.col_stride + start[:, None]
    return tl.load(ptrs, mask[:, None] & (col < HEAD_DIM), other=0.0)


@triton.jit
def add_in_dtype(acc: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """acc + a b, in acc's dtype."""
    if acc.dtype == tl.float64:
        acc = tl.dot(a.to(tl.float64), b.to(tl.float64), acc, input_precision="ieee", out_dtype=tl.float64)
    else:
        acc = add_matmul(acc, a, b, False)
    return acc


@triton.jit
def attend_to_pages(
    q: tl.tensor, K: tl.tuple, V: tl.tuple, kv_head: tl.tensor, table_ptr: tl.tensor, entry_stride: tl.tensor,
    blocks: tl.tensor, block_size: tl.tensor, begin: tl.tensor, end: tl.tensor, scale: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The online softmax of a group's queries over the keys from `begin` to `end`. `scale` includes log₂e."""
    SUMS: tl.constexpr = tl.float64 if FLOAT64 else tl.float32
    m_i, acc = tl.full([q.shape[0]], LOWEST_SCORE, SUMS), tl.zeros(q.shape, SUMS)
    denominators = tl.zeros([q.shape[0], BLOCK_N], SUMS)  # Summed after the loop, since that takes a barrier.
    all_inside = tl.full([BLOCK_N], True, tl.int1)
    for start in range(begin, end, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        block = tl.load(table_ptr + (key // block_size).to(tl.int64) * entry_stride, key < end, other=0)
        inside = (block >= 0) & (block < blocks)
        all_inside &= inside
        k = load_slots(K, block, kv_head, key % block_size, inside & (key < end), HEAD_DIM, q.shape[1])
        v = load_slots(V, block, kv_head, key % block_size, inside & (key < end), HEAD_DIM, q.shape[1])
        scores = add_in_dtype(tl.zeros_like(denominators), q, tl.trans(k.to(q.dtype)))
        scores = tl.where((key < end)[None, :], scores * scale, -float("inf"))
        m_new = tl.maximum(m_i, tl.max(scores, axis=1))
        alpha, weights = tl.exp2(m_i - m_new)[:, None], tl.exp2(scores - m_new[:, None])
        denominators = denominators * alpha + weights
        acc = add_in_dtype(acc * alpha, weights, v.to(q.dtype))
        m_i = m_new
    # A loop with an assertion in it would not be pipelined.
    tl.device_assert(all_inside, "block_table must be blocks of the cache")
    return m_i, tl.sum(denominators, axis=1), acc


@triton.jit
def share_of_keys(
    length: tl.tensor, capacity: tl.tensor, window: tl.tensor, split: tl.tensor, splits: tl.tensor,
    least_share: tl.tensor, BLOCK_N: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This split's range of keys, and how many splits are used: the first, and those that get any key."""
    tl.device_assert((length >= 0) & (length <= capacity), "lengths must be from 0 to what block_table holds")
    end = tl.minimum(tl.maximum(length, 0), capacity).to(tl.int32)
    seen = tl.minimum(end, window)
    share = tl.cdiv(tl.maximum(tl.cdiv(seen, splits), least_share), BLOCK_N) * BLOCK_N
    begin = end - seen + split * share
    return begin, tl.minimum(begin + share, end), tl.maximum(tl.cdiv(seen, share), 1)


@triton.jit
def store_heads(out_ptr: tl.tensor, out: tl.tensor, heads: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    row, col = tl.arange(0, out.shape[0])[:, None], tl.arange(0, out.shape[1])[None, :]
    tl.store(out_ptr + row * HEAD_DIM + col, out, (row < heads) & (col < HEAD_DIM))


@triton.jit(
    do_not_specialize=["table_stride", "blocks", "block_size", "capacity", "window", "splits", "least_share"]
)
def paged_attention_kernel(
    out_ptr: tl.tensor, sums: tl.tuple, Q: tl.tuple, K: tl.tuple, V: tl.tuple,
    table_ptr: tl.tensor, table_stride: tl.tensor, entry_stride: tl.tensor,
    lengths_ptr: tl.tensor, length_stride: tl.tensor, blocks: tl.tensor, block_size: tl.tensor,
    capacity: tl.tensor, window: tl.tensor, splits: tl.tensor, least_share: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_SPLITS: tl.constexpr, FLOAT64: tl.constexpr, NEXT_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes the query heads that share a kv head, and one split of their keys."""
    let_next_start(NEXT_EARLY)
    TILES_IN_GROUP: tl.constexpr = (GROUP + BLOCK_H - 1) // BLOCK_H
    tiles = tl.num_programs(0) // splits
    split, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    sequence = (tile // (KV_HEADS * TILES_IN_GROUP)).to(tl.int64)
    kv_head, first = (tile // TILES_IN_GROUP % KV_HEADS).to(tl.int64), tile % TILES_IN_GROUP * BLOCK_H
    length = tl.load(lengths_ptr + sequence * length_stride)
    member, col = first + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D).to(tl.int64)[None, :]
    q_ptrs = Q.ptr + sequence * Q.batch_stride + (kv_head * GROUP + member) * Q.head_stride
    q = tl.load(q_ptrs + col * Q.col_stride, (member < GROUP) & (col < HEAD_DIM), other=0.0)

    begin, end, used = share_of_keys(length, capacity, window, split, splits, least_share, BLOCK_N)
    if split < used:
        m_i, denominator, acc = attend_to_pages(
            q, K, V, kv_head, table_ptr + sequence * table_stride, entry_stride,
            blocks, block_size if BLOCK_SIZE is None else BLOCK_SIZE, begin, end, scale, HEAD_DIM, BLOCK_N, FLOAT64,
        )  # fmt: skip
        out_ptr += ((sequence * KV_HEADS + kv_head) * GROUP + first) * HEAD_DIM
        if used == 1:
            store_heads(out_ptr, tl.where(end > 0, acc / denominator[:, None], 0.0), GROUP - first, HEAD_DIM)
        elif sums is not None:
            store_split(sums, tile * splits + split, m_i, denominator, acc, ROWS)
            if is_last_to_finish(sums.counters + tile, used):
                merged = merged_splits(sums, tile * splits, used, BLOCK_SPLITS, ROWS, BLOCK_D)
                store_heads(out_ptr, merged, GROUP - first, HEAD_DIM)


# ---- Launchers ----


def _check_table_on_cpu(
    block_table: Tensor, lengths: Tensor, blocks: int, block_size: int, window: int
) -> None:
    if block_table.is_cpu:
        check_range_on_cpu("lengths", lengths, block_table.shape[1] * block_size + 1)
        for entries, end in zip(block_table, lengths.tolist(), strict=True):
            in_use = entries[max(end - window, 0) // block_size : cdiv(end, block_size)]
            check_range_on_cpu("block_table", in_use, blocks)


def _paged_output(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


def attend_to_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, lengths: Tensor, counters: Tensor | None,
    scale: float | None, window: int | None, next_early: bool = False,
) -> Tensor:  # fmt: skip
    """With `next_early`, the kernel after this one may start at once, and load its weights while HBM is idle."""
    out, (blocks, kv_heads, block_size, head_dim) = _paged_output(q), k_cache.shape
    capacity = block_table.shape[1] * block_size
    most_keys = capacity if window is None else min(window, capacity)
    _check_table_on_cpu(block_table, lengths, blocks, block_size, most_keys)
    if out.numel() == 0:
        return out
    tiles, splits, least_share, constants = paged_tiling(q, k_cache, v_cache, most_keys)
    shape = tiles, splits, constants["ROWS"], constants["BLOCK_D"]
    dtype = torch.float64 if constants["FLOAT64"] else torch.float32
    sums = empty_split_sums(q, shape, dtype, counters) if splits > 1 else None
    launch(
        paged_attention_kernel, tiles * splits, out, sums,
        Queries(q, *q.stride()), PagedCache(k_cache, *k_cache.stride()), PagedCache(v_cache, *v_cache.stride()),
        block_table, *block_table.stride(), lengths, lengths.stride(0), blocks, block_size, capacity, most_keys,
        splits, least_share, (head_dim**-0.5 if scale is None else scale) * math.log2(math.e),
        KV_HEADS=kv_heads, GROUP=q.shape[1] // kv_heads, HEAD_DIM=head_dim,
        NEXT_EARLY=early_options(q, next_early)["EARLY"],
        # Dividing by a known power of two is a shift. All other sizes share one compiled kernel.
        BLOCK_SIZE=block_size if block_size.bit_count() == 1 else None, **constants, **WITH_ASSERTIONS,
    )  # fmt: skip
    return out


@opaque(_paged_output)
def _attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, lengths: Tensor, counters: Tensor | None,
    scale: float | None, window: int | None,
) -> Tensor:  # fmt: skip
    return attend_to_cache(q, k_cache, v_cache, block_table, lengths, counters, scale, window)


def _check_heads(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    check_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    if q.ndim != 3 or q.shape[2] > WIDEST_PAGED_HEAD:
        raise ValueError(
            f"q must be [batch, heads, head_dim] with a head_dim of at most {WIDEST_PAGED_HEAD}, "
            f"got shape {list(q.shape)}"
        )
    _, heads, head_dim = q.shape
    check_k_cache(k_cache, head_dim)
    if heads % k_cache.shape[1]:
        raise ValueError(
            f"k_cache must have a number of heads that divides q's {heads}, got {k_cache.shape[1]}"
        )
    check_shape("v_cache", v_cache, k_cache.shape)


@planned
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, lengths: Tensor, *,
    scale: float | None = None, window: int | None = None, counters: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The attention of each sequence's newest token to its `lengths` cached ones, or to the last `window` of them.

    `scale` is 1 / √head_dim by default. Split keys need counters that start at zero, and making those is a launch.
    To save it, pass `counters`: batch * heads int32 zeros, which the call leaves as zeros. Calls may share them,
    unless they run at the same time.
    """
    _check_heads(q, k_cache, v_cache)
    check_block_table(q, block_table, lengths, k_cache.shape[2])
    if scale is not None and not math.isfinite(scale := check_number("scale", scale)):
        raise ValueError(f"scale must be finite, got {scale}")
    window = check_window(window)
    if counters is not None:
        check_integers("counters", counters, q.device, torch.int32)
        if counters.numel() < q.shape[0] * q.shape[1] or not counters.is_contiguous():
            raise ValueError(
                f"counters must be contiguous with at least {q.shape[0] * q.shape[1]} elements, "
                f"got shape {list(counters.shape)} and strides {list(counters.stride())}"
            )
    refuse_gradient("paged_attention", q=q, k_cache=k_cache, v_cache=v_cache)
    if torch.is_autocast_enabled(q.device.type):  # The kernel rounds what it loads, so no cache is copied.
        q = q.to(torch.get_autocast_dtype(q.device.type))
    else:
        check_cache_dtypes(k_cache, v_cache, "q", q.dtype)
    return _attend(q, k_cache, v_cache, block_table, lengths, counters, scale, window)
