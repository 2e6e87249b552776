"""Reads a log that is delimited text.

Arrow's CSV reader parses each block of lines. A block that holds anything but plain rows is read again line by
line, which drops what is harmless and finds the line number of what is not.
"""

import collections
import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from lecture_code.criteo.cells import MISSING, bare, look_like_values, looks_like_a_damaged_row
from lecture_code.criteo.columns import CellError, to_batch
from lecture_code.criteo.layout import FEATURES, SAMPLE_ROWS, Layout, find_layout, is_numbering
from lecture_code.criteo.log import IDS
from lecture_code.criteo.unpacking import Block, blocks

MAX_TITLE_LINES = 100
MAX_COLUMNS = 1000
_SEPARATORS = "\t,;|:"
_BLANK = re.compile(rf"[\s{_SEPARATORS}\"'\x1a\ufeff]*")  # \x1a ends a file from DOS


@dataclass(frozen=True)
class _Table:
    separator: str
    header: list[str] | None
    first_row: int  # its line number
    width: int
    layout: Layout
    conversions: pyarrow.csv.ConvertOptions


def text_batches(path: Path) -> Iterator[pa.RecordBatch]:
    source = blocks(path)
    head: list[Block] = []
    lines: list[tuple[int, str]] = []
    wanted = MAX_TITLE_LINES + SAMPLE_ROWS
    for block in source:
        if found := list(itertools.islice(_lines(block), wanted - len(lines))):
            head.append(block)
            lines += found
        if len(lines) == wanted:
            break
    if not lines:
        return
    table, last_block = _sniff(lines), head[0]
    for block in itertools.chain(head, source):
        if (skip := table.first_row - block.first_line) >= block.lines:
            continue
        if skip > 0:
            block = Block(table.first_row, block.lines - skip, block.text.split(b"\n", skip)[-1])
        batch = _parse_quickly(block, table)
        batch = _parse_by_line(block, table) if batch is None else batch
        if block.is_open:
            _check_last_cell(block, [*lines, *_lines(last_block)], table)
        last_block = block
        yield batch


def _check_last_cell(block: Block, others: list[tuple[int, str]], table: _Table) -> None:
    """A number that was cut is still a number. But it is new to its column, and shorter than what stands there."""
    for number, line in _lines(block):
        if table.width - 1 not in table.layout.positions.values():
            return
        rows = (_split(at, row, table.separator) for at, row in others if table.first_row <= at < number)
        column = {bare(cells[-1]) for cells in rows if len(cells) == table.width}
        cell, known = bare(_split(number, line, table.separator)[-1]), column.difference(MISSING)
        is_short = all(len(each) > len(cell) for each in known) or any(
            each.startswith(cell) for each in known
        )
        if known and is_short and cell not in column and (cell == "" or cell not in MISSING):
            raise ValueError(
                f"line {number}, column {table.width}: the file ends in {cell!r} with no line break, so it may be "
                "cut short; fetch it again or, if that value is whole, add a line break after it"
            )


def _lines(block: Block) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    for number, raw in enumerate(io.BytesIO(block.text), block.first_line):
        line = raw[:-1].decode(errors="replace")
        if not _BLANK.fullmatch(line):
            yield number, line


def _split(number: int, line: str, separator: str) -> list[str]:
    if line.count(separator) >= MAX_COLUMNS:
        raise ValueError(f"line {number} has over {MAX_COLUMNS:,} columns: this is no click log")
    if '"' not in line:
        return line.split(separator)
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "))
    except csv.Error as error:
        raise ValueError(f"line {number}: {error}") from None


def _sniff(lines: list[tuple[int, str]]) -> _Table:
    if "\0" in lines[0][1]:
        raise ValueError("this is neither text nor parquet, nor a gzip, bzip2, xz, zip or tar file of text")
    start = next((at for at, (_, line) in enumerate(lines[: MAX_TITLE_LINES + 1]) if _is_row(line)), None)
    if start is None:
        raise ValueError(f"no rows of a click log were found; line {lines[0][0]} begins {lines[0][1][:60]!r}")
    separator = _separator([line for _, line in lines[start:]])
    split = [(number, _split(number, line, separator)) for number, line in lines]
    if is_numbering(split[start][1]) and start + 1 < len(split):
        start += 1
    sample = split[start : start + SAMPLE_ROWS]
    width = collections.Counter(len(cells) for _, cells in sample).most_common(1)[0][0]
    for number, cells in split[:start]:
        if looks_like_a_damaged_row(cells) and not (is_numbering(cells) or cells[0].startswith("#")):
            raise ValueError(
                f"line {number} is a damaged row, or a title that looks like one "
                f"(it begins {separator.join(cells)[:24]!r}); repair it or delete it"
            )
    # The header is the fullest line above the rows. The others are titles and notes.
    header_line, header = max(split[:start], key=lambda line: sum(map(bool, line[1])), default=(0, None))
    if header is not None and sum(map(bool, header)) < len(FEATURES) // 2:
        header = None
    if header is not None and any(len(cells) == len(header) for _, cells in sample):
        width = len(header)
    rows = [cells for _, cells in sample if len(cells) == width]
    rows = [cells for cells in rows if cells != header] or rows
    try:
        layout = find_layout(header, rows)
    except ValueError as error:
        raise ValueError(f"line {sample[0][0] if header is None else header_line}: {error}") from None
    first_row = sample[0][0] if header is None else header_line + 1
    return _Table(separator, header, first_row, width, layout, _conversions(rows, layout))


def _is_row(line: str) -> bool:
    return look_like_values(re.findall(rf"[^\s{_SEPARATORS}\"'=\ufeff]+", line[:2000]))


def _separator(lines: list[str]) -> str:
    typical = {mark: statistics.median(line.count(mark) for line in lines) for mark in _SEPARATORS + " "}
    mark = max(_SEPARATORS, key=typical.__getitem__)
    return " " if typical[mark] < len(FEATURES) // 2 <= typical[" "] else mark


def _conversions(rows: list[list[str]], layout: Layout) -> pyarrow.csv.ConvertOptions:
    """Let Arrow parse the columns that hold plain whole numbers, and look only for the marks of a gap in use."""
    columns = [set(cells) for cells in zip(*rows, strict=True)]
    gaps = {"", *(mark for mark in MISSING for cells in columns if mark in cells)}
    types = [pa.binary()] * len(columns)
    for name, at in layout.positions.items():
        is_hex = name in IDS and layout.notation.hex_ids
        if not is_hex and all(cell.removeprefix("-").isdecimal() for cell in columns[at] - gaps):
            types[at] = pa.int64()
    return pyarrow.csv.ConvertOptions(
        column_types={str(at): kind for at, kind in enumerate(types)},
        null_values=list(gaps),
        strings_can_be_null=len(gaps) > 1 or bool(layout.spare),
    )


def _parse_quickly(block: Block, table: _Table) -> pa.RecordBatch | None:
    names = [str(at) for at in range(table.width)]
    try:
        parsed = pyarrow.csv.read_csv(
            pa.BufferReader(block.text),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block.text) + 1),
            pyarrow.csv.ParseOptions(delimiter=table.separator, quote_char=b'"' in block.text and '"'),
            table.conversions,
        )
        if len(parsed) != block.lines or any(
            parsed[at].null_count < len(parsed) for at in table.layout.spare
        ):
            return None
        batch = to_batch(dict(enumerate(parsed.combine_chunks().to_batches()[0].columns)), table.layout)
    except (pa.ArrowInvalid, CellError):
        return None
    # If every column has a gap somewhere, a row may be blank.
    return None if all(column.null_count for column in batch.columns) else batch


def _parse_by_line(block: Block, table: _Table) -> pa.RecordBatch:
    numbers, rows, fault = [], [], None
    header = table.header and [bare(name) for name in table.header]
    for number, line in _lines(block):
        cells = _split(number, line, table.separator)
        if header and bare(cells[-1]) == header[-1] and [bare(cell) for cell in cells] == header:
            continue  # files that were joined end to end
        if line.startswith("#") and len(cells) < table.width // 2:
            continue
        if fault := _fault(number, line, cells, table):
            break
        numbers.append(number)
        rows.append(cells)
    columns = {at: pa.array([row[at] for row in rows], pa.binary()) for at in table.layout.positions.values()}
    try:
        batch = to_batch(columns, table.layout)
    except CellError as error:
        raise ValueError(f"line {numbers[error.row]}, {error}") from None
    if fault:
        raise ValueError(fault)
    return batch


def _fault(number: int, line: str, cells: list[str], table: _Table) -> str | None:
    if len(cells) != table.width:
        if line.count('"') % 2:
            cause = "a quotation mark is not closed"
        elif len(cells) > table.width:
            cause = "it has a separator too many, or two rows have run together"
        else:
            cause = f"it is cut short, has lost a separator, or is no row (it begins {line[:24]!r})"
        column = min(len(cells), table.width) + 1
        return f"line {number}, column {column}: the row has {len(cells)} columns, not {table.width}; {cause}"
    for at in table.layout.spare:
        if bare(cells[at]) not in MISSING:
            return f"line {number}, column {at + 1}: {cells[at][:40]!r} stands beyond the log's last column"
    return None
