"""out = act(x + scale * other + bias)

`x` is [..., cols], `other` broadcasts to it, and `bias` is [cols]. Both may be left out.

Counted in tensors the size of `x`, eager PyTorch launches four kernels that read 5 and write 4. The fused
kernel reads 2 and writes 1. Without `other`, it is 2 and 2 against 1 and 1.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.activation_backward import activation_backward
from lecture_code.kernels.parts.activations import NEEDS_INPUT, activate, check_activation
from lecture_code.kernels.parts.dispatch import FusedFunction, is_traced, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.tiling.rows import pointwise_tile
from lecture_code.kernels.support import (
    check_broadcasts,
    check_number,
    check_shape,
    check_tensors,
    flatten_rows,
    given,
    launch,
    promoted_dtype,
    tile_indices,
)


def bias_act_reference(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    other: Tensor | None = None,
    scale: float = 1.0,
    activation: str | None = "relu",
) -> Tensor:
    z = x if other is None else x + scale * other
    z = z if bias is None else z + bias
    if activation == "relu":
        return torch.relu(z)
    if activation == "sigmoid":
        return torch.sigmoid(z)
    if activation == "silu":
        return F.silu(z)
    if activation == "gelu_exact":
        return F.gelu(z)
    return F.gelu(z, approximate="tanh") if activation == "gelu" else z


# ---- Kernels ----


@triton.jit
def bias_act_kernel(
    x_ptr: tl.tensor, other_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, x_stride: tl.tensor, other_stride: tl.tensor, scale: tl.tensor,
    x_col_stride: tl.tensor = 1, other_col_stride: tl.tensor = 1,
    ACTIVATION: tl.constexpr = None, BLOCK_ROWS: tl.constexpr = 1, BLOCK_COLS: tl.constexpr = 1024,
) -> None:  # fmt: skip
    row, col = tile_indices(cols, BLOCK_ROWS, BLOCK_COLS)
    mask = (row < rows) & (col < cols)

    z = tl.load(x_ptr + row * x_stride + col * x_col_stride, mask).to(tl.float32)
    if other_ptr is not None:  # Settled when the kernel is compiled, so it costs nothing.
        z += scale * tl.load(other_ptr + row * other_stride + col * other_col_stride, mask).to(tl.float32)
    if bias_ptr is not None:  # Every row needs the bias, so ask the cache to keep it.
        z += tl.load(bias_ptr + col, col < cols, eviction_policy="evict_last").to(tl.float32)
    tl.store(out_ptr + row * cols + col, activate(z, ACTIVATION), mask)


# ---- Formulas, for higher derivatives ----


def forward_formula(
    x: Tensor, bias: Tensor | None, other: Tensor | None, scale: float, activation: str | None
) -> Tensor:
    out = bias_act_reference(x, bias, other=other, scale=scale, activation=activation)
    return x.clone() if out is x else out


def _in_place_formula(x: Tensor, *rest: Any) -> None:
    x.copy_(forward_formula(x.clone(), *rest))


# ---- Launchers ----


def forward_output(x: Tensor, bias: Tensor | None, other: Tensor | None, *_: Any) -> Tensor:
    return torch.empty_like(x, dtype=promoted_dtype(x, other, bias), memory_format=torch.contiguous_format)


@planned
def _launch_into(
    out: Tensor, x: Tensor, bias: Tensor | None, other: Tensor | None, scale: float, activation: str | None
) -> None:
    other = None if other is None else flatten_rows(other.expand_as(x))
    x = flatten_rows(x)
    tile, other_strides = pointwise_tile(x, other), (0, 0) if other is None else other.stride()
    launch(
        bias_act_kernel, tile.programs, x, other, None if bias is None else bias.contiguous(), out,
        *x.shape, x.stride(0), other_strides[0], scale, x.stride(1), other_strides[1],
        ACTIVATION=activation, BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
    )  # fmt: skip


@opaque(forward_output, formula=forward_formula)
def _forward(
    x: Tensor, bias: Tensor | None, other: Tensor | None, scale: float, activation: str | None
) -> Tensor:
    out = forward_output(x, bias, other)
    _launch_into(out, x, bias, other, scale, activation)
    return out


@opaque(lambda *_: None, mutates=("x",), formula=_in_place_formula)
def _forward_in_place(
    x: Tensor, bias: Tensor | None, other: Tensor | None, scale: float, activation: str | None
) -> None:
    # If an operand lives in x's memory, one program could overwrite what another has yet to read.
    memory = x.untyped_storage().data_ptr()
    aliased = any(t is not None and t.untyped_storage().data_ptr() == memory for t in (bias, other))
    if x.is_contiguous() and not aliased:
        _launch_into(x, x, bias, other, scale, activation)
        torch.autograd.graph.increment_version(x)  # PyTorch cannot see what a kernel writes, so tell it.
    else:
        x.copy_(_forward(x, bias, other, scale, activation))


# ---- Autograd ----


BIAS_ACT_LAUNCHERS = {"Triton": (_forward, activation_backward)}  # The CUDA version adds its own.


class BiasAct(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, other: Tensor | None,
        scale: float, activation: str | None, language: str,
    ) -> Tensor:  # fmt: skip
        launchers = BIAS_ACT_LAUNCHERS[language]
        out = launchers[0](x, bias, other, scale, activation)
        ctx.scale, ctx.activation, ctx.launchers = scale, activation, launchers
        ctx.bias_dtype = bias.dtype if bias is not None and ctx.needs_input_grad[1] else None
        ctx.other_shape = None if other is None else other.shape
        if activation in NEEDS_INPUT:
            ctx.save_for_backward(x, bias, other)
        elif activation is not None:
            ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        (forward, backward), activation = ctx.launchers, ctx.activation
        saved = bias = None
        if needs_input := activation in NEEDS_INPUT:  # z is recomputed, rather than kept.
            saved, bias, other = ctx.saved_tensors
            if other is not None:
                saved, bias = forward(saved, bias, other, ctx.scale, None), None
        elif activation is not None:
            (saved,) = ctx.saved_tensors
        grad_z, grad_bias = backward(
            grad_out, grad_out.dtype, ctx.bias_dtype, activation, saved, not needs_input, bias, None, 0.0
        )
        needs_x, needs_bias, needs_other = ctx.needs_input_grad[:3]
        return (
            grad_z if needs_x else None,
            grad_bias if needs_bias else None,
            (ctx.scale * grad_z).sum_to_size(ctx.other_shape) if needs_other else None,
            None, None, None,
        )  # fmt: skip


def check_arguments(
    x: Tensor, bias: Tensor | None, other: Tensor | None, scale: float, activation: str | None
) -> tuple[Tensor, Tensor | None, Tensor | None, float, str | None]:
    """Return the arguments as the launchers take them, or say what is wrong with them."""
    check_tensors(x=x, **given(bias=bias, other=other))
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    if bias is not None:
        check_shape("bias", bias, (x.shape[-1],))
    if other is not None:
        check_broadcasts("other", other, x)
    check_activation(activation)
    return x, bias, other, check_number("scale", scale), activation


@planned
def bias_act(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    other: Tensor | None = None,
    scale: float = 1.0,
    activation: str | None = "relu",
) -> Tensor:
    """`act(x + scale * other + bias)`.

    `act` is "relu", "sigmoid", "silu", "gelu" (the tanh form), "gelu_exact" (with the erf) or None.
    """
    arguments = check_arguments(x, bias, other, scale, activation)
    if needs_grad(x, bias, other):
        return record(BiasAct, *arguments, "Triton")
    return _forward(*arguments)


def bias_act_(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    other: Tensor | None = None,
    scale: float = 1.0,
    activation: str | None = "relu",
) -> Tensor:
    """`bias_act`, written over `x`. When gradients are recorded, it goes through a temporary."""
    arguments = check_arguments(x, bias, other, scale, activation)
    if x.numel() > 0 and any(size > 1 and step == 0 for size, step in zip(x.shape, x.stride(), strict=True)):
        raise ValueError("x must not be an expanded tensor: its elements share the memory to be written")
    # A traced graph may later be run with gradients, and autograd would not notice a write inside an operator.
    traced = torch.compiler.is_exporting() if torch.compiler.is_compiling() else is_traced()
    if not (traced or needs_grad(x, bias, other)):
        _forward_in_place(*arguments)
        return x
    source = x.clone() if activation in NEEDS_INPUT else x  # The backward pass needs x as it is now.
    return x.copy_(bias_act(source, bias, other=other, scale=scale, activation=activation))
