"""The half of the builder whose operations have effects: accesses to memory, and assertions."""

import abc
from typing import Any

import numpy as np

from lecture_code.hardware import CpuCannotRun
from lecture_code.lab.interpreter import undefined
from lecture_code.lab.interpreter.floats import Array
from lecture_code.lab.interpreter.memory import Memory, Pointers, Window
from lecture_code.lab.interpreter.undefined import Guesses, UndefinedBehaviour, guess, used
from lecture_code.lab.tracing.addresses import readers_line


def sizes(shape: Any) -> list[int]:
    return [size.__index__() for size in shape]


class Effects(abc.ABC):
    def __init__(self, memory: Memory) -> None:
        self.memory, self.observer = memory, memory.observer
        self.has_guesses = False
        self.padding: dict[
            tuple[int, ...], Array
        ] = {}  # by shape, the lanes that this program's loads have filled
        self.looks: list[
            bytes
        ] = []  # the first few things that atomics and volatile loads saw in this turn of a loop

    @abc.abstractmethod
    def follow_guesses(self) -> None:
        """Make the other operations take `Guesses`. That slows them down, so it waits until there are some."""

    # ---- Memory ----

    def create_load(self, pointers: Pointers, *hints: Any) -> Array:
        return self.create_masked_load(pointers, None, None, *hints)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *hints: Any) -> Any:
        """The last hint says whether it is volatile. How many come before it depends on Triton's version."""
        if type(other) is Guesses:
            return undefined.on_both(lambda other: self.create_masked_load(pointers, mask, other))(other)
        pointers, mask = self._defined("a load uses", pointers, mask)
        unset = self.observer.unset if self.observer.unset and pointers.element.kind != "i" else 0
        values = self.memory.load(pointers, mask, unset if other is None else other)
        if hints and hints[-1]:
            self.memory.races.take_turns = True
            self._looked(pointers, values)
        if mask is None:
            return values
        self.observer.event("masked load")
        self.padding[mask.shape] = self.padding.get(mask.shape, False) | ~mask
        # Following these lanes doubles the work, so only the last program does, which has every ragged edge.
        if other is None and self.observer.unset is None and self.memory.program == self.memory.last_program:
            cause = (
                "this load has a mask and no `other=`, or a `boundary_check` and no `padding_option=`. "
                "NVIDIA's cards give 0, which Triton does not promise"
            )
            return self._undefined(values, ~mask, cause, first_is_the_cards=True)
        return values

    def create_store(self, pointers: Pointers, values: Array, *_: Any) -> None:
        self.create_masked_store(pointers, values, None)

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *_: Any) -> None:
        self.memory.store(*self._defined("a store uses", pointers, mask, values))

    def create_atomic_rmw(self, operation: Any, pointers: Any, values: Any, mask: Any, *_: Any) -> Array:
        return self._atomic(operation.name, pointers, mask, values)

    def create_atomic_cas(self, pointers: Any, expected: Any, values: Any, *_: Any) -> Array:
        return self._atomic("CAS", pointers, None, expected, values)

    def create_atomic_load(self, *_: Any) -> None:
        raise CpuCannotRun("tl.atomic_load, tl.atomic_store or tl.atomic_poll")

    create_atomic_store = create_atomic_poll = create_atomic_load

    def _atomic(self, name: str, *operands: Any) -> Array:
        pointers, *rest = self._defined("an atomic uses", *operands)
        return self._looked(pointers, self.memory.update(name, pointers, *rest))

    def _looked(self, pointers: Pointers, values: Array) -> Array:
        self.looks[7:] = [pointers.addresses.tobytes() + values.tobytes()]
        return values

    def create_tensor_pointer_load(self, window: Window, checked: Any, padding: Any, *_: Any) -> Array:
        other = None if padding is None else np.nan if padding.name == "PAD_NAN" else 0
        pointers, inside = used(window, "a load uses").cells(checked)
        return self.create_masked_load(pointers, inside, other)

    def create_tensor_pointer_store(self, window: Window, values: Array, checked: Any, *_: Any) -> None:
        pointers, inside = used(window, "a store uses").cells(checked)
        self.create_masked_store(pointers, values, inside)

    def create_make_tensor_descriptor(
        self, base: Pointers, shape: Any, strides: Any, block: Any, signed: bool, padding: Any
    ) -> tuple[Window, bool]:
        base, shape, strides = used([base, shape, strides], "a tensor descriptor uses")
        if base.addresses % 16 or any(stride * base.element.itemsize % 16 for stride in strides[:-1]):
            raise UndefinedBehaviour(
                "a tensor descriptor needs a base and strides that are multiples of 16 bytes"
            )
        return Window(base, shape, strides, sizes(block), [0] * len(block), padding), signed

    @staticmethod
    def _block_at(descriptor: tuple[Window, bool], offsets: list[Array]) -> Window:
        window, offsets = descriptor[0], used(offsets, "a tensor descriptor uses")
        if int(offsets[-1]) * window.base.element.itemsize % 16:
            raise UndefinedBehaviour(
                "a tensor descriptor's block must start at a multiple of 16 bytes in its row"
            )
        return window.moved(offsets)

    def create_descriptor_load(self, descriptor: Any, offsets: list[Array], *_: Any) -> Array:
        return self.create_tensor_pointer_load(
            self._block_at(descriptor, offsets), None, descriptor[0].padding
        )

    def create_descriptor_store(self, descriptor: Any, values: Array, offsets: list[Array]) -> None:
        self.create_tensor_pointer_store(self._block_at(descriptor, offsets), values, None)

    def create_descriptor_reduce(
        self, operation: Any, descriptor: Any, values: Array, offsets: list[Array]
    ) -> None:
        unsigned = operation.name in ("MIN", "MAX") and guess(values).dtype.kind == "i" and not descriptor[1]
        self._atomic("U" * unsigned + operation.name, *self._block_at(descriptor, offsets).cells(), values)

    def create_descriptor_gather(self, *_: Any) -> None:
        raise CpuCannotRun("a tensor descriptor's gather or scatter")

    create_descriptor_scatter = create_descriptor_gather

    # ---- Faults ----

    def create_assert(self, condition: Any, message: str) -> None:
        if not guess(condition).all():
            raise AssertionError(f"an assertion fails in program {self.memory.program}: {message}")

    def create_assume(self, condition: Any) -> None:
        if not guess(condition).all():
            raise UndefinedBehaviour(f"tl.assume is told something false in program {self.memory.program}")

    def _undefined(self, values: Array, lanes: Array, cause: str, first_is_the_cards: bool = False) -> Any:
        """`values`, but for these lanes. From now on each operation looks out for them."""
        if not lanes.any():
            return values
        if not self.has_guesses:
            self.has_guesses = True
            self.follow_guesses()
        first, second = (np.where(lanes, np.array(each).astype(values.dtype), values) for each in (0, 91))
        return Guesses(first, second, cause, readers_line(), first_is_the_cards)

    def _defined(self, use: str, pointers: Any, mask: Any, *operands: Any) -> tuple[Any, ...]:
        """An access's arguments, of which no active lane may be undefined. A mask that is all true becomes None."""
        if self.has_guesses:
            mask = used(mask, use)
            for each in pointers, *operands:
                if type(each) is Guesses:
                    first, second = (getattr(one, "addresses", one) for one in (each.first, each.second))
                    if mask is None or not undefined.agree(first[mask], second[mask]):
                        used(each, use)
            pointers, *operands = guess([pointers, *operands])
        return pointers, None if mask is None or mask.all() else mask, *operands
