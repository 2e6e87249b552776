"""A fused step follows a learning-rate scheduler, and keeps its graph."""

import copy
import dataclasses
from functools import partial
from unittest import mock

import pytest
import torch
from torch.optim import SGD, Adam, RMSprop, lr_scheduler

from lecture_code import kernels
from lecture_code.models.dlrm import DLRM
from lecture_code.models.dlrm.schedule import Schedule
from lecture_code.training.fused import FusedStep
from lecture_code.training.rates import DeviceRates
from tests.training.test_fused import ODD, draw, eager_step

SMALL = dataclasses.replace(ODD, bottom_hidden=(9,), top_hidden=(11,))
DECAY = partial(lr_scheduler.ExponentialLR, gamma=0.8)
CYCLE = partial(lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=20)  # It moves the momentum too.
ADAM, RMSPROP = (partial(kind, lr=0.01, eps=0.01) for kind in (Adam, RMSprop))
SETUPS = {
    "sgd": (partial(SGD, lr=0.1), DECAY),
    "momentum": (partial(SGD, lr=0.1, momentum=0.5, weight_decay=0.1), DECAY),
    "adam": (ADAM, DECAY),
    "rmsprop": (RMSPROP, DECAY),
    "sgd-cycle": (partial(SGD, lr=0.1), CYCLE),
    "adam-cycle": (ADAM, CYCLE),
}


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.parametrize("how", ["dot", "several", "outer"])
def test_it_follows_a_scheduler_with_one_graph(name, how, device):
    make, schedule = SETUPS[name]
    config = dataclasses.replace(SMALL, interaction="outer" if how == "outer" else "dot")
    model = DLRM(config).to(device)
    exact, start = copy.deepcopy(model).double(), copy.deepcopy(model.state_dict())
    options = {} if make.func is SGD else {"capturable": device.type == "cuda"}
    step = FusedStep(model, make(model.parameters(), **options), dtype=torch.float32)
    schedulers = schedule(step.optimizer), schedule(optimizer := make(exact.parameters()))
    with mock.patch.object(step, "_capture", wraps=step._capture) as captures:
        for _ in range(12 if device.type == "cuda" else 3):
            rows = draw(config, 16, device)
            step.several(*rows, 8) if how == "several" else step(*rows)
            for batch in zip(*(tensor.split(8 if how == "several" else 16) for tensor in rows), strict=True):
                eager_step(exact, optimizer, *batch)
            step.optimizer.zero_grad()
            for scheduler in schedulers:
                scheduler.step()
    assert captures.call_count == (device.type == "cuda")
    assert step.optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
    for key, expected in exact.state_dict().items():
        error, move = model.state_dict()[key] - expected, expected - start[key]
        assert error.abs().max() <= 1e-3 * move.abs().max() + 1e-6, key


def test_the_kernels_read_a_rate_that_is_a_tensor(device):
    models = [DLRM(SMALL).to(device)]
    models.append(copy.deepcopy(models[0]))
    batch = draw(SMALL, 16, device)
    for model, rate in zip(models, (0.25, torch.tensor(0.25, device=device)), strict=True):
        Schedule(model, torch.float32).run(*batch, rate, rate)
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("kind", [SGD, kernels.FusedAdam])
def test_a_lent_rate_is_the_optimisers_own_and_is_given_back(kind, device):
    ours, theirs = (kind([torch.ones(5, device=device, requires_grad=True)], lr=0.5) for _ in range(2))
    rates = DeviceRates(ours, device)
    frozen = rates.frozen_settings()
    for optimizer in ours, theirs:
        (group,) = optimizer.param_groups
        group["lr"], group["params"][0].grad = 0.125, torch.arange(5.0, device=device)
    rates.upload()
    with rates.lent():
        assert isinstance(ours.param_groups[0]["lr"], torch.Tensor)
        ours.step()
    theirs.step()
    torch.testing.assert_close(*(optimizer.param_groups[0]["params"] for optimizer in (ours, theirs)))
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert rates.frozen_settings() == frozen
