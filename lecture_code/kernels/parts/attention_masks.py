"""Padding and the sliding window, for the loops of attention.

Neither costs a tile that lies well inside what its queries see. Tiles wholly outside are skipped, and only those at
the edges pay for a mask. `key_mask_ptr` is [batch, keys], and 0 at padding. `window` is how many keys a query sees, its
own included. Either may be None.
"""

import triton
import triton.language as tl


@triton.jit
def is_token(key_mask_ptr: tl.tensor, batch: tl.tensor, key: tl.tensor, keys: tl.tensor) -> tl.tensor:
    found = key < keys
    if key_mask_ptr is not None:
        found &= tl.load(key_mask_ptr + batch * keys + key, found, other=0) != 0
    return found


@triton.jit
def span_of_tokens(
    key_mask_ptr: tl.tensor, batch: tl.tensor, begin: tl.tensor, end: tl.tensor, keys: tl.tensor
) -> tl.tuple:
    """Among these keys: the first token, the end of the last one, and whether there is no padding between them."""
    count = tl.zeros([256], tl.int32)
    low, high = count + end, count + begin
    for start in range(begin, end, 256):
        key = start + tl.arange(0, 256)
        found = is_token(key_mask_ptr, batch, key, keys) & (key < end)
        low, high = tl.where(found, tl.minimum(low, key), low), tl.where(found, key + 1, high)
        count += found.to(tl.int32)
    first, last = tl.min(low), tl.max(high)
    return first, last, tl.sum(count) == last - first


@triton.jit
def keys_to_visit(
    key_mask_ptr: tl.tensor, window: tl.tensor, batch: tl.tensor, own: tl.tensor, begin: tl.tensor, end: tl.tensor,
    keys: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Narrow the keys from `begin` to `end`, for a block of queries whose first is level with key `own`.

    Returns the new `begin` and `end`, and for `hide` the range of keys that the mask hides from none of the queries.
    """
    first, last = begin + 0 * end, end
    clear_from, clear_to = first, keys
    if window is not None:
        first, clear_from = tl.maximum(first, own - window + 1), own + BLOCK_M - window
    if key_mask_ptr is not None:
        first, last, unbroken = span_of_tokens(key_mask_ptr, batch, tl.minimum(first, end), end, keys)
        clear_from, clear_to = tl.maximum(clear_from, first), tl.where(unbroken, last, 0)
    # The loop takes one step even if nothing is visible, and that must not be on another program's keys.
    return tl.maximum(tl.minimum(first, end - 1) // BLOCK_N * BLOCK_N, begin), last, (clear_from, clear_to)


@triton.jit
def hide(
    tile: tl.tensor, key_mask_ptr: tl.tensor, window: tl.tensor, batch: tl.tensor, own: tl.tensor, clear: tl.tuple,
    start: tl.tensor, keys: tl.tensor, FILL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile whose first column is key `start`, and whose first row is level with key `own`."""
    if (start < clear[0]) | (start + tile.shape[1] > clear[1]):
        key = start + tl.arange(0, tile.shape[1])[None, :]
        seen = is_token(key_mask_ptr, batch, key, keys)
        if window is not None:
            seen &= key > own - window + tl.arange(0, tile.shape[0])[:, None]
        tile = tl.where(seen, tile, FILL)
    return tile
