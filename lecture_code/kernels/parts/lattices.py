"""The ragged batch that the transducer's joint and loss share.

A sequence with T frames and U labels has a lattice of T × (U + 1) cells, and each cell has a row in a tensor.
Padded, the tensor is [sequences, most frames, most labels + 1, cols]. Packed, it is [total, cols]: the lattices lie
end to end, each frame by frame, and any rows after the last are spare.

The lengths stay on the device. One small kernel checks them, and writes a table of spans for the other kernels to
follow. A sequence that does not fit is empty in that table, so no length leads a kernel outside a tensor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.indices import WITH_ASSERTIONS
from lecture_code.kernels.support import check_shape, launch


def lattice_mask(frame_lengths: Tensor, label_lengths: Tensor, frames: int, width: int) -> Tensor:
    """Which cells of [sequences, frames, width] are no padding. `padded[mask]` is the packed tensor."""
    t, u = (torch.arange(count, device=frame_lengths.device) for count in (frames, width))
    return (t < frame_lengths[:, None])[:, :, None] & (u <= label_lengths[:, None])[:, None, :]


@triton.jit
def lattice_spans_kernel(
    spans_ptr: tl.tensor, frame_lengths_ptr: tl.tensor, label_lengths_ptr: tl.tensor, sequences: tl.tensor,
    fewest_frames: tl.tensor, most_frames: tl.tensor, most_labels: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program. An empty span follows the last sequence's, and starts where the spare rows do."""
    cells_before = tl.zeros([], tl.int64)
    for first in range(0, sequences + 1, BLOCK):
        sequence = first + tl.arange(0, BLOCK).to(tl.int64)
        frames = tl.load(frame_lengths_ptr + sequence, sequence < sequences, other=0).to(tl.int64)
        labels = tl.load(label_lengths_ptr + sequence, sequence < sequences, other=0).to(tl.int64)
        frames_fit = (frames >= fewest_frames) & (frames <= most_frames)
        labels_fit = (labels >= 0) & (labels <= most_labels)
        cells = tl.where(frames_fit & labels_fit, frames * (labels + 1), 0)
        end = cells_before + tl.cumsum(cells, axis=0)
        fits = frames_fit & labels_fit & (end <= total)
        tl.store(spans_ptr + 3 * sequence, tl.minimum(end - cells, total), sequence <= sequences)
        tl.store(spans_ptr + 3 * sequence + 1, tl.where(fits, frames, 0), sequence <= sequences)
        tl.store(spans_ptr + 3 * sequence + 2, tl.where(fits, labels + 1, 1), sequence <= sequences)
        cells_before += tl.sum(cells)
        tl.device_assert(frames_fit | (sequence >= sequences), "frame_lengths must be in range")
        tl.device_assert(labels_fit, "label_lengths must be in range")
        tl.device_assert(end <= total, "the packed rows must hold sum(frame_lengths * (label_lengths + 1))")


@triton.jit
def load_span(spans_ptr: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """Where a lattice starts when packed, its frames, and its width, which is one more than its labels."""
    at = spans_ptr + 3 * sequence.to(tl.int64)
    return tl.load(at), tl.load(at + 1).to(tl.int32), tl.load(at + 2).to(tl.int32)


def check_integers(name: str, tensor: object, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be dense int32 or int64, got {tensor.layout} {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {tensor.device}")


def check_lattice_lengths(
    frame_lengths: Tensor, label_lengths: Tensor, sequences: int, device: torch.device
) -> None:
    for name, lengths in ("frame_lengths", frame_lengths), ("label_lengths", label_lengths):
        check_integers(name, lengths, device)
        check_shape(name, lengths, (sequences,))


def count_cells(frame_lengths: Tensor, label_lengths: Tensor, limits: tuple[int, int, int]) -> int:
    """Check the lengths on the host, which waits for a GPU. `limits`: fewest frames, most frames, most labels."""
    frames, labels = frame_lengths.tolist(), label_lengths.tolist()
    for name, lengths, low, high in (
        ("frame_lengths", frames, *limits[:2]),
        ("label_lengths", labels, 0, limits[2]),
    ):
        for sequence, length in enumerate(lengths):
            if not low <= length <= high:
                raise ValueError(f"{name} must be from {low} to {high}, got {length} for sequence {sequence}")
    return sum(t * (u + 1) for t, u in zip(frames, labels, strict=True))


def empty_spans(frame_lengths: Tensor) -> Tensor:
    return frame_lengths.new_empty((frame_lengths.shape[0] + 1, 3), dtype=torch.int64)


def lattice_spans(
    frame_lengths: Tensor, label_lengths: Tensor, limits: tuple[int, int, int], total: int, total_name: str
) -> Tensor:
    """The table that `load_span` reads. Bad lengths raise on the CPU, and fail an assertion on a GPU."""
    if frame_lengths.is_cpu and (cells := count_cells(frame_lengths, label_lengths, limits)) > total:
        raise ValueError(
            f"{total_name} must be at least sum(frame_lengths * (label_lengths + 1)), which is {cells}, got {total}"
        )
    spans = empty_spans(frame_lengths)
    launch(
        lattice_spans_kernel, 1, spans, frame_lengths.contiguous(), label_lengths.contiguous(), len(frame_lengths),
        *limits, total, BLOCK=256, **WITH_ASSERTIONS,
    )  # fmt: skip
    return spans
