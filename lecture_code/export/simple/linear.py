"""out = act(x Wᵀ + bias) + residual

`x` is [..., K] and W is [N, K]. A program makes a tile of the product, and applies the epilogue while the tile is
still in registers. The backward pass is one pointwise kernel and two matmuls. There is no dropout.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.activations import (
    ACTIVATION_NAMES,
    apply_activation,
    through_activation,
)
from lecture_code.export.simple.parts.checks import (
    backward_inputs,
    contiguous,
    expect_floats,
    expect_one_of,
    expect_shape,
    optional,
)
from lecture_code.export.simple.parts.matmul import accumulate, matmul, matrix, my_tile, tile_grid


@triton.jit
def linear_kernel(
    out_ptr: tl.tensor, z_ptr: tl.tensor, x: tl.tuple, weight_t: tl.tuple, bias_ptr: tl.tensor, residual_ptr: tl.tensor,
    M: tl.tensor, N: tl.tensor, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, col = my_tile(BLOCK)
    at, mask = row * N + col, (row < M) & (col < N)
    z = accumulate(tl.zeros([BLOCK, BLOCK], tl.float32), x, weight_t, row, col)
    if bias_ptr is not None:  # The compiler settles this, and makes a kernel for each case.
        z += tl.load(bias_ptr + col, col < N)
    if z_ptr is not None:  # For the backward pass.
        tl.store(z_ptr + at, z, mask)
    out = apply_activation(z, ACTIVATION)
    if residual_ptr is not None:
        out += tl.load(residual_ptr + at, mask)
    tl.store(out_ptr + at, out, mask)


@triton.jit
def grad_z_kernel(
    grad_z_ptr: tl.tensor, grad_out_ptr: tl.tensor, z_ptr: tl.tensor, n: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    grad_out = tl.load(grad_out_ptr + at, at < n).to(tl.float32)
    z = tl.load(z_ptr + at, at < n).to(tl.float32)
    tl.store(grad_z_ptr + at, through_activation(grad_out, z, ACTIVATION), at < n)


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None,
    ) -> Tensor:  # fmt: skip
        flat = x.view(-1, x.shape[-1])
        M, N = len(flat), len(weight)
        grid, out = tile_grid(M, N, 64), x.new_empty(*x.shape[:-1], N)
        z = torch.empty_like(out) if activation and any(ctx.needs_input_grad) else None
        linear_kernel[grid](
            out, z, matrix(flat), matrix(weight.T), bias, residual, M, N, ACTIVATION=activation, BLOCK=64
        )
        ctx.save_for_backward(x, weight, z)
        ctx.activation = activation
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad_out, x, weight, z = backward_inputs(ctx, grad_out)
        (N, K), needs, grad_z = weight.shape, ctx.needs_input_grad, grad_out
        if z is not None:
            grad_z, n = torch.empty_like(z), z.numel()
            grad_z_kernel[(triton.cdiv(n, 1024),)](
                grad_z, grad_out, z, n, ACTIVATION=ctx.activation, BLOCK=1024
            )
        grad_z = grad_z.view(-1, N)
        return (
            matmul(grad_z, weight).view(x.shape) if needs[0] else None,
            matmul(grad_z.T, x.view(-1, K)) if needs[1] else None,
            grad_z.sum(0) if needs[2] else None,
            grad_out if needs[3] else None,
            None,
        )


@torch.compiler.disable
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None,
    *, activation: str | None = None, dropout_p: float = 0.0, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    expect_floats(x=x, weight=weight, **optional(bias=bias, residual=residual))
    expect_shape("weight", weight, ["N", x.shape[-1]])
    expect_shape("bias", bias, [len(weight)])
    expect_shape("residual", residual, [*x.shape[:-1], len(weight)])
    expect_one_of("activation", activation, *ACTIVATION_NAMES)
    expect_one_of("dropout_p", dropout_p, 0.0)
    return LinearFunction.apply(*contiguous(x, weight, bias, residual), activation)
