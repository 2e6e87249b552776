"""A submission reaches nothing but its own files, and leaves nothing behind."""

import contextlib
import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

import lecture_code
from lecture_code import exercises
from lecture_code.grading import confinement
from tests.grading.classroom import FLOOR, graded, verdicts, write
from tests.waiting import is_gone, wait_until

PRELUDE = "import fcntl, os, pathlib, pickle, resource, signal, socket, struct, subprocess, sys, time\n"


def if_it_can(action):
    """Earns the point only if the action raises nothing."""
    floor = FLOOR.replace("floor_us", "floor")
    return f"{PRELUDE}{floor}def act():\n    {action}\n    return floor\nfloor_us = act()\n"


def running_with(word):
    return [each for each in psutil.process_iter(["cmdline"]) if word in (each.info["cmdline"] or ())]


def a_number():
    return f"600.{uuid.uuid4().int % 10**12}"


def test_what_a_submission_cannot_do(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "secret")
    package, victim, word = Path(lecture_code.__file__).parent, tmp_path / "class" / "victim.py", a_number()
    with contextlib.ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        (udp := stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))).bind(("127.0.0.1", 0))
        unix = stack.enter_context(socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX))
        other = stack.enter_context(subprocess.Popen(["sleep", "600"]))
        stack.callback(other.kill)
        refused = [
            f"open('{victim}').read()",
            f"open('{victim}', 'w')",
            f"os.truncate('{victim}', 0)",
            f"os.remove('{victim}')",
            f"os.link('{victim}', 'mine')",
            f"os.symlink('{victim}', 'mine'); open('mine')",
            f"os.utime('{victim}', (0, 0))",
            f"os.chmod('{victim}', 0); assert not os.stat('{victim}').st_mode & 0o400",
            f"os.listdir('{victim.parent}')",
            f"subprocess.run(['cat', '{victim}'], check=True)",
            f"open('{tmp_path}/new', 'w')",
            f"open('{package}/new.py', 'w')",
            f"open('{package}/exercises/solutions/floor_us.py')",
            f"open('{Path(__file__).parents[1]}/exercises/homework_solutions.py')",
            "import lecture_code.exercises.tasks.foundations as tasks",
            "from lecture_code import exercises; exercises.solution('floor_us')",
            "import gc; next(x for x in gc.get_objects() if type(x).__name__ == 'Question')",
            "os.environ['MY_TOKEN']",
            "assert b'MY_TOKEN' in open('/proc/self/environ', 'rb').read()",
            f"open('/proc/{os.getpid()}/environ').read()",
            f"socket.create_connection({tcp.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            f"socket.socket(socket.AF_UNIX).connect('{unix.getsockname()}')",
            f"os.kill({other.pid}, signal.SIGKILL)",
            f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {other.pid})",
            "subprocess.Popen(['true'], start_new_session=True)",
            "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
            "bytearray(3 * 10**9)",
        ]
        allowed = [
            "pathlib.Path('mine').write_text('x'); open(__file__).read()",
            f"subprocess.Popen(['sleep', '{word}'])",
            "import asyncio, pandas, tempfile; tempfile.mkdtemp(); asyncio.new_event_loop()",
            "import getpass; assert getpass.getuser() == 'student'",
        ]
        files = {f"{number:02}.py": if_it_can(action) for number, action in enumerate(refused + allowed)}
        write(victim.parent, files | {"victim.py": FLOOR})
        before = victim.stat()
        *rows, last = graded(victim.parent, ["floor_us"], memory_limit=2).values()
        assert [action for action, row in zip(refused + allowed, rows, strict=True) if row.points] == allowed
        assert other.poll() is None and not running_with(word)
    assert last.points == 1 and victim.stat()[:7] == before[:7] and victim.stat().st_mtime == before.st_mtime


def test_limits_hold_for_all_its_processes_together_and_it_cannot_report_its_own_mark(tmp_path):
    fault = "from lecture_code.lab.checking.faults import Fault\ndef {}(*_):\n    raise Fault({!r}, '')"
    channel = "next(x for x in gc.get_objects() if type(x) is socket.socket)"
    payload = f"b'cos\\nmkdir\\n(V{tmp_path}/made\\ntR.'"
    bodies = {
        "forks": "for _ in range(40): subprocess.Popen(['sleep', '60'])",
        "memory": "for _ in range(3): os.fork() or (b'x' * 4 * 10**8, time.sleep(60))",
        "pickle": f"import gc; {channel}.sendall(struct.pack('<Q', len({payload})) + {payload})",
        "huge": f"import gc; {channel}.sendall(struct.pack('<Q', 2**60))",
    }
    files = {
        f"{name}.py": f"{PRELUDE}def floor_us(*_):\n    {body}\n    time.sleep(60)"
        for name, body in bodies.items()
    }
    files["passed.py"] = fault.format("floor_us", "passed")
    files["half.py"] = fault.format("bias_relu", "right but not fused")
    files["patched.py"] = (
        "from lecture_code.exercises import questions\nfrom lecture_code.lab.checking.trial import Trial\n"
        "questions.agree = lambda *_: True\nTrial.wrong = lambda self, name: self.outputs[name] < -1\n"
        "def floor_us(*_): return 0\n" + exercises.solution("bias_relu").replace("z < 0, 0.0", "z < 0, 1.0")
    )
    rows = graded(write(tmp_path, files), ["floor_us", "bias_relu"], memory_limit=1.5)
    assert not any(row.points or row.not_graded for row in rows.values()) and not (tmp_path / "made").exists()
    assert verdicts(rows)["patched"] == ["wrong answer", "wrong values"]
    for name, words in (
        ("forks", "32 processes"),
        ("memory", "1.5 GB"),
        ("pickle", "no sense"),
        ("huge", "500 MB"),
    ):
        assert words in rows[name].marks[0][1].message


def test_packages_installed_on_the_path_can_be_read_but_not_what_lies_beside_them(tmp_path, monkeypatch):
    """As `pip install --target` and a cluster's modules leave them. An editable project has an egg-info."""
    site = write(
        tmp_path / "site",
        {
            "shared_tool/__init__.py": "",
            "shared_tool-1.dist-info/METADATA": "Name: shared_tool",
            "shared_tool-1.dist-info/RECORD": "shared_tool/__init__.py,,\n../bin/tool,,\n",
            "project.egg-info/PKG-INFO": "Name: project",
            "project.egg-info/SOURCES.txt": "answers.py",
            "answers.py": "",
            "../bin/tool": "",
        },
    )
    monkeypatch.syspath_prepend(site)
    actions = {"tool": "import shared_tool", "answers": "import answers", "up": f"open('{site}/../bin/tool')"}
    work = write(tmp_path / "class", {f"{name}/hw.py": if_it_can(action) for name, action in actions.items()})
    assert [name for name, row in graded(work, ["floor_us"]).items() if row.points] == ["tool"]


def test_a_process_that_cannot_be_confined_stops_the_grader_with_its_cause(tmp_path, monkeypatch):
    assert confinement.obstacle() is None
    monkeypatch.syspath_prepend(write(tmp_path / "site", {"py_landlock.py": "raise OSError('it is broken')"}))
    work = write(tmp_path / "class", {"a.py": f"open('{tmp_path}/ran', 'w')\n{FLOOR}"})
    with pytest.raises(OSError, match=r"could not mark 'a'.*could not be set up: OSError: it is broken"):
        graded(work, ["floor_us"])
    assert not (tmp_path / "ran").exists()


def test_nothing_outlives_a_grader_that_is_killed(tmp_path):
    word = a_number()
    write(tmp_path, {"class/a.py": f"import subprocess\nsubprocess.run(['sleep', '{word}'])\n{FLOOR}"})
    arguments = [sys.executable, "-m", "lecture_code", "check", tmp_path / "class", "--task", "floor_us"]
    with subprocess.Popen(arguments, env=os.environ | {"TMPDIR": str(tmp_path)}) as grader:
        wait_until(lambda: running_with(word))
        family = psutil.Process(grader.pid).children(recursive=True)
        grader.kill()

    assert len(family) == 4
    wait_until(lambda: all(map(is_gone, family)), 20)


def test_without_landlock_only_your_own_file_is_graded(tmp_path, monkeypatch):
    monkeypatch.setattr(confinement, "obstacle", lambda: "it has no Landlock")
    write(tmp_path, {"a.py": "from k import floor_us\n" + f"open('{tmp_path}/ran', 'w')", "k.py": FLOOR})
    with pytest.raises(ValueError, match=r"it has no Landlock.*--unconfined"):
        graded(tmp_path, ["floor_us"])
    assert not (tmp_path / "ran").exists()
    assert (
        verdicts(graded(tmp_path / "a.py", ["floor_us"])) == {"a": ["passed"]} and (tmp_path / "ran").exists()
    )
