"""The cases of the focal loss, index_mul and the optimiser."""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lecture_code import hardware, kernels
from lecture_code.benchmarks.operations import TRITON, Case, Operation, Shape
from lecture_code.benchmarks.steps import Batch, Contender, StepCase, package_files

ANCHORS = 120_087  # RetinaNet's, in an image of 800×800.


def _one_hot(logits: Tensor, labels: Tensor) -> Tensor:
    return (labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)).to(logits.dtype)


def _total(loss: Tensor, labels: Tensor, count: Tensor) -> Tensor:
    rows = loss.sum(-1, dtype=torch.promote_types(loss.dtype, torch.float32))
    return (rows * (labels != -2)).sum() / count.clamp(min=1)


def _focal_eager(logits: Tensor, labels: Tensor, count: Tensor) -> Tensor:
    """Leaner than the reference, which also keeps a NaN in an ignored row out of the gradient."""
    target = _one_hot(logits, labels)
    entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return _total((0.75 - 0.5 * target) * (target - logits.sigmoid()).square() * entropy, labels, count)


def _focal_torchvision(logits: Tensor, labels: Tensor, count: Tensor) -> Tensor:
    loss = importlib.import_module("torchvision.ops").sigmoid_focal_loss(logits, _one_hot(logits, labels))
    return _total(loss, labels, count)


def focal_loss_case(images: int, anchors: int, classes: int, scaled: bool) -> Case:
    """`scaled` multiplies the loss, so the gradient that our forward pass writes is of no use."""

    def contender(loss: Operation) -> Operation:
        return (lambda *inputs: 0.25 * loss(*inputs)) if scaled else loss

    shape = images, anchors, classes
    return Case(
        name=f"focal_loss_{'x'.join(map(str, shape))}" + ("_scaled" if scaled else ""),
        group="focal_loss",
        title=f"{'scaled ' if scaled else ''}focal loss forward and backward, {'×'.join(map(str, shape))}",
        inputs=[(shape, 2), (shape[:-1], range(-2, classes)), ((), range(500, 1000))],
        eager=contender(_focal_eager),
        rivals={"torchvision": contender(_focal_torchvision)},
        ours={TRITON: contender(kernels.sigmoid_focal_loss)},
        sources=package_files("kernels/sigmoid_focal_loss.py"),
        timer="graph",
        backward=True,
    )


def _index_select_mul(table: Tensor, other: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index) * other  # Its backward pass uses atomics, where table[index] sorts.


def index_mul_case(entries: int, rows: int, cols: int) -> Case:
    return Case(
        name=f"index_mul_{entries}x{rows}x{cols}",
        group="index_mul",
        title=f"index_mul forward and backward, {rows}×{cols} from {entries} rows",
        inputs=[((entries, cols), 1), ((rows, cols), 1), ((rows,), range(entries))],
        eager=kernels.index_mul_reference,
        rivals={"index_select": _index_select_mul},
        ours={TRITON: kernels.index_mul},
        sources=package_files("kernels/index_mul.py"),
        timer="graph",
        dtype=torch.float32,  # In 16 bits, the peers would add up a gradient in 16 bits.
        backward=True,
    )


def gpt2_shapes(width: int = 768, layers: int = 12) -> list[Shape]:
    linears = (3 * width, width), (width, width), (4 * width, width), (width, 4 * width)
    block = [*linears, *(shape[:1] for shape in linears), *[(width,)] * 4]
    return [(50257, width), (1024, width), *block * layers, (width,), (width,)]


def adapter_shapes(rank: int = 8) -> list[Shape]:
    """LoRA's two matrices for each linear layer of GPT-2: so little work that the host's time is what counts."""
    linears = [shape for shape in gpt2_shapes()[2:] if len(shape) == 2]
    return [shape for outputs, inputs in linears for shape in ((rank, inputs), (outputs, rank))]


def _optimiser(kind: Callable[..., torch.optim.Optimizer], shapes: Sequence[Shape]) -> Contender:
    params = [torch.full(shape, 0.02, device=hardware.device(), requires_grad=True) for shape in shapes]
    groups = [{"params": [param for param in params if param.ndim == 2], "weight_decay": 0.1}]
    if vectors := [param for param in params if param.ndim == 1]:
        groups.append({"params": vectors, "weight_decay": 0.0})
    optimiser = kind(groups, lr=1e-3)

    def probe(gradients: Tensor) -> dict[str, Tensor]:
        for param, grad in zip(params, gradients.split([param.numel() for param in params]), strict=True):
            param.grad = grad.view_as(param).clone()
        optimiser.step()
        return {"update": torch.cat([param.detach().flatten()[::7] - 0.02 for param in params])}

    return Contender(step=lambda _: optimiser.step(), probe=probe, capture=False)


def adam_case(name: str, what: str, shapes: Sequence[Shape]) -> StepCase:
    def draw() -> list[Batch]:
        generator = torch.Generator(hardware.device()).manual_seed(0)
        return [(torch.randn(sum(map(math.prod, shapes)), device=hardware.device(), generator=generator),)]

    return StepCase(
        name=f"adamw_{name}",
        group="adamw",
        title=f"AdamW step, {what} ({len(shapes)} tensors)",
        draw=draw,
        peers={
            "eager": partial(_optimiser, torch.optim.AdamW, shapes),  # On a GPU, that means foreach=True.
            "fused=True": partial(_optimiser, partial(torch.optim.AdamW, fused=True), shapes),
        },
        ours=partial(_optimiser, kernels.FusedAdamW, shapes),
        tolerance=1e-4,
        sources=package_files("kernels/fused_adam.py"),
        timer="wall",
        dtype=torch.float32,
    )


CASES = (
    focal_loss_case(8, ANCHORS, 91, scaled=False),
    focal_loss_case(8, ANCHORS, 80, scaled=True),
    index_mul_case(16384, 1048576, 128),
)
STEP_CASES = (
    adam_case("gpt2", "GPT-2", gpt2_shapes()),
    adam_case("lora", "GPT-2's LoRA adapters", adapter_shapes()),
)
