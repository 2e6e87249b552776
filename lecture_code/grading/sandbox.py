"""The grader's end of a submission's process: it starts one, sends it jobs, and holds it to its limits."""

import contextlib
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import cloudpickle
import matplotlib
import psutil

from lecture_code import hardware
from lecture_code.grading import wire
from lecture_code.grading.inside import Errand
from lecture_code.grading.keeper import keep
from lecture_code.lab.checking.elsewhere import Elsewhere
from lecture_code.lab.checking.faults import Fault
from lecture_code.processes import Stopped, new_interpreter

MOST_PROCESSES, MOST_SCRATCH_BYTES, _MOST_MESSAGE_BYTES = 32, 10**9, 500 * 10**6
_LOOK_SECONDS = 0.1


@dataclass(frozen=True)
class Rules:
    seconds: float = 60  # for a statement of a file, and for a check
    memory: int = 4 * 10**9
    hidden: Collection[Path] | None = ()  # None confines nothing.


@contextlib.contextmanager
def started_keeper(rules: Rules, with_cuda: bool, home: Path) -> Iterator[Connection]:
    programs = [sys.executable, shutil.which("g++") or "/usr/bin/g++", "/usr/bin/env", "/bin/sh"]
    environment = hardware.WITHOUT_GPU | {
        "PATH": os.pathsep.join(dict.fromkeys(str(Path(each).parent) for each in programs)),
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        "HOME": str(home), "TMPDIR": str(home), "XDG_CACHE_HOME": str(home / "cache"), "LANG": "C.UTF-8",
        "MPLBACKEND": "agg", "MPLCONFIGDIR": matplotlib.get_cachedir(),
        "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "LOGNAME": "student",  # torch.compile asks for the user's name, and /etc/passwd cannot be read.
        "PIP_NO_INDEX": "1", "HF_HUB_OFFLINE": "1",  # These would try the network again and again.
    }  # fmt: skip
    environment = {
        name: value for name, value in environment.items() if value or name in hardware.WITHOUT_GPU
    }
    serve = partial(keep, hidden=rules.hidden, memory=rules.memory, with_cuda=with_cuda)
    with new_interpreter(serve, environment, home) as control:
        yield control


class Sandbox(Elsewhere):
    """Any method may raise `Stopped`, after which the process is gone."""

    def __init__(self, keeper: Connection, rules: Rules, scratch: Path) -> None:
        self.keeper, self.rules, self.scratch = keeper, rules, scratch
        self.pid = self.looks = 0
        self.note, self.deadline, self.next_look = "", 0.0, 0.0

    def load(self, errand: Errand) -> tuple[dict[str, bool], list[str]]:
        """The answers that the file defines, and its first errors. A `Stopped` names the statement."""
        self.channel, theirs = socket.socketpair()
        self.channel.setblocking(False)
        self.keeper.send(errand)
        with theirs:
            send_handle(self.keeper, theirs.fileno(), 0)
        self.pid, self.deadline = self.keeper.recv(), time.monotonic() + 60
        try:
            first = self._receive()  # None of the submission's code has run yet.
        except Stopped as stop:
            first = "failed", f"it ended with {stop}"
        if first[0] != "ready":
            raise OSError(f"the process for a submission could not be set up: {first[1]}")
        latest = time.monotonic() + 5 * self.rules.seconds
        while True:
            self.deadline = min(time.monotonic() + self.rules.seconds, latest)
            match self._receive():
                case "statement", str(place):
                    self.note = place[:300]
                case "loaded", dict(found), list(errors):
                    return found, [str(error)[:700] for error in errors[:3]]
                case _:
                    raise self._stop("a message that makes no sense")

    def choose(self, name: str, as_in_its_cell: bool) -> None:
        """Start the clock for the check of one answer."""
        self.note, self.deadline = "", time.monotonic() + self.rules.seconds
        self._ask("choose", name, as_in_its_cell)

    def run(self, job: Callable[..., Any], *args: Any) -> Any:
        return self._ask("run", job, args)

    def close(self) -> int:
        self.channel.close()
        self.keeper.send("end")
        self.pid = 0
        return self.keeper.recv()

    def _ask(self, *request: Any) -> Any:
        data = memoryview(cloudpickle.dumps(request))
        while data:
            self._wait([], [self.channel])
            try:
                data = data[self.channel.send(data) :]
            except OSError:
                raise self._stop() from None
        match self._receive():
            case "result", value:
                return value
            case "fault", str(verdict), str(message), str(case):
                raise Fault(verdict[:60], message[:4000], case[:500])
        raise self._stop("a message that makes no sense")

    def _receive(self) -> Any:
        (length,) = struct.unpack("<Q", self._read(8))
        if length > _MOST_MESSAGE_BYTES:
            raise self._stop(f"a result and a trace of over {_MOST_MESSAGE_BYTES // 10**6} MB")
        try:
            return wire.decode(self._read(length))
        except ValueError:
            raise self._stop("a message that makes no sense") from None

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            self._wait([self.channel], [])
            try:
                piece = self.channel.recv(min(count - len(data), 2**22))
            except OSError:
                piece = b""
            if not piece:
                raise self._stop()
            data += piece
        return bytes(data)

    def _wait(self, reading: list[socket.socket], writing: list[socket.socket]) -> None:
        while True:
            if (now := time.monotonic()) > self.deadline:
                self.close()
                raise Stopped(True, "its time limit", self.note)
            if now > self.next_look:
                self.next_look = now + _LOOK_SECONDS
                if excess := self._excess():
                    raise self._stop(excess)
            if any(select.select(reading, writing, [], _LOOK_SECONDS)):
                return

    def _excess(self) -> str | None:
        """The system's limits are for one process, or one file. These are for all of them together."""
        held = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getpgid(pid) == self.pid:
                    held.append(psutil.Process(pid).memory_info().rss)
        if len(held) > MOST_PROCESSES:
            return f"over {MOST_PROCESSES} processes"
        if sum(held) > self.rules.memory:
            return f"over {self.rules.memory / 10**9:g} GB of memory in use"
        self.looks += 1
        if self.looks % 10 == 0:
            counted = subprocess.run(["du", "-sk", self.scratch], capture_output=True, check=False).stdout
            if int(counted.split()[0]) * 1024 > MOST_SCRATCH_BYTES:
                return f"over {MOST_SCRATCH_BYTES // 10**9} GB of files"
        return None

    def _stop(self, cause: str = "") -> Stopped:
        status = self.close()
        how = signal.Signals(-status).name if -status in list(signal.Signals) else f"exit status {status}"
        return Stopped(status == -signal.SIGPROF, cause or how, self.note)


@contextlib.contextmanager
def sandbox_for(keeper: Connection, rules: Rules, staged: Path) -> Iterator[Sandbox]:
    """With a scratch folder of its own, in which "work" is a copy of the staged files."""
    sandbox = Sandbox(keeper, rules, Path(tempfile.mkdtemp(dir=staged.parent)))
    try:
        shutil.copytree(staged, sandbox.scratch / "work")
        yield sandbox
    finally:
        if sandbox.pid:
            sandbox.close()
        # `rmtree` gives up on folders that are nested deeply enough.
        subprocess.run(["rm", "-rf", sandbox.scratch], capture_output=True, check=False)
