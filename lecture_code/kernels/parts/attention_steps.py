"""What every attention kernel does to one tile of scores: the matmuls, the mask and the online softmax.

A score here is q · k as the matmul leaves it. `scale` includes log₂e, and joins it on the way into `exp2`.
"""

import triton
import triton.language as tl

from lecture_code.kernels.parts.attention_masks import hide, keys_to_visit
from lecture_code.kernels.parts.dropout import is_kept

# ---- Matmuls, on tiles that come in pieces ----


@triton.jit
def add_matmul(acc: tl.tensor, a: tl.tensor, b: tl.tensor, FLOAT64: tl.constexpr) -> tl.tensor:
    """acc + a b. With FLOAT64, float32 tiles go through the tensor cores as float64, which loses no digit."""
    if FLOAT64:
        product = tl.dot(a.to(tl.float64), b.to(tl.float64), input_precision="ieee", out_dtype=tl.float64)
        acc += product.to(tl.float32)
    elif b.dtype == tl.float32:
        # Summing each step apart rounds the large total less often. The compiler would fold a `+` into the dot.
        acc = tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, acc)
    else:
        acc = tl.dot(a.to(b.dtype), b, acc)
    return acc


@triton.jit
def row_dots(a: tl.tuple, b: tl.tuple, FLOAT64: tl.constexpr) -> tl.tensor:
    """a bᵀ"""
    dots = tl.zeros([a[0].shape[0], b[0].shape[0]], tl.float32)
    for i in tl.static_range(len(a)):
        dots = add_matmul(dots, a[i], tl.trans(b[i]), FLOAT64)
    return dots


@triton.jit
def add_weighted(acc: tl.tuple, weights: tl.tensor, x: tl.tuple, FLOAT64: tl.constexpr) -> tl.tuple:
    """acc + weights x"""
    sums = ()
    for i in tl.static_range(len(x)):
        sums += (add_matmul(acc[i], weights, x[i], FLOAT64),)  # type: ignore[assignment]
    return sums


@triton.jit
def times(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [piece * factor for piece in tile]


@triton.jit
def zeros_like_rows(tile: tl.tuple) -> tl.tuple:
    return [tl.zeros(piece.shape, tl.float32) for piece in tile]


# ---- The mask ----


@triton.jit
def visible_keys(
    first: tl.tensor, queries: tl.tensor, keys: tl.tensor, CAUSAL: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """For a block of queries: (how many keys each sees, the fewest that any sees), and the most that any sees."""
    seen, fewest, most = keys, keys, keys
    if CAUSAL:
        fewest = first + 1 + keys - queries
        seen = tl.minimum(fewest + tl.arange(0, BLOCK_M)[:, None], keys)
        most = tl.minimum(fewest + BLOCK_M - 1, keys)
    return (seen, fewest), at_least_one_step(0, most)


@triton.jit
def at_least_one_step(begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Around a loop that might take no step, an H100's assembler waits for each matmul instruction in turn."""
    return tl.maximum(end, begin + 1)


@triton.jit
def masked(tile: tl.tensor, visible: tl.tuple, start: tl.tensor, FILL: tl.constexpr) -> tl.tensor:
    """A tile whose first column is key `start`. Only one on the diagonal or at the edge pays for a mask."""
    seen, fewest = visible
    if start + tile.shape[1] > fewest:
        tile = tl.where(tl.arange(0, tile.shape[1])[None, :] < seen - start, tile, FILL)
    return tile


# ---- The online softmax ----


@triton.jit
def empty_sums(q: tl.tuple) -> tl.tuple:
    """The running max, the denominator and the accumulator, before any key."""
    zeros = tl.zeros([q[0].shape[0]], tl.float32)
    return zeros - 3.4e38, zeros, zeros_like_rows(q)  # Not -inf, for -inf - -inf is NaN.


@triton.jit
def scale_for(m_i: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """What rounding takes off a scaled max stays in the weights' exponents, and past 2²⁶ could overflow them.

    But there the best key has all the weight at any scale. So such a row takes 2, whose products are exact.
    """
    return tl.where(tl.abs(m_i) < 2.0**26, scale, 2.0)


@triton.jit
def online_softmax(
    scores: tl.tensor, scale: tl.tensor, m_i: tl.tensor, denominator: tl.tensor, acc: tl.tuple
) -> tl.tuple:
    """This tile's weights, and the three running values, all against the new max."""
    best = tl.max(scores, axis=1)
    m_new = tl.maximum(m_i, best * scale_for(best * scale, scale))
    weights = tl.exp2(tl.fma(scores, scale_for(m_new, scale)[:, None], -m_new[:, None]))
    alpha = tl.exp2(m_i - m_new)  # What came before was weighed against the old max.
    return weights, m_new, denominator * alpha + tl.sum(weights, axis=1), times(acc, alpha[:, None])


@triton.jit
def dropped(tile: tl.tensor, dropout: tl.tuple, row: tl.tensor, start: tl.tensor) -> tl.tensor:
    """`row` numbers the tile's queries among those of all heads, and `start` is its first key."""
    if dropout is not None:
        tile = tl.where(
            is_kept(dropout, row[:, None], start + tl.arange(0, tile.shape[1])[None, :]), tile, 0.0
        )
    return tile


@triton.jit
def sum_over_keys(
    load: tl.constexpr, q: tl.tuple, K: tl.tuple, V: tl.tuple, place: tl.tuple, first_row: tl.tensor, first: tl.tensor,
    begin: tl.tensor, end: tl.tensor, queries: tl.tensor, keys: tl.tensor, scale: tl.tensor, dropout: tl.tuple,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FLOAT64: tl.constexpr,
    key_mask_ptr: tl.tensor = None, window: tl.tensor = None,
) -> tl.tuple:  # fmt: skip
    """`attention_kernel`'s loop for its variants: over the keys from `begin` to `end`, with any `load`.

    `first_row` numbers the sequence's first query among those of all heads, and `first` the block's in the sequence.
    """
    visible, most = visible_keys(first, queries, keys, CAUSAL, BLOCK_M)
    row = first_row + first + tl.arange(0, BLOCK_M)
    own, end = first + keys - queries, tl.minimum(end, most)
    if key_mask_ptr is not None or window is not None:
        begin, end, clear = keys_to_visit(
            key_mask_ptr, window, place[0], own, begin, end, keys, BLOCK_M, BLOCK_N
        )
    m_i, denominator, acc = empty_sums(q)
    for start in range(begin, at_least_one_step(begin, end), BLOCK_N):
        k = load(K, place, start, keys, BLOCK_N, HEAD_DIM)
        scores = masked(row_dots(q, k, FLOAT64), visible, start, -float("inf"))
        if key_mask_ptr is not None or window is not None:
            scores = hide(scores, key_mask_ptr, window, place[0], own, clear, start, keys, -float("inf"))
        weights, m_i, denominator, acc = online_softmax(scores, scale, m_i, denominator, acc)
        v = load(V, place, start, keys, BLOCK_N, HEAD_DIM)
        acc = add_weighted(acc, dropped(weights, dropout, row, start), v, FLOAT64)
    return m_i, denominator, acc


@triton.jit
def store_lse(
    pointers: tl.tensor, inside: tl.tensor, m_i: tl.tensor, denominator: tl.tensor, scale: tl.tensor
) -> None:
    """In the scores' units. Nothing rounds on the way, so that a lone best key's weight comes back as exactly 1."""
    unscale = 1.0 / tl.cast(scale, tl.float64)
    best = m_i.to(tl.float64) * tl.where(scale_for(m_i, scale) == scale, unscale, 0.5)
    tl.store(pointers, best + tl.log2(denominator.to(pointers.dtype.element_ty)) * unscale, inside)


@triton.jit
def weights_from(scores: tl.tensor, lse: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The softmax again, for the backward pass."""
    exponent = (scores.to(lse.dtype) - lse) * scale
    weights = tl.exp2(exponent.to(tl.float32))
    if (
        lse.dtype == tl.float64
    ):  # Among many keys the exponent is large, and float32 would miss its last digits.
        missed = (exponent - exponent.to(tl.float32)).to(tl.float32)
        weights += tl.where(weights > 0, weights * missed * 0.6931472, 0.0)  # 2ˣ ≈ 1 + x ln 2
    return weights
