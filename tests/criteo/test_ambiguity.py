"""Files that could be read as something that they are not."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lecture_code import criteo
from lecture_code.criteo.log import SCHEMA
from lecture_code.criteo.parquet import write_parquet
from tests.criteo.logs import HEADER, assert_holds, text


def with_ids(rows, spell, columns=range(14, 40)):
    return [[spell(int(c, 16)) if c and at in columns else c for at, c in enumerate(row)] for row in rows]


ROUNDINGS = {
    "exact digits": lambda n: f"{np.float32(n):.1f}",
    "as integers": lambda n: str(int(np.float32(n))),
    "shortest digits": lambda n: np.format_float_positional(np.float32(n), trim="0"),
    "64-bit ids": lambda n: str(int(float(n * 1_000_000_007))),
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("count", [1, 100])
def test_rounded_ids_are_refused(rounding, count, rows, read):
    with pytest.raises(
        ValueError, match=r"line 2, column 15 \(C1\).*float(32|64) can hold, so they were rounded"
    ):
        read(text([HEADER, *with_ids(rows[:count], ROUNDINGS[rounding])]))


def test_one_rounded_column_is_refused_in_text_and_in_parquet(rows, read):
    table = with_ids(rows, str)
    for row, rounded in zip(table, with_ids(rows, ROUNDINGS["as integers"]), strict=True):
        row[17] = rounded[17]
    frame = pd.read_csv(io.StringIO(text([HEADER, *table], ",")))
    for content in text(table), frame.to_parquet(), frame.astype("Int64").to_parquet():
        with pytest.raises(ValueError, match=r"column 18 \(C4\).*rounded"):
            read(content)


@given(st.integers(0, 2**32), st.sampled_from([2**20, 2**25, 2**32, 2**62]), st.sampled_from([1, 5, 80]))
def test_true_ids_are_not_taken_for_rounded_ones(read, seed, largest, count):
    ids = np.random.default_rng(seed).integers(largest, size=(count, 26)).tolist()
    assert read(text([HEADER, *(["1"] * 14 + list(map(str, row)) for row in ids)])).sparse.tolist() == ids


def test_our_own_parquet_opens_whatever_its_ids(tmp_path):
    columns = {name: [2**31 + 2**20 * n for n in range(50)] for name in SCHEMA.names}
    table = pa.table(columns | {"label": [0, 1] * 25}, SCHEMA)
    write_parquet(tmp_path / "ours", SCHEMA, [table])
    assert criteo.read(tmp_path / "ours").sparse[:, 0].tolist() == table["C1"].to_pylist()
    pq.write_table(table, tmp_path / "theirs")
    with pytest.raises(ValueError, match="rounded"):
        criteo.read(tmp_path / "theirs")


@pytest.mark.parametrize(
    "spell", [lambda n: str(10**7 + n % 9 * 10**7 + n % 10**7), lambda n: f"{n % 1000:08d}"]
)
@pytest.mark.parametrize("count", [1, 100])
def test_ids_of_eight_decimal_digits_are_decimal(spell, count, rows, read):
    table = with_ids(rows[:count], spell)
    assert read(text(table)).sparse.tolist() == [[int(cell or 0) for cell in row[14:]] for row in table]


def test_a_decimal_column_among_hex_ones_is_refused(rows, read):
    with pytest.raises(
        ValueError, match=r"column 18 \(C4\).*look decimal, but this file's other ids are hex"
    ):
        read(text(with_ids(rows, lambda n: str(10**7 + n % 10**7), columns=[17])))
    few = with_ids(rows, lambda n: ("12345678", "87654321")[n % 2], columns=[17])  # Chance explains two.
    assert_holds(read(text(few)), few)


@pytest.mark.parametrize(
    "damage",
    [
        lambda row: [*row[:3], "x y z"],
        lambda row: [row[0], "lost in transfer"],
        lambda row: ["lost in the transfer", *row[-8:-5]],
        lambda row: [row[0], *["oops"] * 39],
        lambda row: [*(f"{cell}?" for cell in row[:30]), *row[30:]],
    ],
)
@pytest.mark.parametrize("above", [[], [["Clicks"]], [HEADER]])
def test_a_damaged_first_row_is_no_title(damage, above, rows, read):
    with pytest.raises(ValueError, match=rf"line {len(above) + 1}\b"):
        read(text([*above, damage(rows[0]), *rows[1:]]))


@pytest.mark.parametrize(
    "title", ["Rows,100", "Clicks of 2024-05-01,,,", "2024,Report", "# 1,2,3", "Seed,68fd1e64"]
)
def test_a_title_with_numbers_is_one(title, rows, read):
    assert_holds(read(f"{title}\n" + text(rows, ",")), rows)


@pytest.mark.parametrize("heading", ["", "Unnamed: 0"])
def test_a_label_without_a_heading_is_the_label(heading, rows, read):
    table = [[heading, *HEADER[1:]], *rows]
    indexed = [[str(number - 1) if number else "", *row] for number, row in enumerate(table)]
    for form in table, [[*row[1:], row[0]] for row in table], indexed:
        assert_holds(read(text(form, ",")), rows)
    assert_holds(read(pd.read_csv(io.StringIO(text(table, ",")), dtype=str).to_parquet()), rows)


def test_an_index_is_no_label_and_a_doubt_is_named(rows, read):
    unlabelled = [["", *HEADER[1:]], *([str(number), *row[1:]] for number, row in enumerate(rows))]
    assert read(text(unlabelled)).labels is None
    for table in unlabelled[:3], [["id", *HEADER[1:]], *rows]:
        with pytest.raises(ValueError, match=r"column 1 .* could be an index or the label"):
            read(text(table))


@settings(max_examples=150)
@given(
    encoding=st.sampled_from(
        [
            "utf-8",
            "utf-8-sig",
            "cp1252",
            "gbk",
            *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")),
        ]
    ),
    title=st.sampled_from(["", "Klicks für März\n", "点击日志\n", "Клики\n\n"]),
    header=st.booleans(),
    separator=st.sampled_from("\t,;"),
    newline=st.sampled_from(["\n", "\r\n"]),
    count=st.sampled_from([1, 2, 5, 100]),
)
def test_every_encoding(encoding, title, header, separator, newline, count, rows, read):
    content = title + text([HEADER] * header + rows[:count], separator, newline)
    assert_holds(read(content.encode(encoding, "replace")), rows[:count])


@pytest.mark.parametrize("header", [[], [HEADER]])
def test_a_decimal_id_that_is_cut_short_at_the_end_of_the_file(header, rows, read):
    whole = [row for row in rows if row[-1]]
    content = text(header + with_ids(whole, str), ",")
    assert_holds(read(content[:-1]), whole)
    for kept in range(len(last := content[:-1].rpartition(",")[2])):
        if kept < 5 or last in content[: -len(last) - 1]:
            with pytest.raises(
                ValueError, match=rf"line {len(header + whole)}, column 40: .* may be cut short"
            ):
                read(content[: -len(last) - 1] + last[:kept])
