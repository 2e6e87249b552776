"""The products that the launchers leave to cuBLAS."""

from typing import Any

import torch
from torch import Tensor

from lecture_code.kernels.parts.tiling import card_of

FARTHEST_ROWS = 2**30  # In bytes.


def compact(matrix: Tensor) -> Tensor:
    """It, or a copy. Given rows that are 2 GiB apart, cuBLAS 13 makes an illegal memory access on a Hopper card."""
    cols, farthest = matrix.shape[1], FARTHEST_ROWS // matrix.dtype.itemsize
    if matrix.stride(0) <= farthest and matrix.stride(1) <= farthest:
        return matrix
    return matrix.contiguous() if cols <= farthest else matrix.T.contiguous().T


def product(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(compact(a), compact(b))


def product_into(out: Tensor, a: Tensor, b: Tensor, adds: bool = False) -> None:
    """out = a @ b, or out += a @ b. `out` may be float32 where the operands have 16 bits."""
    a, b = compact(a), compact(b)
    options: dict[str, Any] = {"out": out}
    if out.dtype != a.dtype:
        if a.is_cuda and card_of(a).arch >= (80 if a.dtype == torch.bfloat16 else 70):
            options["out_dtype"] = out.dtype
        else:  # PyTorch has no such matmul here.
            a, b = a.float(), b.float()
    if adds:
        torch.addmm(out, a, b, **options)
    else:
        torch.mm(a, b, **options)
