"""out = x * cos + rotate_half(x) * sin, for x = q and x = k, where rotate_half([a, b]) = [-b, a]

q and k are [batch, heads, length, head_dim], and k may have fewer heads. cos and sin are [batch or 1, length,
head_dim]. A program takes a block of elements and loads each one's partner in the other half of its head. There is a
launch for q and one for k. The backward pass is the same kernel with the transposed rotation.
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
    expect_one_of,
    expect_shape,
)


@triton.jit
def rotary_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, n: tl.tensor, heads: tl.tensor,
    length: tl.tensor, HEAD_DIM: tl.constexpr, TRANSPOSED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask, per_head = at < n, length * HEAD_DIM
    in_table = at // (heads * per_head) * per_head + at % per_head  # The tables have no heads.
    is_first = at % HEAD_DIM < HEAD_DIM // 2
    to_partner, sign = tl.where(is_first, HEAD_DIM // 2, -(HEAD_DIM // 2)), tl.where(is_first, -1.0, 1.0)

    x = tl.load(x_ptr + at, mask).to(tl.float32)
    partner = tl.load(x_ptr + at + to_partner, mask).to(tl.float32)
    if TRANSPOSED:  # What this element gave to its partner comes back.
        sin = -tl.load(sin_ptr + in_table + to_partner, mask).to(tl.float32)
    else:
        sin = tl.load(sin_ptr + in_table, mask).to(tl.float32)
    tl.store(out_ptr + at, x * tl.load(cos_ptr + in_table, mask) + sign * partner * sin, mask)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    out, n, (_, heads, length, head_dim) = torch.empty_like(x), x.numel(), x.shape
    rotary_kernel[(triton.cdiv(n, 1024),)](
        out, x, cos, sin, n, heads, length, HEAD_DIM=head_dim, TRANSPOSED=transposed, BLOCK=1024
    )
    return out


class RotaryFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin, x if any(ctx.needs_input_grad[1:]) else None)
        return rotate(x, cos, sin, transposed=False)

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad_out, cos, sin, x = backward_inputs(ctx, grad_out)
        grad_x = rotate(grad_out, cos, sin, transposed=True)
        if x is None:
            return grad_x, None, None
        a, b = x.float().chunk(2, dim=-1)
        return grad_x, (grad_out * x.float()).sum(1), (grad_out * torch.cat([-b, a], dim=-1)).sum(1)


@torch.compiler.disable
def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    expect_floats(q=q, k=k, cos=cos, sin=sin)
    expect_shape("q", q, ["batch", "heads", "length", "head_dim"])
    batch, _, length, head_dim = q.shape
    expect_one_of("q's head_dim % 2", head_dim % 2, 0)
    expect_shape("k", k, [batch, "heads", length, head_dim])
    expect_shape("cos", cos, [1 if len(cos) == 1 else batch, length, head_dim])
    expect_shape("sin", sin, cos.shape)
    q, k, cos, sin = contiguous(q, k, cos.expand(batch, -1, -1), sin.expand(batch, -1, -1))
    return RotaryFunction.apply(q, cos, sin), RotaryFunction.apply(k, cos, sin)
