"""out = x Wᵀ + bias + scale * (x Aᵀ) Bᵀ

`x` is [..., K], W is [N, K], A is [rank, K] and B is [N, rank]. Only the thin product, low = x Aᵀ, is stored. The
other two share one accumulator, and so do the two that make the gradient of x. There is no dropout.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.checks import (
    backward_inputs,
    contiguous,
    expect_between,
    expect_floats,
    expect_one_of,
    expect_shape,
    optional,
)
from lecture_code.export.simple.parts.matmul import accumulate, matmul, matrix, my_tile, tile_grid


@triton.jit
def two_products_kernel(
    out_ptr: tl.tensor, low: tl.tuple, up: tl.tuple, x: tl.tuple, weight: tl.tuple, bias_ptr: tl.tensor,
    scale: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, col = my_tile(BLOCK)
    acc = scale * accumulate(tl.zeros([BLOCK, BLOCK], tl.float32), low, up, row, col)  # One short step,
    acc = accumulate(acc, x, weight, row, col)  # and on with the long loop.
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + col, col < N)
    tl.store(out_ptr + row * N + col, acc, (row < M) & (col < N))


def two_products(
    low: Tensor, up: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    """scale * low @ up + x @ weight + bias"""
    M, N = x.shape[0], weight.shape[1]
    grid, out = tile_grid(M, N, 64), x.new_empty(M, N)
    two_products_kernel[grid](out, *map(matrix, (low, up, x, weight)), bias, scale, M, N, BLOCK=64)
    return out


class LoraLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        low = matmul(x, a.T)
        ctx.save_for_backward(x, weight, a, b, low)
        ctx.scale = scale
        return two_products(low, b.T, x, weight.T, bias, scale)

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad_out, x, weight, a, b, low = backward_inputs(ctx, grad_out)
        needs, grad_low = ctx.needs_input_grad, matmul(grad_out, b)  # Still without the scale.
        return (
            two_products(grad_low, a, grad_out, weight, None, ctx.scale) if needs[0] else None,
            matmul(grad_out.T, x) if needs[1] else None,  # In fine-tuning, W is frozen.
            grad_out.sum(0) if needs[2] else None,
            ctx.scale * matmul(grad_low.T, x) if needs[3] else None,
            ctx.scale * matmul(grad_out.T, low) if needs[4] else None,
            None,
        )


@torch.compiler.disable
def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor,
    *, scale: float, dropout_p: float = 0.0,
) -> Tensor:  # fmt: skip
    expect_floats(x=x, weight=weight, lora_a=lora_a, lora_b=lora_b, **optional(bias=bias))
    expect_shape("weight", weight, ["N", x.shape[-1]])
    N, K = weight.shape
    expect_shape("bias", bias, [N])
    expect_shape("lora_a", lora_a, ["rank", K])
    expect_shape("lora_b", lora_b, [N, len(lora_a)])
    expect_between("scale", scale)
    expect_one_of("dropout_p", dropout_p, 0.0)
    out = LoraLinearFunction.apply(*contiguous(x.reshape(-1, K), weight, bias, lora_a, lora_b), float(scale))
    return out.view(*x.shape[:-1], N)
