"""`lecture-code bench`."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from lecture_code.benchmarks.tables import Verdict


def bench(
    names: Annotated[
        list[str] | None, typer.Argument(help="Cases, or groups such as row_sum. Without any: all.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Store each result there, as CASE.json.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace results that are there.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with status 1 if a target is missed.")] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Leave out max-autotune, which can take minutes.")
    ] = False,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="In place of the cases, time drawn shapes against eager.")
    ] = False,
    seed: Annotated[
        int | None, typer.Option(min=0, help="What the sweep's shapes are drawn from. [0]")
    ] = None,
) -> None:
    """Check our kernels against eager PyTorch, then time them beside it and torch.compile. Needs a GPU."""
    from lecture_code.benchmarks import tables

    if seed is not None and not sweep:
        raise ValueError("--seed needs --sweep: the other cases have fixed shapes")
    if sweep:
        verdicts = _sweep(names or [], seed or 0, output, force, as_json)
    else:
        verdicts = _cases(names or [], quick, output, force, as_json)
    if check and not as_json:
        typer.echo(f"The targets were set for an H100:\n\n{tables.targets_table(verdicts)}")
    if check and not all(verdict.met for verdict in verdicts):
        raise typer.Exit(1)


def _ready(paths: list[Path], force: bool) -> contextlib.ExitStack:
    """Refuse what cannot be measured or stored, before the minutes that measuring takes."""
    from lecture_code import hardware
    from lecture_code.files import claimed

    if not hardware.has_gpu():
        raise ValueError("the benchmark needs a GPU, and none is in use; docs/benchmarks.md has our results")
    with contextlib.ExitStack() as claims:
        for path in paths:
            claims.enter_context(claimed(path, force=force))
        return claims.pop_all()


def _cases(names: list[str], quick: bool, output: Path | None, force: bool, as_json: bool) -> list["Verdict"]:
    from lecture_code import hardware
    from lecture_code.benchmarks import cases, results, runner, tables

    chosen = cases.select_for(hardware.device(), names) if hardware.has_gpu() else cases.select(names)
    measured = []
    with _ready([results.path_in(output, case.name) for case in chosen] if output else [], force):
        for place, case in enumerate(chosen, start=1):
            typer.echo(f"[{place}/{len(chosen)}] {case.title}", err=True)
            measured.append(runner.run(case, quick))
            if output:
                results.save(measured[-1], output)
    if as_json:
        typer.echo(json.dumps([result.to_json() for result in measured]))
    else:
        typer.echo(f"Median µs on {hardware.card()}:\n\n{tables.times_table(measured)}\n")
        if any(result.peak_bytes for result in measured):
            typer.echo(f"Peak memory, MiB:\n\n{tables.memory_table(measured)}\n")
        if any(result.left_out for result in measured):
            typer.echo(f"{tables.left_out_table(measured)}\n")
    return tables.verdicts(measured)


def _sweep(groups: list[str], seed: int, output: Path | None, force: bool, as_json: bool) -> list["Verdict"]:
    from lecture_code.benchmarks import tables
    from lecture_code.benchmarks.sweep import cases, results, running

    chosen = list(cases.draw_cases(seed, groups))
    with _ready([results.path_in(output, seed)] if output else [], force):
        sweep = running.run(seed, chosen, lambda line: typer.echo(line, err=True))
        if output:
            results.save(sweep, results.path_in(output, seed))
    if as_json:
        typer.echo(json.dumps(sweep.to_json()))
    else:
        typer.echo(
            f"Median µs on {sweep.card}:\n\n{results.rows_table(sweep)}\n\n{results.summary_table(sweep)}\n"
        )
    return tables.sweep_verdicts(sweep)
