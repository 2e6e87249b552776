"""GPT-2 with small random weights, held to transformers' on whichever device there is."""

import copy
import dataclasses
from unittest import mock

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lecture_code import lab
from lecture_code.models import gpt2, lora
from lecture_code.models.gpt2 import fused as fused_gpt2
from lecture_code.models.gpt2.fused import fused_loss
from tests.promises.test_tracing import transposed

SMALL = gpt2.GPT2Config(
    vocab_size=203, n_positions=160, n_embd=48, n_layer=2, n_head=2,
    embd_pdrop=0, attn_pdrop=0, resid_pdrop=0, eos_token_id=None,
)  # fmt: skip
both_ways = pytest.mark.parametrize("fused", [False, True], ids=["eager", "fused"])


def randomised(model):
    """Biases of 0, gains of 1 and tiny weights would hide most mistakes."""
    for name, parameter in model.named_parameters():
        mean = 1.0 if "ln_" in name and name.endswith("weight") else 0.0
        nn.init.normal_(
            parameter, mean, std=0.2 if parameter.ndim == 1 else 1.4 * min(parameter.shape) ** -0.5
        )
    return model.eval()


def their_model(config=SMALL):
    return randomised(
        transformers.GPT2LMHeadModel(transformers.GPT2Config.from_dict(config.to_transformers()))
    )


def pair(folder, device, config=SMALL, dtype=torch.float32, fused=True):
    theirs = their_model(config).to(dtype)
    theirs.save_pretrained(folder)
    return gpt2.load(folder, fused=fused, device=device, dtype=dtype), theirs.to(device)


def tokens(device, *shape):
    return torch.randint(SMALL.vocab_size, shape).to(device)


def assert_as_close(actual, theirs, exact, name=""):
    """The kernels' rule, on the norm of the error: after many layers the largest one is a matter of luck."""
    error, their_error = ((each.double() - exact).norm().item() for each in (actual, theirs))
    assert actual.shape == exact.shape
    assert error <= 2 * their_error + torch.finfo(actual.dtype).eps * exact.norm().item(), name


def their_results(model, ids, labels):
    logits = model(ids).logits
    loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    grads = dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))
    turned = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
    return {"logits": logits, "loss": loss} | {n: g.T if n.endswith(turned) else g for n, g in grads.items()}


def our_results(model, ids, labels):
    (loss := model.loss(ids, labels)).backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"logits": model(ids), "loss": loss} | grads


@pytest.mark.parametrize(
    ("fused", "dtype", "autocast"),
    [
        (False, torch.float32, False),
        (True, torch.float32, False),
        (True, torch.float16, False),
        (True, torch.bfloat16, False),
        (True, torch.float32, True),
    ],
    ids=str,
)
def test_logits_loss_and_gradients_match_transformers(fused, dtype, autocast, device, tmp_path):
    ours, theirs = pair(tmp_path, device, dtype=dtype, fused=fused)
    ids = tokens(device, 2, 75)
    labels = ids.masked_fill(ids % 5 == 0, -100)
    exact = their_results(copy.deepcopy(theirs).double(), ids, labels)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        found, expected = our_results(ours, ids, labels), their_results(theirs, ids, labels)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert tensor.dtype == expected[name].dtype, name
        if autocast and name == "loss":  # A float32 number, but no more exact than its logits.
            tensor = tensor.bfloat16()
        assert_as_close(tensor, expected[name], exact[name], name)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_at_full_width_and_length_on_a_gpu(dtype, device, tmp_path):
    ours, theirs = pair(tmp_path, device, gpt2.GPT2Config(n_layer=2), dtype)
    ids = torch.randint(50257, (2, 1024), device=device)
    exact = their_results(copy.deepcopy(theirs).double(), ids, ids)
    expected = their_results(theirs, ids, ids)
    for name, tensor in our_results(ours, ids, ids).items():
        assert_as_close(tensor, expected[name], exact[name], name)


def test_the_loss_is_transformers_and_takes_label_smoothing(device, tmp_path):
    ours, theirs = pair(tmp_path, device)
    ids = tokens(device, 2, 9)
    out = theirs(ids, labels=ids)
    torch.testing.assert_close(ours.loss(ids.int()), out.loss)
    smoothed = nn.functional.cross_entropy(out.logits[:, :-1].mT, ids[:, 1:], label_smoothing=0.2)
    torch.testing.assert_close(ours.loss(ids, label_smoothing=0.2), smoothed)


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_padding_the_vocabulary_changes_neither_loss_nor_gradients(smoothing, dtype, device):
    def results(loss, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in (hidden, embedding)]
        return (value := loss(*leaves, target, smoothing)), *torch.autograd.grad(value, leaves)

    def eager(hidden, embedding, target, smoothing):
        return nn.functional.cross_entropy(hidden @ embedding.T, target, label_smoothing=smoothing)

    hidden, embedding = (0.5 * torch.randn(n, 24, device=device).to(dtype) for n in (256, 203))
    target = tokens(device, 256)
    target[:3] = torch.tensor([-100, 0, 202])
    runs = results(fused_loss, dtype), results(eager, dtype), results(eager, torch.float64)
    for found in zip(*runs, strict=True):
        assert_as_close(*found)


@both_ways
def test_greedy_tokens_match_transformers(fused, device, tmp_path):
    ours, theirs = pair(tmp_path, device, fused=fused)
    ids = tokens(device, 3, 5)
    expected = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, do_sample=False)
    assert len(expected[:, 5:].unique()) > 8  # A model that repeats itself would prove little.
    assert torch.equal(gpt2.generate(ours, ids, 8), expected)


@pytest.mark.parametrize("rows", [1, 3])
def test_generation_ends_as_transformers_does(rows, device, tmp_path):
    ours, theirs = pair(tmp_path, device, fused=False)
    ids = tokens(device, rows, 5)
    eos = gpt2.generate(ours, ids, 3)[0, -1].item()
    ours.config = dataclasses.replace(SMALL, eos_token_id=eos)
    expected = theirs.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=9, eos_token_id=eos, pad_token_id=eos
    )
    assert (expected.shape[1] < 14) == (rows == 1)
    assert torch.equal(gpt2.generate(ours, ids, 9), expected)


@both_ways
@pytest.mark.parametrize("adapted", [False, True], ids=["plain", "adapted"])
def test_prompts_of_unequal_length_continue_as_they_would_alone(fused, adapted, device):
    model, ids = randomised(gpt2.GPT2(SMALL, fused=False)).to(device), tokens(device, 3, 7)
    if adapted:
        lora.add_adapters(model, ["c_attn", "c_fc"], rank=2)
        randomised(model)
    mask = torch.arange(7, device=device) >= torch.tensor([[4], [0], [4]], device=device)
    expected = [gpt2.generate(model, row[kept][None], 6)[0, -6:] for row, kept in zip(ids, mask, strict=True)]
    model.fused = fused
    assert torch.equal(gpt2.generate(model, ids, 6, attention_mask=mask)[:, -6:], torch.stack(expected))


def test_sampling_follows_the_temperature_and_top_k(device):
    model, ids = randomised(gpt2.GPT2(SMALL, fused=False)).to(device), tokens(device, 1, 2)

    def draw(**options):
        generator = torch.Generator(device).manual_seed(1)
        return gpt2.generate(model, ids.expand(4000, 2), 1, generator=generator, **options)[:, -1]

    best = model(ids)[0, -1].topk(4)
    drawn = draw(temperature=0.4, top_k=4)
    counts = drawn.bincount(minlength=SMALL.vocab_size)[best.indices]
    assert counts.sum() == 4000 and torch.equal(drawn, draw(temperature=0.4, top_k=4))
    torch.testing.assert_close(counts / 4000, (best.values / 0.4).softmax(0), atol=0.03, rtol=0)
    assert (draw(temperature=1e-300, top_k=10**9) == best.indices[0]).all()


@both_ways
@settings(max_examples=5)
@given(st.lists(st.integers(1, 40), min_size=2, max_size=3), st.integers(1, 2), st.sampled_from([1, 2]))
def test_a_sequence_fed_in_pieces_gives_the_same_logits(fused, device, pieces, batch, heads):
    torch.manual_seed(0)
    model = randomised(gpt2.GPT2(dataclasses.replace(SMALL, n_head=heads), fused=False)).to(device)
    ids, cache = tokens(device, batch, sum(pieces)), gpt2.KVCache(128)
    with torch.no_grad():
        whole, model.fused = model(ids), fused
        found = torch.cat([model(piece, cache) for piece in ids.split(pieces, dim=1)], dim=1)
    torch.testing.assert_close(found, whole, atol=1e-4, rtol=1e-4)
    assert cache.length == sum(pieces) and cache.nbytes == 2 * 2 * batch * 128 * 48 * 4


@both_ways
@pytest.mark.parametrize("shape", [(0, 3), (2, 0)], ids=str)
def test_no_tokens_give_no_logits(fused, shape, device):
    assert gpt2.GPT2(SMALL, fused=fused).to(device)(tokens(device, *shape)).shape == (*shape, 203)


def test_a_block_is_seven_launches_and_pytorch_does_nothing():
    traffic = lab.watch(torch.no_grad()(gpt2.GPT2(SMALL).eval()), tokens("cpu", 2, 9))
    assert [launch.language for launch in traffic.launches] == ["Triton"] * (1 + 2 * 7 + 2)


def gradients_of(model, ids, **options):
    torch.manual_seed(5)
    return torch.autograd.grad(model.loss(ids), list(model.parameters()), **options)


def by_operations():
    return mock.patch.object(fused_gpt2, "whole_block", return_value=None)


@pytest.mark.parametrize("shape", [(2, 19), (1, 2)], ids=str)
def test_a_whole_block_has_its_operations_gradients_and_masks(shape, device):
    config = dataclasses.replace(SMALL, attn_pdrop=0.2, resid_pdrop=0.3)
    model, ids = randomised(gpt2.GPT2(config)).to(device).train(), tokens(device, *shape)
    x = torch.randn(*shape, config.n_embd, device=device)
    assert fused_gpt2.fused_block(model.transformer.h[0], x).add_(0).grad_fn.next_functions[0][
        0
    ].__class__.__name__ == ("WholeBlockBackward")
    with by_operations():
        expected = gradients_of(model, ids)
    for _ in range(2):  # On a GPU, the second follows the plans.
        torch.testing.assert_close(gradients_of(model, ids), expected, rtol=1e-4, atol=1e-5)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, transposed):
        torch.testing.assert_close(gradients_of(model, ids), expected, rtol=1e-4, atol=1e-5)


def test_a_whole_block_may_be_recorded_but_has_no_second_derivative(device):
    model, ids = randomised(gpt2.GPT2(SMALL)).to(device), tokens(device, 1, 5)
    weight = model.transformer.h[-1].mlp.c_fc.weight
    torch.testing.assert_close(gradients_of(model, ids, create_graph=True), gradients_of(model, ids))
    x = torch.randn(1, 5, SMALL.n_embd, device=device)
    (grad,) = torch.autograd.grad(
        fused_gpt2.fused_block(model.transformer.h[-1], x).sum(), weight, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="fused = False"):
        grad.square().sum().backward()


@pytest.mark.parametrize("recorded", [False, True])
def test_a_whole_block_takes_a_batch_of_gradients(recorded, device):
    block = randomised(gpt2.GPT2(SMALL)).to(device).transformer.h[0]
    x = torch.randn(2, 5, SMALL.n_embd, device=device, requires_grad=True)
    grad_outs = torch.randn(3, *x.shape, device=device)
    found, expected = (
        torch.autograd.grad(
            out, [x, *block.parameters()], grad_outs, create_graph=recorded, is_grads_batched=True
        )
        for out in (fused_gpt2.fused_block(block, x), block(x))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    if recorded:
        with pytest.raises(NotImplementedError, match="fused = False"):
            found[-2].square().sum().backward()


@pytest.mark.parametrize("name", ["ln_1", "attn.c_proj", "mlp.c_fc"])
def test_a_partly_frozen_block_trains_the_rest(name, device):
    model, ids = randomised(gpt2.GPT2(SMALL)).to(device), tokens(device, 1, 5)
    expected = dict(zip(model.parameters(), gradients_of(model, ids), strict=True))
    model.transformer.h[0].get_submodule(name).requires_grad_(False)
    model.loss(ids).backward()
    for parameter, grad in expected.items():
        torch.testing.assert_close(
            parameter.grad, grad if parameter.requires_grad else None, rtol=1e-4, atol=1e-5
        )


@both_ways
@pytest.mark.parametrize("rate", ["embd_pdrop", "attn_pdrop", "resid_pdrop"])
def test_each_dropout_acts_in_training_alone(fused, rate, device):
    config = dataclasses.replace(SMALL, n_layer=1, **{rate: 0.5})
    model, ids = randomised(gpt2.GPT2(config, fused=fused)).to(device), tokens(device, 2, 6)
    plain, greedy = model(ids), gpt2.generate(model, ids, 1)
    assert torch.equal(model(ids), plain)
    assert (model.train()(ids) - plain).abs().max() > 0.1
    assert torch.equal(gpt2.generate(model, ids, 1), greedy) and model.transformer.h[0].training


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_pass_to_and_from_peft_with_its_logits_and_gradients(device, tmp_path):
    ours, theirs = pair(tmp_path / "base", device)
    ids = tokens(device, 2, 20)
    base = ours(ids)
    lora.add_adapters(ours, ["c_attn", "c_proj", "c_fc"], rank=3, alpha=5)
    for layer in lora.adapters(ours).values():
        nn.init.normal_(layer.lora_b, std=0.2)
    lora.save_adapters(ours, tmp_path / "ours")
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "ours", is_trainable=True)
    found, expected = our_results(ours, ids, ids), their_results(theirs, ids, ids)
    assert (found["logits"] - base).abs().max() > 0.1
    torch.testing.assert_close(list(found.values()), list(expected.values()), atol=1e-4, rtol=1e-4)

    theirs.save_pretrained(tmp_path / "theirs")
    lora.load_adapters(again := gpt2.load(tmp_path / "base", device=device), tmp_path / "theirs")
    assert torch.equal(again(ids), found["logits"])
    lora.merge_adapters(again)
    torch.testing.assert_close(again(ids), found["logits"], atol=1e-4, rtol=1e-4)
    lora.remove_adapters(again, merge=True)
    gpt2.save(again, tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(device)
    torch.testing.assert_close(merged(ids).logits, found["logits"], atol=1e-4, rtol=1e-4)


def test_fine_tuning_lowers_the_loss_and_leaves_the_base_alone(device):
    config = dataclasses.replace(SMALL, n_layer=1, embd_pdrop=0.1, attn_pdrop=0.1, resid_pdrop=0.1)
    model, ids = randomised(gpt2.GPT2(config)).to(device), tokens(device, 1, 12)
    base, before = copy.deepcopy(model.state_dict()), model.loss(ids)
    lora.add_adapters(model, ["c_attn", "mlp.c_proj"], dropout_p=0.1)
    optimizer = torch.optim.Adam(model.train().parameters(), lr=0.03)
    for _ in range(4):
        optimizer.zero_grad()
        model.loss(ids).backward()
        optimizer.step()
    assert model.eval().loss(ids) < 0.8 * before
    assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in base.items())


def test_the_fused_loss_compiles_as_one_graph(device):
    model = randomised(gpt2.GPT2(dataclasses.replace(SMALL, n_layer=1))).to(device)
    ids, parameters = tokens(device, 2, 128), list(model.parameters())
    compiled = torch.compile(model.loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        *(torch.autograd.grad(loss(ids), parameters) for loss in (compiled, model.loss))
    )


@pytest.mark.gpu
def test_the_forward_pass_replays_as_a_cuda_graph(device):
    model = randomised(gpt2.GPT2(SMALL)).to(device).requires_grad_(False)
    ids, out = tokens(device, 2, 75), torch.empty(2, 75, 203, device=device)
    replay = lab.graphed(lambda: out.copy_(model(ids)))
    ids.copy_(tokens(device, 2, 75))
    replay()
    assert torch.equal(out, model(ids))


IDS, LONG = (torch.zeros(2, length, dtype=torch.int64) for length in (5, 128))


@both_ways
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model([[1, 2]]), TypeError, "ids must be a tensor of int64 or int32, got list"),
        (lambda model: model(IDS.float()), TypeError, "got torch.float32"),
        (lambda model: model(IDS[0]), ValueError, r"\[batch, length\], got \[5\]"),
        (lambda model: model(IDS.to("meta")), ValueError, "ids must be on cpu"),
        (lambda model: model(IDS + 203), IndexError, "range|203"),
        (lambda model: model(IDS.repeat(1, 33)), ValueError, "160 positions, and ids reach to 165"),
        (lambda model: model(IDS, IDS), TypeError, "cache must be a KVCache"),
        (lambda model: model(IDS, gpt2.KVCache(9)), ValueError, "torch.no_grad"),
        (lambda model: model.loss(IDS, IDS[:, 1:]), ValueError, r"labels must have shape \[2, 5\]"),
        (lambda model: model.loss(LONG, LONG + 203), IndexError, "203"),
        (lambda model: model.loss(IDS[:, :1]), ValueError, "at least 2 tokens"),
        (lambda model: gpt2.generate(model, IDS[:, :0], 1), ValueError, "at least one token"),
        (lambda model: gpt2.generate(model, IDS, 156), ValueError, "too few for a prompt of 5"),
        (lambda model: gpt2.generate(model, IDS, -1), ValueError, "max_new_tokens must"),
        (lambda model: gpt2.generate(model, IDS, 1, temperature=-1), ValueError, "temperature must"),
        (lambda model: gpt2.generate(model, IDS, 1, top_k=0), ValueError, "top_k must"),
        (lambda model: gpt2.KVCache(0), ValueError, "capacity must"),
        (lambda model: gpt2.GPT2(transformers.GPT2Config()), TypeError, "got transformers"),
    ],
)
def test_bad_input_is_named(fused, call, error, message):
    with pytest.raises(error, match=message):
        call(gpt2.GPT2(SMALL, fused=fused))


@torch.no_grad()
def test_a_refused_call_leaves_the_cache_usable():
    model, other = (randomised(gpt2.GPT2(SMALL, fused=False)) for _ in range(2))
    ids, cache = tokens("cpu", 2, 8), gpt2.KVCache(8)
    model(ids[:, :5], cache)
    for caller, piece, message in [
        (model, ids, "room for 8 tokens, and this makes 13"),
        (model, ids[:1, :1], "holds a batch of 2 .* got a batch of 1"),
        (other, ids[:, :1], "another model"),
    ]:
        with pytest.raises(ValueError, match=message):
            caller(piece, cache)
    torch.testing.assert_close(model(ids[:, 5:], cache), model(ids)[:, 5:], atol=1e-4, rtol=1e-4)
