"""Whose each file is. No code is run here."""

import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lecture_code.grading import archives
from lecture_code.grading.layouts import read_download
from lecture_code.grading.roster import Roster, Student, read_roster
from lecture_code.grading.staging import stage
from tests.grading.classroom import FLOOR, notebook, write, zipped


def owners(tmp_path, files, roster=()):
    files = dict.fromkeys(files, FLOOR) if isinstance(files, list) else files
    download = read_download(write(tmp_path / "class", files), ["floor_us"], Roster(roster), tmp_path)
    return {each.students[0].label: sorted(each.files) for each in download.submissions}, "\n".join(
        download.notes
    )


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["week/a.py", "week/b.py", "list.csv"], {"a": ["a.py"], "b": ["b.py"]}),
        (["x/y/a/hw.py", "x/y/b/hw.py"], {"a": ["a"], "b": ["b"]}),
        (["mon/a.py", "mon/b.py", "tue/c.py", "tue/d.py"], {name: [f"{name}.py"] for name in "abcd"}),
        (["a/one.py", "a/two.py", "b/one.py", "b/two.py"], {"a": ["a"], "b": ["b"]}),
        (["a/hw.py", "a/hw (1).py"], {"a": ["a"]}),
        (
            ["a.py", "a (1).py", "a_v2.py", "b-1.py"],
            {"a": ["a (1).py", "a.py", "a_v2.py"], "b-1": ["b-1.py"]},
        ),
        (["week1.py", "week1 (1).py"], {"week1": ["week1.py"], "week1 (1)": ["week1 (1).py"]}),
        (["__a.py", ".b.py", "__pycache__/c.py"], {"__a": ["__a.py"]}),
        (["a_2026_12_hw.py", "b_2026_12_hw.py"], {f"{n}_2026_12_hw": [f"{n}_2026_12_hw.py"] for n in "ab"}),
        ({"all.zip": zipped({"a.py": FLOOR, "b.py": FLOOR})}, {"a": ["a.py"], "b": ["b.py"]}),
        ({"a.zip": zipped({"hw.py": FLOOR})}, {"a": ["a.zip"]}),
        (
            {
                "a.ipynb": notebook("import maths", FLOOR),
                "maths.py": "import deep",
                "deep.py": "",
                "b.py": FLOOR,
            },
            {"a": ["a.ipynb", "deep.py", "maths.py"], "b": ["b.py"]},
        ),
        ({"a.py": "from a_code import *", "a_code.py": FLOOR}, {"a": ["a.py", "a_code.py"]}),
        ({"a.py": "from b import floor_us", "b.py": FLOOR}, {"a": ["a.py"], "b": ["b.py"]}),
        (
            ["a_1_10_k.py", "a_1_12_k-1.py", "b_LATE_2_11_1_2_x.py", "c_3_text.html", "anon_x9Z_13_k.py"],
            {"a (1)": ["2/k.py", "k.py"], "b (2)": ["1_2_x.py"], "c (3)": ["c_3_text.html"], "x9Z": ["k.py"]},
        ),
        (
            ["A B_7_assignsubmission_file_/k.py", "A B_8_assignsubmission_file_k.py", "late.py"],
            {"A B (7)": ["files"], "A B (8)": ["k.py"], "late": ["late.py"]},
        ),
    ],
)
def test_layouts(files, expected, tmp_path):
    assert owners(tmp_path, files)[0] == expected


def test_a_roster_settles_who_is_who(tmp_path):
    roster = [Student("Één, Student", "0071"), Student("Student Two", "2"), Student("Student Two", "3")]
    roster += [Student("Student Four", "4", "s4@example.edu"), Student("Student Five", "5")]
    files = ["mon/week2_student_een.py", "mon/s4.py", "0071.py", "student two.py", "guest.py", "notes.txt"]
    found, notes = owners(tmp_path, files, roster)
    assert found == {
        "Één, Student (0071)": ["0071.py", "week2_student_een.py"], "Student Four (4)": ["s4.py"],
        "guest": ["guest.py"], "student two": ["student two.py"],
        "Student Two (2)": [], "Student Two (3)": [], "Student Five (5)": [],
    }  # fmt: skip
    assert (
        "'guest' is not on the roster" in notes
        and "may be 'Student Two (2)' or" in notes
        and "notes.txt" in notes
    )


def test_a_moodle_teams_number_is_not_taken_for_a_participants(tmp_path):
    rows = (
        "Identifier,Full name,Group\nParticipant 1,One,Red\nParticipant 2,Two,Blue\nParticipant 3,Three,Red"
    )
    write(tmp_path, {"roster.csv": rows, "class/Red_2_assignsubmission_file/hw.py": FLOOR})
    download = read_download(tmp_path / "class", ["floor_us"], read_roster(tmp_path / "roster.csv"), tmp_path)
    found = [([student.name for student in each.students], len(each.files)) for each in download.submissions]
    assert found == [(["One", "Three"], 1), (["Two"], 0)]


def test_without_the_worksheet_nothing_is_written_for_moodle_to_import(tmp_path):
    write(tmp_path, {"class/Red_2_assignsubmission_file/hw.py": FLOOR})
    download = read_download(tmp_path / "class", ["floor_us"], Roster(), tmp_path)
    assert download.platform == "plain" and "worksheet" in download.notes[0]


def test_moodle_teams_are_found_by_their_names_as_moodle_cleans_them(tmp_path):
    folders = {
        "Mon 10:00": "Mon 1000_2", "C++": "C++_1", "C#": "C#_4", "A/B & C's": "AB amp; Cs_3", "🚀": "🚀_5",
        "a_b": "a b_6", "Default group": "Default group", "X/Y": "XY_7", "XY": "XY_8",
    }  # fmt: skip
    rows = [f"Participant {number},Of {group},{group}" for number, group in enumerate(folders, start=1)]
    files = {f"class/{folder}_assignsubmission_file/hw.py": FLOOR for folder in (*folders.values(), "Gone_9")}
    write(tmp_path, files | {"roster.csv": "\n".join(["Identifier,Full name,Group", *rows])})
    download = read_download(tmp_path / "class", ["floor_us"], read_roster(tmp_path / "roster.csv"), tmp_path)
    given = {
        student.section: path.name.partition("_assign")[0]
        for each in download.submissions
        for student in each.students
        for path in each.files.values()
        if student.platform_id
    }
    assert given == {group: folder for group, folder in folders.items() if "Y" not in group}
    assert [each.students[0].section for each in download.submissions if each.doubt] == ["X/Y", "XY"]
    assert any("Gone" in note and "not on the roster" in note for note in download.notes)


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("J_Wang", ["Wei Wang", "Jun Wang"]),
        ("fox_hw_2026", ["Kim Day", "Al Fox"]),
        ("hw_jun_wang", ["Jun Wang"]),
        ("wang", ["Wei Wang"]),
        ("jw_hw1", ["Jun Wang"]),
        ("day_2026", ["Kim Day"]),
    ],
)
def test_a_login_or_an_id_among_other_words_may_be_chance(stem, expected, tmp_path):
    roster = [Student("Wei Wang", "1", "wang@example.edu"), Student("Jun Wang", "2", "jw@example.edu")]
    roster += [Student("Kim Day", "2026"), Student("Al Fox", "4")]
    assert [each.name for each in Roster(roster).candidates(Student(stem))] == expected
    _, notes = owners(tmp_path, [f"{stem}.py"], roster)
    assert bool(notes) == (stem not in ("hw_jun_wang", "wang"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("delimiter", "end"), [(",", "\n"), (";", "\r\n"), ("\t", "\r")])
def test_a_roster_as_spreadsheets_save_it(encoding, delimiter, end, tmp_path):
    rows = [["First Name", "Last Name ", "SID"], ["Student", '"Één, Jr"', " 007"], ["", "", ""], []]
    (path := tmp_path / "roster.csv").write_bytes(end.join(map(delimiter.join, rows)).encode(encoding))
    assert read_roster(path).students == [Student("Student Één, Jr", "007")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        pytest.param(zipped({"sheet.xml": ""}), "no CSV", id="a zip"),  # Its bytes hold the time of day.
        (b"Student One,1\n", "header"),
        (b"name,id\n", "no student"),
        (b"name,id\nOne, Student,1\n", "row 2 has more cells"),
        (b'name,id\n"One,1\n', "no whole CSV"),
        (b"name,id\nOne,1\nTwo,1\n", "to both"),
    ],
)
def test_a_bad_roster_is_named(content, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        read_roster(write(tmp_path, {"roster.csv": content}) / "roster.csv")


@settings(max_examples=60)
@given(st.lists(st.text("ab./\\:é", min_size=1, max_size=9), max_size=4, unique=True))
def test_no_member_is_written_outside_its_folder(tmp_path_factory, names):
    folder = write(tmp_path_factory.mktemp("zip"), {"in.zip": zipped(dict.fromkeys(names, "x"))})
    archives.unpack(folder / "in.zip", inner := folder / "a" / "b" / "c", archives.STUDENT)
    assert all(
        path.is_relative_to(inner) for path in folder.rglob("*") if path.is_file() and path.name != "in.zip"
    )


def test_links_are_not_followed_and_each_is_named(tmp_path):
    write(tmp_path, {"secret.py": FLOOR, "a/own.py": ""})
    (tmp_path / "a" / "hw.py").symlink_to(tmp_path / "secret.py")
    with zipfile.ZipFile(tmp_path / "a" / "b.zip", "w") as archive:
        (link := zipfile.ZipInfo("link.py")).external_attr = 0o120777 << 16
        archive.writestr(link, str(tmp_path / "secret.py"))
        archive.writestr("../../out.py", "")
    notes = stage({"a": tmp_path / "a"}, tmp_path / "staged")
    assert [path.name for path in (tmp_path / "staged").rglob("*.py")] == ["own.py"]
    assert all(name in note for name, note in zip(["hw.py", "link.py", "out.py"], notes, strict=True))


def test_limits_are_checked_before_anything_is_unpacked(tmp_path):
    write(
        tmp_path, {"large.zip": zipped({"a": bytes(2 * 10**6)}), "many.zip": zipped(dict.fromkeys("abc", ""))}
    )
    for name, words in ("large.zip", "over 1 MB"), ("many.zip", "over 2 files"):
        with pytest.raises(archives.TooLarge, match=words):
            archives.unpack(tmp_path / name, tmp_path / "out", archives.Limits(2, 10**6))
    assert not (tmp_path / "out").exists()
