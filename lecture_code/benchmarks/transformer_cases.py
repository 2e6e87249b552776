"""The cases of a transformer's layer norm, its linear layer with GELU, and its loss."""

import importlib
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lecture_code import kernels
from lecture_code.benchmarks.operations import TRITON, Case
from lecture_code.benchmarks.steps import package_files
from lecture_code.lab.internals import cublas_linear_gelu


def _liger(name: str) -> Any:
    """Liger is optional, so it is imported only when it is called."""
    return getattr(importlib.import_module("liger_kernel.ops"), name).apply


def _layer_norm_eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def _layer_norm_liger(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _liger("LigerLayerNormFunction")(x, weight, bias, 1e-5)


def layer_norm_case(rows: int, cols: int, backward: bool) -> Case:
    return Case(
        name=f"layer_norm_{rows}x{cols}" + ("_backward" if backward else ""),
        group="layer_norm",
        title=f"layer norm{' forward and backward' if backward else ''}, {rows}×{cols}",
        inputs=[((rows, cols), 1), ((cols,), 1), ((cols,), 1)],
        eager=_layer_norm_eager,
        rivals={"Liger": _layer_norm_liger},
        ours={TRITON: kernels.layer_norm},
        sources=package_files("kernels/layer_norm.py"),
        timer="graph" if backward else "kernel",
        backward=backward,
    )


def _linear_gelu_eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def linear_gelu_case(rows: int, inputs: int, outputs: int) -> Case:
    return Case(
        name=f"linear_gelu_{rows}x{inputs}x{outputs}",
        group="linear_gelu",
        title=f"linear + GELU, {rows}×{inputs}×{outputs}",
        inputs=[((rows, inputs), 1), ((outputs, inputs), inputs**-0.5), ((outputs,), 1)],
        eager=_linear_gelu_eager,
        rivals={"cuBLAS epilogue": cublas_linear_gelu},
        ours={TRITON: partial(kernels.linear, activation="gelu")},
        sources=package_files("kernels/linear.py"),
        has_matmul=True,
        dtype=torch.float16,
    )


def _cross_entropy_eager(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target)


def _cross_entropy_liger(logits: Tensor, target: Tensor) -> Tensor:
    return _liger("LigerCrossEntropyFunction")(logits, target, None)[0]


def cross_entropy_case(rows: int, classes: int) -> Case:
    return Case(
        name=f"cross_entropy_{rows}x{classes}",
        group="cross_entropy",
        title=f"cross entropy forward and backward, {rows}×{classes}",
        inputs=[((rows, classes), 1), ((rows,), range(classes))],
        eager=_cross_entropy_eager,
        rivals={"Liger": _cross_entropy_liger},  # It waits for the GPU, so the case cannot be graphed.
        ours={TRITON: kernels.cross_entropy},
        sources=package_files("kernels/cross_entropy.py"),
        backward=True,
    )


CASES = (
    layer_norm_case(65536, 768, backward=False),
    layer_norm_case(16384, 4096, backward=False),
    layer_norm_case(65536, 768, backward=True),
    layer_norm_case(16384, 4096, backward=True),
    linear_gelu_case(32768, 768, 3072),
    cross_entropy_case(8192, 50257),
)
