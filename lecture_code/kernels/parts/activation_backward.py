"""The backward pass of out = dropout(act(z)), where a bias is among the terms of z. One kernel gives both gradients."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.activations import gelu_exact_slope, gelu_slope, silu_slope
from lecture_code.kernels.parts.alignment import aligned_like_rows
from lecture_code.kernels.parts.dispatch import opaque
from lecture_code.kernels.parts.dropout import as_dropout, dropout_formula, dropout_gain, is_kept
from lecture_code.kernels.parts.matmul import add_bias, as_matrix, load_matrix
from lecture_code.kernels.parts.partial_sums import add_partials, new_partials, rows_a_step, store_column_sums
from lecture_code.kernels.parts.tiling.rows import column_sums_tile
from lecture_code.kernels.support import flatten_rows, launch, tile_indices


@triton.jit
def activation_backward_kernel(
    grad_z_ptr: tl.tensor, partials_ptr: tl.tensor, grad_out: tl.tuple, saved: tl.tuple, bias_ptr: tl.tensor,
    dropout: tl.tuple, gain: tl.tensor,
    ACTIVATION: tl.constexpr, FROM_OUTPUT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> None:  # fmt: skip
    rows, cols = grad_out.rows, grad_out.cols
    first_row, col = tile_indices(cols, BLOCK_ROWS, BLOCK_COLS)
    col = aligned_like_rows(col, cols)
    bias = add_bias(tl.zeros([1, BLOCK_COLS], tl.float32), bias_ptr, col, cols)
    acc = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for start in range(0, rows, rows_a_step(tl.num_programs(0), cols, acc)):
        row = first_row + start
        grad = load_matrix(grad_out, row, col).to(tl.float32)
        if dropout is not None:
            grad = tl.where(is_kept(dropout, row, col), gain * grad, 0.0)
        if ACTIVATION is not None:
            z = load_matrix(saved, row, col).to(tl.float32) + bias
            if ACTIVATION == "relu":  # Its output is positive where z is.
                grad = tl.where(z <= 0, 0.0, grad)
            elif ACTIVATION == "sigmoid":
                grad *= z * (1 - z) if FROM_OUTPUT else tl.sigmoid(z) * tl.sigmoid(-z)
            elif ACTIVATION == "silu":
                grad *= silu_slope(z)
            elif ACTIVATION == "gelu_exact":
                grad *= gelu_exact_slope(z)
            else:
                grad *= gelu_slope(z)
        tl.store(grad_z_ptr + row * cols + col, grad, (row < rows) & (col < cols))
        acc += grad  # The bias was added to every row, so its gradient is a sum over rows.
    store_column_sums(partials_ptr, acc, col, cols)


def silu_slope_formula(z: Tensor) -> Tensor:
    """In float32. PyTorch cannot differentiate its own `silu_backward`."""
    gate = z.float().sigmoid()
    return gate * (1 + z * (1 - gate))


def activation_backward_formula(
    grad_out: Tensor, dtype: torch.dtype, bias_dtype: torch.dtype | None, activation: str | None,
    saved: Tensor | None, from_output: bool, bias: Tensor | None, seed: Tensor | None, dropout_p: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """PyTorch's own backward passes, which it can differentiate."""
    grad = dropout_formula(flatten_rows(grad_out.to(dtype)), seed, dropout_p).reshape(grad_out.shape)
    if saved is not None:
        saved = saved if bias is None else saved + bias
        if activation == "relu":
            grad = torch.ops.aten.threshold_backward(grad, saved, 0)
        elif activation == "sigmoid":
            grad = torch.ops.aten.sigmoid_backward(grad, saved if from_output else saved.sigmoid())
        elif activation == "gelu":
            grad = torch.ops.aten.gelu_backward(grad, saved, approximate="tanh")
        elif activation == "gelu_exact":
            grad = torch.ops.aten.gelu_backward(grad, saved)
        elif activation == "silu":
            grad = grad * silu_slope_formula(saved)
    return grad.to(dtype), flatten_rows(grad).sum(0, dtype=torch.float32).to(bias_dtype)


def activation_backward_outputs(
    grad_out: Tensor, dtype: torch.dtype, bias_dtype: torch.dtype | None, *_: Any
) -> tuple[Tensor, Tensor]:
    grad_bias = grad_out.new_empty(0 if bias_dtype is None else grad_out.shape[-1], dtype=bias_dtype)
    return grad_out.new_empty(grad_out.shape, dtype=dtype), grad_bias


@opaque(activation_backward_outputs, formula=activation_backward_formula)
def activation_backward(
    grad_out: Tensor, dtype: torch.dtype, bias_dtype: torch.dtype | None, activation: str | None,
    saved: Tensor | None, from_output: bool, bias: Tensor | None, seed: Tensor | None, dropout_p: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of z in `dtype`, and its sum over rows in `bias_dtype`. Without that, the sum is empty.

    z is `saved + bias`. With `from_output`, `saved` is act(z), which gives the slope of ReLU and of the sigmoid.
    """
    grad_z, grad_bias = activation_backward_outputs(grad_out, dtype, bias_dtype)
    grad_out, saved = flatten_rows(grad_out), None if saved is None else flatten_rows(saved)
    tile = column_sums_tile(grad_out, saved)
    partials = None if bias_dtype is None else new_partials(grad_bias, tile.down)
    launch(
        activation_backward_kernel, tile.programs, grad_z, partials, as_matrix(grad_out), as_matrix(saved),
        None if bias is None else bias.contiguous(), as_dropout(seed, dropout_p), dropout_gain(dropout_p),
        ACTIVATION=activation, FROM_OUTPUT=from_output,
        BLOCK_ROWS=tile.rows, BLOCK_COLS=tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return grad_z, grad_bias if partials is None else add_partials(grad_bias, partials)
