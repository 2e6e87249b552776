"""out = dropout(softmax(Q Kᵀ / √head_dim)) V, for each head

Q is [batch, heads, queries, head_dim], and K and V are [batch, heads, keys, head_dim]. In grouped-query attention (GQA)
they have fewer heads, each of which serves several of Q's. The causal mask aligns the last query with the last key, so
the queries may be the newest tokens of a longer cache.

Eager PyTorch writes the [queries, keys] scores, and reads and writes them again to scale, to mask and to normalise
them, before it reads them for the second matmul. This is flash attention: a program keeps a block of queries, streams
the keys and values past it, and normalises as it goes, so no score ever reaches memory. The backward pass computes
the scores again, from one saved number a query: the log-sum-exp (LSE) of its scores.

The rest is in `parts/`: `attention_steps.py` has the arithmetic of a tile, `attention_tiles.py` its addresses, and
`attention_backward.py` the gradients. `split_attention.py` is for few queries, and `masked_attention.py` for padding
and sliding windows. On Hopper cards, large problems take `hopper_attention.py` or else `tma_attention.py`.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.attention_backward import (
    Saved,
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
from lecture_code.kernels.parts.hopper_attention import hopper_forward_
from lecture_code.kernels.parts.hopper_attention_backward import hopper_keys_, hopper_queries_, query_stats
from lecture_code.kernels.parts.hopper_pipeline import runs_gluon
from lecture_code.kernels.parts.masked_attention import masked_attention_kernel, masked_backward_
from lecture_code.kernels.parts.split_attention import (
    few_queries_backward_kernel,
    split_forward_,
    split_queries_kernel,
    sum_splits_,
)
from lecture_code.kernels.parts.tiling.attention import attention_tiling, has_few_queries
from lecture_code.kernels.parts.tiling.hopper import HopperTiling, hopper_tiling
from lecture_code.kernels.parts.tma_attention import (
    can_describe_heads,
    tma_forward_,
    tma_keys_,
    tma_queries_,
)
from lecture_code.kernels.support import check_number, check_shape, check_tensors

MAX_HEAD_DIM = 256
MAX_LENGTH = 2**30


def attention_reference(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, dropout_p: float = 0.0,
    scale: float | None = None, key_mask: Tensor | None = None, window: int | None = None,
) -> Tensor:  # fmt: skip
    (queries, head_dim), keys = q.shape[-2:], k.shape[-2]
    if q.shape[:-2] != k.shape[:-2]:
        k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], dim=-3) for x in (k, v))
    scores = q @ k.mT / max(head_dim, 1) ** 0.5 if scale is None else q @ k.mT * scale
    hidden = None
    if causal:
        pairs = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        hidden = pairs.triu(keys - queries + 1)
        hidden = hidden if window is None else hidden | pairs.tril(keys - queries - window)
    if key_mask is None:
        weights = (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(-1)
    else:
        padding = key_mask[..., None, None, :] == 0 if q.ndim > 2 else key_mask == 0
        hidden = padding if hidden is None else hidden | padding
        blind = hidden.all(-1, keepdim=True)  # The softmax of nothing would be NaN.
        scores = scores.masked_fill(hidden, -torch.inf).masked_fill(blind, 0)
        weights = scores.softmax(-1).masked_fill(blind, 0)
    return F.dropout(weights, dropout_p) @ v


# ---- Kernel ----


@triton.jit(do_not_specialize=["heads", "together", "queries", "keys"])
def attention_kernel(
    Out: tl.tuple, lse_ptr: tl.tensor, Q: tl.tuple, K: tl.tuple, V: tl.tuple,
    heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    """One block of one head's queries. `scale` includes log₂e, and `gain` makes up for what dropout drops."""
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


def _for_hopper(kernel: str, problem: Problem, describable: bool) -> HopperTiling | None:
    suits = describable and runs_gluon(problem.q) and problem.seed is None and not problem.is_masked
    return hopper_tiling(kernel, problem.q, problem.k, problem.causal) if suits else None


@opaque(lambda q, *rest: attention_outputs(q, rest[-1]))
def _forward(
    q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None, key_mask: Tensor | None,
    dropout_p: float, causal: bool, scale: float | None, window: int | None, with_lse: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    problem = Problem(q, k, v, seed, dropout_p, causal, scale, key_mask, window)
    outputs = attention_outputs(q, with_lse)
    out, lse = outputs[0], outputs[1] if with_lse else None
    if q.shape[2] == 1 < problem.group and window is None:
        # In decoding, a group's heads stand in for the queries of one head, and so read its keys once.
        q, out = (x[:, :, 0].unflatten(1, (k.shape[1], problem.group)) for x in (q, out))
        problem = problem._replace(q=q, causal=False)
    tma = can_describe_heads(out, q, k, v)
    if specialized := _for_hopper("forward", problem, tma):
        hopper_forward_(out, lse, specialized, problem)
        return outputs
    tiling = attention_tiling("forward", q, k, tma=tma, dropout=seed is not None, masked=problem.is_masked)
    if tiling.splits > 1:
        split_forward_(out, lse, tiling, problem)
    elif problem.is_masked:
        launch_attention(masked_attention_kernel, tiling, problem, out, lse, q, k, v, *problem.masks)
    elif tiling.tma:
        tma_forward_(out, lse, tiling, problem)
    else:
        launch_attention(attention_kernel, tiling, problem, out, lse, q, k, v)
    return outputs


def _backward_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return empty_heads(q), empty_heads(k), empty_heads(v)


@opaque(_backward_outputs)
def _backward(
    q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None, key_mask: Tensor | None, out: Tensor, lse: Tensor,
    grad_out: Tensor, dropout_p: float, causal: bool, scale: float | None, window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    problem = Problem(q, k, v, seed, dropout_p, causal, scale, key_mask, window)
    grads, saved = _backward_outputs(q, k, v), as_saved(out, lse, grad_out)
    find_gradients_ = masked_backward_ if problem.is_masked else _gradients_
    if problem.group == 1:
        find_gradients_(*grads, saved, problem)
        return grads
    # Each head of a group has programs of its own, which fills the card. Their gradients are added afterwards.
    for_k, for_v = (empty_heads(k[:, :1].expand(-1, q.shape[1], -1, -1)) for _ in range(2))
    find_gradients_(grads[0], for_k, for_v, saved, problem)
    for grad, by_head in (grads[1], for_k), (grads[2], for_v):
        torch.sum(by_head.unflatten(1, (k.shape[1], problem.group)), dim=2, out=grad)
    return grads


def _gradients_(grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, saved: Saved, problem: Problem) -> None:
    q, k, v = problem[:3]
    if has_few_queries(q):
        others = grad_k, grad_v, saved.out, saved.grad_out, saved.lse, q, k, v
        sum_splits_(grad_q, few_queries_backward_kernel, attention_tiling("few", q, k), problem, *others)
        return

    tma = can_describe_heads(q, k, v, saved.out, saved.grad_out, grad_q, grad_k, grad_v)
    if (for_q := _for_hopper("queries", problem, tma)) and (for_k := _for_hopper("keys", problem, tma)):
        stats = query_stats(saved)
        hopper_queries_(grad_q, saved.grad_out, stats, for_q, problem)
        hopper_keys_(grad_k, grad_v, saved.grad_out, stats, for_k, problem)
        return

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


# ---- Autograd ----


class FusedAttention(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None, key_mask: Tensor | None,
        dropout_p: float, causal: bool, scale: float | None, window: int | None,
    ) -> Tensor:  # fmt: skip
        ctx.options = dropout_p, causal, scale, window
        out, lse = _forward(q, k, v, seed, key_mask, dropout_p, causal, scale, window, True)
        ctx.save_for_backward(q, k, v, seed, key_mask, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        arguments: tuple[Any, ...] = *ctx.saved_tensors, grad_out, *ctx.options
        return *_backward(*arguments), *[None] * 6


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


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_tensors(q=q, k=k, v=v)
    if q.ndim < 2:
        raise ValueError(f"q must have shape [..., queries, head_dim], got {list(q.shape)}")
    if k.ndim != q.ndim or k.shape[:-3] != q.shape[:-3] or k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"k must have q's shape, {list(q.shape)}, but for its length and its heads, got {list(k.shape)}"
        )
    heads, shared = (q.shape[-3], k.shape[-3]) if q.ndim > 2 else (1, 1)
    if heads != shared and (not 0 < shared < heads or heads % shared):
        raise ValueError(f"k must have a number of heads that divides q's {heads}, got {shared}")
    check_shape("v", v, k.shape)


def _check_mask(k: Tensor, causal: bool, key_mask: Tensor | None, window: int | None) -> None:
    if window is not None:
        if not isinstance(window, int) or isinstance(window, bool):
            raise TypeError(f"window must be an integer or None, got {type(window).__name__}")
        if window < 1 or not causal:
            raise ValueError(
                f"window must be at least 1, and needs causal=True; got {window} and causal={causal}"
            )
    if key_mask is not None:
        if not isinstance(key_mask, Tensor) or key_mask.layout != torch.strided:
            raise TypeError(f"key_mask must be a dense tensor or None, got {type(key_mask).__name__}")
        if (
            key_mask.is_floating_point() or key_mask.is_complex()
        ):  # In an additive mask, 0 means the opposite.
            raise TypeError(f"key_mask must hold booleans or integers, 0 at padding, got {key_mask.dtype}")
        if key_mask.device != k.device:
            raise ValueError(f"key_mask must be on {k.device} like k, got {key_mask.device}")
        check_shape("key_mask", key_mask, (*k.shape[:-3], k.shape[-2]))


@planned
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, dropout_p: float = 0.0,
    scale: float | None = None, key_mask: Tensor | None = None, window: int | None = None,
) -> Tensor:  # fmt: skip
    """`dropout(softmax(scale * q kᵀ)) v` for [batch, heads, length, head_dim], or for other leading dimensions.

    `scale` is 1 / √head_dim by default, and k and v may have fewer heads than q. With `causal`, query i sees the keys
    up to i + keys - queries, and with a `window` only so many of those, the last ones. `key_mask` is [batch, keys],
    and 0 at padding. The result lies in memory as [batch, length, heads, head_dim], so
    `out.transpose(1, 2).flatten(2)` copies nothing.
    """
    _check_heads(q, k, v)
    shape, keys = q.shape, k.shape[-2]
    check_attention("q", shape[-2], shape[-1], causal)
    check_attention("k", keys, shape[-1], causal)
    if causal and keys < shape[-2]:
        raise ValueError(
            f"k must be at least as long as q under a causal mask, or the first queries would see no key: "
            f"got {keys} keys and {shape[-2]} queries"
        )
    _check_mask(k, causal, key_mask, window)
    dropout_p = check_dropout(dropout_p)
    q, k, v = autocast_heads(q), autocast_heads(k), autocast_heads(v)
    for name, tensor in ("k", k), ("v", v):
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} must be {q.dtype} like q, got {tensor.dtype}")
    if scale is not None:
        if not math.isfinite(scale := check_number("scale", scale)):
            raise ValueError(f"scale must be finite, got {scale}")
        if (
            not 1e-30 < scale <= 1
        ):  # The kernels take a row's max before they scale it, and `scale_for` stops at 2.
            q, scale = q * scale, 1.0

    if len(shape) != 4:
        q, k, v = _four_dimensions(q), _four_dimensions(k), _four_dimensions(v)
        key_mask = None if key_mask is None else key_mask.reshape(len(k), keys)
    window = window if window is not None and window < keys else None
    arguments = q, k, v, draw_seed(dropout_p, q.device), key_mask, dropout_p, causal, scale, window
    out = record(FusedAttention, *arguments) if needs_grad(q, k, v) else _forward(*arguments, False)[0]
    return out if len(shape) == 4 else out.view(shape)
