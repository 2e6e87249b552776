"""Finds out what runs on this machine, by running one small kernel on each back end.

A broken back end can hang or take its process down, so each is tried in a process of its own. Only those
processes import torch: the doctor has to work when torch does not.
"""

import json
import os
import pkgutil
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lecture_code.threads import cores

TIMEOUT_S = 300.0


@dataclass(frozen=True)
class Finding:
    """The state of one back end or tool. "absent" is for a tool that the course can do without."""

    name: str
    status: Literal["ok", "failed", "absent"]
    detail: str
    advice: str = ""

    def __str__(self) -> str:
        status = "FAILED" if self.status == "failed" else self.status
        head = f"{status:<8}{self.name:<15}"
        lines = [line for text in (self.detail, self.advice) for line in _wrap(text, 100 - len(head))]
        return head + ("\n" + " " * len(head)).join(lines)


@dataclass(frozen=True)
class _BackEnd:
    """`probe` is "module:function". It raises, or returns where its kernel ran and any advice."""

    name: str
    probe: str
    remedy: str


_COMPILER = "install g++ and Python's headers (Debian, Ubuntu: `sudo apt install g++ python3-dev`)"
_BACK_ENDS = (
    _BackEnd(
        "eager",
        f"{__name__}:_probe_eager",
        "Mend this first, since the rest build on it. Install PyTorch 2.11 or later (`pip install -U torch`), "
        "in a build that supports your card and its driver. LECTURE_CODE_DEVICE=cpu leaves the GPU out.",
    ),
    _BackEnd(
        "torch.compile",
        f"{__name__}:_probe_compile",
        f"It builds code as it runs, so {_COMPILER}, and see that CXX and CC, if set, name working compilers. "
        "On a GPU it needs Triton too.",
    ),
    _BackEnd(
        "Triton",
        f"{__name__}:_probe_triton",
        "On Linux, `pip install --force-reinstall torch` brings the Triton that matches it; with a CPU-only "
        f"torch, `pip install triton`. For a GPU, also {_COMPILER}. On Windows, use WSL2. There is no Triton "
        "for macOS; lessons 01 and 02 run without it.",
    ),
    _BackEnd(
        "CUDA C++",
        f"{__name__}:_probe_cuda",
        f"Without a GPU, {_COMPILER}. With one, `pip install -U cuda-core`. Either way it takes CUDA's "
        "headers and NVRTC from PyTorch's CUDA build, which is what `pip install torch` gives on Linux.",
    ),
)
_TOOLS = {
    "nvcc": "Lesson 06 skips its load_inline and CMake builds. The CUDA toolkit has nvcc, as does environment.yml.",
    "cmake": "Lesson 06 skips its CMake build. `pip install cmake` provides it.",
}


def examine(timeout_s: float = TIMEOUT_S) -> Iterator[Finding]:
    """Yield a finding for each back end and optional tool. A back end has `timeout_s` seconds to answer."""
    if not 0 < timeout_s <= 86_400:
        raise ValueError(f"the timeout must be above 0 and at most 86,400 seconds, got {timeout_s}")
    with ThreadPoolExecutor(cores()) as pool:
        yield from pool.map(lambda back_end: _try_back_end(back_end, timeout_s), _BACK_ENDS)
    for name, advice in _TOOLS.items():
        yield _try_tool(name, advice)


def failures(findings: Sequence[Finding]) -> list[str]:
    """The names of what the course needs and this machine cannot run."""
    return [finding.name for finding in findings if finding.status == "failed"]


def _try_back_end(back_end: _BackEnd, timeout_s: float) -> Finding:
    def failed(cause: str) -> Finding:
        return Finding(back_end.name, "failed", cause, f"To mend it: {back_end.remedy}")

    # The child imports what this process would. A pool of compile workers takes longer to start than to use.
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    program = f"import sys, {__name__} as doctor; doctor._answer(*sys.argv[1:])"
    with tempfile.TemporaryDirectory() as folder:
        answer, log = Path(folder, "answer.json"), Path(folder, "log")
        # Not a pipe, which a compiler that outlives the child would hold open.
        with log.open("wb") as output:
            try:
                status = subprocess.run(
                    [sys.executable, "-P", "-c", program, back_end.probe, str(answer)],
                    stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, timeout=timeout_s,
                ).returncode  # fmt: skip
            except subprocess.TimeoutExpired:
                return failed(f"gave no answer in {timeout_s:g} s (on a slow machine, raise --timeout)")
        if status != 0 or not answer.exists():
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            return failed(_shorten(f"crashed ({cause}) {last_line}"))
        result = json.loads(answer.read_text())
    return failed(result["error"]) if "error" in result else Finding(back_end.name, "ok", *result["found"])


def _try_tool(name: str, advice: str) -> Finding:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    program = shutil.which(name) or shutil.which(name, path=toolkit)
    if program is None:
        return Finding(name, "absent", "not found (optional)", advice)
    try:
        output = subprocess.run(
            [program, "--version"], capture_output=True, errors="replace", timeout=30, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return Finding(name, "absent", f"found, but `{name} --version` fails (optional)", advice)
    versions = [line for line in output.splitlines() if "release" in line or "version" in line]
    return Finding(name, "ok", versions[0] if versions else "found")


def _wrap(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


def _shorten(message: str) -> str:
    message = " ".join(message.split())
    return message if len(message) <= 400 else message[:400] + " ..."


# ---- In the child process ----


def _answer(probe: str, path: str) -> None:
    result: dict[str, Any]
    try:
        result = {"found": pkgutil.resolve_name(probe)()}
    except Exception as error:
        result = {"error": _shorten(f"{type(error).__name__}: {error}")}
    Path(path).write_text(json.dumps(result))


def _run_bias_relu(function: Any, on_cpu: str, on_gpu: str) -> str:
    """Check `function(x, bias)` against NumPy's `relu(x + bias)`, and say how it ran."""
    import numpy as np
    import torch

    from lecture_code import hardware

    random = np.random.default_rng(0)
    x, bias = random.standard_normal((5, 37), np.float32), random.standard_normal(37, np.float32)
    result = function(*(torch.tensor(array, device=hardware.device()) for array in (x, bias)))
    torch.testing.assert_close(result.cpu(), torch.tensor(np.maximum(x + bias, 0)))
    return f"{on_gpu} on {hardware.card()}" if hardware.has_gpu() else f"{on_cpu} on the CPU"


def _probe_eager() -> tuple[str, str]:
    import torch

    kernels = f"torch {torch.__version__}"
    return _run_bias_relu(lambda x, bias: torch.relu(x + bias), kernels, kernels), _why_no_gpu()


def _why_no_gpu() -> str:
    import torch

    from lecture_code import hardware

    if hardware.has_gpu():
        return ""
    if os.environ.get(hardware.DEVICE_VARIABLE) == "cpu":
        cause = f"{hardware.DEVICE_VARIABLE} is 'cpu'. Unset it to use a GPU."
    elif not shutil.which("nvidia-smi"):
        cause = "No NVIDIA driver was found."
    elif torch.version.cuda is None:
        cause = "There is an NVIDIA driver, but this torch was built without CUDA. Install a CUDA build."
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        cause = f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}, which may hide the GPU. Unset it."
    else:
        cause = (
            "There is an NVIDIA driver, but torch sees no GPU. See that `nvidia-smi` lists a card and "
            f"CUDA {torch.version.cuda} or later; if not, update the driver."
        )
    return f"{cause} Lessons will show GPU timings from recordings."


def _probe_compile() -> tuple[str, str]:
    import torch

    def bias_relu(x: Any, bias: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise RuntimeError(
                "torch.compile is switched off: unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE"
            )
        return torch.relu(x + bias)

    return _run_bias_relu(torch.compile(bias_relu, fullgraph=True), "generated C++", "generated Triton"), ""


def _probe_triton() -> tuple[str, str]:
    import triton

    from lecture_code import hardware
    from lecture_code.kernels import bias_act

    if hardware.has_gpu() and triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, which keeps kernels off the GPU: unset it")
    name = f"Triton {triton.__version__}"
    return _run_bias_relu(bias_act, f"{name}, interpreted", f"{name}, compiled and run"), ""


def _probe_cuda() -> tuple[str, str]:
    from lecture_code.cuda import bias_act

    return _run_bias_relu(bias_act, "built with the stand-in header and run", "compiled by NVRTC and run"), ""
