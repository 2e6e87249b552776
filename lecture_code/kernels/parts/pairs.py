"""What the two dot interactions share. Their tiles are 3-D: [samples, vectors, numbers of a vector].

The pairs (first, second), with second < first, are numbered row by row, as `torch.tril_indices` lists them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import opaque
from lecture_code.kernels.parts.matmul import as_matrix
from lecture_code.kernels.parts.tiling import block_for, dot_side
from lecture_code.kernels.support import cdiv, launch

MAX_VECTORS = 32_768  # The pairs' numbers then fit in 32 bits.


class Vectors(NamedTuple):
    """A tensor [samples, vectors, dim]. A sample's numbers lie side by side."""

    ptr: Any
    samples: Any
    vectors: Any
    dim: Any
    sample_stride: Any


def as_vectors(tensor: Tensor | None) -> Any:
    if tensor is not None and not tensor[:1].is_contiguous():
        tensor = tensor.contiguous()
    return None if tensor is None else Vectors._make((tensor, *tensor.shape, tensor.stride(0)))


def pair_tiling(like: Tensor, samples: int, count: int, dim: int) -> tuple[int, dict[str, int]]:
    """The number of programs, and the launch's constants. Each of four warps gets a sample."""
    block_samples, block_vectors = block_for(like, samples, 4, most=256), dot_side(count, 32)
    blocks = {"BLOCK_SAMPLES": block_samples, "BLOCK_VECTORS": block_vectors, "BLOCK_DIM": dot_side(dim, 32)}
    return cdiv(samples, block_samples) * cdiv(count, block_vectors), blocks


@triton.jit
def samples_and_vectors(
    count: tl.tensor, BLOCK_SAMPLES: tl.constexpr, BLOCK_VECTORS: tl.constexpr
) -> tl.tensor:
    """This program's samples, along axis 0, and where its vectors start."""
    tiles = (count - 1) // BLOCK_VECTORS + 1
    sample = (tl.program_id(0) // tiles).to(tl.int64) * BLOCK_SAMPLES + tl.arange(0, BLOCK_SAMPLES)
    return sample[:, None, None], tl.program_id(0) % tiles * BLOCK_VECTORS


@triton.jit
def locate_vectors(source: tl.tuple, sample: tl.tensor, vector: tl.tensor, col: tl.tensor) -> tl.tensor:
    """A tile's pointers, and its mask."""
    ptr = source.ptr + sample * source.sample_stride + vector.to(tl.int64) * source.dim + col
    return ptr, (sample < source.samples) & (vector < source.vectors) & (col < source.dim)


@triton.jit
def load_vectors(source: tl.tuple, sample: tl.tensor, vector: tl.tensor, col: tl.tensor) -> tl.tensor:
    ptr, mask = locate_vectors(source, sample, vector, col)
    return tl.load(ptr, mask, other=0.0)


@triton.jit
def locate_pairs(pairs: tl.tuple, sample: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """A tile's pointers, and its mask. The compiler must see that neighbours in `second` lie side by side."""
    number = first * (first - 1) // 2 + second
    ptr = pairs.ptr + sample * pairs.row_stride + number.to(tl.int64) * pairs.col_stride
    return ptr, (sample < pairs.rows) & (second < first) & (number < pairs.cols)


@triton.jit
def store_pairs(
    out: tl.tuple, sample: tl.tensor, first: tl.tensor, second: tl.tensor, dots: tl.tensor
) -> None:
    ptr, mask = locate_pairs(out, sample, first, second)
    tl.store(ptr, dots, mask)


@triton.jit
def load_pairs(pairs: tl.tuple, sample: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    ptr, mask = locate_pairs(pairs, sample, first, second)
    return tl.load(ptr, mask, other=0.0)


@triton.jit
def vector_gradients(
    grad_pairs: tl.tuple, source: tl.tuple, sample: tl.tensor, top: tl.tensor, col: tl.tensor,
    count: tl.tensor, BLOCK_VECTORS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A vector's gradient is the sum of all the others, each times the gradient of its pair with this one."""
    grad = tl.zeros([sample.shape[0], BLOCK_VECTORS, col.shape[2]], tl.float32)
    down, across = tl.arange(0, BLOCK_VECTORS)[None, :, None], tl.arange(0, BLOCK_VECTORS)[None, None, :]
    for left in range(0, count, BLOCK_VECTORS):
        # Only the tiles up to the diagonal are stored. The others are their mirror images.
        stored = load_pairs(grad_pairs, sample, tl.maximum(top, left) + down, tl.minimum(top, left) + across)
        weights = tl.where(left + across < top + down, stored, tl.permute(stored, (0, 2, 1)))
        grad = tl.dot(weights, load_vectors(source, sample, left + down, col), grad, input_precision="ieee")
    return grad


@triton.jit
def pairs_backward_kernel(
    grad_ptr: tl.tensor, grad_pairs: tl.tuple, source: tl.tuple,
    BLOCK_SAMPLES: tl.constexpr, BLOCK_VECTORS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    sample, top = samples_and_vectors(source.vectors, BLOCK_SAMPLES, BLOCK_VECTORS)
    vector = top + tl.arange(0, BLOCK_VECTORS)[None, :, None]
    for start in range(0, source.dim, BLOCK_DIM):
        col = start + tl.arange(0, BLOCK_DIM)[None, None, :]
        _, mask = locate_vectors(source, sample, vector, col)
        grad = vector_gradients(grad_pairs, source, sample, top, col, source.vectors, BLOCK_VECTORS)
        tl.store(grad_ptr + (sample * source.vectors + vector) * source.dim + col, grad, mask)


@opaque(lambda _, vectors: vectors.new_empty(vectors.shape))
def pairs_backward(grad_pairs: Tensor, vectors: Tensor) -> Tensor:
    """The gradient of `vectors` [samples, count, dim], from that of their dot products [samples, pairs]."""
    grad = vectors.new_empty(vectors.shape)
    programs, blocks = pair_tiling(vectors, *vectors.shape)
    launch(
        pairs_backward_kernel, programs, grad, as_matrix(grad_pairs), as_vectors(vectors), **blocks, num_stages=1,
    )  # fmt: skip
    return grad
