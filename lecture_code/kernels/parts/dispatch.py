"""How a launcher meets the rest of PyTorch: autograd, `torch.func`, `torch.compile` and the other tracers.

A kernel reads and writes bare memory, so PyTorch sees nothing of what it does. Whatever else a tensor carries, such
as a tangent, a pending minus sign or a place in a graph, would be dropped without a word. Every launcher therefore
wears `opaque`, which calls it only when there is nothing of that kind to drop. Such a call may also follow a plan.
"""

import functools
import math
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, NoReturn, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from triton import knobs

from lecture_code.kernels.parts.plans import current_stream, is_recording, record_plan

Params = ParamSpec("Params")
Result = TypeVar("Result")

_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())  # Fake, proxy and functional.
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_NO_TENSORS = frozenset({type(None), bool, int, float, str, torch.dtype})
_PLAIN_TENSORS, _FLOAT32 = frozenset({Tensor, torch.nn.Parameter}), torch.float32
_has_storage = torch._C._has_storage
_TensorGuards: Any = cast(Any, torch._C)._dynamo.guards.TensorGuards
_device_of, _current_device = Tensor.get_device, getattr(torch._C, "_cuda_getDevice", None)

CALLS_BEFORE_A_PLAN = 16  # Making a plan costs about what it saves in so many calls.
MOST_PLANS = 4096  # In each thread. Past that, the oldest makes way.
MOST_GUARDS = 8  # For one function and size. Trying more of them would take as long as `_layout`.
# A replay needs the thread's CUDA context, which the calls before it have set up.
_thread = threading.local()


def _tensors_in(args: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for arg in args:
        if type(arg) is list:
            tensors += _tensors_in(arg)
        elif isinstance(arg, Tensor):
            tensors.append(arg)
    return tensors


def is_transformed(args: Iterable[Any]) -> bool:
    """Whether this call is under `torch.func`, or has an argument with a tangent of forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or (
        forward_ad._current_level >= 0
        and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in _tensors_in(args))
    )


def is_traced() -> bool:
    """Whether `make_fx`, `FakeTensorMode` or `torch.jit.trace` is at work. They see operators, and no kernel."""
    return (
        torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or (
            torch._C._len_torch_dispatch_stack() > 0 and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
        )
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are the numbers in its memory. A fake tensor has none, and `z.conj().imag` their negatives."""
    return (
        _has_storage(tensor)
        and (type(tensor) is Tensor or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__)
        and not (tensor.is_neg() or tensor._is_zerotensor())
    )


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether our `autograd.Function` has to record a call. Going round it saves a quarter of a launch's host time.

    It knows reverse mode alone, so a transformed call goes straight to its launcher, where `opaque` deals with it.
    """
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return not is_transformed(tensors)
    return False


class FusedFunction(torch.autograd.Function):
    """The base of our `autograd.Function`s. Their arguments are tensors and constants, and `record` applies them."""


def record(function: type[FusedFunction], *args: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        _keep_functions_whole()
        return function.apply(*args)
    # All that `Function.apply` adds to this is for `torch.func`, which `needs_grad` has ruled out.
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def _keep_functions_whole() -> None:
    """Dynamo would trace a backward pass as if nobody could record it, and so drop a second derivative."""
    for function in FusedFunction.__subclasses__():
        torch.compiler.allow_in_graph(function)


# As `torch.compiler.assume_constant_result`, which takes a second to import: Dynamo runs it, and does not trace it.
_keep_functions_whole._dynamo_marked_constant = True  # type: ignore[attr-defined]


def can_launch(*args: Any) -> bool:
    """Whether a kernel may have these arguments as they are: all are plain, and nobody is following the call."""
    recording = torch.is_grad_enabled()
    for arg in args:  # Every launch pays for this loop, and `isinstance` is slow to say no.
        if (kind := type(arg)) in _NO_TENSORS:
            continue
        if kind is list:
            if not can_launch(*arg):
                return False
        elif isinstance(arg, Tensor) and (not is_plain(arg) or (recording and arg.requires_grad)):
            return False
    return not (is_traced() or is_transformed(args))


def planned(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Replay the function's launches, once it has been called often with arguments of one layout. See `plans.py`.

    What it does must follow from `_layout`: so not from values, nor from whether two tensors share memory.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        plans: dict[Any, Any] = _thread.__dict__
        size = (function, values[0].numel(), *kwargs) if values and type(values[0]) is Tensor else None
        for fits, plan, device in plans.get(size, ()):
            if fits(values):
                return plan(*values, current_stream(device))
        if (layout := _layout(values)) is None:
            return function(*args, **kwargs)
        key = (function, *kwargs, *layout)
        plan = plans.get(key, 0)  # Or, until there is one, the count of calls.
        if type(plan) is not int:
            return plan(*values, current_stream(layout[-1]))
        if plan < 0:
            return function(*args, **kwargs)
        while len(plans) >= MOST_PLANS - 1:
            del plans[next(iter(plans))]
        plans[key], tensors = plan + 1, _tensors_in(values)
        # Of a tensor that came twice, a plan could not tell which of the two was meant.
        if plan < CALLS_BEFORE_A_PLAN or len(set(map(id, tensors))) < len(tensors) or not can_launch(*values):
            return function(*args, **kwargs)
        result, replay = record_plan(lambda: function(*args, **kwargs), values)
        plans[key] = replay or -1
        if replay and size and (fits := _guard(values)):
            plans[size] = [*plans.get(size, ()), (fits, replay, layout[-1])][-MOST_GUARDS:]
        return result

    # `torch.compile` counts recompilations by code object, and gives up after eight.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


def forget_plans() -> None:
    """For a test that changes how tiles are chosen."""
    global _thread
    _thread = threading.local()


def _layout(args: Iterable[Any]) -> list[Any] | None:
    """All that a launcher may act on, with the GPU's number last; or None if this call must not follow a plan."""
    layout: list[Any] = []
    device, recording, has_float32 = -1, torch.is_grad_enabled(), False
    for arg in args:
        if (kind := type(arg)) in _PLAIN_TENSORS:
            if recording and arg.requires_grad:
                return None
            try:
                address, device, dtype = arg.data_ptr(), _device_of(arg), arg.dtype
                layout += (
                    arg.shape,
                    arg.stride(),
                    dtype,
                    device,
                    address % 16 if address else -1,
                    arg.is_neg(),
                )
            except RuntimeError:  # It has no memory, or no strides.
                return None
            if dtype is _FLOAT32:
                has_float32 = True
        elif kind in _NO_TENSORS:
            layout += kind, arg  # 1, 1.0 and True are equal.
        elif (kind is list or kind is tuple) and _NO_TENSORS.issuperset(kinds := tuple(map(type, arg))):
            layout += kinds, tuple(arg)
        else:
            return None
    if device < 0 or device != _current_device() or _is_followed():  # type: ignore[misc]
        return None
    # Of the GPU, which is the default: naming it takes as long again.
    autocast = torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")
    layout += autocast, has_float32 and allows_tf32(), device
    return layout


def _guard(example: Sequence[Any]) -> Callable[[Sequence[Any]], bool] | None:
    """A quicker test than `_layout`, which passes only arguments of the same layout. Unusual ones get none.

    One call of Dynamo's `TensorGuards` compares shapes, strides, dtypes, devices and dispatch keys. The keys
    tell of a negated view, and of whether autocast is on.
    """
    kinds = list(map(type, example))
    is_tensor, is_constant = ([kind in wanted for kind in kinds] for wanted in (_PLAIN_TENSORS, _NO_TENSORS))
    tensors, constants = list(compress(example, is_tensor)), list(compress(example, is_constant))
    if len(tensors) + len(constants) < len(example) or not _are_aligned(tensors):
        return None
    same_tensors = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    device, trained = _device_of(tensors[0]), any(tensor.requires_grad for tensor in tensors)
    autocast = torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")
    tf32 = allows_tf32() if any(tensor.dtype is _FLOAT32 for tensor in tensors) else None

    def fits(args: Sequence[Any]) -> bool:
        return (
            [*map(type, args)] == kinds
            and same_tensors(*(tensors := [*compress(args, is_tensor)]))
            and not (trained and torch.is_grad_enabled())
            and [*compress(args, is_constant)] == constants
            and _are_aligned(tensors)
            and device == _current_device()  # type: ignore[misc]
            and (not autocast or autocast == torch.get_autocast_dtype("cuda"))
            and (tf32 is None or tf32 == allows_tf32())
            and not _is_followed()
        )

    return fits


def _are_aligned(tensors: list[Tensor]) -> bool:
    return all(addresses := [*map(Tensor.data_ptr, tensors)]) and math.gcd(*addresses) % 16 == 0


def _is_followed() -> bool:
    """Whether a tracer, a transform, a profiler or a check wants to see this call as it is written."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch._C._get_deterministic_algorithms()
        or getattr(knobs.runtime.launch_enter_hook, "calls", knobs.runtime.launch_enter_hook)
        # These two are slower to ask, and both come with a mode.
        or (torch._C._is_torch_function_mode_enabled() and (is_recording() or is_traced()))
    )


def allows_tf32() -> bool:
    """Whether torch's own float32 matmuls may round to TF32, by whichever of its three settings."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def opaque(
    outputs_like: Callable[..., Any], mutates: tuple[str, ...] = (), formula: Callable[..., Any] | None = None
) -> Callable[[Callable[Params, Result]], Callable[Params, Result]]:
    """Make a launcher safe to call from anywhere. Both functions take its arguments.

    `outputs_like` returns empty outputs. Tracers call the launcher as a custom operator, and learn the shapes from
    that. An operator costs more host time than the launch itself, so ordinary calls go round it.

    `formula` does the launcher's work in PyTorch's operators. It runs when the launch itself has to be
    differentiated: in forward mode, under `torch.func`, or in a backward pass that is recorded for a second
    derivative. Without a formula, such a derivative raises. For it to be noticed, whatever an `autograd.Function`
    saves must be one of its inputs or outputs, or come to the launcher beside the inputs that it was made from.
    """

    def decorate(launcher: Callable[Params, Result]) -> Callable[Params, Result]:
        namespace = getattr(torch.ops, "fused_" + re.sub(r"\W", "_", launcher.__module__))
        name, label = launcher.__name__.strip("_"), f"{launcher.__module__}.{launcher.__name__}"
        while hasattr(namespace, name):  # The file ran before, and what it defined then may still be in use.
            name += "_again"

        def refuse(what: str) -> NoReturn:
            raise NotImplementedError(
                f"the kernel of {label} has no {what}. Call the operation's eager twin, `<name>_reference`, "
                "or set `fused = False` on the model"
            )

        @functools.wraps(launcher)
        def from_a_graph(*args: Any) -> Any:
            if forward_ad._current_level >= 0:  # By now the dispatcher has taken any tangent off.
                refuse("forward-mode derivative in a traced graph")
            return launcher(*args)  # type: ignore[call-arg]

        schema = torch.library.infer_schema(launcher, mutates_args=mutates)
        operator = torch.library.custom_op(
            f"{namespace.name}::{name}", from_a_graph, mutates_args=mutates, schema=schema
        )
        operator.register_fake(outputs_like)
        if not mutates:
            operator.register_autograd(
                lambda *_: refuse("second derivative, and no gradient in a traced graph")
            )

        @functools.wraps(launcher)
        def call(*args: Any) -> Any:
            if not torch.compiler.is_compiling() and can_launch(*args):
                return launcher(*args)  # type: ignore[call-arg]
            if is_transformed(args):
                if formula is None:
                    refuse("forward-mode derivative, and does not run under torch.func")
                return formula(*args)
            if not torch.compiler.is_compiling():
                tensors = _tensors_in(args)
                # The dispatcher applies a pending sign to a copy, and so cannot serve a launcher that writes.
                negated = bool(mutates) and any(map(Tensor.is_neg, tensors))
                # `is_grads_batched` hides a batch of gradients, and whether they are recorded, in one without memory.
                batched = not all(map(_has_storage, tensors))
                if formula is not None and (negated or batched or needs_grad(*tensors)):
                    return formula(*args)
                if negated:
                    raise ValueError(
                        f"{label} must not get a negated view; `.resolve_neg()` makes a plain copy"
                    )
            return operator(*args)

        return cast(Callable[Params, Result], call if mutates else planned(call))

    return decorate
