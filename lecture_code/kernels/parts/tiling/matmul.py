"""Tiles of a GEMM, [M, K] @ [K, N]."""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from lecture_code.kernels.parts.tiling import Card, block_for, card_of, dot_side
from lecture_code.kernels.support import cdiv, next_power_of_2

GEMM_TILES = [(m, n) for m in (16, 32, 64) for n in (16, 32, 64)] + [
    (64, 128),
    (128, 64),
    (128, 128),
    (128, 256),
]
MULTIPLY_ADDS_PER_NS = {"half": 3200, "tf32": 1600, "bf16x6": 260, "ieee": 50}  # By one SM of an H100.
TMA_FROM_NS = {"half": 2000, "tf32": 50}
LONG_K = 2048


class Gemm(NamedTuple):
    """A product, as far as the choice of its tiles goes."""

    card: Card
    M: int
    N: int
    K: int
    precision: str  # "half" for 16 bits, or how float32 is multiplied.
    vector_bytes: int = 16  # The widest load that both operands allow.
    tma: bool = False

    @property
    def itemsize(self) -> int:
        return 2 if self.precision == "half" else 4

    @property
    def ns(self) -> int:
        """How long its arithmetic alone would take on the whole card."""
        return self.M * self.N * self.K // (self.card.sms * MULTIPLY_ADDS_PER_NS[self.precision])

    @property
    def through_registers(self) -> bool:
        """Whether threads must split, round or gather the operands, on their way to the tensor cores."""
        return self.vector_bytes < 16 or not (self.precision == "half" or self.tma)

    def tiles(self, m: int, n: int) -> int:
        return cdiv(self.M, m) * cdiv(self.N, n)


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    tiles: int
    parts: int  # Of split-K,
    span: int  # and how much of K each takes.
    precision: str
    per_sm: int = 1  # How many programs an SM has room for, at least.

    @property
    def programs(self) -> int:
        return self.tiles * self.parts

    @property
    def constants(self) -> dict[str, Any]:
        blocks = {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k, "PRECISION": self.precision}
        return blocks | {"num_warps": self.warps, "num_stages": self.stages}


def _gemm_tiling(gemm: Gemm, m: int, n: int, k: int, warps: int, stages: int, parts: int = 1) -> Tiling:
    k = dot_side(gemm.K, k)
    span = k * max(cdiv(gemm.K, k * max(parts, 1)), 2)
    return Tiling(m, n, k, warps, stages, gemm.tiles(m, n), max(cdiv(gemm.K, span), 1), span, gemm.precision)


def _pipelined(gemm: Gemm, m: int, n: int, parts: int, rank: int = 0, staged: int = 0) -> Tiling | None:
    """A tile's BLOCK_K, warps and stages, if it fits the registers and the shared memory."""
    lines = m + n + rank  # A step loads so many rows and columns.
    area, parts = m * (n + rank), min(parts, max(gemm.K // 128, 1))
    if area > 128 * (128 if gemm.through_registers else 256):
        return None
    waves = cdiv(gemm.tiles(m, n) * parts, gemm.card.sms)
    # Of three large tiles on an SM, the last would run alone anyway, and with half of the shared memory.
    odd_one_out = waves == 3 and m * n == 128 * 128 and gemm.tma and gemm.K >= 512
    alone = waves <= 1 or m * n > 128 * 128 or odd_one_out
    large = area * (gemm.itemsize // 2 if gemm.vector_bytes < 16 else 1) >= 128 * 128  # For 4 warps.
    if gemm.through_registers:  # They hold only a short step. In float32, a long one would also round more.
        elements = (16384 if gemm.vector_bytes < 16 else 24576) // gemm.itemsize // lines
        k = dot_side(max(elements // 2 + 1, 32), {"bf16x6": 64, "ieee": 16}.get(gemm.precision, 256))
        most_stages = 3 if large else 4
    else:  # Alone, a program hides the latency of its loads with long steps. Others hide it for one another.
        line_bytes = 512 if alone and lines <= 48 else 256 if lines <= (192 if alone else 96) else 128
        k, most_stages = line_bytes // gemm.itemsize, 5 if lines > 48 else 4
    stage_bytes = lines * dot_side(gemm.K, k) * gemm.itemsize
    least_stages = 2 if gemm.K * gemm.itemsize <= 512 or gemm.card.shared_bytes <= 64 * 1024 else 3
    for per_sm in (1,) if alone else (2, 1):
        room = gemm.card.shared_bytes // per_sm - 1024 - 4 * rank * n - (m * n * staged if parts == 1 else 0)
        # What went through the registers needs a stage of its own to come back to.
        stages = min(room // stage_bytes - gemm.through_registers, most_stages)
        if stages >= least_stages:
            if gemm.vector_bytes < 16:  # A stage past the end of K would still work out all its addresses.
                stages = min(stages, max(cdiv(gemm.K, k), 2))
            warps = 8 if large and (gemm.through_registers or rank or per_sm == 1) else 4
            return _gemm_tiling(gemm, m, n, k, warps, stages, parts)._replace(per_sm=per_sm)
    return None


def _estimate_ns(gemm: Gemm, tiling: Tiling, rank: int) -> float:
    """How long the busiest SM works. The rates were fitted on an H100, and only have to rank the tilings."""
    m, n, k = tiling.m, tiling.n + rank, tiling.k
    loading = (m + n) * k * gemm.itemsize / 120
    slowdown = 1 if m >= 64 else 2.5  # Hopper's quick instruction, wgmma, takes 64 rows.
    multiplying = slowdown * m * n * k / MULTIPLY_ADDS_PER_NS[gemm.precision]
    step = 50 + (max(loading, multiplying) if gemm.precision == "half" or gemm.tma else loading + multiplying)
    waves: float = cdiv(tiling.programs, gemm.card.sms)
    if gemm.vector_bytes < 16:  # Such loads mostly wait, so further programs on the SM come cheap.
        waves, step = waves + 1.7, 2 * step
    elif tiling.warps == 4 and (gemm.through_registers or m < 64):  # So do these, if less.
        waves += 0.3
    program = 150 + cdiv(min(tiling.span, gemm.K), k) * step + m * n / 15
    finishing = 1100 + tiling.parts * gemm.M * gemm.N / (1.7 * gemm.card.sms) if tiling.parts > 1 else 0
    return waves * program + finishing


@functools.lru_cache(maxsize=4096)
def matmul_tiling(
    gemm: Gemm, *, rank: int = 0, staged: int = 0, largest: int = 128 * 256, split: bool = True
) -> Tiling:
    """The quickest by estimate. Large tiles load the fewest bytes; small ones and split-K leave fewer SMs idle.

    An adapter's `rank` widens the tile. `staged` bytes for each element of the output pass through shared memory.
    """
    if gemm.card.interpreted:
        return _gemm_tiling(gemm, dot_side(gemm.M, 512), dot_side(gemm.N, 512), 512, 4, 3)
    if gemm.K * gemm.itemsize <= 2048 and gemm.N * gemm.itemsize % 16:
        largest = 64 * 128  # Misaligned stores need an address for each element, which would spill.
    elif gemm.K * gemm.itemsize <= 1024 or rank:
        largest = min(largest, 128 * 128)  # It is mostly epilogue, which programs that share an SM hide.
    shares = (1, 2, 4) if gemm.through_registers else (1, 2)  # Programs an SM, under split-K.
    # Each warp rounds or splits all of a tile of few rows, which only a wide tile repays.
    repeats = gemm.itemsize == 4 and gemm.vector_bytes < 16 and gemm.M <= 16
    narrowest = 64 if repeats and gemm.card.is_filled_by(gemm.tiles(16, 64)) else 16
    tilings = [
        tiling
        for m, n in GEMM_TILES
        if m * n <= largest and n >= narrowest and m < 4 * max(gemm.M, 8) and n < 4 * max(gemm.N, 8)
        for parts in {1, *(max(each * gemm.card.sms // max(gemm.tiles(m, n), 1), 1) for each in shares)}
        if (split or parts == 1) and (tiling := _pipelined(gemm, m, n, parts, rank, staged))
    ]
    smallest = _gemm_tiling(gemm, 16, 16, 16, 4, 2)  # For a card on which no full step fits.
    return min(tilings, key=lambda tiling: _estimate_ns(gemm, tiling, rank), default=smallest)


def gemv_tiling(gemm: Gemm) -> Tiling | None:
    """For one row, a program reads a few whole rows of the weight, unless that would leave most SMs idle."""
    if gemm.M != 1 or gemm.card.interpreted:
        return None
    sms = gemm.card.sms
    k = dot_side(gemm.K, 2048 if 16 * sms >= gemm.N else 512)
    if (
        64 * sms <= gemm.N
    ):  # Other programs hide a step's wait, so steps are short, and the last one wastes little.
        k = min(k, max(next_power_of_2(gemm.K) // 8, 128))
    if max(2 * k, 2048 * gemm.N // sms) >= gemm.K:
        n = min(4096 // k, next_power_of_2(gemm.N // (2 * sms)), 16 if k >= 128 else 256)
        return _gemm_tiling(gemm, 1, max(n, 2), k, 4, 1)
    # The tensor cores' split-K is as good, if it can load in the background.
    return (
        _gemm_tiling(gemm, 1, 4, 1024, 4, 1, 8 * sms // cdiv(gemm.N, 4)) if gemm.vector_bytes < 16 else None
    )


def thin_tiling(gemm: Gemm) -> Tiling:
    """N is an adapter's rank, so this only streams the wide operand. It is split where that repays a launch."""
    if gemm.card.interpreted:
        return matmul_tiling(gemm)
    n, small_card = dot_side(gemm.N, 64), gemm.card.shared_bytes <= 64 * 1024
    tiles, stages = max(gemm.tiles(64, n), 1), 3 if small_card else 4
    if gemm.through_registers:
        k = 16 if gemm.precision == "ieee" else 128 // gemm.itemsize
        return _gemm_tiling(gemm, 64, n, k, 4, stages, 4 * gemm.card.sms // tiles if gemm.K > 256 else 1)
    whole = gemm.K <= 1024 or (n <= 32 and gemm.card.is_filled_by(tiles))
    k = 128 if n <= 32 and not small_card else 64
    return _gemm_tiling(gemm, 64, n, k, 4, stages, 1 if whole else 2 * gemm.card.sms // tiles)


def few_tokens_tiling(gemm: Gemm) -> Tiling | None:
    """For a thin product along rows that lie in one piece. The smallest tiles share it out without split-K's launch."""
    card = gemm.card
    suits = gemm.precision == "half" and gemm.vector_bytes == 16 and card.shared_bytes >= 163 * 1024
    if card.interpreted or not suits or not 256 < gemm.K <= 2048 or gemm.tiles(16, 16) > card.sms:
        return None
    return _gemm_tiling(gemm, 16, 16, 512, 2, 3)


def adapter_gradients_tiling(gemm: Gemm, masked: bool) -> Tiling:
    """Under dropout A's programs also hash, and last longer than B's. Many short ones share that out among the SMs."""
    tiling = thin_tiling(gemm)
    if not masked or gemm.card.interpreted or gemm.through_registers:
        return tiling
    parts = min(4 * gemm.card.sms // max(tiling.tiles, 1), gemm.K // 512)
    return _gemm_tiling(gemm, tiling.m, tiling.n, tiling.k, 4, 3, parts) if parts > tiling.parts else tiling


def small_lora_tiling(gemm: Gemm, rank: int) -> Tiling:
    """Every warp splits all of a float32 tile of few rows into bfloat16 terms. A lone warp does that only once."""
    few_rows = gemm.precision == "bf16x6" and gemm.M <= 16 and gemm.vector_bytes == 16 and rank <= 32
    parts = min(8 * gemm.card.sms // max(gemm.tiles(16, 32), 1), gemm.K // 64)
    if few_rows and gemm.card.is_filled_by(gemm.tiles(16, 32) * max(parts, 1) // 4):
        return _gemm_tiling(gemm, 16, 32, 32, 1, 3, parts)
    return matmul_tiling(gemm, rank=dot_side(rank))


def adapted_tiling(gemm: Gemm, rank: int, masked: bool) -> Tiling:
    """LoRA's large product is not persistent. Unless K is long, programs that share an SM fill each other's pauses."""
    long = gemm.K * gemm.itemsize >= 4096
    tiling = matmul_tiling(
        gemm, staged=2 if long and rank * gemm.itemsize > 64 else 0, largest=128 * (256 if long else 128)
    )
    if gemm.tma and not long and tiling.m * tiling.n == 128 * 128 and tiling.tiles > gemm.card.sms:
        if 2 * tiling.tiles <= 3 * gemm.card.sms:  # Most SMs would have no second program.
            return _gemm_tiling(gemm, 128, 64, tiling.k, 4, 3)
        return tiling._replace(warps=8, stages=3) if masked else tiling._replace(warps=4, stages=2)
    return tiling


def input_gradient_tiling(gemm: Gemm) -> Tiling:
    """Its epilogue holds a tile of x too, so the widest tile would spill. With a short K, it is nearly all epilogue."""
    tiling = matmul_tiling(gemm, largest=128 * 128, split=False)
    if gemm.K <= 64 and tiling.m == tiling.n == 128 and not gemm.card.interpreted:
        return _gemm_tiling(gemm, 128, 64, tiling.k, 4, 2)
    return tiling


def atomic_tiling(gemm: Gemm) -> Tiling:
    """Split-K by atomics has no finishing kernel to pay for, so it takes two programs an SM, of at least 512 terms."""
    whole, most_parts = matmul_tiling(gemm, largest=128 * 128, split=False), gemm.K // 512
    if gemm.card.interpreted or most_parts < 2:
        return whole
    side = 128 if gemm.card.is_filled_by(gemm.tiles(128, 128) * most_parts) else 64
    m, n = dot_side(gemm.M, side), dot_side(gemm.N, side)
    # Misaligned atomics need an address for each element. For those, a large tile needs all of an SM's registers.
    per_sm = 1 if gemm.N % 16 and m * n == 128 * 128 else 2
    parts = max(min(per_sm * gemm.card.sms // gemm.tiles(m, n), most_parts), 1)
    return _pipelined(gemm, m, n, parts) or whole


def outer_tiling(gemm: Gemm) -> Tiling:
    """The largest tile that fits and still fills the card. Each BLOCK_K of x's columns is a part of its own."""
    choices = (
        [(128, 256, 64, 8), (128, 128, 64, 4), (64, 64, 64, 4)] if gemm.itemsize == 2 else [(32, 64, 16, 4)]
    )
    for m, n, k, warps in [(512, 512, 512, 4)] if gemm.card.interpreted else choices:
        tiling = _gemm_tiling(gemm, dot_side(gemm.M, m), dot_side(gemm.N, n), k, warps, 3)
        tiling = tiling._replace(parts=cdiv(gemm.K, tiling.k), span=tiling.k)
        if 3 * 2 * (m + n) * k <= gemm.card.shared_bytes and gemm.card.is_filled_by(tiling.programs):
            break
    return tiling


def outer_gradient_blocks(x: Tensor, outputs: int) -> dict[str, int]:
    """A square of pairs is the M of the weight's gradient, and the samples are its K."""
    (samples, width), (n, k) = x.shape, (128, 64) if x.itemsize == 2 else (32, 16)
    return {
        "SIDE": block_for(x, width, 8, most=32),
        "BLOCK_N": dot_side(outputs, block_for(x, outputs, n, most=512)),
        "BLOCK_K": dot_side(samples, block_for(x, samples, k, most=512)),
    }


def lora_mlp_blocks(x: Tensor, whole_mlp: bool) -> dict[str, int]:
    """Every program loads all the weights, so tiles are tall if most SMs still get one. Otherwise they fit 64 KB."""
    (rows, inputs), card = x.shape, card_of(x)
    if x.itemsize == 2 and whole_mlp and rows >= 186 * card.sms and card.shared_bytes >= 200_000:
        return {"BLOCK_ROWS": 256, "BLOCK_IN": dot_side(inputs, 64), "num_warps": 16, "num_stages": 3}
    return {"BLOCK_ROWS": dot_side(rows, 128 // x.itemsize), "BLOCK_IN": dot_side(inputs, 64 // x.itemsize)}


def persistent_mlp_tiling(x: Tensor, hidden: int, outputs: int, rank: int) -> Tiling | None:
    """For a LoRA MLP whose weights fit shared memory, yet are large enough that loading them for each tile costs."""
    (rows, inputs), card = x.shape, card_of(x)
    aligned = x.is_contiguous() and x.data_ptr() % 16 == inputs % 8 == hidden % 8 == outputs % 8 == 0
    fits = card.is_hopper and x.itemsize == 2 and inputs <= 256 and rank < 16
    if not (aligned and fits and min(inputs, hidden) > 64 and rows >= 186 * card.sms):
        return None
    per_sm, stages = (1, 3) if inputs > 128 else (2, 2)
    return Tiling(64, dot_side(hidden), dot_side(inputs), 4, stages, per_sm * card.sms, 1, inputs, "half")


# ---- Which way to multiply ----


def float32_precision(card: Card, M: int, N: int, K: int) -> str:
    """Six bfloat16 products are quicker than one without the tensor cores, unless the product is tiny."""
    pays = card.arch >= 80 and not card.interpreted and K >= 16 and 2000 * card.sms <= M * N * K
    return "bf16x6" if pays else "ieee"


def tma_pays(gemm: Gemm) -> bool:
    """A description costs the host microseconds. For TF32 the engine also rounds, which spares the registers."""
    if not gemm.card.is_hopper or gemm.precision not in TMA_FROM_NS or gemm.K < 16:
        return False
    return gemm.ns >= TMA_FROM_NS[gemm.precision] or 32768 * gemm.card.sms <= gemm.M * gemm.N


def packing_pays(gemm: Gemm, is_left: bool, along_k: bool) -> bool:
    """Whether to copy an operand. It depends on how often each of its elements is multiplied."""
    reuse = gemm.N if is_left else gemm.M
    if gemm.card.interpreted:
        return False
    if gemm.precision == "tf32" and not along_k and gemm.ns >= 2000 and reuse >= 512:
        return True  # The tensor cores can transpose only 16 bits.
    if gemm.vector_bytes == 16:
        return False
    scale = (gemm.vector_bytes // gemm.itemsize) ** 2  # The wider its loads are, the less there is to gain.
    size = max(gemm.M, 16) * max(gemm.N, 16) * gemm.K / (gemm.card.sms * scale)
    if gemm.itemsize == 2:
        return reuse >= 64 * scale and size >= 1_000_000
    # Beyond 16 rows, a float32 operand on the right passes through shared memory twice.
    return reuse >= (48 if is_left else 17 if scale == 1 else 32) * scale and size >= 125_000


def is_small_lora(gemm: Gemm, rank: int, masked: bool) -> bool:
    """Whether repeating `low` in every program costs less than a launch. A dropout mask costs like a rank of 256."""
    if gemm.card.interpreted or rank > 64:
        return False
    half = gemm.precision == "half"
    if (64 if half and not masked else 16) >= gemm.M or (half and gemm.N <= 128):
        return True  # It waits on its loads anyway.
    return gemm.ns * (dot_side(rank) + 48 + 256 * masked) <= (
        250_000 if not half else 400_000 if gemm.K <= LONG_K and not masked else 600_000
    )


def beats_cublas(gemm: Gemm) -> bool:
    """Without an epilogue, we gain only where cuBLAS has to load one 16-bit element at a time."""
    return gemm.vector_bytes == 2


def cublas_pays(gemm: Gemm, tiling: Tiling) -> bool:
    """Whether to leave a product to cuBLAS, and give what we would have fused with it a pass of its own.

    Triton's tiles are powers of two. Where the largest would leave many SMs idle, we take 1.2 to 1.5 times as long as
    cuBLAS, which has sizes in between. Beside a long K, the extra pass costs less than that.
    """
    arithmetic_bound = gemm.K >= LONG_K and min(gemm.M, gemm.N) > 128 and tiling.m == 128 <= tiling.n
    if not (gemm.tma and gemm.precision == "half" and arithmetic_bound and tiling.parts == 1):
        return False
    waves = cdiv(tiling.tiles, gemm.card.sms)
    return waves > 1 if tiling.n == 128 else tiling.tiles < 0.75 * waves * gemm.card.sms
