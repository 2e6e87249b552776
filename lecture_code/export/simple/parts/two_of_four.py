"""2:4 pruning keeps the two largest magnitudes of every four neighbouring columns."""

import triton
import triton.language as tl


@triton.jit
def sum_of_best_two(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """If none is NaN. Each half is one pair's larger number, unless both of the other pair beat it."""
    return tl.maximum(tl.maximum(a, b), tl.minimum(c, d)) + tl.maximum(tl.maximum(c, d), tl.minimum(a, b))
