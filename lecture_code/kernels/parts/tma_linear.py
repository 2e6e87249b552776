"""`linear`, tuned for Hopper cards. Read `linear.py` first.

The kernel is persistent: there are only as many programs as the card runs at once, and each takes tile after tile.
Its two loops are flattened into one pipeline, so the next tile's operands arrive during this tile's epilogue.
"""

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.activations import activate
from lecture_code.kernels.parts.dropout import Dropout, is_kept
from lecture_code.kernels.parts.matmul import add_bias, grouped_corner
from lecture_code.kernels.parts.tiling import card_of
from lecture_code.kernels.parts.tma import add_described_product, describe, describe_operands
from lecture_code.kernels.support import cdiv, launch, rough_tanh


@triton.jit
def store_epilogue(
    z: tl.tensor, top: tl.tensor, left: tl.tensor, out: tl.tensor_descriptor, z_out: tl.tensor_descriptor,
    residual: tl.tensor_descriptor, dropout: tl.tuple, gain: tl.tensor, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    row, col = top + tl.arange(0, z.shape[0])[:, None], left + tl.arange(0, z.shape[1])[None, :]
    if z_out is not None:
        z_out.store([top, left], z.to(z_out.dtype))
    if ACTIVATION == "gelu":  # The tensor cores idle meanwhile, so an exp and a division would cost a sixth.
        z = 0.5 * z + 0.5 * z * rough_tanh(z * (0.7978845608028654 + 0.035677408136300125 * z * z))
    else:
        z = activate(z, ACTIVATION)
    if dropout is not None:
        z = tl.where(is_kept(dropout, row, col), gain * z, 0.0)
    if residual is not None:
        z += residual.load([top, left]).to(tl.float32)
    out.store([top, left], z.to(out.dtype))


@triton.jit
def persistent_linear_kernel(
    out: tl.tensor_descriptor, z_out: tl.tensor_descriptor, residual: tl.tensor_descriptor,
    x: tl.tensor_descriptor, weight_t: tl.tensor_descriptor, TURNED: tl.constexpr,
    rows: tl.tensor, cols: tl.tensor, depth: tl.tensor, bias_ptr: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    tiles, step = tl.cdiv(rows, BLOCK_ROWS) * tl.cdiv(cols, BLOCK_COLS), tl.num_programs(0)
    finished = tl.program_id(0) - step
    for tile in tl.range(tl.program_id(0), tiles, step, flatten=True):
        top, left = grouped_corner(tile, rows, cols, BLOCK_ROWS, BLOCK_COLS)
        z = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
        z = add_described_product(z, x, weight_t, TURNED, top, left, depth)

        finished += step  # The loads have run on to the next tile, so the epilogue keeps a count of its own.
        top, left = grouped_corner(finished, rows, cols, BLOCK_ROWS, BLOCK_COLS)
        z = add_bias(z, bias_ptr, left + tl.arange(0, BLOCK_COLS)[None, :], cols)
        # A store goes through shared memory. Half a tile at a time leaves room for one more stage of loads.
        first, second = z.reshape(BLOCK_ROWS, 2, BLOCK_COLS // 2).permute(0, 2, 1).split()
        store_epilogue(first, top, left, out, z_out, residual, dropout, gain, ACTIVATION)
        store_epilogue(second, top, left + BLOCK_COLS // 2, out, z_out, residual, dropout, gain, ACTIVATION)


def persistent_linear_(
    out: Tensor, z: Tensor | None, x: Tensor, weight_t: Tensor, bias: Tensor | None, residual: Tensor | None,
    dropout: Dropout | None, gain: float, activation: str | None,
) -> None:  # fmt: skip
    rows, cols = out.shape
    wide = cdiv(cols, 128) % 2 == 0 or cols > 1024  # Otherwise much of the last wide tile would be padding.
    if wide and card_of(x).is_filled_by(cdiv(rows, 128) * cdiv(cols, 256)) and out.dtype == x.dtype:
        block_cols, side_by_side, warps, stages = 256, 1, 8, 4 if residual is None else 3
    elif residual is None:
        block_cols, side_by_side, warps, stages = 128, 2, 4, 3
    else:  # The residual's tile leaves no room for a second program.
        block_cols, side_by_side, warps, stages = 128, 1, 8, 4
    programs = min(cdiv(rows, 128) * cdiv(cols, block_cols), side_by_side * card_of(x).sms)
    halves = [None if each is None else describe(each, 128, block_cols // 2) for each in (out, z, residual)]
    launch(
        persistent_linear_kernel, programs, *halves, *describe_operands(x, weight_t, 128, block_cols),
        rows, cols, x.shape[1], bias, dropout, gain, ACTIVATION=activation, BLOCK_ROWS=128, BLOCK_COLS=block_cols,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
