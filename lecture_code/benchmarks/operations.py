"""A case that is one operation: every contender is a function of the same tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from lecture_code import hardware
from lecture_code.lab import accuracy
from lecture_code.lab.fingerprint import fingerprint

Operation = Callable[..., Tensor]
Shape = tuple[int, ...]
Timer = Literal["kernel", "wall", "graph"]

TRITON, CUDA = "Triton", "CUDA C++"
# Other libraries do not promise our accuracy rule. This shows that they do the same job.
RIVAL_TOLERANCE = 0.02


@dataclass(frozen=True)
class Case:
    name: str
    group: str  # Cases of one group share a picture.
    title: str
    # Each argument's shape, and the deviation of its normal values or the range of its indices.
    inputs: Sequence[tuple[Shape, float | range]]
    eager: Operation
    ours: Mapping[str, Operation]
    sources: Sequence[Path]
    timer: Timer = "kernel"
    has_matmul: bool = False  # Then max-autotune is a peer too.
    dtype: torch.dtype | None = None  # By default, the 16-bit type that the card is good at.
    backward: bool = False  # Then a call also takes the gradient of every floating-point input.
    # More peers. One that cannot run is left out.
    rivals: Mapping[str, Operation] = field(default_factory=dict)

    @property
    def code(self) -> list[object]:
        return [self.eager, *self.sources]

    @property
    def code_hash(self) -> str:
        return fingerprint(self.code)


def draw_inputs(case: Case) -> list[Tensor]:
    """The arguments and then, with `backward`, the gradient of the output."""
    device, dtype = hardware.device(), case.dtype or hardware.half_dtype()
    generator = torch.Generator(device).manual_seed(0)

    def draw(shape: Shape, values: float | range) -> Tensor:
        if isinstance(values, range):
            return torch.randint(values.start, values.stop, shape, device=device, generator=generator)
        return (values * torch.randn(shape, device=device, generator=generator)).to(dtype)

    inputs = [draw(*each) for each in case.inputs]
    if case.backward:
        out = case.eager(*inputs)
        inputs.append(draw(out.shape, 1) if out.ndim else torch.ones_like(out))  # A loss is sent a 1.
    return inputs


def _with_gradients(contender: Operation, *inputs: Tensor) -> list[Tensor]:
    arguments = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs[:-1]]
    out = contender(*arguments)
    return [out.detach(), *torch.autograd.grad(out, [t for t in arguments if t.requires_grad], inputs[-1])]


def as_timed(case: Case, contender: Operation) -> Callable[..., object]:
    return partial(_with_gradients, contender) if case.backward else contender


def _results(case: Case, contender: Operation, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output and then, with `backward`, the gradients."""
    return _with_gradients(contender, *inputs) if case.backward else [contender(*inputs)]


def copies(inputs: Sequence[Tensor]) -> list[Tensor]:
    """For a rival, which may write over its arguments, as Liger's cross entropy does. Copying is not timed."""
    return [tensor.clone() for tensor in inputs]


def check(case: Case, contenders: Mapping[str, Operation], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Raise an AssertionError if a contender's result or one of its gradients is wrong. Returns eager's."""
    eager = _results(case, case.eager, inputs)
    exact = _results(case, case.eager, [t.double() if t.is_floating_point() else t for t in inputs])
    for name, contender in contenders.items():
        found = _results(case, contender, copies(inputs) if name in case.rivals else inputs)
        for place, (actual, rounded, true) in enumerate(zip(found, eager, exact, strict=True)):
            what = f"{name}'s {f'gradient {place}' if place else 'result'} in {case.name}"
            if name not in case.rivals:
                accuracy.assert_as_accurate(actual, rounded, true, what)
            elif not (error := float((actual - true).norm() / true.norm())) <= RIVAL_TOLERANCE:
                raise AssertionError(f"{what} is off by {error:.0%}")
    return eager


def absent_rivals(case: Case, inputs: Sequence[Tensor]) -> dict[str, str]:
    """Those that are not installed or do not run on this card, each with the reason."""
    reasons = {}
    for name, rival in case.rivals.items():
        try:
            _results(case, rival, copies(inputs))
        except torch.OutOfMemoryError:
            raise
        except (ImportError, RuntimeError) as error:
            reasons[name] = str(error).partition("\n")[0] or type(error).__name__
    return reasons


def least_bytes(case: Case, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> int:
    """Each pass reads its inputs once, and writes its results once."""
    read_again = inputs[:-1] if case.backward else ()
    return sum(tensor.nbytes for tensor in (*inputs, *read_again, *results))
