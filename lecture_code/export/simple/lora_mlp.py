"""out = sigmoid(layer2(relu(layer1(x)))), where layer(x) = x Wᵀ + bias + scale * (x Aᵀ) Bᵀ

A program takes 16 rows through both layers, so the hidden layer never reaches memory. Whole weights must then fit on
the chip: up to 64 inputs, 128 hidden units, 64 outputs and rank 16. The backward pass is all matmuls, which it leaves
to PyTorch.
"""

from collections.abc import Sequence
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
from lecture_code.export.simple.parts.sizes import padded


@triton.jit
def load_tile(ptr: tl.tensor, row: tl.tensor, col: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    mask = (row[:, None] < rows) & (col[None, :] < cols)
    return tl.load(ptr + row[:, None] * cols + col[None, :], mask, other=0.0)


@triton.jit
def lora_tile(
    x: tl.tensor, layer: tl.tuple, col: tl.tensor, out: tl.tensor, inputs: tl.tensor, outputs: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:  # fmt: skip
    weight_ptr, bias_ptr, a_ptr, b_ptr, rank = layer
    low = tl.arange(0, 16)
    z = tl.dot(x, load_tile(weight_ptr, out, col, outputs, inputs).T, input_precision="ieee")
    down = tl.dot(x, load_tile(a_ptr, low, col, rank, inputs).T, input_precision="ieee")
    down = tl.where(low[None, :] < rank, down, 0.0)  # An infinite x times the padding's 0 is NaN.
    up = tl.dot(down.to(x.dtype), load_tile(b_ptr, out, low, outputs, rank).T, input_precision="ieee")
    z += scale * up + tl.load(bias_ptr + out, out < outputs)[None, :]
    return tl.where(out[None, :] < outputs, z, 0.0)


@triton.jit
def whole_mlp_kernel(
    x_ptr: tl.tensor, first: tl.tuple, second: tl.tuple, out_ptr: tl.tensor, rows: tl.tensor, inputs: tl.tensor,
    hidden: tl.tensor, outputs: tl.tensor, scale: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_HIDDEN: tl.constexpr, BLOCK_OUT: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    unit = tl.arange(0, BLOCK_HIDDEN)  # All of them.
    col, out = tl.arange(0, BLOCK_IN), tl.arange(0, BLOCK_OUT)

    x = load_tile(x_ptr, row, col, rows, inputs)
    z = lora_tile(x, first, col, unit, inputs, hidden, scale)
    z = lora_tile(tl.where(z < 0, 0.0, z).to(x.dtype), second, unit, out, hidden, outputs, scale)
    mask = (row[:, None] < rows) & (out[None, :] < outputs)
    tl.store(out_ptr + row[:, None] * outputs + out[None, :], tl.sigmoid(z), mask)


def lora_layer_backward(grad_z: Tensor, x: Tensor, layer: Sequence[Tensor], scale: float) -> list[Tensor]:
    """The gradients of x, W, the bias, A and B."""
    weight, _, a, b = layer
    low, grad_low = scale * (x @ a.T), scale * (grad_z @ b)
    return [grad_z @ weight + grad_low @ a, grad_z.T @ x, grad_z.sum(0), grad_low.T @ x, grad_z.T @ low]


class LoraMlpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scale: float, x: Tensor, *parameters: Tensor) -> Tensor:
        first, second = parameters[:4], parameters[4:]
        (rows, inputs), (outputs, hidden) = x.shape, second[0].shape
        out = x.new_empty(rows, outputs)
        whole_mlp_kernel[(triton.cdiv(rows, 16),)](
            x, (*first, len(first[2])), (*second, len(second[2])), out, rows, inputs, hidden, outputs, scale,
            BLOCK_ROWS=16, BLOCK_IN=padded(inputs), BLOCK_HIDDEN=padded(hidden), BLOCK_OUT=padded(outputs),
        )  # fmt: skip
        ctx.save_for_backward(out, x, *parameters)
        ctx.scale = scale
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad_out, out, x, *parameters = (tensor.float() for tensor in backward_inputs(ctx, grad_out))
        weight, bias, a, b = first = parameters[:4]
        hidden = torch.relu(x @ weight.T + bias + ctx.scale * (x @ a.T @ b.T))  # It was never stored.
        grad_hidden, *second_grads = lora_layer_backward(
            grad_out * out * (1 - out), hidden, parameters[4:], ctx.scale
        )
        first_grads = lora_layer_backward(torch.where(hidden <= 0, 0.0, grad_hidden), x, first, ctx.scale)
        return None, *first_grads, *second_grads


def checked_lora_layer(number: int, x: Tensor, inputs: int, most_outputs: int, *layer: Any) -> list[Tensor]:
    weight, bias, a, b = layer
    names = [f"{name}{number}" for name in ("weight", "bias", "lora_a", "lora_b")]
    expect_floats(x=x, **{names[0]: weight, names[2]: a, names[3]: b}, **optional(**{names[1]: bias}))
    expect_shape(names[0], weight, ["outputs", inputs])
    expect_shape(names[1], bias, [len(weight)])
    expect_shape(names[2], a, ["rank", inputs])
    expect_shape(names[3], b, [len(weight), len(a)])
    expect_between(f"{names[0]}'s number of rows", len(weight), 1, most_outputs)
    expect_between(f"{names[2]}'s rank", len(a), 1, 16)
    return contiguous(weight, weight.new_zeros(len(weight)) if bias is None else bias, a, b)


@torch.compiler.disable
def lora_mlp(
    x: Tensor,
    weight1: Tensor, bias1: Tensor | None, lora_a1: Tensor, lora_b1: Tensor,
    weight2: Tensor, bias2: Tensor | None, lora_a2: Tensor, lora_b2: Tensor,
    *, scale: float,
) -> Tensor:  # fmt: skip
    expect_floats(x=x)
    expect_between("x's number of columns", x.shape[-1], 1, 64)
    expect_between("x's number of rows", x.shape[:-1].numel(), 1, 2**24)
    expect_between("scale", scale)
    first = checked_lora_layer(1, x, x.shape[-1], 128, weight1, bias1, lora_a1, lora_b1)
    second = checked_lora_layer(2, x, len(weight1), 64, weight2, bias2, lora_a2, lora_b2)
    out = LoraMlpFunction.apply(float(scale), *contiguous(x.reshape(-1, x.shape[-1])), *first, *second)
    return out.view(*x.shape[:-1], len(weight2))
