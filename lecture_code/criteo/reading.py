"""Reads a click log from a file: all at once, or a chunk at a time."""

import contextlib
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from lecture_code import machine
from lecture_code.criteo.log import ClickLog, to_log
from lecture_code.criteo.parquet import is_parquet, parquet_batches, parquet_rows
from lecture_code.criteo.text import text_batches
from lecture_code.files import PathLike
from lecture_code.threads import map_ahead

_PEAK_BYTES_PER_ROW = 700  # as Arrow columns and as tensors at once, with some to spare


def read(path: PathLike) -> ClickLog:
    """Read a whole log: delimited text (plain, compressed or archived) or parquet.

    Anything damaged or ambiguous raises a ValueError that names the line, the column and the cause.
    """
    path = existing_file(path)
    limit = machine.memory_bytes() // _PEAK_BYTES_PER_ROW
    known = count_rows(path) if is_parquet(path) else 0
    gathered, rows = [], 0
    for batch in batches(path):
        gathered.append(batch)
        rows += len(batch)
        if max(rows, known) > limit:
            raise ValueError(
                f"{path}: over {limit:,} rows do not fit in this machine's memory; use criteo.stream"
            )
    return to_log(gathered)


def stream(
    path: PathLike, chunk_rows: int = 65_536, *, start: int = 0, stop: int | None = None, threads: int = 1
) -> Iterator[ClickLog]:
    """Yield the rows of `read(path)[start:stop]` in chunks of `chunk_rows`; only the last may be shorter.

    Memory depends on `chunk_rows` and `threads`, and not on the file. Several threads read ahead, which pays most
    for parquet. An error is raised when reading comes near its line.
    """
    if operator.index(chunk_rows) < 1:
        raise ValueError(f"chunk_rows must be at least 1, got {chunk_rows}")
    if not 1 <= operator.index(threads) <= 64:
        raise ValueError(f"threads must be from 1 to 64, got {threads}")
    return map_ahead(to_log, regroup(batches(path, start, stop, threads), chunk_rows), threads)


def count_rows(path: PathLike) -> int:
    """The number of rows in a log. Parquet stores it; text is read, and so checked, to its end."""
    path = existing_file(path)
    if not is_parquet(path):
        return sum(map(len, batches(path)))
    with _naming(path):
        return parquet_rows(path)


def batches(
    path: PathLike, start: int = 0, stop: int | None = None, threads: int = 1
) -> Iterator[pa.RecordBatch]:
    """Rows `start` to `stop` of a log, in batches that follow SCHEMA, with or without its label."""
    if operator.index(start) < 0:
        raise ValueError(f"start must not be negative, got {start}")
    if stop is not None and operator.index(stop) < start:
        raise ValueError(f"stop must not be less than start ({start}), got {stop}")
    return _batches(existing_file(path), start, stop, threads)


def _batches(path: Path, start: int, stop: int | None, threads: int) -> Iterator[pa.RecordBatch]:
    with _naming(path):
        row, source = (
            (start, parquet_batches(path, start, threads)) if is_parquet(path) else (0, text_batches(path))
        )
        for batch in source:
            if len(wanted := batch[max(start - row, 0) : None if stop is None else stop - row]):
                yield wanted
            row += len(batch)
            if stop is not None and row >= stop:
                return
        if not row:
            raise ValueError("the file holds no rows")


def regroup(source: Iterable[pa.RecordBatch], rows: int) -> Iterator[list[pa.RecordBatch]]:
    """Cut and gather batches into lists of exactly `rows` rows, and a last one of what is left."""
    chunk: list[pa.RecordBatch] = []
    room = rows
    for batch in source:
        while len(batch) >= room:
            yield [*chunk, batch[:room]]
            batch, chunk, room = batch[room:], [], rows
        if len(batch):
            chunk.append(batch)
            room -= len(batch)
    if chunk:
        yield chunk


def existing_file(path: PathLike) -> Path:
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder; name one file, or join several with `lecture-code data convert`"
        )
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_file():
        raise ValueError(f"{path} is a pipe or a device, which cannot be read twice; save the log to a file")
    return path


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
