"""For the CPU. This sends the kernels to Triton's interpreter, by its private names. A GPU needs none of it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl


def allow_cpu(kernels: Sequence[Any], fixes: Sequence[Callable[..., None]] = ()) -> None:
    def run(kernel: Any, /, *args: Any, **options: Any) -> Any:
        if not args[0].is_cpu:
            return type(kernel).run(kernel, *args, **options)
        if any(getattr(arg, "dtype", None) == torch.bfloat16 for arg in args):
            raise TypeError("on the CPU use float32 or float16: Triton's interpreter gets bfloat16 wrong")
        if getattr(kernel, "runs_on_cpu", False):  # After `lab.setup()`, which has a better interpreter.
            return type(kernel).run(kernel, *args, **options)
        import numpy as np
        from triton.compiler import code_generator  # noqa: F401 - Imported later, it would keep a patched `min`.
        from triton.runtime import interpreter

        def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:  # One jit function calls another.
            return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

        def splat(kind: Any, x: Any, own: Any = interpreter.interpreter_builder.create_splat) -> Any:
            """In Triton 3.9, a scalar comparison would otherwise make a mask of its operands' type."""
            return own(kind, interpreter.TensorHandle(x.data, tl.int1) if x.data.dtype == bool else x)

        patches = interpreter._patch_lang(tl.sum.fn)  # Triton's own jit functions are interpreted too.
        try:
            patches.set_attr(triton.JITFunction, "__call__", call)
            patches.set_attr(interpreter.interpreter_builder, "create_splat", splat)
            for fix in fixes:
                fix(interpreter, patches)
            with np.errstate(all="ignore"):
                return interpreter.InterpretedFunction(kernel.fn).run(*args, **options)
        finally:
            patches.restore()

    for kernel in kernels:
        kernel.run = functools.partial(run, kernel)


def fix_loop_bounds(interpreter: Any, patches: Any) -> None:
    """With NumPy 2.4, Triton 3.6 cannot turn a loop's bound into an int."""
    patches.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
    patches.set_attr(interpreter, "_patch_lang_tensor", lambda *_: None)  # It would put the old way back.
