"""What the Triton operations share: argument checks, layouts and launching.

Start with the kernel files, which hold the ideas. This one holds the chores.
"""

import numbers
import threading
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.interpreter import interpret
from lecture_code.kernels.parts.plans import STREAM, innermost_call, is_recording, note_launch

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


# ---- Arguments and layouts ----


def check_tensors(**tensors: object) -> None:
    """Insist on dense float32, float16 or bfloat16 tensors, all on the CPU or all on one GPU."""
    first_name, first_device = "", None
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.dtype not in FLOAT_DTYPES:
            raise TypeError(f"{name} must be float32, float16 or bfloat16, got {tensor.dtype}")
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
        if tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, got a nested one")
        if first_device is None:
            first_name, first_device = name, tensor.device
            if not (tensor.is_cuda or tensor.is_cpu):
                raise ValueError(f"{name} must be on a CUDA GPU or on the CPU, got {first_device}")
        elif tensor.device != first_device:
            raise ValueError(f"{name} must be on {first_device} like {first_name}, got {tensor.device}")


def given(**tensors: object) -> dict[str, object]:
    """The optional arguments that were passed."""
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def check_number(name: str, value: float) -> float:
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    return float(value)


def check_shape(name: str, tensor: Tensor, expected: tuple[int, ...]) -> None:
    if tensor.shape != expected:
        raise ValueError(f"{name} must have shape {list(expected)}, got {list(tensor.shape)}")


def check_broadcasts(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.shape == x.shape:
        return
    sizes = zip(reversed(tensor.shape), reversed(x.shape), strict=False)
    if tensor.ndim > x.ndim or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(
            f"{name} must broadcast to the shape of x, {list(x.shape)}, got {list(tensor.shape)}"
        )


def promoted_dtype(*tensors: Tensor | None) -> torch.dtype:
    """The dtype that eager PyTorch gives to arithmetic on these: scalars count only among scalars."""
    present = [tensor for tensor in tensors if tensor is not None]
    dtypes = {tensor.dtype for tensor in present if tensor.ndim} or {tensor.dtype for tensor in present}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def flatten_rows(tensor: Tensor) -> Tensor:
    """Flatten to [rows, cols], with any strides. Copies only if no view will do."""
    if tensor.ndim == 2:
        return tensor
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1] if tensor.ndim else 1)


def as_rows(tensor: Tensor) -> Tensor:
    """Flatten to [rows, cols], with neighbouring columns side by side in memory."""
    tensor = flatten_rows(tensor)
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()


def cdiv(count: int, step: int) -> int:
    """`count / step`, rounded up. Like the next one, it is several times quicker to call than Triton's."""
    return -(-count // step)


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


@triton.jit
def tile_indices(cols: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr) -> tl.tensor:
    """This program's rows, as a column vector, and its columns, as a row vector.

    The grid has one axis, since the others stop at 65,535. The indices have 64 bits, since a tensor can hold
    over 2³¹ elements.
    """
    tiles_across = (cols - 1) // BLOCK_COLS + 1
    tile_row = (tl.program_id(0) // tiles_across).to(tl.int64)
    tile_col = (tl.program_id(0) % tiles_across).to(tl.int64)
    row = tile_row * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    col = tile_col * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    return row[:, None], col[None, :]


@triton.jit
def rough_tanh(x: tl.tensor) -> tl.tensor:
    """The tanh that NVIDIA's cards have as one instruction. It has about the precision of float16."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


# ---- Launching ----

_THREAD = threading.local()


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """`kernel[(programs,)](*args, **constants)` on the device of `args[0]`: on the CPU, in the interpreter.

    `args[0]` is a tensor, a tensor descriptor, or a tuple that starts with a tensor. `constants` are the kernel's
    `tl.constexpr` arguments, and options such as `num_warps`.
    """
    if programs == 0:
        return
    first = args[0][0] if isinstance(args[0], tuple) else getattr(args[0], "base", args[0])
    if first.is_cpu:
        interpret(kernel, (programs,), *args, **constants)
    elif (device := first.get_device()) != torch.cuda.current_device():
        with torch.cuda.device(device):
            launch(kernel, programs, *args, **constants)
    else:
        if not hasattr(_THREAD, "has_context"):  # Describing a tensor needs one, and a new thread has none.
            torch.cuda.set_device(device)
            _THREAD.has_context = True
        compiled = kernel[(programs,)](*args, **constants)
        if is_recording():  # What Triton's own launch comes down to, less its profiler's three hooks.
            head = programs, 1, 1, STREAM, compiled.function, compiled.packed_metadata, None, None, None
            named = (constants[name] for name in kernel.arg_names[len(args) :])
            note_launch(*innermost_call(compiled, *head, *args, *named))
