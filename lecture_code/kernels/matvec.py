"""out = rms_norm(x) Wᵀ + bias + residual, and SwiGLU of two such products, for the few tokens of a decoding step

Each weight is read once and used once for each token, so the time is the weight's bytes over HBM's bandwidth. Eager
PyTorch adds a dozen launches on a few kilobytes, and on an H100 each costs as much as 5 MB of weights would. Here the
norm is a prologue of the product, and the rest is its epilogue. The products are in `parts/few_tokens.py`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.activations import activate
from lecture_code.kernels.parts.dispatch import opaque, planned
from lecture_code.kernels.parts.few_tokens import first_weights, project, tokens_and_tile, wait_for_tokens
from lecture_code.kernels.parts.inference import refuse_gradient
from lecture_code.kernels.parts.matmul import as_matrix, check_layer, load_matrix, matmul_dtype, store_matrix
from lecture_code.kernels.parts.projection import (
    Norm,
    Projection,
    Weights,
    as_tokens,
    as_weights,
    cast_for_prologue,
    check_prologue,
    prologue_reference,
    tiling_of,
)
from lecture_code.kernels.parts.tiling.matvec import MatvecTiling
from lecture_code.kernels.support import (
    cdiv,
    check_shape,
    check_tensors,
    flatten_rows,
    launch,
    promoted_dtype,
)


def matvec_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None = None,
    *, norm_weight: Tensor | None = None, eps: float = 1e-6, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out = F.linear(prologue_reference(x, norm_weight, eps), weight, bias)
    return out if residual is None else out + residual


def swiglu_matvec_reference(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, *, norm_weight: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    x = prologue_reference(x, norm_weight, eps)
    return F.silu(F.linear(x, gate_weight)) * F.linear(x, up_weight)


# ---- Kernels ----


@triton.jit
def matvec_kernel(
    out: tl.tuple, tokens: tl.tuple, layers: tl.tuple, residual: tl.tuple,
    LAYERS: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The layers' outputs lie side by side. The loop is unrolled, and a program takes part in one of them."""
    m, tile = tokens_and_tile(tokens, BLOCK_M)
    left = 0
    for which in tl.static_range(LAYERS):
        if (tile >= 0) & (tile * BLOCK_N < layers[which].rows):
            n = tile * BLOCK_N + tl.arange(0, BLOCK_N)
            col = left + n[None, :]
            first = first_weights(layers[which], n, None, None, BLOCK_K) if BLOCK_M == 1 else None
            wait_for_tokens(tokens, EARLY)
            added = None if residual is None else load_matrix(residual, m, col)
            z, _ = project(tokens, m, first, layers[which], n, None, None, BLOCK_K, PRECISION)
            z = activate(z, ACTIVATION)
            if added is not None:
                z += added.to(tl.float32)
            tl.store(
                out.ptr + m.to(tl.int64) * out.cols + col,
                z,
                (m < out.rows) & (n[None, :] < layers[which].rows),
            )
        tile -= tl.cdiv(layers[which].rows, BLOCK_N)
        left += layers[which].rows


@triton.jit
def swiglu_matvec_kernel(
    out: tl.tuple, tokens: tl.tuple, gate_layer: tl.tuple, up_layer: tl.tuple,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    m, tile = tokens_and_tile(tokens, BLOCK_M)
    n = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    first = first_weights(gate_layer, n, up_layer, n, BLOCK_K) if BLOCK_M == 1 else None
    wait_for_tokens(tokens, EARLY)
    gate, up = project(tokens, m, first, gate_layer, n, up_layer, n, BLOCK_K, PRECISION)
    store_matrix(out, m, n[None, :], gate * tl.sigmoid(gate) * up)


# ---- Launchers ----
# x is a matrix. `early` promises that no launch still in flight writes anything but x and the residual.


def side_by_side(
    x: Tensor, norm: Norm | None, layers: Sequence[Projection],
    activation: str | None = None, residual: Tensor | None = None, early: bool = False,
) -> Tensor:  # fmt: skip
    """`act(layer(norm(x))) + residual`, with the layers' outputs as the columns of one matrix."""
    out = x.new_empty(len(x), sum(len(layer.weight) for layer in layers), dtype=promoted_dtype(x, residual))
    if out.numel():
        weights, tiling = weights_and_tiling(x, norm, layers, False, early)
        launch(
            matvec_kernel, tiling.down * sum(cdiv(each.rows, tiling.rows) for each in weights),
            as_matrix(out), as_tokens(x, norm), weights, as_matrix(residual),
            LAYERS=len(layers), ACTIVATION=activation, **tiling.constants,
        )  # fmt: skip
    return out


def weights_and_tiling(
    x: Tensor, norm: Norm | None, layers: Sequence[Projection], paired: bool, early: bool
) -> tuple[tuple[Weights, ...], MatvecTiling]:
    """If any layer has an adapter, this launches norm(x) Aᵀ for them all."""
    lora_as = [Projection(layer.lora_a) for layer in layers if layer.lora_a is not None]
    weights = as_weights(layers, x.shape[1], side_by_side(x, norm, lora_as, early=early) if lora_as else None)
    # A kernel that starts early reads its weights before it waits, and a copy of them may still be in flight.
    copied = any(
        each.quantized is not None
        and {*map(id, each.quantized[:3])} != {id(layer.weight), id(layer.scales), id(layer.offsets)}
        for each, layer in zip(weights, layers, strict=True)
    )
    return weights, tiling_of(x, weights, paired, early and not copied)


def gated(x: Tensor, norm: Norm | None, gate: Projection, up: Projection, early: bool = False) -> Tensor:
    out = x.new_empty(len(x), len(gate.weight))
    if out.numel():
        weights, tiling = weights_and_tiling(x, norm, (gate, up), True, early)
        launch(
            swiglu_matvec_kernel, tiling.down * cdiv(out.shape[1], tiling.rows),
            as_matrix(out), as_tokens(x, norm), *weights, **tiling.constants,
        )  # fmt: skip
    return out


def _matvec_output(x: Tensor, weight: Tensor, residual: Tensor | None, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=promoted_dtype(x, residual))


def _gated_output(x: Tensor, gate_weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], gate_weight.shape[0])


@opaque(_matvec_output)
def _matvec(
    x: Tensor, weight: Tensor, residual: Tensor | None, bias: Tensor | None, norm_weight: Tensor | None, eps: float
) -> Tensor:  # fmt: skip
    norm = None if norm_weight is None else Norm(norm_weight, eps)
    return side_by_side(x, norm, [Projection(weight, bias)], residual=residual)


@opaque(_gated_output)
def _swiglu_matvec(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, norm_weight: Tensor | None, eps: float
) -> Tensor:
    norm = None if norm_weight is None else Norm(norm_weight, eps)
    return gated(x, norm, Projection(gate_weight), Projection(up_weight))


@planned
def matvec(
    x: Tensor, weight: Tensor, bias: Tensor | None = None,
    *, norm_weight: Tensor | None = None, eps: float = 1e-6, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`rms_norm(x, norm_weight, eps) Wᵀ + bias + residual`. It is for 1 to 16 tokens, and right for more."""
    check_layer(x, weight, bias)
    eps, shape = check_prologue(x, norm_weight, eps), (*x.shape[:-1], weight.shape[0])
    if residual is not None:
        check_tensors(x=x, residual=residual)
        check_shape("residual", residual, shape)
    refuse_gradient("matvec", x=x, weight=weight, bias=bias, norm_weight=norm_weight, residual=residual)
    dtype, (rows, weight, bias) = cast_for_prologue(flatten_rows(x), norm_weight, weight=weight, bias=bias)
    if residual is not None:  # Autocast does not round it, and the sum of two dtypes is float32.
        dtype = dtype if residual.dtype == matmul_dtype(x, residual=residual) else torch.float32
        residual = flatten_rows(residual)
    return _matvec(rows, weight, residual, bias, norm_weight, eps).view(shape).to(dtype)


@planned
def swiglu_matvec(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, *, norm_weight: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    """`silu(y gate_weightᵀ) * (y up_weightᵀ)`, where y is `rms_norm(x, norm_weight, eps)`. It is for 1 to 16 tokens."""
    check_tensors(x=x, gate_weight=gate_weight, up_weight=up_weight)
    eps = check_prologue(x, norm_weight, eps)
    check_shape("gate_weight", gate_weight, (*gate_weight.shape[:1], x.shape[-1]))
    check_shape("up_weight", up_weight, gate_weight.shape)
    refuse_gradient(
        "swiglu_matvec", x=x, gate_weight=gate_weight, up_weight=up_weight, norm_weight=norm_weight
    )
    weights = {"gate_weight": gate_weight, "up_weight": up_weight}
    dtype, (rows, gate, up) = cast_for_prologue(flatten_rows(x), norm_weight, **weights)
    return _swiglu_matvec(rows, gate, up, norm_weight, eps).view(*x.shape[:-1], gate.shape[0]).to(dtype)
