"""Fused training against eager training."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lecture_code import criteo, hardware, training
from lecture_code.models.dlrm import DLRM, DLRMConfig, schedule
from lecture_code.models.dlrm.fused import FusedDLRM
from lecture_code.training.fused import FusedStep
from lecture_code.training.loop import Loop
from lecture_code.training.stepping import make_optimizer
from tests.cards import assume_card
from tests.promises.checks import poisoned
from tests.promises.test_other_cards import CARDS, assert_compiles_and_fits
from tests.training.test_training import SPARSE, TINY, assert_same_weights, train

ODD = DLRMConfig(
    dense_features=5, cardinalities=[1, 3, 40], embedding_dim=6, bottom_hidden=(70, 9), top_hidden=(300, 11),
    optimizer="sgd", learning_rate=1,
)  # fmt: skip
CONFIGS = {
    "dot": ODD,
    "dot-no-hidden": dataclasses.replace(ODD, bottom_hidden=(), top_hidden=()),
    "dot-criteo": dataclasses.replace(SPARSE, learning_rate=1),
    "outer": dataclasses.replace(ODD, interaction="outer", top_hidden=(11,)),
    "outer-no-hidden": dataclasses.replace(ODD, interaction="outer", top_hidden=()),
    "cat-sparse": dataclasses.replace(ODD, interaction="cat", sparse_gradients=True),
}
every_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def draw(config, rows, device):
    dense = (5 * torch.randn(rows, config.dense_features)).round()
    sparse = torch.randint(2**32, (rows, len(config.cardinalities)))
    return dense.to(device), sparse.to(device), torch.randint(2, (rows,)).float().to(device)


def eager_step(model, optimizer, dense, sparse, labels):
    model.zero_grad()
    dtype = model.embeddings.weight.dtype
    loss = F.binary_cross_entropy_with_logits(model(dense.to(dtype), sparse), labels.to(dtype))
    loss.backward()
    optimizer.step()
    return loss.detach()


def check_steps(config, device, sizes, make=make_optimizer, dtype=torch.float32, tolerance=1e-4):
    """Every parameter must move as it does in float64, to within a share of its own largest move."""
    model = DLRM(config).to(device)
    exact, start = copy.deepcopy(model).double(), copy.deepcopy(model.state_dict())
    step, optimizer = FusedStep(model, make(model), dtype=dtype), make(exact)
    for rows in sizes:
        batch = draw(config, rows, device)
        assert step(*batch).item() == pytest.approx(
            eager_step(exact, optimizer, *batch).item(), rel=tolerance
        )
    for name, expected in exact.state_dict().items():
        error, move = model.state_dict()[name] - expected, expected - start[name]
        assert error.abs().max() <= tolerance * move.abs().max() + 1e-7, name
        assert move.any(), name


@every_config
def test_one_step_at_rate_1_with_colliding_ids(config, device, monkeypatch):
    assume_card(monkeypatch)
    with poisoned():
        check_steps(config, device, [45])


def test_a_bfloat16_step_whose_sums_are_split(device, monkeypatch):
    assume_card(monkeypatch)
    config = dataclasses.replace(ODD, bottom_hidden=(20,), top_hidden=(40,))
    check_steps(config, device, [600], dtype=torch.bfloat16, tolerance=0.15)


@pytest.mark.parametrize("hidden", [(144, 48), (256, 256, 16), (128,)], ids=str)
def test_a_recomputed_first_layer_gives_the_gradients_of_a_stored_one(hidden, device, monkeypatch):
    assume_card(monkeypatch, sms=4)
    config = dataclasses.replace(ODD, embedding_dim=16, bottom_hidden=hidden, top_hidden=(40,))
    model, batch = DLRM(config).to(device), draw(config, 601, device)

    def gradients():
        with poisoned():
            loss = schedule.Schedule(model, torch.bfloat16).run(*batch, None)
        return {"loss": loss} | {name: parameter.grad for name, parameter in model.named_parameters()}

    with mock.patch.object(schedule, "two_layers", wraps=schedule.two_layers) as two_layers:
        recomputed = gradients()
        monkeypatch.setattr(schedule, "recomputing_pays", lambda *_: False)
        stored = gradients()
    assert two_layers.call_count == 1
    for name, expected in stored.items():
        assert (recomputed[name] - expected).norm() < 0.005 * expected.norm(), name


@pytest.mark.gpu
def test_a_step_waits_for_its_second_stream(device, monkeypatch):
    """At this size the top's weight gradients last long enough for the optimiser to overtake them."""
    config = dataclasses.replace(ODD, top_hidden=(4096, 4096), learning_rate=0.01)
    start, batch, meanwhile = DLRM(config).to(device), draw(config, 16384, device), schedule._meanwhile

    def move():
        model = copy.deepcopy(start)
        step = FusedStep(model, make_optimizer(model))
        for _ in range(6):
            step(*batch)
        return model.top.linear1.weight - start.top.linear1.weight

    forked = move()
    monkeypatch.setattr(schedule, "_meanwhile", lambda launches, _: meanwhile(launches, None))
    in_turn = move()
    assert (forked - in_turn).norm() < 0.02 * in_turn.norm()


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"weight_decay": 0.1}], ids=str)
def test_ragged_batches_between_full_ones(options, device):
    """On a GPU, the fourth step is captured, and the last is a replay."""
    check_steps(
        ODD, device, [16] * 5 + [3, 16], lambda model: torch.optim.SGD(model.parameters(), 0.3, **options)
    )


@pytest.mark.parametrize("name", ["dot", "outer"])
def test_several_steps_at_once_are_those_steps_in_turn(name, device):
    config = dataclasses.replace(CONFIGS[name], learning_rate=0.01)
    model = DLRM(config).to(device)
    exact, start = copy.deepcopy(model).double(), copy.deepcopy(model.state_dict())
    step, optimizer = FusedStep(model, make_optimizer(model), dtype=torch.float32), make_optimizer(exact)
    for size in [5] * 5 + [6, 5] if device.type == "cuda" else [5]:  # A GPU captures the fourth call.
        rows = draw(config, 12, device)
        batches = zip(*(tensor.split(size) for tensor in rows), strict=True)
        expected = [eager_step(exact, optimizer, *batch).item() for batch in batches]
        assert step.several(*rows, size).tolist() == pytest.approx(expected, rel=1e-4)
    for key, wanted in exact.state_dict().items():
        assert (model.state_dict()[key] - wanted).norm() <= 1e-2 * (wanted - start[key]).norm(), key
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        step.several(*rows, 0)
    with pytest.raises(ValueError, match="at most 256 batches of 1,"):
        step.several(*draw(config, 257, device), 1)


def test_a_run_is_the_same_with_several_steps_at_once(tmp_path, monkeypatch):
    def run(at_once):
        monkeypatch.setattr(Loop, "_steps_at_once", lambda _: at_once)
        steps = 23 if hardware.has_gpu() else 4
        folder = tmp_path / str(at_once)
        result = train(SPARSE, fused=True, steps=steps, tensorboard=folder, batch_size=8, precision="float32")
        logged = EventAccumulator(str(folder)).Reload().Scalars("train/loss")
        assert [event.step for event in logged] == list(range(1, steps + 1))
        return result.model.state_dict(), [event.value for event in logged]

    torch.testing.assert_close(run(3), run(1), rtol=1e-4, atol=1e-5)


def test_large_and_small_batches_take_turns(device):
    """The small ones update the weights in place, so a large one's gradients must not be applied again."""
    config = dataclasses.replace(ODD, cardinalities=[300, 900])
    check_steps(config, device, [513] * 4 + [5, 513], lambda model: torch.optim.SGD(model.parameters(), 0.3))


def test_each_parameter_group_keeps_its_rate(device):
    def make(model):
        groups = {0.5: model.embeddings, 0.1: model.bottom, 0.2: model.top}
        return torch.optim.SGD([{"params": part.parameters(), "lr": rate} for rate, part in groups.items()])

    check_steps(ODD, device, [16], make)


@pytest.mark.parametrize("name", ["dot", "outer"])
def test_a_step_trains_under_no_grad_too(name, device):
    model = DLRM(CONFIGS[name]).to(device)
    before = model.bottom.linear0.weight.detach().clone()
    with torch.no_grad():
        FusedStep(model, make_optimizer(model))(*draw(ODD, 8, device))
    assert not torch.equal(model.bottom.linear0.weight, before)


def test_a_new_learning_rate_takes_effect(device):
    model = DLRM(ODD).to(device)
    step, batch = FusedStep(model, make_optimizer(model)), draw(ODD, 8, device)
    for rate in 0.1, 0.0:
        step.optimizer.param_groups[0]["lr"], before = rate, copy.deepcopy(model)
        losses = [step(*batch) for _ in range(5)]
        assert (losses[-1] < losses[0] - 1e-4) == bool(rate)
    assert_same_weights(model, before, rtol=0, atol=0)


@every_config
def test_the_fused_model_shares_a_state_dict_and_gradients(config, device):
    eager, fused, (dense, sparse, _) = (
        DLRM(config).to(device),
        FusedDLRM(config).to(device),
        draw(config, 9, device),
    )
    fused.load_state_dict(eager.state_dict())
    results = [
        (out := model(dense, sparse), torch.autograd.grad(out.sum(), [*model.parameters()]))
        for model in (fused, eager)
    ]
    torch.testing.assert_close(*([out, *(grad.to_dense() for grad in grads)] for out, grads in results))


@pytest.mark.parametrize("config", [TINY, SPARSE], ids=["adam", "sgd"])
def test_the_loss_curves_agree_for_200_steps(config, device):
    config = dataclasses.replace(config, bottom_hidden=(), learning_rate=config.learning_rate / 5)
    fused, log = DLRM(config).to(device), criteo.synthetic(200 * 16).to(device)
    eager = copy.deepcopy(fused)
    step = FusedStep(fused, make_optimizer(fused, capturable=device.type == "cuda"), dtype=torch.float32)
    optimizer = make_optimizer(eager)
    for start in range(0, len(log), 16):
        rows = log[start : start + 16]
        batch = rows.dense, rows.sparse, rows.labels
        assert step(*batch).item() == pytest.approx(eager_step(eager, optimizer, *batch).item(), abs=1e-3)


def test_the_auc_on_real_rows_is_eagers(criteo_samples):
    options = {"config": "small", "rows": None, "data": criteo_samples / "kaggle_train_10k.txt"}
    assert train(fused=True, **options).auc == pytest.approx(train(**options).auc, abs=0.005)


@pytest.mark.parametrize("interaction", ["dot", "outer"])
def test_a_fused_run_with_a_ragged_batch_resumes_as_an_eager_one(interaction, tmp_path):
    config, path = dataclasses.replace(SPARSE, interaction=interaction, embedding_dim=2), tmp_path / "run"
    first = train(config, rows=400, fused=True, precision="float32", save=path)
    assert (first.steps, first.precision) == (3, "float32") and first.step_samples_per_second > 0
    resumed, eager = train(None, rows=400, epochs=2, resume=path), train(config, rows=400, epochs=2)
    assert_same_weights(resumed.model, eager.model)


def test_what_cannot_work_is_refused(device):
    model, (dense, sparse, labels) = DLRM(ODD).to(device), draw(ODD, 4, device)
    step, before = FusedStep(model, make_optimizer(model)), copy.deepcopy(model)
    for batch, words in [
        ((dense[:0], sparse[:0], labels[:0]), "at least one row"),
        ((dense, sparse.int(), labels), "sparse must"),
        ((dense, sparse, labels[1:]), "labels must"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            step(*batch)
    assert_same_weights(model, before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="dtype must"):
        FusedStep(model, step.optimizer, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"embeddings\.weight must"):
        FusedStep(model, torch.optim.SGD(model.bottom.parameters(), 1))
    for options, words in (
        ({"fused": True, "compile": True}, "combined"),
        ({"precision": "int8"}, "precision must"),
    ):
        with pytest.raises(ValueError, match=words):
            training.Options(**options)


@pytest.mark.parametrize("arch", CARDS)
def test_the_step_compiles_for_other_cards(arch, monkeypatch):
    assume_card(monkeypatch, sms=1)
    hidden = {"bottom_hidden": (512, 256) if arch == "sm_90" else (), "top_hidden": (128, 128)}
    model = DLRM(dataclasses.replace(SPARSE, embedding_dim=16, **hidden))
    step = FusedStep(model, make_optimizer(model), dtype=torch.float32 if arch == "sm_75" else torch.bfloat16)
    assert_compiles_and_fits(lambda: step(*draw(model.config, 4096, "cpu")), arch)
