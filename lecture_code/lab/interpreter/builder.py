"""Plays the builder of Triton's IR. Where the compiler's would add an operation to a program, this one does it.

The operations that touch memory are in `effects`. A value is a NumPy array, or `Pointers`.
Triton has already checked the types, and broadcast the operands.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import triton

from lecture_code.hardware import CpuCannotRun
from lecture_code.lab.interpreter import arithmetic, dots, floats, libdevice, undefined
from lecture_code.lab.interpreter.effects import Effects, sizes
from lecture_code.lab.interpreter.floats import Array, bits
from lecture_code.lab.interpreter.memory import Memory, Pointers, Window
from lecture_code.lab.interpreter.undefined import UndefinedBehaviour

IS_TRITON_3_6 = triton.__version__.startswith("3.6.")
_INTEGERS = {"int1": "bool", "int8": "i1", "int16": "i2", "int32": "i4", "int64": "i8"}
_TYPES = {"half": "f2", "bf16": floats.BFLOAT16, "float": "f4", "double": "f8", **_INTEGERS}
_TYPES |= dict(zip(("fp8e4nv", "fp8e5"), floats.FLOAT8S, strict=True))
_CONSTANTS = {"fp16": "f2", "bf16": floats.BFLOAT16, "fp32": "f4", "fp64": "f8"}
_HALVES = np.dtype(np.float16), floats.BFLOAT16


class PointerType(NamedTuple):
    element: np.dtype


class BlockType(NamedTuple):
    element: Any
    shape: tuple[int, ...]


def _element(kind: Any) -> Any:
    return kind.element if type(kind) is BlockType else kind


def rearranged(change: Callable[..., Array], *values: Any) -> Any:
    """Moves elements about, in arrays or in pointers."""
    if type(first := values[0]) is not Pointers:
        return change(*values)
    origin = first.origin if all(each.origin is first.origin for each in values) else None
    return Pointers(change(*(each.addresses for each in values)), first.element, origin)


def _repeated(scalar: Array, shape: tuple[int, ...]) -> Array:
    """`np.broadcast_to`, several times as quick."""
    return np.ndarray(shape, scalar.dtype, np.array(scalar), 0, (0,) * len(shape))


class Builder(Effects):
    def __init__(self, options: Any, memory: Memory) -> None:
        super().__init__(memory)
        self.options = options
        self._half_sums: list[tuple[Array, int]] = []
        self.codegen_fns = {
            "min_dot_size": lambda *_: (1, 1, 1),
            "convert_custom_types": self.get_fp8e4b15_ty,
        }

    def follow_guesses(self) -> None:
        for name in vars(Builder):
            if name.startswith("create_") and name != "create_inline_asm":
                setattr(self, name, undefined.on_both(getattr(self, name)))

    # ---- Types and constants; most are added below the class ----

    def get_fp8e4b15_ty(self, *_: Any, **__: Any) -> None:
        raise CpuCannotRun("float8e4b15")

    def get_ptr_ty(self, element: Any, _space: int) -> PointerType:
        return PointerType(element)

    def get_block_ty(self, element: Any, shape: Any) -> BlockType:
        return BlockType(element, tuple(shape))

    def get_cache_policy(self, *_: Any) -> None:
        """There is no cache here."""

    def get_null_value(self, dtype: np.dtype) -> Array:
        return np.zeros((), dtype)

    def get_all_ones_value(self, dtype: np.dtype) -> Array:
        return ~np.zeros((), dtype)

    def create_get_program_id(self, axis: int) -> Array:
        return np.int32(self.memory.program[axis])

    def create_get_num_programs(self, axis: int) -> Array:
        return np.int32(self.memory.grid[axis])

    def create_barrier(self) -> None:
        """A program's lanes are always in step here."""

    def create_grid_dependency_wait(self) -> None:
        """Launches never overlap here."""

    create_grid_dependency_launch_dependents = create_grid_dependency_wait

    def create_make_range(self, _kind: Any, start: int, end: int) -> Array:
        return np.arange(start, end, dtype=np.int32)

    # ---- Casts ----

    def create_int_cast(self, x: Array, kind: Any, signed: bool) -> Array:
        return (x if signed else bits(x)).astype(_element(kind))

    def create_fp_to_fp(self, x: Array, kind: Any, rounding: Any = None) -> Array:
        return floats.to_float(x, _element(kind), rounding is not None and rounding.name == "RTZ")

    create_fp_ext = create_fp_trunc = create_si_to_fp = create_fp_to_fp

    def create_ui_to_fp(self, x: Array, kind: Any) -> Array:
        return floats.to_float(bits(x), _element(kind))

    def create_fp_to_si(self, x: Array, kind: Any, sign: str = "i") -> Array:
        dtype = _element(kind)  # A GPU converts to 16 bits at the least, and then drops the upper 8.
        return floats.to_integer(x, f"{sign}{max(dtype.itemsize, 2)}").astype(dtype)

    def create_fp_to_ui(self, x: Array, kind: Any) -> Array:
        return self.create_fp_to_si(x, kind, "u")

    def create_bitcast(self, x: Any, kind: Any) -> Any:
        if type(x) is Pointers:
            return x._replace(element=_element(kind).element)
        return x.view(_element(kind))

    def create_ptr_to_int(self, pointers: Pointers, _kind: Any) -> Array:
        return pointers.addresses

    def create_int_to_ptr(self, addresses: Array, kind: Any) -> Pointers:
        return Pointers(addresses.astype(np.int64), _element(kind).element, None)

    # ---- Shapes ----

    def create_splat(self, kind: BlockType, x: Any) -> Any:
        return rearranged(lambda x: _repeated(x, kind.shape), x)

    def create_unsplat(self, x: Any) -> Any:
        return self.create_reshape(x, ())

    def create_reshape(self, x: Any, shape: Any, _can_reorder: bool = False) -> Any:
        return rearranged(lambda x: x.reshape(sizes(shape)), x)

    def create_expand_dims(self, x: Any, axis: int) -> Any:
        return rearranged(lambda x: x.reshape(*x.shape[:axis], 1, *x.shape[axis:]), x)

    def create_broadcast(self, x: Any, shape: Any) -> Any:
        return rearranged(lambda x: np.broadcast_to(x, sizes(shape)), x)

    def create_trans(self, x: Any, order: Any) -> Any:
        return rearranged(lambda x: x.transpose(sizes(order)), x)

    def create_cat(self, a: Any, b: Any) -> Any:
        return rearranged(lambda *both: np.concatenate(both), a, b)

    def create_join(self, a: Any, b: Any) -> Any:
        return rearranged(lambda *both: np.stack(both, -1), a, b)

    def create_split(self, x: Any) -> tuple[Any, Any]:
        return rearranged(lambda x: x[..., 0], x), rearranged(lambda x: x[..., 1], x)

    def create_select(self, condition: Array, a: Any, b: Any) -> Any:
        return rearranged(lambda a, b: np.where(condition, a, b), a, b)

    def create_rearranged(self, change: Callable[..., Array], *values: Any) -> Any:
        """No operation of Triton's: reductions and scans take their values apart with it."""
        return rearranged(change, *values)

    def create_gather(self, x: Array, index: Array, axis: int) -> Any:
        outside = bits(index) >= x.shape[axis]
        found = np.take_along_axis(x, np.where(outside, 0, index), axis)
        return self._undefined(found, outside, "tl.gather has an index outside its source")

    def create_histogram(self, x: Array, bins: int, mask: Array | None) -> Array:
        x = x if mask is None else x[mask]
        if IS_TRITON_3_6:  # It reads only the low bits. Later versions drop what lies outside.
            x = x & max(bins, 32) - 1
        return np.bincount(x[(x >= 0) & (x < bins)], minlength=bins).astype(np.int32)

    # ---- Pointers ----

    def create_addptr(self, pointers: Pointers, offsets: Array) -> Pointers:
        return pointers.moved(offsets)

    def create_make_block_ptr(
        self, base: Pointers, shape: Any, strides: Any, offsets: Any, block: Any, _order: Any
    ) -> Window:
        return Window(base, shape, strides, sizes(block), offsets)

    def create_advance(self, window: Window, offsets: list[Array]) -> Window:
        return window.moved(offsets)

    # ---- Arithmetic; most is added below the class ----

    def create_fadd(self, a: Array, b: Array) -> Array:
        if a.dtype in _HALVES:
            self.observer.event("half sum")
            return self._half_sum(a, b)
        return a + b

    def _half_sum(self, a: Array, b: Array) -> Array:
        """A sum that is added to again and again, in a loop or in a reduction's tree, is an accumulator."""
        terms = a, b, a.base, b.base
        depth = 1 + max((n for last, n in self._half_sums if any(last is term for term in terms)), default=0)
        if depth >= 6:
            self.observer.event("half accumulation")
        self._half_sums = [*self._half_sums[-3:], (total := a + b, depth)]
        return total

    def _exponential(self, name: str, x: Array) -> Array:
        result = arithmetic.OPERATIONS[name](x)
        if (huge := np.isinf(result)).any() and (huge & np.isfinite(x)).any():
            self.observer.event("exp overflow")
        return result

    create_exp, create_exp2 = (
        functools.partialmethod(_exponential, "exp"),
        functools.partialmethod(_exponential, "exp2"),
    )

    def _divide(self, name: str, a: Array, b: Array) -> Any:
        """The compiler takes it that no divisor is zero, and so drops even the test in `tl.where(b != 0, a // b, 0)`.

        It cannot see which lanes a masked load has filled, so that those do no harm until they are used.
        """
        zero = b == 0
        if zero.any() and (zero & ~self.padding.get(zero.shape, np.False_)).any():
            raise UndefinedBehaviour(
                f"program {self.memory.program} divides an integer by zero. "
                "Replace the divisor first: a `tl.where` on the result is compiled away"
            )
        return self._undefined(arithmetic.DIVISIONS[name](a, b), zero, "an integer is divided by zero")

    def create_dot(self, a: Array, b: Array, accumulator: Array, precision: Any, _imprecise: int) -> Array:
        self.observer.event("dot", 2 * a.size * b.shape[-1])
        if accumulator.dtype in _HALVES:
            self.observer.event("half sum")
            self.observer.event("half accumulation")
        if a.dtype == np.float32 and precision.name == "TF32":
            self.observer.event("TF32")
        return dots.dot(a, b, accumulator, precision.name)

    def create_dot_scaled(self, *operands: Any) -> Array:
        a, a_scales, a_kind, b, b_scales, b_kind, _fast_math, a_packed, b_packed, accumulator = operands
        a, b = dots.scaled(a, a_scales, a_kind, a_packed), dots.scaled(b.mT, b_scales, b_kind, b_packed).mT
        self.observer.event("dot", 2 * a.size * b.shape[-1])
        return dots.dot(a, b, accumulator, "IEEE")

    def create_extern_elementwise(
        self, _library: str, _path: str, symbol: str, args: Any, kind: Any, _pure: bool
    ) -> Array:
        return libdevice.call(symbol, args, _element(kind))

    def create_inline_asm(
        self, text: str, _constraints: str, args: Any, kinds: Any, _pure: bool, pack: int
    ) -> Any:
        result = self.create_assembly(text, args, [_element(kind) for kind in kinds], pack)
        return types.SimpleNamespace(get_result=lambda _: result)

    def create_assembly(self, text: str, args: Any, dtypes: list[np.dtype], pack: int) -> Array:
        return libdevice.assembly(text, args, dtypes, pack)


def _integer(value: int, dtype: np.dtype) -> Array:
    if not isinstance(value, int):
        raise TypeError(f"an integer constant cannot be made from {value!r}")
    return np.array(value).astype(dtype)


def _float(value: float, dtype: np.dtype) -> Array:
    if dtype == floats.BFLOAT16:  # The compiler makes it from a text with six decimals, so that 1e-7 is 0.
        value = float(f"{np.float32(value):.6f}")
    return np.array(value, dtype) if dtype.itemsize > 2 else np.array(value, np.float32).astype(dtype)


def _add_methods() -> None:
    functions: dict[str, Any] = {
        f"get_{name}_ty": functools.partial(np.dtype, kind) for name, kind in _TYPES.items()
    }
    for name, kind in _INTEGERS.items():
        functions[f"get_{name}"] = functions[f"get_u{name}"] = functools.partial(
            _integer, dtype=np.dtype(kind)
        )
    functions |= {
        f"get_{name}": functools.partial(_float, dtype=np.dtype(kind)) for name, kind in _CONSTANTS.items()
    }
    functions |= {f"create_{name}": operation for name, operation in arithmetic.OPERATIONS.items()}
    for name, function in functions.items():
        if not hasattr(Builder, name):
            setattr(Builder, name, staticmethod(function))
    for name in arithmetic.DIVISIONS:
        setattr(Builder, f"create_{name}", functools.partialmethod(Builder._divide, name))


_add_methods()
