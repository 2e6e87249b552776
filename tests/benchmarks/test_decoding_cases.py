"""The decoding cases, shrunk. Their timing needs a GPU."""

import dataclasses

import pytest
import torch

from lecture_code import hardware
from lecture_code.benchmarks import (
    decoding_cases,
    decoding_ladder,
    decoding_steps,
    results,
    runner,
    steps,
    tables,
    targets,
)
from lecture_code.benchmarks.results import Timing
from lecture_code.kernels.sample import sampling_probabilities
from lecture_code.lab import internals, timing
from lecture_code.models import llama
from lecture_code.models.gpt2 import GPT2Config
from lecture_code.resources import course_path

# The weights are large, so that a wrong position or a wrong key shows in the logits.
TINY = {
    "vocab_size": 96, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True, "initializer_range": 0.15,
}  # fmt: skip
DTYPE = torch.bfloat16 if hardware.has_gpu() else torch.float32  # FlashAttention and the int4 product insist.
SMALL = [
    decoding_cases.llama_case("tiny", TINY, 1, 5, dtype=DTYPE),
    decoding_cases.llama_case("tiny", TINY, 1, 5, bits=4, dtype=DTYPE),
    decoding_cases.llama_case("tiny", TINY, 3, 16, dtype=DTYPE),
    decoding_cases.gpt2_case(GPT2Config(vocab_size=96, n_positions=40, n_embd=32, n_head=2, n_layer=1), 5),
]
every_case = pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)


@pytest.fixture
def graphs(monkeypatch):
    """What was compiled. Without a GPU, the CPU's int4 product stands in: it has the same scales and zeros."""
    compiled, compile = [], torch.compile
    torch.compiler.reset()

    def backend(graph, _):
        compiled.append(graph)
        return graph

    def pack(pairs, tiles):
        assert pairs.dtype == torch.uint8 and 2 * pairs.shape[1] % (16 * tiles) == 0
        q = torch.stack([pairs >> 4, pairs & 15], -1).flatten(1)
        return torch._convert_weight_to_int4pack_for_cpu(q.int(), tiles)

    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend=backend, fullgraph=True))
    if not hardware.has_gpu():
        monkeypatch.setattr(torch, "_convert_weight_to_int4pack", pack)
        monkeypatch.setattr(torch, "_weight_int4pack_mm", torch._weight_int4pack_mm_for_cpu)
    return compiled


@every_case
def test_the_contenders_agree_and_stay_at_one_position(case, graphs):
    (tokens,), expected = case.draw()[0], None
    case = dataclasses.replace(case, tolerance=1e-4) if case.dtype == torch.float32 else case
    for name, build in {**case.peers, "ours": case.ours}.items():
        contender = build()
        first = contender.probe(tokens)
        steps.check_probe(case, name, first, expected := expected or first)
        assert torch.equal(contender.step(tokens), first["logits"].argmax(-1)), name
        contender.step(tokens + 1)
        assert torch.equal(contender.probe(tokens)["logits"], first["logits"]), name
    if not hardware.has_gpu():  # All layers share one of transformers' and three of lean's.
        assert len(graphs) == ("torch.compile" in case.peers) + 3 * ("lean" in case.peers)


def test_our_step_gives_the_token_that_generate_gives():
    model, (prompts, _) = decoding_steps.random_llama(TINY, DTYPE), decoding_cases.draw_text(96, 1, 5)
    model.generation_config.eos_token_id = None
    text = llama.generate(model, prompts, 2)
    assert SMALL[0].ours().step(text[:, -2]) == text[:, -1]


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_the_bytes_of_a_step_are_those_of_its_tensors(bits):
    base, (prompts, _) = decoding_steps.random_llama(TINY), decoding_cases.draw_text(96, 3, 7)
    model = base if bits == 16 else decoding_steps.quantized(base, bits)
    read = [t for name, t in model.state_dict().items() if "_proj." in name or "lm_head." in name]
    read += [t for cache in decoding_steps.static_caches(base, prompts) for t in cache[:2]]
    assert sum(tensor.nbytes for tensor in read) == decoding_cases.step_bytes(TINY, 3, 7, bits)


def test_the_shares_of_a_copy_and_the_gain_of_4_bits_are_judged():
    def result(case, floors):
        us = floors * case.least_bytes / 2e6
        return dataclasses.replace(
            results.load(course_path("data", "benchmarks"))[0], case=case.name, title=case.name, targets={},
            eager_target=None, copy_gb_per_s=2000, ours={"Triton": Timing(us, us, us, 1)},
            peers={"lean": Timing(2 * us, 2 * us, 2 * us, 1)},
        )  # fmt: skip

    plain, int4, long, _ = decoding_cases.CASES
    measured = [result(plain, 1.25), result(int4, 1.25), result(long, 2)]
    gain, share = tables.verdicts(measured)
    assert (gain.speedup, gain.met) == (pytest.approx(plain.least_bytes / int4.least_bytes), True)
    assert (share.speedup, share.met) == (pytest.approx(0.5), False)
    assert "40% (lean) | 80%" in tables.bandwidth_table(measured)


def test_the_lessons_experiments_run_and_the_rungs_agree(monkeypatch):
    if not hardware.has_gpu():
        monkeypatch.setattr(timing, "graphed", lambda function: function)
        monkeypatch.setattr(timing, "wall_us", lambda function, **_: (function(), 1.0)[1])
    shape = TINY | {"num_hidden_layers": 1}
    assert max(rung["error"] for rung in decoding_ladder.climb(shape, 21).values()) < 0.05
    assert [*decoding_ladder.sweep(shape, torch.nn.functional.linear, (1, 3))] == [1, 3]


def test_the_ladders_sort_draws_from_the_distribution_that_the_kernel_does():
    torch.manual_seed(0)
    logits = 2 * torch.randn(30)
    expected = 4000 * sampling_probabilities(logits, decoding_ladder.TEMPERATURE, top_p=decoding_ladder.TOP_P)
    counts = decoding_ladder.by_sorting(logits.expand(4000, -1)).bincount(minlength=30)
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()


@pytest.mark.gpu
def test_the_int4_product_has_the_layout_that_its_docstring_says():
    q, x = torch.randint(16, (16, 128), device="cuda"), torch.eye(128, device="cuda", dtype=torch.bfloat16)
    packed = internals.int4_pack((q[:, 0::2] << 4 | q[:, 1::2]).byte())
    assert torch.equal(
        internals.int4_matmul(x, packed, x.new_tensor([2, 1]).repeat(2, 16, 1)).T, 2 * (q - 8) + 1
    )


@pytest.mark.gpu
@every_case
def test_a_case_runs(case, graphs, monkeypatch):
    monkeypatch.setitem(targets.TARGETS, case.name, targets.Target(1.0))
    assert {*runner.run(case).peers} == {*case.peers}
