"""out = x Wᵀ + bias + scale * dropout(x) Aᵀ Bᵀ

`x` is [..., inputs], W is [outputs, inputs], A is [rank, inputs] and B is [outputs, rank], as in PEFT.

Counted in tensors the size of `x`, PEFT's square layer moves 11 forward and 13 backward, and a mask each way.
Here it is 3 and 5, because the graph is cut at the one tensor that is small, `low`, of shape [rows, rank]:

    forward     low = factor * mask(x) Aᵀ            out = low Bᵀ + x Wᵀ + bias
    backward    grad_low = factor * grad_out B       grad_x = mask(grad_low A) + grad_out W
                grad_A = grad_lowᵀ mask(x)           grad_B = grad_outᵀ low

Here `factor` is `scale / (1 - p)`. Each sum on the right is one kernel with one accumulator. The four other
products have a thin side, and share `thin_product`. The mask is never stored.

Two tuned variants take the place of `low_rank_kernel` and `adapted_matmul_kernel`. A small layer does the work of both
in one launch (`parts/small_lora.py`), and on a Hopper card a large 16-bit layer loads by TMA (`parts/tma_lora.py`).
Where our tiles would fill the card badly, cuBLAS adds x Wᵀ to the adapter's output.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.cublas import compact, product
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
    matmul_dtype,
    split_k_tile,
    store_matrix,
)
from lecture_code.kernels.parts.operands import (
    aligned,
    as_operand,
    gemm_of,
    is_unpadded,
    pack_operand,
    pack_operands,
)
from lecture_code.kernels.parts.partial_sums import add_partials, new_partials
from lecture_code.kernels.parts.small_lora import small_lora_
from lecture_code.kernels.parts.split_k import partial_products
from lecture_code.kernels.parts.tiling import dot_side
from lecture_code.kernels.parts.tiling.matmul import (
    adapted_tiling,
    adapter_gradients_tiling,
    cublas_pays,
    few_tokens_tiling,
    is_small_lora,
    small_lora_tiling,
    thin_tiling,
)
from lecture_code.kernels.parts.tma import suits_tma
from lecture_code.kernels.parts.tma_lora import tma_adapted_matmul_
from lecture_code.kernels.support import (
    cdiv,
    check_number,
    check_shape,
    check_tensors,
    flatten_rows,
    launch,
    promoted_dtype,
)

MAX_RANK = 256


def lora_linear_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor,
    *, scale: float, dropout_p: float = 0.0,
) -> Tensor:  # fmt: skip
    lora_a, lora_b = lora_a.to(weight.dtype), lora_b.to(weight.dtype)
    return F.linear(x, weight, bias) + scale * F.linear(F.linear(F.dropout(x, dropout_p), lora_a), lora_b)


# ---- Kernels ----


@triton.jit
def adapted_matmul_kernel(
    out: tl.tuple, x: tl.tuple, weight: tl.tuple, low: tl.tuple, up: tl.tuple, bias_ptr: tl.tensor,
    dropout: tl.tuple, BLOCK_RANK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """out = mask(low @ up) + x @ weight + bias"""
    row, col = grouped_tile(tl.program_id(0), out.rows, out.cols, BLOCK_M, BLOCK_N)

    # The adapter goes first, so that it can be masked alone. A second accumulator would not fit in the registers.
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    acc = add_product(acc, aligned(low), aligned(up), row, col, 0, low.cols, BLOCK_RANK, PRECISION)
    if dropout is not None:
        acc = tl.where(is_kept(dropout, row, col), acc, 0.0)
    acc = add_product(acc, aligned(x), aligned(weight), row, col, 0, x.cols, BLOCK_K, PRECISION)
    store_matrix(aligned(out), row, col, add_bias(acc, bias_ptr, col, out.cols))


@triton.jit
def finish_lora_kernel(
    out: tl.tuple, partials_ptr: tl.tensor, parts: tl.tensor, low: tl.tuple, up: tl.tuple, bias_ptr: tl.tensor,
    dropout: tl.tuple, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The same, where split-K has left x @ weight as partial sums. Without any, cuBLAS is to add it afterwards."""
    row, col = grouped_tile(tl.program_id(0), out.rows, out.cols, BLOCK, BLOCK)
    acc = add_product(tl.zeros([BLOCK, BLOCK], tl.float32), low, up, row, col, 0, low.cols, 16, PRECISION)
    if dropout is not None:
        acc = tl.where(is_kept(dropout, row, col), acc, 0.0)
    if partials_ptr is not None:
        inside = (row < out.rows) & (col < out.cols)
        for part in tl.range(parts, num_stages=4):
            acc += tl.load(partials_ptr + (part * out.rows + row) * out.cols + col, inside)
    store_matrix(aligned(out), row, col, add_bias(acc, bias_ptr, col, out.cols))


@triton.jit
def thin_product(
    program: tl.tensor, out: tl.tuple, part_stride: tl.tensor, wide: tl.tuple, thin: tl.tuple,
    factor: tl.tensor, dropout: tl.tuple, span: tl.tensor, TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of factor * mask(wide) @ thin, over one part of split-K. It waits on loading `wide`."""
    part, row, rank = split_k_tile(program, out.rows, out.cols, BLOCK_M, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(part * span, tl.minimum((part + 1) * span, wide.cols), BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        tile = load_matrix(aligned(wide), row, k[None, :])
        if dropout is not None:  # The mask belongs to x, so it turns over when x does.
            kept = is_kept(dropout, k[None, :], row) if TRANSPOSED else is_kept(dropout, row, k[None, :])
            tile = tl.where(kept, tile, 0.0)
        acc = add_dot(acc, tile, load_matrix(aligned(thin), k[:, None], rank), PRECISION)
    out_ptr = out.ptr + part * part_stride + row * out.row_stride + rank * out.col_stride
    tl.store(out_ptr, factor * acc, (row < out.rows) & (rank < out.cols))


@triton.jit
def low_rank_kernel(
    out: tl.tuple, part_stride: tl.tensor, wide: tl.tuple, thin: tl.tuple,
    factor: tl.tensor, dropout: tl.tuple, span: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """`low`, or its gradient."""
    thin_product(
        tl.program_id(0), out, part_stride, wide, thin, factor, dropout, span,
        False, BLOCK_M, BLOCK_N, BLOCK_K, PRECISION,
    )  # fmt: skip


@triton.jit
def adapter_gradients_kernel(
    grad_a_t: tl.tuple, x_t: tl.tuple, grad_low: tl.tuple, grad_b: tl.tuple, grad_out_t: tl.tuple, low: tl.tuple,
    part_stride: tl.tensor, dropout: tl.tuple, a_programs: tl.tensor, span: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The two gradients share no data, only a launch: A's hashing then overlaps with B's loads."""
    if tl.program_id(0) < a_programs:
        thin_product(
            tl.program_id(0), grad_a_t, part_stride, x_t, grad_low, 1.0, dropout, span,
            True, BLOCK_M, BLOCK_N, BLOCK_K, PRECISION,
        )  # fmt: skip
    else:
        thin_product(
            tl.program_id(0) - a_programs, grad_b, part_stride, grad_out_t, low, 1.0, None, span,
            True, BLOCK_M, BLOCK_N, BLOCK_K, PRECISION,
        )  # fmt: skip


# ---- Launchers ----


def _adapted_layer_(
    out: Tensor, low: Tensor | None, x: Tensor, weight: Tensor, down: Tensor, up: Tensor, bias: Tensor | None,
    factor: float, x_dropout: Dropout | None, out_dropout: Dropout | None,
) -> None:  # fmt: skip
    """low = factor * mask(x) @ down, and out = mask(low @ up) + x @ weight + bias. Both passes have this form."""
    (M, N), rank = out.shape, len(up)
    x, weight = pack_operands(x, weight, M, N)
    gemm = gemm_of(x, weight, M, N)
    down = pack_operand(down.T, gemm, is_left=False).T
    if is_small_lora(gemm, rank, masked=(x_dropout or out_dropout) is not None):
        tiling = small_lora_tiling(gemm, rank)
        down = down.to(x.dtype)  # Rounding it in every program would take longer.
        small_lora_(out, low, x, weight, down, up, bias, factor, x_dropout, out_dropout, tiling)
        return
    low = x.new_empty(M, rank) if low is None else low
    _low_rank_(low, x, down, factor, x_dropout)
    gemm = gemm._replace(tma=suits_tma(gemm, x, weight, out))
    tiling = adapted_tiling(gemm, rank, masked=out_dropout is not None)
    adapter = as_operand(low), as_operand(up), bias, out_dropout
    if cublas_pays(gemm, tiling) and is_unpadded(x, weight, out):
        launch(
            finish_lora_kernel, cdiv(M, 64) * cdiv(N, 64), as_operand(out), None, 0, *adapter,
            BLOCK=64, PRECISION=gemm.precision,
        )  # fmt: skip
        out.addmm_(compact(x), compact(weight))
    elif tiling.parts > 1:
        launch(
            finish_lora_kernel, cdiv(M, 32) * cdiv(N, 32), as_operand(out), partial_products(x, weight, gemm, tiling),
            tiling.parts, *adapter, BLOCK=32, PRECISION=gemm.precision,
        )  # fmt: skip
    elif gemm.tma:
        tma_adapted_matmul_(out, x, weight, low, up, bias, out_dropout, tiling)
    else:
        launch(
            adapted_matmul_kernel, tiling.programs, *map(as_operand, (out, x, weight)), *adapter,
            BLOCK_RANK=dot_side(rank, min(tiling.k, 32)), **tiling.constants,
        )  # fmt: skip


def _low_rank_(low: Tensor, wide: Tensor, thin: Tensor, factor: float, dropout: Dropout | None) -> None:
    gemm = gemm_of(wide, wide, *low.shape)  # Only the wide operand's layout matters.
    tiling = (few_tokens_tiling(gemm) if wide.stride(1) == 1 and dropout is None else None) or thin_tiling(
        gemm
    )
    partials = new_partials(low, tiling.parts)
    first_part = partials.view(tiling.parts, *low.shape)[0]
    launch(
        low_rank_kernel, tiling.programs, as_matrix(first_part), low.numel(), as_operand(wide), as_operand(thin),
        factor, dropout, tiling.span, **tiling.constants,
    )  # fmt: skip
    add_partials(low, partials)


def _adapter_gradients_(
    grads: Tensor, x: Tensor, grad_low: Tensor, grad_out: Tensor, low: Tensor, dropout: Dropout | None
) -> None:
    """The gradients of A and B, flat and end to end. Their K is the number of tokens."""
    rank, inputs, outputs = low.shape[1], x.shape[1], grad_out.shape[1]
    tiling = adapter_gradients_tiling(gemm_of(x.T, grad_out.T, inputs + outputs, rank), dropout is not None)
    a_programs, b_programs = (
        cdiv(width, tiling.m) * cdiv(rank, tiling.n) * tiling.parts for width in (inputs, outputs)
    )
    partials = new_partials(grads, tiling.parts)
    grad_a, grad_b = _split_adapter(partials.flatten()[: len(grads)], rank, inputs, outputs)
    launch(
        adapter_gradients_kernel, a_programs + b_programs, as_matrix(grad_a.T), as_operand(x.T), as_operand(grad_low),
        as_matrix(grad_b), as_operand(grad_out.T), as_operand(low), len(grads), dropout, a_programs, tiling.span,
        **tiling.constants,
    )  # fmt: skip
    add_partials(grads, partials)


def _split_adapter(grads: Tensor, rank: int, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    grad_a, grad_b = grads.split_with_sizes((rank * inputs, outputs * rank))
    return grad_a.view(rank, inputs), grad_b.view(outputs, rank)


def _forward_outputs(
    keep_low: bool, x: Tensor, weight: Tensor, _: Any, lora_a: Tensor, *__: Any
) -> tuple[Tensor, Tensor]:
    low = x.new_empty(x.shape[:-1].numel() if keep_low else 0, lora_a.shape[0])
    return x.new_empty(*x.shape[:-1], weight.shape[0]), low


@opaque(_forward_outputs)
def _forward(
    keep_low: bool, x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor,
    seed: Tensor | None, scale: float, dropout_p: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, low = _forward_outputs(keep_low, x, weight, bias, lora_a)
    _adapted_layer_(
        flatten_rows(out), low if keep_low else None, flatten_rows(x), weight.T, lora_a.T, lora_b.T,
        None if bias is None else bias.contiguous(), scale * dropout_gain(dropout_p), as_dropout(seed, dropout_p), None,
    )  # fmt: skip
    return out, low


def _backward_outputs(
    needs_x: bool, needs_adapter: bool, x: Tensor, lora_a: Tensor, lora_b: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    size = lora_a.numel() + lora_b.numel() if needs_adapter else 0
    return x.new_empty(x.shape if needs_x else 0), x.new_empty(size, dtype=promoted_dtype(lora_a, lora_b))


@opaque(_backward_outputs)
def _backward(
    needs_x: bool, needs_adapter: bool, x: Tensor, lora_a: Tensor, lora_b: Tensor, weight: Tensor,
    low: Tensor, grad_out: Tensor, seed: Tensor | None, scale: float, dropout_p: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of x, and those of A and B end to end. What is not needed is empty."""
    grad_x, grads = _backward_outputs(needs_x, needs_adapter, x, lora_a, lora_b)
    grad_out, grad_low = flatten_rows(grad_out), low.new_empty(low.shape)
    factor, dropout = scale * dropout_gain(dropout_p), as_dropout(seed, dropout_p)
    if needs_x:
        _adapted_layer_(
            flatten_rows(grad_x), grad_low, grad_out, weight, lora_b, lora_a, None, factor, None, dropout
        )
    else:
        _low_rank_(grad_low, grad_out, lora_b, factor, None)
    if needs_adapter:
        _adapter_gradients_(grads, flatten_rows(x), grad_low, grad_out, low, dropout)
    return grad_x, grads


# ---- Autograd ----


class LoraLinear(FusedFunction):
    """The launchers flatten the leading dimensions. Done out here, each view would be a node for autograd to run."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor,
        seed: Tensor | None, scale: float, dropout_p: float,
    ) -> Tensor:  # fmt: skip
        out, low = _forward(True, x, weight, bias, lora_a, lora_b, seed, scale, dropout_p)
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
        grad_a = grad_b = None
        if needs_a or needs_b:
            grad_a, grad_b = _split_adapter(grads, lora_a.shape[0], x.shape[-1], weight.shape[0])
        return (
            grad_x if needs_x else None,
            product(flatten_rows(grad_out).T, flatten_rows(x)) if needs_weight else None,  # W is frozen as a rule.
            flatten_rows(grad_out).sum(0) if needs_bias else None,
            grad_a if needs_a else None,
            grad_b if needs_b else None,
            None, None, None,
        )  # fmt: skip


def check_adapter(x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor) -> None:
    check_tensors(x=x, lora_a=lora_a, lora_b=lora_b)
    if lora_a.ndim != 2 or lora_a.shape[1] != x.shape[-1]:
        raise ValueError(
            f"lora_a must be a matrix with {x.shape[-1]} columns, got shape {list(lora_a.shape)}"
        )
    if not 1 <= lora_a.shape[0] <= MAX_RANK:
        raise ValueError(f"lora_a must have a rank from 1 to {MAX_RANK}, got {lora_a.shape[0]}")
    check_shape("lora_b", lora_b, (weight.shape[0], lora_a.shape[0]))


@planned
def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor,
    *, scale: float, dropout_p: float = 0.0,
) -> Tensor:  # fmt: skip
    """`x Wᵀ + bias + scale * dropout(x) Aᵀ Bᵀ`, for a rank from 1 to 256. A and B may be float32 when x is not."""
    check_layer(x, weight, bias)
    check_adapter(x, weight, lora_a, lora_b)
    scale, dropout_p = check_number("scale", scale), check_dropout(dropout_p)

    tensors = cast_operands(x, weight=weight, bias=bias)
    for name, matrix in ("lora_a", lora_a), ("lora_b", lora_b):  # The kernels round float32 as they load it.
        is_ready = matrix.dtype in (torch.float32, tensors[0].dtype)
        tensors.append(matrix if is_ready else matrix.to(matmul_dtype(x, **{name: matrix})))
    arguments: list[Any] = [*tensors, draw_seed(dropout_p, x.device), scale, dropout_p]
    return record(LoraLinear, *arguments) if needs_grad(*tensors) else _forward(False, *arguments)[0]
