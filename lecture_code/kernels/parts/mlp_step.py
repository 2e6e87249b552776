"""The kernels of an MLP's training step, for a caller that schedules the backward pass itself.

Autograd sees one layer at a time. Without it, a layer's ReLU and bias gradient can be the epilogue of the matmul
of the layer above. Gradients of parameters are added with atomics into float32 buffers, which the caller zeroes.
These launchers check nothing.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.matmul import (
    add_product,
    as_matrix,
    grouped_tile,
    load_matrix,
    split_k_tile,
    store_matrix,
)
from lecture_code.kernels.parts.operands import gemm_of
from lecture_code.kernels.parts.tiling import block_for, card_of, dot_side, tile_for
from lecture_code.kernels.parts.tiling.matmul import atomic_tiling, input_gradient_tiling
from lecture_code.kernels.support import cdiv, launch, tile_indices

# ---- Casting the weights and the counts ----


@triton.jit
def pack_kernel(_: tl.tensor, sources: tl.tuple, targets: tl.tuple, BLOCK: tl.constexpr) -> None:
    """The programs are numbered through all the matrices. One that took a piece of each would wait for each in turn."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    for place in tl.static_range(len(sources)):
        target = targets[place]
        size = tl.cdiv(tl.cast(target.rows, tl.int64) * target.cols, BLOCK) * BLOCK
        if (start >= 0) & (start < size):
            index = start + tl.arange(0, BLOCK)
            row, col = index // target.cols, index % target.cols
            store_matrix(target, row, col, load_matrix(sources[place], row, col))
        start -= size


def pack_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Cast every source matrix into its target in one launch. A wider target is padded with zeros."""
    block = block_for(targets[0], max(target.numel() for target in targets), 512)
    launch(
        pack_kernel, sum(cdiv(target.numel(), block) for target in targets), targets[0],
        tuple(map(as_matrix, sources)), tuple(map(as_matrix, targets)), BLOCK=block,
    )  # fmt: skip


@triton.jit
def signed_log_kernel(
    out: tl.tuple, counts: tl.tuple, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> None:
    row, col = tile_indices(out.cols, BLOCK_ROWS, BLOCK_COLS)
    count = load_matrix(counts, row, col).to(tl.float32)
    store_matrix(out, row, col, tl.where(count < 0, -1.0, 1.0) * tl.log(1 + tl.abs(count)))


def signed_log(counts: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """sign(counts) * log(1 + |counts|), cast, and padded with zeros to `width` columns."""
    out = counts.new_empty(len(counts), width, dtype=dtype)
    tile = tile_for(out, len(out), width, elements=1024, max_cols=64)
    launch(
        signed_log_kernel,
        tile.programs,
        as_matrix(out),
        as_matrix(counts),
        BLOCK_ROWS=tile.rows,
        BLOCK_COLS=tile.cols,
    )
    return out


# ---- A bias's gradient ----


@triton.jit
def add_column_sums(sums_ptr: tl.tensor, tile: tl.tensor, col: tl.tensor, cols: tl.tensor) -> None:
    tl.atomic_add(sums_ptr + col, tl.sum(tile, axis=0, keep_dims=True), col < cols, sem="relaxed")


@triton.jit
def through_relu(
    grad: tl.tensor, x: tl.tensor, grad_bias_ptr: tl.tensor, col: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """Take a gradient back through x = relu(z + bias). Rows past the end have x = 0, so they add nothing."""
    if grad_bias_ptr is not None:
        grad = tl.where(x <= 0, 0.0, grad)
        add_column_sums(grad_bias_ptr, grad, col, cols)
    return grad


# ---- The last layer and the loss ----


@triton.jit
def click_loss_kernel(
    grad_x: tl.tuple, x: tl.tuple, weight: tl.tuple, bias_ptr: tl.tensor, labels: tl.tuple, share: tl.tensor,
    loss_ptr: tl.tensor, grad_weight_ptr: tl.tensor, grad_bias_ptr: tl.tensor, grad_bias_below_ptr: tl.tensor,
    span: tl.tensor, ONE_TILE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a span of rows and a tile of columns. Atomics on one address queue up, so it adds but once."""
    tiles, zero = tl.cdiv(x.cols, BLOCK_COLS), tl.zeros([1, 1], tl.int32)
    first, left = (tl.program_id(0) // tiles).to(tl.int64) * span, tl.program_id(0) % tiles * BLOCK_COLS
    col = left + tl.arange(0, BLOCK_COLS)[None, :]
    weights, bias = load_matrix(weight, zero, col), tl.load(bias_ptr)
    loss, grad_bias = tl.zeros([BLOCK_ROWS, 1], tl.float32), tl.zeros([BLOCK_ROWS, 1], tl.float32)
    grad_weight = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    grad_bias_below = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for top in range(first, tl.minimum(first + span, x.rows), BLOCK_ROWS):
        row = top + tl.arange(0, BLOCK_ROWS)[:, None]
        tile, label = load_matrix(x, row, col).to(tl.float32), load_matrix(labels, row, zero).to(tl.float32)
        logit = bias + tl.sum(tile * weights, axis=1, keep_dims=True)
        if not ONE_TILE:
            for step in range(1, tiles):
                other = (left // BLOCK_COLS + step) % tiles * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
                logit += tl.sum(
                    load_matrix(x, row, other) * load_matrix(weight, zero, other), 1, keep_dims=True
                )

        # The binary cross-entropy, in the form whose exp cannot overflow. `share` is 1 / rows.
        losses = tl.where(logit < 0, 0.0, logit) - logit * label + tl.log(1 + tl.exp(-tl.abs(logit)))
        grad_logit = tl.where(row < x.rows, share * (tl.sigmoid(logit) - label), 0.0)
        loss += tl.where(row < x.rows, share * losses, 0.0)
        grad_bias += grad_logit
        grad_weight += grad_logit * tile
        grad = grad_logit * weights
        if grad_bias_below_ptr is not None:
            grad = tl.where(tile <= 0, 0.0, grad)
            grad_bias_below += grad
        store_matrix(grad_x, row, col, grad)

    add_column_sums(grad_weight_ptr, grad_weight, col, weight.cols)
    if grad_bias_below_ptr is not None:
        add_column_sums(grad_bias_below_ptr, grad_bias_below, col, x.cols)
    if left == 0:
        tl.atomic_add(loss_ptr, tl.sum(loss), sem="relaxed")
        tl.atomic_add(grad_bias_ptr, tl.sum(grad_bias), sem="relaxed")


def click_loss_(
    loss: Tensor, grad_weight: Tensor, grad_bias: Tensor, grad_bias_below: Tensor | None,
    x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor,
) -> Tensor:  # fmt: skip
    """The last layer (one float32 output), the mean loss, and their whole backward pass. Returns x's gradient.

    With `grad_bias_below`, x came out of a ReLU, and the gradient is taken through that too.
    """
    grad_x, (rows, cols) = torch.empty_like(x), x.shape
    block_cols = dot_side(cols, 512)
    block_rows = block_for(x, rows, 4096 // block_cols, most=512)
    span = block_rows * cdiv(rows, block_rows * 2 * card_of(x).sms)
    launch(
        click_loss_kernel, cdiv(rows, span) * cdiv(cols, block_cols), *map(as_matrix, (grad_x, x, weight)), bias,
        as_matrix(labels[:, None]), 1 / rows, loss, grad_weight, grad_bias, grad_bias_below,
        span, ONE_TILE=cols <= block_cols, BLOCK_ROWS=block_rows, BLOCK_COLS=block_cols, num_warps=8,
    )  # fmt: skip
    return grad_x


# ---- A hidden layer's gradients ----


@triton.jit
def input_gradient_kernel(
    grad_x: tl.tuple, grad_z: tl.tuple, weight: tl.tuple, x: tl.tuple, grad_bias_below_ptr: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row, col = grouped_tile(tl.program_id(0), x.rows, x.cols, BLOCK_M, BLOCK_N)
    if weight is None:
        grad = load_matrix(grad_z, row, col).to(tl.float32)
    else:
        grad = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        grad = add_product(grad, grad_z, weight, row, col, 0, grad_z.cols, BLOCK_K, PRECISION)
    store_matrix(
        grad_x, row, col, through_relu(grad, load_matrix(x, row, col), grad_bias_below_ptr, col, x.cols)
    )


def input_gradient_(
    grad_bias_below: Tensor | None, grad_z: Tensor, weight: Tensor | None, x: Tensor
) -> Tensor:
    """`grad_z @ weight`, or `grad_z` if there is no weight. With `grad_bias_below`, taken through x's ReLU."""
    grad_x = torch.empty_like(x)
    tiling = input_gradient_tiling(gemm_of(grad_z, grad_z if weight is None else weight, *x.shape))
    launch(
        input_gradient_kernel, tiling.programs, *map(as_matrix, (grad_x, grad_z, weight, x)), grad_bias_below,
        **tiling.constants,
    )  # fmt: skip
    return grad_x


@triton.jit
def weight_gradient_kernel(
    grad_weight: tl.tuple, grad_z_t: tl.tuple, x: tl.tuple, span: tl.tensor, factor: tl.tensor, rate_ptr: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The result is small and K is the whole batch, so this is split-K: a program takes one span of the samples."""
    M, N = grad_weight.rows, grad_weight.cols
    part, row, col = split_k_tile(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    first, last = part * span, tl.minimum((part + 1) * span, x.rows)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    acc = add_product(acc, grad_z_t, x, row, col, first, last, BLOCK_K, PRECISION)
    if rate_ptr is not None:
        factor *= tl.load(rate_ptr)
    tl.atomic_add(grad_weight.ptr + row * N + col, factor * acc, (row < M) & (col < N), sem="relaxed")


def weight_gradient_(
    grad_weight: Tensor, grad_z: Tensor, x: Tensor, factor: float = 1.0, rate: Tensor | None = None
) -> None:
    """grad_weight += factor * rate * grad_zᵀ x. Columns that only pad x are left out.

    `rate` is a float32 scalar on the device, so that each replay of a CUDA graph reads it anew.
    """
    tiling = atomic_tiling(gemm_of(grad_z.T, x, *grad_weight.shape))
    launch(
        weight_gradient_kernel, tiling.programs, *map(as_matrix, (grad_weight, grad_z.T, x)), tiling.span,
        float(factor), rate, **tiling.constants,
    )  # fmt: skip
