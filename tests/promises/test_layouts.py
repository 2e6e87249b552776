"""Shapes and strides."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tests.promises.checks import (
    assert_right,
    check_gradients,
    check_values,
    in_float64,
    poisoned,
    upstream_gradient,
)
from tests.promises.operations import every_operation, every_trainable


@every_operation
@pytest.mark.parametrize(
    "shape", [(0, 5), (5, 0), (2, 0, 3), (1,), (1, 1), (7,), (3, 1), (2, 3, 4, 5)], ids=str
)
def test_edge_shapes(op, shape, device):
    tensors = op.inputs(shape, torch.bfloat16, device)
    check_values(op, tensors)
    check_gradients(op, tensors)


@every_operation
@settings(max_examples=8)
@given(leading=st.lists(st.integers(1, 6), max_size=3), cols=st.integers(1, 300))
def test_any_shape(op, leading, cols, device, as_shipped):
    check_values(op, op.inputs((*leading, min(cols, op.widest)), torch.float16, device))


@every_operation
def test_more_than_65535_rows(op, device, as_shipped):
    check_values(op, op.inputs((66_000, 2), torch.float16, device))


def filler(tensor):
    return torch.nan if tensor.is_floating_point() else 123 if tensor.dtype == torch.uint8 else 12345


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else every_other(tensor)


def every_other(tensor):
    return torch.stack([tensor, torch.full_like(tensor, filler(tensor))], dim=-1)[..., 0]


def sliced(tensor):
    return torch.nn.functional.pad(tensor, (3, 2), value=filler(tensor))[..., 3:-2]


def misaligned(tensor):
    return torch.nn.functional.pad(tensor.flatten(), (1, 0), value=filler(tensor))[1:].view_as(tensor)


def expanded(tensor):
    return tensor[:1].expand_as(tensor)


def permuted(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1) if tensor.ndim > 2 else tensor


@every_operation
@pytest.mark.parametrize("layout", [transposed, every_other, sliced, misaligned, expanded, permuted])
def test_strides(op, layout, device):
    for rows, cols in {op.shapes[0], op.shapes[-1]}:
        shape = (2, rows // 2, cols) if layout is permuted else (rows, cols)
        tensors = {  # Expanded, the sequences' lengths would no longer add up.
            name: tensor if layout is expanded and name == "cumulative_lengths" else layout(tensor)
            for name, tensor in op.inputs(shape, torch.bfloat16, device).items()
        }
        check_values(op, tensors)
        grad_out = upstream_gradient(op, tensors)
        check_gradients(op, tensors, layout(grad_out) if grad_out.ndim else grad_out)


@every_trainable
def test_the_gradient_of_a_sum(op, device):
    tensors = op.inputs(op.shapes[0], torch.float32, device)
    check_gradients(op, tensors, torch.ones((), device=device).expand_as(op.eager(tensors)))


class Moved(torch.autograd.Function):
    """A copy of x stands in for it. Autograd's own `copy_` into a view would give all the memory a gradient."""

    @staticmethod
    def forward(ctx, x, copy):
        return copy.detach()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class NoFarRowsInMatmuls(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "addmm", "addmm_", "bmm"):
            assert all(max(x.stride()) < 2**30 for x in args if isinstance(x, torch.Tensor)), function
        return function(*args, **kwargs or {})


@every_operation
def test_offsets_past_2_to_the_31(op, device):
    """Three rows, 2³⁰ + 16 elements apart. The CPU maps only the pages that are touched.

    cuBLAS crashes on such rows. So eager gets the compact tensor, and we may not hand them on.
    """
    for cols in {op.shapes[0][1], op.shapes[-1][1]}:
        tensors = op.inputs((3, cols), torch.bfloat16, device)
        x = tensors[op.first]
        memory = torch.empty(2**31 + 32 + x[0].numel(), dtype=torch.bfloat16, device=device)
        far = memory.as_strided(x.shape, (2**30 + 16, *x.stride()[1:])).copy_(x)

        def on_far_rows(leaves, far=far):
            return op(leaves | {op.first: Moved.apply(leaves[op.first], far)})

        with NoFarRowsInMatmuls():
            check_gradients(op, tensors, function=on_far_rows)
        assert torch.equal(far, x)


@pytest.mark.gpu
@every_operation
def test_more_than_2_to_the_31_elements(op, device):
    """A block of rows, repeated: the grid passes 65,535 too. The first and the last block are checked."""
    rows, cols = 1000, 256
    block = op.inputs((rows, cols), torch.bfloat16, device)
    repeats = 2**31 // block[op.first].numel() + 12
    tall = {name: torch.cat([t] * repeats) if len(t) == rows else t for name, t in block.items()}
    if (ends := block.get("cumulative_lengths")) is not None:
        tall["cumulative_lengths"] = torch.cat([ends + rows * n for n in range(repeats)])
    assert tall[op.first].numel() > 2**31
    with poisoned():
        out = op.pick(op.function(**tall, **op.options))
    for part in (out[:rows], out[-rows:]) if out.ndim else [out / repeats]:  # A scalar is the rows' sum.
        assert_right(part, op.eager(block), op.eager(in_float64(block)))
    del tall, out, part
    torch.cuda.empty_cache()
