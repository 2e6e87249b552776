"""out = (x - mean) * rstd * weight + bias, where rstd = 1 / sqrt(variance + eps) for each row

A program holds one whole row, of up to 16,384 columns, so memory sees one pass however many the program makes.
`add_layer_norm` normalises x + residual, and returns that sum too.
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
    expect_shape,
    optional,
)


@triton.jit
def normalise(x: tl.tensor, mask: tl.tensor, cols: tl.tensor, eps: tl.tensor) -> tl.tensor:
    centred = tl.where(mask, x - tl.sum(x) / cols, 0.0)  # The padding was 0, and would now be -mean.
    rstd = tl.rsqrt(tl.sum(centred * centred) / cols + eps)
    return centred * rstd, rstd


@triton.jit
def layer_norm_kernel(
    out_ptr: tl.tensor, sum_ptr: tl.tensor, x_ptr: tl.tensor, residual_ptr: tl.tensor, weight_ptr: tl.tensor,
    bias_ptr: tl.tensor, cols: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    col = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0) * cols + col, col < cols
    x = tl.load(x_ptr + at, mask, other=0.0)
    if residual_ptr is not None:  # The compiler settles this, and makes a kernel for each case.
        x += tl.load(residual_ptr + at, mask, other=0.0)
        tl.store(sum_ptr + at, x, mask)
    normal, _ = normalise(x.to(tl.float32), mask, cols, eps)
    out = normal * tl.load(weight_ptr + col, mask)
    if bias_ptr is not None:
        out += tl.load(bias_ptr + col, mask)
    tl.store(out_ptr + at, out, mask)


@triton.jit
def layer_norm_backward_kernel(
    grad_x_ptr: tl.tensor, terms_ptr: tl.tensor, grad_out_ptr: tl.tensor, x_ptr: tl.tensor, weight_ptr: tl.tensor,
    cols: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    col = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0) * cols + col, col < cols
    normal, rstd = normalise(tl.load(x_ptr + at, mask, other=0.0).to(tl.float32), mask, cols, eps)
    grad_out = tl.load(grad_out_ptr + at, mask, other=0.0).to(tl.float32)
    tl.store(terms_ptr + at, grad_out * normal, mask)  # This row's share of the weight's gradient.

    # Shifting or stretching a row changes nothing, so the gradient loses its parts in those two directions.
    grad = grad_out * tl.load(weight_ptr + col, mask, other=0.0)
    tl.store(
        grad_x_ptr + at, rstd * (grad - tl.sum(grad) / cols - normal * (tl.sum(grad * normal) / cols)), mask
    )


class LayerNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor | None]:
        out, total = torch.empty_like(x), None if residual is None else torch.empty_like(x)
        rows, cols = x.shape[:-1].numel(), x.shape[-1]
        layer_norm_kernel[(rows,)](
            out, total, x, residual, weight, bias, cols, eps, BLOCK=triton.next_power_of_2(cols)
        )
        ctx.save_for_backward(x if total is None else total, weight)
        ctx.eps = eps
        return out, total

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_out, x, weight = backward_inputs(ctx, grad_out)
        rows, cols = x.shape[:-1].numel(), x.shape[-1]
        grad_x, terms = torch.empty_like(x), x.new_empty(rows, cols, dtype=torch.float32)
        layer_norm_backward_kernel[(rows,)](
            grad_x, terms, grad_out, x, weight, cols, ctx.eps, BLOCK=triton.next_power_of_2(cols)
        )
        if grad_total is not None:
            grad_x += grad_total
        grad_residual = grad_x if ctx.needs_input_grad[1] else None
        grad_bias = grad_out.view(rows, cols).sum(0) if ctx.needs_input_grad[3] else None
        return grad_x, grad_residual, terms.sum(0), grad_bias, None


@torch.compiler.disable
def checked_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> Any:
    expect_floats(x=x, weight=weight, **optional(residual=residual, bias=bias))
    expect_between("x's number of columns", x.shape[-1], 1, 16384)
    expect_shape("residual", residual, x.shape)
    expect_shape("weight", weight, x.shape[-1:])
    expect_shape("bias", bias, x.shape[-1:])
    expect_between("eps", eps, 0.0)
    return LayerNormFunction.apply(*contiguous(x, residual, weight, bias), float(eps))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float = 1e-5) -> Tensor:
    return checked_layer_norm(x, None, weight, bias, eps)[0]


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    expect_floats(residual=residual)
    return checked_layer_norm(x, residual, weight, bias, eps)
