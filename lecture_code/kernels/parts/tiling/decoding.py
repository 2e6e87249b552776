"""Tiles of a decoding step's attention and sampling. A CUDA graph replays both, so none follows from a length."""

from typing import NamedTuple

from torch import Tensor

from lecture_code.kernels.parts.tiling import Tile, card_of, dot_side
from lecture_code.kernels.parts.tiling.attention import has_float64_cores
from lecture_code.kernels.support import cdiv, next_power_of_2

PAGED = {
    "programs_per_sm": 4,  # So many are resident together, and one's loads overlap another's softmax.
    "most_splits": 32,
    "least_share": 256,  # With fewer keys than this, a program's part would not repay the merge.
    "tile_bytes": 8192,  # Of keys, at each step.
    "warps": 4,
    "stages": 5,  # The table's entries take two of them, and the keys and values that they point to two more.
    "one_step_row_bytes": 128,  # With keys this short, a least share fits the registers.
    "merged": 4096,  # How many numbers the merge loads at each step.
}
SAMPLING = {
    "least_chunk": 1024,
    "largest_chunk": 4096,  # Unless a row would then have too many.
    "most_chunks": 128,  # Each program of the search reads the tallies of all its row's chunks.
    "shared_tile": 256,  # Short rows share a program up to so many logits.
    "per_thread": 16,
    "radix_bits": 4,  # A further bit doubles the work of a pass.
}


class PagedTiling(NamedTuple):
    tiles: int  # Of query heads, in the whole batch.
    splits: int  # The most programs that share a tile's keys.
    least_share: int
    constants: dict[str, int]


def paged_tiling(q: Tensor, k_cache: Tensor, v_cache: Tensor, most_keys: int) -> PagedTiling:
    card, (batch, heads, head_dim), kv_heads = card_of(q), q.shape, k_cache.shape[1]
    group, block_d, itemsize = heads // kv_heads, dot_side(head_dim), max(k_cache.itemsize, v_cache.itemsize)
    if card.interpreted:
        block_h, block_n, least_share = dot_side(group, 1024), dot_side(most_keys, 512), 2048
    else:
        block_h = dot_side(group, 32 if block_d * itemsize <= 512 else 16)
        block_n = dot_side(PAGED["tile_bytes"] // (block_d * itemsize), 128)
        least_share = PAGED["least_share"]
    tiles = batch * kv_heads * cdiv(group, block_h)
    room = PAGED["programs_per_sm"] * card.sms // tiles
    splits = max(min(room, cdiv(most_keys, least_share), PAGED["most_splits"]), 1)
    rows = min(next_power_of_2(group), block_h)
    warps, stages = PAGED["warps"], PAGED["stages"] if card.shared_bytes >= 99 * 1024 else 1
    is_short = itemsize == 2 and block_h == 16 and block_d * itemsize <= PAGED["one_step_row_bytes"]
    if card.is_hopper and is_short and most_keys <= splits * least_share and tiles * splits <= 2 * card.sms:
        # So few programs wait for latency, and not for bandwidth. Each then takes its whole share in one step.
        block_n, stages = dot_side(most_keys, least_share), 1
        warps = 8 if block_n >= 256 and tiles * splits <= card.sms else 4
    constants = {
        "BLOCK_H": block_h, "BLOCK_N": block_n, "BLOCK_D": block_d, "ROWS": rows,
        "BLOCK_SPLITS": max(min(PAGED["merged"] // (rows * block_d), PAGED["most_splits"]), 1),
        "FLOAT64": q.itemsize == 4 and has_float64_cores(card),
        "num_warps": warps, "num_stages": stages,
    }  # fmt: skip
    return PagedTiling(tiles, splits, least_share, constants)


def sampling_tile(logits: Tensor) -> Tile:
    """A row is cut into chunks: small ones while the card has idle SMs."""
    card, (rows, vocabulary) = card_of(logits), logits.shape
    if card.interpreted:
        elements = 2**16
    else:
        filling = next_power_of_2(rows * vocabulary // (4 * card.sms))
        elements = min(max(filling, SAMPLING["least_chunk"]), SAMPLING["largest_chunk"])
        elements = max(elements, next_power_of_2(cdiv(vocabulary, SAMPLING["most_chunks"])))
    cols = min(max(next_power_of_2(vocabulary), 32), elements)
    shared = elements if card.interpreted else SAMPLING["shared_tile"]
    block_rows = min(max(shared // cols, 1), next_power_of_2(rows))
    warps = max(block_rows * cols // (32 * SAMPLING["per_thread"]), 4)
    return Tile(block_rows, cols, min(warps, 16), cdiv(rows, block_rows), cdiv(vocabulary, cols))
