"""A sweep's measurements, as they are stored and shown."""

import dataclasses
import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lecture_code.benchmarks.steps import package_files
from lecture_code.benchmarks.sweep.cases import GROUPS, ROW_OPERATIONS
from lecture_code.files import atomic_write
from lecture_code.lab.fingerprint import fingerprint
from lecture_code.lab.notebook import markdown_table
from lecture_code.resources import course_path

FORMAT = 1
PUBLISHED_SEED = 1003  # No rule for tiles was tuned on it.


class Row(NamedTuple):
    group: str
    title: str
    backward: bool
    eager_us: float
    ours_us: float

    @property
    def speedup(self) -> float:
        return self.eager_us / self.ours_us

    @property
    def name(self) -> str:
        return self.title + (", with backward" if self.backward else "")


class Summary(NamedTuple):
    count: int  # type: ignore[assignment]
    mean: float  # The geometric one.
    worst: Row
    wins: int


@dataclass(frozen=True)
class Sweep:
    seed: int
    rows: list[Row]
    card: str
    versions: dict[str, str]
    date: str
    code_hash: str

    def summaries(self) -> dict[str, Summary]:
        groups = dict.fromkeys(row.group for row in self.rows)
        return {group: summarise([row for row in self.rows if row.group == group]) for group in groups}

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self), "rows": [row._asdict() for row in self.rows]}


def summarise(rows: list[Row]) -> Summary:
    mean = statistics.geometric_mean(row.speedup for row in rows)
    return Summary(
        len(rows), mean, min(rows, key=lambda row: row.speedup), sum(row.speedup >= 1 for row in rows)
    )


def code_hash() -> str:
    others = "linear", "lora_linear", "lora_linears", "linear_cross_entropy", "attention"
    files = {name.removeprefix("add_") for name in (*ROW_OPERATIONS, *others)}
    return fingerprint(package_files(*(f"kernels/{name}.py" for name in sorted(files))))


def path_in(folder: Path, seed: int) -> Path:
    """In a folder of its own, since the cases' results are every JSON file of theirs."""
    return folder / "sweeps" / f"seed_{seed}.json"


def save(sweep: Sweep, path: Path) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(json.dumps(sweep.to_json(), indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def load(path: Path) -> Sweep:
    try:
        fields = json.loads(path.read_bytes())
        if (found := fields.pop("format")) != FORMAT:
            raise ValueError(f"it has format {found!r}, and this release reads format {FORMAT}")
        return Sweep(**fields | {"rows": [Row(**row) for row in fields["rows"]]})
    except KeyError as error:
        raise ValueError(f"{path} is not a sweep's result: it has no {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a sweep's result: {error}") from error


def summary_table(sweep: Sweep) -> str:
    return markdown_table(
        [
            {
                "group": GROUPS[group].title,
                "at least as fast as eager": f"{summary.wins} of {summary.count}",
                "geometric mean": f"{summary.mean:.2f}×",
                "worst": f"{summary.worst.speedup:.2f}×",
                "the worst case": summary.worst.name,
            }
            for group, summary in sweep.summaries().items()
        ]
    )


def rows_table(sweep: Sweep) -> str:
    return markdown_table(
        [
            {"case": row.name, "eager": row.eager_us, "ours": row.ours_us, "speed-up": f"{row.speedup:.2f}×"}
            for row in sweep.rows
        ]
    )


def described(sweep: Sweep) -> str:
    """The summary, and where it comes from."""
    versions = ", ".join(f"{name} {version}" for name, version in sweep.versions.items())
    remark = "" if sweep.code_hash == code_hash() else " The kernels have changed since."
    return f"{summary_table(sweep)}\n\nSeed {sweep.seed}, on an {sweep.card} with {versions}, {sweep.date}.{remark}"


def published() -> Sweep | None:
    """The course's own."""
    path = path_in(course_path("data", "benchmarks"), PUBLISHED_SEED)
    return load(path) if path.exists() else None
