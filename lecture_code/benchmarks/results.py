"""One case's measurements, as they are stored: a JSON file named after the case."""

import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lecture_code.files import atomic_write

FORMAT = 1
MAX_AUTOTUNE, EVERY_PEER = "max-autotune", "every peer"


@dataclass(frozen=True)
class Timing:
    """Quantiles, in microseconds."""

    p20: float
    median: float
    p80: float
    samples: int

    def __post_init__(self) -> None:
        if not 0 < self.p20 <= self.median <= self.p80:
            raise ValueError(f"times must be positive and in order, got {self}")

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        deciles = statistics.quantiles(samples, n=10, method="inclusive")
        return cls(round(deciles[1], 3), round(deciles[4], 3), round(deciles[7], 3), len(samples))


@dataclass(frozen=True)
class Result:
    case: str
    group: str
    title: str
    timer: str
    shapes: list[list[int]]
    dtype: str
    least_bytes: int  # Each pass reads its inputs and writes its results once; 0 in a step case.
    peers: dict[str, Timing]
    ours: dict[str, Timing]
    targets: dict[str, float]
    group_target: float | None
    card: str
    copy_gb_per_s: float
    versions: dict[str, str]
    date: str
    code_hash: str
    peak_bytes: dict[str, int] = dataclasses.field(default_factory=dict)  # Of each contender.
    against: str | None = None  # The one peer that the targets refer to.
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # Peers that could not run, and why.
    eager_target: float | None = None  # For Triton's speed-up over eager.

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=lambda name: self.peers[name].median)

    @property
    def floor_us(self) -> float:
        return self.least_bytes / self.copy_gb_per_s / 1e3

    def speedup(self, contender: str) -> float:
        """Over the peer that the case names (NaN if it was left out), or else the best but max-autotune."""
        if self.against is not None:
            is_open = self.against == EVERY_PEER and MAX_AUTOTUNE not in self.left_out
            peer = self.peers.get(self.fastest_peer if is_open else self.against)
            return peer.median / self.ours[contender].median if peer else math.nan
        best = min(timing.median for name, timing in self.peers.items() if name != MAX_AUTOTUNE)
        return best / self.ours[contender].median

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}


def path_in(folder: Path, case: str) -> Path:
    return folder / f"{case}.json"


def save(result: Result, folder: Path) -> None:
    with atomic_write(path_in(folder, result.case)) as scratch:
        scratch.write_text(
            json.dumps(result.to_json(), indent=1, ensure_ascii=False) + "\n", encoding="utf-8"
        )


def load(folder: Path) -> list[Result]:
    """Every result in a folder."""
    paths = sorted(folder.glob("*.json"))
    if not paths:
        raise FileNotFoundError(
            f"{folder} holds no results; `lecture-code bench --output FOLDER` writes them"
        )
    return [_load_one(path) for path in paths]


def _load_one(path: Path) -> Result:
    try:
        fields = json.loads(path.read_bytes())
        if (found := fields.pop("format")) != FORMAT:
            raise ValueError(f"it has format {found!r}, and this release reads format {FORMAT}")
        for side in "peers", "ours":
            fields[side] = {name: Timing(**timing) for name, timing in fields[side].items()}
        if not str(fields["group"]).isidentifier():  # It names a picture's file.
            raise ValueError(f"its group must be a plain name, got {fields['group']!r}")
        return Result(**fields)
    except KeyError as error:
        raise ValueError(f"{path} is not a benchmark result: it has no {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a benchmark result: {error}") from error
