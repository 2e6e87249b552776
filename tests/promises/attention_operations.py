"""The entries of softmax and attention. Masks, heads and dropout get a closer look in tests/kernels."""

import math

import torch

from lecture_code import kernels
from tests.promises.operation import DROPOUT_FAULTS, Operation

CAUSAL_FAULTS = [("causal", lambda _: None), ("causal", torch.tensor)]


def attention(label, shapes, cached=None, **details):
    """Causal, with `cached` more keys than queries, or else with 70 keys for any number of queries."""

    def arguments(draw, shape):
        *leading, queries, size = shape if len(shape) > 1 else (1, *shape)
        keys = 70 if cached is None else queries + cached
        return {"q": draw(*leading, queries, size), **{name: draw(*leading, keys, size) for name in "kv"}}

    return Operation(
        label,
        kernels.attention,
        kernels.attention_reference,
        arguments,
        shapes,
        options={"causal": cached is not None, "dropout_p": 0.0},
        bad=[
            *DROPOUT_FAULTS,
            *CAUSAL_FAULTS,
            ("q", lambda q: q[0]),
            ("k", lambda k: k[:, 1:]),
            ("k", lambda k: k[None]),
            ("k", lambda k: k.half()),
            ("v", lambda v: v[1:]),
            ("v", lambda v: v.bfloat16()),
        ],
        first="q",
        widest=256,
        **details,
    )


def masked_attention(label, shapes):
    """Heads share their keys, a window slides over them, and some are padding: the first, and then every ninth."""

    def arguments(draw, shape):
        *leading, queries, size = shape if len(shape) > 1 else (1, *shape)
        q, key = draw(*leading, 8, queries, size), torch.arange(keys := queries + 10)
        key_mask = ((key % 9 > 0) & (key >= keys // 4)).expand(*leading, keys).to(q.device).contiguous()
        return {"q": q, **{name: draw(*leading, 2, keys, size) for name in "kv"}, "key_mask": key_mask}

    options = {"causal": True, "scale": 0.2, "window": 40}
    functions = kernels.attention, kernels.attention_reference
    return Operation(label, *functions, arguments, shapes, options, variant=True, first="q", widest=256)


def packed_attention(label, shapes, heads, causal, **details):
    def arguments(draw, shape):
        total = math.prod(shape[:-1])
        qkv = draw(total, 3, heads, shape[-1], std=0.5)
        ends = [0, 0, 9, 9, 10, *range(500, total + 500, 500)]
        return {
            "qkv": qkv,
            "cumulative_lengths": torch.tensor(ends, device=qkv.device).clamp(max=total),
        }

    return Operation(
        label,
        kernels.packed_attention,
        kernels.packed_attention_reference,
        arguments,
        shapes,
        options={"causal": causal, "dropout_p": 0.0},
        bad=[
            *DROPOUT_FAULTS,
            *CAUSAL_FAULTS,
            ("qkv", lambda qkv: qkv[:, :2]),
            ("qkv", lambda qkv: qkv[0]),
            ("qkv", lambda qkv: qkv[..., :1].expand(-1, -1, -1, 257)),
            ("cumulative_lengths", lambda lengths: lengths[:1]),
            ("cumulative_lengths", lambda lengths: lengths[None]),
        ],
        first="qkv",
        widest=256,
        **details,
    )


OPERATIONS = [
    Operation(
        "softmax",
        kernels.softmax,
        kernels.softmax_reference,
        lambda draw, shape: {"x": draw(*shape, std=3.0)},
        shapes=[(37, 1100), (301, 19), (9, 16390)],
        bad=[("x", lambda x: x[0, 0])],
    ),
    attention("attention", [(140, 40), (9, 16)], cached=None),
    attention("attention-causal", [(150, 64), (140, 72), (200, 128), (200, 256)], cached=0, variant=True),
    attention("attention-cached", [(70, 24)], cached=67, variant=True),
    attention("attention-split", [(9, 24), (70, 16)], cached=780, variant=True),
    masked_attention("attention-masked", [(70, 72), (20, 128)]),
    packed_attention("packed_attention", [(45, 16), (20, 9)], heads=1, causal=False),
]
