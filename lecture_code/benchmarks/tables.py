"""Judges results against their targets, and lays them out as Markdown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lecture_code.benchmarks import decoding_cases
from lecture_code.benchmarks.cases import ALL_CASES
from lecture_code.benchmarks.operations import CUDA, TRITON
from lecture_code.benchmarks.results import Result
from lecture_code.benchmarks.steps import COMPILE_OPTIONS
from lecture_code.benchmarks.sweep.results import Sweep
from lecture_code.benchmarks.targets import COPY_SHARES, OVER_OUR_OWN, SWEEP_TARGETS
from lecture_code.lab.fingerprint import fingerprint
from lecture_code.lab.notebook import markdown_table

_TIMERS = {"kernel": "", "wall": " (wall clock)", "graph": " (graphed)"}
_STEP_BYTES = {case.name: case.least_bytes for case in decoding_cases.CASES}


@dataclass(frozen=True)
class Verdict:
    name: str
    speedup: float
    target: float

    @property
    def met(self) -> bool:
        return self.speedup >= self.target


def in_order(results: Sequence[Result]) -> list[Result]:
    """In the order of the cases. Results of cases that no longer exist come last."""
    places = {case.name: place for place, case in enumerate(ALL_CASES)}
    return sorted(results, key=lambda result: places.get(result.case, len(places)))


def _against(result: Result) -> str:
    return f" against {result.against}" if result.against else ""


def verdicts(results: Sequence[Result]) -> list[Verdict]:
    """One for each target."""
    found, by_name = [], {result.case: result for result in results}
    for result in in_order(results):
        for name, target in result.targets.items():
            found.append(Verdict(f"{result.title}: {name}{_against(result)}", result.speedup(name), target))
        if result.eager_target:
            gain = result.peers["eager"].median / result.ours[TRITON].median
            found.append(Verdict(f"{result.title}: {TRITON} against eager", gain, result.eager_target))
        if share := COPY_SHARES.get(result.case):
            reached = _floor_us(result) / result.ours[TRITON].median
            found.append(Verdict(f"{result.title}: {TRITON} against a copy", reached, share))
        name, target = OVER_OUR_OWN.get(result.case, ("", 0))
        if other := by_name.get(name):
            gain = other.ours[TRITON].median / result.ours[TRITON].median
            found.append(Verdict(f"{result.title}: {TRITON} against {other.title}", gain, target))
    return found


def _floor_us(result: Result) -> float:
    return _STEP_BYTES[result.case] / result.copy_gb_per_s / 1e3


def bandwidth_table(results: Sequence[Result]) -> str:
    """Of each decoding case: the bytes that a step must read, their time at a copy's speed, and the share reached."""
    rows = []
    for result in (result for result in in_order(results) if result.case in _STEP_BYTES):
        floor, peer = _floor_us(result), result.fastest_peer
        rows.append(
            {
                "case": result.title,
                "MB": _STEP_BYTES[result.case] / 1e6,
                "floor, µs": floor,
                "the fastest baseline": f"{floor / result.peers[peer].median:.0%} ({peer})",
                TRITON: f"{floor / result.ours[TRITON].median:.0%}",
            }
        )
    return markdown_table(rows) if rows else "No decoding step has been measured."


def times_table(results: Sequence[Result]) -> str:
    """The peers that only a few cases have share one column."""
    results, rows = in_order(results), []
    present = {name for result in results for name in result.peers | result.ours}
    peers, ours = (
        [n for n in names if n in present] for names in (("eager", *COMPILE_OPTIONS), (TRITON, CUDA))
    )
    others = present - {*peers, *ours}
    for result in results:
        medians = {name: timing.median for name, timing in (result.peers | result.ours).items()}
        row: dict[str, Any] = {"case": result.title + _TIMERS.get(result.timer, "")}
        row |= {name: medians.get(name, "") for name in peers}
        if others:
            row["other baselines"] = "; ".join(
                f"{name} {us:,.1f}" for name, us in medians.items() if name in others
            )
        row |= {name: medians.get(name, "") for name in ours}
        rows.append(row | {"floor": result.floor_us if result.floor_us >= 1 else ""})
    return markdown_table(rows)


def memory_table(results: Sequence[Result]) -> str:
    """Peak memory in MiB, of the cases that have it."""
    rows = [
        {"case": result.title + _TIMERS.get(result.timer, "")}
        | {name: round(size / 2**20) for name, size in result.peak_bytes.items()}
        for result in in_order(results)
        if result.peak_bytes
    ]
    return markdown_table(rows) if rows else "No peak memory has been measured."


def sweep_verdicts(sweep: Sweep) -> list[Verdict]:
    found = []
    for group, summary in sweep.summaries().items():
        found.append(Verdict(f"{group}, the worst case", summary.worst.speedup, SWEEP_TARGETS[group].worst))
        found.append(Verdict(f"{group}, the geometric mean", summary.mean, SWEEP_TARGETS[group].mean))
    return found


def targets_table(judged: Sequence[Verdict]) -> str:
    return markdown_table(
        [
            {
                "case": verdict.name,
                "speed-up": "its baseline was left out"
                if math.isnan(verdict.speedup)
                else f"{verdict.speedup:.3f}×",
                "target": f"{verdict.target:.3g}×",
                "met": "yes" if verdict.met else "NO",
            }
            for verdict in judged
        ]
    )


def headline_table(results: Sequence[Result]) -> str:
    """Triton against eager, and against the fastest peer of all."""
    rows = []
    for result in in_order(results):
        ours, fastest = result.ours[TRITON].median, result.fastest_peer
        rows.append(
            {
                "case": result.title + _TIMERS.get(result.timer, ""),
                "ours, µs": ours,
                "over eager": f"{eager.median / ours:.2f}×" if (eager := result.peers.get("eager")) else "",
                "over the fastest baseline": f"{result.peers[fastest].median / ours:.2f}× ({fastest})",
            }
        )
    return markdown_table(rows)


def provenance(results: Sequence[Result]) -> str:
    """Where and when they were measured, which a change to the code has overtaken, and which lack a peer."""
    code = {case.name: case.code for case in ALL_CASES}
    origins = dict.fromkeys(
        (r.card, ", ".join(f"{name} {version}" for name, version in r.versions.items()), r.dtype, r.date)
        for r in results
    )
    rows = [dict(zip(("card", "versions", "dtype", "date"), origin, strict=True)) for origin in origins]
    stale = [
        {"measured with other code": r.title + _TIMERS.get(r.timer, "")}
        for r in in_order(results)
        if fingerprint(code.get(r.case, ())) != r.code_hash
    ]
    return "\n\n".join(markdown_table(table) for table in (rows, stale, _left_out(results)) if table)


def left_out_table(results: Sequence[Result]) -> str:
    return markdown_table(_left_out(results))


def _left_out(results: Sequence[Result]) -> list[dict[str, str]]:
    return [
        {"case": result.title, "baseline left out": name, "because": reason}
        for result in in_order(results)
        for name, reason in result.left_out.items()
    ]
