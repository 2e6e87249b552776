"""The activations by name: transformers' own, over their whole range, and on every card."""

import runpy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.activations import ACT2FN

from lecture_code import cuda, export, kernels
from tests.cards import CARDS
from tests.promises import operations
from tests.promises.checks import check_gradients, gradients
from tests.promises.test_other_cards import assert_compiles_and_fits, launch_once

IN_TRANSFORMERS = {"silu": "silu", "gelu_exact": "gelu", "gelu": "gelu_pytorch_tanh"}
smooth_activations = pytest.mark.parametrize("activation", ["silu", "gelu_exact"])


@pytest.mark.parametrize("activation", IN_TRANSFORMERS)
@pytest.mark.parametrize("version", ["package", "short"])
def test_an_activation_and_its_slope_are_transformers(activation, version, device, tmp_path):
    function = kernels.bias_act
    if version == "short":
        (path := tmp_path / "short.py").write_text(export.simple_source("bias_act"), encoding="utf-8")
        function = runpy.run_path(str(path))["bias_act"]
    x = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([0, 1e-30, -90, 90, -1e4, 1e4])]).to(device)
    ours = gradients(lambda t: function(t["x"], activation=activation), {"x": x}, torch.ones_like(x))
    module, exact = ACT2FN[IN_TRANSFORMERS[activation]], x.double()
    theirs = gradients(lambda t: module(t["x"]), {"x": exact}, torch.ones_like(exact))
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=2e-6, check_dtype=False)


@smooth_activations
@settings(max_examples=6)
@given(leading=st.lists(st.integers(0, 9), max_size=2), cols=st.integers(1, 150))
def test_a_layer_of_any_shape(activation, leading, cols, device):
    op = operations.linear("linear", activation, outputs=21)
    check_gradients(op, op.inputs((*leading, cols), torch.float16, device))


@smooth_activations
def test_the_cuda_version_refuses_what_it_lacks(activation, device):
    with pytest.raises(ValueError, match=rf"activation must be .* in CUDA C\+\+, got '{activation}'"):
        cuda.bias_act(torch.ones(2, 3, device=device), activation=activation)


@smooth_activations
@pytest.mark.parametrize("arch", CARDS)
def test_it_compiles_and_fits(activation, arch):
    op = operations.bias_act("bias_act", kernels.bias_act, activation)
    assert_compiles_and_fits(lambda: launch_once(op, (70, 256), torch.float16), arch)
