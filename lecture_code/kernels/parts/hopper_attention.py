"""Attention's forward pass for Hopper cards, after FlashAttention-3. Read `hopper_pipeline.py` first.

An SM takes about as long over a tile's `exp2` as over its two matmuls, and has other units for it. So the two are
overlapped: a consumer does one tile's softmax while the tensor cores add the tile before it to the output.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma as gluon_tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from lecture_code.kernels.parts.attention_steps import scale_for, store_lse
from lecture_code.kernels.parts.attention_tiles import Problem
from lecture_code.kernels.parts.hopper_pipeline import (
    Described,
    Shared,
    acquire,
    as_left_operand,
    describe_swizzled,
    find_job,
    hide_later_keys,
    job_count,
    key_blocks,
    new_ring,
    new_tiles,
    release,
    rows_of,
    store_staged,
    stream_keys,
    wgmma_zeros,
)
from lecture_code.kernels.parts.tiling.hopper import HopperTiling
from lecture_code.kernels.support import launch


@gluon.jit
def softmax_step(scores: gl.tensor, scale: gl.tensor, m_i: gl.tensor, denominator: gl.tensor) -> gl.tuple:
    """`online_softmax`, but for the accumulator, which is in use meanwhile. It gets `alpha` later."""
    best = gl.max(scores, axis=1)
    m_new = gl.maximum(m_i, best * scale_for(best * scale, scale))
    weights = gl.exp2(gl.fma(scores, scale_for(m_new, scale)[:, None], -m_new[:, None]))
    alpha = gl.exp2(m_i - m_new)
    return weights, m_new, denominator * alpha + gl.sum(weights, axis=1), alpha


@gluon.jit
def times_rows(acc: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return acc * gl.convert_layout(factor, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def forward_consumer(
    tensors: gl.tuple, lse_ptr: gl.tensor, scale: gl.tensor, q_ring: gl.tuple, ring: gl.tuple, staging: Shared,
    ME: gl.constexpr, CAUSAL: gl.constexpr, WITH_LSE: gl.constexpr,
) -> None:  # fmt: skip
    Out, Q, K = tensors
    BLOCK_N: gl.constexpr = K.block_shape[2]
    t = 0  # In the ring, a block's keys are tile t, and its values tile t + 1.
    for job in range(job_count(Q, CAUSAL)):
        batch, head, top = find_job(Q, job, CAUSAL)
        first, last_block = top + 64 * ME, key_blocks(Q, K, top, CAUSAL) - 1
        acc, zeros = wgmma_zeros(Q.block_shape[3]), wgmma_zeros(BLOCK_N)
        q = acquire(q_ring, 2 * job + ME).load(gl.DotOperandLayout(0, zeros.type.layout, 2))

        k = acquire(ring, t)
        scoring = warpgroup_mma(q, k.permute((1, 0)), zeros, use_acc=False, is_async=True)
        scores = warpgroup_mma_wait(0, deps=[scoring])
        release(ring, t)
        release(q_ring, 2 * job + ME)  # The queries are in the registers.
        scores = hide_later_keys(scores, Q, K, first, last_block * BLOCK_N, -float("inf"), CAUSAL)
        denominator = gl.zeros([64], gl.float32, gl.SliceLayout(1, zeros.type.layout))
        weights, m_i, denominator, alpha = softmax_step(scores, scale, denominator - 3.4e38, denominator)
        p, v = as_left_operand(weights, acc, Q.dtype), acquire(ring, t + 1)

        for block in range(last_block - 1, -1, -1):
            k = acquire(ring, t + 2)
            scoring = warpgroup_mma(q, k.permute((1, 0)), zeros, use_acc=False, is_async=True)
            adding = warpgroup_mma(p, v, acc, is_async=True)
            scores = warpgroup_mma_wait(1, deps=[scoring])
            release(ring, t + 2)
            scores = hide_later_keys(scores, Q, K, first, block * BLOCK_N, -float("inf"), CAUSAL)
            weights, m_i, denominator, alpha = softmax_step(scores, scale, m_i, denominator)
            # This wait is a loop, which keeps ptxas from moving the next one above the softmax.
            v = acquire(ring, t + 3)
            acc, weights = warpgroup_mma_wait(0, deps=[adding, weights])
            release(ring, t + 1)
            acc, p = times_rows(acc, alpha), as_left_operand(weights, acc, Q.dtype)
            t += 2

        adding = warpgroup_mma(p, v, acc, is_async=True)
        if WITH_LSE:
            query = first + rows_of(zeros)
            row = gl.cast(batch * Q.shape[1] + head, gl.int64) * Q.shape[2] + query
            store_lse(lse_ptr + row, query < Q.shape[2], m_i, denominator, scale)
        acc = warpgroup_mma_wait(0, deps=[adding])
        release(ring, t + 1)
        t += 2
        store_staged(Out, (batch, head, first, 0), staging.index(ME), times_rows(acc, 1 / denominator))
    gluon_tma.store_wait(0)


@gluon.jit
def hopper_attention_kernel(
    Out: Described, lse_ptr: gl.tensor, Q: Described, K: Described, V: Described, scale: gl.tensor,
    CAUSAL: gl.constexpr, STAGES: gl.constexpr, KEPT_STAGES: gl.constexpr,
) -> None:  # fmt: skip
    q_ring, ring, staging = new_ring(Q, 2 * KEPT_STAGES, 1), new_ring(K, STAGES, 2), new_tiles(Out, 2)
    WITH_LSE: gl.constexpr = lse_ptr is not None
    tensors, lse = (Out, Q, K), lse_ptr if WITH_LSE else 0  # A partition cannot take None.
    gl.warp_specialize(
        [
            (forward_consumer, (tensors, lse, scale, q_ring, ring, staging, 0, CAUSAL, WITH_LSE)),
            (forward_consumer, (tensors, lse, scale, q_ring, ring, staging, 1, CAUSAL, WITH_LSE)),
            (stream_keys, ((Q,), K, V, q_ring, ring, CAUSAL)),
        ],
        [4, 1], [232, 40],  # The warps of the last two, and each thread's registers.
    )  # fmt: skip


def hopper_forward_(out: Tensor, lse: Tensor | None, tiling: HopperTiling, problem: Problem) -> None:
    Out, Q = describe_swizzled(64, out, problem.q)
    K, V = describe_swizzled(tiling.streamed, problem.k, problem.v)
    launch(
        hopper_attention_kernel, tiling.programs, Out, lse, Q, K, V, problem.exp2_scale,
        CAUSAL=problem.causal, STAGES=tiling.stages, KEPT_STAGES=tiling.kept_stages, num_warps=4,
    )  # fmt: skip
