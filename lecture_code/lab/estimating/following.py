"""Runs a function on fake tensors, as `lab.opportunities` does, so that it launches what it would on a GPU."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from lecture_code import hardware
from lecture_code.lab import internals
from lecture_code.lab.estimating.launches import Sampler
from lecture_code.lab.estimating.operators import operator_work
from lecture_code.lab.estimating.work import Work
from lecture_code.lab.fusion.graph import View
from lecture_code.lab.fusion.recording import TraceError
from lecture_code.lab.tracing import pretending, triton_hooks

_GET_THE_TRUTH = (
    "torch.", "triton.", "lecture_code.lab.", "lecture_code.kernels.support.",
    "lecture_code.kernels.parts.hopper_pipeline.",  # Its warp specialisation could not be estimated.
)  # fmt: skip
_ZEROS = "new_zeros", "zeros_like", "new_empty", "empty_like"


class Follower(Sampler):
    def follow(self, function: Callable[..., Any], args: Any, kwargs: Any) -> list[Work]:
        self._outermost, args, kwargs = inspect.currentframe(), list(args), dict(kwargs)
        with self._undo:
            self._borrowed.take(function, args, kwargs)
            try:
                with self._tracing():
                    function(*args, **kwargs)
            except TraceError:
                raise
            except Exception as error:
                raise self._explained(error) from error
        return [self._sampled.get(op) or operator_work(op, self.gpu) for op in self.graph.ops if op.launches]

    @property
    def reaches_compiled_code(self) -> bool:
        return any(map(internals.is_compiled, self._borrowed._seen.values()))

    def _twin(self, tensor: Tensor) -> Tensor:
        """With its gradient, on which an optimiser's step depends."""
        is_new, twin = id(tensor) not in self._twins, super()._twin(tensor)
        if is_new and twin is not tensor:
            self._space.origins[View.of(twin).memory] = tensor.untyped_storage().device.type
            with self._fakes.suspended():
                if tensor.is_leaf and tensor.grad is not None:
                    twin.grad = self._twin(tensor.grad)
        return twin

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.data_ptr:
            return self._space.address_of(self._twin(args[0]))
        return super().__torch_function__(function, types, args, kwargs)

    def _operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if str(kwargs.get("device")).startswith(
            "cuda"
        ):  # A backward pass runs without the mode that sees to this.
            kwargs = kwargs | {"device": torch.device("cpu")}
        if operator.namespace in ("aten", "prim", "profiler"):
            result = super()._operator(operator, args, kwargs)
            if operator.overloadpacket.__name__ in _ZEROS:  # Their values owe nothing to their argument's.
                made = (result.shape,), {"dtype": result.dtype}
                self.tape.note(torch.ops.aten.zeros.default, made, [], result, 0, self._place())
            return result
        args, kwargs = internals.map_leaves(Tensor, self._twin, (args, kwargs))
        if (implementation := internals.python_implementation(operator)) is None:
            return super()._operator(operator, args, kwargs)
        with self._fakes.mode, internals.intercepting_operators(self._operator), self:
            return implementation(*args, **kwargs)

    def _custom_kernels(self) -> Iterator[Any]:
        yield mock.patch.object(self._fakes.kind, "data_ptr", lambda tensor: self._space.address_of(tensor))
        if not hardware.has_triton():
            return
        import triton
        from triton.runtime.interpreter import InterpretedFunction

        from lecture_code.cuda import Kernel
        from lecture_code.kernels.parts import dispatch, tiling

        triton_hooks.interpret_cpu_launches()
        gpu, arch = self.gpu, int(self.gpu.arch[3:])
        yield pretending.playing(gpu.sms, arch, gpu.most_shared_bytes)
        yield mock.patch.object(tiling, "ASSUMED_CARD", tiling.Card(gpu.sms, gpu.most_shared_bytes, arch))
        # The package would hand a tracer its operators, and it is their kernels that are wanted here.
        yield mock.patch.object(dispatch, "_TRACING_MODES", ())
        for name, module in list(sys.modules.items()):
            if name.startswith(("lecture_code.kernels.", "lecture_code.models.")):
                yield mock.patch.object(module, "type", self._plain_type, create=True)
        yield mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False)
        for name in "is_cuda", "is_cpu":
            yield mock.patch.object(self._fakes.kind, name, _for_the_package(name), create=True)
        for kind in triton.JITFunction, InterpretedFunction:
            yield self._in_place_of(kind, "run", self._triton)
            yield mock.patch.object(kind, "runs_on_cpu", True, create=True)
        yield self._in_place_of(triton.runtime.Autotuner, "run", self._tuned)
        yield self._in_place_of(Kernel, "__call__", self._cuda)

    def _plain_type(self, thing: Any) -> type:
        """The package keeps its kernels from a subclass of tensor, which a fake one is."""
        if isinstance(thing, self._fakes.kind):
            return torch.nn.Parameter if isinstance(thing, torch.nn.Parameter) else Tensor
        return type(thing)


def _for_the_package(name: str) -> property:
    """The package's operations take their GPU's path, as far as `support.py`, which hands their launches to us."""

    def ask(_tensor: Tensor) -> bool:
        asker = sys._getframe(1).f_globals.get("__name__", "") + "."
        return asker.startswith(_GET_THE_TRUTH) == (name == "is_cpu")

    return property(ask)
