"""Adam's kernels, each of which serves a whole list of tensors in one launch, and their launcher.

A kernel cannot take a list, so it takes a table with a row for each parameter: the addresses of its tensors, their
size, and its settings. The tensors are cut into chunks, and each program looks up whose chunk it has.
"""

import ctypes
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import is_plain
from lecture_code.kernels.parts.tiling import block_for
from lecture_code.kernels.support import FLOAT_DTYPES, cdiv, check_tensors, launch

ADAM_CHUNK = 1024
TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

# A row of the table is 16 words of 8 bytes.
#   0: first chunk, 1: size; the addresses of 2: step, 3: param, 4: exp_avg, 5: exp_avg_sq, 6: max_exp_avg_sq,
#   7: the low-precision copy
pack_tensors = struct.Struct("8q").pack
#   8: the gradient's address, which changes whenever the gradient has been set to None
pack_address = struct.Struct("q").pack
#   9: the address of lr, or 0; as float64, 10: lr, 11: beta1, 12: beta2, 13: eps, 14: weight decay; 15: flags
pack_settings = struct.Struct("q5dq").pack
DECOUPLED = 1
MAXIMIZE = 2
COPY_IS_LIVE = 4  # The copy is the model's parameter, which others may write too.


class Slot(NamedTuple):
    """One parameter's tensors."""

    param: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None
    copy: Tensor | None
    step: Tensor


# ---- Kernels ----


@triton.jit
def find_chunk(table_ptr: tl.tensor, tensors: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """This program's tensor, by bisection; where its chunk starts; and how many elements are left from there."""
    low, high = tl.cast(0, tl.int32), tl.cast(tensors, tl.int32)
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(table_ptr + 16 * middle) <= tl.program_id(0)
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    start = (tl.program_id(0) - tl.load(table_ptr + 16 * low)) * CHUNK
    return low, start, tl.load(table_ptr + 16 * low + 1) - start


@triton.jit
def chunk_pointers(
    word_ptr: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr, CHUNK: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    ptr = tl.load(word_ptr).to(tl.pointer_type(DTYPE)) + start
    if (
        ALIGNED
    ):  # Triton learns a tensor's alignment at the launch. Of an address in a table it has to be told.
        ptr = tl.multiple_of(ptr, 16)
    return ptr + tl.arange(0, CHUNK)


@triton.jit
def overflow_kernel(
    table_ptr: tl.tensor, overflow_ptr: tl.tensor, scale_ptr: tl.tensor, tensors: tl.tensor,
    GRAD: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """No program may update anything before all have looked, so this is a launch of its own."""
    tensor, start, left = find_chunk(table_ptr, tensors, CHUNK)
    word_ptr = table_ptr + 16 * tensor + 8
    unscale = 1.0 if scale_ptr is None else 1 / tl.load(scale_ptr)
    if (left >= CHUNK) & (tl.load(word_ptr) % 16 == 0):
        grad = tl.load(chunk_pointers(word_ptr, start, GRAD, CHUNK, True)).to(tl.float32)
        finite = tl.min((tl.abs(grad * unscale) < float("inf")).to(tl.int32))
    else:
        finite = tl.cast(1, tl.int32)
        for done in range(0, tl.minimum(left, CHUNK).to(tl.int32), CHUNK // 8):
            pointers = chunk_pointers(word_ptr, start + done, GRAD, CHUNK // 8, False)
            piece = tl.load(pointers, tl.arange(0, CHUNK // 8) < left - done, other=0.0).to(tl.float32)
            finite &= tl.min((tl.abs(piece * unscale) < float("inf")).to(tl.int32))
    tl.store(overflow_ptr, 1.0, finite == 0)  # All who write agree, so this needs no atomic.


@triton.jit
def load_float64(ptr: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(ptr, mask, other=0).to(tl.float64, bitcast=True)


@triton.jit
def factors_kernel(
    table_ptr: tl.tensor, factors_ptr: tl.tensor, overflow_ptr: tl.tensor, scale_ptr: tl.tensor, tensors: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A lane for each tensor counts its step, and works out in float64 what all its elements have in common."""
    tensor = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row_ptr, out_ptr, inside = table_ptr + 16 * tensor, factors_ptr + 16 * tensor, tensor < tensors
    goes = inside if overflow_ptr is None else tl.load(overflow_ptr + 0 * tensor, inside, other=1.0) == 0
    step_ptr = tl.load(row_ptr + 2, inside, other=0).to(tl.pointer_type(tl.float32))
    step = tl.load(step_ptr, goes, other=0.0) + 1
    tl.debug_barrier()  # A thread that shares a lane with another must not read the step after that one wrote it.
    tl.store(step_ptr, step, goes)

    lr_address, flags = tl.load(row_ptr + 9, inside, other=0), tl.load(row_ptr + 15, inside, other=0)
    lr = tl.load(lr_address.to(tl.pointer_type(tl.float32)), lr_address != 0, other=0.0).to(tl.float64)
    lr += load_float64(row_ptr + 10, inside)
    beta1, beta2 = load_float64(row_ptr + 11, inside), load_float64(row_ptr + 12, inside)
    decay, sign = load_float64(row_ptr + 14, inside), tl.where((flags & 2) != 0, -1.0, 1.0).to(tl.float64)

    tl.store(out_ptr, tl.where(goes, step, 0.0), inside)
    tl.store(out_ptr + 1, sign if scale_ptr is None else sign / tl.load(scale_ptr).to(tl.float64), inside)
    tl.store(out_ptr + 2, tl.where((flags & 1) != 0, 0.0, decay), inside)
    tl.store(out_ptr + 3, tl.where((flags & 1) != 0, 1 - lr * decay, 1.0), inside)
    tl.store(out_ptr + 4, 1 - beta1, inside)
    tl.store(out_ptr + 5, beta2, inside)
    tl.store(out_ptr + 6, 1 - beta2, inside)
    tl.store(out_ptr + 7, lr / (1 - tl.exp(step.to(tl.float64) * tl.log(beta1))), inside)
    tl.store(out_ptr + 8, tl.sqrt(1 - tl.exp(step.to(tl.float64) * tl.log(beta2))), inside)
    tl.store(out_ptr + 9, load_float64(row_ptr + 13, inside), inside)


@triton.jit
def adam_chunk(
    row_ptr: tl.tensor, factors_ptr: tl.tensor, start: tl.tensor, left: tl.tensor, PARAM: tl.constexpr,
    GRAD: tl.constexpr, COPY: tl.constexpr, AMSGRAD: tl.constexpr, UNDO: tl.constexpr, CHUNK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    step, unscale = tl.load(factors_ptr), tl.load(factors_ptr + 1)
    l2, shrink = tl.load(factors_ptr + 2), tl.load(factors_ptr + 3)
    rate1, beta2, rate2 = tl.load(factors_ptr + 4), tl.load(factors_ptr + 5), tl.load(factors_ptr + 6)
    step_size, correction, eps = tl.load(factors_ptr + 7), tl.load(factors_ptr + 8), tl.load(factors_ptr + 9)

    mask = None if ALIGNED else tl.arange(0, CHUNK) < left
    param_ptr = chunk_pointers(row_ptr + 3, start, PARAM, CHUNK, ALIGNED)
    m_ptr = chunk_pointers(row_ptr + 4, start, PARAM, CHUNK, ALIGNED)
    v_ptr = chunk_pointers(row_ptr + 5, start, PARAM, CHUNK, ALIGNED)
    grad = unscale * tl.load(chunk_pointers(row_ptr + 8, start, GRAD, CHUNK, ALIGNED), mask).to(tl.float32)
    param = tl.load(param_ptr, mask).to(tl.float32)
    m, v = tl.load(m_ptr, mask).to(tl.float32), tl.load(v_ptr, mask).to(tl.float32)
    if COPY is not None:
        copy_ptr = chunk_pointers(row_ptr + 7, start, COPY, CHUNK, ALIGNED)
        if (tl.load(row_ptr + 15) & 4) != 0:  # If someone has loaded or clamped the copy, their value stands.
            copy = tl.load(copy_ptr, mask).to(tl.float32)
            param = tl.where(param.to(COPY).to(tl.float32) == copy, param, copy)

    if UNDO:  # The lines below, solved for the old values, from the last to the first.
        param = tl.div_rn(
            param + step_size * tl.div_rn(m, tl.div_rn(tl.sqrt_rn(v), correction) + eps), shrink
        )
        grad = tl.where(l2 != 0, grad + l2 * param, grad)
        rest = tl.where(step == 1, 0.0, v - rate2 * grad * grad)
        was_zero = rest <= 2.0**-22 * v  # Then the rest is only rounding, and may be below 0.
        m = tl.where(was_zero, 0.0, m - tl.div_rn(rate1 * (grad - m), 1 - rate1))
        v = tl.where(was_zero, 0.0, tl.div_rn(rest, beta2))
    else:
        grad = tl.where(l2 != 0, grad + l2 * param, grad)
        m = m + rate1 * (grad - m)
        v = beta2 * v + rate2 * grad * grad
        spread = v
        if AMSGRAD:
            max_ptr = chunk_pointers(row_ptr + 6, start, PARAM, CHUNK, ALIGNED)
            spread = tl.maximum(v, tl.load(max_ptr, mask).to(tl.float32), propagate_nan=tl.PropagateNan.ALL)
            tl.store(max_ptr, spread, mask)
        param = shrink * param - step_size * tl.div_rn(m, tl.div_rn(tl.sqrt_rn(spread), correction) + eps)

    tl.store(param_ptr, param, mask)
    tl.store(m_ptr, m, mask)
    tl.store(v_ptr, v, mask)
    if COPY is not None:
        tl.store(copy_ptr, param, mask)


@triton.jit
def adam_kernel(
    table_ptr: tl.tensor, factors_ptr: tl.tensor, tensors: tl.tensor, PARAM: tl.constexpr, GRAD: tl.constexpr,
    COPY: tl.constexpr, AMSGRAD: tl.constexpr, UNDO: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    tensor, start, left = find_chunk(table_ptr, tensors, CHUNK)
    row_ptr, factors_ptr = table_ptr + 16 * tensor, factors_ptr + 16 * tensor
    step = tl.load(factors_ptr)
    if step != 0:  # It is 0 if a gradient overflowed.
        bits = tl.load(row_ptr + 3)
        for word in tl.static_range(4, 9):
            bits |= tl.load(row_ptr + word)
        if (left >= CHUNK) & (bits % 16 == 0):
            adam_chunk(row_ptr, factors_ptr, start, left, PARAM, GRAD, COPY, AMSGRAD, UNDO, CHUNK, True)
        else:  # Misaligned loads need an address each. In one piece, they would claim most of the registers.
            for done in range(0, tl.minimum(left, CHUNK).to(tl.int32), CHUNK // 8):
                adam_chunk(
                    row_ptr, factors_ptr, start + done, left - done, PARAM, GRAD, COPY, AMSGRAD, UNDO, CHUNK // 8, False
                )  # fmt: skip
        if UNDO:
            tl.store(tl.load(row_ptr + 2).to(tl.pointer_type(tl.float32)), step - 1, start == 0)


# ---- Launcher ----


def _is_plain(slot: Slot, device: torch.device) -> bool:
    """A quick test that nearly every slot passes."""
    param, grad, m, v, maximum, copy, step = slot
    shape, dtype = param.shape, param.dtype
    return (
        grad.layout is torch.strided
        and param.is_contiguous() and grad.is_contiguous() and m.is_contiguous() and v.is_contiguous()
        and grad.shape == m.shape == v.shape == shape
        and param.device == grad.device == m.device == v.device == step.device == device
        and m.dtype is v.dtype is dtype in FLOAT_DTYPES and grad.dtype in FLOAT_DTYPES
        and step.dtype is torch.float32 and step.numel() == 1
        and maximum is None and all(map(is_plain, filter(torch.is_tensor, slot)))
        and (copy is None or (
            copy.is_contiguous() and copy.shape == shape and copy.device == device and copy.dtype in FLOAT_DTYPES
        ))
    )  # fmt: skip


def _in_one_layout(slot: Slot, device: torch.device, stand_ins: list[tuple[Tensor, Tensor]]) -> Slot:
    """The kernels see flat memory, so any order of the dimensions will do if all the tensors have it, without gaps.

    A tensor that differs gets a temporary. If the kernels write it, the pair is added to `stand_ins`.
    """
    param, step = slot.param, slot.step
    tensors = {
        name: tensor for name, tensor in zip(Slot._fields[:6], slot, strict=False) if tensor is not None
    }
    check_tensors(**tensors, step=step)
    for name, tensor in (tensors | {"step": step}).items():
        if not is_plain(tensor):
            raise TypeError(
                f"params must have memory of their own that holds their values, but a {name} is a negated view, "
                f"or a {type(tensor).__name__} without any"
            )
    if param.device != device:
        raise ValueError(f"params must all be on one device, got {device} and {param.device}")
    if step.dtype != torch.float32 or step.numel() != 1:
        raise ValueError(f"step must be one float32, got {step.dtype} of shape {list(step.shape)}")
    strides = torch.empty_like(param, device="meta").stride()  # The parameter's own, unless it has gaps.
    for name, tensor in tensors.items():
        if tensor.shape != param.shape:
            raise ValueError(
                f"{name} must have its parameter's shape, {list(param.shape)}, got {list(tensor.shape)}"
            )
        if "exp_avg" in name and tensor.dtype != param.dtype:
            raise TypeError(f"{name} must have its parameter's dtype, {param.dtype}, got {tensor.dtype}")
        if tensor.stride() == strides:
            continue
        steps = [step for step in zip(tensor.stride(), strides, param.shape, strict=True) if step[2] > 1]
        if all(own == wanted for own, wanted, _ in steps) or not param.numel():
            continue
        tensors[name] = tensor.new_empty_strided(param.shape, strides).copy_(tensor.detach())
        if name != "grad":
            if any(own == 0 for own, _, _ in steps):
                raise ValueError(f"{name} must not be an expanded tensor, got strides {tensor.stride()}")
            stand_ins.append((tensor, tensors[name]))
    return slot._replace(**tensors)


def _upload(words: bytes, device: torch.device) -> Tensor:
    """From pinned memory, a copy neither waits for the GPU nor breaks the capture of a CUDA graph."""
    table = torch.empty(len(words) // 8, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    ctypes.memmove(table.data_ptr(), words, len(words))
    return table.to(device, non_blocking=True)


class AdamTable(NamedTuple):
    """What the launches for one combination of dtypes need."""

    words: Tensor
    tensors: int
    chunks: int
    chunk: int
    constants: tuple[Any, ...]


class AdamPlan:
    """Checks the slots, and lays out a table for each combination of dtypes. It changes nothing.

    Unless it has made `temporaries`, it holds no tensor, and stays right for as long as only the gradients move.
    """

    def __init__(self, slots: Sequence[Slot]) -> None:
        first = slots[0].param
        check_tensors(param=first)
        self.device, self.chunk = first.device, block_for(first, 2**15, ADAM_CHUNK)
        self.temporaries: dict[int, Slot] = {}
        self.stand_ins: list[tuple[Tensor, Tensor]] = []
        self.rows: dict[tuple[Any, ...], dict[int, bytes]] = {}  # Their fixed words, by the slot's place.
        self.chunks: dict[tuple[Any, ...], int] = {}
        written: list[tuple[int, int]] = []  # Where each tensor starts and ends.
        for place, slot in enumerate(slots):
            if not _is_plain(slot, self.device):
                usable = _in_one_layout(slot, self.device, self.stand_ins)
                if any(new is not old for new, old in zip(usable, slot, strict=True)):
                    slot = self.temporaries[place] = usable
            param, grad, m, v, maximum, copy, step = slot
            addresses = [
                0 if tensor is None else tensor.data_ptr() for tensor in (step, param, m, v, maximum, copy)
            ]
            if param.numel() and not (all(addresses[:4]) and grad.data_ptr()):
                raise TypeError("params must have memory of their own, but a tensor's storage has been freed")
            apart = (
                step,
                param,
                m,
                v,
                maximum,
                None if copy is param else copy,
            )  # `param.to(dtype)` may be `param`.
            written += (
                (at, at + t.nbytes) for at, t in zip(addresses, apart, strict=True) if t is not None and at
            )
            kind = param.dtype, grad.dtype, None if copy is None else copy.dtype, maximum is not None
            start = self.chunks.get(kind, 0)
            self.rows.setdefault(kind, {})[place] = pack_tensors(start, param.numel(), *addresses)
            # An empty tensor gets a program too, since it has a step count to undo.
            self.chunks[kind] = start + (cdiv(param.numel(), self.chunk) or 1)
        spans = sorted(span for span in written if span[0] < span[1])
        if any(end > start for (_, end), (start, _) in itertools.pairwise(spans)):  # Two programs would race.
            raise ValueError(
                "params, their moments, steps and copies must not share memory, but two of them do"
            )

    def upload(self, grads: Sequence[Tensor], settings: Sequence[bytes]) -> list[AdamTable]:
        """The tables, on the device, given each slot's gradient and its packed settings."""
        addresses = list(map(pack_address, map(Tensor.data_ptr, grads)))
        for place, slot in self.temporaries.items():
            addresses[place] = pack_address(slot.grad.data_ptr())
        tables = []
        for kind, rows in self.rows.items():
            parts, has_all = [b""] * (3 * len(rows)), len(self.rows) == 1
            parts[0::3] = rows.values()
            parts[1::3] = addresses if has_all else [addresses[place] for place in rows]
            parts[2::3] = settings if has_all else [settings[place] for place in rows]
            words = _upload(b"".join(parts), self.device)
            constants = *map(TRITON_DTYPES.get, kind[:3]), kind[3]
            tables.append(AdamTable(words, len(rows), self.chunks[kind], self.chunk, constants))
        return tables

    def update(self, tables: list[AdamTable], all_factors: list[Tensor], undo: bool = False) -> None:
        for (words, tensors, chunks, chunk, constants), factors in zip(tables, all_factors, strict=True):
            param, grad, copy, amsgrad = constants
            launch(
                adam_kernel, chunks, words, factors, tensors,
                PARAM=param, GRAD=grad, COPY=copy, AMSGRAD=amsgrad, UNDO=undo, CHUNK=chunk,
            )  # fmt: skip
        for tensor, stand_in in self.stand_ins:
            tensor.detach().copy_(stand_in)


def find_overflow(tables: list[AdamTable], overflow: Tensor, scale: Tensor | None) -> None:
    """Set `overflow` to 1 if a gradient is not finite once it is unscaled."""
    for words, tensors, chunks, chunk, constants in tables:
        launch(
            overflow_kernel,
            chunks,
            words,
            overflow,
            scale,
            tensors,
            GRAD=constants[1],
            CHUNK=chunk,
            num_warps=1,
        )


def count_step(tables: list[AdamTable], overflow: Tensor | None, scale: Tensor | None) -> list[Tensor]:
    """Add 1 to the steps unless there was an overflow, and return each table's factors."""
    all_factors = []
    for words, tensors, *_ in tables:
        all_factors.append(factors := words.new_empty((tensors, 16), dtype=torch.float32))
        launch(
            factors_kernel, cdiv(tensors, 32), words, factors, overflow, scale, tensors, BLOCK=32, num_warps=1
        )
    return all_factors
