"""q, k and v of a decoding step, with RoPE and the write to a paged cache as the epilogue. Read `matvec.py` first.

RoPE turns each number of a head together with the one half a head further on. So a program takes its rows of a weight
in such pairs, and has both numbers in hand. It writes k and v straight into the slot where `paged_attention` will find
them, and takes the position from the device, so that one CUDA graph serves every step. Only the weights come
from HBM, once. The epilogue is in `parts/cache_write.py`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.matvec import side_by_side, weights_and_tiling
from lecture_code.kernels.parts.cache_write import as_destinations, load_angles, locate, store_pairs
from lecture_code.kernels.parts.dispatch import opaque, planned
from lecture_code.kernels.parts.few_tokens import first_weights, project, tokens_and_tile, wait_for_tokens
from lecture_code.kernels.parts.indices import WITH_ASSERTIONS
from lecture_code.kernels.parts.inference import refuse_gradient
from lecture_code.kernels.parts.matmul import as_matrix, load_matrix
from lecture_code.kernels.parts.paged_checks import check_block_table, check_cache_dtypes, check_k_cache
from lecture_code.kernels.parts.projection import (
    Norm,
    Projection,
    as_tokens,
    cast_for_prologue,
    check_prologue,
    prologue_reference,
)
from lecture_code.kernels.rotary import rotate_half
from lecture_code.kernels.support import cdiv, check_shape, check_tensors, given, launch, next_power_of_2


def qkv_matvec_reference(
    x: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor,
    k_cache: Tensor, v_cache: Tensor, block_table: Tensor, lengths: Tensor,
    *, cos: Tensor | None = None, sin: Tensor | None = None, norm_weight: Tensor | None = None, eps: float = 1e-6,
) -> Tensor:  # fmt: skip
    """It writes the caches too."""
    (_, _, block_size, head_dim), position = k_cache.shape, lengths.long() - 1
    x = prologue_reference(x, norm_weight, eps)
    q, k, v = (
        F.linear(x, w).unflatten(1, (len(w) // head_dim, head_dim)) for w in (q_weight, k_weight, v_weight)
    )
    if cos is not None and sin is not None:
        q, k = ((y * cos[position, None] + rotate_half(y) * sin[position, None]).to(y.dtype) for y in (q, k))
    block, slot = block_table.gather(1, position[:, None] // block_size)[:, 0], position % block_size
    k_cache[block, :, slot], v_cache[block, :, slot] = k.to(k_cache.dtype), v.to(v_cache.dtype)
    return q


class Pages(NamedTuple):
    """Where a step's tokens go. `lengths` counts them already, as for `paged_attention`."""

    k_cache: Tensor
    v_cache: Tensor
    block_table: Tensor
    lengths: Tensor
    cos: Tensor | None  # [positions, head_dim], or None for no RoPE.
    sin: Tensor | None


# ---- Kernels ----


@triton.jit
def qkv_matvec_kernel(
    q_ptr: tl.tensor, destinations: tl.tuple, positions: tl.tuple, tokens: tl.tuple, layers: tl.tuple,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = (HEAD_DIM + 1) // 2
    m, tile = tokens_and_tile(tokens, BLOCK_M)
    for which in tl.static_range(3):
        pairs = layers[which].rows // HEAD_DIM * HALF
        if (tile >= 0) & (tile * BLOCK_N < pairs):
            pair = tile * BLOCK_N + tl.arange(0, BLOCK_N)
            n = pair // HALF * HEAD_DIM + pair % HALF
            head, col = (pair // HALF)[None, :], (pair % HALF)[None, :]
            tiles = (
                first_weights(layers[which], n, layers[which], n + HALF, BLOCK_K) if BLOCK_M == 1 else None
            )
            place = locate(positions, destinations[which], m)
            angles = (
                None
                if destinations[which].cos is None
                else load_angles(destinations[which], place, col, HALF)
            )
            wait_for_tokens(tokens, EARLY)
            first, second = project(
                tokens, m, tiles, layers[which], n, layers[which], n + HALF, BLOCK_K, PRECISION
            )
            mask = pair[None, :] < pairs
            store_pairs(destinations[which], place, angles, head, col, mask, first, second, HEAD_DIM)
        tile -= tl.cdiv(pairs, BLOCK_N)


@triton.jit
def normed_heads_kernel(
    q_ptr: tl.tensor, destinations: tl.tuple, positions: tl.tuple, qkv: tl.tuple, norms: tl.tuple, heads: tl.tuple,
    HEAD_DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Qwen3 normalises each head of q and k. That needs a whole head, so there the epilogue is a launch of its own."""
    HALF: tl.constexpr = (HEAD_DIM + 1) // 2
    m, tile = tl.program_id(0) % qkv.rows + tl.zeros([1, 1], tl.int32), tl.program_id(0) // qkv.rows
    col, left = tl.arange(0, BLOCK_D)[None, :], 0
    for which in tl.static_range(3):
        if (tile >= 0) & (tile * BLOCK_H < heads[which]):
            head = tile * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
            mask = (head < heads[which]) & (col < HALF)
            at = tl.where(mask, (left + head) * HEAD_DIM + col, qkv.cols)
            first = load_matrix(qkv, m, at).to(tl.float32)
            second = load_matrix(qkv, m, tl.where(col + HALF < HEAD_DIM, at + HALF, qkv.cols)).to(tl.float32)
            if which < 2:
                weight_ptr, eps = norms[which]
                rstd = tl.rsqrt(
                    tl.sum(first * first + second * second, axis=1, keep_dims=True) / HEAD_DIM + eps
                )
                first *= rstd * tl.load(weight_ptr + col, col < HALF)
                second *= rstd * tl.load(weight_ptr + HALF + col, col + HALF < HEAD_DIM)
            place = locate(positions, destinations[which], m)
            angles = (
                None
                if destinations[which].cos is None
                else load_angles(destinations[which], place, col, HALF)
            )
            store_pairs(destinations[which], place, angles, head, col, mask, first, second, HEAD_DIM)
        tile -= tl.cdiv(heads[which], BLOCK_H)
        left += heads[which]


# ---- Launchers ----


def queries_and_cache_(
    x: Tensor, norm: Norm | None, layers: Sequence[Projection], pages: Pages,
    head_norms: Sequence[Norm] = (), early: bool = False,
) -> Tensor:  # fmt: skip
    """Write k and v into the caches, and return q as [tokens, heads, head_dim]. `head_norms` are q's and k's."""
    head_dim = pages.k_cache.shape[3]
    heads = tuple(len(layer.weight) // head_dim for layer in layers)
    q = x.new_empty(len(x), heads[0], head_dim)
    if head_norms:
        block_d, block_h = next_power_of_2(cdiv(head_dim, 2)), 8
        launch(
            normed_heads_kernel, len(x) * sum(cdiv(count, block_h) for count in heads), q, *as_destinations(q, *pages),
            as_matrix(side_by_side(x, norm, layers, early=early)),
            tuple((each.weight.contiguous(), each.eps) for each in head_norms), heads,
            HEAD_DIM=head_dim, BLOCK_H=block_h, BLOCK_D=block_d, **WITH_ASSERTIONS,
        )  # fmt: skip
    elif len(x):
        weights, tiling = weights_and_tiling(x, norm, layers, True, early)
        launch(
            qkv_matvec_kernel, tiling.down * sum(cdiv(count * cdiv(head_dim, 2), tiling.rows) for count in heads),
            q, *as_destinations(q, *pages), as_tokens(x, norm), weights,
            HEAD_DIM=head_dim, **tiling.constants, **WITH_ASSERTIONS,
        )  # fmt: skip
    return q


def _queries_output(
    x: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor, k_cache: Tensor, *_: Any
) -> Tensor:
    return x.new_empty(x.shape[0], q_weight.shape[0] // k_cache.shape[3], k_cache.shape[3])


@opaque(_queries_output, mutates=("k_cache", "v_cache"))
def _qkv_matvec(
    x: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor, k_cache: Tensor, v_cache: Tensor,
    block_table: Tensor, lengths: Tensor, cos: Tensor | None, sin: Tensor | None,
    norm_weight: Tensor | None, eps: float,
) -> Tensor:  # fmt: skip
    norm = None if norm_weight is None else Norm(norm_weight, eps)
    layers = [Projection(weight) for weight in (q_weight, k_weight, v_weight)]
    return queries_and_cache_(x, norm, layers, Pages(k_cache, v_cache, block_table, lengths, cos, sin))


def _check_projections(
    x: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor, k_cache: Tensor
) -> None:
    if x.ndim != 2:
        raise ValueError(f"x must be [tokens, features], got shape {list(x.shape)}")
    K, (_, kv_heads, _, head_dim) = x.shape[1], k_cache.shape
    if q_weight.ndim != 2 or q_weight.shape[1] != K or q_weight.shape[0] % head_dim:
        raise ValueError(
            f"q_weight must be [heads * {head_dim}, {K}], for k_cache's head_dim and x's features, "
            f"got shape {list(q_weight.shape)}"
        )
    check_shape("k_weight", k_weight, (kv_heads * head_dim, K))
    check_shape("v_weight", v_weight, (kv_heads * head_dim, K))


def _check_angles(cos: Tensor | None, sin: Tensor | None, head_dim: int) -> None:
    if cos is None and sin is None:
        return
    if cos is None or sin is None:
        raise ValueError("cos and sin must be given together, or both be None")
    if head_dim % 2:
        raise ValueError(f"k_cache must have an even head_dim for RoPE, got {head_dim}")
    if cos.ndim != 2 or cos.shape[1] != head_dim:
        raise ValueError(f"cos must be [positions, {head_dim}], got shape {list(cos.shape)}")
    check_shape("sin", sin, cos.shape)


def _check_writable(name: str, cache: Tensor) -> None:
    if any(size > 1 and stride == 0 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
        raise ValueError(f"{name} must not be an expanded tensor, whose slots share memory")


@planned
def _check_and_launch(
    x: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor, k_cache: Tensor, v_cache: Tensor,
    block_table: Tensor, lengths: Tensor, cos: Tensor | None, sin: Tensor | None,
    norm_weight: Tensor | None, eps: float,
) -> Tensor:  # fmt: skip
    weights = {"q_weight": q_weight, "k_weight": k_weight, "v_weight": v_weight}
    check_tensors(x=x, **weights, k_cache=k_cache, v_cache=v_cache, **given(cos=cos, sin=sin))
    check_k_cache(k_cache)
    check_shape("v_cache", v_cache, k_cache.shape)
    _check_writable("k_cache", k_cache)
    _check_writable("v_cache", v_cache)
    _check_projections(x, q_weight, k_weight, v_weight, k_cache)
    _check_angles(cos, sin, k_cache.shape[3])
    check_block_table(x, block_table, lengths, k_cache.shape[2])
    eps = check_prologue(x, norm_weight, eps)
    refuse_gradient(
        "qkv_matvec", x=x, **weights, k_cache=k_cache, v_cache=v_cache, cos=cos, sin=sin, norm_weight=norm_weight
    )  # fmt: skip
    if not torch.is_autocast_enabled(x.device.type):  # Under it, the kernel stores whatever a cache holds.
        check_cache_dtypes(k_cache, v_cache, "x", x.dtype)
    dtype, operands = cast_for_prologue(x, norm_weight, **weights)
    # A launcher that writes takes no negated view, not even one that it only reads.
    read = *operands, block_table, lengths, cos, sin, norm_weight
    plain = [tensor if tensor is None else tensor.resolve_neg() for tensor in read]
    arguments: list[Any] = [*plain[:4], k_cache, v_cache, *plain[4:], eps]
    return _qkv_matvec(*arguments).to(dtype)


def qkv_matvec_(
    x: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor,
    k_cache: Tensor, v_cache: Tensor, block_table: Tensor, lengths: Tensor,
    *, cos: Tensor | None = None, sin: Tensor | None = None, norm_weight: Tensor | None = None, eps: float = 1e-6,
) -> Tensor:  # fmt: skip
    """Project `rms_norm(x, norm_weight, eps)`, write k and v to the caches, and return q, [tokens, heads, head_dim].

    `lengths` counts the new token, so its position is `lengths - 1`. RoPE turns q and k by that row of `cos` and `sin`,
    which are [positions, head_dim].
    """
    q = _check_and_launch(
        x, q_weight, k_weight, v_weight, k_cache, v_cache, block_table, lengths, cos, sin, norm_weight, eps
    )
    if (
        not torch.compiler.is_compiling()
    ):  # PyTorch cannot see what a kernel writes, and a plan would not tell it.
        torch.autograd.graph.increment_version([k_cache, v_cache])
    return q
