"""The forward and backward pass of one LoRA layer: the gradients of its input and of its adapter."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lecture_code import hardware
from lecture_code.benchmarks.steps import COMPILE_OPTIONS, Batch, Contender, StepCase, package_files
from lecture_code.models import lora

RANK, ALPHA = 16, 32


def _draw(tokens: int, width: int) -> list[Batch]:
    torch.manual_seed(1)
    return [tuple(torch.randn(2, tokens, width, device=hardware.device(), dtype=hardware.half_dtype()))]


def _base(width: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width, device=hardware.device(), dtype=hardware.half_dtype()))


def _contender(model: nn.Module, options: dict[str, Any] | None) -> Contender:
    adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.manual_seed(2)
    for parameter in adapter:
        nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5)
    forward = model if options is None else torch.compile(model, dynamic=False, options=options)

    def step(x: Tensor, grad_out: Tensor) -> Mapping[str, Tensor]:
        out = forward(x := x.detach().requires_grad_())
        grads = torch.autograd.grad(out, [x, *adapter], grad_out)
        return dict(zip(("output", "x.grad", "A.grad", "B.grad"), (out.detach(), *grads), strict=True))

    def probe(*batch: Tensor) -> Mapping[str, Tensor]:
        model.eval()
        found = step(*batch)
        model.train()
        return found

    return Contender(step, probe, capture=True)


def with_peft(width: int, dropout_p: float, options: dict[str, Any] | None) -> Contender:
    import peft  # It takes seconds, and only these cases need it.

    config = peft.LoraConfig(target_modules=["0"], r=RANK, lora_alpha=ALPHA, lora_dropout=dropout_p)
    # By default PEFT would run the adapter in float32, which is slower and not our precision.
    return _contender(peft.get_peft_model(_base(width), config, autocast_adapter_dtype=False), options)


def fused(width: int, dropout_p: float) -> Contender:
    model = _base(width)
    lora.add_adapters(model, "0", rank=RANK, alpha=ALPHA, dropout_p=dropout_p, dtype=hardware.half_dtype())
    return _contender(model, None)


def layer_case(tokens: int, width: int, dropout_p: float) -> StepCase:
    modes: dict[str, dict[str, Any] | None] = {"eager": None, **COMPILE_OPTIONS}
    return StepCase(
        name=f"lora_linear_{width}" + ("_dropout" if dropout_p else ""),
        group="lora_linear",
        title=f"LoRA layer against PEFT, forward and backward, width {width}, dropout {dropout_p:g}",
        draw=partial(_draw, tokens, width),
        peers={name: partial(with_peft, width, dropout_p, options) for name, options in modes.items()},
        ours=partial(fused, width, dropout_p),
        tolerance=0.02,
        sources=package_files("benchmarks/lora_steps.py", "models/lora/layer.py", "kernels/lora_linear.py"),
        timer="graph",
    )  # fmt: skip
