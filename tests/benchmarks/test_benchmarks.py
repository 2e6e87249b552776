import dataclasses
import json
from unittest import mock

import pytest
import torch

from lecture_code import hardware
from lecture_code.benchmarks import cases, figures, results, runner, tables, targets
from lecture_code.benchmarks.results import Timing
from lecture_code.benchmarks.sweep.results import published
from lecture_code.cli.bench import bench
from lecture_code.resources import course_path


@pytest.fixture(scope="module")
def stored():
    return results.load(course_path("data", "benchmarks"))


def with_medians(result, peers, ours):
    def timings(medians):
        return {name: Timing(us, us, us, 1) for name, us in medians.items()}

    return dataclasses.replace(
        result,
        peers=timings(peers),
        ours=timings(ours),
        targets={"Triton": 2.0},
        against=None,
        eager_target=None,
    )


def test_every_case_has_a_result_and_the_docs_show_them(stored):
    assert {r.case for r in stored} == {case.name for case in cases.ALL_CASES}
    for page in (
        course_path("README.md"),
        course_path("docs", "benchmarks.md"),
        course_path("docs", "llama.md"),
        course_path("docs", "decoding.md"),
        course_path("docs", "tensor_cores.md"),
    ):
        text = page.read_text(encoding="utf-8")
        assert "<!-- table:" in text
        assert figures.with_tables(text, stored, published()) == text, "run `lecture-code figures`"


@pytest.mark.parametrize(
    "case", cases.select(["pointwise_128x512", "lora_mlp_7"]), ids=lambda case: case.name
)
def test_a_wrong_contender_is_never_timed(case):
    inputs = runner.draw_inputs(case)
    runner.check(case, case.ours, inputs)
    with pytest.raises(AssertionError, match="cheat's result"):
        runner.check(case, {"cheat": lambda *tensors: 0.9 * case.eager(*tensors)}, inputs)


def test_targets_and_headlines_use_the_right_peer(stored):
    result = with_medians(stored[0], {"eager": 19, "torch.compile": 30, "max-autotune": 15}, {"Triton": 10})
    (verdict,) = tables.verdicts([result])
    assert verdict.speedup == 1.9 and not verdict.met
    assert "1.50× (max-autotune)" in tables.headline_table([result])
    result = with_medians(stored[0], {"eager": 40, "torch.compile": 30}, {"Triton": 10})
    verdicts = tables.verdicts([dataclasses.replace(result, eager_target=5)])
    assert [(each.speedup, each.met) for each in verdicts] == [(3, True), (4, False)]


def test_a_target_against_every_peer_counts_max_autotune_and_needs_it(stored):
    result = with_medians(stored[0], {"eager": 19, "max-autotune": 15}, {"Triton": 10})
    result = dataclasses.replace(result, against=results.EVERY_PEER, left_out={})
    assert result.speedup("Triton") == 1.5
    quick = dataclasses.replace(
        result, peers={"eager": result.peers["eager"]}, left_out={"max-autotune": "quick"}
    )
    assert not tables.verdicts([quick])[0].met


def test_every_case_has_a_target_and_every_target_a_case():
    used = {id(targets.target_of(case.name)) for case in cases.ALL_CASES}
    assert used == set(map(id, targets.TARGETS.values()))


def test_a_case_of_other_sizes_is_to_match_its_best_peer():
    assert targets.target_of("dlrm_64") == targets.Target(1.0) != targets.target_of("dlrm_128")


def test_stored_results_are_replaced_only_by_force(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    monkeypatch.setattr(hardware, "card", lambda: "a card")
    monkeypatch.setattr(runner, "run", run := mock.Mock(return_value=stored[0]))
    (path := results.path_in(tmp_path, stored[0].case)).write_text("an earlier result")
    with pytest.raises(FileExistsError, match="--force"):
        bench([stored[0].case], output=tmp_path)
    assert not run.called and path.read_text() == "an earlier result"
    bench([stored[0].case], output=tmp_path, force=True)
    assert results.load(tmp_path) == stored[:1]


def test_a_result_of_other_code_is_marked(stored):
    assert "other code" in tables.provenance([dataclasses.replace(stored[0], code_hash="0")])


def test_results_are_stored_whole_and_damage_is_named(stored, tmp_path):
    results.save(stored[0], tmp_path)
    assert results.load(tmp_path) == stored[:1]
    good = stored[0].to_json()
    for content, words in [
        (good | {"format": 2}, "format 2"),
        (good | {"group": "../x"}, "plain name"),
        ({}, "no 'format'"),
    ]:
        (tmp_path / "bad.json").write_text(json.dumps(content))
        with pytest.raises(ValueError, match=rf"bad\.json .*{words}"):
            results.load(tmp_path)


def test_quantiles():
    assert Timing.of(range(1, 102)) == Timing(21, 51, 81, 101)


def test_a_table_can_be_limited_to_some_cases(stored):
    text = figures.with_tables("<!-- table: times lora_mlp row_sum_1024x1024 -->\n<!-- end -->", stored)
    assert [result.case for result in stored if result.title in text] == [
        "lora_mlp_65536", "lora_mlp_7", "row_sum_1024x1024",
    ]  # fmt: skip


def test_another_card_leaves_out_what_needs_hopper():
    cpu = torch.device("cpu")
    left_out = {case.name for case in cases.ALL_CASES} - {case.name for case in cases.select_for(cpu, [])}
    assert left_out == {"matmul_4096", "matmul_8192"}
    with pytest.raises(ValueError, match="matmul_4096 needs a Hopper card"):
        cases.select_for(cpu, ["row_sum", "matmul"])
