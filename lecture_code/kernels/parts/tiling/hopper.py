"""Tiles of the warp-specialised attention kernels, and when they are the quicker."""

from typing import NamedTuple

from torch import Tensor

from lecture_code.kernels.parts.tiling import card_of
from lecture_code.kernels.support import cdiv, next_power_of_2

# By the padded head dimension. For each kernel: the streamed rows of a tile, and the stages of the two rings.
RINGS = {
    64: {"forward": (128, 8, 2), "queries": (128, 8, 2), "keys": (64, 8, 2)},
    128: {"forward": (128, 5, 1), "queries": (128, 4, 1), "keys": (64, 4, 2)},
}
LEAST_HEAD_DIM = {64: 40, 128: 104}  # Below it, the other kernels gain more by padding less.
LEAST_STREAMED = {False: 192, True: 640}  # By `causal`. A shorter job is mostly its start and its end.
LEAST_USE = 0.75  # Of the programs' rows. The rest idle in a ragged block, or in the last wave.


class HopperTiling(NamedTuple):
    programs: int
    streamed: int
    stages: int  # Of the ring of streamed tiles,
    kept_stages: int  # and for how many jobs there is room for the kept ones.


def hopper_tiling(kernel: str, q: Tensor, k: Tensor, causal: bool) -> HopperTiling | None:
    (batch, heads, queries, head_dim), keys, card = q.shape, k.shape[2], card_of(q)
    rows, others = (keys, queries) if kernel == "keys" else (queries, keys)
    width = next_power_of_2(head_dim)
    if not (card.is_hopper and q.itemsize == 2 and width in RINGS):
        return None
    at_once = 2 if causal else 1  # So many jobs are dealt out together.
    shares = cdiv(batch * heads * cdiv(rows, 128), at_once)
    room = cdiv(shares, card.sms) * card.sms * at_once * 128
    pays = head_dim >= LEAST_HEAD_DIM[width] and others >= LEAST_STREAMED[causal]
    fits_32_bits = room <= 2**30 and room * others <= 2**42 * card.sms  # Of its rows, and of a ring's tiles.
    if not (pays and fits_32_bits and batch * heads * rows >= LEAST_USE * room):
        return None
    return HopperTiling(min(shares, card.sms), *RINGS[width][kernel])
