"""A click log as training sees it: checked once, split four to one, and served in batches, a chunk at a time."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from lecture_code import criteo
from lecture_code.criteo import ClickLog, reading
from lecture_code.criteo.log import to_columns
from lecture_code.files import Stamp
from lecture_code.threads import cores, map_ahead

MIN_ROWS = 10  # so that the last fifth can hold a click and a non-click
SYNTHETIC_ROWS = 200_000
MAX_SYNTHETIC_ROWS = 2_000_000  # A synthetic log is kept in memory.
PROBE_ROWS = 1024
_MOST_RECHECKS = 3
_CHUNK_ROWS = 65_536
_GPU_CHUNK_ROWS = 131_072  # A row group of our parquet files.
_THREADS = min(cores(), 8)
_GPU_THREADS = min(cores(), 16)
_CLASSES = ("row without a click", "click")


class LogChangedError(ValueError):
    """The file no longer holds the rows that were checked. No batch has come from its new content."""


class Dataset:
    """The first `rows` rows of the file at `path`, or of a synthetic log. Rows from `split` on are for validation.

    Making one reads every row, so that a fault on the last line shows before hours of training, not after.
    """

    def __init__(self, path: Path | None, rows: int | None = None, progress: bool = False) -> None:
        self._path, self._rechecks = path, 0
        self._version = self._current_version()
        self.name = "synthetic log" if path is None else str(path)
        self._stream: Callable[..., Iterator[ClickLog]] = (
            _synthetic_stream(rows or SYNTHETIC_ROWS)
            if path is None
            else lambda size, start, stop: criteo.stream(path, size, start=start, stop=stop, threads=_THREADS)
        )
        self.rows = 0
        self.checksum = 0  # of the values, so a log keeps it when it is renamed or converted
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        with tqdm(desc="checking", unit=" rows", unit_scale=True, leave=False, disable=not progress) as bar:
            for chunk in self._stream(_CHUNK_ROWS, 0, rows):
                if chunk.labels is None:
                    raise ValueError(f"{self.name} has no labels, so there is nothing to train on")
                if not self.rows:  # Keep some training rows to try a model on.
                    self.probe = chunk[torch.arange(min(len(chunk), PROBE_ROWS))]
                for label in (0, 1):
                    if len(places := self.rows + (chunk.labels == label).nonzero()):
                        first.setdefault(label, int(places[0]))
                        last[label] = int(places[-1])
                self.checksum = _crc32(chunk, self.checksum)
                self.rows += len(chunk)
                bar.update(len(chunk))
        self.split = self.rows * 4 // 5
        self._check_classes(first, last)
        self.probe = self.probe[: self.split]

    def _current_version(self) -> object:
        """Any write changes the ctime, even one that puts the old modification time back."""
        if self._path is None or not self._path.exists():
            return None
        return Stamp.of(self._path), self._path.stat().st_ctime_ns

    def _check_unchanged(self) -> None:
        """A file that was only touched or added to is read once more, and then serves on."""
        while (version := self._current_version()) != self._version:
            self._rechecks += 1
            if self._rechecks > _MOST_RECHECKS or not self._has_the_same_rows():
                raise LogChangedError(f"{self.name} has changed during training")
            self._version = version

    def _has_the_same_rows(self) -> bool:
        checksum = 0
        try:
            for chunk in self._stream(_CHUNK_ROWS, 0, self.rows):
                checksum = _crc32(chunk, checksum)
        except (ValueError, OSError):
            return False
        return checksum == self.checksum

    def _check_classes(self, first: dict[int, int], last: dict[int, int]) -> None:
        if self.rows < MIN_ROWS:
            raise ValueError(f"training needs at least {MIN_ROWS} rows, and {self.name} gives {self.rows}")
        for label, kind in enumerate(_CLASSES):
            if label not in first:
                raise ValueError(f"every label in {self.name} is {1 - label}; training needs both 0 and 1")
            if first[label] >= self.split or last[label] < self.split:
                part = "first four fifths" if first[label] >= self.split else "last fifth"
                raise ValueError(
                    f"there is no {kind} in the {part} of {self.name}; training and validation each need "
                    "both labels, so use more rows, or shuffle a file that is sorted by label"
                )

    def batches(self, start: int, stop: int, size: int, device: torch.device) -> Iterator[ClickLog]:
        """Rows `start` to `stop` on `device`, in batches of `size`. The last may be shorter."""
        for chunk in self._chunks(start, stop, size, device):
            start += len(chunk)
            assert chunk.labels is not None
            yield from map(
                ClickLog, *(each.split(size) for each in (chunk.labels, chunk.dense, chunk.sparse))
            )
        if start != stop:
            raise LogChangedError(
                f"{self.name} became shorter during training: it now ends before row {stop:,}"
            )

    def _chunks(self, start: int, stop: int, size: int, device: torch.device) -> Iterator[ClickLog]:
        """The file is looked at after a chunk is read, so that none from another file can slip in between."""
        try:
            if device.type == "cuda":
                pinned = self._pinned_stream(size * max(1, _GPU_CHUNK_ROWS // size), start, stop)
                # Torch hands out the same few streams in turn. One of another priority is never being captured.
                side = torch.cuda.Stream(device, priority=-1)
                chunks: Iterator[ClickLog] = map(partial(_upload, side=side), pinned)
            else:
                chunks = self._stream(size * max(1, _CHUNK_ROWS // size), start, stop)
            for chunk in chunks:
                self._check_unchanged()
                yield chunk
        except (ValueError, OSError):  # The reader's complaint may be about a file that is half replaced.
            self._check_unchanged()
            raise

    def _pinned_stream(self, size: int, start: int, stop: int) -> Iterator[ClickLog]:
        """A copy from pinned memory does not make the host wait."""
        if self._path is None:
            return map_ahead(
                partial(_each, change=torch.Tensor.pin_memory), self._stream(size, start, stop), 2
            )
        groups = reading.regroup(reading.batches(self._path, start, stop, _GPU_THREADS), size)
        return map_ahead(partial(to_columns, pinned=True), groups, threads=4)


def _crc32(chunk: ClickLog, checksum: int) -> int:
    for tensor in (chunk.labels, chunk.dense, chunk.sparse):
        checksum = checksum if tensor is None else zlib.crc32(tensor.contiguous().numpy().data, checksum)
    return checksum


def _upload(chunk: ClickLog, side: torch.cuda.Stream) -> ClickLog:
    """One copy serves many batches. On a stream of its own, it runs beside the steps that are still queued."""
    main = torch.cuda.current_stream(side.device)

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(side.device, non_blocking=True).contiguous()
        tensor.record_stream(main)  # Its memory must not be reused until those steps have run.
        return tensor

    with torch.cuda.stream(side):
        chunk = _each(chunk, copy)
    main.wait_stream(side)
    return chunk


def _each(log: ClickLog, change: Callable[[torch.Tensor], torch.Tensor]) -> ClickLog:
    return ClickLog(None if log.labels is None else change(log.labels), change(log.dense), change(log.sparse))


def _synthetic_stream(rows: int) -> Callable[[int, int, int | None], Iterator[ClickLog]]:
    if rows > MAX_SYNTHETIC_ROWS:
        raise ValueError(f"rows must be at most {MAX_SYNTHETIC_ROWS:,} for the synthetic log, got {rows:,}")
    log = criteo.synthetic(rows)

    def stream(size: int, start: int, stop: int | None) -> Iterator[ClickLog]:
        wanted = log[start:stop]
        return (wanted[row : row + size] for row in range(0, len(wanted), size))

    return stream
