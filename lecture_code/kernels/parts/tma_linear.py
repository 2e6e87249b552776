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
from lecture_code.kernels.parts.tiling.matmul import Tiling
from lecture_code.kernels.parts.tma import add_described_product, describe, launch_described
from lecture_code.kernels.support import rough_tanh


@triton.jit
def quick_normal_cdf(z: tl.tensor) -> tl.tensor:
    """Φ(z) to within 1e-6, in a third of the instructions of `tl.erf`. The polynomial is a fit to log₂ Φ(-|z|)."""
    a = tl.abs(z)
    high = 0.0082429764 + a * (-8.5257367e-4 + a * (5.0632927e-5 + a * -1.2457143e-6))
    tail = tl.exp2(-1.0 + a * (-1.1511585 + a * (-0.45879966 + a * (-0.053518161 + a * high))))
    return tl.where(z < 0, tail, 1 - tail)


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
    elif ACTIVATION == "gelu_exact":
        z *= quick_normal_cdf(z)
    else:
        z = activate(z, ACTIVATION)
    if dropout is not None:
        z = tl.where(is_kept(dropout, row, col), gain * z, 0.0)
    if residual is not None:
        z += residual.load([top, left]).to(tl.float32)
    out.store([top, left], z.to(out.dtype))


@triton.jit
def persistent_linear_kernel(
    x: tl.tensor_descriptor, weight_t: tl.tensor_descriptor,
    out: tl.tensor_descriptor, z_out: tl.tensor_descriptor, residual: tl.tensor_descriptor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, bias_ptr: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    ACTIVATION: tl.constexpr, TURNED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    tiles, step = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), tl.num_programs(0)
    finished = tl.program_id(0) - step
    for tile in tl.range(tl.program_id(0), tiles, step, flatten=True):
        top, left = grouped_corner(tile, M, N, BLOCK_M, BLOCK_N)
        z = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        z = add_described_product(z, x, weight_t, top, left, 0, K, BLOCK_K, TURNED)

        finished += step  # The loads have run on to the next tile, so the epilogue keeps a count of its own.
        top, left = grouped_corner(finished, M, N, BLOCK_M, BLOCK_N)
        z = add_bias(z, bias_ptr, left + tl.arange(0, BLOCK_N)[None, :], N)
        # A store goes through shared memory. Half a tile at a time leaves room for one more stage of loads.
        first, second = z.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
        store_epilogue(first, top, left, out, z_out, residual, dropout, gain, ACTIVATION)
        store_epilogue(second, top, left + BLOCK_N // 2, out, z_out, residual, dropout, gain, ACTIVATION)


def staged_bytes(out: Tensor, x: Tensor, residual: Tensor | None) -> int:
    """The epilogue's shared memory, for each element of a tile. Mixed dtypes cannot share their buffers."""
    halves = 1 if residual is None else 2 if out.dtype == x.dtype else 4
    return halves * out.itemsize // 2


def persistent_linear_(
    out: Tensor, z: Tensor | None, x: Tensor, weight_t: Tensor, bias: Tensor | None, residual: Tensor | None,
    dropout: Dropout | None, gain: float, activation: str | None, tiling: Tiling,
) -> None:  # fmt: skip
    programs = min(tiling.tiles, tiling.per_sm * card_of(x).sms)
    halves = [
        None if each is None else describe(each, tiling.m, tiling.n // 2) for each in (out, z, residual)
    ]
    launch_described(
        persistent_linear_kernel, programs, x, weight_t, tiling, *halves, *out.shape, x.shape[1], bias, dropout, gain,
        ACTIVATION=activation,
    )  # fmt: skip
