"""The entries of the operations that a Llama-style model adds to a transformer's."""

import math

import torch

from lecture_code import kernels
from tests.promises.operation import Operation
from tests.promises.row_operations import indices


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


def linear_cross_entropy(
    label, reduction, classes, shapes, label_smoothing=0.0, ignore_index=-100, **details
):
    def arguments(draw, shape):
        hidden, weight = draw(*shape), draw(classes, shape[-1], std=2 * max(shape[-1], 1) ** -0.5)
        target = indices(classes, shape[:-1])
        target.view(-1)[4::6] = ignore_index
        return {"hidden": hidden, "weight": weight, "target": target.to(hidden.device)}

    return Operation(
        label,
        kernels.linear_cross_entropy,
        kernels.linear_cross_entropy_reference,
        arguments,
        shapes,
        options={"label_smoothing": label_smoothing, "ignore_index": ignore_index, "reduction": reduction},
        bad=[
            ("hidden", lambda hidden: hidden[0, 0]),
            ("weight", lambda weight: weight[0]),
            ("weight", lambda weight: weight[:0]),
            ("weight", lambda weight: weight[:, 1:]),
            ("weight", lambda weight: weight.half()),
            ("target", lambda target: target[1:]),
            ("label_smoothing", lambda _: 1.5),
            ("label_smoothing", lambda _: None),
            ("ignore_index", float),
            ("ignore_index", lambda _: 2**63),
            ("reduction", lambda _: "average"),
        ],
        first="hidden",
        borrowed=frozenset({"mm"}),
        **details,
    )


OPERATIONS = [
    rms_norm("rms_norm", [(29, 576), (301, 64), (9, 2500)]),
    rms_norm("rms_norm-wide", [(9, 9001)], variant=True),
    rms_norm("add_rms_norm", [(29, 576), (70, 19)], residual=True, pick=lambda outs: outs[0]),
    swiglu("swiglu", [(37, 1100), (301, 19), (70, 144)]),
    rotary("rotary", [(9, 32), (13, 19)]),
    rotary("rotary-many-heads", [(9, 64), (8, 600)], heads=(9, 6), shared_tables=True, variant=True),
    linear_cross_entropy("linear_cross_entropy", "none", 70, [(37, 19), (9, 64)]),
    linear_cross_entropy("linear_cross_entropy-sum", "sum", 64, [(37, 32), (9, 19)], ignore_index=1),
    linear_cross_entropy(
        "linear_cross_entropy-mean", "mean", 2500, [(29, 24)], label_smoothing=0.1, variant=True
    ),
    linear_cross_entropy("linear_cross_entropy-wide", "mean", 20_001, [(16, 16)], variant=True),
]
