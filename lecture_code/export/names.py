"""Gives each definition a name that means it alone, in any export, so that any exports can share one notebook.

Only a name that two files use changes, and never a public one: `_forward` becomes `_row_sum_forward`. A short version
gives way to the package, so its `softmax_kernel` becomes `simple_softmax_kernel`.
"""

import ast
import builtins
import functools
from collections import Counter

from lecture_code.export.sources import PASTING, SIMPLE, definition_of, modules, public_names, read
from lecture_code.export.statements import Statement


def _prefixed(prefix: str, name: str) -> str:
    bare = name.lstrip("_")
    if bare.isupper():
        prefix = f"{prefix.upper()}_"
    else:
        prefix = prefix.title().replace("_", "") if bare[0].isupper() else f"{prefix}_"
    return name.removesuffix(bare) + prefix + bare


@functools.cache
def library_imports() -> dict[str, tuple[str, str]]:
    imports: dict[str, tuple[str, str]] = {}
    for module in modules():
        for name, origin in read(module).imports.items():
            if imports.setdefault(name, origin) != origin:
                raise ImportError(f"{module} imports {name} as {origin}, and another file as {imports[name]}")
    return imports


@functools.cache
def unique_names() -> dict[tuple[str, str], str]:
    """For each (module, name) that is defined, its name in the exports."""
    public, taken, names = public_names(), Counter([*library_imports(), *dir(builtins)]), {}
    for is_simple in False, True:
        group = [module for module in modules() if module.startswith(SIMPLE) == is_simple]
        definitions = [(module, name) for module in group for name in sorted(read(module).defines)]
        taken.update(name for _, name in definitions)
        for module, name in definitions:
            stem = module.rpartition(".")[2]
            keeps = taken[name] == 1 or public.get(name) == stem
            names[module, name] = name if keeps else _prefixed("simple" if is_simple else stem, name)
    owners: dict[str, str] = {}
    for (module, name), unique in names.items():
        if owners.setdefault(unique, module) != module and not (module.startswith(SIMPLE) and name in public):
            raise NameError(
                f"{module}.{name} and a name of {owners[unique]} would both be {unique} in an export"
            )
    return names


@functools.cache
def _named_in_kernels() -> set[tuple[str, str]]:
    return {
        definition_of(module, name)
        for module in modules()
        for statement in read(module).statements
        if statement.is_jit
        for name in statement.uses & {*read(module).defines, *read(module).borrowed}
    }


def _kept_if_a_kernel_names_it(statement: Statement) -> Statement:
    node = statement.node
    if not (isinstance(node, ast.ClassDef) and (statement.module, node.name) in _named_in_kernels()):
        return statement
    return statement.decorated(unique_names()[PASTING, "kept_across_pastes"])


@functools.cache
def renamed_statements(module: str) -> list[Statement]:
    source = read(module)
    names = {
        name: unique_names()[definition_of(module, name)] for name in (*source.defines, *source.borrowed)
    }
    return [_kept_if_a_kernel_names_it(statement).renamed(names) for statement in source.statements]
