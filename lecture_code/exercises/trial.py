"""Runs an answer on one case, and keeps the evidence."""

import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lecture_code.exercises.cases import Case, laid_out
from lecture_code.exercises.report import NOT_ATTEMPTED, NOT_GRADED, Fault
from lecture_code.exercises.task import Task
from lecture_code.hardware import CpuCannotRun
from lecture_code.lab.accuracy import ulp
from lecture_code.lab.interpreter.undefined import UndefinedBehaviour
from lecture_code.lab.tracing.addresses import extent, is_readers, quote
from lecture_code.lab.tracing.pretending import as_if_on_a_gpu
from lecture_code.lab.tracing.traffic import Launch, Traffic
from lecture_code.lab.tracing.watching import Watcher

_GRADIENT = "the incoming gradient"


@dataclass
class Trial:
    task: Task
    function: Callable[..., Any]
    case: Case
    arguments: dict[str, Any]  # after the call
    originals: dict[str, Any]
    outputs: dict[str, Any]
    eager: dict[str, Tensor]
    exact: dict[str, Tensor]
    traffic: Traffic
    configurations: int

    def wrong(self, name: str) -> Tensor:
        """Where an output is further from float64 than any sound order of the arithmetic would take it."""
        actual, eager, exact = self.outputs[name].detach(), self.eager[name], self.exact[name]
        if not eager.is_floating_point() or not eager.numel():
            return actual != eager
        finite = exact.isfinite() & eager.isfinite()
        size, eager_error = (torch.where(finite, t, 0).abs() for t in (exact, eager.double() - exact))
        if self.case.edge and self.case.edge.pointwise:
            # A sound formula may pass through values as large as its inputs, and round there.
            inputs = [t.double().abs().clamp(min=1) for t in self.originals.values() if _is_float(t)]
            size = size.maximum(math.prod(inputs, start=torch.ones(())))
            ulps = 8 if eager.dtype == torch.float32 else 2
            allowed = 2 * eager_error + ulps * ulp(1, eager.dtype) * 2 ** size.log2().floor()
        else:
            ulps = 64 if eager.dtype == torch.float32 else 2
            allowed = 2 * eager_error.max() + ulps * ulp(max(size.max().item(), 1), eager.dtype)
        close = (actual.double() - exact).abs() <= allowed
        return ~(close | (actual == eager) | (actual.isnan() & eager.isnan()))

    @property
    def kernels(self) -> list[Launch]:
        return [launch for launch in self.traffic.launches if launch.language != "PyTorch"]

    def rerun(self) -> None:
        """Call the answer again, for another instrument to watch."""
        with as_if_on_a_gpu():
            self.function(*(self.originals[name] for name in self.originals if name != _GRADIENT))

    @property
    def least_bytes(self) -> int:
        tensors = [t for t in (*self.originals.values(), *self.eager.values()) if isinstance(t, Tensor)]
        return sum(min(tensor.numel(), extent(tensor)) * tensor.itemsize for tensor in tensors)


def run_trial(task: Task, function: Callable[..., Any], case: Case, seed: int, strict: bool = True) -> Trial:
    def fresh(change: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> dict[str, Any]:
        drawn = case.arguments(task, seed)
        return {name: change(value) if _is_float(value) else value for name, value in drawn.items()}

    grad_out = None
    if task.gradients and (not case.edge or case.edge.gradients):
        plain = task.reference(*fresh().values())
        grad_out = torch.randn(plain.shape, generator=torch.Generator().manual_seed(seed + 1)).to(plain.dtype)
        grad_out = laid_out(grad_out, case.gradient_layout)
    eager = _outputs(task, task.reference, fresh(), grad_out)
    exact = _outputs(
        task, task.reference, fresh(Tensor.double), None if grad_out is None else grad_out.double()
    )

    arguments, originals = fresh(), fresh()
    if grad_out is not None:
        originals[_GRADIENT] = grad_out.clone()
    watcher = Watcher(
        {n: t for n, t in arguments.items() if isinstance(t, Tensor)},
        strict,
        case.configuration,
        keeps_races=True,
    )
    try:
        with watcher.watching():
            outputs = _outputs(task, function, arguments, grad_out)
    except (Exception, SystemExit) as error:
        raise fault_of(error, case.strided) from None
    traffic = watcher.finish(outputs.get("the result", tuple(outputs.values())))
    arguments[_GRADIENT] = grad_out
    return Trial(
        task, function, case, arguments, originals, outputs, eager, exact, traffic, watcher.configurations
    )


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _outputs(
    task: Task, function: Callable[..., Any], arguments: dict[str, Any], grad_out: Tensor | None
) -> dict[str, Any]:
    leaves = {
        name: value.requires_grad_()
        for name, value in arguments.items()
        if grad_out is not None and _is_float(value)
    }
    result = function(*arguments.values())
    if task.in_place:
        return dict([next(iter(arguments.items()))])
    if isinstance(result, tuple | list):
        return {f"result[{place}]": each for place, each in enumerate(result)}
    if not (leaves and isinstance(result, Tensor)):
        return {"the result": result}
    if not result.requires_grad:
        raise Fault("no gradient", "Autograd cannot see into a kernel. Wrap it in a torch.autograd.Function.")
    grads = torch.autograd.grad(result, list(leaves.values()), grad_out, allow_unused=True)
    return {"the result": result.detach()} | {
        f"{n}.grad": grad for n, grad in zip(leaves, grads, strict=True)
    }


def fault_of(error: BaseException, strided: bool = False) -> Fault:
    """What an exception from the reader's code means."""
    if isinstance(error, Fault):
        return error
    frames = traceback.extract_tb(error.__traceback__)
    if lack := _what_the_cpu_lacks(error):
        return Fault(
            NOT_GRADED,
            f"The checker runs an answer on the CPU, and {lack}\nThat is no mistake of yours. To have the answer "
            "checked, write that step in another way.",
        )
    if isinstance(error, NotImplementedError) and is_readers(frames[-1].filename):
        return Fault(NOT_ATTEMPTED, "")
    if isinstance(error, IndexError) and "outside" in str(error):
        if strided:
            advice = "A kernel must follow a tensor's strides, and autograd may send a gradient of any."
            return Fault("ignored strides", f"It is right for contiguous tensors. {advice} Here {error}")
        return Fault(
            "missing mask",
            f"A block seldom ends where the tensor does, so an access needs a mask or a guard, and an offset that "
            f"fits it. Here {error}",
        )
    # `cuda.faults.KernelFault` and `cuda.CompileError`. Importing those needs Triton, which the first lessons do not.
    if verdict := getattr(error, "verdict", ""):
        return Fault(verdict, str(error))
    if type(error).__name__ == "CompileError":
        return Fault("does not compile", str(error))
    own = [frame for frame in frames if is_readers(frame.filename) and "lecture_code" not in frame.filename]
    line = f"\n{quote(own[-1].filename, own[-1].lineno or 0, own[-1].name)}" if own else ""
    if isinstance(error, UndefinedBehaviour):
        return Fault("undefined behaviour", f"{error}{line}")
    advice = "\nConvert with `.to(tl.float32)` after loading." * ("Expected dtype ['fp32'" in str(error))
    return Fault("raised an error", f"{type(error).__name__}: {error}{line}{advice}")


def _what_the_cpu_lacks(error: BaseException | None) -> BaseException | None:
    """The reader's code, or a library's, may have wrapped it in an error of its own."""
    while error and not isinstance(error, CpuCannotRun):
        frames = traceback.extract_tb(error.__traceback__)
        if frames and (frames[-1].filename, frames[-1].name) == (torch.cuda.__file__, "_lazy_init"):
            return CpuCannotRun("a call that needs torch's GPU")
        error = error.__cause__
    return error
