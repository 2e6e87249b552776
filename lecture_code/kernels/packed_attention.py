"""Attention within each of many sequences that lie end to end, with no padding.

`qkv` is [total, 3, heads, head_dim], and sequence s is its rows from `cumulative_lengths[s]` up to
`cumulative_lengths[s + 1]`. The result is [total, heads, head_dim].

Eager PyTorch either launches all of attention once a sequence, or pads every sequence to the longest and pays for the
padding. Here one launch covers them all: each program looks up which sequence it is in, and then does as `attention`'s.
FlashAttention calls this varlen, and the cumulative lengths `cu_seqlens`.
"""

from itertools import pairwise
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.attention import (
    attention_outputs,
    attention_reference,
    autocast_heads,
    check_attention,
)
from lecture_code.kernels.parts.attention_backward import as_saved, sum_along_row, sum_down_column
from lecture_code.kernels.parts.attention_steps import store_lse, sum_over_keys, times
from lecture_code.kernels.parts.attention_tiles import (
    Problem,
    find_block,
    launch_attention,
    load_rows,
    store_rows,
)
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.dropout import check_dropout, draw_seed
from lecture_code.kernels.parts.indices import WITH_ASSERTIONS
from lecture_code.kernels.parts.tiling.attention import attention_tiling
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
#
# They see the tokens as a batch of one, with `total` queries and as many keys.


@triton.jit
def find_sequence(
    cu_seqlens_ptr: tl.tensor, sequences: tl.tensor, heads: tl.tensor, together: tl.tensor, total: tl.tensor,
    BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's sequence: its place, its first row among all heads', the block's first in it, and its length.

    The blocks of sequence s are numbered from `cu_seqlens[s] // BLOCK + s`, which leaves room for a ragged last one.
    So the grid's size follows from the shapes, and the host never has to read the lengths.
    """
    head, place, block = find_block(heads, total // BLOCK + sequences, together, LAST_FIRST)
    low, high = 0 * block, 0 * block + sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(cu_seqlens_ptr + middle) // BLOCK + middle <= block
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    # Whatever the lengths say, no row outside the tensor is touched.
    start = tl.minimum(tl.maximum(tl.load(cu_seqlens_ptr + low), 0), total).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.load(cu_seqlens_ptr + low + 1), start), total).to(tl.int32)
    first = tl.maximum(block - start // BLOCK - low, 0) * BLOCK
    return (place[0], place[1], start), head * total + start, first, end - start


@triton.jit(do_not_specialize=["sequences", "heads", "together", "total", "_"])
def packed_attention_kernel(
    Out: tl.tuple, lse_ptr: tl.tensor, Q: tl.tuple, K: tl.tuple, V: tl.tuple,
    cu_seqlens_ptr: tl.tensor, sequences: tl.tensor,
    heads: tl.tensor, together: tl.tensor, total: tl.tensor, _: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    place, first_row, first, length = find_sequence(
        cu_seqlens_ptr, sequences, heads, together, total, BLOCK_M, True
    )
    if first >= length:
        return
    q = load_rows(Q, place, first, length, BLOCK_M, HEAD_DIM)
    m_i, denominator, acc = sum_over_keys(
        load_rows, q, K, V, place, first_row, first, 0, length, length, length, scale, dropout,
        CAUSAL, HEAD_DIM, BLOCK_M, BLOCK_N, FLOAT64,
    )  # fmt: skip
    store_rows(Out, place, first, length, times(acc, (gain / denominator)[:, None]), HEAD_DIM)
    query = first + tl.arange(0, BLOCK_M)
    store_lse(lse_ptr + first_row + query, query < length, m_i, denominator, scale)


@triton.jit(do_not_specialize=["sequences", "heads", "together", "total", "_"])
def packed_queries_kernel(
    GradQ: tl.tuple, Out: tl.tuple, delta_ptr: tl.tensor, GradOut: tl.tuple, lse_ptr: tl.tensor,
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, cu_seqlens_ptr: tl.tensor, sequences: tl.tensor,
    heads: tl.tensor, together: tl.tensor, total: tl.tensor, _: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    place, first_row, first, length = find_sequence(
        cu_seqlens_ptr, sequences, heads, together, total, BLOCK_M, True
    )
    if first >= length:
        return
    grad_q = sum_along_row(
        load_rows, (Out, delta_ptr, GradOut, lse_ptr, Q, K, V), place, first_row, first, 0, length,
        length, length, scale, dropout, gain, CAUSAL, HEAD_DIM, BLOCK_M, BLOCK_N, FLOAT64,
    )  # fmt: skip
    store_rows(GradQ, place, first, length, grad_q, HEAD_DIM)


@triton.jit(do_not_specialize=["sequences", "heads", "together", "total", "_"])
def packed_keys_kernel(
    GradK: tl.tuple, GradV: tl.tuple, delta_ptr: tl.tensor, GradOut: tl.tuple, lse_ptr: tl.tensor,
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, cu_seqlens_ptr: tl.tensor, sequences: tl.tensor,
    heads: tl.tensor, together: tl.tensor, total: tl.tensor, _: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    place, first_row, first, length = find_sequence(
        cu_seqlens_ptr, sequences, heads, together, total, BLOCK_N, False
    )
    if first >= length:
        return
    grad_k, grad_v = sum_down_column(
        load_rows, (delta_ptr, GradOut, lse_ptr, Q, K, V), place, first_row, first,
        length, length, scale, dropout, gain, CAUSAL, HEAD_DIM, BLOCK_M, BLOCK_N, FLOAT64,
    )  # fmt: skip
    store_rows(GradK, place, first, length, grad_k, HEAD_DIM)
    store_rows(GradV, place, first, length, grad_v, HEAD_DIM)


@triton.jit
def check_lengths_kernel(
    cu_seqlens_ptr: tl.tensor, last: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), last)
    start, before = tl.load(cu_seqlens_ptr + index), tl.load(cu_seqlens_ptr + tl.maximum(index - 1, 0))
    rising = (start >= before) & ((index > 0) | (start == 0)) & ((index < last) | (start == total))
    tl.device_assert(rising, "cumulative_lengths must rise from 0 to the number of tokens, and never fall")


# ---- Launchers ----


def _check_lengths(cu_seqlens: Tensor, total: int) -> None:
    if cu_seqlens.is_cuda:  # Reading them here would wait for the GPU, so the GPU checks them.
        launch(
            check_lengths_kernel, cdiv(len(cu_seqlens), 128), cu_seqlens, len(cu_seqlens) - 1, total,
            BLOCK=128, **WITH_ASSERTIONS,
        )  # fmt: skip
        return
    values = cu_seqlens.tolist()
    if values[0] != 0 or values[-1] != total:
        raise ValueError(
            f"cumulative_lengths must start at 0 and end at qkv's {total} tokens, got {values[0]} and {values[-1]}"
        )
    for before, after in pairwise(values):
        if after < before:
            raise ValueError(f"cumulative_lengths must never fall, got {after} after {before}")


def _unpacked(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Three views of [1, heads, total, head_dim]."""
    q, k, v = qkv[None].permute(2, 0, 3, 1, 4).unbind()
    return q, k, v


@opaque(lambda qkv, *_: attention_outputs(_unpacked(qkv)[0], with_lse=True))
def _forward(
    qkv: Tensor, cu_seqlens: Tensor, seed: Tensor | None, dropout_p: float, causal: bool
) -> tuple[Tensor, Tensor]:
    cu_seqlens = cu_seqlens.contiguous()
    _check_lengths(cu_seqlens, len(qkv))
    (q, k, v), sequences = _unpacked(qkv), len(cu_seqlens) - 1
    problem, (out, lse) = Problem(q, k, v, seed, dropout_p, causal), attention_outputs(q, with_lse=True)
    tiling = attention_tiling("forward", q, k, dropout=seed is not None, sequences=sequences)
    launch_attention(packed_attention_kernel, tiling, problem, out, lse, q, k, v, cu_seqlens, sequences)
    return out, lse


@opaque(lambda qkv, *_: qkv.new_empty(qkv.shape))
def _backward(
    qkv: Tensor, cu_seqlens: Tensor, seed: Tensor | None, out: Tensor, lse: Tensor, grad_out: Tensor,
    dropout_p: float, causal: bool,
) -> Tensor:  # fmt: skip
    grad_qkv = qkv.new_empty(qkv.shape)
    (q, k, v), (grad_q, grad_k, grad_v) = _unpacked(qkv), _unpacked(grad_qkv)
    problem, saved = Problem(q, k, v, seed, dropout_p, causal), as_saved(out, lse, grad_out)
    sequences = len(cu_seqlens) - 1
    inputs = q, k, v, cu_seqlens.contiguous(), sequences
    tiling = attention_tiling("queries", q, k, sequences=sequences)
    launch_attention(packed_queries_kernel, tiling, problem, grad_q, *saved, *inputs)
    tiling = attention_tiling("keys", q, k, sequences=sequences)
    launch_attention(packed_keys_kernel, tiling, problem, grad_k, grad_v, *saved[1:], *inputs)
    return grad_qkv


# ---- Autograd ----


class FusedPackedAttention(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, cu_seqlens: Tensor, seed: Tensor | None, dropout_p: float, causal: bool
    ) -> Tensor:
        out, lse = _forward(qkv, cu_seqlens, seed, dropout_p, causal)
        ctx.save_for_backward(qkv, cu_seqlens, seed, out, lse)
        ctx.dropout_p, ctx.causal = dropout_p, causal
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        qkv, cu_seqlens, seed, out, lse = ctx.saved_tensors
        grad_qkv = _backward(qkv, cu_seqlens, seed, out, lse, grad_out, ctx.dropout_p, ctx.causal)
        return grad_qkv, None, None, None, None


@planned
def packed_attention(
    qkv: Tensor, cumulative_lengths: Tensor, *, causal: bool = False, dropout_p: float = 0.0
) -> Tensor:
    """Attention within each sequence of `qkv`, [total, 3, heads, head_dim]. Returns [total, heads, head_dim].

    `cumulative_lengths` rises from 0 to `total`: [0, 5, 5, 8] stands for sequences of 5, 0 and 3 tokens.
    """
    check_tensors(qkv=qkv)
    if qkv.ndim != 4 or qkv.shape[1] != 3:
        raise ValueError(f"qkv must have shape [total, 3, heads, head_dim], got {list(qkv.shape)}")
    check_attention("qkv", qkv.shape[0], qkv.shape[3], causal)
    cu_seqlens = cumulative_lengths
    if not isinstance(cu_seqlens, Tensor):
        raise TypeError(f"cumulative_lengths must be a tensor, got {type(cu_seqlens).__name__}")
    if cu_seqlens.dtype not in (torch.int32, torch.int64) or cu_seqlens.layout != torch.strided:
        raise TypeError(
            f"cumulative_lengths must be dense int32 or int64, got {cu_seqlens.layout} {cu_seqlens.dtype}"
        )
    if cu_seqlens.device != qkv.device:
        raise ValueError(f"cumulative_lengths must be on {qkv.device} like qkv, got {cu_seqlens.device}")
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < (2 if qkv.shape[0] else 1):
        raise ValueError(f"cumulative_lengths must have shape [sequences + 1], got {list(cu_seqlens.shape)}")
    dropout_p = check_dropout(dropout_p)

    qkv, seed = autocast_heads(qkv), draw_seed(dropout_p, qkv.device)
    if needs_grad(qkv):
        out = record(FusedPackedAttention, qkv, cu_seqlens, seed, dropout_p, causal)
    else:
        out, _ = _forward(qkv, cu_seqlens, seed, dropout_p, causal)
    return out.squeeze(0).transpose(0, 1)
