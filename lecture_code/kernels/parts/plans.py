"""Launch plans: the host's work for one set of shapes, strides and dtypes is done once, and then replayed.

Checking arguments, choosing tiles and finding the machine code take three times as long as the launch itself, and
come out the same every time. So `planned` watches one call, and writes down what is left of it as a function:

    def replay(t0, t1, t2, t3, stream):
        t4 = empty((8, 768), (768, 1), c0)
        c1(4, 1, 1, stream, ..., t4.data_ptr(), t0.data_ptr(), 768, t1.data_ptr(), t2.data_ptr(), 8, 768, ...)
        return t4

Unlike a CUDA graph it holds no address and no tensor of the caller's, so it serves any tensors of the same layout.
"""

import copy
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

STREAM = object()  # Among a launch's arguments, it stands for the stream that is current at each replay.

# All that a launcher may ask of PyTorch and still get a plan. The shapes of their results follow from those of their
# arguments. Anything else, such as `item` or `nonzero`, may depend on the values.
_QUESTIONS = {
    "shape", "ndim", "dim", "size", "numel", "stride", "dtype", "device", "get_device", "is_cpu", "is_cuda",
    "itemsize", "element_size", "nbytes", "data_ptr", "is_contiguous", "is_floating_point", "layout", "is_nested",
    "requires_grad", "is_neg", "_is_zerotensor", "__len__",
}  # fmt: skip
_ALLOCATIONS = {"empty", "empty_like", "new_empty", "new_empty_strided"}
_OPERATORS = {
    "contiguous", "clone", "to", "float", "int", "reshape", "flatten", "pad", "new_zeros", "zeros_like", "zero_",
    "copy_", "randint", "sum", "sort", "searchsorted", "mm", "addmm", "addmm_", "matmul",
}  # fmt: skip
_LITERALS = frozenset({type(None), bool, int})

_C: Any = torch._C  # Its stubs lack some names.
_empty = _C._dynamo.guards._empty_strided_cuda  # Inductor's own: half the host time of `torch.empty`.
_recording = threading.local()


def current_stream(device: int) -> int:
    """`torch.cuda.current_stream(device).cuda_stream`, twenty times as quick."""
    return torch._C._cuda_getCurrentRawStream(device)


def is_recording() -> bool:
    return getattr(_recording, "recorder", None) is not None


def note_launch(run: Callable[..., Any], *args: Any) -> None:
    """Say how to repeat the launch that was just made: `run(*args)`, with an address in place of each tensor."""
    _recording.recorder.add_launch(run, args)


def innermost_call(compiled: Any, *args: Any) -> tuple[Any, ...]:
    """The function and the arguments that `compiled.run(*args)` ends with, if all it does is pass them on."""
    extras = "global_scratch_size", "profile_scratch_size", "instrumentation_mode"
    if any(getattr(compiled.metadata, name, None) for name in extras):
        return compiled.run, *args
    launcher, call = copy.copy(compiled.run), [compiled.run.launch]
    launcher.launch = lambda *inner: call.extend(inner)
    launcher(*args)
    return tuple(call)


def record_plan(function: Callable[[], Any], inputs: Sequence[Any]) -> tuple[Any, Callable[..., Any] | None]:
    """What `function()` returns, and `replay(*inputs, stream)` if a replay could do all that it did."""
    recorder = _recording.recorder = _Recorder(inputs)
    try:
        with recorder:
            result = function()
    finally:
        _recording.recorder = None
    return result, recorder.replay(result) if recorder.repeatable else None


class _Step(NamedTuple):
    code: str
    makes: list[str]
    uses: set[str]
    has_effect: bool


class _Place(NamedTuple):
    """A tensor's name in the plan, and where it starts: so many bytes after the tensor whose memory it shares."""

    name: str
    owner: str
    offset: int


class _Address(NamedTuple):
    value: int

    def data_ptr(self) -> int:
        return self.value


def _described_at(descriptor: Any) -> Callable[[int], Any]:
    """A TMA descriptor like this one, for any address. The allocator hands out the same few again and again."""
    template = copy.copy(descriptor)
    template.base = None

    @functools.lru_cache(maxsize=64)
    def describe(address: int) -> Any:
        moved = copy.copy(template)
        moved.base = _Address(address)
        return moved

    return describe


class _Recorder(TorchFunctionMode):
    """Turns a call's allocations, copies and launches into lines of Python."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.repeatable, self.steps = True, list[_Step]()
        self.names: dict[str, Any] = {"empty": _empty}
        self.places: dict[int, _Place] = {}  # By the tensor's id,
        self.seen: list[Any] = []  # which stays its own for as long as it is held here.
        self.used: set[str] = set()
        self.parameters = [self._name(value) for value in inputs]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in _QUESTIONS or not self.repeatable:
            return result
        writes = (name.endswith("_") and not name.endswith("__")) or "out" in kwargs
        results = result if isinstance(result, tuple) else (result,)
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if not all(isinstance(each, Tensor) for each in results):
            self.repeatable = False
        elif name in _ALLOCATIONS:
            call = f"empty({tuple(result.shape)}, {result.stride()}, {self._write(result.dtype)})"
            self._add_step(call, [self._name(result)])
        elif not writes and source is not None and all(_C._is_alias_of(source, each) for each in results):
            if result is not source:
                self._add_step(
                    self._call(function, args, kwargs), [self._name(each, source) for each in results]
                )
        elif name in _OPERATORS:
            call = self._call(function, args, kwargs)
            self._add_step(
                call, [] if writes else list(map(self._name, results)), writes or name == "randint"
            )
        else:
            self.repeatable = False
        return result

    def add_launch(self, run: Callable[..., Any], args: Sequence[Any]) -> None:
        given = ", ".join(self._write(arg, addresses=True) for arg in args)
        self._add_step(f"{self._constant(run)}({given})", [], has_effect=True)

    def replay(self, result: Any) -> Callable[..., Any]:
        """It leaves out what nothing uses, such as a view that only a kernel sees, and frees a temporary early."""
        lines, live = [f"return {self._write(result)}"], self.used
        for step in reversed(self.steps):
            if step.has_effect or live.intersection(step.makes):
                lines += [f"del {name}" for name in sorted(step.uses - live - set(self.parameters))]
                lines.append(f"{', '.join(step.makes)} = {step.code}" if step.makes else step.code)
                live |= step.uses
        head = f"def replay({', '.join([*self.parameters, 'stream'])}):"
        exec(compile("\n    ".join([head, *reversed(lines)]), "<launch plan>", "exec"), self.names)
        return self.names.pop("replay")

    def _add_step(self, code: str, makes: list[str], has_effect: bool = False) -> None:
        self.steps.append(_Step(code, makes, self.used, has_effect))
        self.used = set()

    def _name(self, value: Any, viewed: Tensor | None = None) -> str:
        name = owner = f"t{len(self.seen)}"
        self.seen.append(value)
        offset = 0
        if viewed is not None:
            _, owner, offset = self._place(viewed)
            offset += _first_byte(value) - _first_byte(viewed)
        self.places[id(value)] = _Place(name, owner, offset)
        return name

    def _place(self, tensor: Tensor) -> _Place:
        if id(tensor) not in self.places:  # A table that the launcher keeps for good.
            name = self._constant(tensor)
            self.places[id(tensor)] = _Place(name, name, 0)
        return self.places[id(tensor)]

    def _constant(self, value: Any) -> str:
        self.names[name := f"c{len(self.names)}"] = value
        return name

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        given = [*map(self._write, args), *(f"{key}={self._write(value)}" for key, value in kwargs.items())]
        return f"{self._constant(function)}({', '.join(given)})"

    def _write(self, value: Any, addresses: bool = False) -> str:
        """An expression for the value. Only numbers, and the names that we made, go into the code as text."""
        if isinstance(value, Tensor):
            name, owner, offset = self._place(value)
            if (needed := owner if addresses else name) not in self.names:
                self.used.add(needed)
            return f"{owner}.data_ptr() + {offset}".removesuffix(" + 0") if addresses else name
        if isinstance(value, tuple | list) and not _varies(value):
            return self._constant(
                value[:] if isinstance(value, list) else value
            )  # The list may be the caller's.
        if isinstance(value, tuple | list):
            items = "".join(f"{self._write(item, addresses)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if hasattr(value, "block_shape"):
            return f"{self._constant(_described_at(value))}({self._write(value.base, addresses)})"
        return (
            "stream"
            if value is STREAM
            else repr(value)
            if type(value) in _LITERALS
            else self._constant(value)
        )


def _varies(value: Any) -> bool:
    """Whether it holds anything that may differ from one replay to the next."""
    if isinstance(value, tuple | list):
        return any(map(_varies, value))
    return isinstance(value, Tensor) or value is STREAM or hasattr(value, "block_shape")


def _first_byte(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return int(tensor.storage_offset()) * tensor.itemsize
