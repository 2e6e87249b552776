"""Tiles of a decoding step's products, where a program takes a few rows of the weight and all of K."""

from typing import Any, NamedTuple

from torch import Tensor

from lecture_code.kernels.parts.early_launch import early_options
from lecture_code.kernels.parts.operands import uses_tf32
from lecture_code.kernels.parts.tiling import Card, card_of, dot_side
from lecture_code.kernels.support import cdiv, next_power_of_2

ONE_TOKEN = {
    "step_bytes": 2048,  # Of a row.
    "long_row_bytes": 16384,  # Such a row takes steps of twice that, with twice the warps.
    "most_warps": 8,
    "programs_per_sm": 4,
    "plenty_rows_per_sm": 128,  # With about so many, a program takes the most rows.
}
FEW_TOKENS = {"step_bytes": 512, "least_rows": 32, "most_rows": 64, "programs_per_sm": 2, "stages": 4}


class MatvecTiling(NamedTuple):
    down: int  # Tiles of tokens.
    rows: int  # Of a weight in a program, or pairs of them.
    constants: dict[str, Any]


def _rows_to_fill(card: Card, N: int, per_sm: int, least: int, most: int) -> int:
    return max(min(next_power_of_2(cdiv(N, per_sm * card.sms)), most), least)


def _one_token_rows(card: Card, N: int, usual: int, most: int) -> int:
    """A program's rows share its work on x. But all wait for the slowest, so many rows pay only with many programs."""
    return max(
        _rows_to_fill(card, N, ONE_TOKEN["programs_per_sm"], 1, usual),
        _rows_to_fill(card, N, ONE_TOKEN["plenty_rows_per_sm"] // most, 1, most),
    )


def matvec_tiling(x: Tensor, N: int, chunk_size: int | None, paired: bool, early: bool) -> MatvecTiling:
    """N counts the rows of all the weights. `chunk_size` is a quantised weight's."""
    card, (M, K), sets, stages = card_of(x), x.shape, 2 if paired else 1, 1
    m = 1 if M == 1 else 16
    if card.interpreted:
        k, warps = min(max(next_power_of_2(K), 32), 2048), 4
        rows = sets * dot_side(cdiv(N, sets), min(2**20 // k, 2**14))
        m = 1 if M == 1 else dot_side(M, 2**20 // max(k, rows, 128))  # A tile has at most 2²⁰ elements.
    elif M > 1:
        k, warps = max(dot_side(K, FEW_TOKENS["step_bytes"] // x.itemsize), 32), 4
        # Each program reads all of x, so it takes many rows. Unpacking them takes registers, though.
        most = FEW_TOKENS["least_rows" if chunk_size else "most_rows"]
        rows = _rows_to_fill(card, N, FEW_TOKENS["programs_per_sm"], FEW_TOKENS["least_rows"], most)
        stages = FEW_TOKENS["stages"] if card.shared_bytes >= 163 * 1024 else 2
        k = k if x.itemsize == 2 and card.arch != 75 else 32  # Or the operands would not fit the registers.
    elif chunk_size:
        needed = cdiv(K, 32 * chunk_size)  # A thread takes one chunk of every row.
        warps = min(needed & -needed, ONE_TOKEN["most_warps"])  # It divides that, so no warp idles in a step.
        k, rows = 32 * warps * chunk_size, max(_one_token_rows(card, N, 4, 16), sets)
    else:
        step_bytes = ONE_TOKEN["step_bytes"] * (2 if K * x.itemsize >= ONE_TOKEN["long_row_bytes"] else 1)
        k = max(min(next_power_of_2(K), step_bytes // x.itemsize), 256)
        warps = k * x.itemsize // 512  # Each thread loads 16 bytes of every row.
        rows = max(_one_token_rows(card, N, 8 if warps < 4 else 4, 8), sets)
    constants = {
        "BLOCK_M": m, "BLOCK_N": rows // sets, "BLOCK_K": k,
        "PRECISION": "tf32" if x.itemsize == 4 and uses_tf32(x) else "ieee",
        "num_warps": warps, "num_stages": stages,
    }  # fmt: skip
    # With several tokens, a program that waited would keep shared memory from the launch that it waits for.
    return MatvecTiling(cdiv(M, m), rows // sets, constants | early_options(x, early and M == 1))
