"""out = act(x + scale * other + bias)

`x` is [..., cols], `bias` is [cols], and `other` broadcasts to `x`. A program takes a tile of rows and columns. The
backward pass works out the activation's input again, so the forward pass need not store it.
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
    expect_between,
    expect_floats,
    expect_one_of,
    expect_shape,
    optional,
)

BIAS_ACT_TILE = {"BLOCK_ROWS": 4, "BLOCK_COLS": 256}


@triton.jit
def load_z(
    x_ptr: tl.tensor, bias_ptr: tl.tensor, other_ptr: tl.tensor, scale: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """This program's tile of z = x + scale * other + bias, with its offsets and its mask."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    col = tl.program_id(1) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    at, mask = row * cols + col, (row < rows) & (col < cols)

    z = tl.load(x_ptr + at, mask).to(tl.float32)
    if other_ptr is not None:  # The compiler settles this, and makes a kernel for each case.
        z += scale * tl.load(other_ptr + at, mask).to(tl.float32)
    if bias_ptr is not None:
        z += tl.load(bias_ptr + col, col < cols, eviction_policy="evict_last").to(tl.float32)
    return z, at, mask


@triton.jit
def bias_act_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, bias_ptr: tl.tensor, other_ptr: tl.tensor, scale: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    z, at, mask = load_z(x_ptr, bias_ptr, other_ptr, scale, rows, cols, BLOCK_ROWS, BLOCK_COLS)
    tl.store(out_ptr + at, apply_activation(z, ACTIVATION), mask)


@triton.jit
def bias_act_backward_kernel(
    grad_z_ptr: tl.tensor, grad_out_ptr: tl.tensor, x_ptr: tl.tensor, bias_ptr: tl.tensor, other_ptr: tl.tensor,
    scale: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    z, at, mask = load_z(x_ptr, bias_ptr, other_ptr, scale, rows, cols, BLOCK_ROWS, BLOCK_COLS)
    grad_out = tl.load(grad_out_ptr + at, mask).to(tl.float32)
    tl.store(grad_z_ptr + at, through_activation(grad_out, z, ACTIVATION), mask)


class BiasActFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, other: Tensor | None, scale: float, activation: str | None
    ) -> Tensor:
        out, rows, cols = torch.empty_like(x), x.shape[:-1].numel(), x.shape[-1]
        grid = triton.cdiv(rows, BIAS_ACT_TILE["BLOCK_ROWS"]), triton.cdiv(cols, BIAS_ACT_TILE["BLOCK_COLS"])
        bias_act_kernel[grid](out, x, bias, other, scale, rows, cols, ACTIVATION=activation, **BIAS_ACT_TILE)
        ctx.save_for_backward(x, bias, other)
        ctx.grid, ctx.scale, ctx.activation = grid, scale, activation
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad_out, x, bias, other = backward_inputs(ctx, grad_out)
        grad_z, rows, cols = torch.empty_like(x), x.shape[:-1].numel(), x.shape[-1]
        bias_act_backward_kernel[ctx.grid](
            grad_z,
            grad_out,
            x,
            bias,
            other,
            ctx.scale,
            rows,
            cols,
            ACTIVATION=ctx.activation,
            **BIAS_ACT_TILE,
        )
        grad_bias = None if bias is None else grad_z.view(rows, cols).sum(0)
        return grad_z, grad_bias, None if other is None else ctx.scale * grad_z, None, None


@torch.compiler.disable
def bias_act(
    x: Tensor, bias: Tensor | None = None,
    *, other: Tensor | None = None, scale: float = 1.0, activation: str | None = "relu",
) -> Tensor:  # fmt: skip
    expect_floats(x=x, **optional(bias=bias, other=other))
    expect_shape("bias", bias, x.shape[-1:])
    expect_between(
        "x's number of columns", x.shape[-1], 1, 65535 * BIAS_ACT_TILE["BLOCK_COLS"]
    )  # The grid's limit.
    expect_between("scale", scale)
    expect_one_of("activation", activation, *ACTIVATION_NAMES)
    try:
        other = None if other is None else other.expand_as(x)
    except RuntimeError as error:
        raise ValueError(f"other must broadcast to the shape of x: {error}") from None
    return BiasActFunction.apply(*contiguous(x, bias, other), float(scale), activation)


def bias_act_(
    x: Tensor, bias: Tensor | None = None,
    *, other: Tensor | None = None, scale: float = 1.0, activation: str | None = "relu",
) -> Tensor:  # fmt: skip
    """`bias_act`, written over `x`. It works on copies, since the backward pass needs the inputs as they were."""
    expect_floats(x=x, **optional(bias=bias, other=other))
    other = None if other is None else other.clone()
    return x.copy_(bias_act(x.clone(), bias, other=other, scale=scale, activation=activation))
