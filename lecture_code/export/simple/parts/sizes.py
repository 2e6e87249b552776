"""The size of a tile."""

import triton


def padded(size: int) -> int:
    return max(16, triton.next_power_of_2(size))  # tl.dot wants such sides.
