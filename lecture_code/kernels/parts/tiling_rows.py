"""Tiles for the operations that memory limits: pointwise ones, and reductions along rows."""

from torch import Tensor

from lecture_code.kernels.parts.tiling import INTERPRETED_ELEMENTS, Tile, block_for, card_of
from lecture_code.kernels.support import cdiv, next_power_of_2


def is_transposed(*matrices: Tensor | None) -> bool:
    """Whether in one of them a column's elements lie closer together than a row's."""
    return any(m is not None and min(m.shape) > 1 and 0 < m.stride(0) < m.stride(1) for m in matrices)


def _fit(x: Tensor, block_rows: int, block_cols: int, per_thread: int = 16) -> Tile:
    """A tile of this area, and of this shape as far as x allows."""
    (rows, cols), card = x.shape, card_of(x)
    area = INTERPRETED_ELEMENTS if card.interpreted else block_rows * block_cols
    block_cols = min(next_power_of_2(cols), max(block_cols, area // min(next_power_of_2(rows), block_rows)))
    block_rows = min(next_power_of_2(rows), max(area // block_cols, 1))
    area = block_rows * block_cols
    warps = max(area // (32 * per_thread), min(area // 128, 4), 1)
    warps = min(warps, 32 if card.arch else 16)
    return Tile(block_rows, block_cols, warps, cdiv(rows, block_rows), cdiv(cols, block_cols))


def _area(x: Tensor, most: int, least: int = 512) -> int:
    """A small tensor gets small tiles, so that every SM has one."""
    return min(max(next_power_of_2(x.numel() // (2 * card_of(x).sms)), least), most)


def pointwise_tile(x: Tensor, *others: Tensor | None) -> Tile:
    if is_transposed(x, *others):
        return _fit(x, _area(x, 4096) // 64, 64)
    area = _area(x, 1024)
    return _fit(x, 1, area, per_thread=8)


def column_sums_tile(x: Tensor, *others: Tensor | None) -> Tile:
    if len(x) <= 512 and x.numel() <= 2**21:
        block_rows = next_power_of_2(len(x))
        return _fit(x, block_rows, max(_area(x, 4096) // block_rows, 8), per_thread=8)
    return _fit(x, 64, 64)


def whole_rows_tile(x: Tensor, *others: Tensor | None) -> Tile:
    block_cols = next_power_of_2(x.shape[1])
    area = _area(x, 2048)
    if is_transposed(x, *others):
        area = max(area, _area(x, min(16 * block_cols, 16384)))
    return _fit(x, max(area // block_cols, 1), block_cols, per_thread=32 if block_cols > 8192 else 16)


def holds_rows(x: Tensor, *others: Tensor | None) -> bool:
    if card_of(x).interpreted:
        return x.shape[1] <= INTERPRETED_ELEMENTS
    return x.shape[1] <= (1024 if is_transposed(x, *others) and x.numel() > 2**16 else 16384)


def spans_tile(x: Tensor, *others: Tensor | None) -> Tile:
    (rows, cols), sms = x.shape, card_of(x).sms
    tile = _fit(x, 32, 128) if is_transposed(x, *others) else _fit(x, 1, _area(x, 4096, 2048))
    wanted = 8 * sms // max(tile.down, 1) if tile.down < 2 * sms else 1
    steps = max(cdiv(tile.across, max(wanted, 1)), 1)
    return tile._replace(across=cdiv(tile.across, steps))


def one_pass_tile(x: Tensor) -> Tile:
    """For a reduction that holds nothing but its running totals."""
    if x.numel() <= 16384:
        return _fit(x, next_power_of_2(len(x)), next_power_of_2(x.shape[1]))
    return whole_rows_tile(x) if x.shape[1] <= 1024 else spans_tile(x)


def merging_tile(x: Tensor, block_splits: int) -> Tile:
    block_rows = min(next_power_of_2(len(x)), max(4096 // block_splits, 1))
    return Tile(
        block_rows,
        block_splits,
        min(max(block_rows * block_splits // 256, 1), 16),
        cdiv(len(x), block_rows),
        1,
    )


def logits_gradient_tile(x: Tensor) -> Tile:
    return pointwise_tile(x) if is_transposed(x) else _fit(x, 1, _area(x, 4096), per_thread=32)


def row_sum_tile(x: Tensor) -> Tile:
    (rows, cols), block_cols = x.shape, next_power_of_2(x.shape[1])
    if is_transposed(x):
        if x.numel() <= 2**22 and block_cols * min(next_power_of_2(rows), 8) <= 32768:
            return _fit(x, max(_area(x, 4096) // block_cols, 8), block_cols, per_thread=32)
        return _fit(x, 64, 256, per_thread=64)
    if cols <= 2048:
        tile = _fit(x, cdiv(1024, block_cols), block_cols)
        # A warp that has a row to itself needs no barrier.
        return tile._replace(warps=max(min(tile.rows, 4), block_cols // 1024))
    tile = _fit(x[:1], 1, block_cols if cols <= 65536 and x.numel() <= 2**23 else 8192)
    return tile._replace(down=rows)


def norm_backward_tiles(x: Tensor, *others: Tensor | None) -> tuple[Tile, Tile | None]:
    rows, cols = x.shape
    small = rows <= 512 and x.numel() <= 2**20
    wide = cols > (1024 if is_transposed(x, *others) else 8192)
    if card_of(x).interpreted or not (small or wide):
        tile = whole_rows_tile(x, *others)
        return tile._replace(down=min(tile.down, max(16 * card_of(x).sms // tile.warps, 1))), None
    by_rows = (
        _fit(x, 16, 512)
        if wide and is_transposed(x, *others)
        else _fit(x, 1, 8192)
        if wide
        else whole_rows_tile(x, *others)
    )
    area = by_rows.rows * by_rows.cols
    block_rows = next_power_of_2(rows) if rows <= 512 else 128
    by_cols = _fit(x, block_rows, max(area // block_rows, 8))
    return by_rows._replace(warps=max(by_rows.warps, by_cols.warps)), by_cols


def partial_sums_tile(like: Tensor, parts: int, size: int) -> Tile:
    """For summing [parts, size] down its columns. Many parts get narrow tiles, so that many SMs share the loads."""
    least = min(next_power_of_2(size), 8)
    block_parts = min(next_power_of_2(parts), 16384 // least)
    block = min(8192 // block_parts, next_power_of_2(size // (2 * card_of(like).sms)), 1024)
    block = block_for(like, size, max(block, least, 128 // block_parts), INTERPRETED_ELEMENTS // block_parts)
    return Tile(block_parts, block, min(max(block_parts * block // 512, 4), 16), 1, cdiv(size, block))
