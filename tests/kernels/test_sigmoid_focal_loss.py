"""The focal loss against torchvision, and the gradient that its forward pass guesses."""

import importlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import sigmoid_focal_loss as torchvision_loss

from lecture_code import lab
from lecture_code.kernels import sigmoid_focal_loss, sigmoid_focal_loss_reference
from tests.cards import assume_card
from tests.promises.checks import assert_same_bits, poisoned
from tests.promises.test_other_cards import CARDS, assert_compiles_and_fits

MODULE = importlib.import_module("lecture_code.kernels.sigmoid_focal_loss")


def example(device, classes=13, cols=13, dtype=torch.float32):
    logits = (3 * torch.randn(3, 50, cols)).to(device, dtype).requires_grad_()
    labels = torch.randint(-2, classes, (3, 50)).to(device)
    return logits, labels, (labels >= 0).sum()


def with_gradient(loss, logits, upstream=1.0):
    return loss.detach(), torch.autograd.grad(upstream * loss, logits, retain_graph=True)[0]


@pytest.mark.parametrize("function", [sigmoid_focal_loss, sigmoid_focal_loss_reference])
@pytest.mark.parametrize(
    "alpha, gamma, smoothing, cols",
    [(0.25, 2, 0, 13), (0.25, 2, 0.2, 16), (-1, 0, 0, 13), (0.9, 0.5, 0, 21), (0, 3, 1, 13)],
)
def test_it_equals_torchvision(function, alpha, gamma, smoothing, cols, device):
    """What is ignored or padded holds NaN."""
    logits, labels, count = example(device, cols=cols)
    logits.detach()[labels == -2] = logits.detach()[..., 13:] = torch.nan
    kept = labels != -2
    targets = F.one_hot(labels[kept] + 1, 14)[:, 1:].double() * (1 - smoothing) + smoothing / 2
    expected = torchvision_loss(logits[kept][:, :13].double(), targets, alpha, gamma, "sum") / count
    loss = function(
        logits, labels, count, alpha=alpha, gamma=gamma, label_smoothing=smoothing, num_classes=13
    )
    torch.testing.assert_close(
        with_gradient(loss, logits), with_gradient(expected.float(), logits), rtol=1e-5, atol=2e-7
    )


def test_easy_examples_keep_their_digits(device):
    """They are nearly all of a detector's logits, and in float32 `1 - p` has lost them."""
    logits = torch.linspace(-25, -8, 40, device=device)[None].requires_grad_()
    rest = torch.tensor([-1], device=device), torch.ones((), device=device)
    exact = sigmoid_focal_loss_reference(logits.double(), *rest).float()
    found = with_gradient(sigmoid_focal_loss(logits, *rest), logits)
    torch.testing.assert_close(found, with_gradient(exact, logits), rtol=1e-4, atol=0)


@pytest.mark.parametrize("label", [0, -1])
@pytest.mark.parametrize("logit", [torch.nan, torch.inf, -torch.inf, 1e30, -1e30, torch.finfo().min])
@pytest.mark.parametrize("gamma", [2, 0])
def test_each_special_logit_gives_what_eager_gives(gamma, logit, label, device):
    logits = torch.tensor([logit], device=device, requires_grad=True)
    rest = torch.tensor(label, device=device), torch.ones((), device=device)
    found, eager = (f(logits, *rest, gamma=gamma) for f in (sigmoid_focal_loss, sigmoid_focal_loss_reference))
    torch.testing.assert_close(with_gradient(found, logits), with_gradient(eager, logits), equal_nan=True)


@pytest.mark.parametrize("dtype", MODULE.COUNT_DTYPES)
def test_no_positives_count_as_one(dtype, device):
    logits, labels, _ = example(device)
    none, one, two = (sigmoid_focal_loss(logits, labels, torch.tensor(n).to(device, dtype)) for n in range(3))
    assert none == one == 2 * two


def test_the_guess_never_shows(device):
    """Right or wrong, on a first backward pass or a later one."""
    logits, *rest = example(device, dtype=torch.bfloat16)
    for upstreams in [1.0, 1.0, -3.0], [0.0, 1.0]:
        guessed, plain = (sigmoid_focal_loss(logits, *rest, precompute_grad=p) for p in (True, False))
        found = [with_gradient(guessed, logits, upstream) for upstream in upstreams]
        assert_same_bits(found, [with_gradient(plain, logits, upstream) for upstream in upstreams])
        assert found[0][1].data_ptr() != found[1][1].data_ptr()


def test_a_loss_scale_saves_small_float16_gradients(device):
    logits = torch.full((4, 8), -7.0, dtype=torch.float16, device=device, requires_grad=True)
    rest = torch.full((4,), -1, device=device), torch.tensor(10, device=device)
    assert not with_gradient(sigmoid_focal_loss(logits, *rest), logits)[1].any()
    found = with_gradient(sigmoid_focal_loss(logits, *rest), logits, 2.0**20)[1]
    exact = with_gradient(sigmoid_focal_loss_reference(logits.double(), *rest), logits, 2.0**20)[1]
    torch.testing.assert_close(found, exact, rtol=1e-3, atol=0)


@pytest.mark.parametrize("upstream, passes", [(1.0, 1), (2.0, 2)])
def test_a_right_guess_reads_the_logits_once(upstream, passes):
    logits, *rest = example("cpu")
    traffic = lab.watch(
        lambda logits: with_gradient(sigmoid_focal_loss(logits, *rest), logits, upstream), logits
    )
    assert traffic.loaded("logits") == passes * logits.nbytes


def test_a_program_takes_several_tiles(device, monkeypatch):
    assume_card(monkeypatch)
    monkeypatch.setattr(MODULE, "FOCAL_PROGRAMS", 2)
    logits, *rest = example(device, classes=91, cols=91)
    with poisoned():
        found = with_gradient(sigmoid_focal_loss(logits, *rest), logits)
    torch.testing.assert_close(found, with_gradient(sigmoid_focal_loss_reference(logits, *rest), logits))


@pytest.mark.parametrize("bad", [-3, 3, 2**40])
def test_a_label_out_of_range_raises_on_the_cpu(bad):
    with pytest.raises(
        IndexError, match=f"labels must be at least -2 and below 3, with -1 for background.* got {bad}"
    ):
        sigmoid_focal_loss(torch.ones(2, 4), torch.tensor([0, bad]), torch.tensor(1), num_classes=3)


@pytest.mark.gpu
def test_a_label_out_of_range_fails_an_assertion_on_a_gpu():
    """That ends the CUDA context, so it gets a process of its own."""
    script = "import torch; from lecture_code.kernels import *; i = torch.arange(1, 4).cuda(); "
    script += "print(sigmoid_focal_loss(torch.ones(3, 3).cuda(), i, i[0]).cpu())"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "labels must be" in done.stderr and done.returncode != 0


@pytest.mark.parametrize("arch", CARDS)
def test_it_compiles_for_other_cards(arch, monkeypatch):
    """The kernel is slow to compile, so the cards take turns with the two formulas."""
    assume_card(monkeypatch)
    logits, *rest = example("cpu", dtype=torch.float16 if arch == "sm_75" else torch.bfloat16)
    options = {"gamma": 1.5, "label_smoothing": 0.1} if arch in ("sm_80", "gfx942") else {}
    assert_compiles_and_fits(lambda: sigmoid_focal_loss(logits, *rest, **options).backward(), arch)
