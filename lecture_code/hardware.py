"""Decides between the GPU and the CPU, and picks sizes and dtypes that suit the card.

Everything else asks this module, or follows the device of the tensors it is given.
"""

import contextlib
import importlib.util
import os
from collections.abc import Iterator

import torch

DEVICE_VARIABLE = "LECTURE_CODE_DEVICE"
# In the environment of a child process, this keeps it off the GPU.
WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": "", DEVICE_VARIABLE: "cpu"}


class CpuCannotRun(RuntimeError):
    """The code may well be right, but it needs a GPU. `CpuCannotRun("inline PTX")` names what the CPU lacks."""

    def __str__(self) -> str:
        return f"the CPU cannot run {super().__str__()}"


class NeedsNvidia(RuntimeError):
    """What was asked for cannot be measured on an AMD card."""


_timers: list[None] = []  # One for each `timing()` that is open, in any thread: a backward pass has its own.


@contextlib.contextmanager
def timing() -> Iterator[None]:
    """Meanwhile `is_timing()`, so that the CPU does not stand in for the card and get timed in its place."""
    _timers.append(None)
    try:
        yield
    finally:
        _timers.pop()


def is_timing() -> bool:
    return bool(_timers)


def local_rank() -> tuple[int, int] | None:
    """Under torchrun: this process's number on its machine, and how many processes that machine has."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")):
        return None
    return int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])


def device() -> torch.device:
    """The GPU if there is one, else the CPU. `LECTURE_CODE_DEVICE=cpu` or `=cuda` overrides the choice.

    Under torchrun each process gets a GPU of its own. If there are too few for that, they all get the CPU.
    """
    if (place := local_rank()) is None:
        return torch.device("cuda" if has_gpus_for(1) else "cpu")
    return torch.device("cuda", place[0]) if has_gpus_for(place[1]) else torch.device("cpu")


def has_gpus_for(processes: int, strict: bool = True) -> bool:
    """Whether that many processes on this machine would run on GPUs. NCCL lets no two of them share one.

    If `strict`, having too few is an error under `LECTURE_CODE_DEVICE=cuda`.
    """
    wanted = os.environ.get(DEVICE_VARIABLE, "")
    if wanted not in ("", "cpu", "cuda"):
        raise ValueError(f"{DEVICE_VARIABLE} must be 'cpu' or 'cuda', got {wanted!r}")
    if wanted == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"{DEVICE_VARIABLE} is 'cuda', but PyTorch sees no GPU; run `lecture-code doctor`")
    if wanted == "cpu" or not torch.cuda.is_available():
        return False
    enough = processes == 1 or processes <= torch.cuda.device_count()
    if wanted == "cuda" and strict and not enough:
        raise ValueError(
            f"{DEVICE_VARIABLE} is 'cuda', but {processes} processes need a GPU each, and PyTorch sees "
            f"{torch.cuda.device_count()}; start fewer"
        )
    return enough


def start_driver() -> None:
    """NVIDIA's driver otherwise starts at its first use, which even a backward pass on the CPU is."""
    torch.cuda.is_available()


def idle_gpus() -> int:
    """How many GPUs go unused because torchrun started more processes than that."""
    return torch.cuda.device_count() if has_gpus_for(1) and not has_gpu() else 0


def backend() -> str:
    """What `torch.distributed` sends with. Beside NCCL, gloo carries the tensors that are on the host."""
    return "cpu:gloo,cuda:nccl" if has_gpu() else "gloo"


def has_gpu() -> bool:
    return device().type == "cuda"


def is_rocm() -> bool:
    """Whether this torch was built for AMD's cards. It calls them "cuda" too, and gives an MI300 capability 9.4."""
    return torch.version.hip is not None


def has_amd_gpu() -> bool:
    return has_gpu() and is_rocm()


def sees_a_gpu() -> bool:
    """Whether PyTorch has one, even if `LECTURE_CODE_DEVICE=cpu` leaves it out."""
    return torch.cuda.is_available()


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def require_gpu(purpose: str) -> None:
    if not has_gpu():
        raise RuntimeError(f"{purpose} needs a GPU, and none is in use; run `lecture-code doctor`")


def synchronize() -> None:
    """Wait for the GPU's queue to empty. The CPU has no queue."""
    if has_gpu():
        torch.cuda.synchronize()


def card() -> str:
    """The GPU's name, or "CPU"."""
    return torch.cuda.get_device_name() if has_gpu() else "CPU"


def versions() -> dict[str, str]:
    found = {"torch": str(torch.__version__), "cuda": torch.version.cuda or "none"}
    if is_rocm():
        found["rocm"] = str(torch.version.hip)
    if has_triton():
        found["triton"] = importlib.import_module("triton").__version__
    return found


def half_dtype() -> torch.dtype:
    """The 16-bit type that the device is good at: bfloat16, but float16 before Ampere (the T4)."""
    if has_gpu() and not is_rocm() and torch.cuda.get_device_capability() < (8, 0):
        return torch.float16
    return torch.bfloat16


def fit(count: int, bytes_each: int) -> int:
    """Halve `count` until that many items of `bytes_each` take at most half of the GPU's memory."""
    require_gpu("fitting a size to the card")
    budget = torch.cuda.get_device_properties().total_memory // 2
    while count > 1 and count * bytes_each > budget:
        count //= 2
    return count
