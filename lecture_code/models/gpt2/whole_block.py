"""A block that is being trained, as one function for autograd. Read `fused.py` first.

Operation by operation, a block is seven functions, and under autocast eight casts too. The host then takes longer to
issue a step than an H100 to run it. Here each pass is one launch plan, with the same kernels. Writing the backward pass
out also lets the gradients of float32 weights leave their matmuls as float32.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lecture_code.kernels.attention import _forward as attention_forward
from lecture_code.kernels.attention import check_attention
from lecture_code.kernels.layer_norm import _backward as norm_backward
from lecture_code.kernels.layer_norm import _check_norm
from lecture_code.kernels.layer_norm import _forward as norm_forward
from lecture_code.kernels.linear import _forward as linear_forward
from lecture_code.kernels.linear import _matmul
from lecture_code.kernels.parts.activation_backward import activation_backward
from lecture_code.kernels.parts.casts import cast_all
from lecture_code.kernels.parts.cublas import product_into
from lecture_code.kernels.parts.dispatch import (
    FusedFunction,
    can_launch,
    is_traced,
    needs_grad,
    opaque,
    planned,
    record,
)
from lecture_code.kernels.parts.dropout import check_dropout, draw_seed
from lecture_code.kernels.parts.joined_attention import joined_gradient, split_heads
from lecture_code.kernels.parts.matmul import check_layer, matmul_dtype
from lecture_code.kernels.row_sum import _forward as sum_rows
from lecture_code.kernels.support import check_shape, check_tensors, flatten_rows


class Options(NamedTuple):
    heads: int
    eps_1: float
    eps_2: float
    attention_dropout_p: float
    dropout_p: float


class Kept(NamedTuple):
    """What the backward pass needs of a linear layer. The weight is in the matmul's dtype."""

    x: Any
    weight: Any
    z: Any  # Before the activation, if there is one.
    seed: Any


# ---- Forward ----


def _norm(x: Tensor, eps: float, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    eps, _ = _check_norm(x, None, weight, bias, eps)
    out, _, stats = norm_forward(x, None, weight, bias, eps, matmul_dtype(x), True)
    return out, stats


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor,
    activation: str | None = None, dropout_p: float = 0.0, residual: Tensor | None = None,
) -> tuple[Tensor, Kept]:  # fmt: skip
    check_layer(x, weight, bias)
    if residual is not None:
        check_shape("c_proj.weight", weight, (residual.shape[1], x.shape[1]))
    seed = draw_seed(dropout_p := check_dropout(dropout_p), x.device)
    out, z = linear_forward(x, weight, bias, residual, activation is not None, seed, dropout_p, activation)
    return out, Kept(x, weight, z if activation else None, seed)


@planned
def _block(
    x: Tensor, heads: int, eps_1: float, eps_2: float, attention_dropout_p: float, dropout_p: float, *flat: Tensor
) -> tuple[Tensor, tuple[Any, ...]]:  # fmt: skip
    """The output, and what is kept. `flat` is each layer's weight and bias."""
    ln_1, ln_2, linears = flat[:2], flat[6:8], [*flat[2:6], *flat[8:]]
    for each in linears:
        check_tensors(x=x, weight=each)
    if (dtype := matmul_dtype(x)) != x.dtype:
        linears = cast_all(linears, dtype)
    c_attn, c_attn_proj, c_fc, c_mlp_proj = zip(linears[::2], linears[1::2], strict=True)
    (batch, length, _), rows = x.shape, flatten_rows(x)
    normed, stats_1 = _norm(rows, eps_1, *ln_1)
    qkv, of_qkv = _linear(normed, *c_attn)
    qkv = qkv.view(batch, length, 3, heads, -1)
    check_attention("qkv", length, qkv.shape[4], causal=True)
    seed = draw_seed(p := check_dropout(attention_dropout_p), x.device)
    mixed, lse = attention_forward(*split_heads(qkv), seed, None, p, True, None, None, True)
    merged = mixed.transpose(1, 2).reshape(len(rows), -1)
    middle, of_mixed = _linear(merged, *c_attn_proj, None, dropout_p, rows)

    normed, stats_2 = _norm(middle, eps_2, *ln_2)
    hidden, of_up = _linear(normed, *c_fc, "gelu")
    out, of_down = _linear(hidden, *c_mlp_proj, None, dropout_p, middle)
    return out.view(x.shape), (stats_1, qkv, seed, lse, middle, stats_2, *of_qkv, *of_mixed, *of_up, *of_down)


# ---- Backward ----


def _linear_gradients(
    grad_out: Tensor, kept: Kept, dtype: torch.dtype, dropout_p: float = 0.0
) -> list[Tensor]:
    """Of x, the weight and the bias. The last two are in `dtype`."""
    x, weight, z, seed = kept
    if z is None and seed is None and grad_out.dtype == x.dtype:
        grad_z, grad_bias = grad_out, sum_rows(grad_out.T, dtype, 1.0, 0.0)
    else:
        activation = None if z is None else "gelu"
        grad_z, grad_bias = activation_backward(
            grad_out, x.dtype, dtype, activation, z, False, None, seed, dropout_p
        )
    product_into(grad_weight := x.new_empty(weight.shape, dtype=dtype), grad_z.T, x)
    return [_matmul(grad_z, weight), grad_weight, grad_bias]


@planned
def _block_gradients(
    grad_out: Tensor, heads: int, eps_1: float, eps_2: float, attention_dropout_p: float, dropout_p: float,
    x: Tensor, weight_1: Tensor, weight_2: Tensor,
    stats_1: Tensor, qkv: Tensor, seed: Tensor | None, lse: Tensor, middle: Tensor, stats_2: Tensor, *flat: Any,
) -> list[Tensor]:  # fmt: skip
    of_qkv, of_mixed, of_up, of_down = (Kept(*flat[start : start + 4]) for start in range(0, 16, 4))
    (batch, length, _), dtype, grad_out = x.shape, weight_1.dtype, flatten_rows(grad_out)
    grad, *for_down = _linear_gradients(grad_out, of_down, dtype, dropout_p)
    grad, *for_up = _linear_gradients(grad, of_up, dtype)
    grad_middle, *for_ln_2 = norm_backward(middle, dtype, dtype, weight_2, stats_2, eps_2, grad, grad_out)

    grad, *for_mixed = _linear_gradients(grad_middle, of_mixed, dtype, dropout_p)
    mixed, grad = (each.reshape(batch, length, heads, -1).transpose(1, 2) for each in (of_mixed.x, grad))
    grad = joined_gradient(qkv, seed, mixed, lse, grad, attention_dropout_p)
    grad, *for_qkv = _linear_gradients(grad.view(batch * length, -1), of_qkv, dtype)
    grad_x, *for_ln_1 = norm_backward(x, dtype, dtype, weight_1, stats_1, eps_1, grad, grad_middle)
    return [grad_x, *for_ln_1, *for_qkv, *for_mixed, *for_ln_2, *for_up, *for_down]


def _backward(
    grad_out: Tensor, inputs: list[Tensor], kept: list[Tensor | None], heads: int, numbers: list[float]
) -> list[Tensor]:
    """It takes all the inputs, so that a second derivative is noticed."""
    arguments: list[Any] = [*numbers, inputs[0], inputs[1], inputs[7], *kept]
    return _block_gradients(grad_out, heads, *arguments)


_followed_backward = opaque(lambda _, inputs, *__: [each.new_empty(each.shape) for each in inputs])(_backward)


class WholeBlock(FusedFunction):
    @staticmethod
    def forward(ctx: Any, options: Options, x: Tensor, *parameters: Tensor) -> Tensor:
        out, kept = _block(x, *options, *parameters)
        ctx.save_for_backward(x, *parameters, *kept)
        ctx.options, ctx.inputs = options, 1 + len(parameters)
        return out.detach()  # It is a view, which autograd would not let anyone change in place.

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        saved, (heads, *numbers) = list(ctx.saved_tensors), ctx.options
        backward = _backward if can_launch(grad_out) and not torch.is_grad_enabled() else _followed_backward
        with torch.autocast(grad_out.device.type, enabled=False):
            return None, *backward(grad_out, saved[: ctx.inputs], saved[ctx.inputs :], heads, numbers)


def whole_block(x: Tensor, parameters: list[Any], options: Options) -> Tensor | None:
    """None unless every parameter is there, is being trained and has x's dtype. A tracer gets the operations."""
    if torch.compiler.is_compiling() or is_traced() or x.ndim != 3 or not x.numel():
        return None
    dtype = x.dtype
    if not all(each is not None and each.requires_grad and each.dtype is dtype for each in parameters):
        return None
    if dtype not in (torch.float32, matmul_dtype(x)) or not needs_grad(x, *parameters):
        return None
    return record(WholeBlock, options, x, *parameters)


# ---- Batches of gradients ----
# A vectorised Jacobian sends them. PyTorch loops over such a batch, but only for an operator with no list of tensors.

_INPUTS, _KEPT = 13, 6 + 4 * len(Kept._fields)
_operators = torch.library.Library("fused_" + __name__.replace(".", "_"), "FRAGMENT")  # Those of `opaque`.


def _without_lists(grad_out: Tensor, heads: int, numbers: list[float], *flat: Any) -> tuple[Tensor, ...]:
    return tuple(_followed_backward(grad_out, list(flat[:_INPUTS]), list(flat[_INPUTS:]), heads, numbers))


def _for_a_batch(grad_out: Tensor, inputs: list[Tensor], kept: list[Any], *options: Any) -> list[Tensor]:
    return list(getattr(torch.ops, _operators.ns).without_lists(grad_out, *options, *inputs, *kept))


_operators.define(
    "without_lists(Tensor grad_out, int heads, float[] numbers"
    + "".join(f", Tensor? t{place}" for place in range(_INPUTS + _KEPT))
    + f") -> ({', '.join(['Tensor'] * _INPUTS)})"
)
_operators.impl("without_lists", _without_lists, "CompositeImplicitAutograd")
_operators.impl("backward", _for_a_batch, "Batched")
