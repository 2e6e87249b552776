"""Attention with grouped heads, a scale, padding and a sliding window."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from lecture_code import kernels, lab
from lecture_code.kernels.parts import dispatch
from lecture_code.kernels.parts.tiling import attention as tiling_attention
from tests.cards import assume_card
from tests.kernels.test_attention import dense, draw
from tests.promises.checks import assert_same_bits, check_gradients, gradients, upstream_gradient
from tests.promises.operations import every_dtype


@pytest.fixture(autouse=True)
def gpu_tiles(monkeypatch):
    assume_card(monkeypatch, sms=1)


def grouped(batch, heads, kv_heads, queries, keys, head_dim, device, dtype=torch.float16):
    tensors = draw((batch, heads), queries, keys, head_dim, device, dtype)
    return {name: x if name == "q" else x[:, :kv_heads] for name, x in tensors.items()}


def tokens(keys, *spans, device):
    """A row for each (begin, end)."""
    key = torch.arange(keys, device=device)
    return torch.stack([(key >= begin) & (key < end) for begin, end in spans])


@pytest.mark.parametrize("window", [None, 1, 3])
@pytest.mark.parametrize("queries", [2, 9])
def test_the_reference_is_pytorchs_under_the_mask_of_transformers(queries, window):
    from transformers import masking_utils as masking

    q, k, v = grouped(3, 6, 2, queries, 9, 8, "cpu", torch.float64).values()
    key_mask = tokens(9, (4, 9), (0, 5), (0, 0), device="cpu")
    rule = masking.sliding_window_causal_mask_function(window) if window else masking.causal_mask_function
    seen = rule(0, 0, torch.arange(9 - queries, 9)[:, None], torch.arange(9)) & key_mask[:, None, None]
    torch.testing.assert_close(
        kernels.attention_reference(q, k, v, causal=True, scale=0.3, key_mask=key_mask.long(), window=window),
        F.scaled_dot_product_attention(q, k, v, seen, scale=0.3, enable_gqa=True),
    )


@pytest.mark.parametrize(
    ("queries", "keys", "head_dim", "sms"),
    [(70, 70, 40, 1), (70, 75, 128, 1), (3, 70, 16, 1), (1, 1030, 16, 24), (70, 1030, 16, 48)],
    ids=["plain", "tma", "few", "decoding", "split"],
)
def test_grouped_heads_and_a_scale_in_every_kernel(queries, keys, head_dim, sms, device, monkeypatch):
    assume_card(monkeypatch, sms=sms)
    check_gradients(dense(causal=True, scale=0.11), grouped(2, 6, 2, queries, keys, head_dim, device))


@pytest.mark.parametrize("keys", [70, 1100], ids=["whole", "split"])
@pytest.mark.parametrize("window", [None, 50])
def test_a_step_of_decoding_with_grouped_heads_and_padding(keys, window, device, monkeypatch):
    assume_card(monkeypatch, sms=18)
    key_mask = tokens(keys, (0, keys), (keys - 30, keys), (0, 0), device=device)
    tensors = grouped(3, 4, 2, 1, keys, 16, device) | {"key_mask": key_mask}
    check_gradients(dense(causal=True, window=window), tensors)


def test_a_step_of_decoding_reads_a_groups_keys_once():
    q, k, v = grouped(1, 8, 2, 1, 512, 16, "cpu").values()
    assert lab.watch(kernels.attention, q, k, v).moved() < 1.1 * (k.nbytes + v.nbytes)


@pytest.mark.parametrize("scale", [1, 1e-3, 1e-40, 0, -0.25, 4.0])
def test_any_scale(scale, device):
    check_gradients(dense(causal=True, scale=scale), draw((1, 1), 70, 70, 16, device, torch.float32))


def test_a_large_scale_on_large_scores(device):
    q, k, v = draw((1, 1), 20, 70, 16, device, torch.float32).values()
    best = (q @ k.mT).argmax(-1).flatten()
    torch.testing.assert_close(kernels.attention(3e5 * q, k, v, scale=30.0), v[:, :, best])


@every_dtype
@pytest.mark.parametrize("causal", [False, True])
def test_padding_on_either_side_or_everywhere(causal, dtype, device):
    key_mask = tokens(150, (70, 150), (0, 30), (64, 128), (0, 0), (0, 150), device=device)
    check_gradients(
        dense(causal=causal), grouped(5, 2, 1, 150, 150, 16, device, dtype) | {"key_mask": key_mask}
    )


@settings(max_examples=25)
@given(
    queries=st.integers(1, 150), cached=st.integers(0, 300), window=st.none() | st.integers(1, 200),
    span=st.none() | st.tuples(st.integers(0, 300), st.integers(0, 450)), hole=st.integers(0, 600),
    splits=st.sampled_from([1, 1, 2, 5]),
)  # fmt: skip
@example(queries=9, cached=400, window=100, span=(50, 450), hole=330, splits=5)  # Splits before the window.
def test_any_mask(queries, cached, window, span, hole, splits, device):
    tensors = draw((1, 1), queries, keys := queries + cached, 16, device)
    if span:
        tensors["key_mask"] = tokens(keys, span, device=device) & (torch.arange(keys, device=device) != hole)
    seen = tensors.get("key_mask", torch.ones(keys)).flatten().cumsum(0)
    seen = seen - F.pad(seen, (window or keys, 0))[:keys]
    assume(seen[cached:].max() != 1)  # The next test has that.
    with mock.patch.object(tiling_attention, "key_splits", lambda *_: splits):
        dispatch.forget_plans()
        check_gradients(dense(causal=True, window=window), tensors)


def test_a_query_that_sees_one_key_gets_its_value(device):
    """The gradient of the scores is then 0, but for the rounding of a difference."""
    tensors = draw((1, 2), 70, 70, 16, device, torch.float32)
    grad_out, zeros = tensors["q"].flip(2), torch.zeros_like(tensors["q"])
    torch.testing.assert_close(
        gradients(dense(causal=True, window=1), tensors, grad_out),
        {"output": tensors["v"], "q": zeros, "k": zeros, "v": grad_out},
    )


def test_padding_has_no_say_however_large_it_is(device):
    tensors = draw((1, 2), 100, 100, 16, device) | {"key_mask": tokens(100, (30, 90), device=device)}
    loud = tensors | {name: tensors[name].where(tensors["key_mask"][0, :, None], 3e3) for name in "kv"}
    op = dense(causal=True)
    grad_out = upstream_gradient(op, tensors)
    assert_same_bits(gradients(op, loud, grad_out), gradients(op, tensors, grad_out))


@pytest.mark.parametrize("leading", [(), (2,), (2, 3, 2)], ids=str)
def test_other_leading_dimensions_and_a_strided_mask_of_integers(leading, device):
    tensors = draw(leading, 5, 20, 16, device)
    key_mask = torch.randint(3, (*leading[:-1], 40), generator=torch.Generator().manual_seed(0)).to(device)
    check_gradients(dense(), tensors | {"key_mask": key_mask[..., ::2]})


@pytest.mark.parametrize("axis", range(3), ids=["batch", "queries", "keys"])
def test_empty(axis, device):
    batch, queries, keys = (0 if place == axis else 3 for place in range(3))
    key_mask = torch.ones(batch, keys, dtype=torch.bool, device=device)
    check_gradients(dense(), grouped(batch, 4, 2, queries, keys, 16, device) | {"key_mask": key_mask})


def test_dropout_draws_the_same_mask_with_and_without_padding(device):
    tensors, found = grouped(1, 2, 1, 70, 150, 16, device, torch.float32), []
    grad_out = upstream_gradient(dense(), tensors)
    for given_tensors in (
        tensors | {"key_mask": tokens(150, (0, 100), device=device)},
        tensors | {name: tensors[name][:, :, :100] for name in "kv"},
    ):
        torch.manual_seed(0)
        grads = gradients(dense(dropout_p=0.3), given_tensors, grad_out)
        found.append({name: x[:, :, :100] for name, x in grads.items()})
    torch.testing.assert_close(*found)


def test_what_is_hidden_is_not_read():
    q, k, v = draw((1, 1), 640, 640, 16, "cpu").values()
    whole, windowed, padded = (
        lab.watch(
            lambda *qkv, options=options: kernels.attention(*qkv, causal=True, **options), q, k, v
        ).moved()
        for options in ({}, {"window": 64}, {"key_mask": tokens(640, (500, 640), device="cpu")})
    )
    assert windowed < 0.5 * whole and padded < 0.5 * whole


def test_under_torch_compile(device):
    tensors = grouped(2, 4, 2, 20, 20, 16, device) | {"key_mask": tokens(20, (5, 20), (0, 9), device=device)}
    op = dense(causal=True, window=7, scale=0.5)
    check_gradients(op, tensors, function=torch.compile(lambda given: op(given), fullgraph=True))


def test_a_plan_reads_each_calls_mask_and_adds_up_the_groups(device):
    op = dense(causal=True)
    for begin in 0, 7, 15:
        tensors = grouped(1, 4, 2, 20, 20, 16, device) | {"key_mask": tokens(20, (begin, 20), device=device)}
        grad_out = upstream_gradient(op, tensors)
        found, expected = gradients(op, tensors, grad_out), gradients(op.eager, tensors, grad_out)
        torch.testing.assert_close(found, expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"window": 4}, ValueError, "needs causal=True"),
        ({"window": 0, "causal": True}, ValueError, "window must be at least 1"),
        ({"window": (4, 0), "causal": True}, TypeError, "window must be an integer"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a Python number"),
        ({"key_mask": torch.zeros(2, 5)}, TypeError, "key_mask must hold booleans or integers"),
        ({"key_mask": [[1] * 5] * 2}, TypeError, "key_mask must be a dense tensor"),
        ({"key_mask": torch.ones(2, 1, 5, 5).bool()}, ValueError, r"key_mask must have shape \[2, 5\]"),
        ({"key_mask": torch.ones(2, 5, device="meta").bool()}, ValueError, "key_mask must be on cpu"),
        (dict.fromkeys("kv", torch.ones(2, 4, 5, 8)), ValueError, "divides q's 6, got 4"),
        (dict.fromkeys("kv", torch.ones(2, 0, 5, 8)), ValueError, "divides q's 6, got 0"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        kernels.attention(**dict.fromkeys("qkv", torch.ones(2, 6, 5, 8)) | options)
