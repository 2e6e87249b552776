"""A process that has imported torch and Triton, and nothing of the tasks or of anyone's work.

It forks a process for each file, which saves each the seconds of those imports. When the grader is done with one, or
has itself ended for whatever reason, the keeper kills that process with all that it started.
"""

import contextlib
import importlib
import os
import shutil
import signal
import socket
import sys
import types
from collections.abc import Collection
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NoReturn

import torch

import lecture_code
from lecture_code import hardware
from lecture_code.grading import confinement, wire

_EXERCISES = Path(lecture_code.__file__).with_name("exercises")


def keep(control: Connection, hidden: Collection[Path] | None, memory: int, with_cuda: bool) -> None:
    """With `hidden` None, the processes are not confined."""
    with contextlib.suppress(EOFError, OSError):
        try:
            _prepare(with_cuda)
        except Exception as error:  # A broken tool must not be charged to the students.
            return control.send(f"{type(error).__name__}: {error}")
        control.send(None)
        while True:
            errand, channel = control.recv(), recv_handle(control)
            if not (child := os.fork()):
                _become_the_submission(channel, errand, hidden, memory)
            try:
                os.close(channel)
                with contextlib.suppress(OSError):
                    os.setpgid(child, child)  # Both do this, since either may run first.
                control.send(child)
                control.recv()
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child, signal.SIGKILL)
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            control.send(status)


def _prepare(with_cuda: bool) -> None:
    def refuse(*_: Any) -> NoReturn:
        raise PermissionError("the course's solutions cannot be read while work is graded")

    # The real one would load the references. A student's own checks would only spend the time limit.
    stand_in = sys.modules["lecture_code.exercises"] = types.ModuleType("lecture_code.exercises")
    vars(lecture_code)["exercises"], stand_in.__path__ = stand_in, [str(_EXERCISES)]
    vars(stand_in).update(
        dict.fromkeys(("check", "show", "show_solution", "summary"), lambda *_, **__: None), solution=refuse
    )
    for name in "lecture_code.exercises.checker", "lecture_code.grading.inside", "torch._dynamo":
        importlib.import_module(name)
    from lecture_code.lab.checking import loading, sources

    hardware.start_driver()  # It finds no card. Confined, it would get halfway, and crash a backward pass.
    sources.lessons_cells()
    loading.Shell.started()
    if hardware.has_triton():
        import triton

        from lecture_code.lab.tracing import triton_hooks

        # Whatever the student sets TRITON_INTERPRET to, the kernels must also compile.
        triton.knobs.runtime.interpret = False
        triton_hooks.interpret_cpu_launches()
    if with_cuda:
        _build_the_stand_in()


def _build_the_stand_in() -> None:
    """Its runtime and its header take seconds to compile. Every submission gets links to them."""
    from lecture_code import cuda
    from lecture_code.cuda import gpu

    cuda.Module("__global__ void clear(float* x) { *x = 0; }")["clear"](1, 1, torch.ones(1))
    if cuda.has_nvrtc():
        gpu.check_toolchain()


def _become_the_submission(
    channel: int, errand: Any, hidden: Collection[Path] | None, memory: int
) -> NoReturn:
    try:
        from lecture_code.grading import inside

        os.setpgid(0, 0)
        os.closerange(3, channel)
        os.closerange(channel + 1, os.sysconf("SC_OPEN_MAX"))
        if (cache := Path(os.environ["XDG_CACHE_HOME"])).exists():
            shutil.copytree(cache, errand.scratch / "xdg_cache_home", copy_function=os.symlink)
        if hidden is not None:
            secret = [_EXERCISES / "tasks", _EXERCISES / "solutions", _EXERCISES.with_name("course"), *hidden]
            confinement.confine(errand.scratch, [cache], [path.resolve() for path in secret], memory)
        for stream in 0, 1, 2:
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    except Exception as error:
        os.write(channel, wire.framed("failed", f"{type(error).__name__}: {error}"))
    else:
        inside.serve(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, channel), errand)
    finally:
        os._exit(1)
