"""The epilogue of a decoding step's q, k and v: RoPE, and the write to the token's slot of a paged cache."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.indices import check_range_on_cpu
from lecture_code.kernels.parts.matmul import as_matrix, load_matrix


class Destination(NamedTuple):
    """A cache, or q as if it were one with a block of one slot for each token."""

    ptr: Any
    block_stride: Any
    head_stride: Any
    slot_stride: Any
    col_stride: Any
    cos: Any
    sin: Any
    is_cache: Any


class Positions(NamedTuple):
    lengths: Any
    block_table: Any
    blocks: Any
    limit: Any  # What the table and the angles have room for.
    block_size: Any
    # The same, compiled in, if it is a power of two, and otherwise 0. So all other sizes share one compiled kernel.
    known_block_size: Any


@triton.jit
def locate(positions: tl.tuple, to: tl.tuple, m: tl.tensor) -> tl.tuple:
    """Each token's position, the offset of its slot, and whether there is such a slot."""
    is_token = m < positions.lengths.rows
    position = load_matrix(positions.lengths, m, tl.zeros_like(m)).to(tl.int64) - 1
    valid = is_token & (position >= 0) & (position < positions.limit)
    position = tl.where(valid, position, 0)
    if to.is_cache:
        block_size = positions.known_block_size if positions.known_block_size else positions.block_size
        block = load_matrix(positions.block_table, m, position // block_size).to(tl.int64)
        valid &= (block >= 0) & (block < positions.blocks)
        offset = block * to.block_stride + position % block_size * to.slot_stride
    else:
        offset = m.to(tl.int64) * to.block_stride
    tl.device_assert(valid | ~is_token, "lengths and block_table must name a slot of the cache")
    return position, offset, valid


@triton.jit
def load_angles(to: tl.tuple, place: tl.tuple, col: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    """RoPE's cos and sin at `col`, and half a head further on."""
    cos, sin = load_matrix(to.cos, place[0], col), load_matrix(to.sin, place[0], col)
    return cos, sin, load_matrix(to.cos, place[0], col + HALF), load_matrix(to.sin, place[0], col + HALF)


@triton.jit
def store_pairs(
    to: tl.tuple, place: tl.tuple, angles: tl.tuple, head: tl.tensor, col: tl.tensor, mask: tl.tensor,
    first: tl.tensor, second: tl.tensor, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """`first` belongs in a head's column `col`, and `second` half a head further on."""
    _, offset, valid = place
    twin_col = col + (HEAD_DIM + 1) // 2
    if angles is not None:
        cos, sin, twin_cos, twin_sin = angles
        first, second = first * cos - second * sin, second * twin_cos + first * twin_sin
    ptr = to.ptr + offset + head.to(tl.int64) * to.head_stride
    tl.store(ptr + col.to(tl.int64) * to.col_stride, first, valid & mask)
    tl.store(ptr + twin_col.to(tl.int64) * to.col_stride, second, valid & mask & (twin_col < HEAD_DIM))


def _check_slots_on_cpu(
    block_table: Tensor, lengths: Tensor, blocks: int, block_size: int, limit: int
) -> None:
    if lengths.is_cpu:
        check_range_on_cpu("lengths", lengths, limit + 1, lowest=1)
        in_use = block_table.numpy()[range(len(block_table)), (lengths.numpy() - 1) // block_size]
        check_range_on_cpu("block_table", torch.from_numpy(in_use), blocks)


def as_destinations(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, lengths: Tensor,
    cos: Tensor | None, sin: Tensor | None,
) -> tuple[tuple[Destination, ...], Positions]:  # fmt: skip
    blocks, _, block_size, _ = k_cache.shape
    limit, angles = block_table.shape[1] * block_size, (as_matrix(cos), as_matrix(sin))
    limit = limit if cos is None else min(limit, len(cos))
    _check_slots_on_cpu(block_table, lengths, blocks, block_size, limit)
    destinations = (
        Destination._make((q, *q.stride()[:2], 0, q.stride(2), *angles, tl.constexpr(False))),
        Destination._make((k_cache, *k_cache.stride(), *angles, tl.constexpr(True))),
        Destination._make((v_cache, *v_cache.stride(), None, None, tl.constexpr(True))),
    )
    known = tl.constexpr(block_size if block_size.bit_count() == 1 else 0)
    return destinations, Positions(
        as_matrix(lengths[:, None]), as_matrix(block_table), blocks, limit, block_size, known
    )
