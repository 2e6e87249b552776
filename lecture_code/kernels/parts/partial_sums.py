"""Programs cannot wait for one another. So those that share a sum each store a partial sum.

A second launch adds these, and unlike atomics it adds them in the same order every time.
"""

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.tiling import partials_tile
from lecture_code.kernels.support import launch


@triton.jit
def sum_partials(
    partials_ptr: tl.tensor, index: tl.tensor, parts: tl.tensor, size: tl.tensor, BLOCK_PARTS: tl.constexpr
) -> tl.tensor:
    """partials[:, index].sum(0), for contiguous partials [parts, size] and a vector of indices."""
    acc = tl.zeros([BLOCK_PARTS, index.shape[0]], tl.float32)
    for start in range(0, parts, BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS).to(tl.int64)[:, None]
        mask = (part < parts) & (index < size)[None, :]
        acc += tl.load(partials_ptr + part * size + index[None, :], mask, other=0.0)
    return tl.sum(acc, axis=0)


@triton.jit
def add_partials_kernel(
    out_ptr: tl.tensor, partials_ptr: tl.tensor, bias_ptr: tl.tensor, parts: tl.tensor, size: tl.tensor,
    cols: tl.tensor, BLOCK_PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = sum_partials(partials_ptr, index, parts, size, BLOCK_PARTS)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + index % cols).to(tl.float32)
    tl.store(out_ptr + index, total, index < size)


def add_partials(out: Tensor, partials: Tensor, bias: Tensor | None = None) -> Tensor:
    """out = partials.sum(0) + bias, in out's dtype. All three are contiguous, and `partials` is [parts, *out.shape]."""
    parts, size = partials.shape[0], out.numel()
    tile = partials_tile(out, parts, size)
    launch(
        add_partials_kernel, tile.across, out, partials, bias, parts, size, 1 if bias is None else bias.numel(),
        BLOCK_PARTS=tile.rows, BLOCK=tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return out
