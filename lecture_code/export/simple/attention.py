"""out = softmax(Q Kᵀ / √head_dim) V, for each head

Q is [..., queries, head_dim], and K and V are [..., keys, head_dim], with a head dimension of 16, 32, 64 or 128. This
is flash attention: a program keeps a block of queries, and streams the keys and values past it, so no score reaches
memory. With `causal`, query i sees the keys up to i + keys - queries. There is no dropout, padding, window or other
scale, and K and V have as many heads as Q.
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
    expect_one_of,
    expect_shape,
)


@triton.jit
def attention_kernel(
    out_ptr: tl.tensor, lse_ptr: tl.tensor, q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, queries: tl.tensor,
    keys: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    first, head = tl.program_id(0) * BLOCK, tl.program_id(1)
    query = first + tl.arange(0, BLOCK)
    q = load_rows(q_ptr + head * queries * HEAD_DIM, query, queries, HEAD_DIM)

    m_i, denominator, acc = empty_sums(BLOCK, HEAD_DIM)
    end = tl.minimum(first + BLOCK + keys - queries, keys) if CAUSAL else keys  # As far as the diagonal.
    for start in range(0, end, BLOCK):
        key = start + tl.arange(0, BLOCK)
        k = load_rows(k_ptr + head * keys * HEAD_DIM, key, keys, HEAD_DIM)
        v = load_rows(v_ptr + head * keys * HEAD_DIM, key, keys, HEAD_DIM)
        scores = masked_scores(q, k, query, key, queries, keys, HEAD_DIM, CAUSAL)
        m_i, denominator, acc = absorb(scores, v, m_i, denominator, acc)

    store_rows(out_ptr + head * queries * HEAD_DIM, query, queries, acc / denominator[:, None], HEAD_DIM)
    tl.store(lse_ptr + head * queries + query, m_i + tl.log(denominator), query < queries)


@triton.jit
def attention_backward_kernel(
    grad_q_ptr: tl.tensor, grad_k_ptr: tl.tensor, grad_v_ptr: tl.tensor, saved: tl.tuple, queries: tl.tensor,
    keys: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    grads, first = (grad_q_ptr, grad_k_ptr, grad_v_ptr), tl.program_id(0) * BLOCK
    head = tl.program_id(1) * queries, queries, tl.program_id(1) * keys, keys
    block_backward(grads, saved, head, first, HEAD_DIM, BLOCK, CAUSAL)


class AttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        heads, queries, keys = q.shape[:-2].numel(), q.shape[-2], k.shape[-2]
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
        attention_kernel[triton.cdiv(queries, 32), heads](
            out, lse, q, k, v, queries, keys, HEAD_DIM=q.shape[-1], BLOCK=32, CAUSAL=causal, num_stages=1
        )
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.causal = causal
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *_ = saved = for_backward(*backward_inputs(ctx, grad_out))
        heads, queries, keys = q.shape[:-2].numel(), q.shape[-2], k.shape[-2]
        grads = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        attention_backward_kernel[triton.cdiv(max(queries, keys), 16), heads](
            *grads, saved, queries, keys, HEAD_DIM=q.shape[-1], BLOCK=16, CAUSAL=ctx.causal, num_stages=1
        )
        return *grads, None


@torch.compiler.disable
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, dropout_p: float = 0.0,
    scale: float | None = None, key_mask: Tensor | None = None, window: int | None = None,
) -> Tensor:  # fmt: skip
    expect_floats(q=q, k=k, v=v)
    expect_between("q's number of dimensions", q.ndim, 2)
    expect_shape("k", k, [*q.shape[:-2], "keys", q.shape[-1]])
    expect_shape("v", v, k.shape)
    expect_one_of("q's head dimension", q.shape[-1], 16, 32, 64, 128)
    expect_between(
        "q's number of heads, in the whole batch,", q.shape[:-2].numel(), 1, 65535
    )  # The grid's limit.
    expect_one_of("causal", causal, False, True)
    expect_one_of("dropout_p", dropout_p, 0.0)
    for name, value in ("scale", scale), ("key_mask", key_mask), ("window", window):
        expect_one_of(name, value, None)
    if causal:  # Or the first queries would see no key.
        expect_between("k's length under a causal mask", k.shape[-2], q.shape[-2])
    return AttentionFunction.apply(*contiguous(q, k, v), bool(causal))
