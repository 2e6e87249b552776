"""out = [dense, the dot product of every two of (dense, table[hash(ids)]), zeros]

`dense` is [..., D] and `ids` is [..., F], for D up to 64 and F up to 63. The F tables lie end to end in `table`, and
an id's row in its own table is (id + 1) % cardinality. A program hashes, gathers and multiplies for one sample. The
table's gradient is never sparse.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.checks import (
    backward_inputs,
    contiguous,
    expect_between,
    expect_floats,
    expect_integers,
    expect_one_of,
    expect_shape,
)
from lecture_code.export.simple.parts.pairs import store_pairs, through_pairs
from lecture_code.export.simple.parts.sizes import padded


@triton.jit
def gather_vectors(
    inputs: tl.tuple, tables: tl.tensor, dim: tl.tensor, COUNT: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """This sample's vectors, their offsets in the table, and which have one. Vector 0 is the dense one."""
    dense_ptr, table_ptr, ids_ptr, sizes_ptr, offsets_ptr = inputs
    sample, table, col = tl.program_id(0), tl.arange(0, COUNT)[:, None] - 1, tl.arange(0, DIM)[None, :]
    real = (table >= 0) & (table < tables)
    size = tl.load(sizes_ptr + table, real, other=1)
    row = (tl.load(ids_ptr + sample * tables + table, real, other=0) + 1) % size
    row = tl.where(row < 0, row + size, row) + tl.load(
        offsets_ptr + table, real, other=0
    )  # Triton's % is C's.
    at, mask = row * dim + col, real & (col < dim)
    own = tl.load(dense_ptr + sample * dim + col, col < dim, other=0.0)
    return tl.where(table == -1, own, tl.load(table_ptr + at, mask, other=0.0)), at, mask


@triton.jit
def embedding_interaction_kernel(
    out_ptr: tl.tensor, inputs: tl.tuple, tables: tl.tensor, dim: tl.tensor, width: tl.tensor,
    COUNT: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    sample, col = tl.program_id(0), tl.arange(0, DIM)
    vectors, _, _ = gather_vectors(inputs, tables, dim, COUNT, DIM)
    tl.store(out_ptr + sample * width + col, tl.load(inputs[0] + sample * dim + col, col < dim), col < dim)
    store_pairs(out_ptr + sample * width + dim, vectors, tables + 1)


@triton.jit
def embedding_interaction_backward_kernel(
    grad_dense_ptr: tl.tensor, grad_table_ptr: tl.tensor, grad_out_ptr: tl.tensor, inputs: tl.tuple, tables: tl.tensor,
    dim: tl.tensor, width: tl.tensor, COUNT: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    sample, col = tl.program_id(0), tl.arange(0, DIM)
    vectors, at, mask = gather_vectors(inputs, tables, dim, COUNT, DIM)
    grad = through_pairs(grad_out_ptr + sample * width + dim, vectors, tables + 1)
    tl.atomic_add(grad_table_ptr + at, grad, mask, sem="relaxed")  # Other samples may have the same rows.
    grad_dense = tl.sum(tl.where(tl.arange(0, COUNT)[:, None] == 0, grad, 0.0), axis=0)
    grad_dense += tl.load(grad_out_ptr + sample * width + col, col < dim)  # It is in the output itself, too.
    tl.store(grad_dense_ptr + sample * dim + col, grad_dense, col < dim)


class EmbeddingInteractionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, width: int, *inputs: Tensor) -> Tensor:
        x, _, ids, _, _ = inputs
        out, tables, dim = x.new_zeros(*x.shape[:-1], width), ids.shape[-1], x.shape[-1]
        embedding_interaction_kernel[(x.numel() // dim,)](
            out, inputs, tables, dim, width, COUNT=padded(tables + 1), DIM=padded(dim)
        )
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad_out, *inputs = backward_inputs(ctx, grad_out)
        x, table, ids, _, _ = inputs
        grad_dense = torch.empty_like(x)
        grad_table = torch.zeros_like(table, dtype=torch.float32)  # Autograd rounds it.
        tables, dim, width = ids.shape[-1], x.shape[-1], grad_out.shape[-1]
        embedding_interaction_backward_kernel[(x.numel() // dim,)](
            grad_dense, grad_table, grad_out, tuple(inputs), tables, dim, width,
            COUNT=padded(tables + 1), DIM=padded(dim),
        )  # fmt: skip
        return None, grad_dense, grad_table, None, None, None


@torch.compiler.disable
def embedding_interaction(
    dense: Tensor, table: Tensor, ids: Tensor, cardinalities: Sequence[int],
    *, pad_to: int = 1, sparse_gradient: bool = False,
) -> Tensor:  # fmt: skip
    expect_floats(dense=dense, table=table)
    if not all(isinstance(size, int) and size > 0 for size in cardinalities):
        raise ValueError(f"cardinalities must be Python integers of at least 1, got {cardinalities}")
    tables, dim = len(cardinalities), dense.shape[-1]
    expect_between("the number of cardinalities", tables, 1, 63)
    expect_between("the width of dense", dim, 1, 64)
    expect_shape("table", table, [sum(cardinalities), dim])
    expect_integers("ids", ids, dense)
    expect_shape("ids", ids, [*dense.shape[:-1], tables])
    expect_between("pad_to", pad_to, 1, 64)
    expect_one_of("sparse_gradient", sparse_gradient, False)
    width = triton.cdiv(dim + tables * (tables + 1) // 2, pad_to) * pad_to
    expect_between("the result's number of elements", dense.numel() // dim * width, 1, 2**30)
    sizes = torch.tensor(cardinalities, device=dense.device)
    return EmbeddingInteractionFunction.apply(
        width, *contiguous(dense, table, ids.long(), sizes, sizes.cumsum(0) - sizes)
    )
