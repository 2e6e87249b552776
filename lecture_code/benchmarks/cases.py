"""What `lecture-code bench` measures."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lecture_code import cuda, kernels
from lecture_code.benchmarks import (
    attention_cases,
    decoding_cases,
    dlrm_steps,
    gpt2_cases,
    head_cases,
    host_cases,
    irregular_cases,
    llama_cases,
    lora_steps,
    matmul_cases,
    training_cases,
    transformer_cases,
)
from lecture_code.benchmarks.operations import CUDA, TRITON, Case, Operation, Shape, Timer
from lecture_code.benchmarks.steps import StepCase, package_files
from lecture_code.cuda.tensor_cores import runs_hopper
from lecture_code.models.dlrm import DLRMConfig
from lecture_code.models.gpt2 import GPT2Config


def _sources(operation: Operation, with_cuda: bool) -> list[Path]:
    name = operation.__name__
    return package_files(f"kernels/{name}.py", *([f"cuda/**/{name}.[cp][uy]"] if with_cuda else []))


# ---- Pointwise ----


def _pointwise_eager(x: Tensor, y: Tensor, bias: Tensor) -> Tensor:
    return (x + 0.5 * y + bias).sigmoid()


def _pointwise_fused(bias_act: Operation, x: Tensor, y: Tensor, bias: Tensor) -> Tensor:
    return bias_act(x, bias, other=y, scale=0.5, activation="sigmoid")


def _pointwise(rows: int, cols: int, timer: Timer) -> Case:
    return Case(
        name=f"pointwise_{rows}x{cols}",
        group="pointwise",
        title=f"sigmoid(x + 0.5y + b), {rows}×{cols}",
        inputs=[((rows, cols), 1), ((rows, cols), 1), ((cols,), 1)],
        eager=_pointwise_eager,
        ours={
            TRITON: partial(_pointwise_fused, kernels.bias_act),
            CUDA: partial(_pointwise_fused, cuda.bias_act),
        },
        sources=_sources(kernels.bias_act, with_cuda=True),
        timer=timer,
    )


# ---- Row sums ----


def _row_sum_eager(x: Tensor) -> Tensor:
    return x.sum(-1)  # With a scale, eager would need three passes, and be no rival.


def _row_sum(rows: int, cols: int, timer: Timer = "kernel") -> Case:
    return Case(
        name=f"row_sum_{rows}x{cols}",
        group="row_sum",
        title=f"row sum, {rows}×{cols}",
        inputs=[((rows, cols), 1)],
        eager=_row_sum_eager,
        ours={TRITON: kernels.row_sum, CUDA: cuda.row_sum},
        sources=_sources(kernels.row_sum, with_cuda=True),
        timer=timer,
    )


# ---- The LoRA MLP ----


def _lora_mlp_eager(*tensors: Tensor) -> Tensor:
    return kernels.lora_mlp_reference(*tensors, scale=0.5)


def _lora_mlp(batch: int, inputs: int, hidden: int, outputs: int) -> Case:
    def layer(fan_in: int, fan_out: int, rank: int = 5) -> list[tuple[Shape, float]]:
        weight, lora_a = ((fan_out, fan_in), fan_in**-0.5), ((rank, fan_in), fan_in**-0.5)
        return [weight, ((fan_out,), 1), lora_a, ((fan_out, rank), rank**-0.5)]

    return Case(
        name=f"lora_mlp_{batch}",
        group="lora_mlp",
        title=f"LoRA MLP {inputs}→{hidden}→{outputs}, batch {batch}",
        inputs=[((batch, inputs), 1), *layer(inputs, hidden), *layer(hidden, outputs)],
        eager=_lora_mlp_eager,
        ours={TRITON: partial(kernels.lora_mlp, scale=0.5)},
        sources=_sources(kernels.lora_mlp, with_cuda=False),
        timer="graph",
        has_matmul=True,
    )


CASES = (
    _pointwise(16384, 4096, "kernel"),
    _pointwise(128, 512, "wall"),
    # Without a graph, torch.compile's work on the host can leak into so short a timing, and flatter us.
    _row_sum(1024, 1024, timer="graph"),
    _row_sum(16384, 8192),
    _row_sum(2097152, 64),
    _row_sum(8, 16777216),
    _row_sum(4096, 50257),
    _lora_mlp(7, 16, 8, 4),
    _lora_mlp(65536, 256, 128, 64),
    *transformer_cases.CASES,
    *attention_cases.CASES,
    *matmul_cases.CASES,
    *training_cases.CASES,
)

_KAGGLE, _MAIN = DLRMConfig.load("kaggle"), DLRMConfig.load("main")
STEP_CASES = (
    lora_steps.layer_case(8192, 4096, dropout_p=0.1),
    lora_steps.layer_case(8192, 4096, dropout_p=0.0),
    lora_steps.layer_case(8192, 768, dropout_p=0.1),
    dlrm_steps.dot_case(_KAGGLE, 65536),
    dlrm_steps.dot_case(_KAGGLE, 2048),
    dlrm_steps.dot_case(_KAGGLE, 128),
    dlrm_steps.outer_case(_MAIN, half=True),
    dlrm_steps.outer_case(_MAIN, half=False),
    gpt2_cases.forward_case(GPT2Config(), batch=32),
    gpt2_cases.training_case(GPT2Config(vocab_size=50304), batch=16),
    *head_cases.CASES,
    *llama_cases.CASES,
    *decoding_cases.CASES,
    *training_cases.STEP_CASES,
    *irregular_cases.CASES,
    *host_cases.CASES,
)
ALL_CASES: tuple[Case | StepCase, ...] = (*CASES, *STEP_CASES)


def select(names: Sequence[str]) -> list[Case | StepCase]:
    """The cases with these names or in these groups; all of them if there are no names."""
    known = list(dict.fromkeys(name for case in ALL_CASES for name in (case.group, case.name)))
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"there is no case or group named {unknown[0]!r}; choose from {', '.join(known)}")
    return [case for case in ALL_CASES if not names or case.name in names or case.group in names]


def select_for(device: torch.device, names: Sequence[str]) -> list[Case | StepCase]:
    """As `select`. A case that this card cannot run is left out, or refused if it was asked for."""
    chosen = select(names)
    beyond = [] if runs_hopper(device) else [case for case in chosen if case in matmul_cases.CASES]
    if names and beyond:
        raise ValueError(f"{beyond[0].name} needs a Hopper card, such as an H100")
    return [case for case in chosen if case not in beyond]
