"""out[b, t, u] = dropout(relu(f[b, t] + g[b, u])), for t < frame_lengths[b] and u <= label_lengths[b]

`f` is [sequences, frames, cols], from the encoder. `g` is [sequences, labels + 1, cols], from the predictor. `out` is
[sequences, frames, labels + 1, cols] with zeros as padding or, packed, [total, cols] with no padding at all.

Eager PyTorch writes the padded sum, and then reads and writes every cell to pack it, for the ReLU, and for dropout. It
keeps the ReLU's result and a mask. We write each cell once. The backward pass reads each cell's gradient once, and
keeps only `f`, `g` and a seed, from which it works out both masks again. It uses no atomics, so its bits repeat.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import FusedFunction, is_traced, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.dropout import as_dropout, check_dropout, draw_seed, dropout_gain, is_kept
from lecture_code.kernels.parts.lattices import (
    check_lattice_lengths,
    count_cells,
    empty_spans,
    lattice_mask,
    lattice_spans,
    load_span,
)
from lecture_code.kernels.parts.tiling import block_for
from lecture_code.kernels.support import as_rows, cdiv, check_tensors, launch, promoted_dtype

# A tile's frames and columns, and its warps.
JOINT_TILE = 16, 128, 4
JOINT_BACKWARD_TILE = 32, 32, 2


def transducer_joint_reference(
    f: Tensor, g: Tensor, frame_lengths: Tensor, label_lengths: Tensor, *,
    relu: bool = False, dropout_p: float = 0.0, packed: bool = False, total: int | None = None,
) -> Tensor:  # fmt: skip
    inside = lattice_mask(frame_lengths, label_lengths, f.shape[1], g.shape[1])
    out = f[:, :, None] + g[:, None]
    out = out[inside] if packed else torch.where(inside[..., None], out, 0)
    out = F.dropout(out.relu() if relu else out, dropout_p)
    return out if total is None else F.pad(out, (0, 0, 0, total - len(out)))


# ---- Kernels ----


@triton.jit
def joint_tile(
    frames: tl.tensor, cols: tl.tensor, BLOCK_FRAMES: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> tl.tensor:
    """This program's sequence, the number of its block of frames, those frames, and its columns."""
    across, down = tl.cdiv(cols, BLOCK_COLS), tl.cdiv(frames, BLOCK_FRAMES)
    program = tl.program_id(0)
    sequence, block = (program // across // down).to(tl.int64), program // across % down
    t = block * BLOCK_FRAMES + tl.arange(0, BLOCK_FRAMES)[:, None]
    return sequence, block, t, program % across * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]


@triton.jit
def load_for_every_frame(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """One row, loaded in a tile's shape. As a row it gets a layout of its own, and the tile is reshuffled to match."""
    return tl.load(tl.broadcast_to(pointers, inside.shape), inside).to(tl.float32)


@triton.jit
def transducer_joint_kernel(
    out_ptr: tl.tensor, f_ptr: tl.tensor, g_ptr: tl.tensor, spans_ptr: tl.tensor, most_frames: tl.tensor,
    most_width: tl.tensor, cols: tl.tensor, dropout: tl.tuple, gain: tl.tensor,
    RELU: tl.constexpr, PACKED: tl.constexpr, BLOCK_FRAMES: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds some frames of `f` in registers, and adds each row of `g` to them in turn."""
    sequence, block, t, col = joint_tile(most_frames, cols, BLOCK_FRAMES, BLOCK_COLS)
    start, frames, width = load_span(spans_ptr, sequence)
    frame, inside = sequence * most_frames + t, (t < frames) & (col < cols)
    row = start + t.to(tl.int64) * width if PACKED else frame * most_width
    stored = inside if PACKED else (t < most_frames) & (col < cols)
    f = tl.load(f_ptr + frame * cols + col, inside).to(tl.float32)
    steps = tl.where(block * BLOCK_FRAMES < frames, width, 0)
    for u in range(steps):
        out = f + load_for_every_frame(g_ptr + (sequence * most_width + u) * cols + col, inside)
        if RELU:
            out = tl.maximum(out, 0.0, propagate_nan=tl.PropagateNan.ALL)
        if dropout is not None:  # By the padded row, so that both layouts get one mask.
            out = tl.where(is_kept(dropout, frame * most_width + u, col), gain * out, 0.0)
        tl.store(out_ptr + (row + u) * cols + col, out if PACKED else tl.where(inside, out, 0.0), stored)
    if not PACKED:
        for u in range(steps, most_width):
            tl.store(out_ptr + (row + u) * cols + col, 0.0, stored)


@triton.jit
def zero_spare_rows_kernel(
    out_ptr: tl.tensor, last_span_ptr: tl.tensor, total: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """The next layer multiplies them by a gradient of 0, and a leftover NaN would survive that."""
    first, end = tl.load(last_span_ptr) * cols, tl.cast(total, tl.int64) * cols
    for step in range(first + tl.program_id(0) * BLOCK, end, tl.num_programs(0) * BLOCK):
        at = step + tl.arange(0, BLOCK).to(tl.int64)
        tl.store(out_ptr + at, 0.0, at < end)


@triton.jit
def transducer_joint_backward_kernel(
    grad_f_ptr: tl.tensor, partials_ptr: tl.tensor, grad_out_ptr: tl.tensor, stride: tl.tensor, f_ptr: tl.tensor,
    g_ptr: tl.tensor, spans_ptr: tl.tensor, most_frames: tl.tensor, most_width: tl.tensor, cols: tl.tensor,
    dropout: tl.tuple, gain: tl.tensor,
    RELU: tl.constexpr, PACKED: tl.constexpr, BLOCK_FRAMES: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """The same walk. It finishes its frames' gradients, and leaves their partial sum of each gradient of `g`."""
    sequence, block, t, col = joint_tile(most_frames, cols, BLOCK_FRAMES, BLOCK_COLS)
    start, frames, width = load_span(spans_ptr, sequence)
    frame, inside = sequence * most_frames + t, (t < frames) & (col < cols)
    row = start + t.to(tl.int64) * width if PACKED else frame * most_width
    first_partial = (sequence * tl.cdiv(most_frames, BLOCK_FRAMES) + block) * most_width
    f = tl.load(f_ptr + frame * cols + col, inside).to(tl.float32)
    # Hundreds of terms, added one by one, lose a few bits. A float32 result has none to spare.
    grad_f = tl.zeros(f.shape, tl.float64 if grad_f_ptr.dtype.element_ty == tl.float32 else tl.float32)
    for u in tl.range(tl.where(block * BLOCK_FRAMES < frames, width, 0), num_stages=3):
        grad = tl.load(grad_out_ptr + (row + u) * stride + col, inside, other=0.0).to(tl.float32)
        if RELU:
            g = load_for_every_frame(g_ptr + (sequence * most_width + u) * cols + col, inside)
            grad = tl.where(f + g <= 0, 0.0, grad)
        if dropout is not None:
            grad = tl.where(is_kept(dropout, frame * most_width + u, col), grad, 0.0)
        grad_f += grad
        tl.store(partials_ptr + (first_partial + u) * cols + col, tl.sum(grad, 0, keep_dims=True), col < cols)
    tl.store(grad_f_ptr + frame * cols + col, gain * grad_f, (t < most_frames) & (col < cols))


@triton.jit
def add_ragged_partials_kernel(
    grad_g_ptr: tl.tensor, partials_ptr: tl.tensor, spans_ptr: tl.tensor, blocks: tl.tensor, most_width: tl.tensor,
    cols: tl.tensor, gain: tl.tensor, PARTIAL_FRAMES: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """As `add_partials`, but a sequence has only as many as its own frames need, and the rest were never written."""
    sequence, _, u, col = joint_tile(most_width, cols, BLOCK_WIDTH, BLOCK_COLS)
    _start, frames, width = load_span(spans_ptr, sequence)
    grad_g = tl.zeros(
        [BLOCK_WIDTH, BLOCK_COLS], tl.float64 if grad_g_ptr.dtype.element_ty == tl.float32 else tl.float32
    )
    for block in range(tl.cdiv(frames, PARTIAL_FRAMES)):
        partial = (sequence * blocks + block) * most_width + u
        grad_g += tl.load(partials_ptr + partial * cols + col, (u < width) & (col < cols), other=0.0)
    tl.store(
        grad_g_ptr + (sequence * most_width + u) * cols + col, gain * grad_g, (u < most_width) & (col < cols)
    )


# ---- Launchers ----


def _joint_grid(x: Tensor, tile: tuple[int, int, int]) -> tuple[int, int, int, int]:
    """Cover [sequences, rows, cols]: returns (programs, a tile's rows, its columns, its warps)."""
    (sequences, rows, cols), (block_rows, block_cols, warps) = x.shape, tile
    block_cols = block_for(x, cols, block_cols, most=2**12)
    block_rows = block_for(x, rows, block_rows, most=2**18 // block_cols)
    return sequences * cdiv(rows, block_rows) * cdiv(cols, block_cols), block_rows, block_cols, warps


def _forward_outputs(
    f: Tensor, g: Tensor, frame_lengths: Tensor, label_lengths: Tensor, total: int | None, *_: Any
) -> tuple[Tensor, Tensor]:
    rows = (*f.shape[:2], g.shape[1]) if total is None else (total,)
    return f.new_empty((*rows, f.shape[2]), dtype=promoted_dtype(f, g)), empty_spans(frame_lengths)


@opaque(_forward_outputs)
def _forward(
    f: Tensor, g: Tensor, frame_lengths: Tensor, label_lengths: Tensor, total: int | None, seed: Tensor | None,
    dropout_p: float, relu: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, which is packed if there is a `total`, and the spans."""
    (_, frames, cols), width = f.shape, g.shape[1]
    out, _ = _forward_outputs(f, g, frame_lengths, label_lengths, total)
    spans = lattice_spans(
        frame_lengths, label_lengths, (0, frames, width - 1), out.shape[:-1].numel(), "total"
    )
    programs, block_frames, block_cols, warps = _joint_grid(f, JOINT_TILE)
    launch(
        transducer_joint_kernel, programs, out, f.contiguous(), g.contiguous(), spans, frames, width, cols,
        as_dropout(seed, dropout_p), dropout_gain(dropout_p), RELU=relu, PACKED=total is not None,
        BLOCK_FRAMES=block_frames, BLOCK_COLS=block_cols, num_warps=warps,
    )  # fmt: skip
    if total is not None:
        launch(
            zero_spare_rows_kernel,
            min(cdiv(out.numel(), 2**16), 1024),
            out,
            spans[-1],
            total,
            cols,
            BLOCK=4096,
        )
    return out, spans


def _backward_outputs(f: Tensor, g: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return f.new_empty(f.shape), g.new_empty(g.shape)


@opaque(_backward_outputs)
def _backward(
    f: Tensor, g: Tensor, spans: Tensor, grad_out: Tensor, seed: Tensor | None, dropout_p: float, relu: bool
) -> tuple[Tensor, Tensor]:
    (sequences, frames, cols), width, packed = f.shape, g.shape[1], grad_out.ndim == 2
    spans = spans.contiguous()
    (grad_f, grad_g), grad_out, gain = _backward_outputs(f, g), as_rows(grad_out), dropout_gain(dropout_p)
    programs, block_frames, block_cols, warps = _joint_grid(f, JOINT_BACKWARD_TILE)
    blocks = cdiv(frames, block_frames)
    partials = f.new_empty((sequences, blocks, width, cols), dtype=torch.float32)
    launch(
        transducer_joint_backward_kernel, programs, grad_f, partials, grad_out, grad_out.stride(0), f.contiguous(),
        g.contiguous(), spans, frames, width, cols, as_dropout(seed, dropout_p), gain, RELU=relu, PACKED=packed,
        BLOCK_FRAMES=block_frames, BLOCK_COLS=block_cols, num_warps=warps,
    )  # fmt: skip
    programs, block_width, block_cols, warps = _joint_grid(g, (4, 256, 4))
    launch(
        add_ragged_partials_kernel, programs, grad_g, partials, spans, blocks, width, cols, gain,
        PARTIAL_FRAMES=block_frames, BLOCK_WIDTH=block_width, BLOCK_COLS=block_cols, num_warps=warps,
    )  # fmt: skip
    return grad_f, grad_g


# ---- Autograd ----


class TransducerJoint(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, f: Tensor, g: Tensor, frame_lengths: Tensor, label_lengths: Tensor, total: int | None,
        seed: Tensor | None, dropout_p: float, relu: bool,
    ) -> Tensor:  # fmt: skip
        out, spans = _forward(f, g, frame_lengths, label_lengths, total, seed, dropout_p, relu)
        ctx.save_for_backward(f, g, spans, seed)
        ctx.dropout_p, ctx.relu = dropout_p, relu
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        f, g, spans, seed = ctx.saved_tensors
        grad_f, grad_g = _backward(f, g, spans, grad_out, seed, ctx.dropout_p, ctx.relu)
        return grad_f, grad_g, None, None, None, None, None, None


@planned
def transducer_joint(
    f: Tensor, g: Tensor, frame_lengths: Tensor, label_lengths: Tensor, *,
    relu: bool = False, dropout_p: float = 0.0, packed: bool = False, total: int | None = None,
) -> Tensor:  # fmt: skip
    """`f[b, t] + g[b, u]` for every frame t, and every number u of labels from 0 to `label_lengths[b]`.

    Packed, the result has `total` rows. That may be more than `sum(frame_lengths * (label_lengths + 1))`, and the
    spare rows are 0. Without `total` it has just that many, and the host waits for the GPU to learn the lengths.
    """
    check_tensors(f=f, g=g)
    if f.ndim != 3:
        raise ValueError(f"f must have shape [sequences, frames, cols], got {list(f.shape)}")
    if g.ndim != 3 or g.shape[0] != f.shape[0] or g.shape[1] == 0 or g.shape[2] != f.shape[2]:
        raise ValueError(f"g must have shape [{f.shape[0]}, labels + 1, {f.shape[2]}], got {list(g.shape)}")
    for name, x in ("f", f), ("g", g):
        if x.shape[1] > 2**30 or x.shape[2] > 2**30:
            raise ValueError(f"{name} must have at most 2³⁰ rows a sequence and columns, got {list(x.shape)}")
    check_lattice_lengths(frame_lengths, label_lengths, f.shape[0], f.device)
    for name, flag in ("relu", relu), ("packed", packed):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {type(flag).__name__}")
    dropout_p = check_dropout(dropout_p)
    if total is None:
        if packed and not torch.compiler.is_compiling() and is_traced():
            raise ValueError(
                "total must be given under a tracer, whose graph would keep these lengths' count"
            )
        total = count_cells(frame_lengths, label_lengths, (0, f.shape[1], g.shape[1] - 1)) if packed else None
    elif isinstance(total, bool) or not isinstance(total, (int, torch.SymInt)):
        raise TypeError(f"total must be a Python int, got {type(total).__name__}")
    elif not packed:
        raise ValueError("total must be None unless packed=True")
    elif total < 0:
        raise ValueError(f"total must be 0 or more, got {total}")

    arguments = f, g, frame_lengths, label_lengths, total, draw_seed(dropout_p, f.device), dropout_p, relu
    return record(TransducerJoint, *arguments) if needs_grad(f, g) else _forward(*arguments)[0]
