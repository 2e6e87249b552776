"""A top-level statement as text: the global names that it defines and uses, and edits that keep its comments."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

_HEADING = re.compile(r"\n*(# ---- .*\n+)?")
_FUNCTIONS = ast.FunctionDef, ast.Lambda
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


@dataclass(frozen=True)
class Statement:
    module: str  # Within `lecture_code`, as in "kernels.parts.tiling".
    text: str  # With the comments and blank lines above it.

    @cached_property
    def node(self) -> ast.stmt:
        return ast.parse(self.text).body[0]

    @cached_property
    def defines(self) -> set[str]:
        """`f.flag = True` and `TABLE[key] = 1` count as parts of the definitions of `f` and `TABLE`."""
        if isinstance(self.node, ast.FunctionDef | ast.ClassDef):
            return {self.node.name}
        names = {name.id for name in global_names(self.node) if isinstance(name.ctx, ast.Store)}
        for target in ast.walk(self.node):
            if isinstance(target, ast.Attribute | ast.Subscript) and isinstance(target.ctx, ast.Store):
                names.add(next(global_names(target)).id)
        return names

    @cached_property
    def uses(self) -> set[str]:
        return {name.id for name in global_names(self.node)}

    @property
    def is_jit(self) -> bool:
        """Whether Triton compiles it, as it does a `jit` function and a `constexpr_function`."""
        return any(
            ast.unparse(each).startswith(("triton.", "gluon."))
            for each in getattr(self.node, "decorator_list", ())
        )

    @property
    def heading(self) -> str:
        """The comment above it that starts a section of its file, as in `# ---- Kernels ----`, if there is one."""
        match = _HEADING.match(self.text)
        return match[0] if match and match[1] else ""

    def without_heading(self) -> "Statement":
        return replace(self, text=self.text.replace(self.heading, "\n", 1)) if self.heading else self

    def decorated(self, decorator: str) -> "Statement":
        lines = self.text.split("\n")
        lines.insert(self.node.lineno - 1, f"@{decorator}")
        return replace(self, text="\n".join(lines))

    def edited(self, edits: Iterable[tuple[ast.expr, str]]) -> "Statement":
        """With new text in place of each of these expressions, which do not overlap."""
        text = self.text.encode()  # The tree's columns count bytes.
        starts = [0, *(match.end() for match in re.finditer(b"\n", text))]
        for node, new in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
            assert node.end_lineno and node.end_col_offset
            start = starts[node.lineno - 1] + node.col_offset
            end = starts[node.end_lineno - 1] + node.end_col_offset
            text = text[:start] + new.encode() + text[end:]
        return replace(self, text=text.decode())

    def renamed(self, names: Mapping[str, str]) -> "Statement":
        """With other global names. A parameter, a local variable or an attribute of the same name stays."""
        names = {old: new for old, new in names.items() if old != new and old in self.uses | self.defines}
        if not names:
            return self
        text = self.edited(
            (name, names[name.id]) for name in global_names(self.node) if name.id in names
        ).text
        for old, new in names.items():
            text = re.sub(
                rf"^(def |class | +global (?:\w+, )*){old}\b", rf"\g<1>{new}", text, flags=re.MULTILINE
            )
        return replace(self, text=text)


def global_names(node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[ast.Name]:
    """Each mention of a name that no enclosing function or comprehension binds."""
    inner: list[ast.AST] = []
    outer = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Name) and node.id not in local:
        yield node
    elif isinstance(
        node, _FUNCTIONS
    ):  # Its decorators, defaults and annotations belong to the scope around it.
        inner = [*node.body] if isinstance(node.body, list) else [node.body]
    elif isinstance(node, _COMPREHENSIONS):
        inner, outer = outer, []
    elif isinstance(
        node, ast.ClassDef
    ):  # A field is no global, though it does not hide one from the methods.
        fields = [part for part in node.body if isinstance(part, ast.Assign | ast.AnnAssign)]
        outer = [part for part in outer if part not in fields]
        outer += [
            child for field in fields for child in ast.iter_child_nodes(field)
            if not isinstance(getattr(child, "ctx", None), ast.Store)
        ]  # fmt: skip
    for child in outer:
        if child not in inner:
            yield from global_names(child, local)
    if inner:
        signature = ast.walk(node.args) if isinstance(node, _FUNCTIONS) else iter(())
        parameters = {arg.arg for arg in signature if isinstance(arg, ast.arg)}
        declared = {name for child in inner if isinstance(child, ast.Global) for name in child.names}
        local = (local | parameters | {name for child in inner for name in _bound_by(child)}) - declared
        for child in inner:
            yield from global_names(child, local)


def _bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif not isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child)
