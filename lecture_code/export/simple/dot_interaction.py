"""The dot product of every two of a sample's vectors: [..., F, D] to [..., F(F-1)/2]

A program holds one sample, of 2 to 64 vectors of up to 64 numbers, and writes only the lower triangle of
their products.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.checks import (
    backward_inputs,
    contiguous,
    expect_between,
    expect_floats,
)
from lecture_code.export.simple.parts.pairs import store_pairs, through_pairs
from lecture_code.export.simple.parts.sizes import padded


@triton.jit
def sample_tile(count: tl.tensor, dim: tl.tensor, COUNT: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """The offsets of this program's sample, and their mask."""
    vector, col = tl.arange(0, COUNT)[:, None], tl.arange(0, DIM)[None, :]
    return (tl.program_id(0) * count + vector) * dim + col, (vector < count) & (col < dim)


@triton.jit
def dot_interaction_kernel(
    features_ptr: tl.tensor, out_ptr: tl.tensor, count: tl.tensor, dim: tl.tensor, pairs: tl.tensor,
    COUNT: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    at, mask = sample_tile(count, dim, COUNT, DIM)
    store_pairs(out_ptr + tl.program_id(0) * pairs, tl.load(features_ptr + at, mask, other=0.0), count)


@triton.jit
def dot_interaction_backward_kernel(
    grad_ptr: tl.tensor, grad_out_ptr: tl.tensor, features_ptr: tl.tensor, count: tl.tensor, dim: tl.tensor,
    pairs: tl.tensor, COUNT: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    at, mask = sample_tile(count, dim, COUNT, DIM)
    vectors = tl.load(features_ptr + at, mask, other=0.0)
    tl.store(grad_ptr + at, through_pairs(grad_out_ptr + tl.program_id(0) * pairs, vectors, count), mask)


class DotInteractionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        samples, (count, dim) = features.shape[:-2].numel(), features.shape[-2:]
        pairs = count * (count - 1) // 2
        expect_between("the result's number of elements", samples * pairs, 1, 2**30)
        out = features.new_empty(*features.shape[:-2], pairs)
        dot_interaction_kernel[(samples,)](
            features, out, count, dim, pairs, COUNT=padded(count), DIM=padded(dim)
        )
        ctx.save_for_backward(features)
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> Tensor:
        grad_out, features = backward_inputs(ctx, grad_out)
        samples, (count, dim) = features.shape[:-2].numel(), features.shape[-2:]
        grad = torch.empty_like(features)
        dot_interaction_backward_kernel[(samples,)](
            grad, grad_out, features, count, dim, grad_out.shape[-1], COUNT=padded(count), DIM=padded(dim)
        )
        return grad


@torch.compiler.disable
def dot_interaction(features: Tensor) -> Tensor:
    expect_floats(features=features)
    expect_between("the number of dimensions of features", features.ndim, 2)
    expect_between("the number of vectors in features", features.shape[-2], 2, 64)
    expect_between("the width of features", features.shape[-1], 1, 64)
    return DotInteractionFunction.apply(*contiguous(features))
