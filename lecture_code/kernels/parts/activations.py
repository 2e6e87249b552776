"""The activations that a kernel can end with. GELU is the tanh form."""

import triton
import triton.language as tl

ACTIVATIONS = ("relu", "sigmoid", "gelu", None)


def check_activation(activation: str | None) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")


@triton.jit
def relu(z: tl.tensor) -> tl.tensor:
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
def activate(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        z = tl.where(z < 0, 0.0, z)  # tl.maximum would turn a NaN into 0, and hide a run that has diverged.
    elif ACTIVATION == "sigmoid":
        z = tl.sigmoid(z)
    elif ACTIVATION == "gelu":
        z = z * gelu_gate(z)
    return z
