"""`lecture-code figures`."""

from pathlib import Path
from typing import Annotated

import typer

from lecture_code.resources import course_path


def figures(
    results: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Results of `bench --output`. Needs --output too.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Draw there, and leave the course's files alone.")
    ] = None,
) -> None:
    """Draw perf_screenshots/ and the docs' tables from the results in data/benchmarks."""
    from lecture_code.benchmarks.figures import draw, update
    from lecture_code.benchmarks.results import load
    from lecture_code.benchmarks.sweep.results import published

    if results and not output:
        raise ValueError("--results needs --output, so that the course's own pictures are not replaced")
    loaded = load(results or course_path("data", "benchmarks"))
    written = draw(loaded, output or course_path("perf_screenshots"))
    if not output:
        pages = [*course_path().glob("README.md"), *course_path("docs").glob("*.md")]
        written += [page for page in pages if update(page, loaded, published())]
    for path in written:
        typer.echo(f"Wrote {path}")
