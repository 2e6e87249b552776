"""out = table[index] * other

A row has up to 1,024 numbers, and a program takes 8 rows. The gradient of a gather is a scatter, which needs atomics.
"""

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
    expect_shape,
)


@triton.jit
def locate(
    index_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    """This program's offsets in the tall tensors and in the table, and their mask."""
    row, col = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    entry = tl.load(index_ptr + row, row < rows, other=0)
    return row * cols + col, entry * cols + col, (row < rows) & (col < cols)


@triton.jit
def gather_kernel(
    out_ptr: tl.tensor, table_ptr: tl.tensor, other_ptr: tl.tensor, index_ptr: tl.tensor, rows: tl.tensor,
    cols: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    mine, in_table, mask = locate(index_ptr, rows, cols, ROWS, COLS)
    tl.store(out_ptr + mine, tl.load(table_ptr + in_table, mask) * tl.load(other_ptr + mine, mask), mask)


@triton.jit
def scatter_kernel(
    grad_table_ptr: tl.tensor, grad_other_ptr: tl.tensor, grad_out_ptr: tl.tensor, table_ptr: tl.tensor,
    other_ptr: tl.tensor, index_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor, ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:  # fmt: skip
    mine, in_table, mask = locate(index_ptr, rows, cols, ROWS, COLS)
    grad_out = tl.load(grad_out_ptr + mine, mask).to(tl.float32)
    tl.store(grad_other_ptr + mine, grad_out * tl.load(table_ptr + in_table, mask), mask)
    tl.atomic_add(grad_table_ptr + in_table, grad_out * tl.load(other_ptr + mine, mask), mask, sem="relaxed")


class IndexMulFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, other: Tensor, index: Tensor) -> Tensor:
        out, rows, cols = torch.empty_like(other), index.numel(), table[0].numel()
        gather_kernel[(triton.cdiv(rows, 8),)](
            out, table, other, index, rows, cols, ROWS=8, COLS=triton.next_power_of_2(cols)
        )
        ctx.save_for_backward(table, other, index)
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad_out, table, other, index = backward_inputs(ctx, grad_out)
        grad_table = torch.zeros_like(table, dtype=torch.float32)  # Autograd rounds it.
        grad_other = torch.empty_like(other)
        rows, cols = index.numel(), table[0].numel()
        scatter_kernel[(triton.cdiv(rows, 8),)](
            grad_table, grad_other, grad_out, table, other, index, rows, cols,
            ROWS=8, COLS=triton.next_power_of_2(cols),
        )  # fmt: skip
        return grad_table, grad_other, None


@torch.compiler.disable
def index_mul(table: Tensor, other: Tensor, index: Tensor) -> Tensor:
    expect_floats(table=table, other=other)
    expect_integers("index", index, table, -len(table), len(table) - 1)
    expect_shape("other", other, [*index.shape, *table.shape[1:]])
    expect_between("the size of a row of table", table[0].numel(), 1, 1024)
    return IndexMulFunction.apply(
        *contiguous(table, other, index % len(table))
    )  # A negative index counts from the end.
