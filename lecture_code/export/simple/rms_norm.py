"""out = x * rstd * weight, where rstd = 1 / sqrt(mean(x²) + eps) for each row

A program holds one whole row, of up to 16,384 columns, so memory sees one pass however many the program makes.
`add_rms_norm` normalises x + residual, and returns that sum too.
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
def rms_norm_kernel(
    out_ptr: tl.tensor, sum_ptr: tl.tensor, x_ptr: tl.tensor, residual_ptr: tl.tensor, weight_ptr: tl.tensor,
    cols: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    col = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0) * cols + col, col < cols
    x = tl.load(x_ptr + at, mask, other=0.0)
    if residual_ptr is not None:  # The compiler settles this, and makes a kernel for each case.
        x += tl.load(residual_ptr + at, mask, other=0.0)
        tl.store(sum_ptr + at, x, mask)
    x = x.to(tl.float32)  # In float16, the square of 256 would overflow.
    rstd = tl.rsqrt(tl.sum(x * x) / cols + eps)
    tl.store(out_ptr + at, x * rstd * tl.load(weight_ptr + col, mask), mask)


@triton.jit
def rms_norm_backward_kernel(
    grad_x_ptr: tl.tensor, terms_ptr: tl.tensor, grad_out_ptr: tl.tensor, x_ptr: tl.tensor, weight_ptr: tl.tensor,
    cols: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    col = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0) * cols + col, col < cols
    x = tl.load(x_ptr + at, mask, other=0.0).to(tl.float32)
    grad_out = tl.load(grad_out_ptr + at, mask, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x) / cols + eps)
    x_hat = x * rstd
    if terms_ptr is not None:
        tl.store(terms_ptr + at, grad_out * x_hat, mask)  # This row's share of the weight's gradient.

    # Stretching a row changes nothing, so the gradient loses its part in that direction.
    grad = grad_out * tl.load(weight_ptr + col, mask, other=0.0)
    tl.store(grad_x_ptr + at, rstd * (grad - x_hat * (tl.sum(grad * x_hat) / cols)), mask)


class RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor | None]:
        out, total = torch.empty_like(x), None if residual is None else torch.empty_like(x)
        rows, cols = x.shape[:-1].numel(), x.shape[-1]
        rms_norm_kernel[(rows,)](
            out, total, x, residual, weight, cols, eps, BLOCK=triton.next_power_of_2(cols)
        )
        ctx.save_for_backward(x if total is None else total, weight)
        ctx.eps = eps
        return out, total

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_out, x, weight = backward_inputs(ctx, grad_out)
        rows, cols, grad_x = x.shape[:-1].numel(), x.shape[-1], torch.empty_like(x)
        terms = x.new_empty(rows, cols, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        rms_norm_backward_kernel[(rows,)](
            grad_x, terms, grad_out, x, weight, cols, ctx.eps, BLOCK=triton.next_power_of_2(cols)
        )
        if grad_total is not None:
            grad_x += grad_total
        return (
            grad_x,
            grad_x if ctx.needs_input_grad[1] else None,
            None if terms is None else terms.sum(0),
            None,
        )


@torch.compiler.disable
def checked_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Any:
    expect_floats(x=x, weight=weight, **optional(residual=residual))
    expect_between("x's number of columns", x.shape[-1], 1, 16384)
    expect_shape("residual", residual, x.shape)
    expect_shape("weight", weight, x.shape[-1:])
    expect_between("eps", eps, 0.0)
    return RMSNormFunction.apply(*contiguous(x, residual, weight), float(eps))


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return checked_rms_norm(x, None, weight, eps)[0]


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    expect_floats(residual=residual)
    return checked_rms_norm(x, residual, weight, eps)
