"""norm(x) Wᵀ for a few tokens and a few rows of W, in one program. The kernels of a decoding step add the epilogues.

x is a few kilobytes, which stay in the L2 cache, so every program works the norm out for itself. The weight is all that
comes from HBM. One token has no use for the tensor cores, and takes plain multiply-adds.

Such a kernel lasts a few microseconds, and each wait for memory takes half of one. So it asks for its `first_weights`
while the kernel before it is still running, and for what its epilogue needs before the product and not after it.
"""

import triton
import triton.language as tl

from lecture_code.kernels.parts.early_launch import prefetch, wait_for_inputs
from lecture_code.kernels.parts.matmul import add_bias, add_dot, add_product, load_matrix
from lecture_code.kernels.parts.quantized import (
    chunk_products,
    dequantize_chunks,
    load_beside_chunks,
    load_groups,
    load_words,
)

# ---- The norm ----


@triton.jit
def norm_statistics(tokens: tl.tuple, m: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tuple:
    """The mean and the rstd of the tokens `m`, which is a column, and what rounding has left out of the mean."""
    mean = tl.zeros(m.shape, tl.float32)
    rstd, rest = mean + 1.0, mean
    if tokens.norm_ptr is not None:
        k = tl.arange(0, BLOCK_K)[None, :]
        if tokens.centered:
            sums = tl.zeros([m.shape[0], BLOCK_K], tl.float32)
            for start in range(0, tokens.x.cols, BLOCK_K):
                sums += load_matrix(tokens.x, m, start + k).to(tl.float32)
            mean = tl.sum(sums, axis=1, keep_dims=True) / tokens.x.cols
        squares = tl.zeros([m.shape[0], BLOCK_K], tl.float32)
        rests = squares
        for start in range(0, tokens.x.cols, BLOCK_K):
            centered = tl.where(
                start + k < tokens.x.cols, load_matrix(tokens.x, m, start + k).to(tl.float32) - mean, 0.0
            )
            squares += centered * centered
            rests += centered
        if tokens.centered and tokens.x.ptr.dtype.element_ty == tl.float32:  # In 16 bits it would not show.
            rest = tl.sum(rests, axis=1, keep_dims=True) / tokens.x.cols
        if tokens.x.ptr.dtype.element_ty == tl.float32:
            # An error in rstd goes into every output, and twice into SwiGLU's. So it is rounded only once.
            total = tl.sum(squares.to(tl.float64), axis=1, keep_dims=True)
            rstd = (1.0 / tl.sqrt(total / tokens.x.cols + tokens.eps)).to(tl.float32)
        else:
            rstd = tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / tokens.x.cols + tokens.eps)
    return mean, rstd, rest


@triton.jit
def wait_for_tokens(tokens: tl.tuple, EARLY: tl.constexpr) -> None:
    """Meanwhile the first programs fetch the norm's weight, for which all would otherwise wait on HBM."""
    if EARLY and tokens.norm_ptr is not None:
        PER_SECTOR: tl.constexpr = 256 // tokens.norm_ptr.dtype.element_ty.primitive_bitwidth
        k = (tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)) * PER_SECTOR
        prefetch(tokens.norm_ptr + k, k < tokens.x.cols)
    wait_for_inputs(EARLY)


@triton.jit
def load_normed(tokens: tl.tuple, stats: tl.tuple, m: tl.tensor, k: tl.tensor) -> tl.tensor:
    x = load_matrix(tokens.x, m, k)
    if tokens.norm_ptr is not None:
        weight = tl.load(tokens.norm_ptr + k, k < tokens.x.cols, other=0.0).to(tl.float32)
        x = add_bias(
            (x.to(tl.float32) - stats[0] - stats[2]) * stats[1] * weight,
            tokens.norm_bias_ptr,
            k,
            tokens.x.cols,
        )
    return x


@triton.jit
def normed_beside_chunks(
    tokens: tl.tuple, stats: tl.tuple, weight: tl.tuple, first: tl.tensor, CHUNKS: tl.constexpr
) -> tl.tuple:
    xs = load_beside_chunks(weight, tokens.x.ptr, first, CHUNKS)
    if tokens.norm_ptr is not None:
        weights, normed = load_beside_chunks(weight, tokens.norm_ptr, first, CHUNKS), ()
        if tokens.norm_bias_ptr is not None:
            biases = load_beside_chunks(weight, tokens.norm_bias_ptr, first, CHUNKS)
        for i in tl.static_range(len(xs)):
            x = (xs[i] - stats[0] - stats[2] if tokens.centered else xs[i]) * stats[1] * weights[i]
            if tokens.norm_bias_ptr is not None:
                x += biases[i]
            normed = normed + (x,)  # type: ignore[assignment]  # noqa: RUF005 - Triton has no `*`.
        xs = normed
    return xs


# ---- One step along K ----

# One token's weights leave the L2 cache first, so that they do not push out what the next kernels will wait for.
READ_ONCE = tl.constexpr("evict_first")


@triton.jit
def load_weights(
    layer: tl.tuple, n: tl.tensor, start: tl.tensor, BLOCK_K: tl.constexpr, EVICTION: tl.constexpr = READ_ONCE
) -> tl.tuple:
    """The rows `n`, as they lie in memory."""
    if layer.is_dense:
        w, row, col = layer.dense, n[:, None], start + tl.arange(0, BLOCK_K)[None, :]
        ptr = w.ptr + row.to(tl.int64) * w.row_stride + col.to(tl.int64) * w.col_stride
        tile = (tl.load(ptr, (row < w.rows) & (col < w.cols), other=0.0, eviction_policy=EVICTION),)
    else:
        CHUNKS: tl.constexpr = BLOCK_K // layer.quantized.chunk_size
        first = start // layer.quantized.chunk_size
        words = load_words(layer.quantized, n, first, CHUNKS)
        scale, offset = load_groups(layer.quantized, n, first, CHUNKS)
        tile = (words, scale, offset)  # type: ignore[assignment]
    return tile


@triton.jit
def thread_sums(
    tokens: tl.tuple, stats: tl.tuple, layer: tl.tuple, tile: tl.tuple, start: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """For one token, Σ w x over each 16 bytes of a row. One thread holds those, so nothing moves between threads."""
    if layer.is_dense:
        WIDTH: tl.constexpr = 128 // tile[0].dtype.primitive_bitwidth
        x = load_normed(tokens, stats, tl.zeros([1, 1], tl.int32), start + tl.arange(0, BLOCK_K)[None, :])
        terms = tile[0].to(tl.float32) * x.to(tl.float32)
        sums = tl.sum(tl.reshape(terms, [terms.shape[0], BLOCK_K // WIDTH, WIDTH]), axis=2)
    else:
        first = start // layer.quantized.chunk_size
        xs = normed_beside_chunks(tokens, stats, layer.quantized, first, tile[1].shape[1])
        sums = chunk_products(
            layer.quantized, tile[0], tile[1], tile[2], xs, tokens.x.ptr.dtype.element_ty != tl.float32
        )
    return sums


@triton.jit
def add_tile_product(
    acc: tl.tensor, x: tl.tensor, layer: tl.tuple, tile: tl.tuple, PRECISION: tl.constexpr
) -> tl.tensor:  # fmt: skip
    w = tile[0]
    if not layer.is_dense:
        w = dequantize_chunks(layer.quantized, tile[0], tile[1], tile[2], x.dtype)
    return add_dot(acc, x, tl.trans(w), PRECISION)


# ---- All of K ----
# A program takes the rows `n` of a layer. SwiGLU and RoPE join outputs in pairs, so it may also take the rows `twin_n`
# of a `twin`. Both products come back, as [tokens, rows]. Without `twin_n`, the second means nothing.


@triton.jit
def first_weights(
    layer: tl.tuple, n: tl.tensor, twin: tl.tuple, twin_n: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """For one token, the first step's tiles of both."""
    tile = load_weights(layer, n, 0, BLOCK_K)
    return tile, tile if twin_n is None else load_weights(twin, twin_n, 0, BLOCK_K)


@triton.jit
def vector_products(
    tokens: tl.tuple, m: tl.tensor, first: tl.tuple, layer: tl.tuple, n: tl.tensor, twin: tl.tuple, twin_n: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    stats = norm_statistics(tokens, m, BLOCK_K)
    acc = thread_sums(tokens, stats, layer, first[0], 0, BLOCK_K)
    twin_acc = acc if twin_n is None else thread_sums(tokens, stats, twin, first[1], 0, BLOCK_K)
    if (
        layer.is_dense or layer.quantized.cols > BLOCK_K
    ):  # Unpacking is slow to compile, even in a loop of no steps.
        for start in range(BLOCK_K, tokens.x.cols, BLOCK_K):
            acc += thread_sums(tokens, stats, layer, load_weights(layer, n, start, BLOCK_K), start, BLOCK_K)
            if twin_n is not None:
                twin_tile = load_weights(twin, twin_n, start, BLOCK_K)
                twin_acc += thread_sums(tokens, stats, twin, twin_tile, start, BLOCK_K)
    return tl.sum(acc, axis=1)[None, :], tl.sum(twin_acc, axis=1)[None, :]


@triton.jit
def matrix_products(
    tokens: tl.tuple, m: tl.tensor, layer: tl.tuple, n: tl.tensor, twin: tl.tuple, twin_n: tl.tensor,
    BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    stats, acc = norm_statistics(tokens, m, BLOCK_K), tl.zeros([m.shape[0], n.shape[0]], tl.float32)
    twin_acc = acc
    for start in range(0, tokens.x.cols, BLOCK_K):
        x = load_normed(tokens, stats, m, start + tl.arange(0, BLOCK_K)[None, :])
        x = x.to(tokens.x.ptr.dtype.element_ty)
        acc = add_tile_product(acc, x, layer, load_weights(layer, n, start, BLOCK_K, ""), PRECISION)
        if twin_n is not None:
            twin_acc = add_tile_product(
                twin_acc, x, twin, load_weights(twin, twin_n, start, BLOCK_K, ""), PRECISION
            )
    return acc, twin_acc


@triton.jit
def add_adapter_and_bias(acc: tl.tensor, layer: tl.tuple, m: tl.tensor, n: tl.tensor) -> tl.tensor:
    if layer.low is not None:
        update = add_product(
            tl.zeros_like(acc), layer.low, layer.lora_b, m, n[None, :], 0, layer.low.cols, 16
        )
        acc += layer.scale * update
    return add_bias(acc, layer.bias_ptr, n[None, :], layer.rows)


@triton.jit
def project(
    tokens: tl.tuple, m: tl.tensor, first: tl.tuple, layer: tl.tuple, n: tl.tensor, twin: tl.tuple, twin_n: tl.tensor,
    BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    if m.shape[0] == 1:
        out, twin_out = vector_products(tokens, m, first, layer, n, twin, twin_n, BLOCK_K)
    else:
        out, twin_out = matrix_products(tokens, m, layer, n, twin, twin_n, BLOCK_K, PRECISION)
    if twin_n is not None:
        twin_out = add_adapter_and_bias(twin_out, twin, m, twin_n)
    return add_adapter_and_bias(out, layer, m, n), twin_out


@triton.jit
def tokens_and_tile(tokens: tl.tuple, BLOCK_M: tl.constexpr) -> tl.tuple:
    """This program's tokens, as a column, and its place along N. Those that read the same weights run together."""
    down = (tokens.x.rows - 1) // BLOCK_M + 1
    return tl.program_id(0) % down * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.program_id(0) // down
