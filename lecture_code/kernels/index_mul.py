"""out = table[index] * other

`table` is [entries, cols], `index` is [...], and `other` and `out` are [..., cols]. A row may have any shape.

Counted in tensors the size of `out`, eager PyTorch's forward pass reads 3 and writes 2, and its backward pass reads 5,
writes 2 and scatters 1. Ours read 2 and write 1, and then read 3, write 1 and scatter 1. One read in each pass is of
the table's rows, which the cache serves if the table is small.

The gradient of a gather is a scatter, and that of a scatter is a gather. So the two kernels here are each other's
backward pass, and the operation can be differentiated any number of times.
"""

import warnings
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.indices import WITH_ASSERTIONS, check_indices, check_range_on_cpu
from lecture_code.kernels.parts.matmul import as_matrix, load_matrix
from lecture_code.kernels.parts.tiling import Tile, tile_for
from lecture_code.kernels.support import (
    check_shape,
    check_tensors,
    flatten_rows,
    launch,
    promoted_dtype,
    tile_indices,
)


def index_mul_reference(table: Tensor, other: Tensor, index: Tensor) -> Tensor:
    return table[index] * other


# ---- Kernels ----


@triton.jit
def load_entry(index_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """The table's row for each of ours. A bad index becomes `entries`, which every mask leaves out."""
    index = tl.load(index_ptr + row, row < rows, other=entries)
    entry = tl.where(index < 0, index + entries, index)  # As in PyTorch, -1 is the last.
    return tl.where((entry >= 0) & (entry < entries), entry, entries)


@triton.jit
def load_once(matrix: tl.tuple, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    """The cache is told to drop these elements first, which leaves it to the table and its gradient."""
    ptr = matrix.ptr + row * matrix.row_stride + col * matrix.col_stride
    return tl.load(ptr, (row < matrix.rows) & (col < matrix.cols), eviction_policy="evict_first").to(
        tl.float32
    )


@triton.jit
def store_once(matrix: tl.tuple, row: tl.tensor, col: tl.tensor, tile: tl.tensor) -> None:
    ptr = matrix.ptr + row * matrix.row_stride + col * matrix.col_stride
    tl.store(ptr, tile, (row < matrix.rows) & (col < matrix.cols), eviction_policy="evict_first")


@triton.jit
def gather_mul_kernel(
    out: tl.tuple, table: tl.tuple, other: tl.tuple, index_ptr: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tile_indices(out.cols, BLOCK_ROWS, BLOCK_COLS)
    entry = load_entry(index_ptr, row, out.rows, table.rows)
    product = load_once(other, row, col) * load_matrix(table, entry, col).to(tl.float32)
    store_once(out, row, col, product)
    tl.device_assert((entry < table.rows) | (row >= out.rows), "index must be rows of table")


@triton.jit
def scatter_mul_kernel(
    sums: tl.tuple, grad: tl.tuple, other: tl.tuple, index_ptr: tl.tensor, grad_other: tl.tuple, table: tl.tuple,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """sums[index] += grad * other. While it has `grad` at hand, it can write grad_other = grad * table[index] too."""
    row, col = tile_indices(grad.cols, BLOCK_ROWS, BLOCK_COLS)
    entry = load_entry(index_ptr, row, grad.rows, sums.rows)
    incoming = load_once(grad, row, col)
    product = incoming * load_once(other, row, col)
    if grad_other is not None:
        store_once(grad_other, row, col, incoming * load_matrix(table, entry, col).to(tl.float32))
    # Other lanes and other programs may have the same entry. Nothing here reads the sums, so no order is needed.
    inside = (entry < sums.rows) & (col < sums.cols)
    tl.atomic_add(sums.ptr + entry * sums.row_stride + col, product, inside, sem="relaxed")


# ---- Formulas, for higher derivatives ----


def _scatter_formula(
    grad: Tensor, other: Tensor, index: Tensor, entries: int, table: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    zeros = torch.zeros(entries, grad.shape[-1], dtype=torch.float32, device=grad.device)
    sums = zeros.index_add(0, index.flatten() % max(entries, 1), flatten_rows(grad.float() * other))
    return sums, None if table is None else (table[index] * grad).to(other.dtype)


# ---- Launchers ----


def _index_tiles(other: Tensor) -> Tile:
    return tile_for(other, other.shape[:-1].numel(), other.shape[-1], elements=2048, max_cols=256)


def _gather_output(table: Tensor, other: Tensor, *_: Any) -> Tensor:
    return other.new_empty(other.shape, dtype=promoted_dtype(table, other))


@opaque(_gather_output, formula=index_mul_reference)
def _gather(table: Tensor, other: Tensor, index: Tensor) -> Tensor:
    check_range_on_cpu("index", index, len(table), lowest=-len(table))
    out, tile = _gather_output(table, other), _index_tiles(other)
    launch(
        gather_mul_kernel, tile.programs, as_matrix(flatten_rows(out)), as_matrix(table),
        as_matrix(flatten_rows(other)), index.contiguous(),
        BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, **WITH_ASSERTIONS,
    )  # fmt: skip
    return out


def _must_repeat_exactly(tensor: Tensor) -> bool:
    """Whether `torch.use_deterministic_algorithms` forbids atomics, whose order differs from run to run on a GPU."""
    if not torch.are_deterministic_algorithms_enabled():
        return False
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    if warn_only and tensor.is_cuda:
        warnings.warn("index_mul's backward pass is not deterministic with warn_only=True", stacklevel=2)
    return not warn_only


def _scatter_outputs(
    grad: Tensor, other: Tensor, index: Tensor, entries: int, table: Tensor | None
) -> tuple[Tensor, Tensor]:
    # In 16 bits, a common index's sum would soon be too large to notice one more term.
    sums = grad.new_zeros((entries, grad.shape[-1]), dtype=torch.float32)
    return sums, other.new_empty(0 if table is None else other.shape)


@opaque(_scatter_outputs, formula=_scatter_formula)
def _scatter(
    grad: Tensor, other: Tensor, index: Tensor, entries: int, table: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The table's gradient in float32, and, if the table is given, the gradient of `other`."""
    sums, grad_other = _scatter_outputs(grad, other, index, entries, table)
    if _must_repeat_exactly(grad):  # PyTorch then sorts the indices, and adds in that order.
        sums.index_put_((index,), grad.float() * other, accumulate=True)
        return sums, grad_other if table is None else _gather(table, grad, index).to(other.dtype)
    tile = _index_tiles(other)
    launch(
        scatter_mul_kernel, tile.programs, as_matrix(sums), as_matrix(flatten_rows(grad)),
        as_matrix(flatten_rows(other)), index.contiguous(),
        None if table is None else as_matrix(flatten_rows(grad_other)), as_matrix(table),
        BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols,
    )  # fmt: skip
    return sums, grad_other


# ---- Autograd ----


class GatherMul(FusedFunction):
    @staticmethod
    def forward(ctx: Any, table: Tensor, other: Tensor, index: Tensor) -> Tensor:
        wants_table, wants_other, _ = ctx.needs_input_grad
        ctx.save_for_backward(table if wants_other else None, other if wants_table else None, index)
        ctx.entries, ctx.dtypes = len(table), (table.dtype, other.dtype)
        return _gather(table, other, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, other, index = ctx.saved_tensors  # Each is there only if the other one wants a gradient.
        grad_table = grad_other = None
        if table is not None and other is not None and not needs_grad(grad, table, other):
            sums, grad_other = _scatter(grad, other, index, ctx.entries, table)
            return sums.to(table.dtype), grad_other, None
        # One gradient is wanted, or autograd is recording this pass for a second derivative.
        if other is not None:
            grad_table = _scatter_mul(grad, other, index, ctx.entries).to(ctx.dtypes[0])
        if table is not None:
            grad_other = _gather_mul(table, grad, index).to(ctx.dtypes[1])
        return grad_table, grad_other, None


class ScatterMul(FusedFunction):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, index: Tensor, entries: int) -> Tensor:
        ctx.save_for_backward(a, b, index)
        return _scatter(a, b, index, entries, None)[0]

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor | None, ...]:
        a, b, index = ctx.saved_tensors
        grad_a = _gather_mul(grad_sums, b, index).to(a.dtype) if ctx.needs_input_grad[0] else None
        grad_b = _gather_mul(grad_sums, a, index).to(b.dtype) if ctx.needs_input_grad[1] else None
        return grad_a, grad_b, None, None


def _gather_mul(table: Tensor, other: Tensor, index: Tensor) -> Tensor:
    return (
        record(GatherMul, table, other, index) if needs_grad(table, other) else _gather(table, other, index)
    )


def _scatter_mul(a: Tensor, b: Tensor, index: Tensor, entries: int) -> Tensor:
    if needs_grad(a, b):
        return record(ScatterMul, a, b, index, entries)
    return _scatter(a, b, index, entries, None)[0]


@planned
def index_mul(table: Tensor, other: Tensor, index: Tensor) -> Tensor:
    """`table[index] * other`, where `other` has the shape of `table[index]`."""
    check_tensors(table=table, other=other)
    check_indices("index", index, table.device)
    if table.ndim == 0:
        raise ValueError("table must have at least one dimension, got a scalar")
    check_shape("other", other, (*index.shape, *table.shape[1:]))
    if index.numel() and not len(table):
        raise IndexError(f"index must be empty, since table has no rows, got shape {list(index.shape)}")
    if table.ndim == 2:
        return _gather_mul(table, other, index)
    cols = table.shape[1:].numel()
    return _gather_mul(table.reshape(len(table), cols), other.reshape(*index.shape, cols), index).view(
        other.shape
    )
