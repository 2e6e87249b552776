"""From Hopper on, a kernel may start before the one ahead of it has finished (programmatic dependent launch)."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.tiling import card_of


@triton.jit
def let_next_start(EARLY: tl.constexpr) -> None:
    if EARLY:  # These are NVIDIA's, and are looked up only here: a Triton for other cards need not have them.
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr) -> None:
    """Let the next kernel start, and wait for the last. Before this, read nothing that it writes, and write nothing."""
    let_next_start(EARLY)
    if EARLY:
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(ptrs: tl.tensor, mask: tl.tensor) -> None:
    """Ask NVIDIA's L2 cache for these addresses. It reads no value, so it may come before `wait_for_inputs`."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r", [ptrs, mask.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


def early_options(like: Tensor, wanted: bool = True) -> dict[str, Any]:
    possible = like.is_cuda and card_of(like).arch >= 90
    return {"EARLY": True, "launch_pdl": True} if wanted and possible else {"EARLY": False}
