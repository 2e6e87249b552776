import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def window_attention_kernel(
    out_ptr: tl.tensor, q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, cached = tl.program_id(0) * BLOCK, keys - queries
    query, col = first + tl.arange(0, BLOCK)[:, None], tl.arange(0, 16)[None, :]
    q = tl.load(q_ptr + query * 16 + col, query < queries, other=0.0)
    m_i = tl.full([BLOCK, 1], -1e38, tl.float32)
    denominator, acc = tl.zeros([BLOCK, 1], tl.float32), tl.zeros([BLOCK, 16], tl.float32)
    for start in range(tl.maximum(first + cached - 47, 0), first + cached + BLOCK, BLOCK):
        key = start + tl.arange(0, BLOCK)
        k = tl.load(k_ptr + key[:, None] * 16 + col, key[:, None] < keys, other=0.0)
        v = tl.load(v_ptr + key[:, None] * 16 + col, key[:, None] < keys, other=0.0)
        behind = query + cached - key[None, :]
        scores = tl.where((behind >= 0) & (behind < 48), tl.dot(q, tl.trans(k)) / 4, -float("inf"))
        m_new = tl.maximum(m_i, tl.max(scores, axis=1, keep_dims=True))
        weights, alpha = tl.exp(scores - m_new), tl.exp(m_i - m_new)
        m_i, denominator = m_new, denominator * alpha + tl.sum(weights, axis=1, keep_dims=True)
        acc = tl.dot(weights.to(v.dtype), v, acc * alpha)
    tl.store(out_ptr + query * 16 + col, acc / denominator, query < queries)


def window_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = torch.empty_like(q)
    window_attention_kernel[(triton.cdiv(len(q), 32),)](out, q, k, v, len(q), len(k), 32)
    return out
