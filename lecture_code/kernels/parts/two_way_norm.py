"""A layer norm's backward pass, with two kinds of program in one launch.

The gradient of x takes sums along rows, and those of weight and bias take sums down columns. Here each has programs of
its own, at the price of reading x and the gradient again. That pays for a few rows, where it saves a launch, and for
rows so wide that `layer_norm_backward_kernel` cannot keep them in registers.
"""

import triton
import triton.language as tl

from lecture_code.kernels.parts.alignment import aligned_like_rows
from lecture_code.kernels.parts.matmul import load_matrix
from lecture_code.kernels.parts.partial_sums import rows_a_step, store_column_sums
from lecture_code.kernels.parts.spans import load_per_row
from lecture_code.kernels.support import tile_indices


@triton.jit
def load_normalised(x: tl.tuple, stats_ptr: tl.tensor, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    """x̂ = (x - mean) * rstd, and rstd."""
    mean = load_per_row(stats_ptr, 2, row, x.rows, 0.0)
    rstd = load_per_row(stats_ptr + 1, 2, row, x.rows, 0.0)
    return (load_matrix(x, row, col).to(tl.float32) - mean) * rstd, rstd


@triton.jit
def load_weighted(grad_out: tl.tuple, weight_ptr: tl.tensor, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    weight = tl.load(weight_ptr + col, col < grad_out.cols, other=0.0).to(tl.float32)
    return load_matrix(grad_out, row, col).to(tl.float32) * weight


@triton.jit
def store_norm_gradient(
    grad_x_ptr: tl.tensor, grad_out: tl.tuple, grad_total: tl.tuple, x: tl.tuple, stats_ptr: tl.tensor,
    weight_ptr: tl.tensor, row: tl.tensor, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """One walk along the rows finds the two sums, and a second one uses them."""
    first_col = aligned_like_rows(tl.arange(0, BLOCK_COLS)[None, :], x.cols)
    shift_acc = tl.zeros([row.shape[0], BLOCK_COLS], tl.float32)
    stretch_acc = tl.zeros([row.shape[0], BLOCK_COLS], tl.float32)
    for start in range(0, x.cols, BLOCK_COLS):
        col = first_col + start
        x_hat, _ = load_normalised(x, stats_ptr, row, col)
        grad = load_weighted(grad_out, weight_ptr, row, col)
        shift_acc += grad
        stretch_acc += grad * x_hat
    shift = tl.sum(shift_acc, axis=1, keep_dims=True) / x.cols
    stretch = tl.sum(stretch_acc, axis=1, keep_dims=True) / x.cols
    for start in range(0, x.cols, BLOCK_COLS):
        col = first_col + start
        x_hat, rstd = load_normalised(x, stats_ptr, row, col)
        grad_x = (load_weighted(grad_out, weight_ptr, row, col) - shift - stretch * x_hat) * rstd
        if grad_total is not None:
            grad_x += load_matrix(grad_total, row, col).to(tl.float32)
        tl.store(grad_x_ptr + row * x.cols + col, grad_x, (row < x.rows) & (col < x.cols))


@triton.jit
def store_affine_gradients(
    weight_partials_ptr: tl.tensor, bias_partials_ptr: tl.tensor, grad_out: tl.tuple, x: tl.tuple,
    stats_ptr: tl.tensor, programs: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    first_row, col = tile_indices(x.cols, BLOCK_ROWS, BLOCK_COLS)
    weight_acc = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    bias_acc = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for start in range(0, x.rows, rows_a_step(programs, x.cols, bias_acc)):
        x_hat, _ = load_normalised(x, stats_ptr, first_row + start, col)
        grad = load_matrix(grad_out, first_row + start, col).to(tl.float32)
        weight_acc += grad * x_hat
        bias_acc += grad
    store_column_sums(weight_partials_ptr, weight_acc, col, x.cols)
    store_column_sums(bias_partials_ptr, bias_acc, col, x.cols)


@triton.jit
def two_way_norm_backward_kernel(
    grad_x_ptr: tl.tensor, weight_partials_ptr: tl.tensor, bias_partials_ptr: tl.tensor,
    grad_out: tl.tuple, grad_total: tl.tuple, x: tl.tuple, stats_ptr: tl.tensor, weight_ptr: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, TALL_ROWS: tl.constexpr, TALL_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs sum down columns, in tall tiles. The last ones take whole rows."""
    summing = tl.num_programs(0) - ((x.rows - 1) // BLOCK_ROWS + 1)
    if tl.program_id(0) < summing:
        store_affine_gradients(
            weight_partials_ptr, bias_partials_ptr, grad_out, x, stats_ptr, summing, TALL_ROWS, TALL_COLS
        )
    else:
        row = (tl.program_id(0) - summing).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        store_norm_gradient(grad_x_ptr, grad_out, grad_total, x, stats_ptr, weight_ptr, row, BLOCK_COLS)
