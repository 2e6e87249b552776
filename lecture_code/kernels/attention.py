"""out = dropout(softmax(Q Kᵀ / √head_dim)) V, for each head

Q is [batch, heads, queries, head_dim], and K and V are [batch, heads, keys, head_dim]. The causal mask aligns the last
query with the last key, so the queries may be the newest tokens of a longer cache.

Eager PyTorch writes the [queries, keys] scores, and reads and writes them again to scale, to mask and to normalise
them, before it reads them for the second matmul. This is flash attention: a program keeps a block of queries, streams
the keys and values past it, and normalises as it goes, so no score ever reaches memory. The backward pass computes
the scores again, from one saved number a query: the log-sum-exp (LSE) of its scores.

The rest is in `parts/`: `attention_steps.py` has the arithmetic of a tile, `attention_tiles.py` its addresses, and
`attention_backward.py` the gradients. `split_attention.py` is for few queries, and `tma_attention.py` for Hopper cards.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.attention_backward import (
    as_saved,
    attention_keys_kernel,
    attention_queries_kernel,
)
from lecture_code.kernels.parts.attention_steps import (
    add_weighted,
    dropped,
    empty_sums,
    masked,
    online_softmax,
    row_dots,
    store_lse,
    times,
    visible_keys,
)
from lecture_code.kernels.parts.attention_tiles import (
    Problem,
    empty_heads,
    find_block,
    launch_attention,
    load_rows,
    store_rows,
)
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.dropout import check_dropout, draw_seed
from lecture_code.kernels.parts.split_attention import (
    few_queries_backward_kernel,
    split_forward_,
    split_queries_kernel,
    sum_splits_,
)
from lecture_code.kernels.parts.tiling.attention import attention_tiling, has_few_queries
from lecture_code.kernels.parts.tma_attention import (
    can_describe_heads,
    tma_forward_,
    tma_keys_,
    tma_queries_,
)
from lecture_code.kernels.support import check_shape, check_tensors

MAX_HEAD_DIM = 256
MAX_LENGTH = 2**30


def attention_reference(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, dropout_p: float = 0.0
) -> Tensor:
    (queries, head_dim), keys = q.shape[-2:], k.shape[-2]
    scores = q @ k.mT / max(head_dim, 1) ** 0.5
    if causal:
        future = torch.ones(queries, keys, dtype=torch.bool, device=q.device).triu(keys - queries + 1)
        scores = scores.masked_fill(future, -torch.inf)
    return F.dropout(scores.softmax(-1), dropout_p) @ v


# ---- Kernel ----


@triton.jit(do_not_specialize=["heads", "together", "queries", "keys"])
def attention_kernel(
    Out: tl.tuple, lse_ptr: tl.tensor, Q: tl.tuple, K: tl.tuple, V: tl.tuple,
    heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    """One block of one head's queries. `scale` is log₂e / √head_dim, and `gain` makes up for what dropout drops."""
    head, place, block = find_block(heads, tl.cdiv(queries, BLOCK_M), together, LAST_FIRST=True)
    first = block * BLOCK_M
    query = first + tl.arange(0, BLOCK_M)
    visible, end = visible_keys(first, queries, keys, CAUSAL, BLOCK_M)
    q = load_rows(Q, place, first, queries, BLOCK_M, HEAD_DIM)

    m_i, denominator, acc = empty_sums(q)  # m_i is each query's running max.
    for start in range(0, end, BLOCK_N):  # As far as the diagonal.
        k = load_rows(K, place, start, keys, BLOCK_N, HEAD_DIM)
        scores = masked(row_dots(q, k, FLOAT64), visible, start, -float("inf"))
        weights, m_i, denominator, acc = online_softmax(scores, scale, m_i, denominator, acc)
        v = load_rows(V, place, start, keys, BLOCK_N, HEAD_DIM)
        acc = add_weighted(acc, dropped(weights, dropout, head * queries + query, start), v, FLOAT64)

    out = times(acc, tl.where(keys > 0, gain / denominator, 0.0)[:, None])
    store_rows(Out, place, first, queries, out, HEAD_DIM)
    if lse_ptr is not None:  # For the backward pass.
        store_lse(lse_ptr + head * queries + query, query < queries, m_i, denominator, scale)


# ---- Launchers ----


def attention_outputs(q: Tensor, with_lse: bool) -> tuple[Tensor, Tensor]:
    """The output, and each query's LSE. Its rounding grows through the `exp`, so it is wider than the inputs."""
    wide = torch.float64 if q.itemsize == 4 else torch.float32
    return empty_heads(q), q.new_empty(q.shape[:3] if with_lse else 0, dtype=wide)


@opaque(lambda q, *rest: attention_outputs(q, rest[-1]))
def _forward(
    q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None, dropout_p: float, causal: bool, with_lse: bool
) -> tuple[Tensor, Tensor]:
    problem, outputs = Problem(q, k, v, seed, dropout_p, causal), attention_outputs(q, with_lse)
    out, lse = outputs[0], outputs[1] if with_lse else None
    tiling = attention_tiling("forward", q, k, tma=can_describe_heads(out, q, k, v), dropout=seed is not None)
    if tiling.splits > 1:
        split_forward_(out, lse, tiling, problem)
    elif tiling.tma:
        tma_forward_(out, lse, tiling, problem)
    else:
        launch_attention(attention_kernel, tiling, problem, out, lse, q, k, v)
    return outputs


def _backward_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return empty_heads(q), empty_heads(k), empty_heads(v)


@opaque(_backward_outputs)
def _backward(
    q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None, out: Tensor, lse: Tensor, grad_out: Tensor,
    dropout_p: float, causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    problem, saved = Problem(q, k, v, seed, dropout_p, causal), as_saved(out, lse, grad_out)
    grads = grad_q, grad_k, grad_v = _backward_outputs(q, k, v)
    tma = can_describe_heads(q, k, v, out, saved.grad_out, *grads)
    if has_few_queries(q):
        tiling = attention_tiling("few", q, k)
        others = grad_k, grad_v, out, saved.grad_out, saved.lse, q, k, v
        sum_splits_(grad_q, few_queries_backward_kernel, tiling, problem, *others)
        return grads

    tiling = attention_tiling("queries", q, k, tma=tma)
    if tiling.splits > 1:
        sum_splits_(grad_q, split_queries_kernel, tiling, problem, *saved, q, k, v)
    elif tiling.tma:
        tma_queries_(grad_q, saved, tiling, problem)
    else:
        launch_attention(attention_queries_kernel, tiling, problem, grad_q, *saved, q, k, v)

    tiling = attention_tiling("keys", q, k, tma=tma)
    if tiling.tma:
        tma_keys_(grad_k, grad_v, saved, tiling, problem)
    else:
        launch_attention(attention_keys_kernel, tiling, problem, grad_k, grad_v, *saved[1:], q, k, v)
    return grads


# ---- Autograd ----


class FusedAttention(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None, dropout_p: float, causal: bool
    ) -> Tensor:
        out, lse = _forward(q, k, v, seed, dropout_p, causal, True)
        ctx.save_for_backward(q, k, v, seed, out, lse)
        ctx.dropout_p, ctx.causal = dropout_p, causal
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, seed, out, lse = ctx.saved_tensors
        return (
            *_backward(q, k, v, seed, out, lse, grad_out, ctx.dropout_p, ctx.causal), None, None, None,
        )  # fmt: skip


def check_attention(name: str, length: int, head_dim: int, causal: bool) -> None:
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(f"{name} must have a head dimension of at most {MAX_HEAD_DIM}, got {head_dim}")
    if length > MAX_LENGTH:
        raise ValueError(f"{name} must have at most {MAX_LENGTH:,} tokens, got {length:,}")
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, got {type(causal).__name__}")


def autocast_heads(x: Tensor) -> Tensor:
    kind = "cpu" if x.is_cpu else "cuda"
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def _four_dimensions(x: Tensor) -> Tensor:
    return x.flatten(0, -4) if x.ndim > 3 else x[(None,) * (4 - x.ndim)]


@planned
def attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, dropout_p: float = 0.0) -> Tensor:
    """`dropout(softmax(q kᵀ / √head_dim)) v` for [batch, heads, length, head_dim], or for other leading dimensions.

    With `causal`, query i sees the keys up to i + keys - queries. The result lies in memory as
    [batch, length, heads, head_dim], so `out.transpose(1, 2).flatten(2)` copies nothing.
    """
    check_tensors(q=q, k=k, v=v)
    shape = q.shape
    if q.ndim < 2:
        raise ValueError(f"q must have shape [..., queries, head_dim], got {list(shape)}")
    if k.ndim != q.ndim or k.shape[:-2] != shape[:-2] or k.shape[-1] != shape[-1]:
        raise ValueError(f"k must have q's shape, {list(shape)}, but for its length, got {list(k.shape)}")
    check_shape("v", v, k.shape)
    check_attention("q", shape[-2], shape[-1], causal)
    check_attention("k", k.shape[-2], shape[-1], causal)
    if causal and k.shape[-2] < shape[-2]:
        raise ValueError(
            f"k must be at least as long as q under a causal mask, or the first queries would see no key: "
            f"got {k.shape[-2]} keys and {shape[-2]} queries"
        )
    dropout_p = check_dropout(dropout_p)
    q, k, v = autocast_heads(q), autocast_heads(k), autocast_heads(v)
    for name, tensor in ("k", k), ("v", v):
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} must be {q.dtype} like q, got {tensor.dtype}")

    if len(shape) != 4:
        q, k, v = _four_dimensions(q), _four_dimensions(k), _four_dimensions(v)
    seed = draw_seed(dropout_p, q.device)
    if needs_grad(q, k, v):
        out = record(FusedAttention, q, k, v, seed, dropout_p, causal)
    else:
        out, _ = _forward(q, k, v, seed, dropout_p, causal, False)
    return out if len(shape) == 4 else out.view(shape)
