"""out = silu(gate) * up, where silu(z) = z * sigmoid(z)

`gate` and `up` have one shape, and a program takes a block of each. The backward pass works silu(gate) out again, so
the forward pass need not store it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.checks import backward_inputs, contiguous, expect_floats, expect_shape


@triton.jit
def swiglu_kernel(
    out_ptr: tl.tensor, gate_ptr: tl.tensor, up_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + at, at < n).to(tl.float32)
    up = tl.load(up_ptr + at, at < n).to(tl.float32)
    tl.store(out_ptr + at, gate * tl.sigmoid(gate) * up, at < n)


@triton.jit
def swiglu_backward_kernel(
    grad_gate_ptr: tl.tensor, grad_up_ptr: tl.tensor, grad_out_ptr: tl.tensor, gate_ptr: tl.tensor, up_ptr: tl.tensor,
    n: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    grad_out = tl.load(grad_out_ptr + at, at < n).to(tl.float32)
    gate = tl.load(gate_ptr + at, at < n).to(tl.float32)
    up = tl.load(up_ptr + at, at < n).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(grad_gate_ptr + at, grad_out * up * sigmoid * (1 + gate * (1 - sigmoid)), at < n)
    tl.store(grad_up_ptr + at, grad_out * gate * sigmoid, at < n)


class SwiGLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        out, n = torch.empty_like(gate), gate.numel()
        swiglu_kernel[(triton.cdiv(n, 1024),)](out, gate, up, n, BLOCK=1024)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor]:
        grad_out, gate, up = backward_inputs(ctx, grad_out)
        grad_gate, grad_up, n = torch.empty_like(gate), torch.empty_like(up), gate.numel()
        swiglu_backward_kernel[(triton.cdiv(n, 1024),)](grad_gate, grad_up, grad_out, gate, up, n, BLOCK=1024)
        return grad_gate, grad_up


@torch.compiler.disable
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    expect_floats(gate=gate, up=up)
    expect_shape("up", up, gate.shape)
    return SwiGLUFunction.apply(*contiguous(gate, up))
