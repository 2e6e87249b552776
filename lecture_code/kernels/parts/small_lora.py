"""`lora_linear` for a small layer, or for few tokens. Read `lora_linear.py` first.

Here a launch of its own for `low` would take longer than the arithmetic in it. So every program works out its rows of
`low` again, from the tiles of x that it loads anyway. The layer is linear, so under split-K each part may add its
own share of the adapter.
"""

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dropout import Dropout, is_kept
from lecture_code.kernels.parts.matmul import add_bias, add_dot, load_matrix, split_k_tile
from lecture_code.kernels.parts.operands import aligned, as_operand
from lecture_code.kernels.parts.partial_sums import add_partials, new_partials
from lecture_code.kernels.parts.tiling import dot_side
from lecture_code.kernels.parts.tiling.matmul import Tiling
from lecture_code.kernels.support import launch


@triton.jit
def small_lora_kernel(
    out_ptr: tl.tensor, low_ptr: tl.tensor, x: tl.tuple, weight: tl.tuple, down: tl.tuple, up: tl.tuple,
    bias_ptr: tl.tensor, factor: tl.tensor, x_dropout: tl.tuple, out_dropout: tl.tuple,
    M: tl.tensor, N: tl.tensor, span: tl.tensor, BLOCK_RANK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    part, row, col = split_k_tile(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    rank = tl.arange(0, BLOCK_RANK)
    up_tile = load_matrix(aligned(up), rank[:, None], col)  # Asked for now, it arrives during the loop.
    acc, low = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_RANK], tl.float32)
    for start in range(part * span, tl.minimum((part + 1) * span, x.cols), BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        tile = load_matrix(aligned(x), row, k[None, :])
        # Loaded any later, it could take the weight's place in shared memory, which ptxas 12.8 compiles wrongly.
        down_tile = load_matrix(aligned(down), k[:, None], rank[None, :])
        acc = add_dot(acc, tile, load_matrix(aligned(weight), k[:, None], col), PRECISION)
        if x_dropout is not None:
            tile = tl.where(is_kept(x_dropout, row, k[None, :]), tile, 0.0)
        low = add_dot(low, tile, down_tile, PRECISION)

    in_rank = rank[None, :] < up.rows
    low = tl.where(in_rank, factor * low, 0.0)  # An infinity in x times the padding is NaN.
    if low_ptr is not None:
        tl.store(
            low_ptr + (part * M + row) * up.rows + rank[None, :],
            low,
            (row < M) & in_rank & (tl.min(col) == 0),
        )
    low = low.to(x.ptr.dtype.element_ty)
    if out_dropout is None:
        acc = add_dot(acc, low, up_tile, PRECISION)
    else:
        adapter = add_dot(tl.zeros_like(acc), low, up_tile, PRECISION)
        acc += tl.where(is_kept(out_dropout, row, col), adapter, 0.0)
    tl.store(out_ptr + (part * M + row) * N + col, add_bias(acc, bias_ptr, col, N), (row < M) & (col < N))


def small_lora_(
    out: Tensor, low: Tensor | None, x: Tensor, weight: Tensor, down: Tensor, up: Tensor, bias: Tensor | None,
    factor: float, x_dropout: Dropout | None, out_dropout: Dropout | None, tiling: Tiling,
) -> None:  # fmt: skip
    """low = factor * mask(x) @ down, and out = mask(low @ up) + x @ weight + bias"""
    out_partials = new_partials(out, tiling.parts)
    low_partials = None if low is None else new_partials(low, tiling.parts)
    launch(
        small_lora_kernel, tiling.programs, out_partials, low_partials, *map(as_operand, (x, weight, down, up)),
        bias if tiling.parts == 1 else None, factor, x_dropout, out_dropout, *out.shape, tiling.span,
        BLOCK_RANK=dot_side(len(up)), **tiling.constants,
    )  # fmt: skip
    add_partials(out, out_partials, bias)
    if low is not None and low_partials is not None:
        add_partials(low, low_partials)
