"""Every way that the row operations have of covering a matrix: by its size, its layout and what was broadcast."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lecture_code import kernels
from lecture_code.kernels import support
from lecture_code.kernels.parts import tiling
from tests.cards import CARDS, assume_card
from tests.promises import operations, row_operations
from tests.promises.checks import assert_same_bits, check_gradients, check_values, gradients
from tests.promises.operation import Operation
from tests.promises.test_layouts import misaligned, sliced, transposed
from tests.promises.test_other_cards import assert_compiles_and_fits

SOFTMAX = Operation(
    "softmax",
    kernels.softmax,
    kernels.softmax_reference,
    lambda draw, shape: {"x": draw(*shape, std=3.0)},
    [],
)
LOSS = row_operations.cross_entropy("cross_entropy", "mean", [], label_smoothing=0.1)
NORM = row_operations.layer_norm("layer_norm", [])
ADD_NORM = row_operations.layer_norm("add_layer_norm", [], residual=True, pick=lambda outs: outs[0] + outs[1])
ROW_SUM = operations.row_sum("row_sum", kernels.row_sum)
GELU = operations.bias_act("bias_act", kernels.bias_act, "gelu", operands=("bias",))
GATE = operations.mul_add_sigmoid("mul_add_sigmoid", lambda s: s[-1:], lambda s: s[-1:])


def plain(tensor):
    return tensor


# An operation, a shape and a layout, and the kernels that both passes launch on a card with 4 SMs.
WAYS = [
    (SOFTMAX, (5, 100), transposed, "softmax softmax_backward"),
    (SOFTMAX, (9, 4099), plain, "long_softmax long_softmax_backward"),
    (SOFTMAX, (3, 20001), plain, "span_stats long_softmax weigh_spans long_softmax_backward"),
    (SOFTMAX, (16, 4112), transposed, "span_stats long_softmax softmax_backward"),
    (LOSS, (9, 100), plain, "cross_entropy cross_entropy_backward"),
    (LOSS, (9, 4099), sliced, "cross_entropy reduce_losses cross_entropy_backward"),
    (LOSS, (3, 20001), plain, "span_stats cross_entropy cross_entropy_backward"),
    (LOSS, (37, 1100), transposed, "span_stats cross_entropy cross_entropy_backward"),
    (ADD_NORM, (9, 100), plain, "layer_norm two_way_norm_backward"),
    (NORM, (70, 100), transposed, "layer_norm layer_norm_backward add_partials"),
    (NORM, (140, 600), transposed, "layer_norm two_way_norm_backward add_partials"),
    (ADD_NORM, (9, 4099), sliced, "long_layer_norm two_way_norm_backward"),
    (NORM, (17, 4099), transposed, "long_layer_norm two_way_norm_backward"),
    (ROW_SUM, (3, 20001), misaligned, "long_rows"),
    (ROW_SUM, (2, 70001), sliced, "long_rows add_partials"),
    (ROW_SUM, (37, 100), transposed, "strided_rows"),
    (ROW_SUM, (37, 2100), transposed, "strided_rows add_partials"),
    (GELU, (9, 300), plain, "bias_act activation_backward"),
    (GELU, (150, 300), transposed, "bias_act activation_backward add_partials"),
    (GATE, (9, 300), plain, "mul_add_sigmoid mul_add_sigmoid_backward"),
    (GATE, (150, 300), sliced, "mul_add_sigmoid mul_add_sigmoid_backward add_partials"),
]
every_way = pytest.mark.parametrize(
    ("op", "shape", "layout", "launched"), WAYS, ids=[f"{w[0].id}-{w[1]}-{w[2].__name__}" for w in WAYS]
)


@pytest.fixture(autouse=True)
def small_card(monkeypatch):
    assume_card(monkeypatch, sms=4)


def inputs(op, shape, layout, device, dtype=torch.bfloat16):
    tensors = op.inputs(shape, dtype, device)
    return tensors | {op.first: layout(tensors[op.first])}


def both_passes(op, tensors):
    return gradients(op, tensors, torch.ones(op.eager(tensors).shape, dtype=tensors[op.first].dtype))


@every_way
def test_values_and_gradients(op, shape, layout, launched, device):
    check_gradients(op, inputs(op, shape, layout, device))


@every_way
def test_it_launches_these_kernels_on_the_tensor_itself(op, shape, layout, launched):
    tensors = inputs(op, shape, layout, "cpu")
    with mock.patch.object(support, "interpret") as launches:
        both_passes(op, tensors)
    calls = [call.args for call in launches.call_args_list]
    assert [kernel.__name__.removesuffix("_kernel") for kernel, *_ in calls] == launched.split()
    read = [getattr(argument, "ptr", argument) for argument in calls[0]]
    assert tensors[op.first].data_ptr() in [each.data_ptr() for each in read if torch.is_tensor(each)]


@pytest.mark.parametrize("arch", ["sm_75", "sm_120", "gfx942"])
def test_the_kernels_for_long_and_strided_rows_compile_and_fit(arch):
    """tests/promises compiles the others."""
    ways = [way for way in WAYS if {"span_stats", "strided_rows", "long_layer_norm"} & set(way[3].split())]
    assert_compiles_and_fits(
        lambda: [both_passes(op, inputs(op, *way, "cpu", torch.float16)) for op, *way, _ in ways], arch
    )


@pytest.mark.parametrize("op", [SOFTMAX, LOSS, ROW_SUM, NORM], ids=lambda op: op.id)
def test_nan_and_infinity_pass_through_long_rows(op, device):
    for value in torch.nan, torch.inf, -torch.inf:
        tensors = op.inputs((3, 20001), torch.bfloat16, device)
        x = tensors[op.first]
        x[0, :5000], x[1, 0], x[2, -1] = -torch.inf, value, value
        check_values(op, tensors)


def test_long_rows_keep_their_variance_beside_a_large_mean(device):
    tensors = NORM.inputs((5, 9001), torch.float32, device)
    check_values(NORM, tensors | {"x": tensors["x"] + 3000})
    constant = torch.tensor([[0.1], [1000.1], [-7.3]], device=device).repeat(1, 9001)
    assert not kernels.layer_norm(constant, tensors["weight"], None, eps=1e-12).any()


def test_an_infinite_scale_does_not_reach_the_padding(device):
    x = torch.tensor([[1.0, 2.0, 3.0], [-1.0, -2.0, -3.0], [0.0, 1.0, 2.0]], device=device)
    assert_same_bits(kernels.row_sum(x, scale=torch.inf), kernels.row_sum_reference(x, scale=torch.inf))


@pytest.mark.parametrize(("shape", "layout"), [((3, 20001), plain), ((37, 1100), transposed)])
def test_a_nan_in_an_ignored_row_goes_nowhere(shape, layout, device):
    tensors, one = inputs(LOSS, shape, layout, device), torch.ones((), device=device, dtype=torch.bfloat16)
    tensors["target"][1] = -100
    expected = gradients(LOSS, tensors, one)
    tensors["logits"][1] = torch.nan
    assert_same_bits(gradients(LOSS, tensors, one), expected)


@settings(max_examples=25)
@given(
    shape=st.lists(st.sampled_from([0, 1, 2, 5, 33]), max_size=2),
    cols=st.sampled_from([1, 7, 300]),
    data=st.data(),
)
def test_any_broadcast_gets_its_gradient(shape, cols, data, device):
    def broadcast_shape():
        kept = [size if data.draw(st.booleans()) else 1 for size in (*shape, cols)]
        return kept[data.draw(st.integers(0, len(kept))) :]

    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(broadcast_shape(), generator=generator).to(device) for name in "xwb"}
    # Small sums may cancel, so that eager's error is no yardstick.
    grad_out = torch.randn(GATE.eager(tensors).shape, generator=generator).to(device)
    found, expected = (gradients(function, tensors, grad_out) for function in (GATE, GATE.eager))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("op", [SOFTMAX, LOSS, ADD_NORM, ROW_SUM, GELU, GATE], ids=lambda op: op.id)
@settings(max_examples=40)
@given(
    rows=st.integers(0, 17).flatmap(lambda bits: st.integers(0, 2**bits)),
    cols=st.integers(0, 15).flatmap(lambda bits: st.integers(1, 2**bits)),
    by_columns=st.booleans(),
    arch=st.sampled_from(list(CARDS)),
)
def test_any_shape_gets_tiles_that_a_card_can_launch(op, rows, cols, by_columns, arch):
    rows = min(rows, 2**24 // cols)

    def draw(*size, std=1.0):
        return torch.empty(size[::-1]).T if by_columns and len(size) == 2 else torch.empty(size)

    with (
        mock.patch.object(support, "interpret") as launches,
        mock.patch.object(tiling, "ASSUMED_CARD", CARDS[arch]),
    ):
        tensors = op.arguments(draw, (rows, cols))
        out = op(
            {name: tensor.requires_grad_(tensor.is_floating_point()) for name, tensor in tensors.items()}
        )
        out.backward(torch.empty_like(out))
    for call in launches.call_args_list:
        sides = [size for name, size in call.kwargs.items() if name.startswith(("BLOCK", "TALL"))]
        assert all(size > 0 and size & (size - 1) == 0 for size in (*sides, call.kwargs["num_warps"]))
        assert call.kwargs["num_warps"] * (32 if CARDS[arch].arch else 64) <= 1024
        assert call.kwargs.get("BLOCK_ROWS", 1) * call.kwargs.get("BLOCK_COLS", 1) <= 32768


@pytest.mark.parametrize("op", [GELU, GATE], ids=lambda op: op.id)
def test_the_tiles_that_a_user_gets_sum_tall_columns_accurately(op, device, monkeypatch):
    monkeypatch.undo()
    check_gradients(op, op.inputs((4000, 19), torch.float32, device))
