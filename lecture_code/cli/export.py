"""`lecture-code export`."""

import sys
from typing import Annotated

import typer

from lecture_code.export import full_source, operations, simple_source


def export(
    name: Annotated[str, typer.Argument(help=f"One of: {', '.join(operations())}.")],
    simple: Annotated[
        bool, typer.Option("--simple", help="A short version that you can explain line by line.")
    ] = False,
    cuda: Annotated[bool, typer.Option("--cuda", help="The CUDA C++ version, as one .cu file.")] = False,
) -> None:
    """Print an operation as one file that you can copy."""
    if simple and cuda:
        raise ValueError("--simple and --cuda cannot be combined: the short versions are in Triton")
    if cuda:
        from lecture_code.cuda.export import export_source

        source = export_source(name)
    else:
        source = simple_source(name) if simple else full_source(name)
    # Python reads source as UTF-8, whatever the terminal's locale.
    sys.stdout.buffer.write(source.encode("utf-8"))
