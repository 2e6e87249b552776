"""The activations that a kernel can end with. "gelu" is the tanh form, and "gelu_exact" has the erf."""

import triton
import triton.language as tl

ACTIVATIONS = ("relu", "sigmoid", "silu", "gelu", "gelu_exact", None)
NEEDS_INPUT = ("silu", "gelu", "gelu_exact")  # Their output does not give their slope.


def check_activation(activation: str | None) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")


@triton.jit
def relu(z: tl.tensor) -> tl.tensor:
    """By default `tl.maximum` turns a NaN into 0, which would hide a run that has diverged."""
    return tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def gelu_gate(z: tl.tensor) -> tl.tensor:
    # gelu(z) = z * (1 + tanh(u)) / 2 = z * sigmoid(2u), where u = sqrt(2/π) * (z + 0.044715 z³).
    return tl.sigmoid(1.5957691216057308 * (z + 0.044715 * z * z * z))


@triton.jit
def gelu_slope(z: tl.tensor) -> tl.tensor:
    gate, rest = gelu_gate(z), gelu_gate(-z)  # rest = 1 - gate, without the cancellation.
    return gate + z * gate * rest * 1.5957691216057308 * (1 + 0.134145 * z * z)


@triton.jit
def normal_cdf(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(0.7071067811865476 * z)


@triton.jit
def gelu_exact_slope(z: tl.tensor) -> tl.tensor:
    return normal_cdf(z) + z * 0.3989422804014327 * tl.exp(-0.5 * z * z)  # The factor is 1/√(2π).


@triton.jit
def silu_slope(z: tl.tensor) -> tl.tensor:
    gate = tl.sigmoid(z)
    return gate * (1 + z * (1 - gate))


@triton.jit
def activate(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        z = relu(z)
    elif ACTIVATION == "sigmoid":
        z = tl.sigmoid(z)
    elif ACTIVATION == "gelu":
        z = z * gelu_gate(z)
    elif ACTIVATION == "gelu_exact":
        z = z * normal_cdf(z)
    elif ACTIVATION == "silu":
        z = z * tl.sigmoid(z)
    return z
