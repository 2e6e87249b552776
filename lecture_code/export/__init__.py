"""Turns an operation into one Python file that needs only torch and Triton.

An export is made from source text, so it cannot drift: the operation's file in `kernels` or in `simple`, what that uses
of other files, and its test in `self_tests.py`. `sources.py` reads them, `names.py` puts them in one namespace,
`pasting.py` keeps a class that exports share, `ordering.py` lets the operation come first, and `assembly.py` writes
the file.
"""

from lecture_code.export.assembly import full_source, simple_source
from lecture_code.export.sources import operations

__all__ = ["full_source", "operations", "simple_source"]
