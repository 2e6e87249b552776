"""The promises, for attention's Gluon kernels. The suite's own entries are too small to reach them."""

from unittest import mock

import pytest
import torch

from tests.kernels.test_attention import causal_or_not, check_huge_scores, dense, draw
from tests.kernels.test_hopper_attention import ATTENTION, gluon_at_any_size, on_the_card
from tests.promises import test_launching, test_layouts, test_numbers, test_tracing
from tests.promises.attention_operations import attention
from tests.promises.checks import (
    assert_right,
    check_gradients,
    gradients,
    in_float64,
    poisoned,
    upstream_gradient,
)
from tests.promises.operations import each

SHAPES = [(140, 64), (70, 120)]
ENTRIES = [attention("full", SHAPES), attention("causal", SHAPES[::-1], cached=67)]
NEEDS_THE_CARD = [pytest.mark.gpu, on_the_card]
every_entry = each(ENTRIES)


@pytest.fixture
def device(monkeypatch):
    return gluon_at_any_size(monkeypatch)


@pytest.fixture(autouse=True)
def reached():
    with mock.patch.object(ATTENTION, "hopper_forward_", wraps=ATTENTION.hopper_forward_) as launcher:
        yield
    assert launcher.called


@every_entry
@pytest.mark.parametrize(
    "promise",
    [
        test_numbers.test_nan_and_infinity_pass_through,
        test_numbers.test_large_values_do_not_overflow,
        test_numbers.test_no_two_gradients_share_memory,
        test_numbers.test_each_gradient_by_itself,
        test_launching.test_under_torch_compile,
        pytest.param(test_launching.test_pytorch_does_none_of_the_arithmetic, marks=NEEDS_THE_CARD),
        pytest.param(test_launching.test_in_a_cuda_graph, marks=NEEDS_THE_CARD),
        pytest.param(test_launching.test_on_the_current_stream_without_waiting, marks=NEEDS_THE_CARD),
    ],
    ids=lambda promise: promise.__name__.removeprefix("test_"),
)
def test_the_suite(op, promise, device):
    promise(op, device)


@every_entry
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16], ids=["float32", "mixed"])
def test_autocast(op, x_dtype, device):
    test_numbers.test_autocast(op, x_dtype, device)


@every_entry
@pytest.mark.parametrize(
    "layout", [test_tracing.transposed, test_tracing.misaligned, test_tracing.negated, test_layouts.permuted]
)
def test_any_layout_may_come_back_from_a_hook_or_as_the_gradient(op, layout, device):
    """Other kernels then take the backward pass, with this one's log-sum-exp."""
    tensors = op.inputs((2, 2, *op.shapes[0]), torch.bfloat16, device)
    grad_out = upstream_gradient(op, tensors)

    def hooked(leaves):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, layout):
            return op(leaves)

    check_gradients(op, tensors, grad_out, function=hooked)
    check_gradients(op, tensors, layout(grad_out))


@every_entry
def test_the_gradient_of_a_sum(op, device):
    tensors = op.inputs(op.shapes[0], torch.bfloat16, device)
    check_gradients(op, tensors, torch.ones((), device=device, dtype=torch.bfloat16).expand_as(tensors["q"]))


@pytest.mark.parametrize(("size", "dtype"), [(2**10, torch.float16), (2**14, torch.bfloat16)], ids=str)
def test_huge_scores_pick_one_key_in_both_passes(size, dtype, device):
    check_huge_scores(200, size, dtype, device)


@every_entry
def test_offsets_past_2_to_the_31(op, device):
    """Three sequences, 2³⁰ + 16 elements apart."""
    tensors = op.inputs((3, 1, *op.shapes[0]), torch.bfloat16, device)
    memory, start = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=device), 0
    for name, x in tensors.items():
        tensors[name] = memory.as_strided(x.shape, (2**30 + 16, *x.stride()[1:]), start).copy_(x)
        start += x[0].numel()
    check_gradients(op, tensors)


@pytest.mark.gpu
@on_the_card
@pytest.mark.parametrize(("queries", "keys"), [(66_000, 70), (70, 66_000)])
def test_more_than_65535_rows(queries, keys, device):
    check_gradients(dense(), draw((1, 2), queries, keys, 64, device))


@pytest.mark.gpu
@on_the_card
@causal_or_not
def test_more_than_2_to_the_31_elements(causal, device):
    """Two sequences, repeated: their number passes 65,535 too. The first and the last two are checked."""
    op, block = dense(causal=causal), draw((2, 1), 256, 256, 64, device, torch.bfloat16)
    grad_out, repeats = upstream_gradient(op, block), 2**16 + 3
    tall = {name: x.repeat(repeats, 1, 1, 1) for name, x in block.items()}
    assert tall["q"].numel() > 2**31
    with poisoned():
        found = gradients(op, tall, grad_out.repeat(repeats, 1, 1, 1))
    eager, exact = (
        gradients(op.eager, block, grad_out),
        gradients(op.eager, in_float64(block), grad_out.double()),
    )
    for name in eager:
        assert_right(found[name][:2], eager[name], exact[name], name)
        assert_right(found[name][-2:], eager[name], exact[name], name)
    del tall, found
    torch.cuda.empty_cache()
