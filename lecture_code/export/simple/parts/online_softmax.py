"""The online softmax. Its running max, m_i, starts at the lowest float32, since -inf less -inf would be NaN."""

import torch
import triton
import triton.language as tl

LOWEST_FLOAT = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def max_and_denominator(row_ptr: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A row's max and its sum of exp(x - max), in one pass: when the max rises, the sum so far shrinks to match."""
    m_i, denominator = tl.full([], LOWEST_FLOAT, tl.float32), 0.0
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = tl.load(row_ptr + col, col < cols, other=-float("inf")).to(tl.float32)
        m_new = tl.maximum(m_i, tl.max(x))
        denominator = denominator * tl.exp(m_i - m_new) + tl.sum(tl.exp(x - m_new))
        m_i = m_new
    return m_i, denominator
