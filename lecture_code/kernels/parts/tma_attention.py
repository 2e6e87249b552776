"""Attention for Hopper cards, whose copy engine works out the addresses and fills the edges. `tma.py` explains it."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lecture_code.kernels.parts.attention_backward import Saved, sum_along_row, sum_down_column
from lecture_code.kernels.parts.attention_steps import store_lse, sum_over_keys, times
from lecture_code.kernels.parts.attention_tiles import Problem, find_block, launch_attention
from lecture_code.kernels.parts.tiling.attention import AttentionTiling
from lecture_code.kernels.support import next_power_of_2

# ---- Kernels ----


@triton.jit
def corner_of(place: tl.tuple, first: tl.tensor) -> tl.tuple:
    return place[0].to(tl.int32), place[1].to(tl.int32), first, 0


@triton.jit
def load_described(
    X: tl.tuple, place: tl.tuple, first: tl.tensor, _length: tl.tensor,
    ROWS: tl.constexpr, _HEAD_DIM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """As `load_rows`, but always in one piece. X is a descriptor, which knows where a head ends, and its group."""
    descriptor, group = X
    tile = descriptor.load(corner_of((place[0], place[1] // group), first))
    return (tile.reshape(ROWS, descriptor.block_shape[3]),)


@triton.jit
def store_described(X: tl.tensor_descriptor, place: tl.tuple, first: tl.tensor, tile: tl.tuple) -> None:
    X.store(corner_of(place, first), tile[0].to(X.dtype).reshape(1, 1, X.block_shape[2], X.block_shape[3]))


@triton.jit(do_not_specialize=["heads", "together", "queries", "keys"])
def tma_attention_kernel(
    Out: tl.tensor_descriptor, lse_ptr: tl.tensor, Q: tl.tensor_descriptor, K: tl.tensor_descriptor,
    V: tl.tensor_descriptor, group: tl.tensor,
    heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    head, place, block = find_block(heads, tl.cdiv(queries, BLOCK_M), together, LAST_FIRST=True)
    first = block * BLOCK_M
    q = load_described((Q, 1), place, first, queries, BLOCK_M, HEAD_DIM)
    # Any arithmetic moves a tile to registers, where every matmul finds it without reading shared memory again.
    # If `weights` had the same shape, Triton 3.6's toolchain would give both the same registers.
    tl.static_assert(Q.block_shape[3] != BLOCK_N)
    q = (q[0] + 0.0,)

    m_i, denominator, acc = sum_over_keys(
        load_described, q, (K, group), (V, group), place, head * queries, first, 0, keys, queries, keys, scale,
        dropout, CAUSAL, HEAD_DIM, BLOCK_M, BLOCK_N, FLOAT64,
    )  # fmt: skip
    store_described(Out, place, first, times(acc, (gain / denominator)[:, None]))
    if lse_ptr is not None:
        query = first + tl.arange(0, BLOCK_M)
        store_lse(lse_ptr + head * queries + query, query < queries, m_i, denominator, scale)


@triton.jit(do_not_specialize=["heads", "together", "queries", "keys"])
def tma_attention_queries_kernel(
    GradQ: tl.tensor_descriptor, Out: tl.tensor_descriptor, delta_ptr: tl.tensor, GradOut: tl.tensor_descriptor,
    lse_ptr: tl.tensor, Q: tl.tensor_descriptor, K: tl.tensor_descriptor, V: tl.tensor_descriptor, group: tl.tensor,
    heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    head, place, block = find_block(heads, tl.cdiv(queries, BLOCK_M), together, LAST_FIRST=True)
    tensors = (Out, 1), delta_ptr, (GradOut, 1), lse_ptr, (Q, 1), (K, group), (V, group)
    grad_q = sum_along_row(
        load_described, tensors, place, head * queries, block * BLOCK_M, 0, keys,
        queries, keys, scale, dropout, gain, CAUSAL, HEAD_DIM, BLOCK_M, BLOCK_N, FLOAT64,
    )  # fmt: skip
    store_described(GradQ, place, block * BLOCK_M, grad_q)


@triton.jit(do_not_specialize=["heads", "together", "keys"])
def tma_attention_keys_kernel(
    delta_ptr: tl.tensor, GradOut: tl.tensor_descriptor, lse_ptr: tl.tensor,
    Q: tl.tensor_descriptor, K: tl.tensor_descriptor, V: tl.tensor_descriptor,
    GradK: tl.tensor_descriptor, GradV: tl.tensor_descriptor, group: tl.tensor,
    heads: tl.tensor, together: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
) -> None:  # fmt: skip
    head, place, block = find_block(heads, tl.cdiv(keys, BLOCK_N), together, LAST_FIRST=False)
    tensors = delta_ptr, (GradOut, 1), lse_ptr, (Q, 1), (K, group), (V, group)
    grad_k, grad_v = sum_down_column(
        load_described, tensors, place, head * queries, block * BLOCK_N,
        queries, keys, scale, dropout, gain, CAUSAL, HEAD_DIM, BLOCK_M, BLOCK_N, FLOAT64,
    )  # fmt: skip
    if GradK is not None:  # The compiler drops the matmuls of a gradient that is not stored.
        store_described(GradK, place, block * BLOCK_N, grad_k)
    if GradV is not None:
        store_described(GradV, place, block * BLOCK_N, grad_v)


# ---- Launchers ----


def can_describe_heads(*tensors: Tensor) -> bool:
    return all(
        x.numel() > 0
        and x.stride(3) == 1
        and x.data_ptr() % 16 == 0
        and all(0 < stride < 2**38 and stride * x.itemsize % 16 == 0 for stride in x.stride()[:3])
        for x in tensors
    )


def describe_heads(rows: int, *tensors: Tensor) -> list[TensorDescriptor]:
    return [TensorDescriptor.from_tensor(x, [1, 1, rows, next_power_of_2(x.shape[3])]) for x in tensors]


def tma_forward_(out: Tensor, lse: Tensor | None, tiling: AttentionTiling, problem: Problem) -> None:
    Out, Q = describe_heads(tiling.block_m, out, problem.q)
    K, V = describe_heads(tiling.block_n, problem.k, problem.v)
    launch_attention(tma_attention_kernel, tiling, problem, Out, lse, Q, K, V, problem.group)


def tma_queries_(grad_q: Tensor, saved: Saved, tiling: AttentionTiling, problem: Problem) -> None:
    out, delta, grad_out, lse = saved
    GradQ, Out, GradOut, Q = describe_heads(tiling.block_m, grad_q, out, grad_out, problem.q)
    K, V = describe_heads(tiling.block_n, problem.k, problem.v)
    launch_attention(
        tma_attention_queries_kernel, tiling, problem, GradQ, Out, delta, GradOut, lse, Q, K, V, problem.group
    )


def tma_keys_(
    grad_k: Tensor, grad_v: Tensor, saved: Saved, tiling: AttentionTiling, problem: Problem
) -> None:
    _, delta, grad_out, lse = saved
    GradOut, Q = describe_heads(tiling.block_m, grad_out, problem.q)
    GradK, GradV, K, V = describe_heads(tiling.block_n, grad_k, grad_v, problem.k, problem.v)
    for grads in [(GradK, None), (None, GradV)] if tiling.sums_apart else [(GradK, GradV)]:
        launch_attention(
            tma_attention_keys_kernel, tiling, problem, delta, GradOut, lse, Q, K, V, *grads, problem.group
        )
