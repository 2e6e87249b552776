"""out = dropout(softmax(Q Kᵀ / √size)) V, for each head

Q is [batch, heads, queries, size], and K and V are [batch, heads, keys, size]. The causal mask aligns the last
query with the last key, so the queries may be the newest tokens of a longer cache.

Eager PyTorch writes the [queries, keys] scores, and reads and writes them again to scale, to mask and to normalise
them, before it reads them for the second matmul. This is flash attention: a program keeps a block of queries, streams
the keys and values past it, and normalises as it goes, so no score ever reaches memory. The backward pass computes
the scores again, from one saved number a query. It has a kernel for Q and one for K and V, and so needs no atomics.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.attention_tiles import (
    AttentionTiling,
    as_heads,
    attention_tiling,
    describe_heads,
    find_block,
    load_block,
    score_dtype,
    store_block,
    suits_attention_tma,
)
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.dropout import as_dropout, check_dropout, draw_seed, dropout_gain, is_kept
from lecture_code.kernels.parts.matmul import add_dot
from lecture_code.kernels.support import check_shape, check_tensors, launch

MAX_HEAD_SIZE = 256
MAX_LENGTH = 2**30


def attention_reference(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, dropout_p: float = 0.0
) -> Tensor:
    (queries, size), keys = q.shape[-2:], k.shape[-2]
    scores = q @ k.mT / max(size, 1) ** 0.5
    if causal:
        future = torch.ones(queries, keys, dtype=torch.bool, device=q.device).triu(keys - queries + 1)
        scores = scores.masked_fill(future, -torch.inf)
    return F.dropout(scores.softmax(-1), dropout_p) @ v


# ---- Kernels ----
#
# They work in base 2, which is what the hardware has: eˣ = 2^(x log₂e), so `scale_2` is log₂e / √size.


@triton.jit
def visible_keys(
    first: tl.tensor, queries: tl.tensor, keys: tl.tensor, CAUSAL: tl.constexpr, BLOCK_Q: tl.constexpr
) -> tl.tensor:
    """For a block of queries: how many keys each of them sees, the fewest that any sees, and the most."""
    seen, fewest, most = keys, keys, keys
    if CAUSAL:
        fewest = first + 1 + keys - queries
        seen = tl.minimum(fewest + tl.arange(0, BLOCK_Q)[:, None], keys)
        most = tl.minimum(fewest + BLOCK_Q - 1, keys)
    # Around a loop that might take no step, an H100's assembler waits for each matmul instruction in turn.
    return seen, fewest, tl.maximum(most, 1)


@triton.jit
def row_dots(a: tl.tensor, b: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """a bᵀ in float32, added up in WIDE."""
    if WIDE.is_fp64():
        a, b = a.to(WIDE), b.to(WIDE)
    return tl.dot(a, tl.trans(b), input_precision="ieee", out_dtype=WIDE).to(tl.float32)


@triton.jit
def exp_below(scores: tl.tensor, scale_2: tl.tensor, level: tl.tensor) -> tl.tensor:
    """2^((scores - level) * scale_2), with the exponent worked out in level's dtype."""
    return tl.exp2(((scores.to(level.dtype) - level) * scale_2).to(tl.float32))


@triton.jit
def scale_for(peak: tl.tensor, scale_2: tl.tensor) -> tl.tensor:
    """What rounding takes off a scaled peak stays in the weights' exponents, and past 2²⁶ could overflow them.

    But there the best key has all the weight at any scale. So such a row takes 2, whose products are exact.
    """
    return tl.where(tl.abs(peak) < 2.0**26, scale_2, 2.0)


@triton.jit
def attention_kernel(
    log_total_ptr: tl.tensor, out: tl.tuple, q: tl.tuple, k: tl.tuple, v: tl.tuple,
    work: tl.tuple, starts_ptr: tl.tensor, scale_2: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, SIZE: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    place, earlier_queries, first, queries, keys = find_block(work, starts_ptr, BLOCK_Q, True)
    if first >= queries:
        return
    query, key = first + tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_K)[None, :]
    seen, fewest, most = visible_keys(first, queries, keys, CAUSAL, BLOCK_Q)
    q_tile = load_block(q, place, first, queries, BLOCK_Q, SIZE, COLS)
    # Any arithmetic moves a tile to registers, where every matmul finds it without reading shared memory again.
    # If `weights` had the same shape, Triton 3.6's toolchain would give both the same registers.
    if isinstance(q, tl.tensor_descriptor) and BLOCK_K != COLS:
        q_tile += 0.0

    WIDE: tl.constexpr = log_total_ptr.dtype.element_ty
    peak = tl.full([BLOCK_Q], -3.4e38, tl.float32)  # Not -inf, for -inf - -inf is NaN.
    total = tl.zeros([BLOCK_Q], tl.float32)
    mix = tl.zeros([BLOCK_Q, COLS], tl.float32)
    for start in range(0, most, BLOCK_K):
        k_tile = load_block(k, place, start, keys, BLOCK_K, SIZE, COLS)
        scores = row_dots(q_tile, k_tile, WIDE)
        if start + BLOCK_K > fewest:  # Only a tile on the diagonal or at the edge pays for a mask.
            scores = tl.where(key < seen - start, scores, -float("inf"))
        best = tl.max(scores, axis=1)
        new_peak = tl.maximum(peak, best * scale_for(best * scale_2, scale_2))
        scale, level = scale_for(new_peak, scale_2)[:, None].to(WIDE), new_peak[:, None].to(WIDE)
        weights = tl.exp2(tl.fma(scores.to(WIDE), scale, -level).to(tl.float32))
        shrink = tl.exp2(peak - new_peak)  # What came before was weighed against the old peak.
        peak, total = new_peak, total * shrink + tl.sum(weights, axis=1)
        if dropout is not None:
            weights = tl.where(is_kept(dropout, earlier_queries + query[:, None], start + key), weights, 0.0)
        v_tile = load_block(v, place, start, keys, BLOCK_K, SIZE, COLS)
        mix = add_dot(mix * shrink[:, None], weights.to(v_tile.dtype), v_tile)

    store_block(out, place, first, queries, mix * tl.where(keys > 0, gain / total, 0.0)[:, None], SIZE)
    # Unscaled without a rounding on the way, so that the backward pass finds a lone best key's weight to be 1.
    log_total = (peak.to(tl.float64) + tl.log2(total.to(WIDE))) / scale_for(peak, scale_2)
    tl.store(log_total_ptr + earlier_queries + query, log_total, query < queries)


@triton.jit
def attention_queries_kernel(
    grad_q: tl.tuple, out: tl.tuple, mean_ptr: tl.tensor, grad_out: tl.tuple, log_total_ptr: tl.tensor,
    q: tl.tuple, k: tl.tuple, v: tl.tuple,
    work: tl.tuple, starts_ptr: tl.tensor, scale_2: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, SIZE: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    place, earlier_queries, first, queries, keys = find_block(work, starts_ptr, BLOCK_Q, True)
    if first >= queries:
        return
    query, key = first + tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_K)[None, :]
    seen, fewest, most = visible_keys(first, queries, keys, CAUSAL, BLOCK_Q)
    q_tile = load_block(q, place, first, queries, BLOCK_Q, SIZE, COLS)
    grad_tile = load_block(grad_out, place, first, queries, BLOCK_Q, SIZE, COLS)
    log_total = tl.load(log_total_ptr + earlier_queries + query, query < queries, other=0.0)

    # Softmax's gradient needs the weighted mean of a row of grad_weights, which comes to grad_out · out.
    out_tile = load_block(out, place, first, queries, BLOCK_Q, SIZE, COLS)
    mean = tl.sum(grad_tile.to(log_total.dtype) * out_tile.to(log_total.dtype), axis=1).to(tl.float32)
    tl.store(mean_ptr + earlier_queries + query, mean, query < queries)

    q_sum = tl.zeros([BLOCK_Q, COLS], tl.float32)
    for start in range(0, most, BLOCK_K):
        k_tile = load_block(k, place, start, keys, BLOCK_K, SIZE, COLS)
        v_tile = load_block(v, place, start, keys, BLOCK_K, SIZE, COLS)
        scores = row_dots(q_tile, k_tile, log_total.dtype)
        grad_weights = row_dots(grad_tile, v_tile, log_total.dtype)
        weights = exp_below(scores, scale_2, log_total[:, None])
        if start + BLOCK_K > fewest:
            weights = tl.where(key < seen - start, weights, 0.0)
        if dropout is not None:
            kept = is_kept(dropout, earlier_queries + query[:, None], start + key)
            grad_weights = tl.where(kept, gain * grad_weights, 0.0)
        grad_scores = weights * (grad_weights - mean[:, None])
        q_sum = add_dot(q_sum, grad_scores.to(k_tile.dtype), k_tile)

    # A lone key has a weight of 1 whatever its score, so all that the sum holds then is rounding.
    store_block(grad_q, place, first, queries, q_sum * tl.where(keys > 1, SIZE**-0.5, 0.0), SIZE)


@triton.jit
def attention_keys_kernel(
    grad_k: tl.tuple, grad_v: tl.tuple, mean_ptr: tl.tensor, grad_out: tl.tuple, log_total_ptr: tl.tensor,
    q: tl.tuple, k: tl.tuple, v: tl.tuple,
    work: tl.tuple, starts_ptr: tl.tensor, scale_2: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_Q: tl.constexpr, SIZE: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Keeps a block of keys, and streams the queries past it. Its tiles of scores are transposed: a key a row."""
    place, earlier_queries, first, queries, keys = find_block(work, starts_ptr, BLOCK_K, False)
    if first >= keys:
        return
    key = first + tl.arange(0, BLOCK_K)[:, None]
    k_tile = load_block(k, place, first, keys, BLOCK_K, SIZE, COLS)
    v_tile = load_block(v, place, first, keys, BLOCK_K, SIZE, COLS)
    cached = keys - queries  # Under a causal mask, the first query to see a key is number key - cached.
    begin = tl.maximum(first - cached, 0) // BLOCK_Q * BLOCK_Q if CAUSAL else 0

    k_sum = tl.zeros([BLOCK_K, COLS], tl.float32)
    v_sum = tl.zeros([BLOCK_K, COLS], tl.float32)
    for start in range(begin, queries, BLOCK_Q):
        query = start + tl.arange(0, BLOCK_Q)
        q_tile = load_block(q, place, start, queries, BLOCK_Q, SIZE, COLS)
        grad_tile = load_block(grad_out, place, start, queries, BLOCK_Q, SIZE, COLS)
        log_total = tl.load(log_total_ptr + earlier_queries + query, query < queries, other=0.0)
        mean = tl.load(mean_ptr + earlier_queries + query, query < queries, other=0.0)
        scores = row_dots(k_tile, q_tile, log_total.dtype)
        grad_weights = row_dots(v_tile, grad_tile, log_total.dtype)
        weights = exp_below(scores, scale_2, log_total[None, :])
        if CAUSAL and start < first + BLOCK_K - 1 - cached:
            weights = tl.where(tl.arange(0, BLOCK_Q)[None, :] >= key - cached - start, weights, 0.0)
        used = weights
        if dropout is not None:
            kept = is_kept(dropout, earlier_queries + query[None, :], key)
            used, grad_weights = tl.where(kept, weights, 0.0), tl.where(kept, gain * grad_weights, 0.0)
        grad_scores = weights * (grad_weights - mean[None, :])
        v_sum = add_dot(v_sum, used.to(q_tile.dtype), grad_tile)
        k_sum = add_dot(k_sum, grad_scores.to(q_tile.dtype), q_tile)

    store_block(grad_k, place, first, keys, k_sum * tl.where(keys > 1, SIZE**-0.5, 0.0), SIZE)
    store_block(grad_v, place, first, keys, v_sum * gain, SIZE)


# ---- Launchers ----


def _launch_attention(
    kernel: Any, tiling: AttentionTiling, tensors: tuple[Any, ...],
    starts: Tensor | None, seed: Tensor | None, dropout_p: float, causal: bool,
) -> None:  # fmt: skip
    launch(
        kernel, tiling.programs, *tensors, tiling.work, starts,
        math.log2(math.e) / max(tiling.blocks[2], 1) ** 0.5, as_dropout(seed, dropout_p), dropout_gain(dropout_p),
        causal, *tiling.blocks, **tiling.options,
    )  # fmt: skip


def _tokens_outermost(like: Tensor) -> Tensor:
    """An empty [batch, heads, rows, size] that lies in memory as the projections around attention want it."""
    heads, rows, size = like.shape[1:]
    return like.new_empty_strided(like.shape, (rows * heads * size, size, heads * size, 1))


def attention_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _tokens_outermost(q), q.new_empty(q.shape[:3], dtype=score_dtype(q))


def attend(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, seed: Tensor | None, dropout_p: float, causal: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and for each query the log-sum-exp of its scores, in the units of q · k."""
    out, log_total = attention_outputs(q)
    tiling = attention_tiling("forward", q, k, starts, seed is not None)
    views: list[Any]
    if starts is None and suits_attention_tma(tiling, q, k, v):
        kept, streamed = tiling.blocks[:2]
        views = list(map(describe_heads, (out, q, k, v), (kept, kept, streamed, streamed)))
    else:
        views = list(map(as_heads, (out, q, k, v)))
    _launch_attention(attention_kernel, tiling, (log_total, *views), starts, seed, dropout_p, causal)
    return out, log_total


def attend_backward_(
    grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, grad_out: Tensor, out: Tensor, log_total: Tensor,
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, seed: Tensor | None, dropout_p: float, causal: bool,
) -> None:  # fmt: skip
    """Fills the three gradients."""
    if grad_out.stride(3) != 1:  # It is read many times, so wide loads repay a copy.
        grad_out = grad_out.contiguous()
    log_total = log_total.contiguous()  # A saved-tensor hook may hand back any strides.
    mean = torch.empty_like(log_total, dtype=torch.float32)
    shared = mean, as_heads(grad_out), log_total, as_heads(q), as_heads(k), as_heads(v)
    for kernel, name, own in (
        (attention_queries_kernel, "queries", (grad_q, out)),
        (attention_keys_kernel, "keys", (grad_k, grad_v)),
    ):
        tiling = attention_tiling(name, q, k, starts, seed is not None)
        _launch_attention(kernel, tiling, (*map(as_heads, own), *shared), starts, seed, dropout_p, causal)


@opaque(attention_outputs)
def _forward(
    q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None, dropout_p: float, causal: bool
) -> tuple[Tensor, Tensor]:
    return attend(q, k, v, None, seed, dropout_p, causal)


def _backward_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _tokens_outermost(q), _tokens_outermost(k), _tokens_outermost(v)


@opaque(_backward_outputs)
def _backward(
    q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None, out: Tensor, log_total: Tensor, grad_out: Tensor,
    dropout_p: float, causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    grads = _backward_outputs(q, k, v)
    attend_backward_(*grads, grad_out, out, log_total, q, k, v, None, seed, dropout_p, causal)
    return grads


# ---- Autograd ----


class FusedAttention(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None, dropout_p: float, causal: bool
    ) -> Tensor:
        out, log_total = _forward(q, k, v, seed, dropout_p, causal)
        ctx.save_for_backward(q, k, v, seed, out, log_total)
        ctx.dropout_p, ctx.causal = dropout_p, causal
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, seed, out, log_total = ctx.saved_tensors
        return (
            *_backward(q, k, v, seed, out, log_total, grad_out, ctx.dropout_p, ctx.causal), None, None, None,
        )  # fmt: skip


def check_attention(name: str, length: int, size: int, causal: bool) -> None:
    if size > MAX_HEAD_SIZE:
        raise ValueError(f"{name} must have a head size of at most {MAX_HEAD_SIZE}, got {size}")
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
    """`dropout(softmax(q kᵀ / √size)) v` for [batch, heads, length, size], or for other leading dimensions.

    With `causal`, query i sees the keys up to i + keys - queries. The result lies in memory as
    [batch, length, heads, size], so `out.transpose(1, 2).flatten(2)` copies nothing.
    """
    check_tensors(q=q, k=k, v=v)
    shape = q.shape
    if q.ndim < 2:
        raise ValueError(f"q must have shape [..., queries, size], got {list(shape)}")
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
        out, _ = _forward(q, k, v, seed, dropout_p, causal)
    return out if len(shape) == 4 else out.view(shape)
