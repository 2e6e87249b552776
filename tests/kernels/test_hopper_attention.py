"""Attention's Gluon kernels. Their values are checked on a Hopper card, or else on a model of one."""

import inspect
import math
import re
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lecture_code import export, hardware, kernels
from lecture_code.cuda.tensor_cores import runs_hopper
from lecture_code.kernels import support
from lecture_code.kernels.parts import (
    dispatch,
    hopper_attention,
    hopper_attention_backward,
    hopper_pipeline,
    tiling,
)
from lecture_code.kernels.parts.tiling import hopper as tiling_hopper
from lecture_code.lab.accuracy import assert_matches
from lecture_code.lab.internals import compile_triton
from tests import gluon_model, sass
from tests.kernels.test_attention import causal_or_not, dense, draw, kernel_names, launches_of, train_once
from tests.promises.checks import assert_same_bits, check_gradients, gradients, upstream_gradient

ATTENTION = sys.modules[kernels.attention.__module__]
KERNELS = ["hopper_attention_kernel", "query_stats_kernel", "hopper_queries_kernel", "hopper_keys_kernel"]
SOURCE = "\n".join(map(inspect.getsource, (hopper_pipeline, hopper_attention, hopper_attention_backward)))
ON_HOPPER = runs_hopper(hardware.device())
on_the_card = pytest.mark.skipif(not ON_HOPPER, reason="only Hopper has wgmma")


def scale_for(m_i, scale):
    return torch.where(m_i.abs() < 2**26, scale, 2.0)


# The model's versions of the Triton functions that these kernels call.
HELPERS = {
    "scale_for": scale_for,
    "store_lse": lambda to, inside, m_i, total, scale: to.store(
        m_i.double() / scale_for(m_i, scale) + total.log2() / scale, inside
    ),
    "weights_from": lambda scores, lse, scale: ((scores - lse) * scale).exp2(),
    "gradient_scale": lambda keys, scale: scale * math.log(2) * (keys > 1),
}


def use_the_model(monkeypatch, source=SOURCE, interpret=support.interpret):
    def launch(kernel, grid, *args, **options):
        if kernel.is_gluon():
            gluon_model.run(source, kernel, *grid, args, options, HELPERS)
        else:
            interpret(kernel, grid, *args, **options)

    monkeypatch.setattr(support, "interpret", launch)


@pytest.fixture
def as_on_an_h100(monkeypatch):
    monkeypatch.setattr(ATTENTION, "runs_gluon", lambda _: True)
    monkeypatch.setattr(tiling, "ASSUMED_CARD", tiling.H100)


def gluon_at_any_size(monkeypatch):
    """Two programs take all the jobs, of any length. Returns the device to use."""
    monkeypatch.setattr(ATTENTION, "runs_gluon", lambda _: True)
    monkeypatch.setattr(tiling, "ASSUMED_CARD", tiling.H100._replace(sms=2))
    monkeypatch.setattr(tiling_hopper, "LEAST_STREAMED", {False: 1, True: 1})
    monkeypatch.setattr(tiling_hopper, "LEAST_USE", 0)
    use_the_model(monkeypatch)
    dispatch.forget_plans()
    return hardware.device() if ON_HOPPER else torch.device("cpu")


@pytest.fixture
def device(monkeypatch):
    return gluon_at_any_size(monkeypatch)


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, torch.float16), (120, torch.bfloat16)], ids=str)
@settings(max_examples=8)
@given(heads=st.integers(1, 3), queries=st.integers(65, 400), more=st.integers(0, 300), causal=st.booleans())
@example(heads=3, queries=384, more=0, causal=True)
@example(heads=1, queries=129, more=0, causal=False)
def test_any_lengths(head_dim, dtype, heads, queries, more, causal, device):
    tensors = draw((1, heads), queries, queries + more if causal else 1 + more, head_dim, device, dtype)
    assert kernel_names(tensors, causal=causal) == KERNELS
    check_gradients(dense(causal=causal), tensors)


@causal_or_not
@pytest.mark.parametrize("head_dim", [40, 128])
def test_grouped_heads_in_views_of_a_cache(head_dim, causal, device):
    """NaN lies beside each row, and after each head's last."""
    tensors = draw((2, 4), 70, 135, head_dim, device, torch.bfloat16)
    for name, x in tensors.items():
        padded = F.pad(x[:, : 4 if name == "q" else 2].transpose(1, 2), (0, 8, 0, 0, 0, 9), value=torch.nan)
        tensors[name] = padded[:, :-9, :, :head_dim].transpose(1, 2)
    assert kernel_names(tensors, causal=causal) == KERNELS
    check_gradients(dense(causal=causal, scale=0.2), tensors)


def test_a_head_of_nan_leaves_the_others_alone(device):
    op, tensors = dense(causal=True), draw((1, 5), 130, 130, 64, device)
    grad_out = upstream_gradient(op, tensors)
    clean = gradients(op, tensors, grad_out)
    for x in *tensors.values(), grad_out:
        x[:, ::2] = torch.nan
    for name, result in gradients(op, tensors, grad_out).items():
        assert result[:, ::2].isnan().all()
        assert_same_bits(result[:, 1::2], clean[name][:, 1::2])


def test_scores_of_minus_infinity(device):
    q, k, v = draw((1, 1), 70, 400, 64, device).values()
    k[:, :, :130, 0] = k[:, :, 250:, 0] = -torch.inf
    assert_matches(kernels.attention, kernels.attention_reference, q.abs() + 1, k, v)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("1 - lap)", "lap)"),
        ("new_ring(K, STAGES, 2)", "new_ring(K, STAGES, 1)"),
        ("(0, deps=[adding_v, adding_k])", "(1, deps=[adding_v, adding_k])"),
        ("gluon_tma.store_wait(0)  #", "#"),
        ("start < first + 63 - cached", "start < first - cached"),
    ],
)
def test_the_model_would_notice_a_mistake(right, wrong, device, monkeypatch):
    use_the_model(monkeypatch, SOURCE.replace(right, wrong))
    with pytest.raises(AssertionError):
        check_gradients(dense(causal=True), draw((1, 2), 520, 520, 128, "cpu"))


@pytest.mark.parametrize(
    ("shape", "options", "chosen"),
    [
        ((32, 12, 1024, 64), {"causal": True}, True),
        ((4, 16, 4096, 128), {}, True),
        ((1, 4, 1024, 64), {}, False),
        ((4, 16, 4096, 256), {}, False),
        ((32, 12, 1024, 64), {"dropout_p": 0.1}, False),
        ((32, 12, 1024, 64), {"causal": True, "window": 300}, False),
    ],
    ids=str,
)
def test_when_an_h100_takes_them(shape, options, chosen, as_on_an_h100):
    x = torch.empty(shape, dtype=torch.float16)
    assert (kernel_names(dict.fromkeys("qkv", x), **options) == KERNELS) == chosen


@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_compiled_code(head_dim, as_on_an_h100):
    x = torch.empty(11, 12, 1024, head_dim, dtype=torch.bfloat16)
    launches = [call for call in launches_of(train_once, x, x, x, causal=True) if call.args[0].is_gluon()]
    assert len(launches) == 3
    for (kernel, _, *args), options in launches:
        compiled = compile_triton(kernel, "sm_90", *args, **options)
        code = sass.disassembled(compiled)
        assert compiled.metadata.shared <= tiling.H100.shared_bytes and not sass.unset_uniform_reads(code)
        # ptxas may wait after every product, or move a wait above the exponentials that were to hide it.
        meanwhile = re.findall(r"DEPBAR\.LE gsb0, 0x1(.*?)DEPBAR\.LE gsb0, 0x0", code, re.DOTALL)
        assert sum(each.count("MUFU.EX2") >= 32 for each in meanwhile) >= 2, kernel


@pytest.mark.gpu
@on_the_card
@causal_or_not
@pytest.mark.parametrize("shape", [(11, 12, 1000, 1100, 64), (2, 16, 2048, 2048, 128)], ids=str)
def test_a_full_card_gives_the_same_bits_by_a_plan_and_in_a_graph(shape, causal):
    op, tensors = dense(causal=causal), draw(shape[:2], *shape[2:], hardware.device(), torch.bfloat16)
    with mock.patch.object(ATTENTION, "hopper_keys_", wraps=ATTENTION.hopper_keys_) as launcher:
        check_gradients(op, tensors)
    assert launcher.called
    grad_out = upstream_gradient(op, tensors)
    first = gradients(op, tensors, grad_out)
    for _ in range(20):  # A race would show only now and then.
        assert_same_bits(gradients(op, {name: x.clone() for name, x in tensors.items()}, grad_out), first)
    expected = op(tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = op(tensors)
    graph.replay()
    assert_same_bits(out, expected)
    assert_same_bits(torch.compile(op.__call__, fullgraph=True)(tensors), expected)


@pytest.mark.gpu
@on_the_card
def test_the_export_has_them_too(tmp_path):
    (path := tmp_path / "copied_attention.py").write_text(export.full_source("attention"), encoding="utf-8")
    copy = types.ModuleType("copied_attention")
    exec(compile(path.read_bytes(), path, "exec"), vars(copy))
    op, tensors = dense(causal=True), draw((11, 12), 1024, 1024, 64, hardware.device(), torch.bfloat16)
    grad_out = upstream_gradient(op, tensors)
    with mock.patch.object(copy, "hopper_keys_", wraps=copy.hopper_keys_) as launcher:
        found = gradients(dense(copy.attention, causal=True), tensors, grad_out)
    assert launcher.called
    assert_same_bits(found, gradients(op, tensors, grad_out))
