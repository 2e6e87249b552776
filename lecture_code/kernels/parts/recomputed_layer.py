"""The first two layers of an MLP whose input is narrow, for a large batch. Read `mlp_step.py` first.

DLRM's first layer turns 13 numbers into 512. Stored, those and their gradient cross the memory bus six times a step.
Recomputing them from the 13 takes one small `tl.dot`. So, like flash attention's scores, they never leave the chip.
"""

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.activations import relu
from lecture_code.kernels.parts.matmul import add_bias, as_matrix, load_matrix, store_matrix
from lecture_code.kernels.parts.operands import aligned, as_operand
from lecture_code.kernels.parts.tiling import card_of
from lecture_code.kernels.parts.tiling.dlrm import two_layers_blocks
from lecture_code.kernels.support import cdiv, launch, tile_indices


@triton.jit
def two_layers_kernel(
    out: tl.tuple, x: tl.tuple, first_t: tl.tuple, first_bias_ptr: tl.tensor,
    second_t: tl.tuple, second_bias_ptr: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_HIDDEN: tl.constexpr, BLOCK_OUT: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tile_indices(out.cols, BLOCK_ROWS, BLOCK_OUT)
    feature = tl.arange(0, BLOCK_IN)
    tile = load_matrix(x, row, feature[None, :])
    acc = tl.zeros([BLOCK_ROWS, BLOCK_OUT], tl.float32)
    for start in range(0, first_t.cols, BLOCK_HIDDEN):
        unit = start + tl.arange(0, BLOCK_HIDDEN)
        z = tl.dot(tile, load_matrix(first_t, feature[:, None], unit[None, :]))
        hidden = relu(add_bias(z, first_bias_ptr, unit[None, :], first_t.cols)).to(tile.dtype)
        acc = tl.dot(hidden, load_matrix(aligned(second_t), unit[:, None], col), acc)
    store_matrix(aligned(out), row, col, relu(add_bias(acc, second_bias_ptr, col, out.cols)))


@triton.jit
def two_layers_backward_kernel(
    grad_first: tl.tuple, grad_bias_ptr: tl.tensor, grad_second_t: tl.tuple, grad_z: tl.tuple, x: tl.tuple,
    first: tl.tuple, first_bias_ptr: tl.tensor, second_t: tl.tuple, span: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_HIDDEN: tl.constexpr, BLOCK_OUT: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some hidden units and a span of the rows. Its tiles have a row for each unit."""
    tiles = tl.cdiv(first.rows, BLOCK_HIDDEN)
    start = (tl.program_id(0) // tiles).to(tl.int64) * span
    unit = tl.program_id(0) % tiles * BLOCK_HIDDEN + tl.arange(0, BLOCK_HIDDEN)[:, None]
    feature, col = tl.arange(0, BLOCK_IN)[None, :], tl.arange(0, BLOCK_OUT)[None, :]
    first_tile, second_tile = load_matrix(first, unit, feature), load_matrix(aligned(second_t), unit, col)
    bias = tl.load(first_bias_ptr + unit, unit < first.rows, other=0.0).to(tl.float32)
    first_sums = tl.zeros([BLOCK_HIDDEN, BLOCK_IN], tl.float32)
    second_sums = tl.zeros([BLOCK_HIDDEN, BLOCK_OUT], tl.float32)
    bias_sums = tl.zeros([BLOCK_HIDDEN, 1], tl.float32)
    for top in range(start, tl.minimum(start + span, x.rows), BLOCK_ROWS):
        row = top + tl.arange(0, BLOCK_ROWS)[:, None]
        tile, grad_tile = load_matrix(x, row, feature), load_matrix(aligned(grad_z), row, col)
        z = tl.dot(first_tile, tile.T) + bias
        grad = tl.where(z <= 0, 0.0, tl.dot(second_tile, grad_tile.T))
        bias_sums += tl.sum(grad, axis=1, keep_dims=True)
        first_sums = tl.dot(grad.to(tile.dtype), tile, first_sums)
        second_sums = tl.dot(relu(z).to(tile.dtype), grad_tile, second_sums)
    tl.atomic_add(grad_bias_ptr + unit, bias_sums, unit < first.rows, sem="relaxed")
    add_to_matrix(grad_first, unit, feature, first_sums)
    add_to_matrix(grad_second_t, unit, col, second_sums)


@triton.jit
def add_to_matrix(matrix: tl.tuple, row: tl.tensor, col: tl.tensor, tile: tl.tensor) -> None:
    ptr = matrix.ptr + row * matrix.row_stride + col * matrix.col_stride
    tl.atomic_add(ptr, tile, (row < matrix.rows) & (col < matrix.cols), sem="relaxed")


def two_layers(x: Tensor, first: Tensor, first_bias: Tensor, second: Tensor, second_bias: Tensor) -> Tensor:
    """relu(relu(x firstᵀ + first_bias) secondᵀ + second_bias), in 16 bits."""
    out, blocks = x.new_empty(len(x), len(second)), two_layers_blocks(x, second, backward=False)
    launch(
        two_layers_kernel, cdiv(len(x), blocks["BLOCK_ROWS"]), as_operand(out), as_matrix(x), as_matrix(first.T),
        first_bias, as_operand(second.T), second_bias, **blocks,
    )  # fmt: skip
    return out


def two_layers_backward_(
    grad_first: Tensor, grad_first_bias: Tensor, grad_second: Tensor, grad_z: Tensor, x: Tensor,
    first: Tensor, first_bias: Tensor, second: Tensor,
) -> None:  # fmt: skip
    """Add to the three gradients. `grad_z` has been through the second ReLU already."""
    blocks = two_layers_blocks(x, second, backward=True)
    tiles, step = cdiv(len(first), blocks["BLOCK_HIDDEN"]), blocks["BLOCK_ROWS"]
    span = step * cdiv(len(x), step * max(card_of(x).sms // tiles, 1))
    launch(
        two_layers_backward_kernel, tiles * cdiv(len(x), span), as_matrix(grad_first), grad_first_bias,
        as_matrix(grad_second.T), as_operand(grad_z), as_matrix(x), as_matrix(first), first_bias,
        as_operand(second.T), span, **blocks,
    )  # fmt: skip
