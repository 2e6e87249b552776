"""Finds two programs of a launch that touch one element, of which at least one writes it.

A GPU runs them in any order, and the CPU in one, so the values need not show it. Each element remembers the first
program that loaded it, stored to it and updated it, and every access is held against those.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lecture_code.lab.tracing.addresses import addresses_of, quote, readers_line

_CLASHES = {"load": ("store", "atomic"), "atomic": ("store", "load"), "store": ("store", "atomic", "load")}
_VERBS = {"load": "reads", "store": "stores to", "atomic": "updates"}
_LINES = 2**16  # A mark is a program's number times this, plus a line's.


class Race(NamedTuple):
    verdict: str
    message: str
    is_harmless: bool  # A store of the value that is there already.


class Races:
    def __init__(self, kernel: str, grid: tuple[int, ...]) -> None:
        self._kernel, self._grid = kernel, grid
        self._marks: dict[
            tuple[int, int], dict[str, np.ndarray]
        ] = {}  # By memory and width, and then by kind.
        self._lines: dict[tuple[str, int, str], int] = {}
        self._found: dict[bool, Race] = {}
        # Programs take turns by atomics on integers, or volatile loads. What those order cannot be judged from here.
        self.take_turns = False

    def found(self) -> list[Race]:
        """The first harmful one and the first harmless one, if there are any."""
        return [] if self.take_turns else [race for _, race in sorted(self._found.items())]

    def note(
        self, kind: str, name: str, tensor: Tensor, addresses: np.ndarray, width: int, program: tuple[int, ...],
        changes: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:  # fmt: skip
        """`changes` tells, of some of a store's addresses, which are about to get a new value."""
        if self._grid == (1, 1, 1) or self.take_turns or False in self._found:
            return
        storage, me = tensor.untyped_storage(), 1 + int(np.ravel_multi_index(program, self._grid))
        marks, cells = (
            self._marks.setdefault((storage.data_ptr(), width), {}),
            (addresses - storage.data_ptr()) // width,
        )
        line = self._lines.setdefault(readers_line(), len(self._lines))

        def marks_of(kind: str) -> np.ndarray:
            if kind not in marks:
                marks[kind] = np.zeros(storage.nbytes() // width + 1, np.int64)  # Unused pages cost nothing.
            return marks[kind]

        for other in filter(marks.__contains__, _CLASHES[kind]):
            earlier = marks[other][cells]
            clashes = (earlier != 0) & (earlier // _LINES != me)
            if (
                kind == "load" and other == "store" and "same store" in marks
            ):  # It has stored that value itself.
                clashes &= marks["same store"][cells] != me
            if len(places := np.flatnonzero(clashes)):
                harmful = places[changes(addresses[places])] if changes and other != "atomic" else places
                if other == "store" and kind == "store":
                    marks_of("same store")[cells[places]] = me
                elif not len(harmful):
                    continue
                if (is_harmless := not len(harmful)) not in self._found:
                    place = (places if is_harmless else harmful)[0]
                    element = _element(name, tensor, addresses[place])
                    described = self._describe(element, other, earlier[place], kind, me * _LINES + line)
                    self._found[is_harmless] = Race(*described, is_harmless)
        own = marks_of(kind)
        own[cells[own[cells] == 0]] = me * _LINES + line

    def _describe(
        self, element: str, first: str, first_mark: int, second: str, second_mark: int
    ) -> tuple[str, str]:
        one, other = (
            f"program {tuple(map(int, np.unravel_index(mark // _LINES - 1, self._grid)))}"
            for mark in (first_mark, second_mark)
        )
        lines = dict.fromkeys(list(self._lines)[mark % _LINES] for mark in (first_mark, second_mark))
        quoted = "".join(f"\n{quote(*line)}" for line in lines)
        if first == second:
            return "two programs store to one element", (
                f"In {self._kernel}, {one} and {other} both store to {element}. On a GPU they run in any order, "
                f"and the last one wins. Give each element one owner, or add to it atomically.{quoted}"
            )
        return "race between programs", (
            f"In {self._kernel}, {one} {_VERBS[first]} {element}, and {other} {_VERBS[second]} it. Nothing makes one "
            f"wait for the other. Only the end of a launch does that.{quoted}"
        )


def _element(name: str, tensor: Tensor, address: int) -> str:
    places = np.argwhere(addresses_of(tensor) == address)
    return f"{name}{places[0].tolist()}" if len(places) else f"one element of {name}"
