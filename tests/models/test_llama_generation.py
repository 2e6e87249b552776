"""`llama.generate` gives transformers' tokens."""

import collections

import peft
import pytest
import torch
import transformers
from torch import nn

from lecture_code.kernels.sample import sampling_probabilities
from lecture_code.models import llama, lora
from lecture_code.models.decoding import cache, fused, loop
from tests.cards import assume_card
from tests.models.test_llama import FAMILIES, VOCABULARY, build, draw_batch

pytestmark = pytest.mark.filterwarnings("error:the model's own code runs")
WINDOWS = {
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
}


def prompts(device, padding=None, batch=2):
    drawn = draw_batch(device, padding)
    ids = drawn["input_ids"]
    return ids[-batch:], drawn.get("attention_mask", torch.ones_like(ids))[-batch:]


def theirs(model, ids, mask, count):
    out = model.eval().generate(
        input_ids=ids, attention_mask=mask, max_new_tokens=count, do_sample=False,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    return out.sequences, torch.stack(out.logits)


@pytest.fixture
def logits(monkeypatch):
    """Those of every step, which a few equal tokens would say little of. A graph writes them anew at each replay."""
    kept, choose = {}, loop._Progress.choose

    def choose_and_keep(self, logits):
        if self not in kept:
            kept[self] = logits.new_zeros(64, *logits.shape)
        kept[self].index_copy_(0, self.count, logits[None])
        choose(self, logits)

    monkeypatch.setattr(loop._Progress, "choose", choose_and_keep)
    return lambda: [*kept.values()][-1]


def assert_as_transformers(model, ids, mask, logits, count=6):
    tokens, expected = theirs(model, ids, mask, count)
    assert llama.generate(model, ids, count, attention_mask=mask).tolist() == tokens.tolist()
    torch.testing.assert_close(logits()[: len(expected)], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family, batch, device, logits):
    model = build(device, family, layers=2, **WINDOWS.get(family, {}))
    assert_as_transformers(model, *prompts(device, "left", batch), logits)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "settings",
    [
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}},
        {"adapters": {}},
        {"adapters": {"target_modules": ["v_proj", "up_proj", "lm_head"], "r": 20, "lora_dropout": 0.5}},
    ],
    ids=["biases", "yarn", "dynamic", "adapters", "some adapters"],
)
def test_other_settings(settings, batch, device, logits):
    assert_as_transformers(build(device, **settings), *prompts(device, None, batch), logits, count=5)


@pytest.mark.parametrize("merged", [False, True])
def test_a_patched_model_with_our_own_adapters(merged, device, logits):
    lora.add_adapters(model := build(device), "all-linear", rank=3)
    for name, parameter in model.named_parameters():
        if "lora_b" in name:
            nn.init.normal_(parameter, std=0.1)
    if merged:
        lora.merge_adapters(model)
    assert_as_transformers(llama.patch(model), *prompts(device, "left"), logits, count=3)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model(bits, batch, device, logits):
    model = build(device, "qwen2")
    model.config.intermediate_size = 64
    model = llama.quantize(type(model)(model.config).to(device), bits, group_size=32)
    assert_as_transformers(model, *prompts(device, None, batch), logits, count=5)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cards_tiles_in_16_bits(dtype, batch, device, logits, monkeypatch):
    """Each step's logits are as close to float32's, on the same tokens, as the model's own."""
    assume_card(monkeypatch)
    model, (ids, _) = build(device, dtype=dtype, adapters={}).eval(), prompts(device, None, batch)
    out = llama.generate(model, ids, 5)[:, :-1]
    with torch.no_grad():
        own, exact = (
            model.to(each)(out).logits[:, -5:].transpose(0, 1).float() for each in (dtype, torch.float32)
        )
    assert (logits()[:5] - exact).norm() < 2 * (own - exact).norm()


def test_under_autocast_a_step_keeps_the_weights_dtype(device, monkeypatch):
    model, ids, dtypes, choose = build(device), prompts(device)[0], [], loop._Progress.choose
    monkeypatch.setattr(
        loop._Progress, "choose", lambda self, logits: [dtypes.append(logits.dtype), choose(self, logits)]
    )
    with torch.autocast(device.type, torch.bfloat16):
        llama.generate(model, ids, 2)
    assert dtypes == [torch.bfloat16, torch.float32]


def test_padding_may_lie_anywhere_and_hold_anything(device):
    model, (ids, _) = build(device), prompts(device)
    mask = torch.rand(ids.shape, generator=torch.Generator().manual_seed(0)).to(device) < 0.6
    out = llama.generate(model, padded := ids.where(mask, -100), 4, attention_mask=mask)
    assert torch.equal(out[:, :-4], padded)
    for row, kept, continued in zip(ids, mask, out[:, -4:], strict=True):
        assert torch.equal(theirs(model, row[kept][None], None, 4)[0][0, -4:], continued)


def test_the_cache_grows_by_doubling(device, logits, monkeypatch):
    monkeypatch.setattr(loop, "FIRST_ROOM", 5)
    monkeypatch.setattr(cache, "BLOCK_SIZE", 4)
    sizes, reserve = [], fused.FusedDecoder.reserve
    monkeypatch.setattr(
        fused.FusedDecoder, "reserve", lambda self, steps: [sizes.append(steps), reserve(self, steps)]
    )
    assert_as_transformers(build(device), *prompts(device, "left"), logits, count=18)
    assert sizes == [5, 10, 17]


@pytest.mark.parametrize("pad", [0, None])
def test_ends_of_text(pad, device):
    model, (ids, mask) = build(device), prompts(device)
    free = theirs(model, ids, mask, 6)[0][:, -6:]
    model.generation_config.update(eos_token_id=[int(free[0, 1]), int(free[1, 3])], pad_token_id=pad)
    expected = theirs(model, ids, mask, 30)[0]
    assert expected.shape[1] <= ids.shape[1] + 4
    assert torch.equal(llama.generate(model, ids, 10**9), expected)  # It reserves no room for so many.


def test_sampling_follows_the_distribution_and_the_generator(device):
    model, ids = build(device).eval(), prompts(device)[0][:1].expand(400, -1)
    options = {"temperature": 0.7, "top_k": 5, "top_p": 0.9}
    first, again, other = (
        llama.generate(model, ids, 1, **options, generator=torch.Generator().manual_seed(seed))
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    p = sampling_probabilities(model(ids[:1]).logits[0, -1].detach(), **options)
    counts = first[:, -1].bincount(minlength=VOCABULARY)
    assert ((counts - 400 * p).abs() <= 4 * (400 * p * (1 - p)).sqrt()).all()


def test_each_step_draws_afresh(device):
    model = build(device)
    nn.init.zeros_(model.lm_head.weight)
    drawn = llama.generate(model, prompts(device)[0][:1], 10, temperature=1.0)[0, -10:]
    assert max(collections.Counter(drawn.tolist()).values()) <= 3


def rewritten(device):
    model = build(device)
    model.model.norm.forward = torch.neg
    return model


def hooked(device):
    model = build(device)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: -out)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (hooked, "model.layers.0.mlp has a hook"),
        (rewritten, "model.norm has had its forward replaced"),
        (lambda device: build(device, adapters={"use_dora": True}), "is a DoraLinearVariant"),
        (lambda device: build(device, hidden_act="relu"), "act_fn is a ReLU"),
        (lambda device: build(device, dtype=torch.float64), "torch.float64"),
        (
            lambda device: build(
                device, max_position_embeddings=13, rope_parameters={"rope_type": "dynamic", "factor": 9.0}
            ),
            "changes its angles past 13 tokens",
        ),
    ],
)
def test_what_cannot_be_fused_has_its_say(make, reason, device):
    ids, mask = prompts(device)
    with pytest.warns(UserWarning, match=reason):
        out = llama.generate(make(device), ids, 5)
    assert torch.equal(out, theirs(make(device), ids, mask, 5)[0])


def test_a_window_that_holds_no_key_is_refused(device):
    with pytest.raises(ValueError, match="window must be at least 1, got 0"):
        llama.generate(build(device, "mistral", sliding_window=0), prompts(device)[0], 3)


def test_the_model_is_left_as_it_was(device):
    model, ids = build(device, adapters={"lora_dropout": 0.5}), prompts(device)[0]
    model(input_ids=ids, output_hidden_states=True)  # It leaves hooks, which do nothing afterwards.
    model.lm_head.eval()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    llama.generate(model, ids.int(), 2)
    assert modes == [module.training for module in model.modules()] and torch.equal(
        state, torch.get_rng_state()
    )
    assert torch.equal(llama.generate(model, ids, 0), ids) and llama.generate(model, ids[:0], 3).numel() == 0


def test_what_trainer_leaves_behind_does_not_cost_the_kernels(device, tmp_path):
    model, batch = llama.patch(build(device, adapters={})), draw_batch("cpu")
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, bf16=True, gradient_checkpointing=True, use_cpu=device.type == "cpu",
        save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    rows = [{"input_ids": row, "labels": row} for row in batch["input_ids"]]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert "forward" in vars(model) and model.get_input_embeddings()._forward_hooks
    assert llama.generate(model, prompts(device)[0], 2).shape == (
        2,
        14,
    )  # Its warning would be an error here.


def test_logits_that_are_no_distribution(device):
    model = build(device)
    nn.init.constant_(model.model.norm.weight, torch.nan)
    with pytest.raises(ValueError, match="NaN"):
        llama.generate(model, prompts(device)[0], 5, temperature=1.0)


@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        (lambda ids: {"model": nn.Linear(2, 2)}, TypeError, "got a Linear"),
        (lambda ids: {"ids": ids.tolist()}, TypeError, "ids must be a tensor"),
        (lambda ids: {"ids": ids[0]}, ValueError, "batch, length"),
        (lambda ids: {"ids": ids[:, :0]}, ValueError, "at least one token"),
        (lambda ids: {"ids": ids + VOCABULARY}, IndexError, "below 70"),
        (lambda ids: {"attention_mask": ids[0]}, ValueError, "attention_mask must have shape"),
        (lambda ids: {"attention_mask": ids}, ValueError, "other values"),
        (lambda ids: {"attention_mask": 0 * ids}, ValueError, "at least one token"),
        (lambda ids: {"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        (lambda ids: {"temperature": -1}, ValueError, "temperature"),
        (lambda ids: {"top_p": 2}, ValueError, "top_p"),
        (lambda ids: {"generator": 0}, TypeError, "generator"),
    ],
)
def test_bad_input_is_named(change, error, match, device):
    ids = prompts(device)[0]
    with pytest.raises(error, match=match):
        llama.generate(**{"model": build(device), "ids": ids, "max_new_tokens": 2} | change(ids))


def test_a_learned_prompt_is_refused(device):
    model = peft.get_peft_model(
        build(device), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(TypeError, match="PromptTuningConfig"):
        llama.generate(model, prompts(device)[0], 2)


@pytest.mark.gpu
def test_a_step_is_one_graph_and_calls_leave_no_memory_behind(device, monkeypatch):
    model, ids = build(device, dtype=torch.bfloat16), prompts(device)[0]
    steps, step = [], fused.FusedDecoder.step
    monkeypatch.setattr(fused.FusedDecoder, "step", lambda *args: steps.append(None) or step(*args))
    with torch.inference_mode():
        first, reserved = llama.generate(model, ids, 100), []
    assert len(steps) == 2, "one to compile, and one to capture"
    for _ in range(6):
        assert torch.equal(llama.generate(model, ids, 100), first)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]
