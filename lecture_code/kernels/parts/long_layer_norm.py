"""A layer norm's forward pass over rows that no tile holds. It reads them twice, the second time from the L2 cache."""

import triton
import triton.language as tl

from lecture_code.kernels.parts.alignment import aligned_like_rows
from lecture_code.kernels.parts.matmul import add_bias, load_matrix


@triton.jit
def load_summed(
    source: tl.tuple, residual: tl.tuple, total_ptr: tl.tensor, row: tl.tensor, col: tl.tensor
) -> tl.tensor:
    """x, or x + residual as it will be stored: the backward pass sees the rounded sum."""
    x = load_matrix(source, row, col).to(tl.float32)
    if residual is not None:
        x = (x + load_matrix(residual, row, col)).to(total_ptr.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def long_layer_norm_kernel(
    out_ptr: tl.tensor, total_ptr: tl.tensor, stats_ptr: tl.tensor, source: tl.tuple, residual: tl.tuple,
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, eps: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    rows, cols = source.rows, source.cols
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    lane = aligned_like_rows(tl.arange(0, BLOCK_COLS)[None, :], cols)

    # Welford's method: each lane keeps the mean of what it has seen, and the sum of squares about that mean.
    means, squares = (
        tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32),
        tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32),
    )
    for step in range(tl.cdiv(cols, BLOCK_COLS)):
        col = step * BLOCK_COLS + lane
        x = load_summed(source, residual, total_ptr, row, col)
        gap = tl.where(col < cols, x - means, 0.0)
        means += gap * tl.div_rn(1.0, step + 1.0)
        squares += gap * (x - means)
    counts = tl.cdiv(cols - lane, BLOCK_COLS).to(tl.float32)
    mean = tl.sum(counts * means, axis=1, keep_dims=True) / cols
    mean += tl.sum(counts * (means - mean), axis=1, keep_dims=True) / cols  # What rounding took from the sum.
    squares += counts * (means - mean) * (means - mean)
    rstd = tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / cols + eps)

    for start in range(0, cols, BLOCK_COLS):
        col = start + lane
        mask = (row < rows) & (col < cols)
        x = load_summed(source, residual, total_ptr, row, col)
        out = add_bias((x - mean) * rstd * tl.load(weight_ptr + col, col < cols), bias_ptr, col, cols)
        tl.store(out_ptr + row * cols + col, out, mask)
        if residual is not None:
            tl.store(total_ptr + row * cols + col, x, mask)
    if stats_ptr is not None:
        tl.store(stats_ptr + 2 * row, mean, row < rows)
        tl.store(stats_ptr + 2 * row + 1, rstd, row < rows)
