"""What happens to an index that is out of range. The kernels mask it, so it never reaches outside its table.

On a GPU they also fail an assertion, as PyTorch's do, since the host would have to wait to see the indices.
On the CPU the launcher raises an IndexError first.
"""

import torch
from torch import Tensor

# Launch options. Triton drops `tl.device_assert` unless it debugs, and would then check every addition too.
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}


def check_indices(name: str, indices: object, device: torch.device) -> None:
    if not isinstance(indices, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(indices).__name__}")
    if indices.dtype != torch.int64 or indices.layout != torch.strided or indices.is_nested:
        raise TypeError(
            f"{name} must be a dense int64 tensor, got {indices.dtype} in layout {indices.layout}"
        )
    if indices.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {indices.device}")


def check_range_on_cpu(
    name: str, indices: Tensor, size: int, ignored: int | None = None, lowest: int = 0, remark: str = ""
) -> None:
    if indices.is_cpu:
        values = indices.numpy()
        if len(outside := values[((values < lowest) | (values >= size)) & (values != ignored)]):
            also = "" if ignored is None else f", or be {ignored}"
            raise IndexError(
                f"{name} must be at least {lowest} and below {size}{also}{remark}, got {outside[0]}"
            )
