"""out = tokens[ids] + positions[start : start + length]

`ids` is [..., length], and the tables have up to 16,384 columns. A program takes one id. There is no dropout.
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
    expect_one_of,
    expect_shape,
)


@triton.jit
def embedding_kernel(
    out_ptr: tl.tensor, ids_ptr: tl.tensor, tokens_ptr: tl.tensor, positions_ptr: tl.tensor, length: tl.tensor,
    cols: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    token = tl.load(tokens_ptr + tl.load(ids_ptr + row) * cols + col, col < cols)
    position = tl.load(positions_ptr + row % length * cols + col, col < cols)
    tl.store(out_ptr + row * cols + col, token + position, col < cols)


@triton.jit
def embedding_backward_kernel(
    grad_tokens_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    cols: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Several programs may have the same id, so they add with atomics."""
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    grad = tl.load(grad_out_ptr + row * cols + col, col < cols).to(tl.float32)
    tl.atomic_add(grad_tokens_ptr + tl.load(ids_ptr + row) * cols + col, grad, col < cols, sem="relaxed")


class TokenEmbeddingFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        length, cols = positions.shape
        out = tokens.new_empty(*ids.shape, cols)
        embedding_kernel[(ids.numel(),)](
            out, ids, tokens, positions, length, cols, BLOCK=triton.next_power_of_2(cols)
        )
        ctx.save_for_backward(ids)
        ctx.vocabulary = len(tokens)
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad_out, ids = backward_inputs(ctx, grad_out)
        length, cols = grad_out.shape[-2:]
        grad_tokens = grad_out.new_zeros(ctx.vocabulary, cols, dtype=torch.float32)  # Autograd rounds it.
        embedding_backward_kernel[(ids.numel(),)](
            grad_tokens, grad_out, ids, cols, BLOCK=triton.next_power_of_2(cols)
        )
        return None, grad_tokens, grad_out.view(-1, length, cols).sum(0)


@torch.compiler.disable
def token_embedding(
    ids: Tensor, tokens: Tensor, positions: Tensor, *, start: int = 0, dropout_p: float = 0.0
) -> Tensor:
    expect_floats(tokens=tokens, positions=positions)
    expect_shape("tokens", tokens, ["vocabulary", "cols"])
    vocabulary, cols = tokens.shape
    expect_shape("positions", positions, ["places", cols])
    expect_integers("ids", ids, tokens, 0, vocabulary - 1)
    expect_between("the number of dimensions of ids", ids.ndim, 1)
    expect_between("the tables' number of columns", cols, 1, 16384)
    expect_between("the number of ids", ids.numel(), 1, 2**30 // cols)
    expect_between("start", start, 0)
    expect_between("the number of positions", len(positions), start + ids.shape[-1])
    expect_one_of("dropout_p", dropout_p, 0.0)
    return TokenEmbeddingFunction.apply(*contiguous(ids, tokens, positions[start : start + ids.shape[-1]]))
