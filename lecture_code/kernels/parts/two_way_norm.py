"""A layer norm's backward pass, with two kinds of program in one launch.

The gradient of x takes sums along rows, and those of weight and bias take sums down columns. Here each has programs of
its own, at the price of reading x and the gradient again. That pays for a few rows, where it saves a launch, and for
rows so wide that `layer_norm_backward_kernel` cannot keep them in registers.
"""

import triton
import triton.language as tl

from lecture_code.kernels.parts.matmul import load_matrix
from lecture_code.kernels.parts.partial_sums import store_column_sums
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
    shift, stretch = tl.zeros(row.shape, tl.float32), tl.zeros(row.shape, tl.float32)
    for start in range(0, x.cols, BLOCK_COLS):
        col = start + tl.arange(0, BLOCK_COLS)[None, :]
        x_hat, _ = load_normalised(x, stats_ptr, row, col)
        grad = load_weighted(grad_out, weight_ptr, row, col)
        shift += tl.sum(grad, axis=1, keep_dims=True)
        stretch += tl.sum(grad * x_hat, axis=1, keep_dims=True)
    shift, stretch = shift / x.cols, stretch / x.cols
    for start in range(0, x.cols, BLOCK_COLS):
        col = start + tl.arange(0, BLOCK_COLS)[None, :]
        x_hat, rstd = load_normalised(x, stats_ptr, row, col)
        grad_x = (load_weighted(grad_out, weight_ptr, row, col) - shift - stretch * x_hat) * rstd
        if grad_total is not None:
            grad_x += load_matrix(grad_total, row, col).to(tl.float32)
        tl.store(grad_x_ptr + row * x.cols + col, grad_x, (row < x.rows) & (col < x.cols))


@triton.jit
def two_way_norm_backward_kernel(
    grad_x_ptr: tl.tensor, weight_partials_ptr: tl.tensor, bias_partials_ptr: tl.tensor,
    grad_out: tl.tuple, grad_total: tl.tuple, x: tl.tuple, stats_ptr: tl.tensor, weight_ptr: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, TALL_ROWS: tl.constexpr, TALL_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs take a tall tile each, for the sums down columns. The last ones take whole rows."""
    row_program = tl.program_id(0) - (tl.num_programs(0) - ((x.rows - 1) // BLOCK_ROWS + 1))
    if row_program >= 0:
        whole_rows = row_program.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        store_norm_gradient(
            grad_x_ptr, grad_out, grad_total, x, stats_ptr, weight_ptr, whole_rows, BLOCK_COLS
        )
    else:
        row, col = tile_indices(x.cols, TALL_ROWS, TALL_COLS)
        x_hat, _ = load_normalised(x, stats_ptr, row, col)
        grad = load_matrix(grad_out, row, col).to(tl.float32)
        store_column_sums(weight_partials_ptr, grad * x_hat, row, col, x.rows, x.cols)
        store_column_sums(bias_partials_ptr, grad, row, col, x.rows, x.cols)
