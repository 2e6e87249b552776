"""token ~ softmax(logits / temperature), among the top_k highest logits, and of those the highest that make up top_p

Eager PyTorch sorts the vocabulary, with its indices, and passes over it a dozen times more. Here a row is cut into
chunks, a program each, so that one row fills the card. A program draws a candidate from its chunk, and a second launch
draws one of the chunks by their weights. That reads the logits once, and writes 12 bytes a chunk. Top-k and top-p first
search for their cutoff, which reads the logits from the L2 cache once more for every four of their bits.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.cutoff import cutoff_so_far, search_constants, search_cutoff
from lecture_code.kernels.parts.dispatch import is_transformed, opaque, planned
from lecture_code.kernels.parts.indices import check_indices
from lecture_code.kernels.parts.inference import refuse_gradient
from lecture_code.kernels.parts.logit_chunks import load_chunk, load_per_chunk, max_and_weights, order_key
from lecture_code.kernels.parts.matmul import as_matrix
from lecture_code.kernels.parts.tiling.decoding import sampling_tile
from lecture_code.kernels.support import check_number, check_tensors, flatten_rows, launch, next_power_of_2

LARGEST_VOCABULARY = 2**20  # A program must hold its chunk.


def sampling_probabilities(
    logits: Tensor, temperature: float, top_k: int | None = None, top_p: float | None = None
) -> Tensor:
    """What a temperature above 0 draws from, in float64. A row with a NaN, or with nothing but -inf, is NaN."""
    x = logits.double()
    ordered, m = x.sort(descending=True).values, x.amax(-1, keepdim=True)

    def weigh(values: Tensor) -> Tensor:
        return torch.where(values == math.inf, 1.0, ((values - m) / temperature).exp())

    cutoff = ordered[..., :top_k][..., -1:]
    if top_p is not None and top_p < 1:
        reach = (weigh(ordered) * (ordered >= cutoff)).cumsum(-1)
        cutoff = ordered.gather(-1, (reach < top_p * reach[..., -1:]).sum(-1, keepdim=True))
    weights = weigh(x) * (x >= cutoff)
    return weights / weights.sum(-1, keepdim=True)


def sample_reference(
    logits: Tensor, *, temperature: float = 1.0, top_k: int | None = None, top_p: float | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:  # fmt: skip
    if temperature == 0:
        return logits.argmax(-1)
    p = sampling_probabilities(logits, temperature, top_k, top_p).reshape(-1, logits.shape[-1])
    token = torch.multinomial(p.nan_to_num(1.0), 1, generator=generator)[:, 0]
    return torch.where(p.isnan().any(-1), -1, token).view(logits.shape[:-1])


# ---- Kernels ----


@triton.jit
def chunk_argmax_kernel(
    best_ptr: tl.tensor,
    logits: tl.tuple,
    chunks: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    """A logit's key and its negated column make one int64, so that a plain max finds the first of the highest."""
    row, chunk, col, x = load_chunk(logits, chunks, BLOCK_ROWS, BLOCK_COLS)
    tl.store(best_ptr + row * chunks + chunk, tl.max((order_key(x).to(tl.int64) << 32) - col, axis=1))


@triton.jit(do_not_specialize=["rows"])
def row_argmax_kernel(
    out_ptr: tl.tensor, best_ptr: tl.tensor, rows: tl.tensor, chunks: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    best = tl.max(load_per_chunk(best_ptr, row, chunks, -(2**63), BLOCK_CHUNKS), axis=1)
    tl.store(out_ptr + row, (-best).to(tl.int32), row < rows)


@triton.jit
def uniform_at(seed_ptr: tl.tensor, step_ptr: tl.tensor, place: tl.tensor) -> tl.tensor:
    """In [0, 1). Philox's counter is the place and the step, so no two draws of a run share a random number."""
    step = tl.zeros_like(place)
    if step_ptr is not None:
        step += tl.load(step_ptr)
    bits, _, _, _ = tl.philox(
        tl.load(seed_ptr), place.to(tl.uint32), (place >> 32).to(tl.uint32),
        step.to(tl.uint32), (step >> 32).to(tl.uint32),
    )  # fmt: skip
    return (bits >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def draw_by_weight(weights: tl.tensor, choices: tl.tensor, uniform: tl.tensor) -> tl.tuple:
    """The weights' sum, and one of the rising `choices`: the last whose weight starts at or before a random point.

    However the scan rounds, a weight of 0 is not drawn. A sum of 0 or NaN gives -1.
    """
    denominator, start = tl.sum(weights, axis=1), tl.cumsum(weights, axis=1) - weights
    passed = (weights > 0) & (start <= (uniform * denominator)[:, None])
    return denominator, tl.max(tl.where(passed, choices, -1), axis=1)


@triton.jit
def draw_in_chunk_kernel(
    candidates_ptr: tl.tensor, maxes_ptr: tl.tensor, denominators_ptr: tl.tensor, logits: tl.tuple,
    search: tl.tuple, weighing: tl.tuple, seed_ptr: tl.tensor, step_ptr: tl.tensor, chunks: tl.tensor, scale: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr, RADIX: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk, col, x = load_chunk(logits, chunks, BLOCK_ROWS, BLOCK_COLS)
    uniform = uniform_at(seed_ptr, step_ptr, row * (chunks + 1) + chunk)
    m, weights = max_and_weights(x, scale)
    if search is not None:
        cutoff = cutoff_so_far(search, weighing, row, chunks, scale, BLOCK_CHUNKS, RADIX)
        weights = tl.where(order_key(x) >= cutoff, weights, 0.0)
    denominator, candidate = draw_by_weight(weights, col, uniform)
    tl.store(candidates_ptr + row * chunks + chunk, candidate)
    tl.store(maxes_ptr + row * chunks + chunk, m)
    tl.store(denominators_ptr + row * chunks + chunk, denominator)


@triton.jit(do_not_specialize=["rows"])
def draw_chunk_kernel(
    out_ptr: tl.tensor, candidates_ptr: tl.tensor, maxes_ptr: tl.tensor, denominators_ptr: tl.tensor,
    seed_ptr: tl.tensor, step_ptr: tl.tensor, rows: tl.tensor, chunks: tl.tensor, scale: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    """As in the online softmax, a chunk's denominator shrinks by how far its max lies below the row's."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    candidates = load_per_chunk(candidates_ptr, row, chunks, -1, BLOCK_CHUNKS)
    denominators = load_per_chunk(denominators_ptr, row, chunks, 0.0, BLOCK_CHUNKS)
    maxes = load_per_chunk(maxes_ptr, row, chunks, -float("inf"), BLOCK_CHUNKS)
    uniform = uniform_at(seed_ptr, step_ptr, row * (chunks + 1) + chunks)
    _, alpha = max_and_weights(maxes, scale)
    _, token = draw_by_weight(denominators * alpha, candidates, uniform)
    tl.store(out_ptr + row, token, row < rows)


# ---- Launchers ----


def _tokens_output(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


@opaque(_tokens_output)
def _argmax(logits: Tensor) -> Tensor:
    out, logits = _tokens_output(logits), flatten_rows(logits)
    tile = sampling_tile(logits)
    best = out.new_empty((tile.down * tile.rows, tile.across))
    launch(
        chunk_argmax_kernel, tile.programs, best, as_matrix(logits), tile.across,
        BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    launch(
        row_argmax_kernel, tile.down, out, best, len(logits), tile.across,
        BLOCK_ROWS=tile.rows, BLOCK_CHUNKS=next_power_of_2(tile.across), num_warps=1,
    )  # fmt: skip
    return out


@opaque(_tokens_output)
def _draw(
    logits: Tensor, seed: Tensor, step: Tensor | None, temperature: float, top_k: int | None, top_p: float | None
) -> Tensor:  # fmt: skip
    out, logits = _tokens_output(logits), flatten_rows(logits)
    tile = sampling_tile(logits)
    scale = min(max(math.log2(math.e) / temperature, 1e-37), 1e38)  # In float32, neither 0 nor infinite.
    search = search_cutoff(
        logits, tile, scale,
        None if top_k is None or top_k >= logits.shape[1] else top_k,
        None if top_p is None or top_p == 1 else max(top_p, 1e-30),  # Any goal above 0 keeps the highest logit.
    )  # fmt: skip
    shape = tile.down * tile.rows, tile.across
    per_chunk = [out.new_empty(shape, dtype=dtype) for dtype in (torch.int32, torch.float32, torch.float32)]
    launch(
        draw_in_chunk_kernel, tile.programs, *per_chunk, as_matrix(logits), *search, seed, step, tile.across, scale,
        **search_constants(tile),
    )  # fmt: skip
    launch(
        draw_chunk_kernel, tile.down, out, *per_chunk, seed, step, len(logits), tile.across, scale,
        BLOCK_ROWS=tile.rows, BLOCK_CHUNKS=next_power_of_2(tile.across), num_warps=1,
    )  # fmt: skip
    return out


def check_sampling(
    temperature: float, top_k: int | None, top_p: float | None
) -> tuple[float, int | None, float | None]:
    if not 0 <= (temperature := check_number("temperature", temperature)) < math.inf:
        raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
    if top_k is not None:
        if not isinstance(top_k, int) or isinstance(top_k, bool):
            raise TypeError(f"top_k must be an integer or None, got {type(top_k).__name__}")
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, or None for no limit, got {top_k}")
        top_k = min(top_k, LARGEST_VOCABULARY)
    if top_p is not None and not 0 <= (top_p := check_number("top_p", top_p)) <= 1:
        raise ValueError(f"top_p must be between 0 and 1, got {top_p}")
    return temperature, top_k, top_p


def _check_logits(logits: Tensor) -> None:
    check_tensors(logits=logits)
    if logits.ndim == 0 or not 1 <= logits.shape[-1] <= LARGEST_VOCABULARY:
        raise ValueError(
            f"logits must be [..., vocabulary] with a vocabulary of 1 to {LARGEST_VOCABULARY}, "
            f"got shape {list(logits.shape)}"
        )
    refuse_gradient("sample", logits=logits)


@planned
def sample(
    logits: Tensor, *, temperature: float = 1.0, top_k: int | None = None, top_p: float | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:  # fmt: skip
    """An int64 token for each row of `logits`. A temperature of 0 is `argmax`.

    Logits that tie with the lowest one that top-k or top-p keeps are kept too. Above a temperature of 0, a row with
    a NaN or with nothing but -inf gives -1, and a row with +inf gives one of those places.
    """
    _check_logits(logits)
    temperature, top_k, top_p = check_sampling(temperature, top_k, top_p)
    if generator is not None:
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator or None, got {type(generator).__name__}")
        if generator.device.type != logits.device.type:
            raise ValueError(f"generator must be on {logits.device} like logits, got {generator.device}")
    if is_transformed([logits]):
        raise NotImplementedError(
            "sample has no derivative, and does not run under torch.func. Call its eager twin, sample_reference"
        )
    if temperature == 0:
        return _argmax(logits)
    # A tensor: a Python number would be frozen into a CUDA graph, and the token with it.
    source: dict[str, Any] = {} if generator is None else {"generator": generator}
    torch.randint(2**62, (1,), out=(seed := logits.new_empty(1, dtype=torch.int64)), **source)
    return _draw(logits, seed, None, temperature, top_k, top_p)


@planned
def seeded_sample(
    logits: Tensor, seed: Tensor, step: Tensor, *,
    temperature: float = 1.0, top_k: int | None = None, top_p: float | None = None,
) -> Tensor:  # fmt: skip
    """`sample` for a decoding loop: its random numbers follow from two int64s on the device, and from no generator.

    The caller advances `step`, inside its CUDA graph if it has one. The same seed and steps repeat a run.
    """
    _check_logits(logits)
    temperature, top_k, top_p = check_sampling(temperature, top_k, top_p)
    for name, number in ("seed", seed), ("step", step):
        check_indices(name, number, logits.device)
        if number.numel() != 1:
            raise ValueError(f"{name} must have one element, got shape {list(number.shape)}")
    return _argmax(logits) if temperature == 0 else _draw(logits, seed, step, temperature, top_k, top_p)
