"""`swiglu` in transformers' MLP, and on the halves of one tensor."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from lecture_code import kernels
from lecture_code.kernels import support
from tests.cards import assume_card
from tests.promises import llama_operations
from tests.promises.checks import check_gradients, gradients
from tests.promises.operation import Operation
from tests.promises.operations import DTYPES, every_dtype
from tests.promises.test_other_cards import assert_compiles_and_fits

SWIGLU = llama_operations.swiglu("swiglu", [])
HALVES = Operation(
    "halves",
    lambda x: kernels.swiglu(*x.chunk(2, -1)),
    lambda x: kernels.swiglu_reference(*x.chunk(2, -1)),
    lambda draw, shape: {"x": draw(*shape[:-1], 2 * shape[-1], std=3.0)},
    [],
)


def test_in_transformers_mlp(device):
    mlp = LlamaMLP(LlamaConfig(hidden_size=32, intermediate_size=88, num_attention_heads=2)).to(device)
    x = torch.randn(2, 5, 32, device=device, requires_grad=True)
    ours, theirs = mlp.down_proj(kernels.swiglu(mlp.gate_proj(x), mlp.up_proj(x))), mlp(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), [x, *mlp.parameters()]) for out in (ours, theirs))
    )


@settings(max_examples=20)
@given(leading=st.lists(st.integers(0, 9), max_size=3), cols=st.integers(1, 300))
def test_halves_of_any_shape(leading, cols, device):
    with pytest.MonkeyPatch.context() as monkeypatch:
        assume_card(monkeypatch, sms=4)
        check_gradients(HALVES, HALVES.inputs((*leading, cols), torch.bfloat16, device))


def test_both_passes_read_the_halves_where_they_lie():
    gate, up = torch.randn(2, 5, 96, requires_grad=True).chunk(2, -1)
    with mock.patch.object(support, "interpret") as launches:
        kernels.swiglu(gate, up).sum().backward()
    read = [
        [each.ptr.data_ptr() for each in call.args if hasattr(each, "ptr")]
        for call in launches.call_args_list
    ]
    assert len(read) == 2 and all({gate.data_ptr(), up.data_ptr()} <= set(each) for each in read)


@every_dtype
@pytest.mark.parametrize("up_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (5, 33)], ids=str)
def test_mixed_dtypes_and_scalars(dtype, up_dtype, shape, device):
    tensors = SWIGLU.inputs(shape, dtype, device)
    check_gradients(SWIGLU, tensors | {"up": tensors["up"].to(up_dtype)})


def test_one_tensor_as_both(device):
    x = torch.randn(4, 9, device=device)
    ours, theirs = (
        gradients(lambda t, f=f: f(t["x"], t["x"]), {"x": x}, x)
        for f in (kernels.swiglu, kernels.swiglu_reference)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("wanted", ["gate", "up"])
def test_one_gradient_alone_compiles(wanted):
    tensors = SWIGLU.inputs((9, 64), torch.bfloat16, "cpu")
    assert_compiles_and_fits(lambda: gradients(SWIGLU, tensors, tensors["up"], [wanted]), "sm_90")
