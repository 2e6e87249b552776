"""An RMS norm over rows that no tile holds. Both passes read them twice, the second time from the L2 cache.

The backward pass has two kinds of program in one launch, like a layer norm's in `two_way_norm.py`. That also serves a
few rows with a trained weight, where it saves a launch.
"""

import triton
import triton.language as tl

from lecture_code.kernels.parts.alignment import aligned_like_rows
from lecture_code.kernels.parts.long_layer_norm import load_summed
from lecture_code.kernels.parts.matmul import load_matrix
from lecture_code.kernels.parts.partial_sums import rows_a_step, store_column_sums
from lecture_code.kernels.parts.spans import load_per_row
from lecture_code.kernels.parts.two_way_norm import load_weighted
from lecture_code.kernels.support import tile_indices


@triton.jit
def long_rms_norm_kernel(
    out_ptr: tl.tensor, total_ptr: tl.tensor, rstd_ptr: tl.tensor, source: tl.tuple, residual: tl.tuple,
    weight_ptr: tl.tensor, eps: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    rows, cols = source.rows, source.cols
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    lane = aligned_like_rows(tl.arange(0, BLOCK_COLS)[None, :], cols)
    squares = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for start in range(0, cols, BLOCK_COLS):
        x = load_summed(source, residual, total_ptr, row, start + lane)
        squares += x * x
    rstd = tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / cols + eps)

    for start in range(0, cols, BLOCK_COLS):
        col = start + lane
        mask = (row < rows) & (col < cols)
        x = load_summed(source, residual, total_ptr, row, col)
        tl.store(out_ptr + row * cols + col, x * rstd * tl.load(weight_ptr + col, col < cols), mask)
        if residual is not None:
            tl.store(total_ptr + row * cols + col, x, mask)
    if rstd_ptr is not None:
        tl.store(rstd_ptr + row, rstd, row < rows)


@triton.jit
def load_scaled(x: tl.tuple, rstd_ptr: tl.tensor, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    """x̂ = x * rstd, and rstd."""
    rstd = load_per_row(rstd_ptr, 1, row, x.rows, 0.0)
    return load_matrix(x, row, col).to(tl.float32) * rstd, rstd


@triton.jit
def store_long_rms_gradient(
    grad_x_ptr: tl.tensor, grad_out: tl.tuple, grad_total: tl.tuple, x: tl.tuple, rstd_ptr: tl.tensor,
    weight_ptr: tl.tensor, row: tl.tensor, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """One walk along the rows finds their sums, and a second one uses them."""
    lane = aligned_like_rows(tl.arange(0, BLOCK_COLS)[None, :], x.cols)
    acc = tl.zeros([row.shape[0], BLOCK_COLS], tl.float32)
    for start in range(0, x.cols, BLOCK_COLS):
        x_hat, _ = load_scaled(x, rstd_ptr, row, start + lane)
        acc += load_weighted(grad_out, weight_ptr, row, start + lane) * x_hat
    stretch = tl.sum(acc, axis=1, keep_dims=True) / x.cols
    for start in range(0, x.cols, BLOCK_COLS):
        col = start + lane
        x_hat, rstd = load_scaled(x, rstd_ptr, row, col)
        grad_x = (load_weighted(grad_out, weight_ptr, row, col) - stretch * x_hat) * rstd
        if grad_total is not None:
            grad_x += load_matrix(grad_total, row, col).to(tl.float32)
        tl.store(grad_x_ptr + row * x.cols + col, grad_x, (row < x.rows) & (col < x.cols))


@triton.jit
def store_rms_weight_gradient(
    partials_ptr: tl.tensor, grad_out: tl.tuple, x: tl.tuple, rstd_ptr: tl.tensor, programs: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    first_row, col = tile_indices(x.cols, BLOCK_ROWS, BLOCK_COLS)
    acc = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for start in range(0, x.rows, rows_a_step(programs, x.cols, acc)):
        x_hat, _ = load_scaled(x, rstd_ptr, first_row + start, col)
        acc += load_matrix(grad_out, first_row + start, col).to(tl.float32) * x_hat
    store_column_sums(partials_ptr, acc, col, x.cols)


@triton.jit
def two_way_rms_backward_kernel(
    grad_x_ptr: tl.tensor, partials_ptr: tl.tensor, grad_out: tl.tuple, grad_total: tl.tuple, x: tl.tuple,
    rstd_ptr: tl.tensor, weight_ptr: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, TALL_ROWS: tl.constexpr, TALL_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs, if there are any, sum down columns in tall tiles. The last ones take whole rows."""
    summing = tl.num_programs(0) - ((x.rows - 1) // BLOCK_ROWS + 1)
    if tl.program_id(0) < summing:
        store_rms_weight_gradient(partials_ptr, grad_out, x, rstd_ptr, summing, TALL_ROWS, TALL_COLS)
    else:
        row = (tl.program_id(0) - summing).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        store_long_rms_gradient(grad_x_ptr, grad_out, grad_total, x, rstd_ptr, weight_ptr, row, BLOCK_COLS)
