"""What a call costs the host: the wall clock in a loop, on tensors so small that the GPU waits."""

from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lecture_code import hardware, kernels
from lecture_code.benchmarks import dlrm_steps
from lecture_code.benchmarks.operations import Operation, Shape
from lecture_code.benchmarks.steps import Batch, Contender, StepCase, package_files
from lecture_code.models.dlrm import DLRMConfig

ROWS, WIDTH, RANK = 128, 768, 16


def _draw(*shapes: Shape) -> list[Batch]:
    """The rows, the gradient of the output, and then the parameters."""
    torch.manual_seed(1)
    tensors = [torch.randn(ROWS, WIDTH), torch.randn(ROWS, WIDTH)]
    tensors += [torch.randn(shape) / shape[-1] ** (0.5 * (len(shape) - 1)) for shape in shapes]
    return [tuple(tensor.to(hardware.device(), hardware.half_dtype()) for tensor in tensors)]


def _contender(function: Operation, shapes: tuple[Shape, ...], trained: tuple[int, ...]) -> Contender:
    """It has tensors of its own, so that the loop holds nothing but the call."""
    ((x, grad_out, *parameters),) = _draw(*shapes)
    inputs = x, *parameters
    leaves = [inputs[place].requires_grad_() for place in trained]

    def step() -> tuple[Tensor, ...]:
        out = function(*inputs)
        return (out, *torch.autograd.grad(out, leaves, grad_out)) if leaves else (out,)

    def probe() -> Mapping[str, Tensor]:
        return {f"result {place}": tensor.detach() for place, tensor in enumerate(step())}

    return Contender(step, probe, capture=False)


def _case(
    name: str, title: str, eager: Operation, ours: Operation, file: str, *shapes: Shape, trained: tuple[int, ...] = ()
) -> StepCase:  # fmt: skip
    return StepCase(
        name=f"host_{name}",
        group="host",
        title=f"{title}, {ROWS}×{WIDTH}",
        draw=lambda: [()],
        peers={"eager": partial(_contender, eager, shapes, trained)},
        ours=partial(_contender, ours, shapes, trained),
        tolerance=0.02,
        sources=package_files("benchmarks/host_cases.py", f"kernels/{file}.py"),
        timer="wall",
    )


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, (WIDTH,), weight, bias)


def _linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def scheduler_case(config: DLRMConfig, rows: int) -> StepCase:
    return StepCase(
        name="host_dlrm_scheduler",
        group="host",
        title=f"DLRM SGD step and its scheduler's, batch {rows}",
        draw=partial(dlrm_steps.draw_batches, config, rows),
        peers={"fixed rate": partial(dlrm_steps.fused, config)},
        ours=partial(dlrm_steps.fused, config, scheduled=True),
        tolerance=0.02,
        sources=dlrm_steps.SOURCES,
        timer="wall",
    )


_VECTOR, _SQUARE = (WIDTH,), (WIDTH, WIDTH)
_NORM = _layer_norm, kernels.layer_norm, "layer_norm", _VECTOR, _VECTOR
CASES = (
    _case("layer_norm", "layer norm", *_NORM),
    _case("layer_norm_backward", "layer norm forward and backward", *_NORM, trained=(0, 1, 2)),
    _case(
        "linear_gelu", "linear + GELU", _linear_gelu, partial(kernels.linear, activation="gelu"), "linear",
        _SQUARE, _VECTOR,
    ),
    _case(
        "lora_linear", "LoRA layer, forward and backward", partial(kernels.lora_linear_reference, scale=0.5),
        partial(kernels.lora_linear, scale=0.5), "lora_linear", _SQUARE, _VECTOR, (RANK, WIDTH), (WIDTH, RANK),
        trained=(0, 3, 4),
    ),
    scheduler_case(DLRMConfig.load("kaggle"), 2048),
)  # fmt: skip
