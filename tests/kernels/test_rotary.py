"""`rotary` against transformers' function, on the layouts that a model gives it."""

import dataclasses
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from lecture_code import kernels
from lecture_code.kernels import support
from tests.cards import assume_card
from tests.promises import llama_operations
from tests.promises.checks import check_gradients, check_values
from tests.promises.operations import every_dtype
from tests.promises.test_other_cards import assert_compiles_and_fits

ROTARY = dataclasses.replace(llama_operations.rotary("rotary", []), reference=apply_rotary_pos_emb)


def from_a_joined_projection(batch, q_heads, k_heads, length, head_dim, dtype, device):
    qkv = torch.randn(batch, length, q_heads + 2 * k_heads, head_dim, device=device).to(dtype)
    q, k, _ = qkv.transpose(1, 2).split([q_heads, k_heads, k_heads], dim=1)
    return {"q": q, "k": k}


@every_dtype
@pytest.mark.parametrize("table_batch", [1, 2])
@pytest.mark.parametrize("float32_tables", [False, True])
def test_with_transformers_tables(dtype, table_batch, float32_tables, device):
    tensors = from_a_joined_projection(2, 9, 3, 11, 64, dtype, device)
    embedding = LlamaRotaryEmbedding(LlamaConfig(hidden_size=576, num_attention_heads=9)).to(device)
    positions = torch.randint(8192, (table_batch, 11), device=device)
    cos, sin = embedding(tensors["q"].float() if float32_tables else tensors["q"], positions)
    check_gradients(ROTARY, tensors | {"cos": cos, "sin": sin}, wanted=["q", "k"])


@settings(max_examples=25)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(0, 14), st.integers(0, 5), st.integers(1, 20)),
    head_dim=st.sampled_from([2, 6, 64, 80, 128]),
    shared=st.booleans(),
    contiguous=st.sets(st.sampled_from(["q", "k"])),
)
def test_any_heads_and_lengths(sizes, head_dim, shared, contiguous, device):
    tensors = from_a_joined_projection(*sizes, head_dim, torch.bfloat16, device)
    tensors |= {name: tensors[name].contiguous() for name in contiguous}
    cos, sin = torch.randn(2, 1 if shared else sizes[0], sizes[3], head_dim, device=device).bfloat16()
    with pytest.MonkeyPatch.context() as monkeypatch:
        assume_card(monkeypatch, sms=4)
        check_gradients(ROTARY, tensors | {"cos": cos, "sin": sin})


def test_the_widest_head(device):
    check_values(ROTARY, ROTARY.inputs((2, 2048), torch.float16, device))


def test_each_pass_is_one_launch_and_copies_nothing():
    """The gradients lie as the projections' outputs do, so that their way back through the views is free."""
    q, k = (torch.randn(2, 5, heads, 16, requires_grad=True).transpose(1, 2) for heads in (4, 2))
    with mock.patch.object(support, "interpret") as launches:
        outs = kernels.rotary(q, k, *torch.randn(2, 1, 5, 16))
        grads = torch.autograd.grad(outs, (q, k), upstream := [torch.ones(out.shape) for out in outs])
    for call, read in zip(launches.call_args_list, [(q, k), upstream], strict=True):
        assert [each.ptr.data_ptr() for each in call.args[4:6]] == [tensor.data_ptr() for tensor in read]
    assert all(tensor.transpose(1, 2).is_contiguous() for tensor in (*outs, *grads))


def test_fixed_tables_keep_neither_q_nor_k_and_a_frozen_k_stays_frozen(device):
    tensors, saved = ROTARY.inputs((2, 8), torch.float32, device), []
    tensors["q"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        q, k = kernels.rotary(**tensors)
    assert saved == [tensors["cos"].shape] * 2
    assert q.requires_grad and not k.requires_grad


def test_the_results_may_be_changed_in_place(device):
    def scaled(function):
        return lambda **tensors: [out.mul_(0.5) for out in function(**tensors)]

    op = dataclasses.replace(ROTARY, function=scaled(kernels.rotary), reference=scaled(apply_rotary_pos_emb))
    check_gradients(op, op.inputs((2, 8), torch.float32, device))


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 2), (1, 32, 8, 1, 128)], ids=str)
def test_one_token_compiles(sizes):
    """Triton makes a constant of an argument that is 1, which the interpreter does not."""
    tensors = from_a_joined_projection(*sizes, torch.bfloat16, "cpu")
    cos, sin = torch.ones(2, 1, 1, sizes[-1])
    assert_compiles_and_fits(lambda: kernels.rotary(**tensors, cos=cos, sin=sin), "sm_90")
