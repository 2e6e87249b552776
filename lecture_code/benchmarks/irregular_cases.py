"""The transducer's joint and loss on a ragged batch, and the kernels of 2:4 sparsity."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lecture_code import hardware, kernels
from lecture_code.benchmarks.steps import Batch, Contender, StepCase, package_files
from lecture_code.kernels.parts.lattices import lattice_mask
from lecture_code.kernels.transducer_loss import transducer_moves_reference, transducer_walk_reference

Function = Callable[..., Tensor]
DROPOUT_P = 0.1


def _sources(*kernel_files: str) -> list[Path]:
    return package_files("benchmarks/irregular_cases.py", *(f"kernels/{name}.py" for name in kernel_files))


def _compiled(function: Function) -> Function:
    return torch.compile(function, dynamic=False)


def _lengths(sequences: int, frames: int, labels: int) -> tuple[Tensor, Tensor]:
    """Evenly from half the longest to the longest. More frames go with more labels, so 58% of the cells are real."""
    share = torch.linspace(1, 0.5, sequences, device=hardware.device())
    return (share * frames).round().int(), (share * labels).round().int()


def _normal(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.randn(shape, device=hardware.device(), dtype=dtype or hardware.half_dtype())


def _both_passes(function: Function, leaves: Sequence[Tensor], grad_out: Tensor) -> Mapping[str, Tensor]:
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    out = function(*leaves)
    grads = torch.autograd.grad(out, leaves, grad_out.to(out.dtype))
    return {"output": out.detach(), **{f"gradient {place + 1}": grad for place, grad in enumerate(grads)}}


# ---- The joint ----
#
# The peers are handed the mask and the packed rows' indices, so that they too need not wait for the GPU.


def _joint_padded(f: Tensor, g: Tensor, inside: Tensor, dropout_p: float) -> Tensor:
    return F.dropout(torch.where(inside[..., None], f[:, :, None] + g[:, None], 0).relu(), dropout_p)


def _joint_then_pack(f: Tensor, g: Tensor, rows: Tensor, dropout_p: float) -> Tensor:
    return F.dropout((f[:, :, None] + g[:, None]).flatten(0, 2).index_select(0, rows).relu(), dropout_p)


def _joint_gathered(f: Tensor, g: Tensor, rows: Tensor, dropout_p: float) -> Tensor:
    """Never padded. Its backward pass adds with atomics, which in 16 bits would lose much of the sum."""
    frames, width = f.shape[1], g.shape[1]
    from_f = f.float().flatten(0, 1).index_select(0, rows // width)
    from_g = g.float().flatten(0, 1).index_select(0, rows // (frames * width) * width + rows % width)
    return F.dropout((from_f + from_g).to(f.dtype).relu(), dropout_p)


def _joint_contender(joint: Function) -> Contender:
    def step(f: Tensor, g: Tensor, grad_out: Tensor, dropout_p: float = DROPOUT_P) -> Mapping[str, Tensor]:
        return _both_passes(partial(joint, dropout_p=dropout_p), [f, g], grad_out)

    return Contender(step, partial(step, dropout_p=0.0), capture=True)


def joint_case(sequences: int, frames: int, labels: int, cols: int, packed: bool) -> StepCase:
    def inside() -> Tensor:
        return lattice_mask(*_lengths(sequences, frames, labels), frames, labels + 1)

    def draw() -> list[Batch]:
        torch.manual_seed(0)
        rows = (int(inside().sum()),) if packed else inside().shape
        return [
            (_normal(sequences, frames, cols), _normal(sequences, labels + 1, cols), _normal(*rows, cols))
        ]

    def peer(function: Function, compiled: bool) -> Contender:
        cells = {"rows": inside().flatten().nonzero()[:, 0]} if packed else {"inside": inside()}
        return _joint_contender(partial(_compiled(function) if compiled else function, **cells))

    def ours() -> Contender:
        frame_lengths, label_lengths = _lengths(sequences, frames, labels)
        return _joint_contender(
            partial(
                kernels.transducer_joint, frame_lengths=frame_lengths, label_lengths=label_lengths, relu=True,
                packed=packed, total=int(inside().sum()) if packed else None,
            )
        )  # fmt: skip

    eager, layout = (_joint_then_pack, "packed") if packed else (_joint_padded, "padded")
    peers = {"eager": partial(peer, eager, False), "torch.compile": partial(peer, eager, True)}
    return StepCase(
        name=f"transducer_joint_{layout}",
        group="transducer_joint",
        title=f"transducer joint, ReLU, dropout, {layout}, both passes, {sequences}×{frames}×{labels + 1}×{cols}",
        draw=draw,
        peers=peers | ({"compile, gathered": partial(peer, _joint_gathered, True)} if packed else {}),
        ours=ours,
        tolerance=0.01,
        sources=_sources("transducer_joint"),
        timer="graph",
    )


# ---- The loss ----


def _loss_contender(loss: Function, capture: bool) -> Contender:
    def step(logits: Tensor, *indices: Tensor) -> Mapping[str, Tensor]:
        return _both_passes(lambda x: loss(x, *indices), [logits], logits.new_ones(len(logits)))

    return Contender(step, step, capture)


def _loss_in_pytorch(compiled: bool) -> Contender:
    """The loop over the diagonals would be unrolled into thousands of nodes, so only the log-softmax is compiled.

    A CUDA graph spares both peers the host time of the loop's launches.
    """
    moves: Function = _compiled(transducer_moves_reference) if compiled else transducer_moves_reference

    def loss(logits: Tensor, labels: Tensor, *lengths: Tensor) -> Tensor:
        return transducer_walk_reference(moves(logits, labels, *lengths, -1), *lengths)

    return _loss_contender(loss, capture=True)


def _loss_in_torchaudio() -> Contender:
    from torchaudio.functional import rnnt_loss

    # It reads the lengths on the host, so it cannot be captured.
    return _loss_contender(partial(rnnt_loss, reduction="none"), capture=False)


def loss_case(sequences: int, frames: int, labels: int, classes: int) -> StepCase:
    def draw() -> list[Batch]:
        torch.manual_seed(0)
        # torchaudio has no bfloat16.
        logits = _normal(sequences, frames, labels + 1, classes, dtype=torch.float16)
        targets = torch.randint(classes - 1, (sequences, labels), device=logits.device, dtype=torch.int32)
        return [(logits, targets, *_lengths(sequences, frames, labels))]

    return StepCase(
        name=f"transducer_loss_{classes}",
        group="transducer_loss",
        title=f"transducer loss, both passes, {sequences}×{frames}×{labels + 1}×{classes}, float16",
        draw=draw,
        peers={"eager": partial(_loss_in_pytorch, False), "torch.compile": partial(_loss_in_pytorch, True)},
        rivals={"torchaudio": _loss_in_torchaudio},
        ours=partial(_loss_contender, partial(kernels.transducer_loss, reduction="none"), capture=False),
        tolerance=0.01,
        sources=_sources("transducer_loss"),
        timer="wall",
        dtype=torch.float16,
    )


# ---- 2:4 sparsity ----
#
# The peers compare, as the kernels do. Sorting groups of four, as the references do, would be no rival.


def _score_by_comparing(weight: Tensor) -> Tensor:
    a, b, c, d = weight.abs().unflatten(-1, (-1, 4)).unbind(-1)
    one, other = a.maximum(b).maximum(c.minimum(d)), c.maximum(d).maximum(a.minimum(b))
    return (one.float() + other).sum(-1)


def _mask_by_comparing(weight: Tensor) -> Tensor:
    a, b, c, d = weight.abs().unflatten(-1, (-1, 4)).unbind(-1)
    ab, ac, ad, bc, bd, cd = a >= b, a >= c, a >= d, b >= c, b >= d, c >= d
    wins = (ab, ac, ad), (~ab, bc, bd), (~ac, ~bc, cd), (~ad, ~bd, ~cd)
    return torch.stack([(x & y) | (z & (x | y)) for x, y, z in wins], -1).flatten(-2)


def sparsity_case(ours: Function, eager: Function, title: str, rows: int, cols: int) -> StepCase:
    def draw() -> list[Batch]:
        torch.manual_seed(0)
        return [(_normal(rows, cols),)]

    def contender(function: Function) -> Contender:
        def step(weight: Tensor) -> Mapping[str, Tensor]:
            return {"output": function(weight)}

        return Contender(step, step, capture=True)

    return StepCase(
        name=ours.__name__,
        group="sparsity",
        title=f"2:4 sparsity, {title}, {rows}×{cols}",
        draw=draw,
        peers={"eager": partial(contender, eager), "torch.compile": lambda: contender(_compiled(eager))},
        ours=partial(contender, ours),
        tolerance=1e-4,
        sources=_sources("sparsity_*"),
        timer="graph",
    )


def sparsity_cases(rows: int, cols: int, searched: int) -> tuple[StepCase, ...]:
    return (
        sparsity_case(kernels.sparsity_score, _score_by_comparing, "the score", rows, cols),
        sparsity_case(kernels.sparsity_mask, _mask_by_comparing, "the mask", rows, cols),
        sparsity_case(
            kernels.swap_gains, kernels.swap_gains_reference, "all swaps' gains", searched, searched
        ),
    )


CASES = (
    joint_case(32, 300, 80, 640, packed=True),
    joint_case(32, 300, 80, 640, packed=False),
    loss_case(32, 300, 80, 1024),
    loss_case(16, 200, 60, 4097),
    *sparsity_cases(14336, 4096, searched=1024),
)
