"""Rounds several tensors in one launch. Autocast's cast of a layer's weight costs the host more than the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dispatch import opaque
from lecture_code.kernels.parts.tiling import card_of
from lecture_code.kernels.support import cdiv, launch


@triton.jit
def cast_all_kernel(out_ptrs: tl.tuple, x_ptrs: tl.tuple, sizes: tl.tuple, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64)
    for which in tl.static_range(len(out_ptrs)):
        if (block >= 0) & (block * BLOCK < sizes[which]):
            index = block * BLOCK + tl.arange(0, BLOCK)
            inside = index < sizes[which]
            tl.store(out_ptrs[which] + index, tl.load(x_ptrs[which] + index, inside), inside)
        block -= tl.cdiv(sizes[which], BLOCK)


def _cast_outputs(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=dtype) for x in tensors]


@opaque(_cast_outputs)
def cast_all(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Contiguous copies. The tensors are on one device."""
    outs, sizes = _cast_outputs(tensors, dtype), tuple(x.numel() for x in tensors)
    block = 2**16 if card_of(outs[0]).interpreted else 2048
    launch(
        cast_all_kernel, sum(cdiv(size, block) for size in sizes),
        tuple(outs), tuple(x.contiguous() for x in tensors), sizes, BLOCK=block,
    )  # fmt: skip
    return outs
