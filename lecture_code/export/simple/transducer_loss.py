"""loss = -log(the sum, over all paths through a sequence's lattice, of the product of their moves' probabilities)

This is the RNN-T loss. From cell (t, u) a path moves down to (t + 1, u) with the blank, or right to (t, u + 1) with the
next label. `logits` is [sequences, frames, labels + 1, classes] or, packed, [total, classes], with up to 4,095 labels
and 32,768 classes. One step picks each cell's two log-probabilities, and a second walks the lattice, a diagonal
at a time.
"""

from typing import Any

import torch
import torch.nn.functional as F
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
from lecture_code.export.simple.parts.lattices import describe_lattices, load_lattice, packed_rows

# ---- From the logits to the moves, [sequences, frames, labels + 1, 2] ----


@triton.jit
def my_cell(
    lattices_ptr: tl.tensor, labels_ptr: tl.tensor, most_frames: tl.tensor, most_width: tl.tensor
) -> tl.tensor:
    """Whether this program's cell is in its lattice, its row of the logits, and its next label."""
    cell = tl.program_id(0)
    sequence, t, u = cell // (most_frames * most_width), cell // most_width % most_frames, cell % most_width
    start, pitch, frames, labels = load_lattice(lattices_ptr, sequence)
    label = tl.load(labels_ptr + sequence * most_width + u)
    return (t < frames) & (u <= labels), start + t * pitch + u, label


@triton.jit
def log_softmax_row(row_ptr: tl.tensor, col: tl.tensor, classes: tl.tensor) -> tl.tensor:
    x = tl.load(row_ptr + col, col < classes, other=-float("inf")).to(tl.float32)
    x -= tl.max(x)
    return x - tl.log(tl.sum(tl.exp(x)))


@triton.jit
def moves_kernel(
    moves_ptr: tl.tensor, logits_ptr: tl.tensor, labels_ptr: tl.tensor, lattices_ptr: tl.tensor,
    most_frames: tl.tensor, most_width: tl.tensor, classes: tl.tensor, blank: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    inside, row, label = my_cell(lattices_ptr, labels_ptr, most_frames, most_width)
    if inside:
        cell, col = tl.program_id(0), tl.arange(0, BLOCK)
        log_p = log_softmax_row(logits_ptr + row * classes, col, classes)
        tl.store(moves_ptr + 2 * cell, tl.sum(tl.where(col == blank, log_p, 0.0)))
        tl.store(moves_ptr + 2 * cell + 1, tl.sum(tl.where(col == label, log_p, 0.0)))


@triton.jit
def moves_backward_kernel(
    grad_ptr: tl.tensor, grad_moves_ptr: tl.tensor, logits_ptr: tl.tensor, labels_ptr: tl.tensor,
    lattices_ptr: tl.tensor, most_frames: tl.tensor, most_width: tl.tensor, classes: tl.tensor, blank: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    inside, row, label = my_cell(lattices_ptr, labels_ptr, most_frames, most_width)
    if inside:
        cell, col = tl.program_id(0), tl.arange(0, BLOCK)
        p = tl.exp(log_softmax_row(logits_ptr + row * classes, col, classes))
        down, right = tl.load(grad_moves_ptr + 2 * cell), tl.load(grad_moves_ptr + 2 * cell + 1)
        grad = tl.where(col == blank, down, 0.0) + tl.where(col == label, right, 0.0) - p * (down + right)
        tl.store(grad_ptr + row * classes + col, grad, col < classes)


class MovesFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, lattices: Tensor, frames: int, blank: int
    ) -> Tensor:
        (sequences, width), classes = labels.shape, logits.shape[-1]
        moves = logits.new_zeros(sequences, frames, width, 2, dtype=torch.float32)
        ctx.sizes, ctx.block = (frames, width, classes, blank), triton.next_power_of_2(classes)
        moves_kernel[(moves.numel() // 2,)](moves, logits, labels, lattices, *ctx.sizes, BLOCK=ctx.block)
        ctx.save_for_backward(logits, labels, lattices)
        return moves

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_moves: Tensor) -> tuple[Tensor | None, ...]:
        grad_moves, logits, labels, lattices = backward_inputs(ctx, grad_moves)
        grad = torch.zeros_like(logits)
        moves_backward_kernel[(grad_moves.numel() // 2,)](
            grad, grad_moves, logits, labels, lattices, *ctx.sizes, BLOCK=ctx.block
        )
        return grad, None, None, None, None


# ---- From the moves to the loss. A program takes a sequence, and lane u takes column u of its lattice. ----


@triton.jit
def log_add_exp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    gap = tl.where(a == b, 0.0, -tl.abs(a - b))  # Both may be -inf.
    return tl.maximum(a, b) + tl.log(1 + tl.exp(gap))


@triton.jit
def walk_kernel(
    loss_ptr: tl.tensor, alphas_ptr: tl.tensor, moves_ptr: tl.tensor, lattices_ptr: tl.tensor,
    most_frames: tl.tensor, most_width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A cell's alpha is the log-probability of getting there from the start."""
    sequence, u, never = tl.program_id(0), tl.arange(0, BLOCK), -float("inf")
    _, _, frames, labels = load_lattice(lattices_ptr, sequence)
    alpha = tl.where(u == 0, 0.0, never)
    for diagonal in range(frames + labels):
        t = diagonal - u
        cell, inside = (sequence * most_frames + t) * most_width + u, (t >= 0) & (t < frames) & (u <= labels)
        tl.store(alphas_ptr + cell, alpha, inside)
        down = alpha + tl.load(moves_ptr + 2 * cell, inside, other=never)
        right = alpha + tl.load(moves_ptr + 2 * cell + 1, inside & (u < labels), other=never)
        from_left = tl.gather(right, tl.maximum(u - 1, 0), axis=0)
        alpha = log_add_exp(down, tl.where(u > 0, from_left, never))
    tl.store(loss_ptr + sequence, -tl.sum(tl.where(u == labels, alpha, 0.0)))  # The final blank led there.


@triton.jit
def walk_back_kernel(
    shares_ptr: tl.tensor, loss_ptr: tl.tensor, alphas_ptr: tl.tensor, moves_ptr: tl.tensor, lattices_ptr: tl.tensor,
    most_frames: tl.tensor, most_width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Beta is the log-probability of finishing from a cell. With alpha, it gives each move's share of all paths."""
    sequence, u, never = tl.program_id(0), tl.arange(0, BLOCK), -float("inf")
    _, _, frames, labels = load_lattice(lattices_ptr, sequence)
    beta, loss = tl.where(u == labels, 0.0, never), tl.load(loss_ptr + sequence)
    for step in range(frames + labels):
        t = frames + labels - 1 - step - u
        cell, inside = (sequence * most_frames + t) * most_width + u, (t >= 0) & (t < frames) & (u <= labels)
        from_right = tl.gather(beta, tl.minimum(u + 1, BLOCK - 1), axis=0)
        down = beta + tl.load(moves_ptr + 2 * cell, inside, other=never)
        right = from_right + tl.load(moves_ptr + 2 * cell + 1, inside & (u < labels), other=never)
        alpha = tl.load(alphas_ptr + cell, inside)
        tl.store(shares_ptr + 2 * cell, tl.exp(alpha + down + loss), inside)
        tl.store(shares_ptr + 2 * cell + 1, tl.exp(alpha + right + loss), inside)
        beta = log_add_exp(down, right)


class WalkFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, moves: Tensor, lattices: Tensor) -> Tensor:
        sequences, frames, width, _ = moves.shape
        loss, alphas = moves.new_empty(sequences), moves.new_empty(sequences, frames, width)
        ctx.block = max(triton.next_power_of_2(width), 32)
        walk_kernel[(sequences,)](loss, alphas, moves, lattices, frames, width, BLOCK=ctx.block)
        ctx.save_for_backward(loss, alphas, moves, lattices)
        return loss

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, None]:
        grad_loss, loss, alphas, moves, lattices = backward_inputs(ctx, grad_loss)
        shares, (sequences, frames, width) = torch.zeros_like(moves), alphas.shape
        walk_back_kernel[(sequences,)](shares, loss, alphas, moves, lattices, frames, width, BLOCK=ctx.block)
        return -grad_loss.view(-1, 1, 1, 1) * shares, None


@torch.compiler.disable
def transducer_loss(
    logits: Tensor, labels: Tensor, frame_lengths: Tensor, label_lengths: Tensor, *,
    blank: int = -1, reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """The result is float32. A negative `blank` counts from the last class."""
    expect_floats(logits=logits)
    expect_integers("labels", labels, logits)
    expect_shape("labels", labels, ["sequences", "labels"])
    sequences, width, classes, packed = len(labels), labels.shape[1] + 1, logits.shape[-1], logits.ndim == 2
    expect_between("the number of sequences in labels", sequences, 1)
    expect_between("the number of labels", width - 1, 0, 4095)
    expect_between("the number of classes in logits", classes, 1, 32768)
    expect_between("blank", blank, -classes, classes - 1)
    expect_one_of("reduction", reduction, "mean", "sum", "none")
    expect_integers("frame_lengths", frame_lengths, logits, 1)
    expect_shape("frame_lengths", frame_lengths, [sequences])
    expect_shape("logits", logits, ["total", classes] if packed else [sequences, "frames", width, classes])
    frames = int(frame_lengths.max()) if packed else logits.shape[1]
    expect_between("the number of cells, with padding,", sequences * frames * width, 1, 2**29)
    lattices = describe_lattices(logits, frame_lengths, label_lengths, (sequences, frames, width), packed)
    expect_between("the number of rows in logits", logits.numel() // classes, packed_rows(lattices))
    real = labels[
        torch.arange(width - 1, device=labels.device) < label_lengths[:, None]
    ]  # The rest is padding.
    expect_integers("labels", real, logits, 0, classes - 1)
    if (real == blank % classes).any():
        raise IndexError(f"labels must not hold the blank, {blank % classes}")

    moves = MovesFunction.apply(*contiguous(logits, F.pad(labels, (0, 1))), lattices, frames, blank % classes)
    loss = WalkFunction.apply(moves, lattices)
    return loss if reduction == "none" else loss.mean() if reduction == "mean" else loss.sum()
