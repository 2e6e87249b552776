"""The RMS norms against transformers' module, and every way that they have of covering a matrix."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import functional_call
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from lecture_code import kernels
from lecture_code.kernels import support
from lecture_code.kernels.parts import tiling
from lecture_code.kernels.parts.tiling.rows import frozen_norm_tiles
from tests.cards import assume_card
from tests.promises import llama_operations
from tests.promises.checks import assert_same_bits, check_gradients, check_values, gradients
from tests.promises.operations import DTYPES, every_dtype
from tests.promises.test_derivatives import SHAPE, check_derivatives, every_mode
from tests.promises.test_layouts import sliced, transposed
from tests.promises.test_other_cards import assert_compiles_and_fits

NORM = llama_operations.rms_norm("rms_norm", [])
ADD_NORM = llama_operations.rms_norm("add_rms_norm", [], residual=True, pick=lambda outs: outs[0] * outs[1])
plain = torch.Tensor.contiguous


@every_dtype
@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_it_is_transformers_module_in_any_dtypes(dtype, weight_dtype, autocast, device):
    tensors = NORM.inputs((2, 5, 3, 64), dtype, device)  # Qwen3's heads.
    tensors["weight"] = tensors["weight"].to(weight_dtype)

    def context():
        return torch.autocast(device.type, torch.bfloat16, enabled=autocast)

    with context():
        theirs = functional_call(LlamaRMSNorm(64, eps=0.01), {"weight": tensors["weight"]}, tensors["x"])
        assert_same_bits(NORM.eager(tensors), theirs)
    check_gradients(NORM, tensors, forward_context=context)


def test_a_float32_residual_beside_a_16_bit_x(device):
    tensors = ADD_NORM.inputs((7, 96), torch.bfloat16, device)
    tensors["residual"] = tensors["residual"].float()
    assert_same_bits(kernels.add_rms_norm(**tensors)[1], tensors["x"] + tensors["residual"])
    check_gradients(ADD_NORM, tensors)


def test_only_the_sum_is_used(device):
    x, residual, weight = (
        t.requires_grad_() for t in ADD_NORM.inputs((3, 8), torch.float32, device).values()
    )
    kernels.add_rms_norm(x, residual, weight)[1].sum().backward()
    assert_same_bits((x.grad, residual.grad), (torch.ones_like(x),) * 2)
    assert weight.grad is None


@every_mode
def test_higher_derivatives_through_both_results(mode, device):
    check_derivatives(mode, ADD_NORM, ADD_NORM.inputs(SHAPE, torch.float32, device))


@pytest.mark.parametrize("eps", [0.0, 1e-6])
def test_rows_of_zeros_and_of_extremes(eps, device):
    x = torch.tensor([[0.0], [6e4], [6e-8], [-1.0]], device=device).half().repeat(1, 19)
    weight = torch.ones_like(x[0])
    torch.testing.assert_close(
        kernels.rms_norm(x, weight, eps), kernels.rms_norm_reference(x, weight, eps), equal_nan=True
    )


# A shape and a layout, and the kernels that both passes launch on a card with 4 SMs: trained, and then frozen.
WAYS = [
    ((9, 100), plain, "rms_norm two_way_rms_backward", "rms_norm rms_norm_backward"),
    ((301, 128), plain, "rms_norm rms_norm_backward add_partials", "rms_norm rms_norm_backward"),
    ((70, 100), transposed, "rms_norm rms_norm_backward add_partials", "rms_norm rms_norm_backward"),
    ((140, 600), transposed, "rms_norm two_way_rms_backward add_partials", "rms_norm two_way_rms_backward"),
    ((9, 4099), sliced, "long_rms_norm two_way_rms_backward", "long_rms_norm two_way_rms_backward"),
    ((17, 4099), transposed, "long_rms_norm two_way_rms_backward", "long_rms_norm two_way_rms_backward"),
    ((3, 32768), plain, "rms_norm two_way_rms_backward", "rms_norm two_way_rms_backward"),
]


def laid_out(op, shape, layout, device):
    tensors = op.inputs(shape, torch.bfloat16, device)
    return tensors | {"x": layout(tensors["x"])}


@pytest.mark.parametrize(("shape", "layout", "trained", "frozen"), WAYS, ids=[str(way[0]) for way in WAYS])
def test_each_way_with_a_trained_and_a_frozen_weight(shape, layout, trained, frozen, device, monkeypatch):
    assume_card(monkeypatch, sms=4)
    for wanted, launched in (None, trained), (["x"], frozen):
        for op in NORM, ADD_NORM:
            check_gradients(op, laid_out(op, shape, layout, device), wanted=wanted)
        with mock.patch.object(support, "interpret") as launches:
            gradients(NORM, laid_out(NORM, shape, layout, "cpu"), torch.ones(shape).bfloat16(), wanted)
        calls = [call.args for call in launches.call_args_list]
        assert [kernel.__name__.removesuffix("_kernel") for kernel, *_ in calls] == launched.split()
        _kernel, _grid, _grad_x, partials, *_ = calls[1]
        assert (partials is None) == (wanted is not None)


@pytest.mark.parametrize("arch", ["sm_75", "gfx942"])
def test_the_kernels_for_frozen_weights_and_long_rows_compile_and_fit(arch, monkeypatch):
    assume_card(monkeypatch, sms=4)

    def launching():
        for shape, layout in ((301, 128), plain), ((9, 4099), sliced), ((1, 1), plain):
            gradients(ADD_NORM, laid_out(ADD_NORM, shape, layout, "cpu"), torch.ones(shape).bfloat16(), ["x"])

    assert_compiles_and_fits(launching, arch)


@settings(max_examples=100)
@given(
    rows=st.integers(0, 15).flatmap(lambda bits: st.integers(1, 2**bits)),
    cols=st.integers(0, 15).flatmap(lambda bits: st.integers(1, 2**bits)),
    by_columns=st.booleans(),
)
def test_a_frozen_weights_tiles_cover_every_row(rows, cols, by_columns):
    x = torch.empty(cols, rows, device="meta").T if by_columns else torch.empty(rows, cols, device="meta")
    with mock.patch.object(tiling, "ASSUMED_CARD", tiling.H100):
        tile, walks = frozen_norm_tiles(x)
    assert (tile.down - 1) * tile.rows < rows <= tile.down * tile.rows
    assert walks or tile.cols >= cols


@settings(max_examples=20)
@given(
    leading=st.lists(st.integers(0, 12), max_size=3),
    cols=st.integers(2, 200),
    layout=st.sampled_from([plain, sliced, transposed]),
    wanted=st.sampled_from([None, ["x"], ["residual"]]),
)
def test_any_shape_with_a_cards_tiles(leading, cols, layout, wanted, device):
    with pytest.MonkeyPatch.context() as monkeypatch:
        assume_card(monkeypatch, sms=4)
        tensors = laid_out(ADD_NORM, (*leading, cols), layout, device)
        check_values(ADD_NORM, tensors)
        check_gradients(ADD_NORM, tensors, wanted=wanted)
