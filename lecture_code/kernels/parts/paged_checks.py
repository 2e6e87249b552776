"""Checks of a paged cache and its block table, for the operation that reads one and the one that writes it."""

import torch
from torch import Tensor

from lecture_code.kernels.support import check_shape

MOST_PAGED_TOKENS = 2**30  # Of one sequence, whose positions have 32 bits.


def check_integers(name: str, tensor: object, device: torch.device, *dtypes: torch.dtype) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes or tensor.layout != torch.strided or tensor.is_nested:
        wanted = " or ".join([str(dtype) for dtype in dtypes])
        raise TypeError(f"{name} must be a dense tensor of {wanted}, got {tensor.dtype} in {tensor.layout}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {tensor.device}")


def check_k_cache(k_cache: Tensor, head_dim: int | None = None) -> None:
    """Without `head_dim`, the cache says what it is."""
    if (
        k_cache.ndim != 4
        or 0 in k_cache.shape[:3]
        or (k_cache.shape[3] == 0 if head_dim is None else k_cache.shape[3] != head_dim)
    ):
        raise ValueError(
            f"k_cache must be [blocks, kv_heads, block_size, {'head_dim' if head_dim is None else head_dim}] "
            f"with at least one of each, got shape {list(k_cache.shape)}"
        )


def check_cache_dtypes(k_cache: Tensor, v_cache: Tensor, like: str, dtype: torch.dtype) -> None:
    for name, cache in ("k_cache", k_cache), ("v_cache", v_cache):
        if cache.dtype != dtype:
            raise TypeError(f"{name} must be {dtype} like {like}, got {cache.dtype}")


def check_block_table(batch: Tensor, block_table: Tensor, lengths: Tensor, block_size: int) -> None:
    """`batch` has a row for each sequence."""
    check_integers("block_table", block_table, batch.device, torch.int32, torch.int64)
    check_integers("lengths", lengths, batch.device, torch.int32, torch.int64)
    if block_table.ndim != 2 or block_table.shape[0] != batch.shape[0]:
        raise ValueError(
            f"block_table must be [{batch.shape[0]}, most_blocks], got shape {list(block_table.shape)}"
        )
    if (capacity := block_table.shape[1] * block_size) > MOST_PAGED_TOKENS:
        raise ValueError(f"block_table must hold at most 2³⁰ tokens of a sequence, got {capacity}")
    check_shape("lengths", lengths, batch.shape[:1])


def check_window(window: int | None) -> int | None:
    if window is None:
        return None
    if not isinstance(window, int) or isinstance(window, bool):
        raise TypeError(f"window must be an integer or None, got {type(window).__name__}")
    if window < 1:
        raise ValueError(f"window must be at least 1, got {window}")
    return min(window, MOST_PAGED_TOKENS)
