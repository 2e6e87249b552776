"""Launches the ladder in `gluon_kernels.py`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from lecture_code.cuda.experiments.checks import check_count, check_method
from lecture_code.cuda.tensor_cores import gluon_kernels
from lecture_code.cuda.tensor_cores.operands import check_choice, check_operands, nvidia_arch, padded_product
from lecture_code.hardware import CpuCannotRun
from lecture_code.kernels.parts import tiling
from lecture_code.kernels.support import cdiv

_ROOM = tiling.H100.shared_bytes - 1024  # For tiles. The rest is for mbarriers and a partition's arguments.


class Tiles(NamedTuple):
    block_m: int = 128
    block_n: int = 256
    block_k: int = 64
    stages: int = 4
    warps: int = 8  # that multiply
    group_m: int = 16


HOPPER_RUNGS = {
    "TMA": (gluon_kernels.tma_kernel, Tiles(block_n=128, stages=3, warps=4)),  # The tiles of the rung below.
    "wgmma": (gluon_kernels.wgmma_kernel, Tiles()),
    "specialised": (gluon_kernels.specialized_kernel, Tiles()),
    "persistent": (gluon_kernels.specialized_kernel, Tiles()),
}


class Launch(NamedTuple):
    """`kernel[(programs,)](*args, **options)`"""

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, int]


def runs_hopper(device: torch.device) -> bool:
    """Only sm_90 has wgmma: later cards do not."""
    return nvidia_arch(device) == 90


def hopper_matmul(a: Tensor, b: Tensor, method: str = "persistent", **tiles: int) -> Tensor:
    """`a @ b` in bfloat16, with float32 sums. `tiles` changes any of the fields of `Tiles`."""
    check_operands(a, b)
    _choose(method, tiles)
    if a.is_cpu:
        raise CpuCannotRun("Gluon; this ladder needs a Hopper card, such as an H100")
    if not runs_hopper(a.device):
        raise ValueError(
            f"the ladder needs a Hopper card (sm_90), got {torch.cuda.get_device_name(a.device)}"
        )

    def launch(a: Tensor, b: Tensor, c: Tensor) -> None:
        kernel, programs, args, options = hopper_launch(a, b, c, method, **tiles)
        with torch.cuda.device(a.device):
            kernel[(programs,)](*args, **options)

    return padded_product(a, b, launch)


def hopper_launch(a: Tensor, b: Tensor, c: Tensor, method: str, **tiles: int) -> Launch:
    """The launch that would write `a @ b` to `c`, all in whole, aligned chunks. CPU tensors get an H100's."""
    (block_m, block_n, block_k, stages, warps, group_m), stored_n = _choose(method, tiles)
    programs = cdiv(len(c), block_m) * cdiv(c.shape[1], block_n)
    if method == "persistent":
        programs = min(programs, (tiling.H100 if a.is_cpu else tiling.card_of(a)).sms)
    args = (
        _descriptor(a, block_m, block_k),
        _descriptor(b, block_k, block_n),
        _descriptor(c, block_m, stored_n),
    )
    options = {"STAGES": stages, "GROUP_M": group_m, "num_warps": warps}
    return Launch(HOPPER_RUNGS[method][0], programs, args, options)


def _descriptor(x: Tensor, *block: int) -> TensorDescriptor:
    """The layout is rung 3's swizzle, which TMA applies as it copies."""
    layout = gl.NVMMASharedLayout(swizzle_byte_width=min(128, 2 * block[1]), element_bitwidth=16, rank=2)
    return TensorDescriptor.from_tensor(x, list(block), layout)


def _choose(method: str, changes: dict[str, int]) -> tuple[Tiles, int]:
    """The tiles, and how many columns of the result are stored at a time."""
    check_method(method, HOPPER_RUNGS)
    if unknown := changes.keys() - Tiles._fields:
        raise TypeError(f"there is no option {min(unknown)!r}; the options are {', '.join(Tiles._fields)}")
    kernel, usual = HOPPER_RUNGS[method]
    block_m, block_n, block_k, stages, warps, group_m = tiles = usual._replace(**changes)
    check_choice("block_m", block_m, (64, 128, 256))
    check_choice("block_n", block_n, (64, 128, 256))
    check_choice("block_k", block_k, (32, 64, 128))
    check_choice("warps", warps, (4, 8))
    check_count("stages", stages, 2, 16)
    check_count("group_m", group_m, 1, 1024)
    if block_m < 16 * warps:
        raise ValueError(f"{warps} warps need a block_m of {16 * warps} or more, got {block_m}")
    if (sums := block_m * block_n // (32 * warps)) > 128:
        raise ValueError(f"a thread has registers for 128 sums, and these tiles give it {sums}")
    needed, stored_n = 2 * stages * (block_m + block_n) * block_k, block_n
    if kernel is gluon_kernels.specialized_kernel:  # Its ring is in use while it stores.
        stored_n = block_n if needed + 2 * block_m * block_n <= _ROOM else block_n // 2
        needed += 2 * block_m * stored_n
    if needed > _ROOM:
        raise ValueError(f"these tiles need {needed:,} bytes of shared memory, and there are {_ROOM:,}")
    return tiles, stored_n
