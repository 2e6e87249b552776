"""Pointers, and the loads, stores and atomics that go through them to the tensors' own memory."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from lecture_code.lab.interpreter.floats import Array, bits, flushed
from lecture_code.lab.interpreter.races import Race, Races
from lecture_code.lab.interpreter.undefined import UndefinedBehaviour

Origin = (
    tuple[str, Tensor] | None
)  # The argument that a pointer came from. One made from an integer has none.


class Observer(Protocol):
    """Is asked before each access, and must raise if it would leave its tensor."""

    # What a float is loaded as where its mask is false and there is no `other`. None: 0, with a warning if it counts.
    unset: float | None

    def access(
        self, kind: str, origin: Origin, addresses: Array, width: int, program: Any, grid: Any
    ) -> list[tuple[str, Tensor, Array]]:
        """The tensors that it reaches: each one's name, itself, and the addresses in it."""

    def raced(self, races: list[Race]) -> None:
        """At the end of a launch."""

    def event(self, name: str, flops: int = 0) -> None: ...


class Pointers(NamedTuple):
    addresses: Array
    element: np.dtype
    origin: Any

    def moved(self, offsets: Array) -> "Pointers":
        steps = np.multiply(offsets, self.element.itemsize, dtype=np.int64)
        return Pointers(self.addresses + steps, self.element, self.origin)


class Window(NamedTuple):
    """A block of a larger tensor: a tensor descriptor, or Triton 3.6's block pointer."""

    base: Pointers
    shape: list[Array]
    strides: list[Array]
    block_shape: list[int]
    offsets: list[Array]
    padding: Any = None

    def moved(self, offsets: list[Array]) -> "Window":
        return self._replace(offsets=[old + new for old, new in zip(self.offsets, offsets, strict=True)])

    def cells(self, checked: Any = None) -> tuple[Pointers, Array]:
        """The block's pointers, and which lie inside the tensor along the `checked` axes (by default all)."""
        offsets, inside = 0, np.ones(self.block_shape, bool)
        for axis, steps in enumerate(np.indices(self.block_shape, sparse=True)):
            index = steps + self.offsets[axis]
            offsets = offsets + index * self.strides[axis]
            if checked is None or axis in checked:
                inside &= (index >= 0) & (index < self.shape[axis])
        return self.base.moved(offsets), inside


def _add_floats(old: Array, value: Array) -> Array:
    return flushed(flushed(old) + flushed(value))


UPDATES: dict[str, Callable[..., Array]] = {
    "ADD": np.add,
    "FADD": _add_floats,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "UMAX": lambda old, value: np.where(bits(old) > bits(value), old, value),
    "UMIN": lambda old, value: np.where(bits(old) < bits(value), old, value),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "XCHG": lambda _, value: value,
    "CAS": lambda old, expected, value: np.where(bits(old) == bits(expected), value, old),
}


class Memory:
    """`mask` is an array of the pointers' shape, or None for all of them."""

    def __init__(self, observer: Observer, kernel: str, grid: tuple[int, ...]) -> None:
        self.observer, self.grid, self.races = observer, grid, Races(kernel, grid)
        self.program: tuple[int, ...] = 0, 0, 0
        self.last_program = tuple(size - 1 for size in grid)

    def _reach(
        self, kind: str, pointers: Pointers, mask: Array, stored: Array = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """An array over the stretch of memory that the active pointers reach, and their places in it."""
        addresses, width = _active(pointers.addresses, mask), pointers.element.itemsize
        if not len(addresses):
            return np.empty(0, pointers.element), addresses
        owners = self.observer.access(kind, pointers.origin, addresses, width, self.program, self.grid)
        if np.bitwise_or.reduce(addresses) % width:
            raise UndefinedBehaviour(
                f"a {width}-byte {kind} is misaligned: its address is no multiple of {width}"
            )
        low, high = int(addresses.min()), int(addresses.max())
        stretch: Any = (ctypes.c_char * (1 << (high - low + width).bit_length())).from_address(low)
        cells = np.frombuffer(stretch, pointers.element, (high - low) // width + 1)
        places = (addresses - low) // width

        def changes(some: np.ndarray) -> np.ndarray:
            is_new = bits(cells[places]) != bits(stored)
            return np.isin(some, addresses[is_new])

        for name, tensor, reached in owners:
            self.races.take_turns |= kind == "atomic" and not tensor.is_floating_point()
            self.races.note(
                kind, name, tensor, reached, width, self.program, changes if kind == "store" else None
            )
        return cells, places

    def load(self, pointers: Pointers, mask: Array, other: Array) -> Array:
        cells, places = self._reach("load", pointers, mask)
        return _spread(cells[places], pointers, mask, other)

    def store(self, pointers: Pointers, mask: Array, values: Array) -> None:
        cells, places = self._reach("store", pointers, mask, values := _active(values, mask))
        cells[places] = values

    def update(self, operation: str, pointers: Pointers, mask: Array, *operands: Array) -> Array:
        """An atomic, which returns the old values. Lanes that share an address take turns."""
        cells, places = self._reach("atomic", pointers, mask)
        operands = tuple(_active(np.broadcast_to(each, pointers.addresses.shape), mask) for each in operands)
        old = np.empty(len(places), cells.dtype)
        for lanes in _turns(places):
            old[lanes] = found = cells[places[lanes]]
            cells[places[lanes]] = UPDATES[operation](found, *(each[lanes] for each in operands))
        return _spread(old, pointers, mask, 0)


def _active(values: Array, mask: Array) -> np.ndarray:
    return values.reshape(-1) if mask is None else values[mask]


def _spread(values: np.ndarray, pointers: Pointers, mask: Array, other: Array) -> Array:
    if mask is None:
        return values.reshape(pointers.addresses.shape)
    spread = np.full(mask.shape, other, values.dtype)
    spread[mask] = values
    return spread


def _turns(places: np.ndarray) -> list[np.ndarray]:
    """The lanes, in groups in which no place comes twice."""
    order = np.argsort(places, kind="stable")
    turn = np.arange(len(places)) - np.searchsorted(places[order], places[order])
    return np.split(order[np.argsort(turn, kind="stable")], np.bincount(turn).cumsum()[:-1])
