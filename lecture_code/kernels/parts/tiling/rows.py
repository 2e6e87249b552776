"""Tiles for the operations that memory limits: pointwise ones, and sums along rows or down columns.

A chooser takes the matrices that the kernel reads, which have one shape. Where a kernel loops over tiles, `down` and
`across` count its programs.
"""

from torch import Tensor

from lecture_code.kernels.parts.tiling import INTERPRETED_ELEMENTS, Tile, block_for, card_of
from lecture_code.kernels.support import cdiv, next_power_of_2


def is_transposed(*matrices: Tensor | None) -> bool:
    """Whether in one of them a column's elements lie closer together than a row's."""
    return any(m is not None and min(m.shape) > 1 and 0 < m.stride(0) < m.stride(1) for m in matrices)


def is_ragged(x: Tensor) -> bool:
    """Whether Triton will load it an element at a time. It vectorises only what it knows to be multiples of 16."""
    length, step = (len(x), x.stride(1)) if is_transposed(x) else (x.shape[1], x.stride(0))
    return (length | step | x.data_ptr()) % 16 != 0


def is_small(x: Tensor, per_sm: int = 4096) -> bool:
    """Whether its time goes on launches and on waiting for the first bytes, rather than on moving them."""
    return x.numel() <= per_sm * card_of(x).sms


def _fit(x: Tensor, block_rows: int, block_cols: int, per_thread: int) -> Tile:
    """A tile of this area, and of this shape as far as x allows."""
    (rows, cols), card = x.shape, card_of(x)
    area = max(INTERPRETED_ELEMENTS * card.interpreted, block_rows * block_cols)
    block_cols = min(next_power_of_2(cols), max(block_cols, area // min(next_power_of_2(rows), block_rows)))
    block_rows = min(next_power_of_2(rows), max(area // block_cols, 1))
    warps = min(cdiv(block_rows * block_cols, 32 * per_thread), 32 if card.arch else 16)
    return Tile(block_rows, block_cols, warps, cdiv(rows, block_rows), cdiv(cols, block_cols))


def _per_thread(x: Tensor, most: int) -> int:
    """Many elements a thread keep many loads in flight, and make sums cheap. A small tensor wants more threads."""
    share = cdiv(len(x) * next_power_of_2(x.shape[1]), 384 * card_of(x).sms)
    return min(max(next_power_of_2(share), 4 if is_ragged(x) else 8), most)


def _split_rows(x: Tensor, tile: Tile) -> Tile:
    """Share each row among so many programs that an SM has about 8."""
    steps = cdiv(tile.across, max(8 * card_of(x).sms // max(tile.down, 1), 1))
    return tile._replace(across=cdiv(tile.across, max(steps, 1)))


def pointwise_tile(x: Tensor, *others: Tensor | None) -> Tile:
    if is_transposed(x, *others):  # It is read down and written across, so both sides must be long.
        per_thread = _per_thread(x, 16 if is_ragged(x) else 32)
        return _fit(x, 2 * per_thread, 64, per_thread)
    per_thread = _per_thread(x, 16)
    return _fit(x, per_thread // 2, 256, per_thread)


def column_sums_tile(x: Tensor, *others: Tensor | None, warps: int = 4) -> Tile:
    """For a pointwise kernel that also sums down the columns."""
    sms, ragged, transposed = card_of(x).sms, is_ragged(x), is_transposed(x, *others)
    # With one tile down, one launch does. It is narrow, since its warps exchange a sum for each column.
    if (block_rows := next_power_of_2(len(x))) <= 4 * sms and is_small(x, 8192 if ragged else 32768):
        per_thread = _per_thread(x, 16)
        block_cols = max(32 * warps * per_thread // block_rows, 8)
        return _fit(x, block_rows, block_cols if block_rows == 1 else min(block_cols, 64), per_thread)
    per_thread, block_cols = 8 if ragged or transposed else 16, (8 if transposed else 16) * warps
    tile = _fit(x, 32 * warps * per_thread // block_cols, block_cols, per_thread)
    # Each further step spares the threads an exchange of sums, but leaves the card fewer programs.
    steps = (
        tile.down
        if tile.down <= 4
        else min(max(tile.programs // (8 * sms), 1 if is_small(x) else 2), 2 * warps)
    )
    return tile._replace(down=cdiv(tile.down, max(steps, 1)))


def whole_rows_tile(x: Tensor, *others: Tensor | None) -> Tile:
    block_cols = next_power_of_2(x.shape[1])
    if is_transposed(x, *others) and not is_small(x, 1024):
        per_thread = _per_thread(x, 32)  # Up to 16 rows, which fill the 32 bytes that memory hands out.
        area = min(16 * block_cols, (1024 if block_cols > 4096 else 512) * per_thread)
        return _fit(x, cdiv(max(area, 128 * per_thread), block_cols), block_cols, per_thread)
    per_thread = _per_thread(x, 16 if block_cols <= 4096 else 32)
    # Warps that share a row need a barrier. But the card starts only so many programs a microsecond.
    warps = 4 if block_cols <= 256 and not is_ragged(x) else 1 if is_small(x, 16384) else 2
    return _fit(x, cdiv(32 * warps * per_thread, block_cols), block_cols, per_thread)


def holds_rows(x: Tensor, *others: Tensor | None) -> bool:
    """Whether whole rows in registers beat reading them twice, which can vectorise a ragged or a transposed load."""
    if card_of(x).interpreted or is_small(x):
        return x.shape[1] <= (INTERPRETED_ELEMENTS if card_of(x).interpreted else 16384)
    return x.shape[1] <= (2048 if is_ragged(x) else 4096 if is_transposed(x, *others) else 16384)


def spans_tile(x: Tensor, *others: Tensor | None, rereads: int = 0) -> Tile:
    """For walking along rows, of which `rereads` tensors are read twice. Too few rows to fill the card are split."""
    if is_transposed(x, *others):
        return _split_rows(x, _fit(x, 32, 64, 16) if is_ragged(x) or is_small(x) else _fit(x, 64, 64, 32))
    if not card_of(x).is_filled_by(len(x)):
        return _split_rows(x, _fit(x, 1, 2048 if is_small(x, 16384) else 4096, 16))
    # The last step is partly empty, so a row takes several. Few large programs keep their rows in the L2 cache.
    step = min(max(next_power_of_2(x.shape[1] // 4), 1024), 16384 // (rereads or (4 if is_ragged(x) else 2)))
    return _fit(x, 1, step, 16 if rereads == 1 and step == 8192 else 32)._replace(across=1)


def losses_tile(x: Tensor) -> Tile:
    block_rows, block_cols = map(next_power_of_2, x.shape)
    if block_rows * block_cols <= 8192:  # One program, which can finish the mean too.
        return _fit(x, block_rows, block_cols, 8)
    if is_small(x, 8192) and 1024 < block_cols <= 8192:
        return _fit(x, 1, block_cols, 8 if block_cols <= 4096 else 16)
    return whole_rows_tile(x) if block_cols <= (256 if is_transposed(x) else 1024) else spans_tile(x)


def merging_tile(x: Tensor, block_splits: int) -> Tile:
    """For the partial results of split rows."""
    block_rows = min(next_power_of_2(len(x)), max(4096 // block_splits, 1))
    warps = min(cdiv(block_rows * block_splits, 256), 16)
    return Tile(block_rows, block_splits, warps, cdiv(len(x), block_rows), 1)


def logits_gradient_tile(x: Tensor) -> Tile:
    per_thread = _per_thread(x, 32)
    return pointwise_tile(x) if is_transposed(x) else _fit(x, 1, 128 * per_thread, per_thread)


def chunk_logits_tile(x: Tensor) -> Tile:
    """For walking twice along whole rows. Few large programs keep their rows in the L2 cache for the second walk."""
    if x.shape[1] <= 1024:
        return whole_rows_tile(x)
    return _fit(x, 1, 8192, 16) if x.shape[1] <= 65536 else _fit(x, 1, 16384, 32)


def row_sum_tile(x: Tensor) -> Tile:
    (rows, cols), block_cols, ragged = x.shape, next_power_of_2(x.shape[1]), is_ragged(x)
    if is_transposed(x):
        if is_small(x, 32768) and block_cols * min(next_power_of_2(rows), 8) <= (8192 if ragged else 16384):
            return _fit(x, max(2048 // block_cols, 8), block_cols, 16 if ragged else 32)
        return _split_rows(x, _fit(x, 64, 32, 16) if ragged or is_small(x) else _fit(x, 64, 64, 32))
    if cols <= (1024 if ragged else 2048):
        return whole_rows_tile(x)
    # One SM can load 128 KiB in the time that a second launch would take.
    block = block_cols if cols * x.itemsize <= 2**17 and is_small(x, 2**17) else 8192
    return _fit(x[:1], 1, block, _per_thread(x, 16))._replace(down=rows)


def long_norm_tile(x: Tensor, *others: Tensor | None) -> Tile | None:
    """For walking along rows that would spill: loaded one at a time, each element takes a register of its own."""
    sms, ragged = card_of(x).sms, x.shape[1] % 16 or any(m is not None and is_ragged(m) for m in (x, *others))
    if card_of(x).interpreted or not ragged or x.shape[1] <= (16384 if is_small(x) else 4096):
        return None
    if is_transposed(x, *others) and len(x) >= 4 * sms:
        return _fit(x, 8, 512, 8)._replace(across=1)
    return _fit(x, 1, 2048 if len(x) >= 8 * sms else 4096 if len(x) >= 2 * sms else 8192, 8)._replace(
        across=1
    )


def norm_backward_tiles(x: Tensor, *others: Tensor | None) -> tuple[Tile, Tile | None]:
    """A tile of rows and, if other programs are to sum down the columns, their tile."""
    (rows, cols), card, transposed = x.shape, card_of(x), is_transposed(x, *others)
    few, wide = (
        next_power_of_2(rows) <= 4 * card.sms and is_small(x, 16384),
        cols > (512 if transposed else 8192),
    )
    if card.interpreted or not (few or wide):  # 16 warps an SM, with their sums in registers.
        tile = _fit(x, cdiv(2048, next_power_of_2(cols)), next_power_of_2(cols), 16)
        return tile._replace(down=min(tile.down, cdiv(16 * card.sms, tile.warps))), None
    if transposed and not few:  # Up to 8 rows, as long as that leaves every SM a program.
        block_rows = min(next_power_of_2(cdiv(rows, card.sms)), 8)
        tile = _fit(x, block_rows, 4096 // block_rows, 16)
    else:
        tile = _fit(x, 1, 4096 if few and cols > 2048 else 2048, 8)
    return tile._replace(warps=8), column_sums_tile(x, *others, warps=8)


def frozen_norm_tiles(x: Tensor, *others: Tensor | None) -> tuple[Tile, Tile | None]:
    """`norm_backward_tiles` where nothing is summed down the columns, so that a program takes just one tile of rows."""
    ragged = any(m is not None and is_ragged(m) for m in (x, *others))
    if x.shape[1] <= (4096 if ragged else 8192) and not is_transposed(x, *others):
        return whole_rows_tile(x), None
    tile, tall = norm_backward_tiles(x, *others)
    return tile._replace(down=cdiv(len(x), tile.rows)), tall


def rotary_tile(q: Tensor, k: Tensor) -> tuple[Tile, int]:
    """A tile of [tokens, half a head], and for how many heads. A thread takes 8 elements of each half."""
    batch, _, length, head_dim = q.shape
    block_cols = next_power_of_2(head_dim // 2)
    area = INTERPRETED_ELEMENTS if card_of(q).interpreted else max(1024, block_cols)
    # These heads share the loads of their angles. More would leave the tiles of a few key heads mostly empty.
    block_heads = min(next_power_of_2(max(q.shape[1], k.shape[1])), 4, area // block_cols)
    block_tokens = min(next_power_of_2(batch * length), area // (block_heads * block_cols))
    warps = min(cdiv(block_tokens * block_heads * block_cols, 256), 8)
    down = cdiv(batch * length, block_tokens)
    return Tile(block_tokens, block_cols, warps, down, cdiv(head_dim // 2, block_cols)), block_heads


def partial_sums_tile(like: Tensor, parts: int, size: int) -> Tile:
    """For summing [parts, size] down its columns. Many parts get narrow tiles, so that many SMs share the loads."""
    least = min(next_power_of_2(size), 8)
    block_parts = min(next_power_of_2(parts), 8192 // least)
    block = min(8192 // block_parts, next_power_of_2(size // (2 * card_of(like).sms)), 1024)
    block = block_for(like, size, max(block, least, 128 // block_parts), INTERPRETED_ELEMENTS // block_parts)
    return Tile(block_parts, block, 8 if block_parts * block >= 4096 else 4, 1, cdiv(size, block))
