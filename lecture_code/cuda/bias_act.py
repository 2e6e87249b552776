"""Launches `csrc/bias_act.cu` and its backward pass. Argument checks and autograd are the Triton version's."""

import functools
from typing import Any

import torch
from torch import Tensor

from lecture_code.cuda.module import Kernel, Module
from lecture_code.cuda.signature import TYPE_NAMES
from lecture_code.cuda.source import CSRC
from lecture_code.kernels.bias_act import (
    BIAS_ACT_LAUNCHERS,
    BiasAct,
    check_arguments,
    forward_formula,
    forward_output,
)
from lecture_code.kernels.parts.activation_backward import (
    activation_backward_formula,
    activation_backward_outputs,
)
from lecture_code.kernels.parts.dispatch import needs_grad, opaque, planned, record
from lecture_code.kernels.parts.partial_sums import add_partials
from lecture_code.kernels.support import as_rows, cdiv

ACTIVATIONS = ("relu", "sigmoid", "gelu", None)  # In the order of the kernels' `enum Activation`.
THREADS = 256
STRIP_ROWS = 16  # How many rows a thread of the backward kernel adds up.

_FORWARD = Module(CSRC / "bias_act.cu")
_BACKWARD = Module(CSRC / "bias_act_backward.cu")


@functools.cache
def _kernel(module: Module, name: str, *dtypes: Any, width: int) -> Kernel:
    return module[f"{name}<{', '.join(TYPE_NAMES[dtype] for dtype in dtypes)}, {width}>"]


def _pack_width(widest: int, *tensors: Tensor | None, steps: int) -> int:
    """As many elements of `widest` bytes as make 16 bytes, if all rows start at a multiple of that, or else 1.

    `steps` is the bitwise or of the width and the strides: it is a multiple of a power of two if they all are.
    """
    address = 0
    for tensor in tensors:
        if tensor is not None:
            address |= tensor.data_ptr()
    return 16 // widest if address % 16 == 0 and steps * widest % 16 == 0 else 1


@opaque(forward_output, formula=forward_formula)
def _forward(
    x: Tensor, bias: Tensor | None, other: Tensor | None, scale: float, activation: str | None
) -> Tensor:
    out = forward_output(x, bias, other)
    if out.numel() == 0:
        return out
    if other is not None:
        other = as_rows(other if other.shape == x.shape else other.expand_as(x))
    x, bias = as_rows(x), None if bias is None else bias.contiguous()
    rows, cols = x.shape
    x_stride, other_stride = x.stride(0), 0 if other is None else other.stride(0)
    dtypes = (x.dtype, (x if other is None else other).dtype, (x if bias is None else bias).dtype, out.dtype)
    width = _pack_width(
        max(dtypes[1].itemsize, out.itemsize), x, other, bias, steps=cols | x_stride | other_stride
    )
    _kernel(_FORWARD, "bias_act_kernel", *dtypes, width=width)(
        cdiv(rows * cols, THREADS * width), THREADS,
        x, other, bias, out, rows, cols, x_stride, other_stride, scale, ACTIVATIONS.index(activation),
    )  # fmt: skip
    return out


@opaque(activation_backward_outputs, formula=activation_backward_formula)
def _backward(
    grad_out: Tensor, dtype: torch.dtype, bias_dtype: torch.dtype | None, activation: str | None,
    saved: Tensor | None, from_output: bool, bias: Tensor | None, seed: Tensor | None, dropout_p: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`activation_backward`, as `BiasAct` calls it: in the dtype of `grad_out`, and without dropout."""
    grad_z, grad_bias = activation_backward_outputs(grad_out, dtype, bias_dtype)
    if saved is not None and bias is not None:
        saved = _forward(saved, bias, None, 1.0, None)
    grad_out, saved = as_rows(grad_out), None if saved is None else saved.contiguous()
    rows, cols = grad_out.shape
    column_sums = grad_z.new_empty(cdiv(rows, STRIP_ROWS), cols, dtype=torch.float32)
    width = _pack_width(grad_out.itemsize, grad_out, saved, steps=cols | grad_out.stride(0))
    _kernel(_BACKWARD, "bias_act_backward_kernel", grad_out.dtype, width=width)(
        cdiv(column_sums.numel(), THREADS * width), THREADS,
        grad_out, saved, grad_z, column_sums, rows, cols, grad_out.stride(0), STRIP_ROWS,
        ACTIVATIONS.index(activation),
    )  # fmt: skip
    return grad_z, grad_bias if bias_dtype is None else add_partials(grad_bias, column_sums)


BIAS_ACT_LAUNCHERS["CUDA"] = _forward, _backward


@planned
def bias_act(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    other: Tensor | None = None,
    scale: float = 1.0,
    activation: str | None = "relu",
) -> Tensor:
    """`act(x + scale * other + bias)`, where `act` is "relu", "sigmoid", "gelu" (the tanh form) or None."""
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"activation must be one of {ACTIVATIONS} in CUDA C++, got {activation!r}. "
            "`lecture_code.kernels.bias_act` also takes 'silu' and 'gelu_exact'"
        )
    arguments = check_arguments(x, bias, other, scale, activation)
    if needs_grad(x, bias, other):
        return record(BiasAct, *arguments, "CUDA")
    return _forward(*arguments)
