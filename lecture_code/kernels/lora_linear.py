"""out = x Wᵀ + bias + scale * dropout(x) Aᵀ Bᵀ

`x` is [..., inputs], W is [outputs, inputs], A is [rank, inputs] and B is [outputs, rank], as in PEFT.

Counted in tensors the size of `x`, PEFT's square layer moves 11 forward and 13 backward, and a mask each way.
Here it is 3 and 5, because the graph is cut at the one tensor that is small, `low`, of shape [rows, rank]:

    forward     low = factor * mask(x) Aᵀ            out = low Bᵀ + x Wᵀ + bias
    backward    grad_low = factor * grad_out B       grad_x = mask(grad_low A) + grad_out W
                grad_A = grad_lowᵀ mask(x)           grad_B = grad_outᵀ low

Here `factor` is `scale / (1 - p)`. Each sum on the right is one kernel with one accumulator. The four other
products have a thin side, and share `thin_product`. The mask is never stored.

On a Hopper card, a large 16-bit layer runs `tma_adapted_matmul_kernel`, a tuned twin of `adapted_matmul_kernel`.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.dropout import (
    Dropout,
    as_dropout,
    check_dropout,
    draw_seed,
    dropout_gain,
    is_kept,
)
from lecture_code.kernels.parts.matmul import (
    add_bias,
    add_dot,
    add_product,
    as_matrix,
    cast_operands,
    check_layer,
    grouped_tile,
    load_matrix,
)
from lecture_code.kernels.parts.partial_sums import add_partials
from lecture_code.kernels.parts.tiling import card_of, dot_side
from lecture_code.kernels.parts.tiling_matmul import depth_per_part, matmul_tiling
from lecture_code.kernels.parts.tma import suits_tma
from lecture_code.kernels.parts.tma_lora import tma_adapted_matmul_
from lecture_code.kernels.support import (
    cdiv,
    check_number,
    check_shape,
    check_tensors,
    flatten_rows,
    launch,
)

MAX_RANK = 256


def lora_linear_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor,
    *, scale: float, dropout_p: float = 0.0,
) -> Tensor:  # fmt: skip
    return F.linear(x, weight, bias) + scale * F.linear(F.linear(F.dropout(x, dropout_p), lora_a), lora_b)


# ---- Kernels ----


@triton.jit
def adapted_matmul_kernel(
    out_ptr: tl.tensor, x: tl.tuple, weight: tl.tuple, low: tl.tuple, up: tl.tuple, bias_ptr: tl.tensor,
    dropout: tl.tuple, BLOCK_RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """out = mask(low @ up) + x @ weight + bias"""
    rows, cols = x.rows, weight.cols
    row, col = grouped_tile(tl.program_id(0), rows, cols, BLOCK_ROWS, BLOCK_COLS)

    # The adapter goes first, so that it can be masked alone. A second accumulator would not fit in the registers.
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    total = add_product(total, low, up, row, col, 0, low.cols, BLOCK_RANK)
    if dropout is not None:
        total = tl.where(is_kept(dropout, row, col), total, 0.0)
    total = add_product(total, x, weight, row, col, 0, x.cols, BLOCK_DEPTH)
    tl.store(out_ptr + row * cols + col, add_bias(total, bias_ptr, col, cols), (row < rows) & (col < cols))


@triton.jit
def thin_product(
    program: tl.tensor, out_ptr: tl.tensor, out_strides: tl.tuple, wide: tl.tuple, thin: tl.tuple,
    factor: tl.tensor, dropout: tl.tuple, parts: tl.tensor, span: tl.tensor,
    TRANSPOSED: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_RANK: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """out[:, part] = factor * mask(wide) @ thin, over one span of the sum. It waits on loading `wide`."""
    row, rank = grouped_tile(program // parts, wide.rows, thin.cols, BLOCK_ROWS, BLOCK_RANK)
    part = (program % parts).to(tl.int64)

    total = tl.zeros([BLOCK_ROWS, BLOCK_RANK], tl.float32)
    for start in range(part * span, tl.minimum((part + 1) * span, wide.cols), BLOCK_DEPTH):
        inner = start + tl.arange(0, BLOCK_DEPTH)
        tile = load_matrix(wide, row, inner[None, :])
        if dropout is not None:  # The mask belongs to x, so it turns over when x does.
            kept = (
                is_kept(dropout, inner[None, :], row) if TRANSPOSED else is_kept(dropout, row, inner[None, :])
            )
            tile = tl.where(kept, tile, 0.0)
        total = add_dot(total, tile, load_matrix(thin, inner[:, None], rank))
    out_ptr += row * out_strides[0] + part * out_strides[1] + rank * out_strides[2]
    tl.store(out_ptr, factor * total, (row < wide.rows) & (rank < thin.cols))


@triton.jit
def low_rank_kernel(
    out_ptr: tl.tensor, out_strides: tl.tuple, wide: tl.tuple, thin: tl.tuple,
    factor: tl.tensor, dropout: tl.tuple, parts: tl.tensor, span: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_RANK: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """`low`, or its gradient."""
    thin_product(
        tl.program_id(0), out_ptr, out_strides, wide, thin, factor, dropout, parts, span,
        False, BLOCK_ROWS, BLOCK_RANK, BLOCK_DEPTH,
    )  # fmt: skip


@triton.jit
def adapter_gradients_kernel(
    grad_a_ptr: tl.tensor, a_strides: tl.tuple, x_t: tl.tuple, grad_low: tl.tuple,
    grad_b_ptr: tl.tensor, b_strides: tl.tuple, grad_out_t: tl.tuple, low: tl.tuple,
    dropout: tl.tuple, a_programs: tl.tensor, parts: tl.tensor, span: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_RANK: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The two gradients share no data, only a launch: A's hashing then overlaps with B's loads."""
    if tl.program_id(0) < a_programs:
        thin_product(
            tl.program_id(0), grad_a_ptr, a_strides, x_t, grad_low, 1.0, dropout, parts, span,
            True, BLOCK_ROWS, BLOCK_RANK, BLOCK_DEPTH,
        )  # fmt: skip
    else:
        thin_product(
            tl.program_id(0) - a_programs, grad_b_ptr, b_strides, grad_out_t, low, 1.0, None, parts, span,
            True, BLOCK_ROWS, BLOCK_RANK, BLOCK_DEPTH,
        )  # fmt: skip


# ---- Launchers ----


def _adapted_matmul(
    x: Tensor, weight: Tensor, low: Tensor, up: Tensor, bias: Tensor | None, dropout: Dropout | None
) -> Tensor:
    out, bias = x.new_empty(x.shape[0], weight.shape[1]), None if bias is None else bias.contiguous()
    if suits_tma(x, weight, out):
        tma_adapted_matmul_(out, x, weight, low, up, bias, dropout)
        return out
    tiling = matmul_tiling(x, x.shape[0], weight.shape[1], x.shape[1])
    launch(
        adapted_matmul_kernel, tiling.programs, out, *map(as_matrix, (x, weight, low, up)), bias, dropout,
        dot_side(low.shape[1], tiling.blocks[2]), *tiling.blocks, **tiling.options,
    )  # fmt: skip
    return out


def _thin_tiling(
    like: Tensor, rows: int, rank: int, depth: int, transposed: bool
) -> tuple[tuple[int, int, int], dict[str, int]]:
    """The blocks and the options. Memory is kept busy by many bytes in flight, so the steps are deep."""
    most, options = (32, 64, 128), {"num_warps": 2, "num_stages": 4}
    if card_of(like).interpreted:
        most = 512, 256, 512
    elif like.dtype == torch.float32:
        most, options = (64, 64, 16), {"num_warps": 4, "num_stages": 3}
    elif rank > 32:
        most, options = (64, 64, 64), {"num_warps": 4, "num_stages": 4}
    elif transposed:
        most, options = (64, 64, 128), {"num_warps": 4, "num_stages": 3}
    return (dot_side(rows, most[0]), dot_side(rank, most[1]), dot_side(depth, most[2])), options


def _low_rank(wide: Tensor, thin: Tensor, factor: float, dropout: Dropout | None) -> Tensor:
    (rows, depth), rank = wide.shape, thin.shape[1]
    blocks, options = _thin_tiling(wide, rows, rank, depth, transposed=False)
    tiles = cdiv(rows, blocks[0]) * cdiv(rank, blocks[1])
    span = depth_per_part(wide, tiles, depth)
    out, parts = wide.new_empty(rows, rank), max(cdiv(depth, span), 1)
    partials = out[None] if parts == 1 else out.new_empty(parts, rows, rank, dtype=torch.float32)
    launch(
        low_rank_kernel, tiles * parts, partials, (rank, rows * rank, 1), as_matrix(wide), as_matrix(thin), factor,
        dropout, parts, span, *blocks, **options,
    )  # fmt: skip
    if parts > 1:
        add_partials(out, partials)
    return out


def _adapter_gradients(
    x: Tensor, grad_low: Tensor, grad_out: Tensor, low: Tensor, dropout: Dropout | None
) -> Tensor:
    """The gradients of A and B, flat and end to end. Each is a long sum over the rows, which is cut into parts."""
    (rows, rank), inputs, outputs = low.shape, x.shape[1], grad_out.shape[1]
    blocks, options = _thin_tiling(x, max(inputs, outputs), rank, rows, transposed=True)
    a_tiles, b_tiles = (cdiv(width, blocks[0]) * cdiv(rank, blocks[1]) for width in (inputs, outputs))
    span = depth_per_part(x, cdiv(a_tiles + b_tiles, 2), rows)
    size, parts = rank * (inputs + outputs), max(cdiv(rows, span), 1)
    sums = x.new_empty(parts, size, dtype=torch.float32)
    launch(
        adapter_gradients_kernel, (a_tiles + b_tiles) * parts,
        sums, (1, size, inputs), as_matrix(x.T), as_matrix(grad_low),
        sums[:, rank * inputs :], (rank, size, 1), as_matrix(grad_out.T), as_matrix(low),
        dropout, a_tiles * parts, parts, span, *blocks, **options,
    )  # fmt: skip
    return add_partials(x.new_empty(size), sums)


@opaque(
    lambda x, weight, _, a, *__: (
        x.new_empty(x.shape[0], weight.shape[0]),
        x.new_empty(x.shape[0], a.shape[0]),
    )
)
def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor,
    seed: Tensor | None, scale: float, dropout_p: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    low = _low_rank(x, lora_a.T, scale * dropout_gain(dropout_p), as_dropout(seed, dropout_p))
    return _adapted_matmul(x, weight.T, low, lora_b.T, bias, None), low


def _backward_outputs(
    needs_x: bool, needs_adapter: bool, x: Tensor, lora_a: Tensor, lora_b: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    size = lora_a.numel() + lora_b.numel()
    return x.new_empty(x.shape if needs_x else 0), x.new_empty(size if needs_adapter else 0)


@opaque(_backward_outputs)
def _backward(
    needs_x: bool, needs_adapter: bool, x: Tensor, lora_a: Tensor, lora_b: Tensor, weight: Tensor,
    low: Tensor, grad_out: Tensor, seed: Tensor | None, scale: float, dropout_p: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of x, and those of A and B end to end. What is not needed is empty."""
    dropout = as_dropout(seed, dropout_p)
    grad_low = _low_rank(grad_out, lora_b, scale * dropout_gain(dropout_p), None)
    grads = _adapter_gradients(x, grad_low, grad_out, low, dropout) if needs_adapter else x.new_empty(0)
    grad_x = _adapted_matmul(grad_out, weight, grad_low, lora_a, None, dropout) if needs_x else x.new_empty(0)
    return grad_x, grads


# ---- Autograd ----


class LoraLinear(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor,
        seed: Tensor | None, scale: float, dropout_p: float,
    ) -> Tensor:  # fmt: skip
        out, low = _forward(x, weight, bias, lora_a, lora_b, seed, scale, dropout_p)
        ctx.save_for_backward(x, lora_a, lora_b, weight, low, seed)
        ctx.scale, ctx.dropout_p = scale, dropout_p
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, lora_a, lora_b, weight, low, seed = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_a, needs_b = ctx.needs_input_grad[:5]
        grad_x, grads = _backward(
            needs_x, needs_a or needs_b, x, lora_a, lora_b, weight, low, grad_out, seed, ctx.scale, ctx.dropout_p
        )  # fmt: skip
        return (
            grad_x if needs_x else None,
            grad_out.T @ x if needs_weight else None,  # W is frozen as a rule, and then costs nothing.
            grad_out.sum(0) if needs_bias else None,
            grads[: lora_a.numel()].view(lora_a.shape) if needs_a else None,
            grads[lora_a.numel() :].view(lora_b.shape) if needs_b else None,
            None, None, None,
        )  # fmt: skip


@planned
def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor,
    *, scale: float, dropout_p: float = 0.0,
) -> Tensor:  # fmt: skip
    """`x Wᵀ + bias + scale * dropout(x) Aᵀ Bᵀ`, for a rank from 1 to 256."""
    check_layer(x, weight, bias)
    check_tensors(x=x, lora_a=lora_a, lora_b=lora_b)
    if lora_a.ndim != 2 or lora_a.shape[1] != x.shape[-1]:
        raise ValueError(
            f"lora_a must be a matrix with {x.shape[-1]} columns, got shape {list(lora_a.shape)}"
        )
    if not 1 <= lora_a.shape[0] <= MAX_RANK:
        raise ValueError(f"lora_a must have a rank from 1 to {MAX_RANK}, got {lora_a.shape[0]}")
    check_shape("lora_b", lora_b, (weight.shape[0], lora_a.shape[0]))
    scale, dropout_p = check_number("scale", scale), check_dropout(dropout_p)

    tensors = cast_operands(flatten_rows(x), weight=weight, bias=bias, lora_a=lora_a, lora_b=lora_b)
    arguments: list[Any] = [*tensors, draw_seed(dropout_p, x.device), scale, dropout_p]
    out = record(LoraLinear, *arguments) if needs_grad(*tensors) else _forward(*arguments)[0]
    return out.view(*x.shape[:-1], weight.shape[0])
