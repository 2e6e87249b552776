"""What a launcher finds out about a GEMM's operands: how they may be multiplied, and how they can be loaded.

A thread can load 16 bytes at once, and in the background, only if the compiler knows that they are aligned, and are
all inside the matrix or all outside. Of a size or a stride, Triton notices only whether it is a multiple of 16.
`as_operand` tells it of smaller multiples. Where there are none, `packed` makes a copy whose rows are padded.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import allows_tf32
from lecture_code.kernels.parts.matmul import Matrix, as_matrix, load_matrix, store_matrix
from lecture_code.kernels.parts.tiling import card_of, tile_for
from lecture_code.kernels.parts.tiling.matmul import Gemm, float32_precision, packing_pays
from lecture_code.kernels.support import cdiv, launch, tile_indices


class Operand(NamedTuple):
    """A `Matrix` that comes in whole blocks of `row_unit` × `col_unit`. Those two are compiled in."""

    ptr: Any
    rows: Any
    cols: Any
    row_stride: Any
    col_stride: Any
    row_unit: Any
    col_unit: Any


def as_operand(matrix: Tensor | None) -> Any:
    if matrix is None:
        return None
    units = _unit(matrix.T), _unit(matrix)
    return Operand._make((*as_matrix(matrix), *(tl.constexpr(1 if unit == 16 else unit) for unit in units)))


def _unit(matrix: Tensor) -> int:
    """In how many elements at a time its rows can be loaded."""
    if matrix.stride(1) != 1 or matrix.data_ptr() % 16:
        return 1
    return math.gcd(matrix.shape[1], matrix.stride(0), 16)


def vector_bytes(matrix: Tensor) -> int:
    """The widest load that its layout allows."""
    return min(max(_unit(matrix), _unit(matrix.T)) * matrix.itemsize, 16)


@triton.jit
def aligned(operand: tl.tuple) -> tl.tuple:
    """This changes no number, but the compiler sees that a product is a multiple of its factor."""
    down, across = operand.row_unit, operand.col_unit
    return Matrix(
        operand.ptr, operand.rows // down * down, operand.cols // across * across,
        operand.row_stride // across * across, operand.col_stride // down * down,
    )  # fmt: skip


@triton.jit
def pad_kernel(out: tl.tuple, matrix: tl.tuple, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr) -> None:
    row, col = tile_indices(out.cols, BLOCK_ROWS, BLOCK_COLS)
    store_matrix(out, row, col, load_matrix(aligned(matrix), row, col))


def packed(matrix: Tensor) -> Tensor:
    """A copy with contiguous, aligned rows, which zeros lengthen to a multiple of 16."""
    out = matrix.new_empty(len(matrix), 16 * cdiv(matrix.shape[1], 16))
    tile = tile_for(out, *out.shape, elements=2048, max_cols=256 if matrix.stride(1) == 1 else 32)
    launch(
        pad_kernel, tile.programs, as_matrix(out), as_operand(matrix), BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols
    )  # fmt: skip
    return out


def pack_operand(matrix: Tensor, gemm: Gemm, is_left: bool) -> Tensor:
    """An operand [M or N, K], packed if that pays. Its padding adds nothing to the product."""
    along_k = matrix.stride(1) == 1
    if not packing_pays(gemm._replace(vector_bytes=vector_bytes(matrix)), is_left, along_k):
        return matrix
    stays_turned = matrix.stride(0) == 1 and not along_k and gemm.precision == "half"
    return packed(matrix.T).T if stays_turned else packed(matrix)


def pack_operands(a: Tensor, b: Tensor, M: int, N: int) -> tuple[Tensor, Tensor]:
    gemm = gemm_of(a, b, M, N)
    return pack_operand(a, gemm, is_left=True), pack_operand(b.T, gemm, is_left=False).T


def is_unpadded(a: Tensor, b: Tensor, out: Tensor) -> bool:
    """Whether `a @ b` still has the shape of `out`, after `pack_operands`."""
    return (len(a), b.shape[1]) == out.shape and a.shape[1] == len(b)


def uses_tf32(x: Tensor) -> bool:
    """Where torch's setting lets cuBLAS use it: on an NVIDIA card from the A100 on."""
    return x.is_cuda and x.itemsize == 4 and card_of(x).arch >= 80 and allows_tf32()


def gemm_of(a: Tensor, b: Tensor, M: int, N: int) -> Gemm:
    """The product a @ b, of which [M, N] is wanted."""
    card, K = card_of(a), a.shape[1]
    precision = "half" if a.itemsize == 2 else "tf32" if uses_tf32(a) else float32_precision(card, M, N, K)
    return Gemm(card, M, N, K, precision, min(vector_bytes(a), vector_bytes(b)))
