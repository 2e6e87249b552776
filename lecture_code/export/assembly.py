"""Chooses what goes into an export, and writes it out."""

import ast
import itertools
import re
import sys
import textwrap
from collections.abc import Iterable

from lecture_code.export.names import library_imports, renamed_statements, unique_names
from lecture_code.export.ordering import Program
from lecture_code.export.sources import SELF_TESTS, SIMPLE, file_of, modules, public_names, read
from lecture_code.export.statements import Statement

CREDIT = "From the Fused Kernels course, under the MIT licence."
RULE = "# " + "=" * 108
INTERPRETER, SIMPLE_CPU = "kernels.parts.interpreter", f"{SIMPLE}.parts.cpu"
# The fixes to the interpreter that only some kernels need, and what shows that in a kernel's code. The rest always go.
FIXES_FOR = {
    "loop_bounds": r"\b(static_)?range\(",
    "methods": r"(?<!\btl)\.((arg)?m(ax|in)|(cum|xor_)?sum|cumprod|reduce_or|sigmoid|softmax|ravel|flip|sort|cdiv)\(",
    "assembly": r"\binline_asm",
    "fma": r"\bfma\b",
    "maximum": r"\bm(ax|in)imum\b",
    "bfloat16_dot": r"\bdot\(",
    "sum": r"\b(sum|softmax)\(",
}


def full_source(name: str) -> str:
    """The operation with all its promises."""
    name = file_of(name)
    own = f"kernels.{name}"
    program = Program(
        [each for module in modules() if not module.startswith(SIMPLE) for each in renamed_statements(module)]
    )
    chosen = _with_what_they_use(program, own, f"test_{name}")
    chosen |= program.reached_from(_needed_fixes(INTERPRETER, chosen))

    def rank(module: str) -> int:
        has_kernels = module != "kernels.support" and any(
            each.is_jit for each in chosen if each.module == module
        )
        return {own: 0, SELF_TESTS: 2, INTERPRETER: 4}.get(module, 1 if has_kernels else 3)

    guide = "The operation comes first. Then come the kernels that it shares with others, a self-test, the chores, and "
    guide += f"the fixes that let it run on a CPU. Running the file runs the self-test. {CREDIT}"
    importers_first = modules()[::-1]
    return _file(name, own, guide, program, chosen, sorted(importers_first, key=rank))


def simple_source(name: str) -> str:
    """The short version, which means the same or refuses."""
    own = f"{SIMPLE}.{file_of(name)}"
    offered = sorted(read(own).defines & public_names().keys())
    if name != file_of(name) and name not in offered:
        raise ValueError(f"{name} has no short version: leave out --simple, or choose {' or '.join(offered)}")
    name = file_of(name)
    program = Program([
        statement for module in modules() for statement in renamed_statements(module)
        if module == own or not statement.defines.intersection(offered)
    ])  # fmt: skip
    chosen = _with_what_they_use(program, own, f"test_{name}")
    fixes, allow = _needed_fixes(SIMPLE_CPU, chosen), unique_names()[SIMPLE_CPU, "allow_cpu"]
    code = "\n".join(statement.text for statement in chosen)
    kernels = sorted(name for each in chosen if each.is_jit for name in each.defines if f"{name}[" in code)
    call = f"{allow}([{', '.join(kernels)}]" + (f", fixes=[{', '.join(fixes)}])" if fixes else ")")
    chosen |= program.reached_from([allow, *fixes])

    def rank(module: str) -> int:
        known = {own: 0, f"{SIMPLE}.parts.checks": 2, SELF_TESTS: 4, SIMPLE_CPU: 5}
        return known.get(module, 1 if module.startswith(SIMPLE) else 3)

    guide = f"This is the short version: it computes what `lecture-code export {name}` does, or refuses. It takes "
    guide += f"tensors of one dtype with 1 to 2³⁰ elements. Running the file runs its self-test. {CREDIT}"
    return _file(name, own, guide, program, chosen, sorted(modules(), key=rank), call)


def _with_what_they_use(program: Program, module: str, test: str) -> set[Statement]:
    """A module's statements and a test. A statement that defines nothing goes wherever the rest of its file does."""
    chosen: set[Statement] = set()
    wanted = {*renamed_statements(module), *program.definitions[test]}
    while wanted - chosen:
        chosen = wanted | program.reached_from(name for statement in wanted for name in statement.uses)
        files = {statement.module for statement in chosen}
        wanted = chosen | {each for each in program.place if each.module in files and not each.defines}
    return chosen


def _needed_fixes(module: str, chosen: Iterable[Statement]) -> list[str]:
    code = "\n".join(ast.unparse(statement.node) for statement in chosen if statement.is_jit)
    topics = {name: name.partition("fix_")[2] for name in sorted(read(module).defines) if "fix_" in name}
    needed = (name for name, topic in topics.items() if re.search(FIXES_FOR.get(topic, ""), code))
    return [unique_names()[module, name] for name in needed]


def _file(
    name: str,
    own: str,
    guide: str,
    program: Program,
    chosen: set[Statement],
    order: list[str],
    last_line: str = "",
) -> str:
    staying, late = program.arranged(
        sorted(chosen, key=lambda statement: (order.index(statement.module), program.place[statement]))
    )
    sections = []
    for heading, statements in itertools.groupby(staying, key=lambda each: _heading(each.module, own)):
        text = _joined(each.without_heading() if heading else each for each in statements)
        sections.append(f"{heading}\n\n\n{text}".strip())
    if late:
        heading = f"{RULE}\n# What had to wait for the definitions above."
        sections.append(f"{heading}\n\n" + "\n".join(each.without_heading().text.strip() for each in late))
    sections.append(f'{last_line}\n\nif __name__ == "__main__":\n    test_{name}()'.strip())
    docstring = f'"""{read(own).docstring}\n\n{textwrap.fill(guide, 116)}\n"""'
    gap = "\n" * (2 if isinstance(staying[0].node, ast.Assign | ast.AnnAssign) else 3)
    return f"{docstring}\n\n{_import_lines(chosen)}{gap}" + "\n\n\n".join(sections) + "\n"


def _heading(module: str, own: str) -> str:
    """A full export names each file that it borrows from. In a short one, the references belong to the self-test."""
    summary = textwrap.indent(textwrap.fill(read(module).docstring.partition("\n\n")[0], 116), "# ")
    if module == own:
        return ""
    if module == SELF_TESTS or (own.startswith(SIMPLE) and not module.startswith(SIMPLE)):
        return f"{RULE}\n# The self-test, against the same formula in eager PyTorch."
    if own.startswith(SIMPLE):
        return f"{RULE}\n{summary}"
    file = module.removeprefix("kernels.")
    heading = f"{RULE}\n# From {file.replace('.', '/')}.py."
    return heading if file in public_names().values() else f"{heading}\n{summary}"


def _joined(statements: Iterable[Statement]) -> str:
    """With two blank lines around a definition, whatever stood between them in their file."""
    text, was_definition = "", False
    for statement in statements:
        is_definition = isinstance(statement.node, ast.FunctionDef | ast.ClassDef)
        apart = is_definition or was_definition
        text += "\n\n\n" + statement.text.lstrip("\n") if apart else "\n" + statement.text
        was_definition = is_definition
    return re.sub(r"\n{4,}", "\n\n\n", text).strip("\n")


def _import_lines(chosen: Iterable[Statement]) -> str:
    used = {name for statement in chosen for name in statement.uses}
    imports = sorted(origin for name, origin in library_imports().items() if name in used)
    groups: dict[bool, list[str]] = {True: [], False: []}
    for library, entries in itertools.groupby(imports, key=lambda origin: origin[0]):
        names = [name for _, name in entries]
        for line in (
            [f"from {library} import {', '.join(names)}"] if library else [f"import {n}" for n in names]
        ):
            groups[line.split()[1].partition(".")[0] in sys.stdlib_module_names].append(line)
    return "\n\n".join("\n".join(lines) for lines in groups.values() if lines)
