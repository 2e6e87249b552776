"""The large matmul of `lora_linear`, tuned for Hopper cards. Read `lora_linear.py` first.

It is not persistent: with the adapter's product in the outer loop, Triton no longer pipelines the inner one.
"""

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dropout import Dropout, is_kept
from lecture_code.kernels.parts.matmul import add_bias, add_dot, grouped_corner, load_matrix
from lecture_code.kernels.parts.operands import aligned, as_operand
from lecture_code.kernels.parts.tiling import dot_side
from lecture_code.kernels.parts.tiling.matmul import Tiling
from lecture_code.kernels.parts.tma import add_described_product, describe, launch_described
from lecture_code.kernels.support import cdiv


@triton.jit
def tma_adapted_matmul_kernel(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, out: tl.tensor_descriptor, K: tl.tensor,
    low: tl.tuple, up: tl.tuple, bias_ptr: tl.tensor, dropout: tl.tuple,
    RANK_STEPS: tl.constexpr, BLOCK_RANK: tl.constexpr, TURNED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """out = mask(low @ up) + x @ weight + bias"""
    top, left = grouped_corner(tl.program_id(0), low.rows, up.cols, BLOCK_M, BLOCK_N)
    row, col = top + tl.arange(0, BLOCK_M)[:, None], left + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in tl.static_range(RANK_STEPS):
        rank = step * BLOCK_RANK + tl.arange(0, BLOCK_RANK)
        low_tile = load_matrix(aligned(low), row, rank[None, :])
        acc = add_dot(acc, low_tile, load_matrix(aligned(up), rank[:, None], col), PRECISION)
    if dropout is not None:
        acc = tl.where(is_kept(dropout, row, col), acc, 0.0)
    acc = add_described_product(acc, x, weight, top, left, 0, K, BLOCK_K, TURNED)
    out.store([top, left], add_bias(acc, bias_ptr, col, up.cols).to(out.dtype))


def tma_adapted_matmul_(
    out: Tensor, x: Tensor, weight: Tensor, low: Tensor, up: Tensor, bias: Tensor | None, dropout: Dropout | None,
    tiling: Tiling,
) -> None:  # fmt: skip
    block_rank = dot_side(len(up), 128 // x.itemsize)
    launch_described(
        tma_adapted_matmul_kernel, tiling.programs, x, weight, tiling, describe(out, tiling.m, tiling.n), x.shape[1],
        as_operand(low), as_operand(up), bias, dropout, RANK_STEPS=cdiv(len(up), block_rank), BLOCK_RANK=block_rank,
    )  # fmt: skip
