"""The top rungs of lesson 20's two ladders, against cuBLAS, which is what eager and `torch.compile` call."""

import torch
from torch import Tensor

from lecture_code.benchmarks.operations import CUDA, TRITON, Case, Operation
from lecture_code.benchmarks.steps import package_files
from lecture_code.cuda.tensor_cores import hopper_matmul, mma_matmul


def _eager(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def _matmul(side: int, ours: dict[str, Operation]) -> Case:
    return Case(
        name=f"matmul_{side}",
        group="matmul",
        title=f"matmul on the tensor cores, {side}³",
        inputs=[((side, side), 1)] * 2,
        eager=_eager,
        ours=ours,
        sources=package_files("cuda/tensor_cores/hopper.py", "cuda/tensor_cores/mma.py"),
        dtype=torch.bfloat16,
    )


CASES = _matmul(4096, {TRITON: hopper_matmul, CUDA: mma_matmul}), _matmul(8192, {TRITON: hopper_matmul})
