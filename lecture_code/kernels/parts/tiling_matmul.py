"""Tiles of a GEMM."""

from typing import NamedTuple

import torch
from torch import Tensor

from lecture_code.kernels.parts.tiling import card_of, dot_side
from lecture_code.kernels.support import cdiv


class Tiling(NamedTuple):
    programs: int
    blocks: tuple[int, int, int]
    options: dict[str, int]

    @property
    def constants(self) -> dict[str, int]:
        return dict(zip(("BLOCK_ROWS", "BLOCK_COLS", "BLOCK_DEPTH"), self.blocks, strict=True)) | self.options


def matmul_tiling(
    like: Tensor, rows: int, cols: int, depth: int, copies: int = 1, widest: int = 256
) -> Tiling:
    """The largest tile that fits the card and still fills it, when `copies` programs share each tile."""
    card = card_of(like)
    if card.interpreted:
        choices = [(512, 512, 512, 4)]
    elif like.dtype == torch.float32:  # It has no tensor cores to feed.
        choices = [(32, 64, 16, 4)]
    else:  # Shared memory holds three steps of both operands: two load while the third is multiplied.
        choices = [(128, 256, 64, 8), (128, 128, 64, 4), (64, 64, 64, 4)]
        choices = [
            (m, n, k, warps)
            for m, n, k, warps in choices
            if 3 * 2 * (m + n) * k <= card.shared_bytes and n <= widest
        ]
    for most_rows, most_cols, most_depth, warps in choices:
        blocks = dot_side(rows, most_rows), dot_side(cols, most_cols), dot_side(depth, most_depth)
        programs = cdiv(rows, blocks[0]) * cdiv(cols, blocks[1])
        options = {"num_warps": warps, "num_stages": 3}
        if card.is_filled_by(programs * copies):
            break
    return Tiling(programs, blocks, options)


def depth_per_part(like: Tensor, tiles: int, depth: int) -> int:
    """How much of a long sum one program takes, when the output's tiles are too few to fill the card."""
    card = card_of(like)
    parts = (
        1
        if card.is_filled_by(tiles) or card.interpreted
        else cdiv(2 * (card.sms - card.sms // 32), max(tiles, 1))
    )
    return max(cdiv(depth, 512 * parts), 1) * 512
