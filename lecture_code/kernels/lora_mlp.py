"""out = sigmoid(layer2(relu(layer1(x)))), where layer(x) = x Wᵀ + bias + scale * (x Aᵀ) Bᵀ

`x` is [..., inputs]. A layer has W [outputs, inputs], bias [outputs] or None, A [rank, inputs] and
B [outputs, rank], as in `nn.Linear` and PEFT. The rank is at most 64.

Eager PyTorch launches twelve kernels. For each row it reads x twice, moves a hidden-sized tensor 13 times and an
output-sized one 11 times. If a row's hidden layer fits on the chip, one kernel reads x once and writes the output.
If not, each layer gets a kernel, and the hidden layer is written and read. The backward pass is all matmuls, which
it leaves to PyTorch.

On a Hopper card, a large 16-bit batch runs a tuned twin of `lora_mlp_kernel` (`parts/persistent_lora_mlp.py`).
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.activations import relu
from lecture_code.kernels.parts.cublas import compact
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.matmul import add_dot, cast_operands
from lecture_code.kernels.parts.operands import uses_tf32
from lecture_code.kernels.parts.persistent_lora_mlp import persistent_lora_mlp_
from lecture_code.kernels.parts.tiling import dot_side
from lecture_code.kernels.parts.tiling.matmul import lora_mlp_blocks, persistent_mlp_tiling
from lecture_code.kernels.support import (
    as_rows,
    cdiv,
    check_number,
    check_shape,
    check_tensors,
    flatten_rows,
    given,
    launch,
    tile_indices,
)

MAX_RANK = 64


def lora_mlp_reference(
    x: Tensor,
    weight1: Tensor, bias1: Tensor | None, lora_a1: Tensor, lora_b1: Tensor,
    weight2: Tensor, bias2: Tensor | None, lora_a2: Tensor, lora_b2: Tensor,
    *, scale: float,
) -> Tensor:  # fmt: skip
    hidden = torch.relu(F.linear(x, weight1, bias1) + scale * F.linear(F.linear(x, lora_a1), lora_b1))
    return torch.sigmoid(
        F.linear(hidden, weight2, bias2) + scale * F.linear(F.linear(hidden, lora_a2), lora_b2)
    )


# ---- Kernels ----
#
# A kernel takes a layer as one named tuple, whose tensors arrive as pointers.


class Layer(NamedTuple):
    weight: Any
    bias: Any
    lora_a: Any
    lora_b: Any
    inputs: Any
    outputs: Any
    rank: Any


@triton.jit
def load_transposed(
    ptr: tl.tensor, row: tl.tensor, col: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """A tile of a [rows, cols] matrix, turned over. What lies outside is 0, which adds nothing to a product."""
    row, col = row[None, :], col[:, None]
    return tl.load(ptr + row * cols + col, (row < rows) & (col < cols), other=0.0)


@triton.jit
def load_b_and_bias(layer: tl.tuple, out: tl.tensor, BLOCK_RANK: tl.constexpr) -> tl.tensor:
    b = load_transposed(layer.lora_b, out, tl.arange(0, BLOCK_RANK), layer.outputs, layer.rank)
    bias = tl.zeros([out.shape[0]], tl.float32)
    if layer.bias is not None:
        bias = tl.load(layer.bias + out, out < layer.outputs, other=0.0).to(tl.float32)
    return b, bias[None, :]


@triton.jit
def add_adapter(
    base: tl.tensor, low: tl.tensor, b: tl.tensor, rank: tl.tensor, scale: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """base + scale * low Bᵀ, where `base` is x Wᵀ and `low` is x Aᵀ."""
    # The padding is 0 already, unless x holds an infinity: that times 0 is NaN.
    low = tl.where(tl.arange(0, low.shape[1])[None, :] < rank, scale * low, 0.0)
    return add_dot(base, low.to(b.dtype), b, PRECISION)


@triton.jit
def layer_from_memory(
    x_ptr: tl.tensor, x_stride: tl.tensor, row: tl.tensor, rows: tl.tensor, layer: tl.tuple, out: tl.tensor,
    scale: tl.tensor, BLOCK_IN: tl.constexpr, BLOCK_RANK: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The tile [row, out] of layer(x). Each piece of x is loaded once, and serves both W and A."""
    b, bias = load_b_and_bias(layer, out, BLOCK_RANK)
    base = tl.zeros([row.shape[0], out.shape[0]], tl.float32)
    low = tl.zeros([row.shape[0], BLOCK_RANK], tl.float32)
    for start in range(0, layer.inputs, BLOCK_IN):
        col = start + tl.arange(0, BLOCK_IN)
        mask = (row[:, None] < rows) & (col[None, :] < layer.inputs)
        x = tl.load(
            x_ptr + row[:, None] * x_stride + col[None, :], mask, other=0.0, eviction_policy="evict_first"
        )
        w = load_transposed(layer.weight, out, col, layer.outputs, layer.inputs)
        a = load_transposed(layer.lora_a, tl.arange(0, BLOCK_RANK), col, layer.rank, layer.inputs)
        base = add_dot(base, x, w, PRECISION)
        low = add_dot(low, x, a, PRECISION)
    return add_adapter(base, low, b, layer.rank, scale, PRECISION) + bias


@triton.jit
def lora_mlp_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor,
    first: tl.tuple, second: tl.tuple, scale: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_HIDDEN: tl.constexpr, BLOCK_OUT: tl.constexpr,
    BLOCK_RANK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK_ROWS rows through both layers. Their hidden layer never leaves the chip."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    unit, out = tl.arange(0, BLOCK_HIDDEN), tl.arange(0, BLOCK_OUT)
    # Ask for the second layer's weights now, so that they arrive while the first layer is computed.
    w = load_transposed(second.weight, out, unit, second.outputs, second.inputs)
    a = load_transposed(second.lora_a, tl.arange(0, BLOCK_RANK), unit, second.rank, second.inputs)
    b, bias = load_b_and_bias(second, out, BLOCK_RANK)

    z = layer_from_memory(x_ptr, x_stride, row, rows, first, unit, scale, BLOCK_IN, BLOCK_RANK, PRECISION)
    hidden = tl.where(unit[None, :] < first.outputs, relu(z).to(w.dtype), 0.0)

    base = add_dot(tl.zeros([BLOCK_ROWS, BLOCK_OUT], tl.float32), hidden, w, PRECISION)
    low = add_dot(tl.zeros([BLOCK_ROWS, BLOCK_RANK], tl.float32), hidden, a, PRECISION)
    z = add_adapter(base, low, b, second.rank, scale, PRECISION) + bias
    mask = (row[:, None] < rows) & (out[None, :] < second.outputs)
    tl.store(out_ptr + row[:, None] * second.outputs + out[None, :], tl.sigmoid(z), mask)


@triton.jit
def lora_layer_kernel(
    x_ptr: tl.tensor, x_stride: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, layer: tl.tuple, scale: tl.tensor,
    RELU: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_OUT: tl.constexpr,
    BLOCK_RANK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes one tile of one layer, of any width."""
    row, out = tile_indices(layer.outputs, BLOCK_ROWS, BLOCK_OUT)
    z = layer_from_memory(
        x_ptr, x_stride, tl.ravel(row), rows, layer, tl.ravel(out), scale, BLOCK_IN, BLOCK_RANK, PRECISION
    )
    result = relu(z) if RELU else tl.sigmoid(z)
    tl.store(out_ptr + row * layer.outputs + out, result, (row < rows) & (out < layer.outputs))


# ---- Launchers ----


def _layer(weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor) -> Layer:
    tensors = (None if tensor is None else tensor.contiguous() for tensor in (weight, bias, lora_a, lora_b))
    return Layer._make((*tensors, weight.shape[1], weight.shape[0], lora_a.shape[0]))


def _constants(x: Tensor, whole_mlp: bool) -> dict[str, Any]:
    return lora_mlp_blocks(x, whole_mlp) | {"PRECISION": "tf32" if uses_tf32(x) else "ieee"}


def _one_layer(x: Tensor, layer: Layer, scale: float, relu: bool) -> Tensor:
    rows = x.shape[0]
    out = x.new_empty(rows, layer.outputs)
    constants, block_out = _constants(x, whole_mlp=False), dot_side(layer.outputs, 128)
    launch(
        lora_layer_kernel, cdiv(rows, constants["BLOCK_ROWS"]) * cdiv(layer.outputs, block_out), x, x.stride(0), out,
        rows, layer, scale, RELU=relu, BLOCK_OUT=block_out, BLOCK_RANK=dot_side(layer.rank), **constants,
    )  # fmt: skip
    return out


def _layer_output(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@opaque(_layer_output)
def _hidden(
    x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor, scale: float
) -> Tensor:
    return _one_layer(as_rows(x), _layer(weight, bias, lora_a, lora_b), scale, relu=True)


@opaque(lambda _scale, x, *parameters: _layer_output(x, parameters[4]))
def _forward(
    scale: float, x: Tensor,
    weight1: Tensor, bias1: Tensor | None, lora_a1: Tensor, lora_b1: Tensor,
    weight2: Tensor, bias2: Tensor | None, lora_a2: Tensor, lora_b2: Tensor,
) -> Tensor:  # fmt: skip
    x, rows = as_rows(x), x.shape[0]
    first, second = _layer(weight1, bias1, lora_a1, lora_b1), _layer(weight2, bias2, lora_a2, lora_b2)
    block_hidden, block_out = dot_side(first.outputs), dot_side(second.outputs)
    block_rank = dot_side(max(first.rank, second.rank))
    if block_hidden > 128 or block_out > 64 or block_rank > 16:
        return _one_layer(_one_layer(x, first, scale, relu=True), second, scale, relu=False)

    out = _layer_output(x, weight2)
    if tiling := persistent_mlp_tiling(x, first.outputs, second.outputs, max(first.rank, second.rank)):
        persistent_lora_mlp_(out, x, first, second, scale, tiling)
        return out
    constants = _constants(x, whole_mlp=True)
    launch(
        lora_mlp_kernel, cdiv(rows, constants["BLOCK_ROWS"]), x, x.stride(0), out, rows, first, second, scale,
        BLOCK_HIDDEN=block_hidden, BLOCK_OUT=block_out, BLOCK_RANK=block_rank, **constants,
    )  # fmt: skip
    return out


# ---- Autograd ----


def _layer_backward(
    grad_z: Tensor, x: Tensor, parameters: tuple[Any, ...], scale: float, needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """The gradients of x, W, the bias, A and B. A frozen W is spared its matmul, the largest of them."""
    grad_z, x, weight, lora_a, lora_b = map(compact, (grad_z, x, parameters[0], *parameters[2:]))
    grad_low = scale * (grad_z @ lora_b)
    return (
        torch.addmm(grad_low @ lora_a, grad_z, weight) if needed[0] else None,
        grad_z.T @ x if needed[1] else None,
        grad_z.sum(0) if needed[2] else None,
        grad_low.T @ x if needed[3] else None,
        scale * (grad_z.T @ (x @ lora_a.T)) if needed[4] else None,
    )


class LoraMlp(FusedFunction):
    @staticmethod
    def forward(ctx: Any, scale: float, *tensors: Any) -> Tensor:
        out = _forward(scale, *tensors)
        ctx.save_for_backward(out, *tensors)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        out, x, first, second = saved[0], saved[1], saved[2:6], saved[6:]
        hidden = _hidden(x, *(*first, ctx.scale))  # The forward pass never stored it.
        grad_z = torch.ops.aten.sigmoid_backward(grad_out, out)
        grad_hidden, *grads2 = _layer_backward(grad_z, hidden, second, ctx.scale, (True, *needed[6:]))
        grad_z = torch.ops.aten.threshold_backward(grad_hidden, hidden, 0)
        return None, *_layer_backward(grad_z, x, first, ctx.scale, needed[1:6]), *grads2


def _check_layer(number: int, inputs: int, x: Tensor, parameters: tuple[Any, ...]) -> None:
    names = [f"{name}{number}" for name in ("weight", "bias", "lora_a", "lora_b")]
    weight, bias, lora_a, lora_b = parameters
    check_tensors(x=x, **{names[0]: weight, names[2]: lora_a, names[3]: lora_b}, **given(**{names[1]: bias}))
    for name, matrix in (names[0], weight), (names[2], lora_a):
        if matrix.ndim != 2 or matrix.shape[1] != inputs:
            raise ValueError(f"{name} must be a matrix with {inputs} columns, got shape {list(matrix.shape)}")
    if lora_a.shape[0] > MAX_RANK:
        raise ValueError(f"{names[2]} must have a rank of at most {MAX_RANK}, got {lora_a.shape[0]}")
    check_shape(names[3], lora_b, (weight.shape[0], lora_a.shape[0]))
    if bias is not None:
        check_shape(names[1], bias, (weight.shape[0],))


@planned
def lora_mlp(
    x: Tensor,
    weight1: Tensor, bias1: Tensor | None, lora_a1: Tensor, lora_b1: Tensor,
    weight2: Tensor, bias2: Tensor | None, lora_a2: Tensor, lora_b2: Tensor,
    *, scale: float,
) -> Tensor:  # fmt: skip
    """Two linear layers with LoRA adapters: a ReLU follows the first, and a sigmoid the second."""
    check_tensors(x=x)
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    first, second = (weight1, bias1, lora_a1, lora_b1), (weight2, bias2, lora_a2, lora_b2)
    _check_layer(1, x.shape[-1], x, first)
    _check_layer(2, weight1.shape[0], x, second)
    scale = check_number("scale", scale)

    tensors = cast_operands(
        flatten_rows(x), weight1=weight1, bias1=bias1, lora_a1=lora_a1, lora_b1=lora_b1,
        weight2=weight2, bias2=bias2, lora_a2=lora_a2, lora_b2=lora_b2,
    )  # fmt: skip
    out = record(LoraMlp, scale, *tensors) if needs_grad(*tensors) else _forward(scale, *tensors)
    return out.view(*x.shape[:-1], weight2.shape[0])
