"""out[..., pair] = features[..., first, :] · features[..., second, :], for every second < first

`features` is [..., F, D], and the output is [..., F(F-1)/2], in the order of `torch.tril_indices(F, F, -1)`.

Eager PyTorch writes all F² products of a sample, and a second kernel reads them to pick the lower triangle. The
fused kernel reads the F·D numbers and writes the triangle. With F = 27 and D = 16 that is 783 numbers for 1,863.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.matmul import as_matrix, matmul_dtype
from lecture_code.kernels.parts.pairs import (
    MAX_VECTORS,
    as_vectors,
    load_vectors,
    pair_tiling,
    pairs_backward,
    samples_and_vectors,
    store_pairs,
)
from lecture_code.kernels.support import check_tensors, launch


def dot_interaction_reference(features: Tensor) -> Tensor:
    first, second = torch.tril_indices(features.shape[-2], features.shape[-2], -1, device=features.device)
    return (features @ features.mT)[..., first, second]


# ---- Kernels ----


@triton.jit
def dot_interaction_kernel(
    out: tl.tuple, features: tl.tuple,
    BLOCK_SAMPLES: tl.constexpr, BLOCK_VECTORS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    sample, top = samples_and_vectors(features.vectors, BLOCK_SAMPLES, BLOCK_VECTORS)
    first = top + tl.arange(0, BLOCK_VECTORS)[None, :, None]
    # The tiles up to the diagonal: only one, for up to 32 vectors.
    for left in range(0, top + 1, BLOCK_VECTORS):
        second = left + tl.arange(0, BLOCK_VECTORS)
        dots = tl.zeros([BLOCK_SAMPLES, BLOCK_VECTORS, BLOCK_VECTORS], tl.float32)
        for start in range(0, features.dim, BLOCK_DIM):
            col = start + tl.arange(0, BLOCK_DIM)
            a = load_vectors(features, sample, first, col[None, None, :])
            b = load_vectors(features, sample, second[None, None, :], col[None, :, None])  # Turned over.
            dots = tl.dot(a, b, dots, input_precision="ieee")
        store_pairs(out, sample, first, second[None, None, :], dots)


# ---- Launchers ----


def _forward_output(features: Tensor) -> Tensor:
    return features.new_empty(features.shape[0], features.shape[1] * (features.shape[1] - 1) // 2)


@opaque(_forward_output)
def _forward(features: Tensor) -> Tensor:
    out = _forward_output(features)
    programs, blocks = pair_tiling(features, *features.shape)
    launch(dot_interaction_kernel, programs, as_matrix(out), as_vectors(features), **blocks, num_stages=1)
    return out


# ---- Autograd ----


class DotInteraction(FusedFunction):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        ctx.save_for_backward(features)
        return _forward(features)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Tensor:
        return pairs_backward(grad_out, ctx.saved_tensors[0])


@planned
def dot_interaction(features: Tensor) -> Tensor:
    """The dot product of every two of a sample's vectors: [..., F, D] -> [..., F(F-1)/2]."""
    check_tensors(features=features)
    if features.ndim < 2 or features.shape[-2] > MAX_VECTORS:
        raise ValueError(
            f"features must have shape [..., F, D] with F at most {MAX_VECTORS:,}, got {list(features.shape)}"
        )
    flat = features.reshape(features.shape[:-2].numel(), *features.shape[-2:]).to(matmul_dtype(features))
    out = record(DotInteraction, flat) if needs_grad(flat) else _forward(flat)
    return out.view(*features.shape[:-2], out.shape[1])
