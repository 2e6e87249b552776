"""The step cases, shrunk. Their timing needs a GPU."""

import dataclasses
from functools import partial

import pytest
import torch

from lecture_code.benchmarks import (
    cases,
    dlrm_steps,
    gpt2_cases,
    host_cases,
    lora_steps,
    results,
    runner,
    steps,
    tables,
)
from lecture_code.lab import dependencies, fingerprint
from lecture_code.models.dlrm import DLRMConfig
from lecture_code.models.gpt2 import GPT2Config

DOT = DLRMConfig(
    cardinalities=[3, 50, 900], embedding_dim=8, bottom_hidden=(24,), top_hidden=(40,), batch_size=64,
    optimizer="sgd", learning_rate=0.1,
)  # fmt: skip
OUTER = dataclasses.replace(DOT, interaction="outer", optimizer="adam", learning_rate=3e-4)
SMALL = [
    dlrm_steps.dot_case(DOT, 64),
    dlrm_steps.outer_case(OUTER, half=True),
    dlrm_steps.outer_case(OUTER, half=False),
    lora_steps.layer_case(40, 48, 0.1),
    gpt2_cases.forward_case(GPT2Config(n_positions=40, n_embd=32, n_head=2, n_layer=1), batch=2),
    gpt2_cases.training_case(
        GPT2Config(vocab_size=64, n_positions=40, n_embd=32, n_head=2, n_layer=1), batch=2
    ),
    *host_cases.CASES[:-1],
    host_cases.scheduler_case(DOT, 64),
]
every_case = pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)


@every_case
def test_the_contenders_agree_and_a_wrong_one_is_caught(case, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", partial(lambda real, f, **_: real(f, backend="aot_eager"), torch.compile)
    )
    batch = case.draw()[0]
    expected = next(iter(case.peers.values()))().probe(*batch)
    for name, build in {**case.peers, "ours": case.ours}.items():
        steps.check_probe(case, name, build().probe(*batch), expected)
    for key in expected:
        with pytest.raises(AssertionError, match=f"idler's {key}"):
            steps.check_probe(case, "idler", {**expected, key: 0 * expected[key]}, expected)


def test_they_can_be_chosen_and_have_sources():
    assert [case.name for case in cases.select(["dlrm"])] == ["dlrm_65536", "dlrm_2048", "dlrm_128"]
    for case in cases.ALL_CASES:
        used = dependencies.definitions_used(fingerprint._gathered(case.code)[1])
        assert any("@triton.jit" in text or "@gluon.jit" in text for text in used.values()), case.name
    with pytest.raises(FileNotFoundError, match="renamed"):
        steps.package_files("kernels/linear.py", "kernels/renamed.py")


@pytest.mark.gpu
@every_case
def test_a_case_runs_and_is_stored(case, tmp_path):
    result = runner.run(case, quick=True)
    assert {*result.left_out} == {"max-autotune"} & {*case.peers} == {*case.peers} - {*result.peers}
    results.save(result, tmp_path)
    assert results.load(tmp_path) == [result] and min(result.peak_bytes.values()) > 0
    assert case.title in tables.memory_table([result])
