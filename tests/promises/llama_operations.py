"""The entries of the operations that a Llama-style model adds to a transformer's."""

import math

import torch

from lecture_code import kernels
from tests.promises.operation import Operation


def rms_norm(label, shapes, residual=False, **details):
    def arguments(draw, shape):
        tensors = {"x": draw(*shape) + 0.5} | ({"residual": draw(*shape)} if residual else {})
        return tensors | {"weight": draw(shape[-1])}

    return Operation(
        label,
        kernels.add_rms_norm if residual else kernels.rms_norm,
        kernels.add_rms_norm_reference if residual else kernels.rms_norm_reference,
        arguments,
        shapes,
        options={"eps": 0.01},
        bad=[
            ("x", lambda x: x[0, 0]),
            ("x", lambda x: x[:, :1].expand(-1, 32769)),
            ("weight", lambda weight: weight[1:]),
            ("weight", lambda _: None),
            ("eps", lambda _: -1e-6),
            ("eps", lambda _: math.nan),
            ("eps", lambda _: None),
            ("eps", torch.tensor),
            *([("residual", lambda r: r[1:]), ("residual", lambda _: None)] if residual else []),
        ],
        **details,
    )


def swiglu(label, shapes):
    return Operation(
        label,
        kernels.swiglu,
        kernels.swiglu_reference,
        lambda draw, shape: {"gate": draw(*shape, std=3.0), "up": draw(*shape)},
        shapes,
        bad=[("up", lambda up: up[1:]), ("up", lambda up: up[0]), ("up", lambda _: None)],
        first="gate",
    )


def rotary(label, shapes, heads=(3, 1), shared_tables=False, **details):
    """A shape is the batch, perhaps the length, and half a head. The halves of a table differ, as they may."""

    def arguments(draw, shape):
        *leading, half = shape
        batch, length = leading[0] if leading else 1, math.prod(leading[1:] or [3])
        q, k = (draw(batch, length, count, 2 * half).transpose(1, 2) for count in heads)
        cos, sin = (draw(1 if shared_tables else batch, length, 2 * half) for _ in range(2))
        return {"q": q, "k": k, "cos": cos, "sin": sin}

    return Operation(
        label,
        kernels.rotary,
        kernels.rotary_reference,
        arguments,
        shapes,
        bad=[
            ("q", lambda q: q[0]),
            ("q", lambda q: q[..., 1:]),
            ("q", lambda q: q[..., :1].expand(-1, -1, -1, 4098)),
            ("k", lambda k: k[0]),
            ("k", lambda k: k[1:]),
            ("k", lambda k: k[:, :, 1:]),
            ("cos", lambda cos: cos[0]),
            ("cos", lambda cos: cos[1:]),
            ("cos", lambda cos: cos.chunk(2, -1)[0]),
            ("sin", lambda sin: sin[:, 1:]),
        ],
        first="q",
        pick=lambda outs: torch.cat(outs, dim=1),
        **details,
    )


OPERATIONS = [
    rms_norm("rms_norm", [(29, 576), (301, 64), (9, 2500)]),
    rms_norm("rms_norm-wide", [(9, 9001)], variant=True),
    rms_norm("add_rms_norm", [(29, 576), (70, 19)], residual=True, pick=lambda outs: outs[0]),
    swiglu("swiglu", [(37, 1100), (301, 19), (70, 144)]),
    rotary("rotary", [(9, 32), (13, 19)]),
    rotary("rotary-many-heads", [(9, 64), (8, 600)], heads=(9, 6), shared_tables=True, variant=True),
]
