"""A case of the sweep as tensors and functions, and the check that comes before its timing."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lecture_code import hardware, kernels
from lecture_code.benchmarks.sweep.cases import SweepCase

Function = Callable[..., Tensor]


class Calls(NamedTuple):
    ours: Function
    eager: Function  # What is timed beside it.
    reference: Function  # What both are to compute, in a form that takes float64.
    inputs: list[Tensor]  # Those that are to get a gradient require one.


def laid_out(x: Tensor, layout: str) -> Tensor:
    """The same values. A sliced matrix is the middle third of a wider one, as k is of a joined q, k and v."""
    if layout == "transposed":
        axes = (1, 2) if x.ndim == 4 else (0, 1)
        return x.transpose(*axes).contiguous().transpose(*axes)
    return torch.cat([x, x, x], -1)[..., x.shape[-1] : 2 * x.shape[-1]] if layout == "sliced" else x


def build(case: SweepCase) -> Calls:
    device, dtype = hardware.device(), getattr(torch, case.dtype)
    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape: int, std: float = 1.0, layout: str = "contiguous", trained: bool = True) -> Tensor:
        values = std * torch.randn(shape, device=device, generator=generator)
        return laid_out(values.to(dtype), layout).requires_grad_(trained)

    first, options = partial(draw, layout=case.layout), dict[str, Any]()
    ours, reference = getattr(kernels, case.operation), getattr(kernels, f"{case.operation}_reference")
    eager = None
    match case.operation, case.shape:
        case "linear", (m, n, k):
            inputs = [first(m, k), draw(n, k, std=k**-0.5), draw(n)]
            if "residual" in case.options:
                inputs.append(draw(m, n))
                ours, reference = _last_as("residual", ours), _last_as("residual", reference)
            else:
                options = {"activation": case.options[0]}
        case "lora_linear", (m, n, k, rank):
            frozen = draw(n, k, std=k**-0.5, trained=False), draw(n, trained=False)
            inputs = [first(m, k), *frozen, draw(rank, k, std=k**-0.5), draw(n, rank, std=rank**-0.5)]
            options = {"scale": 0.5}
        case "attention", (batch, heads, queries, keys, head_dim):
            inputs = [first(batch, heads, length, head_dim) for length in (queries, keys, keys)]
            options = {"causal": "causal" in case.options}
            eager = partial(F.scaled_dot_product_attention, is_causal=options["causal"])
        case "bias_act", (rows, cols):
            inputs, options = [first(rows, cols), draw(cols)], {"activation": "gelu"}
        case "mul_add_sigmoid", (rows, cols):
            inputs = [first(rows, cols), draw(cols), draw(cols)]
        case "layer_norm", (rows, cols):
            inputs = [first(rows, cols), draw(cols), draw(cols)]
        case "add_layer_norm", (rows, cols):
            inputs = [first(rows, cols), draw(rows, cols), draw(cols), draw(cols)]
            ours, reference = _first_output(ours), _first_output(reference)
        case "cross_entropy", (rows, cols):
            inputs = [first(rows, cols), torch.randint(cols, (rows,), device=device, generator=generator)]
        case "row_sum", shape:  # With a scale and a shift, eager would need three passes, and be no rival.
            inputs, eager = [first(*shape)], partial(torch.sum, dim=-1)
        case _, shape:
            inputs = [first(*shape)]
    reference = partial(reference, **options)
    return Calls(partial(ours, **options), eager or reference, reference, inputs)


def _last_as(name: str, function: Function) -> Function:
    return lambda *inputs: function(*inputs[:-1], **{name: inputs[-1]})


def _first_output(function: Callable[..., tuple[Tensor, ...]]) -> Function:
    return lambda *inputs: function(*inputs)[0]


@contextlib.contextmanager
def precision_of(case: SweepCase) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if "tf32" in case.options else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


@torch.no_grad()
def forward(function: Function, inputs: Sequence[Tensor]) -> Tensor:
    return function(*inputs)


def both_passes(function: Function, inputs: Sequence[Tensor], grad_out: Tensor) -> list[Tensor]:
    """The output, and then the gradients."""
    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
    out = function(*leaves)
    return [
        out.detach(),
        *torch.autograd.grad(out, [leaf for leaf in leaves if leaf.requires_grad], grad_out),
    ]


def upstream_gradient(out: Tensor) -> Tensor:
    generator = torch.Generator(out.device).manual_seed(1)
    return torch.randn(out.shape, device=out.device, generator=generator).to(out.dtype)


def check(case: SweepCase, calls: Calls) -> None:
    """Our error against float64, as a norm, may be twice that of the eager twin plus one rounding."""
    wide = [
        t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t
        for t in calls.inputs
    ]
    alone = forward(calls.ours, calls.inputs)
    grad_out = upstream_gradient(alone)
    if "relu" in case.options:  # Beside the kink, rounding flips the slope.
        grad_out *= forward(calls.reference, wide) > 0.05
    exact = both_passes(calls.reference, wide, grad_out.double())
    eager, ours = (
        both_passes(function, calls.inputs, grad_out) for function in (calls.reference, calls.ours)
    )
    # cuBLAS does not always take the TF32 that it is allowed, which has float16's digits.
    rounding = torch.finfo(torch.float16 if "tf32" in case.options else alone.dtype).eps
    names = ["output without gradients", "output", *(f"gradient {place}" for place in range(1, len(exact)))]
    for name, found, rounded, true in zip(
        names, [alone, *ours], eager[:1] + eager, exact[:1] + exact, strict=True
    ):
        error, eager_error, size = (float(t.norm()) for t in (found - true, rounded - true, true))
        # A sum of few terms may cancel, and leave an error that is large beside it.
        allowed = 2 * eager_error + rounding * max(size, math.sqrt(true.numel()) * (true.numel() < 16))
        if not error <= allowed:
            raise AssertionError(
                f"the {name} of {case.title} is off by {error:.3g}, and eager's by {eager_error:.3g}"
            )
