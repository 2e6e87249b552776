"""The dot products among a sample's vectors, which are the rows of one tile."""

import triton
import triton.language as tl


@triton.jit
def store_pairs(out_ptr: tl.tensor, vectors: tl.tensor, count: tl.tensor) -> None:
    """Stores the lower triangle of vectors @ vectorsᵀ, row after row."""
    first, second = tl.arange(0, vectors.shape[0])[:, None], tl.arange(0, vectors.shape[0])[None, :]
    dots = tl.dot(vectors, tl.trans(vectors), input_precision="ieee")
    tl.store(out_ptr + first * (first - 1) // 2 + second, dots, (second < first) & (first < count))


@triton.jit
def through_pairs(grad_ptr: tl.tensor, vectors: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A vector's gradient is the sum of the other vectors, each times the gradient of their pair."""
    i, j = tl.arange(0, vectors.shape[0])[:, None], tl.arange(0, vectors.shape[0])[None, :]
    first, second = tl.maximum(i, j), tl.minimum(i, j)
    weights = tl.load(
        grad_ptr + first * (first - 1) // 2 + second, (second < first) & (first < count), other=0.0
    )
    return tl.dot(weights, vectors, input_precision="ieee")
