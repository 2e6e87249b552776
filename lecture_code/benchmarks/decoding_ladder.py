"""Lesson 19's experiments: a ladder from transformers' step to ours, one idea a rung, and a sweep over batch sizes.

The ladder continues one sequence, with a temperature and top-p.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lecture_code import hardware, kernels
from lecture_code.benchmarks import decoding_steps as steps
from lecture_code.benchmarks.decoding_cases import draw_text, matrix_sizes, step_bytes
from lecture_code.benchmarks.decoding_steps import Step
from lecture_code.benchmarks.llama_cases import Shape
from lecture_code.lab import timing
from lecture_code.models.decoding.cache import BLOCK_SIZE
from lecture_code.models.decoding.loop import FIRST_ROOM

TEMPERATURE, TOP_P = 0.8, 0.9


def by_sorting(logits: Tensor) -> Tensor:
    """Top-p as transformers does it. The last line is `torch.multinomial`'s way to draw, less its checks."""
    ordered, tokens = (logits.float() / TEMPERATURE).sort(descending=True)
    p = ordered.softmax(-1)
    p = p.masked_fill(p.cumsum(-1) - p >= TOP_P, 0)
    return tokens.gather(-1, (p / torch.empty_like(p).exponential_()).argmax(-1, keepdim=True))[:, 0]


def _room(prompts: Tensor) -> int:
    return FIRST_ROOM + -prompts.shape[1] % BLOCK_SIZE  # The cache is a whole number of blocks.


def _static(model: Any, prompts: Tensor) -> Step:
    return steps.static(model, prompts, _room(prompts))


def _with_products(model: Any, prompts: Tensor, split_keys: bool = False) -> Step:
    """The same static cache, which our kernels see as blocks that happen to lie in order."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    body, caches = model.model, steps.static_caches(model, prompts, _room(prompts))
    slots = torch.arange(caches[0].keys.shape[2], device=prompts.device)[None]
    cos, sin = (table[0] for table in body.rotary_emb(body.embed_tokens.weight, slots))
    table, lengths = slots[:, : slots.shape[1] // BLOCK_SIZE].int(), caches[0].position.int() + 1
    counters = lengths.new_zeros(model.config.num_attention_heads)

    def normed(norm: Any) -> dict[str, Any]:
        return {"norm_weight": norm.weight, "eps": norm.variance_epsilon}

    def step(tokens: Tensor) -> Tensor:
        x, mask = body.embed_tokens(tokens), None if split_keys else steps.mask_of(caches[0])
        for layer, (keys, values, _) in zip(body.layers, caches, strict=True):
            attention, mlp = layer.self_attn, layer.mlp
            k, v = (each[0].unflatten(1, (-1, BLOCK_SIZE)).transpose(0, 1) for each in (keys, values))
            q = kernels.qkv_matvec_(
                x, attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight, k, v, table, lengths,
                cos=cos, sin=sin, **normed(layer.input_layernorm),
            )  # fmt: skip
            if split_keys:
                mixed = kernels.paged_attention(q, k, v, table, lengths, counters=counters)
            else:
                mixed, _ = sdpa_attention_forward(attention, q[:, :, None], keys, values, mask)
            x = kernels.matvec(mixed.flatten(1), attention.o_proj.weight, residual=x)
            hidden = kernels.swiglu_matvec(
                x, mlp.gate_proj.weight, mlp.up_proj.weight, **normed(layer.post_attention_layernorm)
            )
            x = kernels.matvec(hidden, mlp.down_proj.weight, residual=x)
        return kernels.matvec(x, model.lm_head.weight, **normed(body.norm))

    return step


def _generates(model: Any, prompts: Tensor) -> Step:
    return steps.fused(steps.tensors_of(model, prompts), steps.prefill_of(model), prompts)


def _with_bits(model: Any, bits: int, fused: bool) -> Any:
    if bits == 16:
        return model
    rounded = steps.quantized(model, bits)
    for module in rounded.modules():
        if hasattr(module, "packed"):
            module.fused = fused
    return rounded


class Rung(NamedTuple):
    build: Callable[[Any, Tensor], Step]
    graphed: bool = True
    sorts: bool = True
    bits: int = 16


_with_split_keys = partial(_with_products, split_keys=True)
RUNGS = {
    "transformers": Rung(steps.growing, graphed=False),
    "+ static cache": Rung(_static, graphed=False),
    "+ CUDA graph": Rung(_static),
    "+ fused products": Rung(_with_products),
    "+ split keys": Rung(_with_split_keys),
    "+ sampling without a sort": Rung(_with_split_keys, sorts=False),
    "+ early launches: generate": Rung(_generates, sorts=False),
    "+ 4 bits": Rung(_generates, sorts=False, bits=4),
}


def _measure(rung: Rung, model: Any, prompts: Tensor, tokens: Tensor) -> tuple[float, Tensor]:
    step = rung.build(_with_bits(model, rung.bits, fused=True), prompts)
    logits = step(tokens)
    choose = by_sorting if rung.sorts else steps.as_the_loop_chooses(logits, TEMPERATURE, TOP_P)

    def run() -> Tensor:
        return choose(step(tokens))

    return timing.wall_us(timing.graphed(run) if rung.graphed else run, calls=20), logits.float()


@torch.no_grad()
def climb(shape: Shape, length: int) -> dict[str, dict[str, float]]:
    """Each rung's "us" a token, the "bytes" that it must read, and its logits' relative "error".

    That is from transformers' loop, in eager PyTorch, with the same weights.
    """
    model, (prompts, tokens) = steps.random_llama(shape), draw_text(shape["vocab_size"], 1, length)
    found, expected = {}, {}
    for name, rung in RUNGS.items():
        if rung.bits not in expected:
            expected[rung.bits] = steps.growing(_with_bits(model, rung.bits, fused=False), prompts)(
                tokens
            ).float()
        us, logits = _measure(rung, model, prompts, tokens)
        error = float((logits - expected[rung.bits]).norm() / expected[rung.bits].norm())
        found[name] = {"us": us, "bytes": step_bytes(shape, 1, length, rung.bits), "error": error}
    return found


def sweep(
    shape: Shape, product: Callable[[Tensor, Tensor], Tensor], batches: Sequence[int]
) -> dict[int, float]:
    """The µs that all the products of a step take in a graph, at each batch size."""
    randn = partial(torch.randn, dtype=torch.bfloat16, device=hardware.device())
    weights = [randn(size) for size in matrix_sizes(shape)]

    def products(inputs: dict[int, Tensor]) -> None:
        for weight in weights:
            product(inputs[weight.shape[1]], weight)

    found = {}
    for batch in batches:
        inputs = {K: randn(batch, K) for _, K in set(matrix_sizes(shape))}
        found[batch] = timing.wall_us(timing.graphed(partial(products, inputs)), calls=5, repeats=3)
    return found
