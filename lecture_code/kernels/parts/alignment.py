"""A 16-byte load must start at a multiple of 16 bytes, and a row of 50,257 elements does not."""

import triton
import triton.language as tl


@triton.jit
def split_at_16(start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Cut the offsets from `start` to `end` into an aligned middle, and up to 30 at the edges with their mask."""
    middle_start, middle_end = (start + 15) // 16 * 16, end // 16 * 16
    lane = tl.arange(0, 32)
    edge = tl.where(lane < 16, start + lane, middle_end + lane - 16)
    is_edge = (edge < end) & tl.where(lane < 16, edge < middle_start, edge >= middle_start)
    return middle_start, middle_end, edge, is_edge


@triton.jit
def aligned_like_rows(col: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """`col` itself, but the compiler now takes it to be no better aligned than rows of `cols` elements are.

    Beside ragged rows, an aligned vector would make it give each thread eight neighbouring columns of everything. The
    rows' loads cannot be vectorised, and would then not be coalesced either.
    """
    return col + tl.minimum(cols, 0)
