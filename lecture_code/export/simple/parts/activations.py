"""The activations, and their gradients."""

import triton
import triton.language as tl

ACTIVATION_NAMES = ("relu", "sigmoid", "silu", "gelu", "gelu_exact", None)


@triton.jit
def gelu_argument(z: tl.tensor) -> tl.tensor:
    """GELU's tanh form is z * sigmoid(this), since (1 + tanh(u)) / 2 = sigmoid(2u). The factor is 2√(2/π)."""
    return 1.5957691216 * (z + 0.044715 * z * z * z)


@triton.jit
def normal_share(z: tl.tensor) -> tl.tensor:
    """The share of the normal distribution that lies below z. The exact GELU is z times this."""
    return 0.5 + 0.5 * tl.erf(0.7071067812 * z)


@triton.jit
def apply_activation(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        z = tl.where(z < 0, 0.0, z)  # Unlike tl.maximum, this keeps a NaN.
    elif ACTIVATION == "sigmoid":
        z = tl.sigmoid(z)
    elif ACTIVATION == "gelu":
        z *= tl.sigmoid(gelu_argument(z))
    elif ACTIVATION == "gelu_exact":
        z *= normal_share(z)
    elif ACTIVATION == "silu":
        z *= tl.sigmoid(z)
    return z


@triton.jit
def through_activation(grad: tl.tensor, z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The gradient of z, from that of act(z). The sigmoid's slope is sigmoid(z) * sigmoid(-z)."""
    if ACTIVATION == "relu":
        grad = tl.where(z <= 0, 0.0, grad)
    elif ACTIVATION == "sigmoid":
        grad *= tl.sigmoid(z) * tl.sigmoid(-z)
    elif ACTIVATION == "gelu":
        u, slope_of_u = gelu_argument(z), 1.5957691216 * (1 + 3 * 0.044715 * z * z)
        grad *= tl.sigmoid(u) * (1 + z * tl.sigmoid(-u) * slope_of_u)
    elif ACTIVATION == "gelu_exact":
        grad *= normal_share(z) + z * 0.3989422804 * tl.exp(-0.5 * z * z)  # The factor is 1/√(2π).
    elif ACTIVATION == "silu":
        grad *= tl.sigmoid(z) * (1 + z * tl.sigmoid(-z))
    return grad
