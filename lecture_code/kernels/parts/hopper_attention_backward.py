"""Attention's backward pass for Hopper cards. `attention_backward.py` has the formulas.

As there, the queries and the keys get a kernel each, so that no two programs add to one place.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma as gluon_tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor

from lecture_code.kernels.parts.attention_backward import Saved, delta_of, gradient_scale
from lecture_code.kernels.parts.attention_steps import weights_from
from lecture_code.kernels.parts.attention_tiles import Problem, as_heads, load_rows
from lecture_code.kernels.parts.hopper_pipeline import (
    Described,
    Shared,
    acquire,
    as_left_operand,
    async_load,
    describe_swizzled,
    fill,
    find_job,
    hide_later_keys,
    is_left_of,
    job_count,
    key_blocks,
    new_ring,
    new_tiles,
    release,
    rows_of,
    stage_of,
    store_staged,
    stream_keys,
    wgmma_zeros,
)
from lecture_code.kernels.parts.tiling.hopper import HopperTiling
from lecture_code.kernels.support import cdiv, launch

# ---- Each query's LSE and delta ----


@triton.jit(do_not_specialize=["heads", "queries"])
def query_stats_kernel(
    lses_ptr: tl.tensor, deltas_ptr: tl.tensor, lse_ptr: tl.tensor, Out: tl.tuple, GradOut: tl.tuple,
    heads: tl.tensor, queries: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """Zeros pad each head's to a multiple of 128, so that TMA can copy them in whole, aligned blocks."""
    blocks = tl.cdiv(queries, 128) * (128 // BLOCK_M)
    head, first = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK_M
    place, query = (head // heads, head % heads, 0), first + tl.arange(0, BLOCK_M)
    out = load_rows(Out, place, first, queries, BLOCK_M, HEAD_DIM)
    grad_out = load_rows(GradOut, place, first, queries, BLOCK_M, HEAD_DIM)
    padded = head * blocks * BLOCK_M + query
    tl.store(lses_ptr + padded, tl.load(lse_ptr + head * queries + query, query < queries, other=0.0))
    tl.store(deltas_ptr + padded, delta_of(grad_out, out, tl.float32))


@gluon.jit
def first_stat(Q: Described, batch: gl.tensor, head: gl.tensor) -> gl.tensor:
    return (batch * Q.shape[1] + head) * gl.cdiv(Q.shape[2], 128) * 128


# ---- The queries' gradient ----


@gluon.jit
def queries_consumer(
    tensors: gl.tuple, scale: gl.tensor, kept_ring: gl.tuple, ring: gl.tuple, staging: Shared,
    ME: gl.constexpr, CAUSAL: gl.constexpr,
) -> None:  # fmt: skip
    GradQ, Q, K, lses_ptr, deltas_ptr = tensors
    BLOCK_N: gl.constexpr = K.block_shape[2]
    t = 0
    for job in range(job_count(Q, CAUSAL)):
        batch, head, top = find_job(Q, job, CAUSAL)
        first, kept = top + 64 * ME, 4 * job + 2 * ME
        grad_q, zeros = wgmma_zeros(Q.block_shape[3]), wgmma_zeros(BLOCK_N)
        row = first_stat(Q, batch, head) + first + rows_of(zeros)
        lse, delta = gl.load(lses_ptr + row), gl.load(deltas_ptr + row)
        q, grad_out = acquire(kept_ring, kept), acquire(kept_ring, kept + 1)

        for block in range(key_blocks(Q, K, top, CAUSAL) - 1, -1, -1):
            k, v = acquire(ring, t), acquire(ring, t + 1)
            scoring = warpgroup_mma(q, k.permute((1, 0)), zeros, use_acc=False, is_async=True)
            weighing = warpgroup_mma(grad_out, v.permute((1, 0)), zeros, use_acc=False, is_async=True)
            weights = weights_from(warpgroup_mma_wait(1, deps=[scoring]), lse[:, None], scale)
            weights = hide_later_keys(weights, Q, K, first, block * BLOCK_N, 0.0, CAUSAL)
            grad_weights, weights = warpgroup_mma_wait(0, deps=[weighing, weights])
            grad_scores = as_left_operand(weights * (grad_weights - delta[:, None]), grad_q, Q.dtype)
            adding = warpgroup_mma(grad_scores, k, grad_q, is_async=True)
            release(ring, t + 1)
            grad_q = warpgroup_mma_wait(0, deps=[adding])
            release(ring, t)
            t += 2

        release(kept_ring, kept)
        release(kept_ring, kept + 1)
        grad_q *= gradient_scale(K.shape[2], scale)
        store_staged(GradQ, (batch, head, first, 0), staging.index(ME), grad_q)
    gluon_tma.store_wait(0)


@gluon.jit
def hopper_queries_kernel(
    GradQ: Described, GradOut: Described, Q: Described, K: Described, V: Described,
    lses_ptr: gl.tensor, deltas_ptr: gl.tensor, scale: gl.tensor,
    CAUSAL: gl.constexpr, KEPT_STAGES: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    kept_ring, ring, staging = new_ring(Q, 4 * KEPT_STAGES, 1), new_ring(K, STAGES, 2), new_tiles(GradQ, 2)
    tensors = GradQ, Q, K, lses_ptr, deltas_ptr
    gl.warp_specialize(
        [
            (queries_consumer, (tensors, scale, kept_ring, ring, staging, 0, CAUSAL)),
            (queries_consumer, (tensors, scale, kept_ring, ring, staging, 1, CAUSAL)),
            (stream_keys, ((Q, GradOut), K, V, kept_ring, ring, CAUSAL)),
        ],
        [4, 1], [240, 24],
    )  # fmt: skip


# ---- The keys' and the values' gradients ----


@gluon.jit
def first_query(Q: Described, K: Described, key: gl.tensor, CAUSAL: gl.constexpr) -> gl.tensor:
    """The start of the first block of queries that sees this key."""
    return max(key + Q.shape[2] - K.shape[2], 0) // Q.block_shape[2] * Q.block_shape[2] if CAUSAL else 0


@gluon.jit
def fill_with_stats(
    ring: gl.tuple, stats: Shared, t: gl.tensor, X: Described, corner: gl.tuple, Stats: Described, row: gl.tensor
) -> None:  # fmt: skip
    fill(ring, t, X, corner, Stats.block_type.nbytes)
    stage, _ = stage_of(ring, t)
    async_load(Stats, [row], ring[1].index(stage), stats.index(stage))


@gluon.jit
def stream_queries(
    tensors: gl.tuple, kept_ring: gl.tuple, ring: gl.tuple, stats: Shared, CAUSAL: gl.constexpr
) -> None:
    """The producer. A block of queries comes with its LSEs, and a block of the output's gradient with its deltas."""
    GradK, GradOut, Q, K, V, Lses, Deltas = tensors
    group, t = Q.shape[1] // K.shape[1], 0
    for job in range(job_count(GradK, CAUSAL)):
        batch, head, top = find_job(GradK, job, CAUSAL)
        for consumer in gl.static_range(2):
            fill(kept_ring, 4 * job + 2 * consumer, K, (batch, head // group, top + 64 * consumer, 0))
            fill(kept_ring, 4 * job + 2 * consumer + 1, V, (batch, head // group, top + 64 * consumer, 0))
        row = first_stat(Q, batch, head)
        for start in range(first_query(Q, K, top, CAUSAL), Q.shape[2], Q.block_shape[2]):
            fill_with_stats(ring, stats, t, Q, (batch, head, start, 0), Lses, row + start)
            fill_with_stats(ring, stats, t + 1, GradOut, (batch, head, start, 0), Deltas, row + start)
            t += 2


@gluon.jit
def keys_consumer(
    tensors: gl.tuple, scale: gl.tensor, kept_ring: gl.tuple, ring: gl.tuple, stats: Shared, staging: Shared,
    ME: gl.constexpr, CAUSAL: gl.constexpr,
) -> None:  # fmt: skip
    """Its tiles of scores are transposed: a key a row."""
    GradK, GradV, Q, K = tensors
    BLOCK_M: gl.constexpr = Q.block_shape[2]
    cached, t = K.shape[2] - Q.shape[2], 0
    for job in range(job_count(GradK, CAUSAL)):
        batch, head, top = find_job(GradK, job, CAUSAL)
        first, kept = top + 64 * ME, 4 * job + 2 * ME
        grad_k, grad_v = wgmma_zeros(K.block_shape[3]), wgmma_zeros(K.block_shape[3])
        zeros = wgmma_zeros(BLOCK_M)
        BY_QUERY: gl.constexpr = gl.SliceLayout(0, zeros.type.layout)
        k, v = acquire(kept_ring, kept), acquire(kept_ring, kept + 1)

        for start in range(first_query(Q, K, top, CAUSAL), Q.shape[2], BLOCK_M):
            q, grad_out = acquire(ring, t), acquire(ring, t + 1)
            scoring = warpgroup_mma(k, q.permute((1, 0)), zeros, use_acc=False, is_async=True)
            weighing = warpgroup_mma(v, grad_out.permute((1, 0)), zeros, use_acc=False, is_async=True)
            lse = stats.index(stage_of(ring, t)[0]).load(BY_QUERY)
            weights = weights_from(warpgroup_mma_wait(1, deps=[scoring]), lse[None, :], scale)
            if CAUSAL and start < first + 63 - cached:
                seen_from = rows_of(zeros) + (first - cached - start)
                weights = gl.where(is_left_of(zeros, seen_from[:, None]), 0.0, weights)
            delta = stats.index(stage_of(ring, t + 1)[0]).load(BY_QUERY)
            grad_weights, weights = warpgroup_mma_wait(0, deps=[weighing, weights])
            grad_scores = as_left_operand(weights * (grad_weights - delta[None, :]), grad_k, Q.dtype)
            p = as_left_operand(weights, grad_v, Q.dtype)
            adding_v = warpgroup_mma(p, grad_out, grad_v, is_async=True)
            adding_k = warpgroup_mma(grad_scores, q, grad_k, is_async=True)
            grad_v, grad_k = warpgroup_mma_wait(0, deps=[adding_v, adding_k])
            release(ring, t)
            release(ring, t + 1)
            t += 2

        release(kept_ring, kept)
        release(kept_ring, kept + 1)
        store_staged(GradV, (batch, head, first, 0), staging.index(ME), grad_v)
        grad_k *= gradient_scale(K.shape[2], scale)
        store_staged(GradK, (batch, head, first, 0), staging.index(ME), grad_k)
    gluon_tma.store_wait(0)


@gluon.jit
def hopper_keys_kernel(
    GradK: Described, GradV: Described, GradOut: Described, Q: Described, K: Described, V: Described,
    Lses: Described, Deltas: Described, scale: gl.tensor,
    CAUSAL: gl.constexpr, KEPT_STAGES: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    kept_ring, ring, staging = new_ring(K, 4 * KEPT_STAGES, 1), new_ring(Q, STAGES, 2), new_tiles(GradK, 2)
    stats = gl.allocate_shared_memory(gl.float32, [STAGES, Lses.block_shape[0]], Lses.layout)
    tensors = GradK, GradV, Q, K
    gl.warp_specialize(
        [
            (keys_consumer, (tensors, scale, kept_ring, ring, stats, staging, 0, CAUSAL)),
            (keys_consumer, (tensors, scale, kept_ring, ring, stats, staging, 1, CAUSAL)),
            (stream_queries, ((GradK, GradOut, Q, K, V, Lses, Deltas), kept_ring, ring, stats, CAUSAL)),
        ],
        [4, 1], [240, 24],
    )  # fmt: skip


# ---- Launchers ----


def query_stats(saved: Saved) -> tuple[Tensor, Tensor]:
    batch, heads, queries, head_dim = saved.out.shape
    size = batch * heads * cdiv(queries, 128) * 128
    lses, deltas = (saved.lse.new_empty(size, dtype=torch.float32) for _ in range(2))
    launch(
        query_stats_kernel, size // 64, lses, deltas, saved.lse, as_heads(saved.out, heads),
        as_heads(saved.grad_out, heads), heads, queries, HEAD_DIM=head_dim, BLOCK_M=64,
    )  # fmt: skip
    return lses, deltas


def hopper_queries_(
    grad_q: Tensor, grad_out: Tensor, stats: tuple[Tensor, Tensor], tiling: HopperTiling, problem: Problem
) -> None:
    launch(
        hopper_queries_kernel, tiling.programs, *describe_swizzled(64, grad_q, grad_out, problem.q),
        *describe_swizzled(tiling.streamed, problem.k, problem.v), *stats, problem.exp2_scale,
        CAUSAL=problem.causal, KEPT_STAGES=tiling.kept_stages, STAGES=tiling.stages, num_warps=4,
    )  # fmt: skip


def hopper_keys_(
    grad_k: Tensor, grad_v: Tensor, grad_out: Tensor, stats: tuple[Tensor, Tensor], tiling: HopperTiling,
    problem: Problem,
) -> None:  # fmt: skip
    layout = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)
    launch(
        hopper_keys_kernel, tiling.programs, *describe_swizzled(64, grad_k, grad_v),
        *describe_swizzled(tiling.streamed, grad_out, problem.q), *describe_swizzled(64, problem.k, problem.v),
        *(GluonDescriptor.from_tensor(each, [tiling.streamed], layout) for each in stats), problem.exp2_scale,
        CAUSAL=problem.causal, KEPT_STAGES=tiling.kept_stages, STAGES=tiling.stages, num_warps=4,
    )  # fmt: skip
