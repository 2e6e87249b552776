"""Draws the sweep's shapes, dtypes and layouts from a seed."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

MOST_ROWS, WIDTHS, MOST_ELEMENTS = 100_000, (16, 150_000), 2**27
MOST_FLOPS = {"float32": 10**11, "float16": 10**12, "bfloat16": 10**12}  # A few milliseconds.
MOST_SCORES = 2**28  # Attention is checked in float64, with all its scores in memory.
HALVES = ("bfloat16", "float16")
ROW_OPERATIONS = (
    "bias_act", "mul_add_sigmoid", "row_sum", "softmax", "layer_norm", "add_layer_norm", "cross_entropy",
)  # fmt: skip


@dataclass(frozen=True)
class SweepCase:
    group: str
    operation: str
    # Rows and columns; for a layer M, N and K, and LoRA's rank; for attention batch, heads, queries, keys, head_dim.
    shape: tuple[int, ...]
    dtype: str
    layout: str = "contiguous"  # Of the first argument. Or "transposed", or "sliced" out of a wider tensor.
    options: tuple[str, ...] = ()
    model: str = ""  # Whose layer it is, if it was not drawn.

    @property
    def title(self) -> str:
        notes = self.dtype, self.layout.replace("contiguous", ""), *self.options, self.model
        return f"{self.operation} {'×'.join(map(str, self.shape))}, {', '.join(filter(None, notes))}"


class Model(NamedTuple):
    name: str
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int

    @property
    def layers(self) -> list[tuple[int, int]]:
        """The outputs and inputs of the query, key, up and down projections, and of the head."""
        width, keys = self.width, self.width // self.heads * self.kv_heads
        return [
            (width, width),
            (keys, width),
            (self.hidden, width),
            (width, self.hidden),
            (self.vocabulary, width),
        ]


MODELS = (
    Model("GPT-2", 768, 3072, 12, 12, 50257),
    Model("SmolLM2 135M", 576, 1536, 9, 3, 49152),
    Model("Qwen2.5 0.5B", 896, 4864, 14, 2, 151936),
    Model("Llama 3 8B", 4096, 14336, 32, 8, 128256),
)


def _size(draw: random.Random, least: int, most: int, ragged: bool) -> int:
    """Evenly spread over the orders of magnitude. A round size is a power of two, or three times one."""
    size = math.exp(draw.uniform(math.log(least), math.log(most)))
    if ragged:
        return round(size)
    round_sizes = [factor << shift for factor in (1, 3) for shift in range(18)]
    return min((each for each in round_sizes if least <= each <= most), key=lambda each: abs(each - size))


def _layout(draw: random.Random) -> str:
    return draw.choices(["contiguous", "transposed", "sliced"], [4, 1, 1])[0]


def _tokens(draw: random.Random) -> int:
    """Of decoding, of a prompt, or of a batch in training."""
    return draw.choice([1, 8, 64, 512, 512, 2048, 8192])


def _layer(draw: random.Random, dtype: str, model: Model | None, with_head: bool) -> tuple[int, int, int]:
    while True:
        if model:
            m, (n, k) = _tokens(draw), draw.choice(model.layers if with_head else model.layers[:-1])
        else:
            ragged = draw.random() < 0.4
            m, n, k = (
                _size(draw, 1, MOST_ROWS, ragged),
                _size(draw, *WIDTHS, ragged),
                _size(draw, *WIDTHS, ragged),
            )
        if max(m * n, m * k, n * k) <= MOST_ELEMENTS and 2 * m * n * k <= MOST_FLOPS[dtype]:
            return m, n, k


def _epilogue(draw: random.Random) -> str:
    return draw.choice(["gelu", "relu", "residual"])


def _linear(draw: random.Random, model: Model | None, _: int) -> SweepCase:
    shape = _layer(draw, dtype := draw.choice(HALVES), model, with_head=True)
    return _case(draw, model, "linear", "linear", shape, dtype, _epilogue(draw))


def _linear_float32(draw: random.Random, model: Model | None, place: int) -> SweepCase:
    shape, precision = _layer(draw, "float32", model, with_head=True), ["tf32"] * (place % 2)
    return _case(draw, model, "linear_float32", "linear", shape, "float32", _epilogue(draw), *precision)


def _lora_linear(draw: random.Random, model: Model | None, _: int) -> SweepCase:
    dtype = "bfloat16" if model else _dtype(draw)
    shape = (*_layer(draw, dtype, model, with_head=False), draw.choice([4, 8, 16, 16, 32, 64]))
    return _case(draw, model, "lora_linear", "lora_linear", shape, dtype)


def _attention(draw: random.Random, model: Model | None, _: int) -> SweepCase:
    """A prompt or a training step, which is mostly causal; a few new tokens and a cache; or cross-attention."""
    dtype = "bfloat16" if model else _dtype(draw)
    while True:
        ragged, kind = (
            draw.random() < 0.4,
            draw.choices(["self", "cache", "cross"], [3, 2, 0 if model else 1])[0],
        )
        batch, heads = _size(draw, 1, 64, ragged), model.heads if model else _size(draw, 1, 32, ragged)
        head_dim = (
            model.width // heads if model else draw.choice([16, 32, 40, 64, 80, 96, 128, 160, 192, 256])
        )
        keys = _size(draw, 64, MOST_ROWS if kind == "cache" else 8192, ragged)
        queries = {"self": keys, "cache": draw.choice([1, 1, 4, 16]), "cross": _size(draw, 16, 4096, ragged)}[
            kind
        ]
        scores, tokens = batch * heads * queries * keys, batch * heads * max(queries, keys)
        if (
            scores <= MOST_SCORES
            and tokens * head_dim <= MOST_ELEMENTS
            and 4 * scores * head_dim <= MOST_FLOPS[dtype]
        ):
            break
    options = ("causal",) if kind == "self" and (model or draw.random() < 0.7) else ()
    layout = "transposed" if model else draw.choice(["contiguous", "transposed"])  # Tokens outside heads.
    shape = batch, heads, queries, keys, head_dim
    return SweepCase("attention", "attention", shape, dtype, layout, options, model.name if model else "")


def _rows(draw: random.Random, model: Model | None, place: int) -> SweepCase:
    operation = ROW_OPERATIONS[place % len(ROW_OPERATIONS)]
    while True:
        if model:
            widths = {
                "cross_entropy": model.vocabulary,
                "softmax": model.vocabulary,
                "bias_act": model.hidden,
            }
            shape = _tokens(draw), widths.get(operation, model.width)
        else:
            ragged, widest = draw.random() < 0.4, 32768 if operation.endswith("layer_norm") else WIDTHS[1]
            shape = _size(draw, 1, MOST_ROWS, ragged), _size(draw, WIDTHS[0], widest, ragged)
        if math.prod(shape) <= MOST_ELEMENTS:
            return _case(draw, model, "rows", operation, shape, "bfloat16" if model else _dtype(draw))


def _dtype(draw: random.Random) -> str:
    return draw.choices([*HALVES, "float32"], [2, 1, 1])[0]


def _case(
    draw: random.Random, model: Model | None, group: str, operation: str, shape: tuple[int, ...], dtype: str,
    *options: str,
) -> SweepCase:  # fmt: skip
    layout = "contiguous" if model else _layout(draw)
    return SweepCase(group, operation, shape, dtype, layout, options, model.name if model else "")


class Group(NamedTuple):
    title: str
    draw: Callable[[random.Random, Model | None, int], SweepCase]
    drawn: int
    per_model: int


GROUPS = {
    "linear": Group("`linear` with an epilogue, 16 bits", _linear, 20, 3),
    "linear_float32": Group("the same in float32, with and without TF32", _linear_float32, 12, 1),
    "lora_linear": Group("`lora_linear`", _lora_linear, 12, 2),
    "attention": Group("`attention`, against SDPA", _attention, 16, 2),
    "rows": Group("pointwise, norms, reductions, softmax, losses", _rows, 42, 3),
}


def draw_cases(seed: int, groups: list[str] | None = None) -> Iterator[SweepCase]:
    """A group's cases depend on the seed alone, and not on which other groups are asked for."""
    if unknown := [name for name in groups or () if name not in GROUPS]:
        raise ValueError(f"the sweep has no group named {unknown[0]!r}; choose from {', '.join(GROUPS)}")
    for name, group in GROUPS.items():
        if not groups or name in groups:
            draw = random.Random(f"{name} {seed}")
            models = [None] * group.drawn + [model for model in MODELS for _ in range(group.per_model)]
            yield from (group.draw(draw, model, place) for place, model in enumerate(models))
