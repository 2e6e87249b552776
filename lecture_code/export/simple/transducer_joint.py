"""out[b, t, u] = f[b, t] + g[b, u], or its ReLU, for t < frame_lengths[b] and u <= label_lengths[b]

`f` is [sequences, frames, cols] and `g` is [sequences, labels + 1, cols], with up to 16,384 columns. `out` is
[sequences, frames, labels + 1, cols] with zeros as padding or, packed, [total, cols] with none. A program takes one
frame. There is no dropout.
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
    expect_one_of,
    expect_shape,
)
from lecture_code.export.simple.parts.lattices import describe_lattices, load_lattice, packed_rows


@triton.jit
def joint_kernel(
    out_ptr: tl.tensor, f_ptr: tl.tensor, g_ptr: tl.tensor, lattices_ptr: tl.tensor, most_frames: tl.tensor,
    most_width: tl.tensor, cols: tl.tensor, RELU: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sequence, t, col = tl.program_id(0) // most_frames, tl.program_id(0) % most_frames, tl.arange(0, BLOCK)
    start, pitch, frames, labels = load_lattice(lattices_ptr, sequence)
    if t < frames:
        f = tl.load(f_ptr + tl.program_id(0) * cols + col, col < cols).to(tl.float32)
        for u in range(labels + 1):
            out = f + tl.load(g_ptr + (sequence * most_width + u) * cols + col, col < cols)
            if RELU:
                out = tl.where(out < 0, 0.0, out)
            tl.store(out_ptr + (start + t * pitch + u) * cols + col, out, col < cols)


@triton.jit
def joint_backward_kernel(
    grad_f_ptr: tl.tensor, grad_g_ptr: tl.tensor, grad_out_ptr: tl.tensor, f_ptr: tl.tensor, g_ptr: tl.tensor,
    lattices_ptr: tl.tensor, most_frames: tl.tensor, most_width: tl.tensor, cols: tl.tensor,
    RELU: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A frame's gradient adds up in registers. A label's is shared among the frames' programs, and takes atomics."""
    sequence, t, col = tl.program_id(0) // most_frames, tl.program_id(0) % most_frames, tl.arange(0, BLOCK)
    start, pitch, frames, labels = load_lattice(lattices_ptr, sequence)
    grad_f = tl.zeros([BLOCK], tl.float32)
    if t < frames:
        f = tl.load(f_ptr + tl.program_id(0) * cols + col, col < cols).to(tl.float32)
        for u in range(labels + 1):
            in_g = (sequence * most_width + u) * cols + col
            grad = tl.load(grad_out_ptr + (start + t * pitch + u) * cols + col, col < cols).to(tl.float32)
            if RELU:
                grad = tl.where(f + tl.load(g_ptr + in_g, col < cols) <= 0, 0.0, grad)
            grad_f += grad
            tl.atomic_add(grad_g_ptr + in_g, grad, col < cols, sem="relaxed")
    tl.store(grad_f_ptr + tl.program_id(0) * cols + col, grad_f, col < cols)


class JointFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, f: Tensor, g: Tensor, lattices: Tensor, shape: tuple[int, ...], relu: bool
    ) -> Tensor:
        sequences, frames, cols = f.shape
        out = f.new_zeros(*shape, cols)
        joint_kernel[(sequences * frames,)](
            out, f, g, lattices, frames, g.shape[1], cols, RELU=relu, BLOCK=triton.next_power_of_2(cols)
        )
        ctx.save_for_backward(f, g, lattices)
        ctx.relu = relu
        return out

    @staticmethod
    @torch.compiler.disable  # torch.compile then runs it as it is.
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad_out, f, g, lattices = backward_inputs(ctx, grad_out)
        sequences, frames, cols = f.shape
        grads = torch.empty_like(f), torch.zeros_like(g, dtype=torch.float32)  # Autograd rounds the second.
        joint_backward_kernel[(sequences * frames,)](
            *grads, grad_out, f, g, lattices, frames, g.shape[1], cols,
            RELU=ctx.relu, BLOCK=triton.next_power_of_2(cols),
        )  # fmt: skip
        return *grads, None, None, None


@torch.compiler.disable
def transducer_joint(
    f: Tensor, g: Tensor, frame_lengths: Tensor, label_lengths: Tensor, *,
    relu: bool = False, dropout_p: float = 0.0, packed: bool = False, total: int | None = None,
) -> Tensor:  # fmt: skip
    """A `total` may ask for more packed rows than there are cells. The spare ones are 0."""
    expect_floats(f=f, g=g)
    expect_shape("f", f, ["sequences", "frames", "cols"])
    sequences, frames, cols = f.shape
    expect_shape("g", g, [sequences, "labels + 1", cols])
    expect_between("f's number of columns", cols, 1, 16384)
    expect_one_of("relu", relu, False, True)
    expect_one_of("packed", packed, False, True)
    expect_one_of("dropout_p", dropout_p, 0.0)
    shape = sequences, frames, g.shape[1]
    lattices = describe_lattices(f, frame_lengths, label_lengths, shape, packed)
    if not packed:
        expect_one_of("total, without packed=True,", total, None)
        return JointFunction.apply(*contiguous(f, g), lattices, shape, bool(relu))
    cells = packed_rows(lattices)
    expect_between("total", rows := cells if total is None else total, cells)
    return JointFunction.apply(*contiguous(f, g), lattices, (rows,), bool(relu))
