"""Sets a lesson up, and shows code, tables and deliberate errors in it."""

import contextlib
import logging
import re
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import matplotlib.pyplot as plt
import torch
from IPython.core.getipython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure

from lecture_code import hardware
from lecture_code.lab import alt_text, cuda_magic, style, tracebacks
from lecture_code.lab.fingerprint import source_of
from lecture_code.lab.tracing import pretending, triton_hooks


def setup(seed: int = 0, needs_triton: bool = False) -> torch.device:
    """Start a lesson, and return the device that it runs on.

    Seeds PyTorch and sets the style of pictures. From here on, a Triton kernel that is launched on CPU tensors
    runs in the interpreter, and a cell that starts with `%%cuda NAME` holds CUDA C++. If there is no GPU, what is
    sent to "cuda" stays on the CPU.
    """
    if hardware.has_triton():
        triton_hooks.interpret_cpu_launches()
        pretending.stand_in_for_a_missing_gpu()
    elif needs_triton:
        raise RuntimeError(
            "This lesson needs Triton, which is made for Linux; lessons 01 and 02 do without it. On Windows, use "
            "WSL2. On macOS, use the course's devcontainer or a hosted notebook. docs/install.md has the steps."
        )
    torch.manual_seed(seed)
    # On a machine with nvcc and no GPU, torch.compile would warn of that.
    logging.getLogger("torch.utils.cpp_extension").addFilter(
        lambda record: "No CUDA runtime" not in str(record.msg)
    )
    # A backward pass that begins with a matmul says this once, and then fixes it.
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA context")
    # PEFT says this of Colab's torchao, which no lesson uses.
    warnings.filterwarnings("ignore", "Found an incompatible version of torchao")
    # Triton 3.9 announces a later release's default at the first launch.
    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION is unset")
    shell: Any = get_ipython()
    if shell:
        cuda_magic.register(shell)
        alt_text.register(shell)
        shell.set_custom_exc((Exception,), tracebacks.show)
        plt.close(plt.figure())  # The first figure starts the inline back end, which resets the style.
        # A figure's size depends on how many cards it shows, and must not fail the notebook's comparison.
        plain = shell.display_formatter.formatters["text/plain"]
        plain.for_type(Figure, lambda _figure, printer, _cycle: printer.text("<picture>"))
    matplotlib.rcParams.update(style.RC)
    return hardware.device()


@contextlib.contextmanager
def expect_error(kind: type[Exception], quote: bool = False) -> Iterator[None]:
    """Insist that the block raises `kind`, and say so. `quote` adds the error's message."""
    try:
        yield
    except kind as error:
        print(f"{type(error).__name__}: {str(error).strip()}" if quote else f"{kind.__name__}, as expected")
    else:
        raise AssertionError(f"this should have raised {kind.__name__}, and did not")


def show_code(code: str, language: str = "python") -> None:
    """Show `code`, highlighted in the colours of the reader's theme."""
    code = code.strip("\n")
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    show_markdown(f"{fence}{language}\n{code}\n{fence}", plain=code)


def show_source(*things: Any, language: str = "python") -> None:
    """Show the real source of functions, classes, Triton kernels or files."""
    show_code("\n\n".join(textwrap.dedent(source_of(thing)) for thing in things), language)


def show_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Show a table whose columns are the keys of `rows`. Numbers get thousands separators or three figures."""
    show_markdown(markdown_table(rows))


def markdown_table(rows: Sequence[Mapping[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    numeric = [any(isinstance(row.get(column), int | float) for row in rows) for column in columns]
    lines = [[_cell(column) for column in columns], ["--:" if right else ":--" for right in numeric]]
    lines += [[_cell(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    text = " ".join(str(value).split()).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", text)


def show_markdown(markdown: str, plain: str | None = None) -> None:
    plain = markdown if plain is None else plain
    if get_ipython():
        display({"text/markdown": markdown, "text/plain": plain}, raw=True)
    else:
        print(plain)
