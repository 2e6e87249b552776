"""Tiles for several LoRA layers in one launch."""

from typing import Any

from torch import Tensor

from lecture_code.kernels.parts.tiling import card_of, dot_side
from lecture_code.kernels.parts.tiling.matmul import (
    Gemm,
    Tiling,
    adapted_tiling,
    cublas_pays,
    few_tokens_tiling,
    matmul_tiling,
    thin_tiling,
)
from lecture_code.kernels.support import cdiv

MOST_SWIGLU_RANK = 64  # Its backward pass keeps three accumulators of this width in registers.
SHORT_NS = 15_000  # Of arithmetic.


def stacking_pays(x: Tensor) -> bool:
    card = card_of(x)
    return card.interpreted or x.nbytes >= 100_000 * card.sms


def cublas_takes_low(gemm: Gemm) -> bool:
    """Splitting float32 for the tensor cores is slow where each number has a load of its own, and the rank is high."""
    return gemm.precision == "bf16x6" and gemm.vector_bytes < 16 and gemm.N > 32 and gemm.ns >= 5000


def thin_tilings(gemms: list[Gemm], plain_rows: bool) -> list[Tiling]:
    """Thin products that share a launch. All are split alike, as if they were one product."""
    longest = max(gemms, key=lambda gemm: gemm.K)
    if plain_rows and all(gemm.vector_bytes == 16 for gemm in gemms):
        side_by_side = longest._replace(N=sum(dot_side(gemm.N) for gemm in gemms))
        if short := few_tokens_tiling(side_by_side):
            return [short._replace(tiles=gemm.tiles(short.m, short.n)) for gemm in gemms]
    tilings = [thin_tiling(gemm) for gemm in gemms]
    rows = sum(tiling.tiles * tiling.m * gemm.K for gemm, tiling in zip(gemms, tilings, strict=True))
    parts = thin_tiling(longest._replace(M=rows // max(longest.K, 1))).parts
    return [tiling._replace(parts=parts, stages=min(each.stages for each in tilings)) for tiling in tilings]


# In the next three, N is the width of all the outputs, and K that of all the inputs.


def tma_layers_tiling(gemm: Gemm, rank: int, masked: bool) -> Tiling | None:
    """On a Hopper card, unless cuBLAS is the quicker, or the descriptions would cost the host more than they gain."""
    if not gemm.card.is_hopper or gemm.precision != "half" or gemm.M < 64 or gemm.ns < SHORT_NS:
        return None
    tiling = adapted_tiling(gemm := gemm._replace(tma=True), rank, masked)
    # Beside so long a K, one more pass over the output costs less than cuBLAS gains.
    long = gemm.K >= 8192 and tiling.n == 256
    return None if tiling.parts > 1 or long or cublas_pays(gemm, tiling) else tiling


def fuses_base_product(gemm: Gemm) -> bool:
    """Whether x Wᵀ joins the adapters' launch. Otherwise cuBLAS adds it afterwards, which moves the output thrice."""
    if gemm.card.interpreted:
        return True
    if gemm.precision != "half" or gemm.vector_bytes < 16:
        return False
    return (gemm.K <= 512 or gemm.ns < SHORT_NS) and matmul_tiling(gemm).parts == 1


def layers_tiling(gemm: Gemm, fused: bool) -> Tiling:
    if fused or gemm.card.interpreted:
        return matmul_tiling(gemm, largest=128 * 128, split=False)
    m, n = (
        dot_side(gemm.M, 64),
        128 if gemm.itemsize == 2 and gemm.card.is_filled_by(gemm.tiles(64, 128)) else 64,
    )
    return Tiling(m, n, 32, 4, 1, gemm.tiles(m, n), 1, gemm.K, gemm.precision)


def lora_swiglu_tiling(gate: Tensor, rank: int, backward: bool) -> tuple[int, int, dict[str, Any]]:
    """The strips of the tensor, how many programs share each, and the constants.

    Forward, a strip is a block of tokens. Backward it is a block of columns, since the gradients sum over tokens.
    """
    (tokens, cols), card = gate.shape, card_of(gate)
    kept, streamed = (cols, tokens) if backward else (tokens, cols)
    if card.interpreted:
        side, step, stages = dot_side(kept, 512), dot_side(streamed, 512), 1
    elif gate.itemsize == 4 or card.shared_bytes <= 64 * 1024:
        side, step, stages = 32, 16, 2
    else:  # Two programs share an SM.
        side, step, stages = (
            (64, 32, 4 if rank <= 32 else 3) if backward else (64, 64, 3 if rank <= 32 else 2)
        )
        stages = stages if card.shared_bytes > 99 * 1024 else 2
    strips = cdiv(kept, side)
    parts = max(min(2 * card.sms // max(strips, 1), streamed // (2 * step)), 1)
    m, n = (step, side) if backward else (side, step)
    return (
        strips,
        parts,
        {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_RANK": dot_side(rank), "STAGES": stages, "num_warps": 4},
    )
