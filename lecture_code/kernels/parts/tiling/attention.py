"""Tiles of attention.

A program keeps a block of rows, and streams others past it. The kernels "forward" and "queries" keep queries, and
"keys" keeps keys. "few" is the backward pass in one kernel, for when one block holds all the queries.
"""

from typing import NamedTuple

from torch import Tensor

from lecture_code.kernels.parts.tiling import Card, Tile, card_of, dot_side
from lecture_code.kernels.support import cdiv, next_power_of_2

CACHED_BYTES = 2**24  # The heads that run together read at most this much, over and over, from the L2 cache.
MOST_KEY_SPLITS = 256
LONG_LOOP = 512  # So many streamed rows repay the slower start of a large program.


class AttentionStep(NamedTuple):
    kept: int
    streamed: int
    warps: int
    stages: int
    tma: bool = False


class AttentionTiling(NamedTuple):
    block_m: int  # Queries,
    block_n: int  # and keys.
    blocks: int  # How many a head has of the kind that is kept,
    splits: int  # and how many programs share the keys of each.
    together: int  # How many heads run side by side.
    tma: bool
    sums_apart: bool  # The gradients of k and of v get a launch each.
    float64: bool
    options: dict[str, int]


def has_float64_cores(card: Card) -> bool:
    return card.shared_bytes >= 163 * 1024  # The large cards, from the A100 on.


def has_few_queries(q: Tensor) -> bool:
    most = 64 if card_of(q).is_hopper and q.itemsize == 2 and q.shape[3] <= 128 else 16
    return 0 < q.shape[2] <= most


def attention_step(kernel: str, q: Tensor, others: int, tma: bool, long: bool) -> AttentionStep:
    """For many queries. Registers bound what is kept, and shared memory what is streamed.

    Programs of 4 warps are best where two fit on an SM, for one multiplies while the other does its softmax. A wide
    head in a `long` loop takes 8 warps instead, which share what is streamed, and TMA, which needs no registers.
    """
    card, head_dim = card_of(q), q.shape[3]
    by_width = (head_dim > 64) + (head_dim > 128)
    if q.itemsize == 4 and has_float64_cores(card):
        if kernel == "forward":
            return AttentionStep(*[(32, 32, 2, 2), (16, 64, 4, 2), (16, 32, 4, 2)][by_width])
        if head_dim <= 128:
            return AttentionStep(32, 32, 4, 2)
        return AttentionStep(16, 32, 4, 1) if kernel == "keys" else AttentionStep(32, 32, 8, 1)
    if q.itemsize == 4 or card.shared_bytes < 99 * 1024:  # These fit in 64 KB,
        return AttentionStep(*[(32, 32, 4, 2), (16, 16, 4, 2), (8, 16, 4, 1)][by_width])
    if not card.is_hopper:  # and these in 99 KB.
        return AttentionStep(*[(64, 64, 4, 2), (64, 32, 4, 2), (32, 16, 4, 2)][by_width])

    if kernel == "few":
        return AttentionStep(64, 64, 4, 2)
    if head_dim <= 96:
        return AttentionStep(64, 32 if kernel == "keys" else 64, 4, 3)
    if head_dim <= 128:
        if kernel == "queries":
            return AttentionStep(128, 64, 8, 3, tma) if long else AttentionStep(64, 32, 4, 3)
        if kernel == "keys":
            return AttentionStep(64, 64, 4, 2, True) if tma else AttentionStep(64, 32, 4, 3)
        # With short steps three programs fit, and one's start hides behind the others' loops.
        return AttentionStep(64, 32 if tma and others < 2 * LONG_LOOP else 64, 4, 3, tma)
    if head_dim <= 192:
        if kernel == "keys" and head_dim <= 160:
            return AttentionStep(64, 32, 4, 3)
        if long:
            return AttentionStep(128, 64 if kernel == "forward" else 32, 8, 3)
        return AttentionStep(64, {"forward": 32, "queries": 64, "keys": 16}[kernel], 4, 3)
    if kernel == "forward":
        return AttentionStep(128, 64, 8, 2) if long and not tma else AttentionStep(64, 32, 4, 3, tma)
    if long and tma:
        return AttentionStep(128, 32, 8, 3, True)
    return AttentionStep(64, 64, 8 if kernel == "keys" else 4, 2, tma)


def decoding_step(kernel: str, q: Tensor, alone: bool) -> AttentionStep:
    """For up to 16 queries, where all the time goes in reading k and v.

    Many small programs do that best, unless each is `alone` on its SM.
    """
    card, head_dim = card_of(q), q.shape[3]
    if not has_float64_cores(card):
        step = attention_step(kernel, q, 0, tma=False, long=False)
        return step._replace(kept=16 if kernel == "few" else min(step.kept, 16))
    if q.itemsize == 4:
        return AttentionStep(16, (64 if kernel == "forward" else 32) // (1 if head_dim <= 128 else 2), 4, 2)
    if kernel == "few":
        return AttentionStep(16, 32, 2, 2) if head_dim <= 128 else AttentionStep(16, 32, 4, 3)
    streamed = 64 if head_dim <= 64 else 32
    return AttentionStep(16, 2 * streamed, 4, 3) if alone else AttentionStep(16, streamed, 2, 3)


def key_splits(kernel: str, q: Tensor, keys: int, programs: int) -> int:
    """Enough to fill the card. But a merge is one more launch, which takes as long as `worth` keys do."""
    per_sm = 1 if q.shape[2] > 16 and q.shape[3] > 128 else 4 if kernel == "few" and q.shape[2] <= 16 else 2
    worth = 128 if q.itemsize == 4 else {"forward": 512, "queries": 256, "few": 128}[kernel]
    splits = max(min(per_sm * card_of(q).sms // max(programs, 1), 2 * keys // worth, MOST_KEY_SPLITS), 1)
    return splits if keys - keys // splits >= worth else 1


def attention_tiling(
    kernel: str, q: Tensor, k: Tensor, *, tma: bool = False, dropout: bool = False, masked: bool = False,
    sequences: int | None = None,
) -> AttentionTiling:  # fmt: skip
    """`tma` says that the tensors could be described, `masked` that there is padding or a window, and `sequences` that
    so many are packed.
    """
    (batch, heads, queries, head_dim), keys, card = q.shape, k.shape[2], card_of(q)
    rows, others = (keys, queries) if kernel == "keys" else (queries, keys)
    may_split = (
        (kernel == "forward" if masked else kernel != "keys") and sequences is None and not card.interpreted
    )
    fills = rows > 64 and card.is_filled_by(batch * heads * cdiv(rows, 128))
    long = fills and others // (sequences or 1) >= LONG_LOOP
    lean = kernel == "forward" and card.is_hopper and head_dim <= 96 and not (dropout or masked)
    if card.interpreted:
        step = AttentionStep(dot_side(rows // (sequences or 1), 512), dot_side(others, 512), 4, 1)
    elif may_split and queries <= 16:
        alone = batch * heads <= card.sms and key_splits(kernel, q, keys, batch * heads) == 1
        step = decoding_step(kernel, q, alone)
    else:
        # Describing tensors costs the host time, which a small problem repays only if its head is the widest.
        tma &= not masked and (head_dim > 192 or card.is_filled_by(batch * heads * cdiv(rows, 64)))
        step = attention_step(kernel, q, others, tma, long)
        if lean and long and head_dim > 64 and q.itemsize == 2 and sequences is None:
            # Shared memory holds only two programs. If there are rows enough, each is made twice as tall.
            step = AttentionStep(128, 64, 8, 3) if card.is_filled_by(batch * heads * rows // 192) else step
        if sequences and (enough := dot_side(rows // sequences)) < step.kept:
            step = step._replace(kept=enough, warps=4)

    blocks = cdiv(rows, step.kept) if sequences is None else rows // step.kept + sequences
    splits = key_splits(kernel, q, keys, batch * heads * blocks) if may_split and not long else 1
    if splits > 1:  # Each takes whole steps, which may leave none for the last ones.
        splits = cdiv(keys, cdiv(keys, splits * step.streamed) * step.streamed)
    together = batch * heads
    if blocks > 1:
        # A quarter of what fits is quicker still, but with under a dozen heads a long block ends alone.
        fitting = max(CACHED_BYTES // max(2 * others * head_dim * q.itemsize, 1), 1)
        together = min(max(fitting // 4, 12), fitting, together)
    options = {"num_warps": step.warps, "num_stages": step.stages}
    if lean and step.kept == (64 if head_dim <= 64 else 128):
        options["maxnreg"] = 128  # Then 16 warps share an SM.
    sums_apart = kernel == "keys" and step.kept * head_dim > 128 * 192  # Both would not fit in the registers.
    block_m, block_n = (step.streamed, step.kept) if kernel == "keys" else (step.kept, step.streamed)
    return AttentionTiling(
        block_m, block_n, blocks, splits, together, step.tma, sums_apart,
        q.itemsize == 4 and has_float64_cores(card), options,
    )  # fmt: skip


def merge_tile(splits: int, head_dim: int) -> Tile:
    """For merging one query's [splits, head_dim] in one step."""
    rows = max(next_power_of_2(splits), 8)
    cols = min(next_power_of_2(head_dim), 2048 // rows)
    return Tile(rows, cols, 4 if rows * cols > 1024 else 1, 1, cdiv(head_dim, cols))
