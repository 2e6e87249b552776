"""The large matmul of `lora_linear`, tuned for Hopper cards. Read `lora_linear.py` first.

It is not persistent: with the adapter's product in the outer loop, Triton no longer pipelines the inner one.
"""

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dropout import Dropout, is_kept
from lecture_code.kernels.parts.matmul import add_bias, as_matrix, grouped_corner, load_matrix
from lecture_code.kernels.parts.tiling import card_of, dot_side
from lecture_code.kernels.parts.tma import add_described_product, describe, describe_operands
from lecture_code.kernels.support import cdiv, launch

DEEP = 2048  # From this depth on, the loop outweighs what comes before and after it.


@triton.jit
def tma_adapted_matmul_kernel(
    out: tl.tensor_descriptor, x: tl.tensor_descriptor, weight: tl.tensor_descriptor, TURNED: tl.constexpr,
    depth: tl.tensor, low: tl.tuple, up: tl.tuple, bias_ptr: tl.tensor, dropout: tl.tuple,
    RANK_STEPS: tl.constexpr, BLOCK_RANK: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """out = mask(low @ up) + x @ weight + bias"""
    top, left = grouped_corner(tl.program_id(0), low.rows, up.cols, BLOCK_ROWS, BLOCK_COLS)
    row, col = top + tl.arange(0, BLOCK_ROWS)[:, None], left + tl.arange(0, BLOCK_COLS)[None, :]
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for step in tl.static_range(RANK_STEPS):
        rank = step * BLOCK_RANK + tl.arange(0, BLOCK_RANK)
        total = tl.dot(load_matrix(low, row, rank[None, :]), load_matrix(up, rank[:, None], col), total)
    if dropout is not None:
        total = tl.where(is_kept(dropout, row, col), total, 0.0)
    total = add_described_product(total, x, weight, TURNED, top, left, depth)
    out.store([top, left], add_bias(total, bias_ptr, col, up.cols).to(out.dtype))


def adapted_tiling(
    x: Tensor, rows: int, cols: int, depth: int, rank: int, masked: bool
) -> tuple[int, dict[str, int]]:
    """A tile's width, and its options. Narrow tiles share a multiprocessor, and fill one another's pauses."""
    if depth >= DEEP and card_of(x).is_filled_by(cdiv(rows, 128) * cdiv(cols, 256)):
        return 256, {"num_warps": 8, "num_stages": 4 if rank <= 32 else 3}  # The adapter needs room too.
    return 128, {"num_warps": 8, "num_stages": 3} if masked else {"num_warps": 4, "num_stages": 2}


def tma_adapted_matmul_(
    out: Tensor, x: Tensor, weight: Tensor, low: Tensor, up: Tensor, bias: Tensor | None, dropout: Dropout | None,
) -> None:  # fmt: skip
    (rows, cols), depth, block_rank = out.shape, x.shape[1], dot_side(len(up), 64)
    block_cols, options = adapted_tiling(x, rows, cols, depth, len(up), dropout is not None)
    launch(
        tma_adapted_matmul_kernel, cdiv(rows, 128) * cdiv(cols, block_cols), describe(out, 128, block_cols),
        *describe_operands(x, weight, 128, block_cols), depth, as_matrix(low), as_matrix(up), bias, dropout,
        cdiv(len(up), block_rank), block_rank, 128, block_cols, **options,
    )  # fmt: skip
