"""GPT-2's forward pass without its head, against transformers' with the same random weights."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lecture_code import hardware
from lecture_code.benchmarks.steps import COMPILE_OPTIONS, Batch, Contender, StepCase, package_files
from lecture_code.models.gpt2 import GPT2, GPT2Config
from lecture_code.models.gpt2.checkpoint import transposed


def _draw(config: GPT2Config, batch: int) -> list[Batch]:
    torch.manual_seed(1)
    return [(torch.randint(config.vocab_size, (batch, config.n_positions), device=hardware.device()),)]


def _model(config: GPT2Config) -> GPT2:
    torch.manual_seed(0)
    with hardware.device():
        return GPT2(config).half().eval()


def _contender(forward: Callable[[Tensor], Tensor]) -> Contender:
    @torch.no_grad()
    def step(ids: Tensor) -> Mapping[str, Tensor]:
        return {"output": forward(ids)}

    return Contender(step, step, capture=False)


def with_transformers(config: GPT2Config, options: dict[str, Any] | None) -> Contender:
    import transformers  # It takes seconds, and only this case needs it.

    # Its quickest set-up: PyTorch's fused attention, and no cache to fill.
    settings = transformers.GPT2Config.from_dict(config.to_transformers() | {"use_cache": False})
    with hardware.device():
        model = transformers.AutoModel.from_config(settings, attn_implementation="sdpa", dtype=torch.float16)
    model.eval().load_state_dict(transposed(_model(config).transformer.state_dict()))
    forward = model if options is None else torch.compile(model, dynamic=False, options=options)
    return _contender(lambda ids: forward(ids).last_hidden_state)


def fused(config: GPT2Config) -> Contender:
    return _contender(_model(config).hidden_states)


def forward_case(config: GPT2Config, batch: int, target: float) -> StepCase:
    # No size here is odd, so there is nothing for the compiler to pad.
    modes = {"eager": None, **{name: COMPILE_OPTIONS[name] for name in ("torch.compile", "max-autotune")}}
    return StepCase(
        name="gpt2_forward",
        group="gpt2",
        title=f"GPT-2 without its head against transformers, forward, {batch}×{config.n_positions}, float16",
        draw=partial(_draw, config, batch),
        peers={name: partial(with_transformers, config, options) for name, options in modes.items()},
        ours=partial(fused, config),
        tolerance=0.005,
        target=target,
        sources=package_files(
            "benchmarks/gpt2_cases.py", "models/gpt2/fused.py", "models/gpt2/eager.py", "kernels/linear.py",
            "kernels/attention.py", "kernels/layer_norm.py", "kernels/token_embedding.py",
        ),
        timer="wall",
        dtype=torch.float16,
    )  # fmt: skip
