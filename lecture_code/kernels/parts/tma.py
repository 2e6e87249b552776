"""The matmul's loop for Hopper cards, on their tensor memory accelerator (TMA).

In `matmul.py` every thread works out addresses and masks for its share of each tile. Here one thread names a
tile's corner, and a copy engine fetches it and fills its ragged edge with zeros. The engine needs a description
of the matrix, made on the host, and rows that start on multiples of 16 bytes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lecture_code.kernels.parts.matmul import grouped_corner
from lecture_code.kernels.parts.tiling.matmul import Gemm, Tiling, tma_pays
from lecture_code.kernels.support import launch

TENSOR_MAP_TFLOAT32 = 11  # CUDA's number for float32 that the engine rounds to TF32 as it copies.


def suits_tma(gemm: Gemm, a: Tensor, b: Tensor, *outputs: Tensor | None) -> bool:
    """Whether a @ b can run here, and is large enough to repay the descriptions. `b` may be transposed."""
    matrices = a, b.T if b.stride(0) == 1 else b, *outputs
    return tma_pays(gemm) and all(each is None or can_describe(each) for each in matrices)


def can_describe(matrix: Tensor) -> bool:
    row_bytes = matrix.stride(0) * matrix.element_size()
    return (
        matrix.stride(1) == 1
        and matrix.stride(0) >= matrix.shape[1]
        and row_bytes % 16 == matrix.data_ptr() % 16 == 0
        and row_bytes < 2**40
        and max(matrix.shape) <= 2**30  # A corner is two 32-bit numbers.
    )


def describe(matrix: Tensor, block_m: int, block_n: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, [block_m, block_n])


def launch_described(
    kernel: Any, programs: int, a: Tensor, b: Tensor, tiling: Tiling, *args: Any, **constants: Any
) -> None:
    """Launch a kernel whose first arguments are the descriptions of a and b.

    The engine copies rows as they lie. So if `b` is a transpose, the kernel is told to turn its tiles over.
    """
    turned = b.stride(0) == 1
    b_tiles = describe(b.T, tiling.n, tiling.k) if turned else describe(b, tiling.k, tiling.n)
    args, constants = (describe(a, tiling.m, tiling.k), b_tiles, *args), constants | tiling.constants
    if tiling.precision == "tf32" and a.is_cuda:
        # Triton 3.8 has `round_f32_to_tf32` for this. In 3.6, the type can only be set on the compiled kernel.
        with torch.cuda.device(a.device):
            compiled = kernel.warmup(*args, grid=(programs,), TURNED=turned, **constants)
        for description in compiled.metadata.tensordesc_meta[:2]:
            description["elem_type"] = TENSOR_MAP_TFLOAT32
    launch(kernel, programs, *args, TURNED=turned, **constants)


@triton.jit
def add_described_product(
    acc: tl.tensor, a: tl.tensor_descriptor, b: tl.tensor_descriptor, top: tl.tensor, left: tl.tensor,
    first: tl.tensor, last: tl.tensor, BLOCK_K: tl.constexpr, TURNED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """acc + the tile of a[:, first:last] @ b[first:last] whose corner is at (top, left)"""
    for start in range(first, last, BLOCK_K):
        right = b.load([left, start]).T if TURNED else b.load([start, left])
        acc = tl.dot(a.load([top, start]), right, acc)
    return acc


@triton.jit
def tma_split_k_kernel(
    a: tl.tensor_descriptor, b: tl.tensor_descriptor, partials_ptr: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, span: tl.tensor, TURNED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The twin of `split_k_kernel`."""
    tiles = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    part = tl.program_id(0) // tiles
    top, left = grouped_corner(tl.program_id(0) % tiles, M, N, BLOCK_M, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    acc = add_described_product(
        acc, a, b, top, left, part * span, tl.minimum((part + 1) * span, K), BLOCK_K, TURNED
    )
    row, col = top + tl.arange(0, BLOCK_M)[:, None], left + tl.arange(0, BLOCK_N)[None, :]
    tl.store(partials_ptr + (part * M + row) * N + col, acc, (row < M) & (col < N))
