"""The steps of flash attention, on one head's [length, HEAD_DIM] matrices."""

import triton
import triton.language as tl

from lecture_code.export.simple.parts.online_softmax import LOWEST_FLOAT


@triton.jit
def load_rows(ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tensor:
    return tl.load(
        ptr + row[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :], row[:, None] < rows, other=0.0
    )


@triton.jit
def store_rows(
    ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, tile: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    tl.store(ptr + row[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :], tile, row[:, None] < rows)


@triton.jit
def masked_scores(
    q: tl.tensor, k: tl.tensor, query: tl.tensor, key: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    HEAD_DIM: tl.constexpr, CAUSAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    visible = key[None, :] < keys
    if CAUSAL:  # The last query is level with the last key.
        visible = visible & (key[None, :] <= query[:, None] + keys - queries)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * HEAD_DIM**-0.5
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def empty_sums(BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr) -> tl.tensor:
    """The running max `m_i`, the denominator and the accumulator of a block of queries, before any key."""
    zeros = tl.zeros([BLOCK], tl.float32)
    return zeros + LOWEST_FLOAT, zeros, tl.zeros([BLOCK, HEAD_DIM], tl.float32)


@triton.jit
def absorb(
    scores: tl.tensor, v: tl.tensor, m_i: tl.tensor, denominator: tl.tensor, acc: tl.tensor
) -> tl.tensor:
    """Takes in one block of keys. Where the max rises, the sums so far shrink to match."""
    m_new = tl.maximum(m_i, tl.max(scores, axis=1))
    weights, alpha = tl.exp(scores - m_new[:, None]), tl.exp(m_i - m_new)
    denominator = denominator * alpha + tl.sum(weights, axis=1)
    acc = tl.dot(weights.to(v.dtype), v, acc * alpha[:, None], input_precision="ieee")
    return m_new, denominator, acc
