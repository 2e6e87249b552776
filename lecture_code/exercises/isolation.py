"""Runs a function in a forked child, so that a crash or an endless loop costs only the child."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import torch

from lecture_code import hardware


class Stopped(Exception):
    """The child gave no result. `last_note` is the last thing that it said of its progress."""

    def __init__(self, timed_out: bool, cause: str, last_note: str) -> None:
        super().__init__(cause)
        self.timed_out, self.last_note = timed_out, last_note


def in_child(
    work: Callable[[Callable[[str], None]], Any], seconds: float, slack: float = 0, own_group: bool = False
) -> Any:
    """Return `work(note)`, which has `seconds`, and after each note `seconds + slack` afresh.

    A child that ends through its own SIGPROF timer counts as timed out too. With `own_group`, whatever processes
    the child starts end with it.
    """
    reader, writer = multiprocessing.Pipe(duplex=False)
    with warnings.catch_warnings():
        # Of forking with threads: the child uses none of them.
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        try:
            if own_group:
                os.setpgid(0, 0)
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            torch.set_num_threads(1)
            writer.send(("result", work(lambda note: writer.send(("note", note)))))
        except BaseException as error:
            writer.send(("error", f"{type(error).__name__}: {error}"))
        finally:
            os._exit(0)
    writer.close()
    deadline, note, late = time.monotonic() + seconds, "", True
    try:
        while reader.poll(max(deadline - time.monotonic(), 0)):
            kind, value = reader.recv()
            if kind == "result":
                return value
            if kind == "error":
                raise Stopped(False, value, note)
            note, deadline = value, time.monotonic() + seconds + slack
    except EOFError:
        late = False
    finally:
        reader.close()
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
            if own_group:
                os.killpg(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    raise Stopped(late or status == -signal.SIGPROF, cause, note)


def in_new_interpreter(generate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """`generate()`, in a new interpreter that sees no GPU.

    Once a process has used CUDA or autograd's threads, autograd and `torch.compile` fail in its forked children.
    """
    reader, writer = os.pipe()
    # -P keeps the current folder off the path, where a student's random.py would hide Python's own.
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve({writer})"]
    settings = os.environ | hardware.WITHOUT_GPU | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        os.fdopen(reader, "rb") as items,
        subprocess.Popen(command, stdin=subprocess.PIPE, env=settings, pass_fds=[writer]) as process,
    ):
        os.close(writer)
        assert process.stdin
        try:
            with process.stdin:
                cloudpickle.dump(generate, process.stdin)
            while items.peek(1):
                yield pickle.load(items)
        except BaseException:
            process.send_signal(signal.SIGINT)  # It then ends its own children.
            raise
    if process.returncode:
        raise OSError(f"the process that runs the answers ended with status {process.returncode}")


def _serve(writer: int) -> None:
    with os.fdopen(writer, "wb") as items, contextlib.suppress(KeyboardInterrupt):
        for item in pickle.load(sys.stdin.buffer)():
            pickle.dump(item, items)
            items.flush()
