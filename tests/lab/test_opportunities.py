"""`lab.opportunities`, against counts made by hand, `lab.watch` and the code that Inductor writes."""

import copy
import functools

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lecture_code import lab
from lecture_code.lab import inductor
from lecture_code.lab.fusion import TraceError, baselines
from lecture_code.lab.fusion.chains import Plan
from lecture_code.lab.fusion.recording import Recorder
from lecture_code.models import gpt2

X, W, GAIN = (torch.randn(shape, requires_grad=True) for shape in ((48, 64), (64, 64), (64,)))
TARGET = torch.arange(48)


def norm(x, gain=GAIN):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain


def rotate(x):
    first, second = x.chunk(2, -1)
    return x * GAIN + torch.cat([-second, first], -1)


def detour(x):
    h = x.sin()
    return h + (h @ W).tanh()


def chains(function, *args, **options):
    found = lab.opportunities(function, *args, **options)
    return sorted(chain.steps for chain in found.chains if chain.kind == "chain")


def test_a_chain_is_named_and_its_saving_counted():
    (chain,) = (found := lab.opportunities(norm, X)).chains
    assert (chain.steps, chain.compiler, chain.saved.launches) == ("pow mean add rsqrt mul×2", "yes", 5)
    assert chain.place.code.startswith("return x * torch.rsqrt") and chain.source.startswith("norm, test_opp")
    assert found.fused.bytes == 2 * X.nbytes + GAIN.nbytes == found.eager.bytes - chain.saved.bytes
    assert baselines(norm, X) == (found.eager, found.fused)
    assert lab.opportunities(norm, X, card="T4").eager.us > found.eager.us


def test_what_is_needed_elsewhere_is_still_written():
    kept = []

    def keeping(x):
        kept.append(h := x.sin())
        return h.cos()

    assert lab.opportunities(lambda x: x.sin().cos(), X).fused.bytes == 2 * X.nbytes
    assert lab.opportunities(keeping, X).fused.bytes == 3 * X.nbytes and not kept
    found = lab.opportunities(lambda x: x.sin().cos(), X, backward=True)
    assert [chain.saved.bytes for chain in found.chains if not chain.place.is_backward] == [X.nbytes]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (detour, ["tanh add"]),
        (lambda x: x - x.mean(1, keepdim=True), ["mean sub"]),
        (lambda x: (x - x.mean(1, keepdim=True)).sum(0), ["mean sub"]),
        (lambda x: x.mean(1, keepdim=True) + x.mean(0, keepdim=True), ["mean add"]),
        (lambda x: (y := x.softmax(1)) + y.T, []),
        (lambda x: x.softmax(1).T.sum(1), []),
        (lambda x: x.softmax(1).view(8, 8, 64).sum(2), ["softmax sum"]),
        (lambda x: x.softmax(1).flip(0), []),
        (lambda x: x.sin()[TARGET], []),
        (lambda x: x.sin().mul_(2).relu_(), ["sin mul relu"]),
        (lambda x: x.sin() * x.cos().max().item(), ["sin cos max"]),
    ],
)
def test_only_what_one_kernel_can_do(function, expected):
    assert chains(function, W) == expected


def test_a_sum_over_the_whole_card_ends_its_chain():
    assert chains(lambda x: x / x.abs().sum(), torch.empty(2**24, device="meta")) == ["abs sum"]


STEPS = [
    torch.add,
    torch.matmul,
    lambda a, b: a.softmax(1) * b,
    lambda a, b: a.T - b.mean(0),
    lambda a, b: a.mul_(b),
]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), min_size=3, max_size=10)
)
def test_the_kernels_of_any_program_can_run_in_some_order(program):
    def function(*values):
        for step, a, b in program:
            values += (step(values[a % len(values)], values[b % len(values)]),)
        return values[-1]

    (recorder := Recorder()).record(function, [W.detach(), W.detach() + 1], {}, backward=False)
    plan = Plan(recorder.graph.ops)
    list(plan.merge_around_matmuls())
    waiting = plan.kernels
    assert sum(map(len, waiting)) == len(plan.ops)
    while waiting:
        blocked = {later for kernel in waiting for op in kernel for later in op.before if later not in kernel}
        left = [kernel for kernel in waiting if blocked.intersection(kernel)]
        assert len(left) < len(waiting)
        waiting = left


@pytest.mark.parametrize(
    "function",
    [
        norm, rotate, detour, nn.RMSNorm(64), nn.Embedding(99, 8).requires_grad_(False),
        nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 8), nn.ReLU(inplace=True), nn.Dropout()),
        lambda x: F.scaled_dot_product_attention(*x.view(3, 1, 2, 8, 64)),
    ],
)  # fmt: skip
def test_eagers_counts_are_those_of_watch(function):
    x = TARGET if isinstance(function, nn.Embedding) else X
    with torch.no_grad():
        traffic = lab.watch(function, x)
    found = lab.opportunities(function, x)
    assert (found.eager.launches, found.eager.bytes, found.flops) == (
        len(traffic.launches),
        traffic.moved(),
        traffic.flops,
    )


@pytest.mark.parametrize(
    ("function", "backward", "verdicts"),
    [
        (norm, True, {"yes"}),
        (rotate, False, {"yes"}),
        (detour, False, {"yes", "no"}),
        (lambda x: x + x @ W, False, {"yes"}),
        (lambda x: F.cross_entropy(2 * x, TARGET), False, {"yes"}),
        (
            nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.LayerNorm(64), nn.SiLU()),
            False,
            {"yes", "no"},
        ),
    ],
)
def test_the_compiler_makes_the_launches_that_are_claimed_for_it(function, backward, verdicts):
    found = lab.opportunities(function, X, backward=backward)
    with torch.set_grad_enabled(backward):  # For a GPU, Inductor fuses a cat without being told to.
        code = inductor.generated(function, X, backward=backward, options={"force_pointwise_cat": True})
    assert {chain.compiler for chain in found.chains} == verdicts
    saved = sum(chain.saved.launches for chain in found.chains if chain.compiler == "yes")
    assert len(code.calls) == found.compiled.launches == found.eager.launches - saved


def test_attention_that_is_written_out():
    q = torch.empty(2, 4, 512, 64, device="meta")
    found = lab.opportunities(lambda q: (q @ q.mT / 8).softmax(-1) @ q, q)
    assert "attention" in {chain.kind for chain in found.chains} and found.fused.bytes == 2 * q.nbytes


def test_a_llama_of_8_billion_parameters():
    transformers = pytest.importorskip("transformers")
    sizes = {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "num_hidden_layers": 3,
    }
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
    ids = torch.zeros(1, 2048, dtype=torch.long)
    found = lab.opportunities(model, ids, labels=ids, attention_mask=ids + 1, backward=True)
    forward = {(c.place.module, c.steps): c for c in found.chains if not c.place.is_backward}
    gate = forward["model.layers.*.mlp", "silu mul"]
    assert (gate.count, gate.saved.bytes) == (3, 3 * 2048 * 14336 * 2)
    assert ("model.layers.*.self_attn", "mul neg cat mul add") in forward
    weights = sum(each.weight.numel() for each in model.modules() if isinstance(each, nn.Linear))
    with FlopCounterMode(display=False) as angles:  # In some releases of transformers, they are a matmul.
        model.model.rotary_emb(torch.empty(1, device="meta"), ids.to("meta"))
    assert found.flops == 3 * (2 * 2048 * weights + 3 * 4 * 2048 * 2048 * 4096) + angles.get_total_flops()
    assert len(lines := repr(found).splitlines()) < 30 and max(map(len, lines)) <= 110
    found.draw()
    assert len(plt.gcf().axes[1].patches) == 8
    plt.close("all")


def test_custom_kernels_are_opaque_launches():
    @triton.jit
    def never_runs(x_ptr, out_ptr):
        tl.static_assert(False)

    def launcher(x):
        out = torch.empty_like(x)
        never_runs[(1,)](x.sin(), out)
        return out.cos()

    assert baselines(launcher, X)[1].launches == 3 and baselines(launcher, X)[0].bytes == 6 * X.nbytes
    model = gpt2.GPT2(gpt2.GPT2Config(vocab_size=64, n_embd=32, n_head=2, n_layer=1))
    fused = lab.opportunities(model.loss, TARGET[None], backward=True)
    model.fused = False
    assert "Custom kernels" in repr(fused)
    assert fused.eager.launches < baselines(model.loss, TARGET[None], backward=True)[0].launches


def test_nothing_of_the_readers_changes():
    @functools.cache
    def table():
        return torch.ones(64)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.calls = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout()), 0

        def forward(self, x):
            self.calls += 1
            self.last = self.layers(x.add_(table()))
            return self.last.sum() if self.last.max() > -1e9 else None

    def step(x):
        model(x).backward()
        optimizer.step()

    model, x = Model(), X.detach().clone()
    optimizer = torch.optim.Adam(model.parameters())
    model.layers[0].bias.grad = torch.ones(64)
    parameters, before, rng = (
        list(model.parameters()),
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
    )
    assert lab.opportunities(step, x, backward=True).chains
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), (before, X, rng), rtol=0, atol=0
    )
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    assert model.layers[0].weight.grad is None and model.layers[0].bias.grad.tolist() == [1] * 64
    assert not (model.calls or optimizer.state or hasattr(model, "last")) and type(table()) is torch.Tensor


def test_values_are_worked_out_where_the_function_asks_for_them():
    def branching(x):
        return x[x > 0].sin() if x.sum() > 0 else x.cos().neg()

    x = torch.tensor([3.0, -1, 2])
    assert "cos neg" in chains(branching, -x) and "cos neg" not in chains(branching, x)
    assert baselines(lambda x: torch.ones(x.gt(0).sum().item(), 1000), x)[0].bytes == 8000 + 12 + 3 + 3 + 8
    assert chains(lambda x: (x / (x.max().item() + 1)).sin(), x.to("meta")) == ["div sin"]
    for function in branching, lambda x: x if x.max().item() * 2 > 1 else -x:
        with pytest.raises(
            TraceError, match=r"test_opportunities.py, line \d+: `.* if x\..*needs a tensor's values"
        ):
            lab.opportunities(function, x.to("meta"))


def test_experts_without_weights_share_the_tokens_at_random():
    def mixture(x, router, experts):
        choice = (x @ router).topk(2).indices
        return [x[(choice == number).any(1)] @ expert for number, expert in enumerate(experts)]

    found = lab.opportunities(mixture, X, W[:, :4].to("meta"), [W] * 4)
    assert found.flops == 2 * 48 * 64 * (4 + 2 * 64) and "at random" in repr(found)


def test_a_sparse_gradient_costs_nothing_to_make():
    table = nn.Embedding(99, 8, sparse=True)
    assert baselines(table, TARGET, backward=True)[0].launches < 3 and table.weight.grad is None


def test_autocast_is_the_gpus():
    def function(x):
        with torch.autocast("cuda", torch.bfloat16):
            return (x @ W).softmax(-1)

    found = lab.opportunities(function, X.detach().bfloat16())
    assert chains(function, X) == ["cast softmax"] and found.chains[0].saved.bytes == 2 * X.nbytes


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: lab.opportunities(X), TypeError, "module or a function"),
        (lambda: lab.opportunities(norm, X, card="H1000"), ValueError, "one of H100"),
        (lambda: lab.opportunities(norm, X[:, :5]), TraceError, "`return x .*` failed"),
        (lambda: lab.opportunities(torch.sin, X.detach(), backward=True), TraceError, "requires grad"),
        (lambda: lab.opportunities(nn.LazyLinear(3), X), TraceError, "lazy"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    ("function", "dtype", "products", "tflop_per_s"),
    [
        (torch.mm, torch.complex64, 4, 52),
        (torch.cdist, torch.float32, 1, 52),
        (lambda a, b: torch.addbmm(a, a.expand(3, -1, -1), b.expand(3, -1, -1)), torch.float32, 3, 52),
        (torch._int_mm, torch.int8, 1, 2 * 777),
    ],
    ids=["complex", "cdist", "addbmm", "int8"],
)
def test_products_that_torchs_counter_misses(function, dtype, products, tflop_per_s):
    a, b = (torch.empty(8192, 8192, dtype=dtype, device="meta") for _ in "ab")
    report = lab.opportunities(function, a, b)
    assert report.flops == pytest.approx(products * 2 * 8192**3, rel=0.01)
    assert report.matmul_us == pytest.approx(report.flops / tflop_per_s / 1e6, rel=0.01)


def test_arithmetic_that_is_not_counted_gets_a_note():
    assert any("fft" in note for note in lab.opportunities(torch.fft.rfft, X.detach()).notes)
