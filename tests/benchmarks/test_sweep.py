import dataclasses
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lecture_code.benchmarks import tables, targets
from lecture_code.benchmarks.sweep import calls, cases, results, running
from lecture_code.benchmarks.sweep.cases import SweepCase
from lecture_code.benchmarks.sweep.results import Row, Sweep

MASKED = [
    SweepCase(
        "attention_masks", "attention", (2, 4, kv_heads, queries, 9, 16), "bfloat16", "transposed", options
    )
    for kv_heads, queries, options in (
        (2, 9, ("causal", "grouped")),
        (2, 9, ("causal", "left padding")),
        (4, 2, ("right padding",)),
        (1, 4, ("causal", "window 3")),
    )
]
SMALL = [
    SweepCase("linear", "linear", (5, 20, 33), "bfloat16", "transposed", ("relu",)),
    SweepCase("linear_float32", "linear", (5, 20, 33), "float32", "sliced", ("residual", "tf32")),
    SweepCase("lora_linear", "lora_linear", (5, 20, 33, 4), "float16"),
    SweepCase("attention", "attention", (2, 3, 9, 9, 16), "bfloat16", "transposed", ("causal",)),
    *(
        SweepCase("linear", "linear", (5, 20, 33), "float16", options=(name,))
        for name in ("silu", "gelu_exact")
    ),
    SweepCase(
        "lora_linears",
        "lora_linears",
        (5, 33, 4, 20, 9, 9),
        "float16",
        "sliced",
        ("bias", "no second adapter"),
    ),
    SweepCase("lora_linears", "lora_linears", (5, 33, 4, 20, 20), "bfloat16"),
    *(
        SweepCase("linear_cross_entropy", "linear_cross_entropy", (5, 20, 33), "bfloat16", options=(head,))
        for head in ("frozen head", "trained head")
    ),
    *MASKED,
    SweepCase("rows", "rotary", (2, 4, 2, 5, 16), "bfloat16", "transposed"),
    *(
        SweepCase("rows", name, (5, 33), "bfloat16", "sliced")
        for name in cases.ROW_OPERATIONS
        if name != "rotary"
    ),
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
        if case.operation == "attention":
            batch, heads, *_, queries, keys, _ = case.shape
            assert batch * heads * queries * keys <= cases.MOST_SCORES
        else:
            most = cases.MOST_CHECKED // 5 if case.group == "linear_cross_entropy" else cases.MOST_ELEMENTS
            assert case.shape[0] <= cases.MOST_ROWS and math.prod(case.shape[:2]) <= most
        if case.group == "attention_masks" or case.operation == "rotary":
            assert case.shape[1] % case.shape[2] == 0
            assert case.shape[1] > case.shape[2] or "grouped" not in case.options
    assert {case.operation for case in drawn if case.group == "rows" and case.model} == {
        *cases.ROW_OPERATIONS
    }


def test_every_group_has_a_target_and_a_small_case():
    assert set(cases.GROUPS) == set(targets.SWEEP_TARGETS) == {case.group for case in SMALL}


def test_an_unknown_group_is_named():
    with pytest.raises(ValueError, match="no group named 'row'"):
        list(cases.draw_cases(0, ["row"]))


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.title)
def test_a_wrong_value_or_gradient_is_never_timed(case):
    built = calls.build(case)
    assert built.inputs[0].is_contiguous() == (case.layout == "contiguous")
    with calls.precision_of(case):
        calls.check(case, built)
        calls.check(case, built._replace(ours=defined_part_of_eager(case, built)))
        for place in range(len(calls.forward(built.ours, built.inputs))):
            for spoil, what in (
                (lambda out: 0.9 * out, f"output {place + 1}"),
                (lambda out: 2 * out - out.detach(), "gradient"),
            ):
                with pytest.raises(AssertionError, match=what):
                    calls.check(case, built._replace(ours=spoilt(built.reference, place, spoil)))


def defined_part_of_eager(case, built):
    """For a query that sees no key, we give zeros, and what SDPA gives depends on its back end."""
    if "left padding" not in case.options:
        return built.eager
    sees_a_key = built.reference(*built.inputs).detach().any(-1, keepdim=True)
    assert 0.5 <= sees_a_key.float().mean() < 1
    return lambda *inputs: built.eager(*inputs).where(sees_a_key, 0)


def spoilt(function, place, spoil):
    def call(*inputs):
        outs = calls.outputs(function, inputs)
        return (*outs[:place], spoil(outs[place]), *outs[place + 1 :])

    return call


@pytest.mark.parametrize("case", MASKED[1:], ids=lambda case: case.title)
def test_a_mask_hides_something(case):
    built = calls.build(case)
    plain = calls.build(dataclasses.replace(case, options=(*case.options[:-1], "grouped")))
    assert not torch.allclose(built.reference(*built.inputs), plain.reference(*built.inputs), atol=0.05)


def test_a_sweep_is_summed_up_judged_and_stored(tmp_path):
    summary = SWEEP.summaries()["rows"]
    assert (summary.wins, summary.mean, summary.worst.name) == (1, pytest.approx(2), "b, with backward")
    assert [verdict.met for verdict in tables.sweep_verdicts(SWEEP)] == [False, True, True, True]
    assert len(results.summary_table(SWEEP).splitlines()) == 2 + 2  # Only the groups that it has.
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
