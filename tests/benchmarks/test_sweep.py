import dataclasses
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lecture_code.benchmarks import tables
from lecture_code.benchmarks.sweep import calls, cases, results, running
from lecture_code.benchmarks.sweep.cases import SweepCase
from lecture_code.benchmarks.sweep.results import Row, Sweep

SMALL = [
    SweepCase("linear", "linear", (5, 20, 33), "bfloat16", "transposed", ("relu",)),
    SweepCase("linear_float32", "linear", (5, 20, 33), "float32", "sliced", ("residual", "tf32")),
    SweepCase("lora_linear", "lora_linear", (5, 20, 33, 4), "float16"),
    SweepCase("attention", "attention", (2, 3, 9, 9, 16), "bfloat16", "transposed", ("causal",)),
    *(SweepCase("rows", operation, (5, 33), "bfloat16", "sliced") for operation in cases.ROW_OPERATIONS),
]
SWEEP = Sweep(
    3, [Row("rows", "a", False, 8, 1), Row("rows", "b", True, 1, 2), Row("linear", "c", False, 3, 2)],
    "a card", {"torch": "2"}, "2026-01-01", "0",
)  # fmt: skip


@given(st.integers(0, 2**40))
def test_a_seed_gives_the_same_cases_within_the_limits(seed):
    drawn = list(cases.draw_cases(seed))
    assert [case for case in drawn if case.group == "rows"] == list(cases.draw_cases(seed, ["rows"]))
    assert drawn != list(cases.draw_cases(seed + 1))
    assert {case.model for case in drawn} == {"", *(model.name for model in cases.MODELS)}
    for case in drawn:
        assert min(case.shape) >= 1
        if case.group != "attention":
            assert case.shape[0] <= cases.MOST_ROWS and math.prod(case.shape[:2]) <= cases.MOST_ELEMENTS


def test_an_unknown_group_is_named():
    with pytest.raises(ValueError, match="no group named 'row'"):
        list(cases.draw_cases(0, ["row"]))


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.title)
def test_a_wrong_value_or_gradient_is_never_timed(case):
    built = calls.build(case)
    assert built.inputs[0].is_contiguous() == (case.layout == "contiguous")
    with calls.precision_of(case):
        calls.check(case, built)
        calls.check(case, built._replace(ours=built.eager))
        for spoil, what in (
            (lambda out: 0.9 * out, "output"),
            (lambda out: 2 * out - out.detach(), "gradient 1"),
        ):
            with pytest.raises(AssertionError, match=what):
                calls.check(
                    case, built._replace(ours=lambda *inputs, spoil=spoil: spoil(built.ours(*inputs)))
                )


def test_a_sweep_is_summed_up_judged_and_stored(tmp_path):
    summary = SWEEP.summaries()["rows"]
    assert (summary.wins, summary.mean, summary.worst.name) == (1, pytest.approx(2), "b, with backward")
    assert [verdict.met for verdict in tables.sweep_verdicts(SWEEP)] == [False, True, True, True]
    assert "have changed" in results.described(SWEEP)
    assert "have changed" not in results.described(dataclasses.replace(SWEEP, code_hash=results.code_hash()))
    results.save(SWEEP, path := results.path_in(tmp_path, 3))
    assert results.load(path) == SWEEP
    for content, words in (SWEEP.to_json() | {"format": 2}, "format 2"), ({"format": 1}, "no 'rows'"):
        path.write_text(json.dumps(content))
        with pytest.raises(ValueError, match=words):
            results.load(path)


@pytest.mark.gpu
def test_it_runs():
    sweep = running.run(0, SMALL[:2])
    assert [row.backward for row in sweep.rows] == [False, True] * 2 and all(
        row.speedup > 0 for row in sweep.rows
    )
