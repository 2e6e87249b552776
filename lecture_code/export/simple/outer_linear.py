"""out[o] = bias[o] + Σ x[i] x[j] W[o, i·n + j]

`x` is [..., n] and W is [N, n²]. Each kernel is a matmul in which one operand is a tile of products. That tile is made
in registers just before it is multiplied, so the n² products of a row are never stored.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.checks import (
    backward_inputs,
    contiguous,
    expect_floats,
    expect_shape,
    optional,
)
from lecture_code.export.simple.parts.matmul import load, matrix, my_tile, tile_grid


@triton.jit
def outer_products(x: tl.tuple, row: tl.tensor, pair: tl.tensor) -> tl.tensor:
    n = x[2]
    return load(x, row, pair // n).to(tl.float32) * load(x, row, tl.where(pair < n * n, pair % n, n))


@triton.jit
def outer_linear_kernel(
    out_ptr: tl.tensor, x: tl.tuple, weight_t: tl.tuple, bias_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, col = my_tile(BLOCK)
    acc = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, weight_t[1], BLOCK):
        pair = start + tl.arange(0, BLOCK)
        weight = load(weight_t, pair[:, None], col).to(tl.float32)
        acc = tl.dot(outer_products(x, row, pair[None, :]), weight, acc, input_precision="ieee")
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + col, col < N)
    tl.store(out_ptr + row * N + col, acc, (row < M) & (col < N))


@triton.jit
def outer_grad_weight_kernel(
    grad_ptr: tl.tensor, grad_out: tl.tuple, x: tl.tuple, pairs: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """grad_W[o, pair] = Σ over the rows of products[row, pair] grad_out[row, o]"""
    pair, o = my_tile(BLOCK)
    acc = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, x[1], BLOCK):
        row = start + tl.arange(0, BLOCK)
        grad = load(grad_out, row[:, None], o).to(tl.float32)
        acc = tl.dot(outer_products(x, row[None, :], pair), grad, acc, input_precision="ieee")
    tl.store(grad_ptr + o * pairs + pair, acc, (pair < pairs) & (o < N))


@triton.jit
def outer_grad_x_kernel(
    grad_ptr: tl.tensor, grad_out: tl.tuple, x: tl.tuple, weight: tl.tuple, M: tl.tensor, n: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """grad_x[i] = Σ over j and o of x[j] grad_out[o] (W[o, i·n + j] + W[o, j·n + i])"""
    row, i = my_tile(BLOCK)
    acc = tl.zeros([BLOCK, BLOCK], tl.float32)
    for j in range(n):
        for start in range(0, weight[1], BLOCK):
            o = start + tl.arange(0, BLOCK)
            left = load(grad_out, row, o[None, :]).to(tl.float32) * load(x, row, j)
            right = load(weight, o[:, None], i * n + j).to(tl.float32) + load(weight, o[:, None], j * n + i)
            acc = tl.dot(left, right, acc, input_precision="ieee")
    tl.store(grad_ptr + row * n + i, acc, (row < M) & (i < n))


class OuterLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        M, N = len(x), len(weight)
        grid, out = tile_grid(M, N, 32), x.new_empty(M, N)
        outer_linear_kernel[grid](out, matrix(x), matrix(weight.T), bias, M, N, BLOCK=32)
        ctx.save_for_backward(x, weight)
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad_out, x, weight = backward_inputs(ctx, grad_out)
        (M, n), N = x.shape, len(weight)
        grad_x, grad_weight = torch.empty_like(x), torch.empty_like(weight)
        outer_grad_x_kernel[tile_grid(M, n, 32)](grad_x, *map(matrix, (grad_out, x, weight)), M, n, BLOCK=32)
        outer_grad_weight_kernel[tile_grid(n * n, N, 32)](
            grad_weight, matrix(grad_out), matrix(x), n * n, N, BLOCK=32
        )
        return grad_x, grad_weight, grad_out.sum(0) if ctx.needs_input_grad[2] else None


@torch.compiler.disable
def outer_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    expect_floats(x=x, weight=weight, **optional(bias=bias))
    expect_shape("weight", weight, ["N", x.shape[-1] ** 2])
    expect_shape("bias", bias, [len(weight)])
    out = OuterLinearFunction.apply(*contiguous(x.reshape(-1, x.shape[-1]), weight, bias))
    return out.view(*x.shape[:-1], len(weight))
