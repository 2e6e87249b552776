"""out = [dense, the dot product of every two of (dense, table[hash(ids)]), zeros]

`dense` is [..., D] and `ids` is [..., F]. The F tables lie end to end in `table`, and an id's row in its own table
is `(id + 1) % cardinality`. This is all of DLRM between its two MLPs.

Eager PyTorch hashes in three kernels, gathers, joins, multiplies, picks the triangle and joins again: with 26
tables of 16 float32 numbers, about 18 KB for each sample. One kernel reads the ids and the rows and writes the
output, 3.4 KB. For training it also keeps the vectors that it gathered.

There are two ways back. Autograd gives the table an ordinary gradient, for any optimiser.
`embedding_interaction_sgd_` updates the rows in place, and makes no gradient of the table at all.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.matmul import as_matrix, load_matrix, matmul_dtype, store_matrix
from lecture_code.kernels.parts.pairs import (
    MAX_VECTORS,
    as_vectors,
    locate_vectors,
    pair_tiling,
    pairs_backward,
    samples_and_vectors,
    store_pairs,
    vector_gradients,
)
from lecture_code.kernels.support import (
    cdiv,
    check_number,
    check_shape,
    check_tensors,
    flatten_rows,
    launch,
    next_power_of_2,
)

MAX_PADDING = 64
# Under a mean loss, one sample's update shrinks as the batch grows. Added to a weight by itself, it is rounded away.
HUGE_BATCH, SMALL_TABLE = 4096, 16_384
SPREAD = 1024  # Atomics on one address queue up, so a tiny table's sums are kept in copies, of this many rows in all.


def embedding_interaction_reference(
    dense: Tensor, table: Tensor, ids: Tensor, cardinalities: Sequence[int],
    *, pad_to: int = 1, sparse_gradient: bool = False,
) -> Tensor:  # fmt: skip
    rows = _hashed_rows(ids, list(cardinalities))
    # On a GPU, an embedding's backward pass reads outside a table that has no columns.
    embedded = F.embedding(rows, table, sparse=sparse_gradient) if table.shape[1] else table[rows]
    vectors = torch.cat([dense.unsqueeze(-2), embedded.to(dense.dtype)], dim=-2)
    first, second = torch.tril_indices(vectors.shape[-2], vectors.shape[-2], -1, device=dense.device)
    dots = (vectors @ vectors.mT)[..., first, second]
    out = torch.cat([dense.to(dots.dtype), dots], dim=-1)
    return F.pad(out, (0, -out.shape[-1] % pad_to))


# ---- Kernels ----
#
# Vector 0 of a sample is its dense vector, and vector v comes from table v - 1. A model fixes the number and
# the length of the vectors, so they are constants: loops of one step then vanish, and take no registers.


class Hashing(NamedTuple):
    ids: Any
    samples: Any
    tables: Any
    sample_stride: Any
    table_stride: Any
    cardinalities: Any
    offsets: Any


@triton.jit
def hash_ids(hashing: tl.tuple, sample: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """Each vector's row in its own table, which lies inside it whatever the id is, and which vectors have one."""
    feature = vector.to(tl.int64) - 1
    present = (sample < hashing.samples) & (feature >= 0) & (feature < hashing.tables)
    size = of_table(hashing.cardinalities, hashing, vector)
    ids = tl.load(
        hashing.ids + sample * hashing.sample_stride + feature * hashing.table_stride, present, other=0
    )
    row = (ids + 1) % size
    return tl.where(row < 0, row + size, row), present  # Triton's % keeps the sign of the id, as C's does.


@triton.jit
def of_table(values_ptr: tl.tensor, hashing: tl.tuple, vector: tl.tensor) -> tl.tensor:
    return tl.load(values_ptr + vector - 1, (vector > 0) & (vector <= hashing.tables), other=1)


@triton.jit
def locate_rows(table: tl.tuple, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    return table.ptr + row * table.row_stride + col.to(tl.int64) * table.col_stride


@triton.jit
def gather(
    dense: tl.tuple, table: tl.tuple, hashing: tl.tuple, sample: tl.tensor, vector: tl.tensor, col: tl.tensor
) -> tl.tensor:
    row, present = hash_ids(hashing, sample, vector)
    ptr, mask = (
        locate_rows(table, of_table(hashing.offsets, hashing, vector) + row, col),
        present & (col < table.cols),
    )
    own = load_matrix(dense, sample, col)
    return tl.where(vector == 0, own, tl.load(ptr, mask, other=0.0).to(own.dtype))


@triton.jit
def embedding_interaction_kernel(
    dense: tl.tuple, table: tl.tuple, hashing: tl.tuple,
    out_dense: tl.tuple, out_pairs: tl.tuple, out_padding: tl.tuple, kept: tl.tuple,
    COUNT: tl.constexpr, DIM: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr, BLOCK_VECTORS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    sample, top = samples_and_vectors(COUNT, BLOCK_SAMPLES, BLOCK_VECTORS)
    first = top + tl.arange(0, BLOCK_VECTORS)[None, :, None]
    for left in range(0, top + 1, BLOCK_VECTORS):
        second = left + tl.arange(0, BLOCK_VECTORS)
        dots = tl.zeros([BLOCK_SAMPLES, BLOCK_VECTORS, BLOCK_VECTORS], tl.float32)
        for start in range(0, DIM, BLOCK_DIM):
            col = start + tl.arange(0, BLOCK_DIM)[None, None, :]
            a = gather(dense, table, hashing, sample, first, col)
            b = (
                a
                if COUNT <= BLOCK_VECTORS
                else gather(dense, table, hashing, sample, second[None, :, None], col)
            )
            dots = tl.dot(a, tl.permute(b, (0, 2, 1)), dots, input_precision="ieee")
            if kept is not None:
                ptr, mask = locate_vectors(kept, sample, first, col)
                tl.store(ptr, a, mask & (left == 0))
            if top == 0:
                store_matrix(out_dense, sample, col, load_matrix(dense, sample, col))
        store_pairs(out_pairs, sample, first, second[None, None, :], dots)
    if top == 0:
        store_matrix(out_padding, sample, tl.arange(0, 64)[None, None, :], 0.0)


@triton.jit
def embedding_sgd_kernel(
    grad_dense: tl.tuple, table: tl.tuple, hashing: tl.tuple, sums: tl.tuple, sums_offsets_ptr: tl.tensor,
    copies_ptr: tl.tensor, grad_out: tl.tuple, grad_pairs: tl.tuple, kept: tl.tuple, learning_rate: tl.tensor,
    rate_ptr: tl.tensor, COUNT: tl.constexpr, DIM: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr, BLOCK_VECTORS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """It never reads the table. Another program may have updated a row already, so it uses the kept vectors."""
    if rate_ptr is not None:
        learning_rate = tl.load(rate_ptr)
    sample, top = samples_and_vectors(COUNT, BLOCK_SAMPLES, BLOCK_VECTORS)
    vector = top + tl.arange(0, BLOCK_VECTORS)[None, :, None]
    for start in range(0, DIM, BLOCK_DIM):
        col = start + tl.arange(0, BLOCK_DIM)[None, None, :]
        grad = vector_gradients(grad_pairs, kept, sample, top, col, COUNT, BLOCK_VECTORS)
        row, present = hash_ids(hashing, sample, vector)
        update, mask = -learning_rate * grad, present & (col < table.cols)
        # Many samples hit one row, so the update is atomic. Nothing waits on its order, so it is relaxed.
        # In a huge batch, the small tables' updates are added up beside the table first.
        if sums is not None:
            offset = of_table(sums_offsets_ptr, hashing, vector)
            copies = of_table(copies_ptr, hashing, vector)  # A power of two.
            place = offset + row * copies + (sample & (copies - 1))
            tl.atomic_add(locate_rows(sums, place, col), update, mask & (offset >= 0), sem="relaxed")
            mask &= offset < 0
        row += of_table(hashing.offsets, hashing, vector)
        tl.atomic_add(locate_rows(table, row, col), update, mask, sem="relaxed")
        if top == 0:  # The dense vector is in the pairs, and is also copied to the output.
            own = tl.sum(tl.where(vector == 0, grad, 0.0), axis=1, keep_dims=True)
            store_matrix(grad_dense, sample, col, own + load_matrix(grad_out, sample, col).to(tl.float32))


# ---- Launchers ----


@functools.cache  # For good: a CUDA graph may hold the address.
def _table_bounds(cardinalities: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    offsets = [0, *itertools.accumulate(cardinalities[:-1])]
    return torch.tensor(cardinalities, device=device), torch.tensor(offsets, device=device)


@functools.cache
def _small_tables(cardinalities: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    """Lay the small tables' sums end to end.

    Returns where each table's start (-1 if it is large), its number of copies, and each sum's row in the table.
    """
    offsets: list[int] = []
    rows: list[int] = []
    copies = [min(next_power_of_2(SPREAD // size), 32) for size in cardinalities]
    for size, end, count in zip(cardinalities, itertools.accumulate(cardinalities), copies, strict=True):
        offsets.append(len(rows) if size <= SMALL_TABLE else -1)
        if size <= SMALL_TABLE:
            rows += (row for row in range(end - size, end) for _ in range(count))
    return tuple(
        torch.tensor(numbers, dtype=torch.int64, device=device) for numbers in (offsets, copies, rows)
    )


@opaque(lambda ids, _: ids.new_empty(ids.shape))
def _hashed_rows(ids: Tensor, cardinalities: list[int]) -> Tensor:
    sizes, offsets = _table_bounds(tuple(cardinalities), ids.device)
    return (ids.contiguous() + 1) % sizes + offsets


def _hashing(ids: Tensor, cardinalities: list[int]) -> Hashing:
    return Hashing._make((*as_matrix(ids), *_table_bounds(tuple(cardinalities), ids.device)))


def _used_width(dim: int, tables: int) -> int:
    return dim + tables * (tables + 1) // 2


def _forward_outputs(
    dense: Tensor, table: Tensor, ids: Tensor, cardinalities: list[int], pad_to: int, keep: bool
) -> tuple[Tensor, Tensor]:
    (samples, dim), tables = dense.shape, len(cardinalities)
    out = dense.new_empty(samples, cdiv(_used_width(dim, tables), pad_to) * pad_to)
    return out, dense.new_empty(samples if keep else 0, tables + 1, dim)


@opaque(_forward_outputs)
def _forward(
    dense: Tensor, table: Tensor, ids: Tensor, cardinalities: list[int], pad_to: int, keep: bool
) -> tuple[Tensor, Tensor]:
    out, vectors = _forward_outputs(dense, table, ids, cardinalities, pad_to, keep)
    (samples, dim), count = dense.shape, len(cardinalities) + 1
    programs, blocks = pair_tiling(dense, samples, count, dim)
    used = _used_width(dim, count - 1)
    launch(
        embedding_interaction_kernel, programs, as_matrix(dense), as_matrix(table), _hashing(ids, cardinalities),
        *map(as_matrix, (out[:, :dim], out[:, dim:used], out[:, used:])), as_vectors(vectors if keep else None),
        COUNT=count, DIM=dim, **blocks, num_stages=1,
    )  # fmt: skip
    return out, vectors


def _sgd_output(_table: Tensor, _ids: Tensor, _cardinalities: list[int], vectors: Tensor, *_: Any) -> Tensor:
    return vectors.new_empty(vectors.shape[0], vectors.shape[2])


@opaque(_sgd_output, mutates=("table",))
def _sgd(
    table: Tensor, ids: Tensor, cardinalities: list[int], vectors: Tensor, grad_out: Tensor, learning_rate: float,
    rate: Tensor | None,
) -> Tensor:  # fmt: skip
    grad_dense, dim = _sgd_output(table, ids, cardinalities, vectors), table.shape[1]
    programs, blocks = pair_tiling(vectors, *vectors.shape)
    hashing, sums, offsets, copies = _hashing(ids, cardinalities), None, None, None
    if len(ids) >= HUGE_BATCH:
        offsets, copies, rows = _small_tables(tuple(cardinalities), table.device)
        sums = table.new_zeros(len(rows), dim)
    launch(
        embedding_sgd_kernel, programs, as_matrix(grad_dense), as_matrix(table), hashing, as_matrix(sums), offsets,
        copies, as_matrix(grad_out[:, :dim]), as_matrix(grad_out[:, dim : _used_width(dim, len(cardinalities))]),
        as_vectors(vectors), learning_rate, rate, COUNT=vectors.shape[1], DIM=vectors.shape[2],
        **blocks, num_stages=1,
    )  # fmt: skip
    if sums is not None:
        table.index_add_(0, rows, sums)
    torch.autograd.graph.increment_version(table)  # PyTorch cannot see what a kernel writes, so tell it.
    return grad_dense


# ---- Autograd ----


class EmbeddingInteraction(FusedFunction):
    """It returns the vectors too, so that autograd knows that the gradients depend on `dense` and `table`."""

    @staticmethod
    def forward(
        ctx: Any, dense: Tensor, table: Tensor, ids: Tensor, cardinalities: list[int], pad_to: int, sparse: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        out, vectors = _forward(dense, table, ids, cardinalities, pad_to, True)
        ctx.save_for_backward(ids, vectors)
        ctx.cardinalities, ctx.dtype, ctx.sparse = cardinalities, table.dtype, sparse
        ctx.set_materialize_grads(False)  # An unused output sends None, and not a tensor of zeros.
        return out, vectors

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_out is None:
            return (None,) * 6
        (ids, vectors), grad_table = ctx.saved_tensors, None
        dim = vectors.shape[2]
        grad = pairs_backward(grad_out[:, dim : _used_width(dim, ids.shape[1])], vectors)
        if ctx.needs_input_grad[1] and not dim:  # See the reference.
            grad_table = grad.new_empty(sum(ctx.cardinalities), 0, dtype=ctx.dtype)
        elif ctx.needs_input_grad[1]:  # What nn.Embedding's backward pass does.
            rows, table_rows = _hashed_rows(ids, ctx.cardinalities), sum(ctx.cardinalities)
            grad_table = torch.ops.aten.embedding_backward(
                grad[:, 1:].to(ctx.dtype), rows, table_rows, -1, False, ctx.sparse
            )
        return grad[:, 0] + grad_out[:, :dim], grad_table, None, None, None, None


def _check_lookup(
    table: Tensor, ids: Tensor, cardinalities: Sequence[int], leading: tuple[int, ...]
) -> list[int]:
    if not isinstance(cardinalities, (list, tuple)) or not all(isinstance(n, int) for n in cardinalities):
        raise TypeError("cardinalities must be a list or a tuple of Python integers")
    if not 0 < len(cardinalities) < MAX_VECTORS or min(cardinalities) < 1:
        raise ValueError(f"cardinalities must hold from 1 to {MAX_VECTORS - 1:,} sizes, each at least 1")
    if not isinstance(ids, Tensor) or ids.dtype != torch.int64 or ids.layout != torch.strided:
        raise TypeError(f"ids must be a dense int64 tensor, got {getattr(ids, 'dtype', type(ids).__name__)}")
    if ids.device != table.device:
        raise ValueError(f"ids must be on {table.device} like table, got {ids.device}")
    check_shape("ids", ids, (*leading, len(cardinalities)))
    return list(cardinalities)


def _forward_arguments(
    dense: Tensor, table: Tensor, ids: Tensor, cardinalities: Sequence[int], pad_to: int
) -> tuple[Tensor, Tensor, Tensor, list[int], int]:
    check_tensors(dense=dense, table=table)
    if dense.ndim == 0:
        raise ValueError("dense must have at least one dimension, got a scalar")
    sizes = _check_lookup(table, ids, cardinalities, dense.shape[:-1])
    check_shape("table", table, (sum(sizes), dense.shape[-1]))
    if not isinstance(pad_to, int) or not 1 <= pad_to <= MAX_PADDING:
        raise ValueError(f"pad_to must be an integer from 1 to {MAX_PADDING}, got {pad_to!r}")
    return flatten_rows(dense).to(matmul_dtype(dense)), table, flatten_rows(ids), sizes, pad_to


@planned
def embedding_interaction(
    dense: Tensor, table: Tensor, ids: Tensor, cardinalities: Sequence[int],
    *, pad_to: int = 1, sparse_gradient: bool = False,
) -> Tensor:  # fmt: skip
    """Hash, gather and interact. The rows are rounded to dense's dtype, and zeros pad to a multiple of `pad_to`."""
    arguments = _forward_arguments(dense, table, ids, cardinalities, pad_to)
    if needs_grad(dense, table):
        out, _ = record(EmbeddingInteraction, *arguments, sparse_gradient)
    else:
        out, _ = _forward(*arguments, False)
    return out.view(*dense.shape[:-1], out.shape[1])


def embedding_interaction_forward(
    dense: Tensor, table: Tensor, ids: Tensor, cardinalities: Sequence[int], *, pad_to: int = 1
) -> tuple[Tensor, Tensor]:
    """`embedding_interaction` outside autograd. Also returns the vectors that `embedding_interaction_sgd_` needs."""
    with torch.no_grad():
        out, vectors = _forward(*_forward_arguments(dense, table, ids, cardinalities, pad_to), True)
    return out.view(*dense.shape[:-1], out.shape[1]), vectors.view(*dense.shape[:-1], *vectors.shape[1:])


def embedding_interaction_sgd_(
    table: Tensor, ids: Tensor, cardinalities: Sequence[int], vectors: Tensor, grad_out: Tensor,
    *, learning_rate: float | Tensor,
) -> Tensor:  # fmt: skip
    """`table -= learning_rate * its gradient`, in place. Returns the gradient of `dense`.

    `vectors` comes from `embedding_interaction_forward`, and `grad_out` is the gradient of that call's output.
    A `learning_rate` that is a scalar tensor is read on the device, so it can change between a CUDA graph's replays.
    """
    check_tensors(table=table, vectors=vectors, grad_out=grad_out)
    if table.dtype != torch.float32:
        raise TypeError(
            f"table must be float32, since 16 bits would round most updates away, got {table.dtype}"
        )
    if grad_out.dtype != vectors.dtype:
        raise TypeError(f"grad_out must be {vectors.dtype} like vectors, got {grad_out.dtype}")
    if vectors.ndim < 2:
        raise ValueError(f"vectors must have shape [..., tables + 1, dim], got {list(vectors.shape)}")
    leading, dim = vectors.shape[:-2], vectors.shape[-1]
    sizes = _check_lookup(table, ids, cardinalities, leading)
    check_shape("vectors", vectors, (*leading, len(sizes) + 1, dim))
    check_shape("table", table, (sum(sizes), dim))
    if any(size > 1 and step == 0 for size, step in zip(table.shape, table.stride(), strict=True)):
        raise ValueError("table must not be an expanded tensor: its elements share the memory to be written")
    used = _used_width(dim, len(sizes))
    if (
        grad_out.ndim == 0
        or grad_out.shape[:-1] != leading
        or not used <= grad_out.shape[-1] < used + MAX_PADDING
    ):
        raise ValueError(
            f"grad_out must have shape {[*leading, used]}, or be padded, got {list(grad_out.shape)}"
        )
    rates: tuple[float, Tensor | None]
    if isinstance(learning_rate, Tensor):
        check_tensors(table=table, learning_rate=learning_rate)
        check_shape("learning_rate", learning_rate, ())
        rates = 0.0, learning_rate.float()
    else:
        rates = check_number("learning_rate", learning_rate), None
    flat = vectors.reshape(leading.numel(), len(sizes) + 1, dim)
    with torch.no_grad():
        return _sgd(table, flatten_rows(ids), sizes, flat, flatten_rows(grad_out), *rates).view(*leading, dim)
