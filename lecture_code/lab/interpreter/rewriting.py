"""Turns a kernel into a Python function that means what the compiler would take it to mean.

Its file, lines and variables stay as they were, so that tracebacks and debuggers show the reader's own code. Only
the constructs that Triton reads differently from Python are changed, each into a call of a function in `language`.
"""

import ast
import copy
import re
import types
from collections.abc import Callable
from typing import Any

LANGUAGE = "_triton"  # The name under which a rewritten function finds that module.


def _helper(name: str, like: ast.AST, *args: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(LANGUAGE, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(args), []), like)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, variables: set[str]) -> None:
        self.variables = variables
        self.constants: set[str] = set()  # Declared as `name: tl.constexpr`, and not yet given a value.

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return node if node.id in self.variables else _helper("plain", node, node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if not isinstance(node.ctx, ast.Load):
            return node
        return _helper("attribute", node, self.visit(node.value), ast.Constant(node.attr))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.func = _helper("callee", node.func, node.func)
        return node

    def visit_List(self, node: ast.List) -> ast.expr:
        return ast.copy_location(ast.Tuple([self.visit(each) for each in node.elts], node.ctx), node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        self.generic_visit(node)
        return _helper("plain", node, node)

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        self.generic_visit(node)
        node.value = _helper(
            "assigned", node.value, node.value, ast.Constant(self._declared(node.targets[0]))
        )
        return node

    def _declared(self, target: ast.expr) -> Any:
        """Whether the target was declared a constant. For a tuple, a tuple of those."""
        if isinstance(target, ast.Tuple):
            parts = tuple(map(self._declared, target.elts))
            return any(parts) and parts
        declared = ast.unparse(target) in self.constants
        self.constants.discard(ast.unparse(target))
        return declared

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if ast.unparse(node.annotation).endswith("constexpr"):
            self.constants.add(ast.unparse(node.target))
        if node.value is None:
            return ast.copy_location(ast.Pass(), node)
        return self.visit(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        old = copy.copy(node.target)
        old.ctx = ast.Load()
        value = ast.copy_location(ast.BinOp(old, node.op, node.value), node)
        return self.visit(ast.copy_location(ast.Assign([node.target], value), node))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        node.value = _helper("assigned", node, self.visit(node.value))
        return node

    def visit_If(self, node: ast.If) -> ast.stmt:
        self.generic_visit(node)
        returns = any(isinstance(inner, ast.Return) for inner in ast.walk(node))
        node.test = _helper("before_return" if returns else "truth", node.test, node.test)
        return node

    def visit_While(self, node: ast.While) -> ast.stmt:
        self.generic_visit(node)
        node.test = _helper("goes_on", node.test, node.test)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _helper(
            "either", node, self.visit(node.test), self._later(node.body), self._later(node.orelse)
        )

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        is_and = ast.Constant(isinstance(node.op, ast.And))
        return _helper("logical", node, is_and, *map(self._later, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _helper("negation", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        call = _helper("assertion", node, *(self.visit(each) for each in (node.test, node.msg) if each))
        return ast.copy_location(ast.Expr(call), node)

    def _later(self, node: ast.expr) -> ast.expr:
        return ast.copy_location(
            ast.Lambda(ast.arguments([], [], None, [], [], None, []), self.visit(node)), node
        )


def _definition(kernel: Any) -> Any:
    """Its source as the compiler has it, which starts at `def`, moved back to its place in the file."""
    above, line = next((k, line) for k, line in enumerate(kernel.raw_src) if re.match(r"\s*def\s", line))
    definition = ast.increment_lineno(ast.parse(kernel.src).body[0], kernel.starting_line_number + above - 1)
    for node in ast.walk(definition):
        for end in {"col_offset", "end_col_offset"} & vars(node).keys():
            setattr(node, end, getattr(node, end) + line.index("def"))
    return definition


def rewritten(kernel: Any, language: Any) -> Callable[..., Any]:
    function, definition = kernel.fn, _definition(kernel)
    code = function.__code__
    stored = {n.id for n in ast.walk(definition) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    rewriter = _Rewriter({*code.co_varnames, *code.co_cellvars, *stored})
    definition.body = [rewriter.visit(statement) for statement in definition.body]

    # Inside another function, it can be given the original's closure, and `language` with it.
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells[LANGUAGE] = types.CellType(language)
    module: Any = ast.parse(f"def outer({', '.join(cells)}):\n    global {definition.name}")
    module.body[0].body[definition.name not in cells :] = [definition]
    outer = _only_code(compile(ast.fix_missing_locations(module), code.co_filename, "exec"), "outer")
    inner = _only_code(outer, definition.name)
    closure = tuple(cells[name] for name in inner.co_freevars)
    defaults = language.plain(function.__defaults__)
    copy = types.FunctionType(inner, function.__globals__, definition.name, defaults, closure)
    copy.__kwdefaults__ = {
        name: language.plain(each) for name, each in (function.__kwdefaults__ or {}).items()
    }
    return copy


def rewritten_expression(text: str) -> str:
    return ast.unparse(_Rewriter(set()).visit(ast.parse(text, mode="eval")))


def _only_code(code: types.CodeType, name: str) -> types.CodeType:
    return next(each for each in code.co_consts if isinstance(each, types.CodeType) and each.co_name == name)
