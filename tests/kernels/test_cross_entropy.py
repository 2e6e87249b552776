"""What tests/promises does not ask of the loss."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lecture_code import kernels
from tests.cards import assume_card
from tests.promises.checks import assert_same_bits, check_gradients, gradients
from tests.promises.row_operations import cross_entropy

MEAN, SMOOTHED = (cross_entropy("loss", "mean", [], label_smoothing=smoothing) for smoothing in (0.0, 0.1))


@pytest.mark.parametrize("width", [50257, 50304], ids=["contiguous", "padded"])
def test_gpt2s_vocabulary_with_targets_at_the_edges(width, device, monkeypatch):
    """Sixteen rows start at every misalignment."""
    if width != 50304:
        assume_card(monkeypatch)
    logits = torch.randn(16, width, device=device).bfloat16()[:, :50257]
    check_gradients(SMOOTHED, {"logits": logits, "target": torch.arange(-8, 8, device=device) % 50257})


@settings(max_examples=12)
@given(
    rows=st.integers(1, 20),
    cols=st.integers(1, 70),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    smoothing=st.sampled_from([0, 0.3, 1]),
)
def test_any_shape_and_option(rows, cols, reduction, smoothing, device):
    op = cross_entropy("loss", reduction, [], label_smoothing=smoothing)
    check_gradients(op, op.inputs((rows, cols), torch.bfloat16, device))


def test_more_rows_than_one_step_of_the_mean(device):
    check_gradients(MEAN, MEAN.inputs((3, 3000, 5), torch.float32, device))


@pytest.mark.parametrize("shape", [(0, 7), (5, 7)], ids=["no rows", "all ignored"])
def test_the_mean_of_nothing_is_nan_and_sends_no_gradient(shape, device):
    tensors = MEAN.inputs(shape, torch.float32, device)
    tensors["target"].fill_(-100)
    found = gradients(MEAN, tensors, torch.ones((), device=device))
    assert found["output"].isnan() and not found["logits"].any()


def test_an_ignored_row_is_not_read(device):
    tensors, one = SMOOTHED.inputs((9, 100), torch.float32, device), torch.ones((), device=device)
    expected = gradients(SMOOTHED, tensors, one)
    tensors["logits"][tensors["target"] == -100] = torch.nan
    assert tensors["logits"].isnan().any()
    assert_same_bits(gradients(SMOOTHED, tensors, one), expected)


def test_masked_and_distant_logits(device, monkeypatch):
    assume_card(monkeypatch)
    logits = torch.randn(4, 20000, device=device)
    logits[0, :19000], logits[1, :19000] = -torch.inf, torch.finfo(torch.float32).min
    logits[2:] += torch.tensor([[-10000], [10000]], device=device)
    target = torch.full((4,), 19500, device=device)
    check_gradients(cross_entropy("loss", "none", []), {"logits": logits, "target": target})


def test_the_backward_pass_can_be_repeated(device):
    tensors = MEAN.inputs((9, 100), torch.float32, device)
    logits, before = tensors["logits"].requires_grad_(), tensors["logits"].detach().clone()
    loss = MEAN(tensors)
    assert_same_bits(*(torch.autograd.grad(loss, logits, retain_graph=True) for _ in range(2)))
    assert_same_bits(logits, before)


def test_the_mean_under_torch_compile(device):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(SMOOTHED.__call__, fullgraph=True, backend=backend)
    check_gradients(SMOOTHED, SMOOTHED.inputs((2, 9, 100), torch.bfloat16, device), function=compiled)


@pytest.mark.gpu
def test_a_graph_counts_the_ignored_rows_afresh(device):
    tensors, one = MEAN.inputs((9, 100), torch.float32, device), torch.ones((), device=device)
    gradients(MEAN, tensors, one)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = gradients(MEAN, tensors, one)
    tensors["target"][:3] = -100
    graph.replay()
    assert_same_bits(replayed, gradients(MEAN, tensors, one))


def test_a_sum_that_float16_cannot_hold_still_has_a_mean(device):
    logits = torch.zeros(70_000, 3, dtype=torch.float16, device=device)
    loss = kernels.cross_entropy(logits, torch.zeros(70_000, dtype=torch.int64, device=device))
    assert loss == torch.tensor(3.0).log().half()
