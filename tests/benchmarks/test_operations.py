"""The cases with gradients and with other libraries as peers, shrunk."""

import dataclasses
import importlib.util
import math
from unittest import mock

import pytest
import torch

from lecture_code import hardware
from lecture_code.benchmarks import operations, results, runner, tables, transformer_cases
from lecture_code.benchmarks.results import Timing
from lecture_code.benchmarks.targets import Target

NORM = transformer_cases.layer_norm_case(40, 48, backward=True)
LOSS = transformer_cases.cross_entropy_case(40, 1001)
GELU = transformer_cases.linear_gelu_case(40, 48, 64)
every_case = pytest.mark.parametrize("case", [NORM, LOSS, GELU], ids=lambda case: case.name)


def not_installed(*_):
    raise ModuleNotFoundError("No module named 'rare'")


@every_case
def test_the_contenders_agree(case):
    inputs = operations.draw_inputs(case)
    absent = operations.absent_rivals(case, inputs)
    can_run_liger = hardware.has_gpu() and importlib.util.find_spec("liger_kernel")
    assert set(absent) <= (set() if can_run_liger else {"Liger"})
    present = {name: rival for name, rival in case.rivals.items() if name not in absent}
    outputs = operations.check(case, {**present, **case.ours}, inputs)
    assert outputs[0].dtype == (torch.float16 if case is GELU else hardware.half_dtype())


@pytest.mark.parametrize("as_rival", [False, True])
def test_a_wrong_gradient_is_never_timed(as_rival):
    def cheat(x, weight, bias):
        return NORM.eager(x, weight.detach() + 0 * weight, bias)

    case = dataclasses.replace(NORM, rivals={"cheat": cheat} if as_rival else {})
    with pytest.raises(AssertionError, match="cheat's gradient 2"):
        operations.check(case, {"cheat": cheat}, operations.draw_inputs(case))


def test_the_floor_of_the_loss_is_three_passes():
    inputs = operations.draw_inputs(LOSS)
    least = operations.least_bytes(LOSS, inputs, operations.check(LOSS, {}, inputs))
    assert least == pytest.approx(3 * inputs[0].nbytes, rel=0.01)


@pytest.fixture
def run_untimed(monkeypatch):
    """The runner, with a clock that calls each contender once and gives it the time that the test names."""

    def run(case, microseconds):
        def time(calls, *_, **__):
            for call in calls.values():
                call()
            return {name: Timing(*[microseconds[name]] * 3, 1) for name in calls}

        monkeypatch.setattr(runner, "_time", time)
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
        monkeypatch.setattr(hardware, "require_gpu", lambda _: None)
        monkeypatch.setattr(runner.roofline, "copy_gb_per_s", lambda: 1000)
        monkeypatch.setattr(runner, "_peak", lambda *_: 0)
        return runner.run(case)

    return run


def test_rivals_and_a_target_against_one_of_them(run_untimed, tmp_path):
    def overwriting(logits, target):
        loss = LOSS.eager(logits, target)
        logits.data.zero_()
        return loss

    rivals = {"slow": overwriting, "quick": LOSS.eager, "rare": not_installed}
    times = {"eager": 90, "torch.compile": 50, "slow": 40, "quick": 10, "Triton": 20}
    with mock.patch.object(runner, "target_of", lambda _: Target(1.5, against="slow")):
        result = run_untimed(dataclasses.replace(LOSS, rivals=rivals), times)
    results.save(result, tmp_path)
    assert results.load(tmp_path) == [result]
    (verdict,) = tables.verdicts([result])
    assert verdict.speedup == 2 and verdict.met and verdict.name.endswith("against slow")
    assert dataclasses.replace(result, against=None).speedup("Triton") == 0.5
    assert "slow 40.0; quick 10.0" in tables.times_table([result])
    assert "| rare | No module named 'rare' |" in tables.provenance([result])

    (verdict,) = tables.verdicts([dataclasses.replace(result, against="rare")])
    assert math.isnan(verdict.speedup) and not verdict.met


@pytest.mark.gpu
def test_a_case_with_gradients_runs_as_a_graph():
    result = runner.run(NORM)
    assert {*result.peers, *result.left_out} == {"eager", "torch.compile", "Liger"}
    assert result.speedup("Triton") > 0
