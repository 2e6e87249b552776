"""Attention within each of many sequences that lie end to end, with no padding (varlen)

`qkv` is [total, 3, heads, head_dim], with a head dimension of 16, 32, 64 or 128, and is first copied so that each head
lies by itself. Sequence s is the rows from `cumulative_lengths[s]` up to `cumulative_lengths[s + 1]`. A program does
flash attention for one head of one sequence. The result is [total, heads, head_dim]. There is no dropout.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.attention_backward import block_backward, for_backward
from lecture_code.export.simple.parts.attention_tiles import (
    absorb,
    empty_sums,
    load_rows,
    masked_scores,
    store_rows,
)
from lecture_code.export.simple.parts.checks import (
    backward_inputs,
    contiguous,
    expect_between,
    expect_floats,
    expect_integers,
    expect_one_of,
    expect_shape,
)


@triton.jit
def my_sequence(cu_seqlens_ptr: tl.tensor, total: tl.tensor) -> tl.tensor:
    """This program's first row in [heads × total, head_dim], and its number of rows."""
    begin, end = tl.load(cu_seqlens_ptr + tl.program_id(0)), tl.load(cu_seqlens_ptr + tl.program_id(0) + 1)
    return tl.program_id(1) * total + begin, end - begin


@triton.jit
def packed_kernel(
    out_ptr: tl.tensor, lse_ptr: tl.tensor, q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor, total: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    begin, length = my_sequence(cu_seqlens_ptr, total)
    for first in range(0, length, BLOCK):  # A sequence of no tokens takes no step.
        query = first + tl.arange(0, BLOCK)
        q = load_rows(q_ptr + begin * HEAD_DIM, query, length, HEAD_DIM)
        m_i, denominator, acc = empty_sums(BLOCK, HEAD_DIM)
        for start in range(0, first + BLOCK if CAUSAL else length, BLOCK):
            key = start + tl.arange(0, BLOCK)
            k = load_rows(k_ptr + begin * HEAD_DIM, key, length, HEAD_DIM)
            v = load_rows(v_ptr + begin * HEAD_DIM, key, length, HEAD_DIM)
            scores = masked_scores(q, k, query, key, length, length, HEAD_DIM, CAUSAL)
            m_i, denominator, acc = absorb(scores, v, m_i, denominator, acc)
        store_rows(out_ptr + begin * HEAD_DIM, query, length, acc / denominator[:, None], HEAD_DIM)
        tl.store(lse_ptr + begin + query, m_i + tl.log(denominator), query < length)


@triton.jit
def packed_backward_kernel(
    grad_q_ptr: tl.tensor, grad_k_ptr: tl.tensor, grad_v_ptr: tl.tensor, saved: tl.tuple, cu_seqlens_ptr: tl.tensor,
    total: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    begin, length = my_sequence(cu_seqlens_ptr, total)
    grads, head = (grad_q_ptr, grad_k_ptr, grad_v_ptr), (begin, length, begin, length)
    for first in range(0, length, BLOCK):
        block_backward(grads, saved, head, first, HEAD_DIM, BLOCK, CAUSAL)


class PackedAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, causal: bool) -> Tensor:
        heads, total, head_dim = q.shape
        out, lse = torch.empty_like(q), q.new_empty(heads, total, dtype=torch.float32)
        packed_kernel[len(cu_seqlens) - 1, heads](
            out, lse, q, k, v, cu_seqlens, total, HEAD_DIM=head_dim, BLOCK=32, CAUSAL=causal, num_stages=1
        )
        ctx.save_for_backward(q, k, v, out, lse, cu_seqlens)
        ctx.causal = causal
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, cu_seqlens = backward_inputs(ctx, grad_out)
        saved, grads = for_backward(*tensors), [torch.empty_like(tensors[0]) for _ in range(3)]
        heads, total, head_dim = grad_out.shape
        packed_backward_kernel[len(cu_seqlens) - 1, heads](
            *grads, saved, cu_seqlens, total, HEAD_DIM=head_dim, BLOCK=16, CAUSAL=ctx.causal, num_stages=1
        )
        return *grads, None, None


@torch.compiler.disable
def packed_attention(
    qkv: Tensor, cumulative_lengths: Tensor, *, causal: bool = False, dropout_p: float = 0.0
) -> Tensor:
    expect_floats(qkv=qkv)
    expect_shape("qkv", qkv, ["total", 3, "heads", "head_dim"])
    expect_one_of("qkv's head dimension", qkv.shape[3], 16, 32, 64, 128)
    expect_between("qkv's number of heads", qkv.shape[2], 1, 65535)  # The grid's limit.
    expect_integers("cumulative_lengths", cumulative_lengths, qkv)
    expect_shape("cumulative_lengths", cumulative_lengths, ["sequences + 1"])
    cu_seqlens = cumulative_lengths.tolist()
    if cu_seqlens[:1] != [0] or cu_seqlens[-1] != len(qkv) or cu_seqlens != sorted(cu_seqlens):
        raise ValueError(f"cumulative_lengths must rise from 0 to {len(qkv)}, and never fall")
    expect_one_of("causal", causal, False, True)
    expect_one_of("dropout_p", dropout_p, 0.0)
    tensors = contiguous(*qkv.permute(1, 2, 0, 3), cumulative_lengths.int())
    return PackedAttentionFunction.apply(*tensors, bool(causal)).transpose(0, 1)
