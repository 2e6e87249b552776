"""Attention within each of many sequences that lie end to end, with no padding.

`qkv` is [total, 3, heads, size], and sequence s is its rows from `cumulative_lengths[s]` up to
`cumulative_lengths[s + 1]`. The result is [total, heads, size].

Eager PyTorch either launches all of attention once a sequence, or pads every sequence to the longest and pays for the
padding. Here one launch of `attention`'s kernel covers them all, and each program looks up which sequence it is in.
"""

from itertools import pairwise
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.attention import (
    attend,
    attend_backward_,
    attention_outputs,
    attention_reference,
    autocast_heads,
    check_attention,
)
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.dropout import check_dropout, draw_seed
from lecture_code.kernels.parts.indices import WITH_ASSERTIONS
from lecture_code.kernels.support import cdiv, check_tensors, launch


def packed_attention_reference(
    qkv: Tensor, cumulative_lengths: Tensor, *, causal: bool = False, dropout_p: float = 0.0
) -> Tensor:
    sequences = [qkv[start:end] for start, end in pairwise(cumulative_lengths.tolist())] or [qkv]
    outputs = [
        attention_reference(*sequence.permute(1, 2, 0, 3), causal=causal, dropout_p=dropout_p)
        for sequence in sequences
    ]
    return torch.cat(outputs, dim=1).transpose(0, 1)


# ---- Kernels ----


@triton.jit
def check_lengths_kernel(
    starts_ptr: tl.tensor, last: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), last)
    start, before = tl.load(starts_ptr + index), tl.load(starts_ptr + tl.maximum(index - 1, 0))
    rising = (start >= before) & ((index > 0) | (start == 0)) & ((index < last) | (start == total))
    tl.device_assert(rising, "cumulative_lengths must rise from 0 to the number of tokens, and never fall")


# ---- Launchers ----


def _check_lengths(starts: Tensor, total: int) -> None:
    if starts.is_cuda:  # Reading them here would wait for the GPU, so the GPU checks them.
        launch(
            check_lengths_kernel, cdiv(len(starts), 128), starts, len(starts) - 1, total, BLOCK=128, **WITH_ASSERTIONS,
        )  # fmt: skip
        return
    values = starts.tolist()
    if values[0] != 0 or values[-1] != total:
        raise ValueError(
            f"cumulative_lengths must start at 0 and end at qkv's {total} tokens, got {values[0]} and {values[-1]}"
        )
    for before, after in pairwise(values):
        if after < before:
            raise ValueError(f"cumulative_lengths must never fall, got {after} after {before}")


def _unpacked(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Three views of [1, heads, total, size]."""
    q, k, v = qkv[None].permute(2, 0, 3, 1, 4).unbind()
    return q, k, v


@opaque(lambda qkv, *_: attention_outputs(_unpacked(qkv)[0]))
def _forward(
    qkv: Tensor, starts: Tensor, seed: Tensor | None, dropout_p: float, causal: bool
) -> tuple[Tensor, Tensor]:
    starts = starts.contiguous()
    _check_lengths(starts, len(qkv))
    return attend(*_unpacked(qkv), starts, seed, dropout_p, causal)


@opaque(lambda qkv, *_: qkv.new_empty(qkv.shape))
def _backward(
    qkv: Tensor, starts: Tensor, seed: Tensor | None, out: Tensor, log_total: Tensor, grad_out: Tensor,
    dropout_p: float, causal: bool,
) -> Tensor:  # fmt: skip
    grad_qkv = qkv.new_empty(qkv.shape)
    inputs = *_unpacked(qkv), starts.contiguous(), seed, dropout_p, causal
    grad_q, grad_k, grad_v = _unpacked(grad_qkv)
    attend_backward_(grad_q, grad_k, grad_v, grad_out, out, log_total, *inputs)
    return grad_qkv


# ---- Autograd ----


class FusedPackedAttention(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, starts: Tensor, seed: Tensor | None, dropout_p: float, causal: bool
    ) -> Tensor:
        out, log_total = _forward(qkv, starts, seed, dropout_p, causal)
        ctx.save_for_backward(qkv, starts, seed, out, log_total)
        ctx.dropout_p, ctx.causal = dropout_p, causal
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        qkv, starts, seed, out, log_total = ctx.saved_tensors
        grad_qkv = _backward(qkv, starts, seed, out, log_total, grad_out, ctx.dropout_p, ctx.causal)
        return grad_qkv, None, None, None, None


@planned
def packed_attention(
    qkv: Tensor, cumulative_lengths: Tensor, *, causal: bool = False, dropout_p: float = 0.0
) -> Tensor:
    """Attention within each sequence of `qkv`, [total, 3, heads, size]. Returns [total, heads, size].

    `cumulative_lengths` rises from 0 to `total`: [0, 5, 5, 8] stands for sequences of 5, 0 and 3 tokens.
    """
    check_tensors(qkv=qkv)
    if qkv.ndim != 4 or qkv.shape[1] != 3:
        raise ValueError(f"qkv must have shape [total, 3, heads, size], got {list(qkv.shape)}")
    check_attention("qkv", qkv.shape[0], qkv.shape[3], causal)
    starts = cumulative_lengths
    if not isinstance(starts, Tensor):
        raise TypeError(f"cumulative_lengths must be a tensor, got {type(starts).__name__}")
    if starts.dtype not in (torch.int32, torch.int64) or starts.layout != torch.strided:
        raise TypeError(
            f"cumulative_lengths must be dense int32 or int64, got {starts.layout} {starts.dtype}"
        )
    if starts.device != qkv.device:
        raise ValueError(f"cumulative_lengths must be on {qkv.device} like qkv, got {starts.device}")
    if starts.ndim != 1 or starts.shape[0] < (2 if qkv.shape[0] else 1):
        raise ValueError(f"cumulative_lengths must have shape [sequences + 1], got {list(starts.shape)}")
    dropout_p = check_dropout(dropout_p)

    qkv, seed = autocast_heads(qkv), draw_seed(dropout_p, qkv.device)
    if needs_grad(qkv):
        out = record(FusedPackedAttention, qkv, starts, seed, dropout_p, causal)
    else:
        out, _ = _forward(qkv, starts, seed, dropout_p, causal)
    return out.squeeze(0).transpose(0, 1)
