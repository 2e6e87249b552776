"""Compares an operation's output and gradients with eager's, through float64."""

import contextlib
import warnings

import torch

from lecture_code.lab.accuracy import assert_as_accurate


@contextlib.contextmanager
def poisoned():
    """Fill every new empty tensor with NaN, so that an element that is never written shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*[Dd]eterministic")
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def in_float64(tensors):
    return {name: t.detach().double() if t.is_floating_point() else t for name, t in tensors.items()}


def differentiable(tensors):
    return [name for name, tensor in tensors.items() if tensor.is_floating_point()]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_right(actual, eager, exact, name="the result"):
    """Numbers are about as accurate as eager's, and indices are the same."""
    if eager.is_floating_point():
        assert_as_accurate(actual, eager, exact, name)
    else:
        assert_same_bits(actual, eager)


def check_values(op, tensors):
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    with poisoned():
        actual = op(tensors)
    assert_same_bits(tensors, before)
    assert_right(actual, op.eager(tensors), op.eager(in_float64(tensors)))


def upstream_gradient(op, tensors):
    """Random, but 0 beside a ReLU's kink: there rounding flips the slope, and eager's error would excuse anything."""
    eager = op.eager(tensors)
    grad_out = torch.randn(eager.shape, generator=torch.Generator().manual_seed(1)).to(eager)
    return grad_out * op.smooth(in_float64(tensors)) if op.smooth else grad_out


def gradients(function, tensors, grad_out, wanted=None, forward_context=contextlib.nullcontext):
    """The output and the `wanted` gradients: by default all that there are, so none of an operation for inference."""
    if wanted is None:
        wanted = [] if getattr(function, "inference", False) else differentiable(tensors)
    leaves = {name: tensor.detach().requires_grad_(name in wanted) for name, tensor in tensors.items()}
    with forward_context():
        out = function(leaves)
    if wanted:
        out.backward(grad_out)
    return {"output": out.detach(), **{name: leaves[name].grad for name in wanted}}


def _ours_eager_and_exact(op, tensors, grad_out=None, function=None, **how):
    grad_out = upstream_gradient(op, tensors) if grad_out is None else grad_out
    before = grad_out.clone()
    if op.inference:
        how["wanted"] = []
    with poisoned():
        actual = gradients(function or op, tensors, grad_out, **how)
    assert_same_bits(grad_out, before)
    eager = gradients(op.eager, tensors, grad_out, **how)
    exact = gradients(op.eager, in_float64(tensors), grad_out.double(), how.get("wanted"))
    return {
        name if name == "output" else f"{name}.grad": (actual[name], eager[name], exact[name])
        for name in eager
    }


def check_gradients(op, tensors, grad_out=None, function=None, **how):
    for name, results in _ours_eager_and_exact(op, tensors, grad_out, function, **how).items():
        assert_right(*results, name)


def check_gradients_together(op, draws):
    """The same rule, on the stacked results of several inputs."""
    found = [_ours_eager_and_exact(op, tensors) for tensors in draws]
    for name in found[0]:
        assert_right(*map(torch.stack, zip(*(each[name] for each in found), strict=True)), name)
