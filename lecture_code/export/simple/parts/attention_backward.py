"""Flash attention's backward pass. It makes each tile of weights again, from a query's log-sum-exp (LSE)."""

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.attention_tiles import load_rows, masked_scores, store_rows


def for_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    """Adds `delta`: the mean, under a query's weights, of those weights' gradients. That is grad_out · out."""
    return q, k, v, grad_out, lse, (grad_out.float() * out).sum(-1)


@triton.jit
def tile_backward(
    saved: tl.tuple, head: tl.tuple, query: tl.tensor, key: tl.tensor, HEAD_DIM: tl.constexpr, CAUSAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One tile's terms of the gradients of Q, K and V."""
    q_ptr, k_ptr, v_ptr, grad_out_ptr, lse_ptr, delta_ptr = saved
    first_query, queries, first_key, keys = head
    q = load_rows(q_ptr + first_query * HEAD_DIM, query, queries, HEAD_DIM)
    k = load_rows(k_ptr + first_key * HEAD_DIM, key, keys, HEAD_DIM)
    v = load_rows(v_ptr + first_key * HEAD_DIM, key, keys, HEAD_DIM)
    grad_out = load_rows(grad_out_ptr + first_query * HEAD_DIM, query, queries, HEAD_DIM)
    lse = tl.load(lse_ptr + first_query + query, query < queries, other=0.0)
    delta = tl.load(delta_ptr + first_query + query, query < queries, other=0.0)

    weights = tl.exp(masked_scores(q, k, query, key, queries, keys, HEAD_DIM, CAUSAL) - lse[:, None])
    grad_weights = tl.dot(grad_out, tl.trans(v), input_precision="ieee")
    grad_scores = (weights * (grad_weights - delta[:, None]) * HEAD_DIM**-0.5).to(q.dtype)
    return (
        tl.dot(grad_scores, k, input_precision="ieee"),
        tl.dot(tl.trans(grad_scores), q, input_precision="ieee"),
        tl.dot(tl.trans(weights.to(q.dtype)), grad_out, input_precision="ieee"),
    )


@triton.jit
def block_backward(
    grads: tl.tuple, saved: tl.tuple, head: tl.tuple, first: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    """Writes BLOCK rows of each gradient, from row `first` of a head. No other program does, so it needs no atomics."""
    first_query, queries, first_key, keys = head
    mine, zeros = first + tl.arange(0, BLOCK), tl.zeros([BLOCK, HEAD_DIM], tl.float32)
    grad_q, grad_k, grad_v = zeros, zeros, zeros
    for start in range(0, keys, BLOCK):  # Along my row of tiles,
        grad_q += tile_backward(saved, head, mine, start + tl.arange(0, BLOCK), HEAD_DIM, CAUSAL)[0]
    for start in range(0, queries, BLOCK):  # and down my column.
        terms = tile_backward(saved, head, start + tl.arange(0, BLOCK), mine, HEAD_DIM, CAUSAL)
        grad_k, grad_v = grad_k + terms[1], grad_v + terms[2]
    store_rows(grads[0] + first_query * HEAD_DIM, mine, queries, grad_q, HEAD_DIM)
    store_rows(grads[1] + first_key * HEAD_DIM, mine, keys, grad_k, HEAD_DIM)
    store_rows(grads[2] + first_key * HEAD_DIM, mine, keys, grad_v, HEAD_DIM)
