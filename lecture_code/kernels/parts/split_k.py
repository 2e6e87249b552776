"""Split-K: a product with too few tiles to fill the card gives each tile to several programs.

Each takes one span of K, and stores a partial sum in float32. The caller's finishing kernel adds those in a fixed
order, and applies its epilogue.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.matmul import add_product, split_k_tile
from lecture_code.kernels.parts.operands import aligned, as_operand
from lecture_code.kernels.parts.tiling.matmul import Gemm, Tiling
from lecture_code.kernels.parts.tma import launch_described, tma_split_k_kernel
from lecture_code.kernels.support import launch


@triton.jit
def split_k_kernel(
    partials_ptr: tl.tensor, a: tl.tuple, b: tl.tuple, M: tl.tensor, N: tl.tensor, span: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    part, row, col = split_k_tile(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    first, last = part * span, tl.minimum((part + 1) * span, a.cols)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    acc = add_product(acc, aligned(a), aligned(b), row, col, first, last, BLOCK_K, PRECISION)
    tl.store(partials_ptr + (part * M + row) * N + col, acc, (row < M) & (col < N))


def partial_products(a: Tensor, b: Tensor, gemm: Gemm, tiling: Tiling) -> Tensor:
    """[parts, M, N], whose sum over the parts is a @ b."""
    partials = a.new_empty(tiling.parts, gemm.M, gemm.N, dtype=torch.float32)
    if gemm.tma:
        launch_described(
            tma_split_k_kernel, tiling.programs, a, b, tiling, partials, gemm.M, gemm.N, gemm.K, tiling.span
        )
    else:
        launch(
            split_k_kernel, tiling.programs, partials, as_operand(a), as_operand(b), gemm.M, gemm.N, tiling.span,
            **tiling.constants,
        )  # fmt: skip
    return partials
