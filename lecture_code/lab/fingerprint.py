"""A short hash of some code, which tells whether a recording measured the code that stands here now."""

import hashlib
import inspect
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_DOCSTRING = re.compile(r'^[ \t]*""".*?"""[ \t]*$', re.MULTILINE | re.DOTALL)
_PYTHON_COMMENT = re.compile(r"(^|\s)# .*$", re.MULTILINE)
_EITHER_COMMENT = re.compile(r"(^|\s)(# |// ).*$", re.MULTILINE)
_MARK = "2-"  # A stored hash without it was made as if ` // ` began a comment in Python too.


def source_of(code: Any) -> str:
    """The text of a function, class, module, Triton kernel or `Path`. A string is its own text."""
    if isinstance(code, str):
        return code
    if isinstance(code, Path):
        return code.read_text(encoding="utf-8")
    while hasattr(code, "fn"):  # Triton wraps a kernel once for each decorator.
        code = code.fn
    try:
        return inspect.getsource(code)
    except OSError:
        if not inspect.isclass(code):
            raise
        # Python cannot find a class that a notebook defined, but it can find its methods.
        methods = (inspect.getsource(member) for member in vars(code).values() if inspect.isfunction(member))
        return f"class {code.__name__}:\n" + "\n".join(methods)


def fingerprint(code: Iterable[Any], like: str = _MARK) -> str:
    """Hash the text of `code`, less its comments, docstrings and layout, by the rule that made the hash `like`."""
    digest, mark = hashlib.sha256(), _MARK if like.startswith(_MARK) else ""
    for piece in code:
        maybe_python = not isinstance(piece, Path) or piece.suffix == ".py"
        comment = _PYTHON_COMMENT if mark and maybe_python else _EITHER_COMMENT
        text = comment.sub("", _DOCSTRING.sub("", source_of(piece)))
        digest.update(re.sub(r",(?=[)\]}])", "", re.sub(r"\s", "", text)).encode())
    return mark + digest.hexdigest()[:16]
