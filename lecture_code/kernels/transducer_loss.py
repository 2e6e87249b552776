"""loss = -log(the sum, over all paths through a sequence's lattice, of the product of their moves' probabilities)

Cell (t, u) has a row of logits. A path starts at (0, 0). It moves to (t + 1, u) with the row's probability of the
blank, or to (t, u + 1) with that of `labels[u]`, and ends with a blank from the last cell. This is the RNN-T loss.
`logits` is [sequences, frames, labels + 1, classes], or packed as `transducer_joint` packs it. Padding is never read.

Counted in tensors the size of `logits`, eager PyTorch's two passes move 8, and launch several kernels for each
anti-diagonal of the lattice. Ours read 2 and write 1, keep 36 bytes a cell in between, and walk the diagonals
inside one kernel. The gradient of the log-probabilities, which has two numbers a row, is never spread out in memory.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.cross_entropy import REDUCTIONS
from lecture_code.kernels.parts.alignment import split_at_16
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.indices import WITH_ASSERTIONS
from lecture_code.kernels.parts.lattices import (
    check_integers,
    check_lattice_lengths,
    empty_spans,
    lattice_mask,
    lattice_spans,
    load_span,
)
from lecture_code.kernels.parts.online_softmax import absorb_logits, quick_exp
from lecture_code.kernels.parts.tiling import Tile, block_for, tile_for
from lecture_code.kernels.support import as_rows, cdiv, check_tensors, launch, next_power_of_2

MOST_LABELS = 4095  # One program holds a whole diagonal.
# A tile's elements, its most columns, and its warps: for rows of up to about 1,024 classes, and for longer ones.
# A row that one warp holds is summed without a barrier.
MOVES_TILES = (2048, 512, 1), (2048, 2048, 1)
MOVES_BACKWARD_TILES = (2048, 256, 4), (1024, 1024, 1)


def transducer_moves_reference(
    logits: Tensor, labels: Tensor, frame_lengths: Tensor, label_lengths: Tensor, blank: int
) -> Tensor:
    """The log-probabilities of each cell's blank and label: [sequences, frames, labels + 1, 2], 0 in the padding."""
    frames = logits.shape[1] if logits.ndim == 4 else max(frame_lengths.tolist(), default=1)
    inside = lattice_mask(frame_lengths, label_lengths, frames, labels.shape[1] + 1)
    labels = F.pad(labels.long(), (0, 1)).clamp(0, logits.shape[-1] - 1)  # The padding may hold anything.
    wanted = torch.stack([torch.full_like(labels, blank % logits.shape[-1]), labels], -1)
    wanted = wanted[:, None].expand(-1, frames, -1, -1)
    log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    if logits.ndim == 4:
        return torch.where(inside[..., None], log_probs.gather(-1, wanted), 0)
    return log_probs.new_zeros(wanted.shape).index_put((inside,), log_probs.gather(-1, wanted[inside]))


def transducer_walk_reference(moves: Tensor, frame_lengths: Tensor, label_lengths: Tensor) -> Tensor:
    """Each sequence's loss, with a step for each anti-diagonal of the whole batch."""
    sequences, frames, width, _ = moves.shape
    never = -1e30  # With -inf, the gradient of logaddexp would be NaN.
    u = torch.arange(width, device=moves.device)
    t = torch.arange(frames + width - 1, device=moves.device)[:, None] - u
    diagonals = torch.where(((t >= 0) & (t < frames))[..., None], moves[:, t.clamp(0, frames - 1), u], 0)
    alpha, after_blank = F.pad(moves.new_zeros(sequences, 1), (0, width - 1), value=never), []
    for blanks, emits in zip(diagonals[..., 0].unbind(1), diagonals[..., 1].unbind(1), strict=True):
        after_blank.append(alpha + blanks)
        alpha = torch.logaddexp(after_blank[-1], F.pad(alpha + emits, (1, -1), value=never))
    sequence = torch.arange(sequences, device=moves.device)
    return -torch.stack(after_blank)[frame_lengths + label_lengths - 1, sequence, label_lengths]


def transducer_loss_reference(
    logits: Tensor, labels: Tensor, frame_lengths: Tensor, label_lengths: Tensor, *,
    blank: int = -1, reduction: str = "mean",
) -> Tensor:  # fmt: skip
    moves = transducer_moves_reference(logits, labels, frame_lengths, label_lengths, blank)
    losses = transducer_walk_reference(moves, frame_lengths, label_lengths)
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


# ---- Kernels ----


@triton.jit
def locate_rows(
    spans_ptr: tl.tensor, row: tl.tensor, sequences: tl.tensor, most_frames: tl.tensor, most_width: tl.tensor,
    halvings: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The sequence, t and u of rows of the logits. Spare rows go to the empty span after the last sequence."""
    if most_frames is None:  # Packed: a binary search for the last span that starts at or before the row.
        sequence = tl.zeros_like(row)
        for halving in range(halvings):
            further = tl.minimum(sequence + (1 << (halvings - 1 - halving)), sequences)
            sequence = tl.where(tl.load(spans_ptr + 3 * further) <= row, further, sequence)
        start, _, width = load_span(spans_ptr, sequence)
        t, u = (row - start) // width, (row - start) % width
    else:
        sequence = tl.minimum(row // most_width // most_frames, sequences)
        t, u = row // most_width % most_frames, row % most_width
    return sequence, t, u


@triton.jit
def skewed(
    start: tl.tensor, frames: tl.tensor, width: tl.tensor, diagonal: tl.tensor, u: tl.tensor
) -> tl.tensor:
    """Where we keep the numbers of cell (diagonal - u, u). A diagonal's cells lie side by side.

    Column u is rolled down by u, so the short diagonals at the two ends share rows, and no room is wasted.
    """
    return start + (diagonal % tl.maximum(frames, 1)).to(tl.int64) * width + u


@triton.jit
def place_cells_kernel(
    places_ptr: tl.tensor, next_labels_ptr: tl.tensor, labels_ptr: tl.tensor, spans_ptr: tl.tensor, rows: tl.tensor,
    sequences: tl.tensor, most_frames: tl.tensor, most_width: tl.tensor, halvings: tl.tensor, classes: tl.tensor,
    blank: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For each row, its skewed place and the label that it can emit, or -1. So the heavy kernels see only rows."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sequence, t, u = locate_rows(spans_ptr, row, sequences, most_frames, most_width, halvings)
    start, frames, width = load_span(spans_ptr, sequence)
    emits = (t < frames) & (u < width - 1)
    label = tl.load(labels_ptr + sequence * (most_width - 1) + u, emits, other=-1)
    is_class = (label >= 0) & (label < classes) & (label != blank)
    place = tl.where((t < frames) & (u < width), skewed(start, frames, width, t + u, u), -1)
    tl.store(places_ptr + row, place, row < rows)
    tl.store(next_labels_ptr + row, tl.where(is_class, label, -1), row < rows)
    tl.device_assert(is_class | ~emits, "labels must be classes other than the blank")


@triton.jit
def transducer_moves_kernel(
    moves_ptr: tl.tensor, stats_ptr: tl.tensor, logits_ptr: tl.tensor, stride: tl.tensor, places_ptr: tl.tensor,
    next_labels_ptr: tl.tensor, rows: tl.tensor, classes: tl.tensor, blank: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """An online log-softmax, as in `cross_entropy`, of which two numbers a row are stored."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    place = tl.load(places_ptr + row, row < rows, other=-1)
    label = tl.load(next_labels_ptr + row, row < rows, other=-1)
    start, is_cell = row * stride, place >= 0
    of_blank = tl.load(logits_ptr + start + blank, is_cell).to(tl.float32)
    of_label = tl.load(logits_ptr + start + label, label >= 0, other=float("-inf")).to(tl.float32)
    middle_start, middle_end, edge, is_edge = split_at_16(start, start + tl.where(is_cell, classes, 0))

    row_max, zero = tl.full([BLOCK_ROWS, 1], -3.4028234e38, tl.float32), tl.zeros([BLOCK_ROWS, 1], tl.float32)
    row_max, sum_exp, _ = absorb_logits(logits_ptr + edge, is_edge, row_max, zero, zero)
    for step in range(0, classes // 16 * 16, BLOCK_COLS):
        at = middle_start + step + tl.arange(0, BLOCK_COLS)[None, :]
        row_max, sum_exp, _ = absorb_logits(logits_ptr + at, at < middle_end, row_max, sum_exp, zero)

    log_sum = tl.log(sum_exp)
    tl.store(moves_ptr + 2 * place, of_blank - row_max - log_sum, is_cell)
    tl.store(moves_ptr + 2 * place + 1, of_label - row_max - log_sum, is_cell)
    tl.store(stats_ptr + 2 * row, row_max, row < rows)
    tl.store(stats_ptr + 2 * row + 1, log_sum, row < rows)


@triton.jit
def log_add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """log(exp(a) + exp(b)). The two grow into the thousands, and so are float64. Their gap needs only float32."""
    gap = tl.where(a == b, 0.0, -tl.abs(a - b).to(tl.float32))  # They may both be -inf.
    return tl.maximum(a, b) + tl.log(1 + quick_exp(gap))


@triton.jit
def load_diagonal(moves_ptr: tl.tensor, span: tl.tuple, diagonal: tl.tensor, u: tl.tensor) -> tl.tensor:
    start, frames, width = span
    place = skewed(start, frames, width, diagonal, u)
    inside = (u < width) & (u <= diagonal) & (diagonal - u < frames)
    blank = tl.load(moves_ptr + 2 * place, inside, other=0.0)
    return place, inside, blank, tl.load(moves_ptr + 2 * place + 1, inside, other=0.0)


@triton.jit
def transducer_walk_kernel(
    beta_ptr: tl.tensor, alpha_ptr: tl.tensor, moves_ptr: tl.tensor, spans_ptr: tl.tensor, sequences: tl.tensor,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Two programs walk each lattice, one from each end, with a lane for each u.

    alpha is the log-probability of reaching a cell, and beta that of finishing from it. The last diagonal stays in
    registers, and a lane gets its neighbour's value by `tl.gather`, for which the compiler places the barriers.
    Reading it back from `alpha_ptr` would be a race between warps, and one that the interpreter never shows.
    """
    span = load_span(spans_ptr, tl.program_id(0) % sequences)
    _, frames, width = span
    u, diagonals = tl.arange(0, BLOCK), frames + width - 1
    if tl.program_id(0) < sequences:
        beta = tl.where(u == width - 1, 0.0, float("-inf")).to(tl.float64)  # Just past the final blank.
        for step in tl.range(diagonals, num_stages=STAGES):
            place, inside, blank, label = load_diagonal(moves_ptr, span, diagonals - 1 - step, u)
            to_right = tl.gather(beta, tl.minimum(u + 1, BLOCK - 1), axis=0)
            beta = tl.where(inside, log_add(blank + beta, label + to_right), float("-inf"))
            tl.store(beta_ptr + place, beta, inside)
    else:
        alpha = tl.where(u == 0, 0.0, float("-inf")).to(tl.float64)
        for step in tl.range(diagonals, num_stages=STAGES):
            place, inside, blank, label = load_diagonal(moves_ptr, span, step, u)
            alpha = tl.where(inside, alpha, float("-inf"))
            tl.store(alpha_ptr + place, alpha, inside)
            from_left = tl.gather(alpha + label, tl.maximum(u - 1, 0), axis=0)
            alpha = log_add(alpha + blank, tl.where(u > 0, from_left, float("-inf")))


@triton.jit
def collect_losses_kernel(
    out_ptr: tl.tensor, beta_ptr: tl.tensor, spans_ptr: tl.tensor, sequences: tl.tensor, divisor: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program. A sequence's loss is -beta at its first cell. Without a divisor, the losses stay apart."""
    total = tl.zeros([BLOCK], tl.float64)
    for first in range(0, sequences, BLOCK):
        sequence = tl.minimum(first + tl.arange(0, BLOCK), sequences)
        start, frames, _ = load_span(spans_ptr, sequence)
        loss = 0.0 - tl.load(beta_ptr + start, frames > 0, other=0.0)
        total += loss
        if divisor is None:
            tl.store(out_ptr + sequence, loss, sequence < sequences)
    if divisor is not None:
        tl.store(out_ptr, tl.sum(total) / divisor)


@triton.jit
def transducer_flows_kernel(
    flows_ptr: tl.tensor, alpha_ptr: tl.tensor, beta_ptr: tl.tensor, moves_ptr: tl.tensor, spans_ptr: tl.tensor,
    grad_loss_ptr: tl.tensor, grad_loss_stride: tl.tensor, divisor: tl.tensor, rows: tl.tensor, sequences: tl.tensor,
    most_frames: tl.tensor, most_width: tl.tensor, halvings: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A move's flow is the share of the probability that passes along it, times the incoming gradient."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sequence, t, u = locate_rows(spans_ptr, row, sequences, most_frames, most_width, halvings)
    start, frames, width = load_span(spans_ptr, sequence)
    inside = (t < frames) & (u < width)
    place, below = skewed(start, frames, width, t + u, u), skewed(start, frames, width, t + u + 1, u)
    before = tl.load(alpha_ptr + place, inside) - tl.load(beta_ptr + start, inside)
    after_blank = tl.load(beta_ptr + below, inside & (t + 1 < frames), other=float("-inf"))
    after_blank = tl.where((t + 1 == frames) & (u + 1 == width), 0.0, after_blank)
    after_label = tl.load(beta_ptr + below + 1, inside & (u + 1 < width), other=float("-inf"))
    # The gradient stays outside the exponential: as a logarithm inside it, it could not be negative.
    scale = tl.load(grad_loss_ptr + sequence * grad_loss_stride, inside).to(tl.float64) / divisor
    by_blank = scale * tl.exp(before + tl.load(moves_ptr + 2 * place, inside) + after_blank)
    by_label = scale * tl.exp(before + tl.load(moves_ptr + 2 * place + 1, inside) + after_label)
    tl.store(flows_ptr + 2 * row, tl.where(inside, by_blank, 0.0), row < rows)
    tl.store(flows_ptr + 2 * row + 1, tl.where(inside, by_label, 0.0), row < rows)


@triton.jit
def store_moves_gradient(
    grad_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    start: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    terms: tl.tuple,
) -> None:
    """The softmax's backward pass: the flow through the cell times the softmax, less each move's own flow."""
    row_max, log_sum, blank, by_blank, label, by_label = terms
    flows = (by_blank != 0) | (by_label != 0)  # Padding has no flow, and is not read.
    x = tl.load(logits_ptr + at, mask & flows).to(tl.float32)
    col = (at - start).to(tl.int32)
    grad = (by_blank + by_label) * quick_exp(x - row_max - log_sum)
    grad -= tl.where(col == blank, by_blank, tl.where(col == label, by_label, 0.0))
    tl.store(grad_ptr + at, tl.where(flows, grad, 0.0), mask)


@triton.jit
def transducer_loss_backward_kernel(
    grad_ptr: tl.tensor, logits_ptr: tl.tensor, gap: tl.tensor, stats_ptr: tl.tensor, flows_ptr: tl.tensor,
    next_labels_ptr: tl.tensor, rows: tl.tensor, classes: tl.tensor, blank: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """`gap` elements lie between two rows of the logits."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    is_row = row < rows
    row_max, log_sum = tl.load(stats_ptr + 2 * row, is_row), tl.load(stats_ptr + 2 * row + 1, is_row)
    by_blank, by_label = tl.load(flows_ptr + 2 * row, is_row), tl.load(flows_ptr + 2 * row + 1, is_row)
    terms = row_max, log_sum, blank, by_blank, tl.load(next_labels_ptr + row, is_row), by_label

    start, shifted_ptr = row * classes, logits_ptr + row * gap  # Now one offset serves both tensors.
    middle_start, middle_end, edge, is_edge = split_at_16(start, start + classes)
    for step in range(0, classes // 16 * 16, BLOCK_COLS):
        at = middle_start + step + tl.arange(0, BLOCK_COLS)[None, :]
        store_moves_gradient(grad_ptr, shifted_ptr, start, at, is_row & (at < middle_end), terms)
    store_moves_gradient(grad_ptr, shifted_ptr, start, edge, is_row & is_edge, terms)


# ---- Launchers ----


def _moves_tile(logits: Tensor, tiles: tuple[tuple[int, int, int], ...]) -> Tile:
    """A tile's columns cover a row's aligned middle."""
    rows, middle = len(logits), logits.shape[1] // 16 * 16
    elements, max_cols, warps = tiles[middle > 1024]
    # Each row also costs registers for its edges and its scalars.
    elements = min(elements, 8 * warps * max(next_power_of_2(middle), 32))
    return tile_for(logits, rows, middle, elements=elements, min_cols=32, max_cols=max_cols, warps=warps)


def _cells_grid(logits: Tensor, sequences: int, width: int) -> tuple[int, int, tuple[Any, ...]]:
    """For the kernels with a lane a row: (programs, a program's rows, what `locate_rows` needs to know)."""
    rows, frames = logits.shape[:-1].numel(), logits.shape[1] if logits.ndim == 4 else None
    block = block_for(logits, rows, 256, most=2**16)
    return cdiv(rows, block), block, (rows, sequences, frames, width, sequences.bit_length())


def _check_labels_on_cpu(labels: Tensor, label_lengths: Tensor, classes: int, blank: int) -> None:
    if labels.is_cpu:
        for sequence, (row, length) in enumerate(zip(labels.tolist(), label_lengths.tolist(), strict=True)):
            if bad := [label for label in row[:length] if not 0 <= label < classes or label == blank]:
                raise IndexError(
                    f"labels must be at least 0 and below {classes}, and not the blank, {blank}; "
                    f"got {bad[0]} in sequence {sequence}"
                )


def _forward_outputs(
    logits: Tensor, labels: Tensor, frame_lengths: Tensor, label_lengths: Tensor, blank: int, reduction: str,
    with_alpha: bool,
) -> list[Tensor]:  # fmt: skip
    rows = logits.shape[:-1].numel()
    loss = logits.new_empty(labels.shape[:1] if reduction == "none" else (), dtype=torch.float32)
    alpha, beta = (loss.new_empty(count, dtype=torch.float64) for count in (rows if with_alpha else 0, rows))
    moves, stats, next_labels = (
        loss.new_empty(rows, 2),
        loss.new_empty(rows, 2),
        loss.new_empty(rows, dtype=torch.int32),
    )
    return [loss, alpha, beta, moves, stats, next_labels, empty_spans(frame_lengths)]


@opaque(_forward_outputs)
def _forward(
    logits: Tensor, labels: Tensor, frame_lengths: Tensor, label_lengths: Tensor, blank: int, reduction: str,
    with_alpha: bool,
) -> list[Tensor]:  # fmt: skip
    """The loss, and then what the backward pass needs. The loss alone needs no alpha."""
    (sequences, most_labels), rows, classes = labels.shape, logits.shape[:-1].numel(), logits.shape[-1]
    limits = 1, logits.shape[1] if logits.ndim == 4 else 2**30, most_labels
    spans = lattice_spans(frame_lengths, label_lengths, limits, rows, "the number of rows of logits")
    _check_labels_on_cpu(labels, label_lengths, classes, blank)
    *outputs, _ = _forward_outputs(logits, labels, frame_lengths, label_lengths, blank, reduction, with_alpha)
    loss, alpha, beta, moves, stats, next_labels = outputs

    places, (programs, block, layout) = spans.new_empty(rows), _cells_grid(logits, sequences, most_labels + 1)
    launch(
        place_cells_kernel, programs, places, next_labels, labels.contiguous(), spans, *layout, classes, blank,
        BLOCK=block, **WITH_ASSERTIONS,
    )  # fmt: skip
    logits = as_rows(logits)
    tile = _moves_tile(logits, MOVES_TILES)
    launch(
        transducer_moves_kernel, tile.down, moves, stats, logits, logits.stride(0), places, next_labels, rows, classes,
        blank, BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    lanes = max(next_power_of_2(most_labels + 1), 32)
    launch(
        transducer_walk_kernel, sequences * (1 + with_alpha), beta, alpha, moves, spans, sequences, BLOCK=lanes,
        STAGES=3 if lanes <= 1024 else 1, num_warps=min(lanes // 32, 16),
    )  # fmt: skip
    divisor = {"none": None, "sum": 1, "mean": sequences}[reduction]
    launch(collect_losses_kernel, 1, loss, beta, spans, sequences, divisor, BLOCK=256)
    return [*outputs, spans]


def _backward_output(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


@opaque(_backward_output)
def _backward(
    logits: Tensor, kept: list[Tensor], grad_loss: Tensor, width: int, blank: int, mean: bool
) -> Tensor:
    alpha, beta, moves, stats, next_labels, spans = (tensor.contiguous() for tensor in kept)
    grad, flows, sequences = _backward_output(logits), torch.empty_like(moves), len(spans) - 1
    programs, block, layout = _cells_grid(logits, sequences, width)
    launch(
        transducer_flows_kernel, programs, flows, alpha, beta, moves, spans, grad_loss,
        grad_loss.stride(0) if grad_loss.ndim else 0, sequences if mean else 1, *layout, BLOCK=block,
    )  # fmt: skip
    logits = as_rows(logits)
    (rows, classes), tile = logits.shape, _moves_tile(logits, MOVES_BACKWARD_TILES)
    launch(
        transducer_loss_backward_kernel, tile.down, grad, logits, logits.stride(0) - classes, stats, flows,
        next_labels, rows, classes, blank, BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return grad


# ---- Autograd ----


class TransducerLoss(FusedFunction):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, frame_lengths: Tensor, label_lengths: Tensor, blank: int,
        reduction: str,
    ) -> Tensor:  # fmt: skip
        loss, *kept = _forward(logits, labels, frame_lengths, label_lengths, blank, reduction, True)
        ctx.save_for_backward(logits, *kept)
        ctx.width, ctx.blank, ctx.mean = labels.shape[1] + 1, blank, reduction == "mean"
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        logits, *kept = ctx.saved_tensors
        return (
            _backward(logits, kept, grad_loss, ctx.width, ctx.blank, ctx.mean), None, None, None, None, None,
        )  # fmt: skip


@planned
def transducer_loss(
    logits: Tensor, labels: Tensor, frame_lengths: Tensor, label_lengths: Tensor, *,
    blank: int = -1, reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """The RNN-T loss, in float32. `labels` is [sequences, most labels], and `"mean"` is over the sequences.

    `logits` is [sequences, frames, most labels + 1, classes] or, packed, [total, classes]. A negative `blank` counts
    from the last class, as in torchaudio's `rnnt_loss`.
    """
    check_tensors(logits=logits)
    if logits.ndim not in (2, 4) or not 0 < logits.shape[-1] <= 2**30:
        raise ValueError(
            "logits must have shape [sequences, frames, labels + 1, classes] or [total, classes], "
            f"with from 1 to 2³⁰ classes, got {list(logits.shape)}"
        )
    check_integers("labels", labels, logits.device)
    if labels.ndim != 2 or labels.shape[1] > MOST_LABELS:
        raise ValueError(
            f"labels must have shape [sequences, at most {MOST_LABELS}], got {list(labels.shape)}"
        )
    (sequences, most_labels), classes = labels.shape, logits.shape[-1]
    if logits.ndim == 4 and (
        logits.shape[0] != sequences or logits.shape[1] > 2**30 or logits.shape[2] != most_labels + 1
    ):
        raise ValueError(
            f"for these labels, logits must have shape [{sequences}, at most 2³⁰ frames, {most_labels + 1}, classes], "
            f"got {list(logits.shape)}"
        )
    check_lattice_lengths(frame_lengths, label_lengths, sequences, logits.device)
    if isinstance(blank, bool) or not isinstance(blank, int):
        raise TypeError(f"blank must be an int, got {type(blank).__name__}")
    if not -classes <= blank < classes:
        raise IndexError(f"blank must be from {-classes} to {classes - 1}, got {blank}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, got {reduction!r}")

    arguments = logits, labels, frame_lengths, label_lengths, blank % classes, reduction
    return record(TransducerLoss, *arguments) if needs_grad(logits) else _forward(*arguments, False)[0]
