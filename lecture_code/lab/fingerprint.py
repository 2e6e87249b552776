"""A short hash of some code, which tells whether a recording measured the code that stands here now."""

import ast
import functools
import hashlib
import inspect
import keyword
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lecture_code.lab import dependencies
from lecture_code.lab.dependencies import Reference

_DOCSTRING = re.compile(r'^[ \t]*""".*?"""[ \t]*$', re.MULTILINE | re.DOTALL)
_PYTHON_COMMENT = re.compile(r"(^|\s)# .*$", re.MULTILINE)
_CUDA_COMMENT = re.compile(r"(^|\s)// .*$", re.MULTILINE)


def _unwrapped(code: Any) -> Any:
    while isinstance(code, functools.partial) or (
        type(code).__module__.startswith("triton") and hasattr(code, "fn")
    ):
        code = (
            code.func if isinstance(code, functools.partial) else code.fn
        )  # Once for each of Triton's decorators.
    return inspect.unwrap(code) if inspect.isfunction(code) else code


def source_of(code: Any) -> str:
    """The text of a function, class, module, Triton kernel or `Path`. A string is its own text."""
    if isinstance(code, str):
        return code
    if isinstance(code, Path):
        return code.read_text(encoding="utf-8")
    code = _unwrapped(code)
    try:
        return inspect.getsource(code)
    except OSError:
        if not inspect.isclass(code):
            raise
        # Python cannot find a class that a notebook defined, but it can find its methods.
        methods = (inspect.getsource(member) for member in vars(code).values() if inspect.isfunction(member))
        return f"class {code.__name__}:\n" + "\n".join(methods)


def fingerprint(code: Iterable[Any]) -> str:
    """Hash `code` and all that it uses of the package and of its own notebook, less comments, docstrings and layout."""
    own, references = _gathered(code)
    texts = [*map(_bare, own), *map(_bare, dependencies.definitions_used(references).values())]
    texts += map(_bare, dependencies.cuda_files_used(texts))
    return hashlib.sha256("\n".join(sorted(set(texts))).encode()).hexdigest()[:16]


def _bare(piece: Any) -> str:
    return _without_comments(source_of(piece), isinstance(piece, Path) and piece.suffix != ".py")


@functools.lru_cache(maxsize=4096)
def _without_comments(source: str, is_cuda: bool) -> str:
    text = (_CUDA_COMMENT if is_cuda else _PYTHON_COMMENT).sub("", _DOCSTRING.sub("", source))
    return re.sub(r",(?=[)\]}])", "", re.sub(r"\s", "", text))


def _gathered(code: Iterable[Any]) -> tuple[list[Any], list[Reference]]:
    """What lies outside the package, with the functions and classes beside it that it uses; and what lies inside."""
    own: list[Any] = []
    references, queue = [], list(map(_unwrapped, code))
    while queue:
        if reference := _in_package(piece := queue.pop()):
            references.append(reference)
        elif not any(piece is other for other in own):
            own.append(piece)
            if not (namespace := _globals_of(piece)):
                continue
            source = _parsable(piece)
            imports = dependencies.imports_in(source)
            for name, *rest in dependencies.dotted_names(source):
                value = _unwrapped(namespace.get(name))
                if reference := imports.get(name) or (
                    None if isinstance(value, Path) else _in_package(value)
                ):
                    references.append(Reference(reference.module, (*reference.names, *rest)))
                elif _globals_of(value) is namespace:
                    queue.append(value)
    return own, references


def _parsable(piece: Any) -> str:
    source = textwrap.dedent(source_of(piece))
    try:
        ast.parse(source)
    except SyntaxError:  # A lambda's source is whatever else stands on its lines too. Keep the names.
        names = re.findall(r"(?<![\w.])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*", source)
        return "\n".join(name for name in names if not any(map(keyword.iskeyword, name.split("."))))
    return source


def _in_package(piece: Any) -> Reference | None:
    if isinstance(piece, Path):
        is_module = piece.suffix == ".py" and piece.is_relative_to(dependencies.ROOT)
        parts = piece.relative_to(dependencies.ROOT).with_suffix("").parts if is_module else ()
        reference = Reference(".".join(parts).removesuffix(".__init__"))
    elif inspect.ismodule(piece):
        reference = Reference(piece.__name__)
    elif inspect.isfunction(piece) or inspect.isclass(piece):
        reference = Reference(piece.__module__ or "", (piece.__qualname__.partition(".")[0],))
    else:
        return None
    return reference if dependencies.is_followed(reference.module) else None


def _globals_of(piece: Any) -> dict[str, Any] | None:
    members = vars(piece).values() if inspect.isclass(piece) else [piece]
    # A dataclass has methods that were made from no source.
    written = (
        each for each in members if inspect.isfunction(each) and each.__code__.co_filename != "<string>"
    )
    return next((each.__globals__ for each in written), None)
