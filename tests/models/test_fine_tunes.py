"""A fine-tune survives every usual way of saving and resuming it."""

import copy
import json
import pickle

import peft
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lecture_code.models import gpt2, lora
from lecture_code.models.lora import peft_rules
from tests.models.test_adapters import mlp, randomise, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL = {"vocab_size": 40, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**LLAMA, **SMALL),
    "tied": lambda: transformers.LlamaConfig(**LLAMA, **SMALL, tie_word_embeddings=True),
    "gpt2": lambda: transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=16, **SMALL),
}
Causal = transformers.AutoModelForCausalLM


@pytest.fixture
def base(tmp_path):
    """Loads a base model from a folder, as often as it is called."""

    def load(kind="llama", auto=Causal):
        if not (tmp_path / kind).exists():
            Causal.from_config(CONFIGS[kind]()).save_pretrained(tmp_path / kind)
        return auto.from_pretrained(tmp_path / kind)

    return load


def tuned(model, targets, **options):
    lora.add_adapters(model, targets, rank=2, fused=False, **options)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.detach().add_(0.3 * torch.randn_like(parameter))
    return model


def loaded(model, folder):
    lora.load_adapters(model, folder, fused=False)
    return model


def logits(model):
    out = model.cpu().eval()(input_ids=IDS) if hasattr(model.config, "model_type") else model.eval()(IDS)
    return getattr(out, "logits", out)


def assert_same_logits(*models):
    for model in models[1:]:
        torch.testing.assert_close(logits(model), logits(models[0]), atol=1e-4, rtol=1e-4)


def trained(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("how", ["adapted", "merged", "removed", "copied"])
@pytest.mark.parametrize(
    ("kind", "targets"), [("llama", "all-linear"), ("tied", ["q_proj", "lm_head"]), ("gpt2", "all-linear")]
)
def test_save_pretrained_gives_back_the_fine_tune(kind, targets, how, base, tmp_path):
    model = tuned(base(kind), targets)
    expected = logits(model)
    assert (expected - logits(base(kind))).abs().max() > 0.1
    if how == "merged":
        lora.merge_adapters(model)
    elif how == "removed":
        lora.remove_adapters(model, merge=True)
    elif how == "copied":
        model = copy.deepcopy(model)
    before = snapshot(model), model.config.tie_word_embeddings
    model.save_pretrained(tmp_path / "out")
    assert (snapshot(model), model.config.tie_word_embeddings) == before
    (tmp_path / kind).rename(tmp_path / "gone")  # The folder stands by itself.
    torch.testing.assert_close(
        logits(Causal.from_pretrained(tmp_path / "out")), expected, atol=1e-4, rtol=1e-4
    )
    assert (tmp_path / "out" / "adapter_config.json").exists() == (how in ("adapted", "copied"))


@pytest.mark.parametrize(
    ("kind", "unfrozen"), [("tied", "embed"), ("gpt2", "c_attn.bias"), ("llama", "model.norm")]
)
def test_a_reopened_checkpoint_can_be_saved_again(kind, unfrozen, base, tmp_path):
    model = tuned(base(kind), "all-linear")
    for name, parameter in model.named_parameters():
        if unfrozen in name:
            parameter.requires_grad_().detach().add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained(first := tmp_path / "first")
    Causal.from_pretrained(first).save_pretrained(second := tmp_path / "second")
    lora.save_adapters(model, alone := tmp_path / "alone")
    for auto in Causal, peft.AutoPeftModelForCausalLM:
        assert_same_logits(model, *(auto.from_pretrained(folder) for folder in (first, second, alone)))


def test_adapters_that_were_put_into_a_part_of_the_model_are_saved_with_it(base, tmp_path):
    model = base()
    tuned(model.model.layers[1], "q_proj")
    model.save_pretrained(tmp_path / "out")
    assert_same_logits(model, Causal.from_pretrained(tmp_path / "out"))


@pytest.mark.parametrize("merge", [lora.merge_adapters, lambda m: lora.remove_adapters(m, merge=True)])
def test_merged_weights_are_not_saved_beside_their_adapter(merge, base, tmp_path):
    (model := tuned(base(), "q_proj")).save_pretrained(tmp_path / "out")
    merge(model)
    with pytest.raises(ValueError, match="a second time"):
        model.save_pretrained(tmp_path / "out")
    assert_same_logits(model, Causal.from_pretrained(tmp_path / "out"))


def test_a_trainer_resumes_to_the_bit_and_saves_the_fine_tune(base, tmp_path):
    def trainer(name):
        arguments = transformers.TrainingArguments(
            tmp_path / name, max_steps=4, save_steps=2, learning_rate=0.05, per_device_train_batch_size=2,
            use_cpu=True, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        model = tuned(base(), "q_proj", modules_to_save="lm_head")
        return transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in IDS]
        )

    (whole := trainer("whole")).train()
    (resumed := trainer("resumed")).train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    resumed.save_model(tmp_path / "out")
    by_peft = peft.PeftModel.from_pretrained(base(), tmp_path / "out")
    assert_same_logits(
        whole.model, Causal.from_pretrained(tmp_path / "out"), loaded(base(), tmp_path / "out"), by_peft
    )


@pytest.mark.parametrize(
    ("kind", "targets", "unfrozen", "whole"),
    [
        ("llama", "q_proj", "lm_head", ["lm_head"]),
        ("llama", "q_proj", "model.norm", ["model.norm"]),
        ("llama", "lm_head", None, None),
        ("tied", "lm_head", None, None),
        ("tied", "q_proj", "lm_head", None),
        ("gpt2", "c_attn", "c_attn.bias", None),
        ("gpt2", "c_attn", "attn.c_proj", ["transformer.h.0.attn.c_proj"]),
    ],
)
def test_all_that_was_trained_is_saved(kind, targets, unfrozen, whole, base, tmp_path):
    model = tuned(base(kind), targets)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if unfrozen and unfrozen in name:
            parameter.requires_grad_().detach().add_(torch.randn_like(parameter))
    lora.save_adapters(model, folder := tmp_path / "out")
    assert json.loads((folder / "adapter_config.json").read_text())["modules_to_save"] == whole
    again = loaded(base(kind), folder)
    assert_same_logits(model, again, peft.AutoPeftModelForCausalLM.from_pretrained(folder))
    assert trained(again) == trained(model)
    stored = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    assert ("base_model.model.lm_head.base_layer.weight" in stored) == (targets == "lm_head")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("tied", {"modules_to_save": ["lm_head"]}),
        ("tied", {"modules_to_save": ["lm_head", "embed_tokens"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        (
            "llama",
            {"alpha_pattern": {"layers...self_attn.q_proj": 64}, "rank_pattern": {r"1\..*\.(q|v)_proj": 3}},
        ),
        ("gpt2", {"target_modules": "all-linear", "bias": "all"}),
        ("gpt2", {"bias": "lora_only"}),
    ],
    ids=str,
)
def test_what_peft_trained_is_loaded_and_can_be_saved_again(kind, settings, base, tmp_path):
    theirs = peft.get_peft_model(base(kind), peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.detach().add_(0.1 * torch.randn_like(parameter))
    theirs.save_pretrained(tmp_path / "theirs")
    ours = loaded(base(kind), tmp_path / "theirs")
    assert len(trained(ours)) == len(trained(theirs))
    lora.save_adapters(ours, tmp_path / "ours")
    again = loaded(base(kind), tmp_path / "ours")
    assert_same_logits(theirs, ours, again, peft.PeftModel.from_pretrained(base(kind), tmp_path / "ours"))
    lora.remove_adapters(ours, merge=True)
    ours.save_pretrained(tmp_path / "whole")
    assert_same_logits(theirs, Causal.from_pretrained(tmp_path / "whole"))


def test_a_classifiers_random_head_is_saved_though_it_is_frozen(base, tmp_path):
    classifier = transformers.AutoModelForSequenceClassification
    model = tuned(base(auto=classifier), "all-linear")
    assert "score" not in lora.adapters(model)
    lora.save_adapters(model, folder := tmp_path / "out")
    by_peft = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder)
    assert_same_logits(model, loaded(base(auto=classifier), folder), by_peft)


def test_a_model_without_a_task_opens_with_the_plain_auto_class(base, tmp_path):
    lora.save_adapters(model := tuned(base(auto=transformers.AutoModel), "v_proj"), tmp_path / "out")
    torch.testing.assert_close(peft.AutoPeftModel.from_pretrained(tmp_path / "out")(IDS)[0], model(IDS)[0])


def test_a_second_fine_tune_is_saved_with_the_first_that_it_stands_on(base, tmp_path):
    lora.remove_adapters(model := tuned(base(), ["q_proj", "up_proj"]), merge=True)
    lora.save_adapters(tuned(model, "q_proj"), folder := tmp_path / "out")
    assert_same_logits(model, loaded(base(), folder), peft.AutoPeftModelForCausalLM.from_pretrained(folder))


def test_one_fine_tune_takes_anothers_place_whole(base, tmp_path):
    lora.save_adapters(tuned(base("tied"), "q_proj", modules_to_save=["norm", "lm_head"]), tmp_path / "a")
    lora.save_adapters(second := tuned(base("tied"), "q_proj"), tmp_path / "b")
    model = loaded(loaded(base("tied"), tmp_path / "a"), tmp_path / "b")
    assert_same_logits(second, model)
    lora.remove_adapters(loaded(model, tmp_path / "a"), merge=False)
    assert_same_logits(base("tied"), model)


def test_an_adapter_is_saved_beside_its_base_and_not_beside_its_merged_weights(base, tmp_path):
    lora.save_adapters(model := tuned(base("gpt2"), "c_attn"), tmp_path / "gpt2")
    lora.merge_adapters(model)
    model.save_pretrained(tmp_path / "out")
    with pytest.raises(ValueError, match="not these adapters' base"):
        lora.save_adapters(model, tmp_path / "out")
    assert_same_logits(model, base("gpt2"), Causal.from_pretrained(tmp_path / "out"))


def test_a_checkpoint_has_the_names_that_a_trainer_looks_for(tmp_path):
    """transformers stores a ViT under the names of an earlier release."""
    transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **LLAMA)).save_pretrained(
        tmp_path / "a"
    )
    model, image = (
        tuned(transformers.ViTModel.from_pretrained(tmp_path / "a"), "all-linear"),
        torch.randn(1, 3, 8, 8),
    )
    model.save_pretrained(tmp_path / "out")
    assert (
        safetensors.torch.load_file(tmp_path / "out" / "model.safetensors").keys()
        == model.state_dict().keys()
    )
    torch.testing.assert_close(
        transformers.ViTModel.from_pretrained(tmp_path / "out")(image)[0], model(image)[0]
    )


def test_new_tokens_are_saved(base, tmp_path):
    model, again = base(), base()
    model.resize_token_embeddings(44, mean_resizing=False)
    lora.save_adapters(tuned(model, "q_proj"), tmp_path / "out")
    with pytest.raises(ValueError, match="resize the model's token embeddings first"):
        loaded(again, tmp_path / "out")
    again.resize_token_embeddings(44, mean_resizing=False)
    assert_same_logits(model, loaded(again, tmp_path / "out"))


def test_our_gpt2_stores_trained_weights_as_transformers_lays_them_out(base, tmp_path):
    base("gpt2")
    ours = tuned(gpt2.load(tmp_path / "gpt2", fused=False), "c_attn", modules_to_save=["attn.c_proj", "wte"])
    lora.save_adapters(ours, folder := tmp_path / "out")
    again = loaded(gpt2.load(tmp_path / "gpt2", fused=False), folder)
    assert_same_logits(ours, again, peft.AutoPeftModelForCausalLM.from_pretrained(folder))

    config = peft.LoraConfig(modules_to_save=["wte"])
    peft.get_peft_model(base("gpt2"), config).save_pretrained(folder)
    with pytest.raises(ValueError, match="trained apart from the head"):
        loaded(again, folder)


def test_what_was_trained_and_frozen_again_and_batch_statistics_are_saved(tmp_path):
    first = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2), nn.Sequential(*mlp()[:3]))
    model, x = copy.deepcopy(first), torch.randn(8, 4)
    lora.add_adapters(model, "3.0", fused=False)
    model[2].requires_grad_()
    model[:3](x).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    lora.save_adapters(model.requires_grad_(False), tmp_path)
    for again in (
        loaded(copy.deepcopy(first), tmp_path),
        peft.PeftModel.from_pretrained(first, tmp_path).model,
    ):
        torch.testing.assert_close(again.cpu().eval()[1].running_mean, model[1].running_mean)
        torch.testing.assert_close(again[2](torch.ones(6)), model[2](torch.ones(6)))


@pytest.mark.parametrize("rank", [2, 5])
def test_an_optimiser_trains_on_after_load_adapters(rank, tmp_path):
    model, x = tuned(mlp(), "2.0", modules_to_save="3"), torch.randn(5, 20)
    source = copy.deepcopy(model)
    lora.remove_adapters(source, merge=False)
    lora.add_adapters(source, "2.0", rank=rank, fused=False, modules_to_save="3")
    lora.save_adapters(randomise(source), tmp_path)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, source)]
    lora.merge_adapters(model)
    lora.load_adapters(model, tmp_path)
    for each, optimizer in zip((model, source), optimizers, strict=True):
        each(x).sum().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert not model[2][0].fused and model[2][0].lora_a.grad.any()


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: torch.compile(m, backend="aot_eager", fullgraph=True)]
)
def test_training_while_merged_is_refused(wrap):
    model, x = tuned(mlp(), "0", modules_to_save="3"), torch.randn(5, 20, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    lora.merge_adapters(model)
    out = wrap(model)(x)
    with pytest.raises(RuntimeError, match="unmerge_adapters"):
        out.sum().backward()
    torch.testing.assert_close(torch.autograd.grad(model(x).sum(), x)[0], expected)


def test_compiling_changes_no_name(base, tmp_path):
    model = base()
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    compiled = torch.compile(model, backend="eager")
    names = lora.add_adapters(compiled, ["layers.0.self_attn.q_proj"], fused=False, modules_to_save="lm_head")
    assert names == list(lora.adapters(compiled)) == ["model.layers.0.self_attn.q_proj"]
    lora.save_adapters(randomise(compiled), folder := tmp_path / "out")
    assert not any(b"_orig_mod" in path.read_bytes() for path in folder.iterdir())
    plain = loaded(base(), folder)
    assert lora.load_adapters(compiled, folder) == names
    assert_same_logits(model, plain, peft.AutoPeftModelForCausalLM.from_pretrained(folder))


def test_conv1d_runs_on_the_kernel_and_comes_back_as_it_was(base, device):
    model = base("gpt2")
    before, eager = repr(model), logits(tuned(model, ["c_attn", "c_proj"]))
    for layer in lora.adapters(model).values():
        layer.fused = True
    torch.testing.assert_close(model.to(device)(IDS.to(device)).logits.cpu(), eager, atol=1e-4, rtol=1e-4)
    lora.remove_adapters(model, merge=True)
    assert repr(model) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("trained_before", [True, False])
@pytest.mark.parametrize("whole", [[], ["2"]])
def test_a_copy_knows_what_was_trained(duplicate, trained_before, whole, tmp_path):
    def train(model):
        model[2].requires_grad_()
        model(x).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return model.requires_grad_(False)

    x, plain = torch.randn(3, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    lora.add_adapters(model := copy.deepcopy(plain), "0", fused=False, modules_to_save=whole)
    model = duplicate(duplicate(train(model))) if trained_before else train(duplicate(duplicate(model)))
    lora.save_adapters(model, tmp_path)
    assert not torch.allclose(model(x), plain(x))
    torch.testing.assert_close(loaded(copy.deepcopy(plain), tmp_path)(x), model(x))
    if whole:
        lora.remove_adapters(model, merge=False)
        torch.testing.assert_close(model(x), plain(x))
        assert b"lecture_code" not in pickle.dumps(model)


def test_a_pickled_model_keeps_its_adapters():
    model, x = tuned(mlp(), "0"), torch.randn(5, 20)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))


@given(st.text("a.*+?(){}|[]\\1,", max_size=16))
def test_a_pattern_is_refused_or_quick_to_match(pattern):
    try:
        peft_rules.check_patterns("rank_pattern", {pattern: 3})
    except ValueError as error:
        assert "regular expression" in str(error)
    else:
        assert peft_rules.setting_for("a" * 60 + "!", {"r": {pattern: 3}}, "r", 8) in (3, 8)
