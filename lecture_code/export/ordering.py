"""Lets statements stand in the order in which they are best read, though a file runs from the top.

A function's body runs later, so it may use what is defined below. The rest of a statement runs at once:

- An annotation that names something below is put in quotes.
- A few lines that a statement needs, such as a base class, move up to just before it.
- A decorator that needs more is applied at the end of the file.
- Any other statement that needs more moves to the end, where the package's own order holds.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from lecture_code.export.statements import Statement, global_names

FEW_LINES = 8


class Program:
    """Statements whose names are unique, in an order in which they run."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self.place = {statement: place for place, statement in enumerate(statements)}
        self.definitions = defaultdict[str, list[Statement]](list)
        for statement in statements:
            for name in statement.defines:
                self.definitions[name].append(statement)

    def reached_from(self, names: Iterable[str]) -> set[Statement]:
        """The definitions of these names, and of all that those use."""
        reached, queue = set(), list(names)
        while queue:
            for statement in self.definitions[queue.pop()]:
                if statement not in reached:
                    reached.add(statement)
                    queue += statement.uses
        return reached

    def needed_by(self, statement: Statement, parts: Iterable[ast.AST]) -> set[Statement]:
        """What must have run before these parts of a statement do. Any but a base class may call anything."""
        needed = set()
        for part in parts:
            is_base = isinstance(part, ast.Name) and part in getattr(statement.node, "bases", ())
            names = [name.id for name in global_names(part)]
            needed |= set(self.definitions[names[0]]) if is_base else self.reached_from(names)
        return {other for other in needed if self.place[other] < self.place[statement]}

    def arranged(self, reading_order: Iterable[Statement]) -> tuple[list[Statement], list[Statement]]:
        """The statements that stay, about where they were, and those for the end of the file."""
        staying: list[Statement] = []
        late: dict[Statement, Statement] = {}
        done: set[Statement] = set()
        defined: set[str] = set()
        heading = ""  # It stays where it was, whatever becomes of the statement under it.

        def keep(statement: Statement, module: str) -> None:
            nonlocal heading
            text = self._quoted(statement, defined).without_heading().text
            staying.append(Statement(module, heading + text.lstrip("\n") if heading else text))
            defined.update(statement.defines)
            heading = ""

        for statement in reading_order:
            heading = statement.heading or heading
            if statement in done:
                continue
            missing = self.needed_by(statement, _runs_at_once(statement.node)) - done
            if missing & late.keys() or not self._can_move_up(missing, done):
                late[statement] = self._quoted(statement, set())
                continue
            for other in sorted(missing, key=self.place.__getitem__):
                keep(other, statement.module)
            done |= missing
            if self.needed_by(statement, getattr(statement.node, "decorator_list", ())) - done:
                bare, late[statement] = _split_decorators(statement)
                keep(bare, statement.module)
            else:
                keep(statement, statement.module)
                done.add(statement)
        return staying, [late[statement] for statement in sorted(late, key=self.place.__getitem__)]

    def _can_move_up(self, statements: set[Statement], done: set[Statement]) -> bool:
        return sum(len(each.text.strip().split("\n")) for each in statements) <= FEW_LINES and all(
            self.needed_by(each, [*_runs_at_once(each.node), *getattr(each.node, "decorator_list", ())])
            <= done | statements
            for each in statements
        )

    def _quoted(self, statement: Statement, defined: set[str]) -> Statement:
        return statement.edited(
            (annotation, '"' + ast.unparse(annotation) + '"')
            for annotation in _annotations(statement.node)
            if any(self.definitions[name.id] and name.id not in defined for name in global_names(annotation))
        )


def _runs_at_once(node: ast.stmt) -> Iterator[ast.AST]:
    """The parts that defining it evaluates, other than annotations and its own decorators."""
    if isinstance(node, ast.FunctionDef):
        yield from (*node.args.defaults, *filter(None, node.args.kw_defaults))
    elif isinstance(node, ast.ClassDef):
        yield from (*node.bases, *node.keywords)
        for member in node.body:
            yield from (*getattr(member, "decorator_list", ()), *_runs_at_once(member))
    elif isinstance(node, ast.AnnAssign):
        yield from filter(None, [node.value])
    else:
        yield node


def _annotations(node: ast.stmt) -> Iterator[ast.expr]:
    if isinstance(node, ast.FunctionDef):
        arguments = (arg.annotation for arg in ast.walk(node.args) if isinstance(arg, ast.arg))
        yield from filter(None, (*arguments, node.returns))
    elif isinstance(node, ast.ClassDef):
        for member in node.body:
            yield from _annotations(member)
    elif isinstance(node, ast.AnnAssign):
        yield node.annotation


def _split_decorators(statement: Statement) -> tuple[Statement, Statement]:
    """The bare definition, and the line that decorates it."""
    node, lines = statement.node, statement.text.split("\n")
    assert isinstance(node, ast.FunctionDef | ast.ClassDef)
    call = node.name
    for decorator in reversed(node.decorator_list):
        call = f"{ast.get_source_segment(statement.text, decorator)}({call})"
    bare = "\n".join(lines[: node.decorator_list[0].lineno - 1] + lines[node.lineno - 1 :])
    return replace(statement, text=bare), replace(statement, text=f"{node.name} = {call}")
