"""out = x Wᵀ + bias, where W = q * scale + offset, and q has 4 or 8 bits

`x` is [..., K] and W is [N, K], in the format of `parts/quantization.py`. It is for inference, and has no gradient.

For a few tokens, the time is that of reading W. In groups of 64 with 16-bit scales and offsets, a weight is 0.56 bytes
at 4 bits and 1.06 at 8, where it was 2. Eager PyTorch would write W out and read it back, and so move more than it did
unquantised. The kernels unpack it in registers.

`quantized_gemv_kernel` is for one token, and `quantized_matmul_kernel` for more. For a long prompt the arithmetic
outweighs the bytes, so `dequantize_kernel` does write W out, and cuBLAS multiplies.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.cublas import compact
from lecture_code.kernels.parts.dispatch import opaque, planned
from lecture_code.kernels.parts.inference import refuse_gradient
from lecture_code.kernels.parts.matmul import (
    add_bias,
    add_dot,
    as_matrix,
    cast_operands,
    load_matrix,
    matmul_dtype,
    store_matrix,
)
from lecture_code.kernels.parts.operands import gemm_of
from lecture_code.kernels.parts.partial_sums import add_partials, new_partials
from lecture_code.kernels.parts.quantization import (
    MIN_GROUP_SIZE,
    check_format,
    check_quantized,
    pack_weight,
    unpacked_weight,
)
from lecture_code.kernels.parts.quantized import (
    as_mma_operand,
    as_quantized,
    chunk_products,
    contiguous_and_aligned,
    dequantize_chunks,
    in_mma_order,
    load_beside_chunks,
    load_groups,
    load_words,
    rows_to_load,
)
from lecture_code.kernels.parts.tiling import tile_for
from lecture_code.kernels.parts.tiling.quantized import (
    dequantizing_pays,
    quantized_gemv_tile,
    quantized_tiling,
)
from lecture_code.kernels.support import check_shape, check_tensors, flatten_rows, given, launch


def quantized_linear_reference(
    x: Tensor, packed: Tensor, scales: Tensor, offsets: Tensor, bias: Tensor | None = None
) -> Tensor:
    return F.linear(x, unpacked_weight(packed, scales, offsets, x.shape[-1]), bias)


# ---- Kernels ----


@triton.jit
def quantized_gemv(
    x_ptr: tl.tensor, weight: tl.tuple, row: tl.tensor, CHUNKS: tl.constexpr, FACTORED: tl.constexpr
) -> tl.tensor:
    """W[row] @ x, in chunks of 16 bytes. Each thread keeps sums of its own to the end."""
    acc = tl.zeros([row.shape[0], CHUNKS], tl.float32)
    for first in range(0, weight.cols // weight.chunk_size, CHUNKS):
        words = load_words(weight, row, first, CHUNKS)
        scale, offset = load_groups(weight, row, first, CHUNKS)
        xs = load_beside_chunks(weight, x_ptr, first, CHUNKS)
        acc += chunk_products(weight, words, scale, offset, xs, FACTORED)
    return tl.sum(acc, axis=1)


@triton.jit
def quantized_gemv_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, weight: tl.tuple, bias_ptr: tl.tensor,
    BLOCK_N: tl.constexpr, CHUNKS: tl.constexpr, FACTORED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    out = quantized_gemv(x_ptr, weight, row, CHUNKS, FACTORED)
    if FACTORED:  # noqa: SIM102 - This one is decided by the compiler.
        if (
            tl.sum(out * 0.0) != 0.0
        ):  # Something is not finite, and only the plain sum tells what it should be.
            for i in range(BLOCK_N):  # A row at a time, so that this rare path claims no registers.
                one = tl.program_id(0).to(tl.int64) * BLOCK_N + i + tl.arange(0, 1)
                out = tl.where(row == one, quantized_gemv(x_ptr, weight, one, CHUNKS, False), out)
    tl.store(out_ptr + row, add_bias(out, bias_ptr, row, weight.rows), row < weight.rows)


@triton.jit
def quantized_matmul_kernel(
    out_ptr: tl.tensor, x: tl.tuple, weight: tl.tuple, bias_ptr: tl.tensor, span: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """It makes the transpose, W xᵀ: wgmma takes only its left operand from registers, and wants 64 rows of that."""
    M, N = x.rows, weight.rows
    part, tile_n, tile_m = quantized_tile(M, N, BLOCK_M, BLOCK_N)
    row, m = rows_to_load(tile_n * BLOCK_N, BLOCK_N), tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    scale, offset = load_groups(weight, row, part * span // weight.chunk_size, 4)
    for start in range(part * span, tl.minimum((part + 1) * span, x.cols), BLOCK_K):  # Four chunks a step.
        first = start // weight.chunk_size
        w = dequantize_chunks(
            weight, load_words(weight, row, first, 4), scale, offset, x.ptr.dtype.element_ty
        )
        scale, offset = load_groups(weight, row, first + 4, 4)  # Triton would not load these a step ahead.
        tokens = load_matrix(x, m[:, None], start + tl.arange(0, BLOCK_K)[None, :])
        acc = add_dot(acc, as_mma_operand(w), tl.trans(in_mma_order(tokens)), PRECISION)
    m, n = m[None, :], tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    tl.store(out_ptr + (part * M + m) * N + n, add_bias(acc, bias_ptr, n, N), (m < M) & (n < N))


@triton.jit
def quantized_tile(M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """A program's part of K, and its tile along N and along M. Those that read the same weights run together."""
    program, tiles_m, tiles_n = tl.program_id(0), (M - 1) // BLOCK_M + 1, (N - 1) // BLOCK_N + 1
    tile_m, tile_n = program % tiles_m, program // tiles_m % tiles_n
    return program // (tiles_m * tiles_n), tile_n.to(tl.int64), tile_m.to(tl.int64)


@triton.jit
def dequantize_kernel(out: tl.tuple, weight: tl.tuple, BLOCK_N: tl.constexpr, CHUNKS: tl.constexpr) -> None:
    COLS: tl.constexpr = CHUNKS * weight.chunk_size
    across = tl.cdiv(out.cols, COLS)
    row = (tl.program_id(0) // across).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    first = tl.program_id(0) % across * CHUNKS
    scale, offset = load_groups(weight, row, first, CHUNKS)
    w = dequantize_chunks(
        weight, load_words(weight, row, first, CHUNKS), scale, offset, out.ptr.dtype.element_ty
    )
    store_matrix(out, row[:, None], first * weight.chunk_size + tl.arange(0, COLS)[None, :], w)


# ---- Launchers ----


def _forward_output(x: Tensor, packed: Tensor, *_: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], packed.shape[0])


@opaque(_forward_output)
def _forward(x: Tensor, packed: Tensor, scales: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    out, (M, K), N = _forward_output(x, packed), x.shape, len(packed)
    if K == 0 or out.numel() == 0:
        return out.zero_() if bias is None else out.copy_(bias)
    x, weight = contiguous_and_aligned(x), as_quantized(packed, scales, offsets, K)
    bias, chunk_size = None if bias is None else bias.contiguous(), weight.chunk_size.value
    gemm = gemm_of(x, x.T, M, N)  # The weight will be unpacked to x's dtype.
    if M == 1:
        tile = quantized_gemv_tile(gemm.card, N, K // chunk_size)
        launch(
            quantized_gemv_kernel, tile.programs, out, x, weight, bias,
            BLOCK_N=tile.rows, CHUNKS=tile.cols, FACTORED=x.itemsize == 2, num_warps=tile.warps,
        )  # fmt: skip
    elif dequantizing_pays(gemm):
        whole, tile = x.new_empty(N, K), tile_for(x, N, K // chunk_size, elements=128, max_cols=16)
        launch(
            dequantize_kernel, tile.programs, as_matrix(whole), weight, BLOCK_N=tile.rows, CHUNKS=tile.cols
        )
        if bias is None:
            torch.mm(compact(x), whole.T, out=out)
        else:
            torch.addmm(bias, compact(x), whole.T, out=out)
    else:
        tiling = quantized_tiling(gemm, chunk_size)
        partials = new_partials(out, tiling.parts)
        launch(
            quantized_matmul_kernel, tiling.programs, partials, as_matrix(x), weight,
            bias if partials is out else None, tiling.span, **tiling.constants,
        )  # fmt: skip
        add_partials(out, partials, bias)
    return out


@planned
def quantized_linear(
    x: Tensor, packed: Tensor, scales: Tensor, offsets: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`x Wᵀ + bias`, for the W that `quantize_weight` packed. The bits and the group size follow from the shapes."""
    check_tensors(x=x, scales=scales, offsets=offsets, **given(bias=bias))
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    check_quantized(packed, scales, offsets, x.shape[-1])
    if bias is not None:
        check_shape("bias", bias, (packed.shape[0],))
    refuse_gradient("quantized_linear", x=x, scales=scales, offsets=offsets, bias=bias)
    matmul_dtype(x, scales=scales)  # Under autocast they keep their own, as the kernels widen them anyway.
    rows, bias = cast_operands(flatten_rows(x), bias=bias)
    out = _forward(rows, packed, scales, offsets, bias)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], packed.shape[0])


# ---- Converting a weight ----


def dequantize_weight(packed: Tensor, scales: Tensor, offsets: Tensor, bits: int) -> Tensor:
    """The weight [N, K] that these stand for, in the dtype of `scales`. Without K, the shapes do not tell the bits."""
    check_format(bits, MIN_GROUP_SIZE)
    check_tensors(scales=scales, offsets=offsets)
    K = packed.shape[-1] * 8 // bits if isinstance(packed, Tensor) and packed.ndim else 0
    check_quantized(packed, scales, offsets, K)
    return unpacked_weight(packed, scales, offsets, K)


def quantize_weight(weight: Tensor, bits: int = 4, group_size: int = 64) -> tuple[Tensor, Tensor, Tensor]:
    """`(packed, scales, offsets)` for a weight [N, K]. It reads the values, and so waits for the GPU."""
    check_tensors(weight=weight)
    check_format(bits, group_size)
    if weight.ndim != 2 or weight.shape[1] % group_size:
        raise ValueError(
            f"weight must be a matrix whose columns are a multiple of group_size, {group_size}, "
            f"got shape {list(weight.shape)}"
        )
    return pack_weight(weight.detach(), bits, group_size)
