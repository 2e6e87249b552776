"""Causal `attention` on the q, k and v of one joined projection, in training. Read `attention.py` first.

Autograd would get three gradients, and copy them into one. Here the kernels write straight to their places in it.
"""

from typing import Any

from torch import Tensor

from lecture_code.kernels.attention import _forward, _gradients_, autocast_heads, check_attention
from lecture_code.kernels.parts.attention_backward import as_saved
from lecture_code.kernels.parts.attention_tiles import Problem
from lecture_code.kernels.parts.dispatch import FusedFunction, opaque, record
from lecture_code.kernels.parts.dropout import check_dropout, draw_seed
from lecture_code.kernels.support import check_tensors


def split_heads(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    return q, k, v


@opaque(lambda qkv, *_: qkv.new_empty(qkv.shape))
def joined_gradient(
    qkv: Tensor, seed: Tensor | None, out: Tensor, lse: Tensor, grad_out: Tensor, dropout_p: float
) -> Tensor:
    grad, problem = qkv.new_empty(qkv.shape), Problem(*split_heads(qkv), seed, dropout_p, causal=True)
    _gradients_(*split_heads(grad), as_saved(out, lse, grad_out), problem)
    return grad


class JoinedAttention(FusedFunction):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, seed: Tensor | None, dropout_p: float) -> Tensor:
        out, lse = _forward(*split_heads(qkv), seed, None, dropout_p, True, None, None, True)
        ctx.save_for_backward(qkv, seed, out, lse)
        ctx.dropout_p = dropout_p
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        arguments: tuple[Any, ...] = *ctx.saved_tensors, grad_out, ctx.dropout_p
        return joined_gradient(*arguments), None, None


def joined_attention(qkv: Tensor, dropout_p: float) -> Tensor:
    """From [batch, length, 3, heads, head_dim] to [batch, heads, length, head_dim]. qkv must need a gradient."""
    check_tensors(qkv=qkv)
    check_attention("qkv", qkv.shape[1], qkv.shape[4], causal=True)
    dropout_p = check_dropout(dropout_p)
    return record(JoinedAttention, autocast_heads(qkv), draw_seed(dropout_p, qkv.device), dropout_p)
