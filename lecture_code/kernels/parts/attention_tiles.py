"""Attention's bookkeeping: which rows of which head a program works on, where they lie, and the tiles' sizes."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lecture_code.kernels.parts.tiling import card_of
from lecture_code.kernels.support import cdiv, next_power_of_2

CACHED_BYTES = 2**23  # The heads that run together read about this much, over and over, from the L2 cache.


class Heads(NamedTuple):
    """A [batch, heads, rows, size] tensor as a kernel sees it. Any strides will do, so a view costs nothing."""

    ptr: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any
    col_stride: Any


def as_heads(tensor: Tensor) -> Heads:
    return Heads._make((tensor, *tensor.stride()))


class Schedule(NamedTuple):
    """The work to share out. Packed sequences count as a batch of one, with all their tokens as its rows."""

    batch: Any
    heads: Any
    queries: Any
    keys: Any
    packed: Any  # How many sequences are packed.
    together: Any  # How many heads run side by side.


@triton.jit
def find_block(
    work: tl.tuple, starts_ptr: tl.tensor, BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr
) -> tl.tensor:
    """Where this program's sequence lies, the first row of its block there, and the sequence's queries and keys.

    Under a causal mask the blocks' work differs. The longest start first, so that short ones fill the gaps at the end.
    """
    all_heads = work.batch * work.heads
    blocks = tl.num_programs(0) // all_heads
    group, turn = tl.program_id(0) // (work.together * blocks), tl.program_id(0) % (work.together * blocks)
    members = tl.minimum(all_heads - group * work.together, work.together)  # The last group may be smaller.
    head, block = (group * work.together + turn % members).to(tl.int64), turn // members
    if LAST_FIRST:
        block = blocks - 1 - block
    start, queries, keys = 0, work.queries, work.keys
    if starts_ptr is not None:
        block, start, queries = find_sequence(starts_ptr, work.packed, work.queries, block, BLOCK)
        keys = queries
    place = head // work.heads, head % work.heads, tl.cast(start, tl.int64)
    return place, head * work.queries + start, block * BLOCK, queries, keys


@triton.jit
def find_sequence(
    starts_ptr: tl.tensor, sequences: tl.tensor, total: tl.tensor, block: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Which of its sequence's blocks this is, and that sequence's start and length.

    The blocks of sequence s are numbered from `starts[s] // BLOCK + s`, which leaves room for a ragged last one.
    So the grid's size follows from the shapes, and the host never has to read the lengths.
    """
    low, high = 0 * block, 0 * block + sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts_ptr + middle) // BLOCK + middle <= block
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    # Whatever the lengths say, no row outside the tensor is touched.
    start = tl.minimum(tl.maximum(tl.load(starts_ptr + low), 0), total).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.load(starts_ptr + low + 1), start), total).to(tl.int32)
    return tl.maximum(block - start // BLOCK - low, 0), start, end - start


@triton.jit
def head_pointers(
    x: tl.tuple, place: tl.tuple, first: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    batch, head, start = place
    row, col = tl.arange(0, ROWS).to(tl.int64)[:, None], tl.arange(0, COLS).to(tl.int64)[None, :]
    corner = x.ptr + batch * x.batch_stride + head * x.head_stride + (start + first) * x.row_stride
    return corner + (row * x.row_stride + col * x.col_stride)


@triton.jit
def load_block(
    x: tl.tuple, place: tl.tuple, first: tl.tensor, length: tl.tensor,
    ROWS: tl.constexpr, SIZE: tl.constexpr, COLS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """ROWS rows of one head, from `first` on. What lies outside is 0, which adds nothing to a product."""
    if isinstance(x, tl.tensor_descriptor):
        tile = x.load([place[0].to(tl.int32), place[1].to(tl.int32), first, 0]).reshape(ROWS, COLS)
    else:
        inside = (tl.arange(0, ROWS)[:, None] < length - first) & (tl.arange(0, COLS)[None, :] < SIZE)
        tile = tl.load(head_pointers(x, place, first, ROWS, COLS), inside, other=0.0)
    return tile


@triton.jit
def store_block(
    x: tl.tuple, place: tl.tuple, first: tl.tensor, length: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr
) -> None:
    if isinstance(x, tl.tensor_descriptor):
        corner = [place[0].to(tl.int32), place[1].to(tl.int32), first, 0]
        x.store(corner, tile.to(x.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))
    else:
        row, col = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
        pointers = head_pointers(x, place, first, tile.shape[0], tile.shape[1])
        tl.store(pointers, tile, (row < length - first) & (col < SIZE))


# (the rows that a program keeps, the rows that it streams past them in a step, warps, stages), by the head's size.
ROOMY_TILES = {
    "forward": {64: (64, 64, 4, 3), 128: (64, 64, 4, 3), 256: (128, 64, 8, 2)},
    "queries": {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (64, 32, 4, 2)},
    "keys": {64: (64, 32, 4, 3), 128: (64, 32, 4, 3), 256: (64, 32, 8, 2)},
}
MODEST_TILES = {64: (64, 64, 4, 2), 128: (64, 32, 4, 2), 256: (32, 16, 4, 2)}  # They fit in 99 KB.
# These fit in 64 KB. They also serve float32, which has no tensor cores to feed.
SMALL_TILES = {64: (32, 32, 4, 2), 128: (16, 16, 4, 2), 256: (8, 16, 4, 1)}


def score_dtype(q: Tensor) -> torch.dtype:
    """What a score and a softmax's logarithm are added up in. Their errors grow through the `exp`.

    float32 gets float64 on the large cards, from the A100 on, whose tensor cores take it.
    """
    return torch.float64 if q.itemsize == 4 and card_of(q).shared_bytes >= 163 * 1024 else torch.float32


class AttentionTiling(NamedTuple):
    programs: int
    work: Schedule
    # Rows kept, rows streamed, the head's size, and that as a tile's width.
    blocks: tuple[int, int, int, int]
    options: dict[str, int]


def attention_tiling(
    kernel: str, q: Tensor, k: Tensor, starts: Tensor | None, dropout: bool
) -> AttentionTiling:
    """For the kernel "forward", or for the one that finds the gradient of the "queries" or of the "keys"."""
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    packed, cols = 0 if starts is None else len(starts) - 1, max(next_power_of_2(size), 16)
    if card_of(q).interpreted:
        kept, streamed, warps, stages = 512, 512, 4, 1
    elif q.itemsize == 4 or (room := card_of(q).shared_bytes) < 99 * 1024:
        kept, streamed, warps, stages = SMALL_TILES[max(cols, 64)]
    else:
        tiles = ROOMY_TILES[kernel] if room >= 227 * 1024 else MODEST_TILES
        kept, streamed, warps, stages = tiles[max(cols, 64)]

    rows, others = (keys, queries) if kernel == "keys" else (queries, keys)
    if (enough := max(next_power_of_2(rows // max(packed, 1)), 16)) < kept:  # Such as a step of decoding.
        kept, warps = enough, 4
    if card_of(q).interpreted:
        streamed = min(streamed, max(next_power_of_2(others), 16))
    blocks = rows // kept + packed if packed else cdiv(rows, kept)
    together = min(max(CACHED_BYTES // max(2 * others * size * q.itemsize, 1), 1), batch * heads)
    options = {"num_warps": warps, "num_stages": stages}
    if kernel == "forward" and size == 64 and q.itemsize == 2 and not dropout and card_of(q).is_hopper:
        options["maxnreg"] = 128  # Then four programs share a multiprocessor.
    return AttentionTiling(
        batch * heads * blocks if rows and size else 0,
        Schedule(batch, heads, queries, keys, packed, together),
        (kept, streamed, size, cols),
        options,
    )


def suits_attention_tma(tiling: AttentionTiling, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether to leave the forward pass's addresses and masks to Hopper's copy engine, which `tma.py` explains.

    That pays for a head size of 128, in a call that is large enough to repay the descriptions.
    """
    return (
        q.shape[3] == 128
        and q.itemsize == 2
        and min(q.shape[2], k.shape[2]) >= 64
        and card_of(q).is_filled_by(tiling.programs)
        and card_of(q).is_hopper
        and all(x.stride(3) == 1 and x.data_ptr() % 16 == 0 for x in (q, k, v))
        and all(0 < stride < 2**39 and stride % 8 == 0 for x in (q, k, v) for stride in x.stride()[:3])
    )


def describe_heads(x: Tensor, rows: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [1, 1, rows, x.shape[3]])
