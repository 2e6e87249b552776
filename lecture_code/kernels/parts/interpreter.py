"""Runs a Triton kernel on CPU tensors.

Triton's interpreter runs a kernel's programs one after another, in NumPy. Its own switch, TRITON_INTERPRET,
holds for a whole process and has to be set before Triton is imported. So we turn the interpreter on for one
launch at a time, and fix its known faults meanwhile. This file uses Triton's private names, and
imports as it goes, so that a GPU needs neither them nor NumPy.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl

Patches = Iterator[tuple[Any, str, Any]]  # Each is an owner, the name of its attribute, and a replacement.
_ONE_INTERPRETER_AT_A_TIME = threading.RLock()


def interpret(kernel: Any, grid: Any, *args: Any, **options: Any) -> None:
    """Run a `@triton.jit` kernel on CPU tensors."""
    import numpy as np
    from triton.compiler import code_generator  # noqa: F401 - Imported later, it would keep the patched `min` for good.
    from triton.runtime import interpreter

    if getattr(
        kernel, "runs_on_cpu", False
    ):  # After the course's `lab.setup()`, whose interpreter needs no fixes.
        kernel[grid](*args, **options)
        return
    # The fixes are found by name: an export has only those that it needs, and exports in one notebook pool theirs.
    fixes = [fix for name, fix in list(globals().items()) if name.startswith("_interpreter_fix_")]
    fixes.insert(0, _refusals)
    with _ONE_INTERPRETER_AT_A_TIME, np.errstate(all="ignore"), contextlib.ExitStack() as undo:
        patches = [patch for fix in fixes for patch in fix(interpreter, interpreter.interpreter_builder)]
        for owner, name, replacement in patches:
            undo.enter_context(mock.patch.object(owner, name, replacement, create=True))
        # Triton's library functions (tl.sum) reach the language as `core`, which a launch leaves unpatched.
        undo.callback(interpreter._patch_lang(tl.sum.fn).restore)
        _interpreted(kernel.fn).run(*args, grid=grid, warmup=False, **options)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    from triton.runtime import interpreter

    return interpreter.InterpretedFunction(function)


def _refusals(interpreter: Any, builder: Any) -> Patches:
    """These would compute with a bfloat16's bits as if they were an integer. A fix may take their place."""
    for owner, name in (builder, "create_dot"), (builder, "create_fma"), (interpreter.ReduceOps, "sum"):
        yield owner, name, _without_bfloat16(getattr(owner, name), name.removeprefix("create_"))


def _without_bfloat16(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def checked(*args: Any) -> Any:
        if any(hasattr(arg, "dtype") and arg.dtype.scalar == tl.bfloat16 for arg in args):
            raise TypeError(
                f"the CPU cannot run tl.{name} in bfloat16 here: use float32, or call lab.setup()"
            )
        return function(*args)

    return checked


def _interpreter_fix_calls(interpreter: Any, builder: Any) -> Patches:
    """One jit function calls another."""

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    yield triton.JITFunction, "__call__", call


def _interpreter_fix_methods(interpreter: Any, builder: Any) -> Patches:
    """A jit function is a method, as in `x.sum()`."""

    def bind(function: Any, owner: Any, _: Any = None) -> Any:
        return functools.partial(function, owner) if isinstance(owner, tl.tensor) else function

    yield triton.JITFunction, "__get__", bind


def _interpreter_fix_loop_bounds(interpreter: Any, builder: Any) -> Patches:
    """With NumPy 2.4, Triton 3.6 cannot turn one into an int."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    yield interpreter, "_patch_lang_tensor", patch_tensor_and_index


def _interpreter_fix_scalar_masks(interpreter: Any, builder: Any) -> Patches:
    """A comparison keeps the type of its operands. Spread over a tile, it is no mask that Triton 3.9 would take."""
    splat = builder.create_splat

    def spread(kind: Any, x: Any) -> Any:
        return splat(kind, interpreter.TensorHandle(x.data, tl.int1) if x.data.dtype == bool else x)

    yield builder, "create_splat", spread


def _interpreter_fix_assembly(interpreter: Any, builder: Any) -> Patches:
    import numpy as np

    def inline_asm(text: str, _: str, values: list[Any], *__: Any) -> Any:
        if not text.startswith("tanh.approx.f32"):
            raise NotImplementedError(f"the interpreter cannot run the assembly {text!r}")
        return mock.Mock(get_result=lambda _: builder.unary_op(values[0], np.tanh))

    yield builder, "create_inline_asm", inline_asm


def _interpreter_fix_fma(interpreter: Any, builder: Any) -> Patches:
    """Triton's rounds the product too."""

    def fma(x: Any, y: Any, z: Any) -> Any:
        exact = x.data.astype("float64") * y.data + z.data
        return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    yield builder, "create_fma", _without_bfloat16(fma, "fma")


def _interpreter_fix_maximum(interpreter: Any, builder: Any) -> Patches:
    """tl.maximum and tl.minimum drop a NaN on a GPU, but not in Triton 3.6's interpreter."""
    import numpy as np

    yield builder, "create_maxnumf", lambda a, b: builder.binary_op(a, b, np.fmax)
    yield builder, "create_minnumf", lambda a, b: builder.binary_op(a, b, np.fmin)


def _interpreter_fix_speed(interpreter: Any, builder: Any) -> Patches:
    known: dict[str, Any] = {}
    look_up = interpreter._get_np_dtype

    def numpy_dtype(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in known:
            known[name] = look_up(dtype)
        return known[name]

    # The tensors are on the CPU already, so their storage needs no copy in and no copy back.
    yield interpreter.GridExecutor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs)
    yield interpreter.GridExecutor, "_restore_args_dev", lambda *_: None
    # A third of its time would go on overflow checks whose verdict it ignores, and on building one table again.
    yield builder, "options", dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    yield interpreter, "_get_np_dtype", numpy_dtype


def _interpreter_fix_speed_of_types(interpreter: Any, builder: Any) -> Patches:
    """Another quarter would go on working out the same few shapes and types, for every value of every program."""
    types: dict[Any, dict[str, Any]] = {}
    values: dict[Any, dict[str, Any]] = {}
    start_type, start_value = tl.block_type.__init__, tl.tensor.__init__
    broadcast = interpreter.TritonSemantic.broadcast_impl_value

    def new_type(block: Any, element_ty: Any, shape: Any) -> None:
        sides = getattr(shape, "values", shape)
        if (key := (element_ty.name, *map(repr, sides))) not in types:
            start_type(block, element_ty, shape)
            types[key] = dict(vars(block))
        vars(block).update(types[key], element_ty=element_ty)

    def new_value(value: Any, handle: Any, type: Any) -> None:
        if type.name not in values:
            start_value(value, None, type)
            values[type.name] = dict(vars(value))
        vars(value).update(values[type.name], handle=handle, type=type, dtype=type.scalar)

    def same_or_broadcast(semantic: Any, a: Any, b: Any) -> Any:
        return (a, b) if a.shape.type is b.shape.type else broadcast(semantic, a, b)

    yield tl.block_type, "__init__", new_type
    yield tl.tensor, "__init__", new_value
    yield interpreter.TritonSemantic, "broadcast_impl_value", same_or_broadcast


def _widen_bfloat16(value: Any) -> Any:
    if value.dtype.scalar != tl.bfloat16:
        return value
    return type(value)((value.data.astype("uint32") << 16).view("float32"), tl.float32)


def _interpreter_fix_bfloat16(interpreter: Any, builder: Any) -> Patches:
    """NumPy has no bfloat16, so the interpreter keeps its bits as integers, and then adds the integers."""
    import numpy as np

    widen, cast, binary, unary = _widen_bfloat16, builder.cast_impl, builder.binary_op, builder.unary_op

    def narrow(value: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16 or value.data.dtype == np.bool_:
            return value
        rounded = torch.from_numpy(np.array(value.data, dtype=np.float32)).to(torch.bfloat16)
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def convert(value: Any, dtype: Any) -> Any:
        return narrow(cast(widen(value), tl.float32 if dtype.scalar == tl.bfloat16 else dtype), dtype)

    yield builder, "cast_impl", convert
    yield builder, "binary_op", lambda a, b, op: narrow(binary(widen(a), widen(b), op), a.dtype)
    yield builder, "unary_op", lambda a, op: narrow(unary(widen(a), op), a.dtype)
    yield builder, "get_bf16", lambda number: narrow(builder.get_fp32(number), tl.bfloat16)


def _interpreter_fix_bfloat16_dot(interpreter: Any, builder: Any) -> Patches:
    dot = builder.create_dot
    yield builder, "create_dot", lambda a, b, *rest: dot(_widen_bfloat16(a), _widen_bfloat16(b), *rest)


def _interpreter_fix_sum(interpreter: Any, builder: Any) -> Patches:
    """A GPU adds as a tree. NumPy does so only along an axis that is contiguous, and is otherwise less accurate."""
    import numpy as np

    total = interpreter.ReduceOps.sum

    def tree_sum(reduction: Any, x: Any) -> Any:
        if x.dtype == tl.bfloat16:
            return tree_sum(reduction, x.to(tl.float32)).to(x.dtype)
        if (axis := reduction.axis) is not None:
            data = np.moveaxis(np.ascontiguousarray(np.moveaxis(x.handle.data, axis, -1)), -1, axis)
            x = tl.tensor(interpreter.TensorHandle(data, x.handle.dtype), x.type)
        return total(reduction, x)

    yield interpreter.ReduceOps, "sum", tree_sum
