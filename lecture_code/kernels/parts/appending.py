"""The bookkeeping at the end of a decoding step, in one launch. It is a few bytes, and in PyTorch five launches."""

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.support import launch


@triton.jit(do_not_specialize=["batch", "vocabulary"])
def append_tokens_kernel(
    tokens_ptr: tl.tensor, count_ptr: tl.tensor, latest_ptr: tl.tensor, ended_ptr: tl.tensor, chosen_ptr: tl.tensor,
    is_end_ptr: tl.tensor, batch: tl.tensor, vocabulary: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program does it all, so that none can read the count after another has raised it."""
    count = tl.load(count_ptr)
    for start in range(0, batch, BLOCK):
        row = start + tl.arange(0, BLOCK)
        token = tl.load(chosen_ptr + row, row < batch, other=0)
        tl.store(tokens_ptr + count * batch + row, token, row < batch)
        tl.store(latest_ptr + row, tl.maximum(token, 0), row < batch)
        is_end = tl.load(is_end_ptr + tl.where(token < 0, vocabulary, token))
        tl.store(ended_ptr + row, is_end, (row < batch) & is_end)
    tl.debug_barrier()
    tl.store(count_ptr, count + 1)


def append_tokens_(
    tokens: Tensor, count: Tensor, latest: Tensor, ended: Tensor, chosen: Tensor, is_end: Tensor
) -> None:
    """`tokens[count] = chosen`, `count += 1`, `latest[:] = chosen.clamp(min=0)` and `ended |= is_end[chosen]`.

    All are contiguous, and `tokens` must have that row. A chosen -1 stands for the last entry of `is_end`.
    """
    launch(
        append_tokens_kernel, 1, tokens, count, latest, ended, chosen, is_end, len(chosen), len(is_end) - 1,
        BLOCK=32, num_warps=1,
    )  # fmt: skip
