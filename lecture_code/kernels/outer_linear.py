"""out = (x ⊗ x) Wᵀ + bias, that is, out[o] = bias[o] + Σ x[i] x[j] W[o, i·n + j]

`x` is [..., n] and W is [outputs, n²]: a linear layer on the products of every two numbers of a row.

Eager PyTorch stores the n² products of each row, and later their gradient, and moves them seven times in all.
With n = 432 that is 186,624 numbers a row. Here a tile of products is made in registers just before it is
multiplied, in the backward pass too. And since x[i] x[j] = x[j] x[i], only S = W + Wᵀ (over i and j) matters:

    out[o] = ½ Σ x[i] x[j] S[o, i, j]        grad_x[i] = Σ grad_out[o] x[j] S[o, i, j]

so the forward pass skips nearly half of the pairs, and the gradient of x takes one product and not two. The
gradient of W is symmetric, so half of it is computed and stored twice.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.matmul import (
    add_bias,
    add_dot,
    as_matrix,
    check_layer,
    grouped_tile,
    load_matrix,
    matmul_dtype,
    store_matrix,
)
from lecture_code.kernels.parts.operands import gemm_of, uses_tf32
from lecture_code.kernels.parts.partial_sums import add_partials
from lecture_code.kernels.parts.tiling import block_for, dot_side
from lecture_code.kernels.parts.tiling.matmul import outer_gradient_blocks, outer_tiling
from lecture_code.kernels.support import cdiv, flatten_rows, launch

MAX_INPUTS = 32_768  # The products' numbers then fit in 32 bits.


def outer_linear_reference(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear((x.unsqueeze(-1) @ x.unsqueeze(-2)).flatten(-2), weight, bias)


# ---- Kernels ----


@triton.jit
def symmetrise_kernel(sym_ptr: tl.tensor, weight: tl.tuple, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    """S[o] = W[o] + W[o]ᵀ, in the matmul's dtype. Under autocast this takes the place of the weight's cast."""
    across = (n - 1) // BLOCK + 1
    out, tile = (tl.program_id(0) // (across * across)).to(tl.int64), tl.program_id(0) % (across * across)
    i = tile // across * BLOCK + tl.arange(0, BLOCK)[:, None]
    j = tile % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask, ptr = (i < n) & (j < n), weight.ptr + out * weight.row_stride
    here = tl.load(ptr + (i * n + j).to(tl.int64) * weight.col_stride, mask).to(tl.float32)
    mirrored = tl.load(ptr + (j * n + i).to(tl.int64) * weight.col_stride, mask).to(tl.float32)
    tl.store(sym_ptr + out * n * n + i * n + j, here + mirrored, mask)


@triton.jit
def outer_matmul_kernel(
    parts_ptr: tl.tensor, u: tl.tuple, x: tl.tuple, sym_ptr: tl.tensor,
    u_stride: tl.tensor, col_stride: tl.tensor, cols: tl.tensor,
    TRIANGLE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """parts[row, part, col] = Σ u[row, i] x[row, j] S(i, col, j), over every i and over one part's j."""
    parts = (x.cols - 1) // BLOCK_K + 1
    tiles = tl.num_programs(0) // parts
    # In a triangle the last parts are the longest, so they go first.
    part = parts - 1 - tl.program_id(0) // tiles
    row, col = grouped_tile(tl.program_id(0) % tiles, x.rows, cols, BLOCK_M, BLOCK_N)
    j = part * BLOCK_K + tl.arange(0, BLOCK_K)
    right = load_matrix(x, row, j[None, :]).to(tl.float32)  # It stays on the chip for the whole loop.
    sym_ptr += col * col_stride + j[:, None]

    acc, lost = (
        tl.zeros([BLOCK_M, BLOCK_N], tl.float32),
        tl.zeros([BLOCK_M, BLOCK_N], tl.float32),
    )
    for i in range(tl.minimum((part + 1) * BLOCK_K, u.cols) if TRIANGLE else u.cols):
        left = load_matrix(u, row, tl.full([1, 1], i, tl.int64)).to(tl.float32)
        if TRIANGLE:  # The block on the diagonal holds each of its pairs twice.
            left *= tl.where(i < part * BLOCK_K, 1.0, 0.5)
        products = tl.where(j[None, :] < x.cols, left * right, 0.0)  # An infinity times the padding is NaN.
        sym = tl.load(sym_ptr, (j[:, None] < x.cols) & (col < cols), other=0.0)
        if sym.dtype == tl.float32 and PRECISION != "tf32":
            # Kahan's summation: what one step rounds away goes into the next.
            step = tl.dot(products, sym, lost, input_precision="ieee")
            lost = tl.where(tl.abs(acc + step) < float("inf"), step - (acc + step - acc), 0.0)
            acc += step
        else:
            acc = add_dot(acc, products.to(sym.dtype), sym, PRECISION)
        sym_ptr += u_stride
    tl.store(parts_ptr + (part.to(tl.int64) * x.rows + row) * cols + col, acc, (row < x.rows) & (col < cols))


@triton.jit
def redo_infinities_kernel(
    out: tl.tuple, x: tl.tuple, weight_t: tl.tuple, bias_ptr: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:  # fmt: skip
    """∞·a + ∞·b may be NaN where ∞·(a + b) is not. So rows with an infinity are done again, slowly, from W itself."""
    row, col = grouped_tile(tl.program_id(0), out.rows, out.cols, BLOCK_ROWS, BLOCK)
    infinite = tl.zeros([BLOCK_ROWS, 1], tl.int32)
    for start in range(0, x.cols, BLOCK):
        tile = load_matrix(x, row, start + tl.arange(0, BLOCK)[None, :]).to(tl.float32)
        infinite |= tl.max((tl.abs(tile) == float("inf")).to(tl.int32), axis=1, keep_dims=True)
    if tl.max(infinite) > 0:
        acc = tl.zeros([BLOCK_ROWS, BLOCK], tl.float32)
        for start in range(0, weight_t.rows, BLOCK):
            pair = start + tl.arange(0, BLOCK)
            products = load_matrix(x, row, pair[None, :] // x.cols) * load_matrix(
                x, row, pair[None, :] % x.cols
            )
            products = tl.where(pair[None, :] < weight_t.rows, products, 0.0)
            weights = load_matrix(weight_t, pair[:, None], col).to(products.dtype)
            acc = tl.dot(products, weights, acc, input_precision="ieee")
        store_matrix(out, tl.where(infinite > 0, row, out.rows), col, add_bias(acc, bias_ptr, col, out.cols))


@triton.jit
def store_square(
    weight_ptr: tl.tensor, tile: tl.tensor, top: tl.tensor, left: tl.tensor, n: tl.tensor,
    out: tl.tensor, outputs: tl.tensor, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.arange(0, SIDE * SIDE)[:, None]
    i, j = top + place // SIDE, left + place % SIDE
    tl.store(weight_ptr + out * n * n + (i * n + j), tile, (i < n) & (j < n) & (out < outputs))


@triton.jit
def outer_weight_gradient_kernel(
    grad_weight_ptr: tl.tensor, x_t: tl.tuple, grad_out: tl.tuple,
    SIDE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """grad_Wᵀ = (x ⊗ x)ᵀ grad_out, for a square of SIDE × SIDE pairs below the diagonal, and for its mirror image."""
    n, across, col_tiles = x_t.rows, tl.cdiv(x_t.rows, SIDE), tl.cdiv(grad_out.cols, BLOCK_N)
    square = tl.program_id(0) // col_tiles
    top, left = square // across * SIDE, square % across * SIDE
    if left <= top:
        out = (tl.program_id(0) % col_tiles).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        acc = tl.zeros([SIDE * SIDE, BLOCK_N], tl.float32)
        for start in range(0, x_t.cols, BLOCK_K):
            sample = start + tl.arange(0, BLOCK_K)
            x_i = load_matrix(x_t, top + tl.arange(0, SIDE)[:, None], sample[None, :])
            x_j = load_matrix(x_t, left + tl.arange(0, SIDE)[:, None], sample[None, :])
            products = (x_i[:, None, :] * x_j[None, :, :]).reshape(SIDE * SIDE, BLOCK_K)
            acc = add_dot(acc, products, load_matrix(grad_out, sample[:, None], out), PRECISION)
        store_square(grad_weight_ptr, acc, top, left, n, out, grad_out.cols, SIDE)
        if left < top:
            mirrored = acc.reshape(SIDE, SIDE, BLOCK_N).permute(1, 0, 2).reshape(SIDE * SIDE, BLOCK_N)
            store_square(grad_weight_ptr, mirrored, left, top, n, out, grad_out.cols, SIDE)


# ---- Launchers ----


def _outer_matmul(u: Tensor, x: Tensor, sym: Tensor, bias: Tensor | None, triangle: bool) -> Tensor:
    """`sym` is [u's columns, the result's columns, n]."""
    rows, cols = len(x), sym.shape[1]
    tiling = outer_tiling(gemm_of(x, x, rows, cols))
    parts = x.new_empty(tiling.parts, rows, cols, dtype=torch.float32)
    launch(
        outer_matmul_kernel, tiling.programs, parts, as_matrix(u), as_matrix(x), sym,
        sym.stride(0), sym.stride(1), cols, TRIANGLE=triangle, **tiling.constants,
    )  # fmt: skip
    return add_partials(x.new_empty(rows, cols), parts, bias)


def _forward_outputs(x: Tensor, weight: Tensor, _: Tensor | None) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], weight.shape[0]), x.new_empty(weight.shape[0], x.shape[1], x.shape[1])


@opaque(_forward_outputs)
def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    n, block = x.shape[1], dot_side(x.shape[1], block_for(x, x.shape[1], 64, most=512))
    sym = x.new_empty(weight.shape[0], n, n)
    launch(symmetrise_kernel, len(sym) * cdiv(n, block) ** 2, sym, as_matrix(weight), n, BLOCK=block)
    bias = None if bias is None else bias.contiguous()
    out = _outer_matmul(x, x, sym.transpose(0, 1), bias, triangle=True)
    rows, cols = block_for(x, len(out), 32, most=512), block_for(x, out.shape[1], 32, most=64)
    launch(
        redo_infinities_kernel, cdiv(len(out), rows) * cdiv(out.shape[1], cols), *map(as_matrix, (out, x, weight.T)),
        bias, BLOCK_ROWS=rows, BLOCK=cols, num_stages=1,
    )  # fmt: skip
    return out, sym


@opaque(lambda _, x, __: x.new_empty(x.shape))
def _input_gradient(grad_out: Tensor, x: Tensor, sym: Tensor) -> Tensor:
    return _outer_matmul(grad_out, x, sym.contiguous(), None, triangle=False)


def _weight_gradient_output(grad_out: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(grad_out.shape[1], x.shape[1] * x.shape[1], dtype=dtype)


@opaque(_weight_gradient_output)
def _weight_gradient(grad_out: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    grad_weight = _weight_gradient_output(grad_out, x, dtype)
    blocks = outer_gradient_blocks(x, grad_out.shape[1])
    programs = cdiv(x.shape[1], blocks["SIDE"]) ** 2 * cdiv(grad_out.shape[1], blocks["BLOCK_N"])
    launch(
        outer_weight_gradient_kernel, programs, grad_weight, as_matrix(x.T.contiguous()), as_matrix(grad_out),
        PRECISION="tf32" if uses_tf32(x) else "ieee", **blocks, num_stages=3,
    )  # fmt: skip
    return grad_weight


# ---- Autograd ----


class OuterLinear(FusedFunction):
    """It returns `sym` too, so that autograd knows that x's gradient depends on W."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        out, sym = _forward(x, weight, bias)
        ctx.save_for_backward(x, sym if ctx.needs_input_grad[0] else None)
        ctx.dtype = weight.dtype
        ctx.set_materialize_grads(False)  # An unused output sends None, and not a tensor of zeros.
        return out, sym

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_out is None:
            return None, None, None
        (x, sym), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _input_gradient(grad_out, x, sym) if needed[0] else None,
            _weight_gradient(grad_out, x, ctx.dtype) if needed[1] else None,
            grad_out.sum(0) if needed[2] else None,
        )


@planned
def outer_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer on the flattened outer product of each row with itself, which is never stored."""
    check_layer(x, weight, bias, power=2)
    if x.shape[-1] > MAX_INPUTS:
        raise ValueError(f"x must have at most {MAX_INPUTS:,} columns, got {x.shape[-1]:,}")
    flat = flatten_rows(x).to(matmul_dtype(x, weight=weight, bias=bias))
    out, _ = (
        record(OuterLinear, flat, weight, bias)
        if needs_grad(x, weight, bias)
        else _forward(flat, weight, bias)
    )
    return out.view(*x.shape[:-1], weight.shape[0])
