"""out = sigmoid(x * w + b)

A program takes 1,024 neighbouring elements. An argument that has to broadcast is first copied to the full size.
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
)


@triton.jit
def mul_add_sigmoid_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < n
    x = tl.load(x_ptr + index, mask).to(tl.float32)
    w = tl.load(w_ptr + index, mask).to(tl.float32)
    b = tl.load(b_ptr + index, mask).to(tl.float32)
    tl.store(out_ptr + index, tl.sigmoid(x * w + b), mask)


@triton.jit
def mul_add_sigmoid_backward_kernel(
    grad_x_ptr: tl.tensor, grad_w_ptr: tl.tensor, grad_b_ptr: tl.tensor, grad_out_ptr: tl.tensor,
    x_ptr: tl.tensor, w_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < n
    out = tl.load(out_ptr + index, mask).to(tl.float32)
    grad_z = tl.load(grad_out_ptr + index, mask) * out * (1 - out)  # z is x * w + b.
    tl.store(grad_x_ptr + index, grad_z * tl.load(w_ptr + index, mask), mask)
    tl.store(grad_w_ptr + index, grad_z * tl.load(x_ptr + index, mask), mask)
    tl.store(grad_b_ptr + index, grad_z, mask)


class MulAddSigmoidFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        out, n = torch.empty_like(x), x.numel()
        mul_add_sigmoid_kernel[(triton.cdiv(n, 1024),)](x, w, b, out, n, BLOCK=1024)
        ctx.save_for_backward(x, w, out)
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
        grad_out, x, w, out = backward_inputs(ctx, grad_out)
        grads, n = [torch.empty_like(x) for _ in range(3)], x.numel()
        mul_add_sigmoid_backward_kernel[(triton.cdiv(n, 1024),)](*grads, grad_out, x, w, out, n, BLOCK=1024)
        return tuple(grads)


@torch.compiler.disable
def mul_add_sigmoid(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    expect_floats(x=x, w=w, b=b)
    try:
        x, w, b = torch.broadcast_tensors(x, w, b)  # Autograd sums each gradient back to its own shape.
    except RuntimeError as error:
        raise ValueError(f"x, w and b must broadcast together: {error}") from None
    expect_between("the result's number of elements", x.numel(), 1, 2**30)
    return MulAddSigmoidFunction.apply(*contiguous(x, w, b))
