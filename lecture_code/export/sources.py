"""Reads the package's files as text. It imports none of them."""

import ast
import functools
import graphlib
from dataclasses import dataclass, field
from pathlib import Path

from lecture_code.export.statements import Statement

_PACKAGE = Path(__file__).parents[1]
SELF_TESTS, PASTING, SIMPLE = "export.self_tests", "export.pasting", "export.simple"


@dataclass
class Module:
    docstring: str
    statements: list[Statement] = field(default_factory=list)  # All but the imports.
    borrowed: dict[str, tuple[str, str]] = field(default_factory=dict)  # name -> (our module, its name there)
    imports: dict[str, tuple[str, str]] = field(
        default_factory=dict
    )  # name -> (a library or "", "name as alias")

    @property
    def defines(self) -> set[str]:
        return {name for statement in self.statements for name in statement.defines}


@functools.cache
def read(name: str) -> Module:
    path = _PACKAGE / name.replace(".", "/")
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8")
    return parse(name, source)


def parse(name: str, source: str) -> Module:
    tree, lines = ast.parse(source), source.split("\n")
    module = Module(ast.get_docstring(tree) or "")
    ends = [0, *(node.end_lineno for node in tree.body)]
    for node, above in list(zip(tree.body, ends, strict=False))[bool(module.docstring) :]:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            module.statements.append(Statement(name, "\n".join(lines[above : node.end_lineno])))
            continue
        origin = getattr(node, "module", "")
        for alias in node.names:
            bound = alias.asname or alias.name.partition(".")[0]
            if origin.startswith("lecture_code."):
                module.borrowed[bound] = origin.removeprefix("lecture_code."), alias.name
            else:
                module.imports[bound] = origin, ast.unparse(alias)
    return module


def definition_of(module: str, name: str) -> tuple[str, str]:
    """The module that defines what this one calls `name`, and its name there."""
    if name in read(module).borrowed:
        return definition_of(*read(module).borrowed[name])
    if name not in read(module).defines:
        raise ImportError(
            f"an export cannot follow {module}.{name}: import each name from the file that defines it"
        )
    return module, name


@functools.cache
def modules() -> list[str]:
    """All that an export may draw on, each after those that it imports."""
    paths = [*(_PACKAGE / "kernels").rglob("*.py"), *(_PACKAGE / "export/simple").rglob("*.py")]
    names = [
        ".".join(path.relative_to(_PACKAGE).with_suffix("").parts).removesuffix(".__init__")
        for path in paths
        if path.stem != "__init__" or path.parent.name == "tiling"
    ]
    graph = {
        module: sorted({definition_of(module, name)[0] for name in read(module).borrowed})
        for module in (PASTING, *sorted(names), SELF_TESTS)
    }
    return list(graphlib.TopologicalSorter(graph).static_order())


def public_names() -> dict[str, str]:
    """What `lecture_code.kernels` offers, and the file of each."""
    return {name: module.removeprefix("kernels.") for name, (module, _) in read("kernels").borrowed.items()}


def operations() -> list[str]:
    return sorted(set(public_names().values()))


def file_of(name: str) -> str:
    if (file := public_names().get(name, name)) not in operations():
        raise ValueError(f"there is no operation named {name!r}; choose from {', '.join(operations())}")
    return file
