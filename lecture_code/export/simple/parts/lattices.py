"""A sequence of T frames and U labels has a lattice of T × (U + 1) cells, and each cell has a row of a tensor."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.checks import expect_integers, expect_shape


def describe_lattices(
    like: Tensor, frame_lengths: Tensor, label_lengths: Tensor, shape: tuple[int, int, int], packed: bool
) -> Tensor:
    """Each sequence's first row, rows a frame, frames and labels. `shape` is [sequences, frames, labels + 1]."""
    sequences, most_frames, most_width = shape
    expect_integers("frame_lengths", frame_lengths, like, 0, most_frames)
    expect_integers("label_lengths", label_lengths, like, 0, most_width - 1)
    expect_shape("frame_lengths", frame_lengths, [sequences])
    expect_shape("label_lengths", label_lengths, [sequences])
    frames, labels = frame_lengths.long(), label_lengths.long()
    pitch = labels + 1 if packed else torch.full_like(labels, most_width)
    rows = pitch * (frames if packed else most_frames)
    return torch.stack([rows.cumsum(0) - rows, pitch, frames, labels], dim=1)


def packed_rows(lattices: Tensor) -> int:
    return int((lattices[:, 2] * (lattices[:, 3] + 1)).sum())


@triton.jit
def load_lattice(lattices_ptr: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    at = lattices_ptr + 4 * sequence
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
