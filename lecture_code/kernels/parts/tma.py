"""The matmul's loop for Hopper cards, on their tensor memory accelerator (TMA).

In `matmul.py` every thread works out addresses and masks for its share of each tile. Here one thread names a
tile's corner, and a copy engine fetches it and fills its ragged edge with zeros. The engine needs a description
of the matrix, made on the host, and rows that start on multiples of 16 bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lecture_code.kernels.parts.tiling import card_of
from lecture_code.kernels.support import cdiv

TMA_DEPTH = 64


def suits_tma(a: Tensor, b: Tensor, out: Tensor) -> bool:
    """Whether `out = a @ b` can run here, and is large enough to repay the descriptions. `b` may be transposed."""
    rows, cols = out.shape
    return (
        card_of(a).is_filled_by(cdiv(rows, 128) * cdiv(cols, 128))
        and min(rows, cols) > 64
        and a.shape[1] >= TMA_DEPTH
        and a.dtype != torch.float32
        and card_of(a).is_hopper
        and all(map(can_describe, (a, b.T if b.stride(0) == 1 else b, out)))
    )


def can_describe(matrix: Tensor) -> bool:
    row_bytes = matrix.stride(0) * matrix.element_size()
    return (
        matrix.stride(1) == 1
        and matrix.stride(0) >= matrix.shape[1]
        and row_bytes % 16 == matrix.data_ptr() % 16 == 0
        and row_bytes < 2**40
        and max(matrix.shape) <= 2**30  # A corner is two 32-bit numbers.
    )


def describe(matrix: Tensor, block_rows: int, block_cols: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, [block_rows, block_cols])


def describe_operands(
    a: Tensor, b: Tensor, block_rows: int, block_cols: int
) -> tuple[TensorDescriptor, TensorDescriptor, bool]:
    """The engine copies rows as they lie. So if `b` is a transpose, the kernel is told to turn its tiles over."""
    turned = b.stride(0) == 1
    b_tiles = describe(b.T, block_cols, TMA_DEPTH) if turned else describe(b, TMA_DEPTH, block_cols)
    return describe(a, block_rows, TMA_DEPTH), b_tiles, turned


@triton.jit
def add_described_product(
    total: tl.tensor, a: tl.tensor_descriptor, b: tl.tensor_descriptor, B_TURNED: tl.constexpr,
    top: tl.tensor, left: tl.tensor, depth: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """total + the tile of a @ b whose corner is at (top, left)"""
    for start in range(0, depth, a.block_shape[1]):
        right = b.load([left, start]).T if B_TURNED else b.load([start, left])
        total = tl.dot(a.load([top, start]), right, total)
    return total
