"""The optimiser against torch.optim.Adam, and the promises that the shared suite cannot hold it to."""

import copy
import io
import subprocess
import sys
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lecture_code import export
from lecture_code.kernels import FusedAdam, FusedAdamW, fused_adam_, fused_adam_reference, support
from lecture_code.kernels.parts import adam_step
from lecture_code.lab.accuracy import assert_as_accurate
from tests.cards import assume_card
from tests.promises.checks import assert_same_bits
from tests.promises.operations import every_dtype
from tests.promises.test_layouts import every_other, expanded, misaligned, sliced, transposed
from tests.promises.test_other_cards import CARDS, assert_compiles_and_fits

SHAPES = [(adam_step.ADAM_CHUNK // 16 + 3, 16), (), (0, 3), (5, 7)]
SMALL = [(5, 7), (3,)]
TorchAdam = partial(torch.optim.Adam, foreach=False)
TorchAdamW = partial(torch.optim.AdamW, foreach=False)


@pytest.fixture(autouse=True)
def gpu_chunks(monkeypatch):
    assume_card(monkeypatch)


def draw(shapes, device, dtype=torch.float32, seed=0):
    """bfloat16's numbers, so that every dtype gets nearly the same ones."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).bfloat16().half().to(device, dtype) for shape in shapes]


def parameters(shapes, device, dtype=torch.float32):
    return [nn.Parameter(tensor) for tensor in draw(shapes, device, dtype)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_grads(optimizer, seed, scale=1.0):
    for place, param in enumerate(params_of(optimizer)):
        param.grad = scale * draw([param.shape], param.device, param.dtype, 100 * seed + place)[0]


def train(optimizer, seeds=(1, 2, 3)):
    for seed in seeds:
        set_grads(optimizer, seed)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    return {
        f"{name} {place}": tensor.detach().to(param.device, copy=True)
        for place, param in enumerate(params_of(optimizer))
        for name, tensor in {"param": param, **optimizer.state.get(param, {})}.items()
    }


def assert_close(ours, theirs):
    torch.testing.assert_close(snapshot(ours), snapshot(theirs), rtol=2e-6, atol=5e-7, equal_nan=True)


def both(device, shapes=SMALL, **options):
    return [kind(parameters(shapes, device), lr=0.1, **options) for kind in (FusedAdam, TorchAdam)]


# ---- Values ----


@every_dtype
@pytest.mark.parametrize(
    "kinds, options",
    [
        ((FusedAdam, TorchAdam), {}),
        (
            (FusedAdam, TorchAdam),
            {"weight_decay": 0.1, "betas": (0.0, 0.5), "amsgrad": True, "maximize": True},
        ),
        ((FusedAdamW, TorchAdamW), {"weight_decay": 0.3, "betas": (0.8, 0.95)}),
    ],
    ids=["adam", "every-option", "adamw"],
)
def test_it_is_as_accurate_as_torch(kinds, options, dtype, device):
    actual, eager, exact = (
        snapshot(train(kind(parameters(SHAPES, device, precision), lr=0.1, eps=1e-3, **options)))
        for kind, precision in [(kinds[0], dtype), (kinds[1], dtype), (kinds[1], torch.float64)]
    )
    assert actual.keys() == eager.keys()
    for name in {key.split()[0] for key in eager}:
        joined = [
            torch.cat([run[key].flatten() for key in eager if key.split()[0] == name])
            for run in (actual, eager, exact)
        ]
        assert_as_accurate(*joined, name)


@settings(max_examples=8)
@given(shapes=st.lists(st.lists(st.integers(0, 20), max_size=3), min_size=1, max_size=6))
def test_any_shapes(shapes, device):
    assert_close(*(train(optimizer, [1]) for optimizer in both(device, shapes)))


def test_nan_and_infinity_pass_through_unless_asked(device):
    pair = both(device, amsgrad=True)
    for optimizer in pair:
        set_grads(optimizer, 1)
        params_of(optimizer)[0].grad[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
        optimizer.step()
    assert_close(*pair)


@pytest.mark.parametrize("layout", [transposed, every_other, sliced, misaligned])
@pytest.mark.parametrize("grad_layout", [None, torch.clone, expanded])
def test_strides(layout, grad_layout, device):
    (start,), (grad,) = draw(SHAPES[:1], device), draw(SHAPES[:1], device, seed=1)
    ours, theirs = nn.Parameter(layout(start)), nn.Parameter(start.clone())
    memory = torch.empty(0, device=device).set_(ours.untyped_storage())
    gaps, ours.grad = memory.isnan(), (grad_layout or layout)(grad)
    theirs.grad = ours.grad.clone().contiguous()
    pair = FusedAdam([ours], lr=0.1), TorchAdam([theirs], lr=0.1)
    for optimizer in pair * 2:
        optimizer.step()
    assert_close(*pair)
    assert torch.equal(memory.isnan(), gaps) and torch.equal(ours.grad, theirs.grad)


def test_one_launch_updates_every_group_and_pytorch_does_none_of_it(device):
    first, second = parameters([(4, 3, 2, 2)] * 2, device)
    second.data = second.data.to(memory_format=torch.channels_last)
    optimizer, seen = FusedAdam([{"params": first, "lr": 0.5}, {"params": second}]), []
    first.grad, second.grad = torch.ones_like(first), torch.ones_like(second)
    optimizer.step()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "aten" and any(
                isinstance(a, torch.Tensor) and a.ndim == 4 for a in args
            ):
                seen.append(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    with Spy(), mock.patch.object(adam_step, "launch", wraps=support.launch) as launches:
        optimizer.step()
    assert [call.args[0] for call in launches.call_args_list] == [
        adam_step.factors_kernel,
        adam_step.adam_kernel,
    ]
    assert not seen


def test_mixed_dtypes_each_get_what_they_would_alone(device):
    def build():
        dtypes = torch.float32, torch.bfloat16, torch.float16, torch.float32
        params = [parameters([(5, 7)], device, dtype)[0] for dtype in dtypes]
        for seed, param in enumerate(params):
            param.grad = draw([(5, 7)], device, param.dtype, seed)[0]
        return params

    together, alone = build(), build()
    FusedAdam(together, lr=0.1).step()
    for param in alone:
        FusedAdam([param], lr=0.1).step()
    assert_same_bits(together, alone)


# ---- As an optimiser ----


@pytest.mark.parametrize("as_lr", [float, torch.tensor])
def test_a_scheduler_an_added_group_and_missing_gradients(as_lr, device):
    pair = [kind(parameters(SMALL, device), lr=as_lr(0.1)) for kind in (FusedAdam, TorchAdam)]
    for optimizer in pair:
        optimizer.step()
        optimizer.add_param_group(
            {"params": parameters(SMALL, device), "lr": as_lr(0.2), "weight_decay": 0.5}
        )
        scheduler, kept = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.3, 0.1], total_steps=6), []
        for seed in range(4):
            set_grads(optimizer, seed)
            kept += [param.grad for param in params_of(optimizer)]  # So the next ones lie elsewhere.
            params_of(optimizer)[seed % 2].grad = params_of(optimizer)[3].grad = None
            optimizer.step()
            scheduler.step()
    assert_close(*pair)
    assert len(pair[0].state) == 3


def test_a_closure_and_a_parameter_that_moves(device):
    pair = both(device)
    for optimizer in pair * 2:
        param = params_of(optimizer)[0]
        param.data = param.data.clone()

        def closure(optimizer=optimizer, param=param):
            optimizer.zero_grad()
            param.square().sum().backward()
            return "the loss"

        assert optimizer.step(closure) == "the loss"
    assert_close(*pair)


@pytest.mark.parametrize(
    "change",
    [
        lambda o, p: o.state[p].update(exp_avg=2 * o.state[p]["exp_avg"]),
        lambda o, p: o.state.pop(p),
        lambda _, p: setattr(p, "data", p.data.T),
        lambda _, p: setattr(p, "grad", p.grad.T),
        lambda o, p: o.param_groups[0].update(params=[p], maximize=True),
    ],
)
def test_a_change_between_steps_is_noticed(change, device):
    pair = both(device, [(5, 5), (3,)])
    for optimizer in pair:
        change(train(optimizer, [1]), params_of(optimizer)[0])
        optimizer.step()
    assert_close(*pair)


def test_a_smaller_tensor_at_a_known_address_is_noticed(device):
    optimizer = train(both(device)[0], [1])
    state = optimizer.state[params_of(optimizer)[0]]
    state["exp_avg"] = state["exp_avg"][:1].data  # Unlike a view, this lets the old tensor go.
    with pytest.raises(ValueError, match="exp_avg must have its parameter's shape"):
        optimizer.step()


def test_autograd_notices_the_step_and_zero_grad_frees_the_gradients(device):
    optimizer = both(device)[0]
    param = params_of(optimizer)[0]
    stale = param.square().sum()
    grad = weakref.ref(train(optimizer, [1]) and param.grad)
    optimizer.zero_grad()
    assert grad() is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def through_a_file(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


@pytest.mark.parametrize("kinds", [(FusedAdam, TorchAdam), (FusedAdamW, TorchAdamW)], ids=["adam", "adamw"])
def test_the_state_dict_goes_to_torch_and_back(kinds, device):
    options, params = {"lr": 0.1, "weight_decay": 0.2, "amsgrad": True}, parameters(SMALL, device)
    optimizer = train(kinds[1](params, **options), [1])
    for seed, kind in enumerate([*kinds, kinds[0]], start=2):
        state, optimizer = through_a_file(optimizer), kind(params)
        optimizer.load_state_dict(state)
        train(optimizer, [seed])
    assert_close(optimizer, train(kinds[1](parameters(SMALL, device), **options), [1, 2, 3, 4]))


def test_a_wrong_state_dict_is_refused_and_loses_nothing(device):
    optimizer = train(both(device)[0], [1])
    before, others = snapshot(optimizer), parameters([(7, 5), (3,)], device)
    for wrong, cause in (TorchAdam(others), "must fit"), (torch.optim.SGD(others), "must be Adam's"):
        with pytest.raises(ValueError, match=cause):
            optimizer.load_state_dict(train(wrong, [1]).state_dict())
    spoilt = through_a_file(train(both(device)[1], [2]))
    spoilt["state"][0]["exp_avg_sq"] = torch.ones(11)
    with pytest.raises(ValueError, match="has exp_avg_sq of shape"):
        optimizer.load_state_dict(spoilt)
    assert_same_bits(snapshot(optimizer), before)


# ---- Mixed precision ----


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_master_weights_follow_float32_through_a_file_and_a_copy(dtype, device):
    params = parameters(SHAPES, device, dtype)
    first = train(FusedAdamW(params, master_weights=True), [1])
    resumed = FusedAdamW(params, master_weights=True)
    resumed.load_state_dict(through_a_file(first))
    resumed = train(copy.deepcopy(resumed), [2])
    theirs = train(TorchAdamW(parameters(SHAPES, device)), [1, 2])
    for param, expected in zip(params_of(resumed), params_of(theirs), strict=True):
        torch.testing.assert_close(resumed.state[param]["master"], expected.detach(), rtol=1e-6, atol=1e-8)
        assert_same_bits(param.detach(), resumed.state[param]["master"].to(dtype))


def test_a_master_that_torch_has_left_stale_is_dropped(device):
    params = parameters(SMALL, device, torch.bfloat16)
    ours, theirs = train(FusedAdam(params, lr=0.1, master_weights=True), [1]), TorchAdam(params)
    theirs.load_state_dict(through_a_file(ours))
    ours.load_state_dict(through_a_file(train(theirs, [2])))
    before, ours.param_groups[0]["lr"] = [param.detach().clone() for param in params], 0.0
    assert_same_bits([param.detach() for param in params_of(train(ours, [3]))], before)


def test_the_masters_follow_a_write_to_the_parameters_and_keep_their_other_digits(device):
    (param,) = parameters(SMALL[:1], device, torch.bfloat16)
    optimizer = train(FusedAdam([param], master_weights=True), [1])
    expected, optimizer.param_groups[0]["lr"] = optimizer.state[param]["master"].clone(), 0.0
    param.detach()[0] = expected[0] = 5.0
    assert_same_bits(train(optimizer, [2]).state[param]["master"], expected)
    assert_same_bits(param.detach(), expected.bfloat16())


def test_a_scale_is_divided_out(device):
    ours, theirs = both(device, weight_decay=0.1)
    set_grads(ours, 1, scale=1000.0)
    ours.step(grad_scale=torch.tensor(1000.0, device=device))
    assert ours.overflowed == 0
    assert_close(ours, train(theirs, [1]))


@pytest.mark.parametrize("place, at, bad", [(0, 17, torch.inf), (0, -1, torch.nan), (4, -1, -torch.inf)])
def test_an_overflow_anywhere_leaves_everything_as_it_was(place, at, bad, device):
    params = parameters(SHAPES, device) + parameters(SMALL, device, torch.float16)
    optimizer = train(FusedAdamW(params, master_weights=True, skip_overflow=True), [1])
    before = snapshot(optimizer)
    params[place].grad.view(-1)[at] = bad
    optimizer.step()
    assert optimizer.overflowed == 1
    assert_same_bits(snapshot(optimizer), before)
    optimizer.undo_step()
    assert_same_bits(snapshot(optimizer), before)
    assert train(optimizer, [2]).overflowed == 0 and optimizer.state[params[0]]["step"] == 2


@pytest.mark.parametrize("unscale_first", [False, True])
def test_with_grad_scaler(unscale_first, device):
    pair = both(device, weight_decay=0.1)
    for optimizer in pair:
        scaler = torch.amp.GradScaler(device.type, growth_interval=1)
        for factor in 1.0, torch.inf, 3.0:
            optimizer.zero_grad()
            scaler.scale(factor * sum(param.square().sum() for param in params_of(optimizer))).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            with mock.patch.object(optimizer, "step", wraps=optimizer.step) as step:
                scaler.step(optimizer)
            assert step.called or optimizer is pair[1]  # To leave it out, the scaler has to wait for the GPU.
            scaler.update()
    assert_close(*pair)


# ---- Undoing ----


@pytest.mark.parametrize("kind", [FusedAdam, FusedAdamW])
@pytest.mark.parametrize("earlier", [[], [1, 2]], ids=["first", "third"])
def test_undo_is_right_up_to_rounding(kind, earlier, device):
    params = parameters(SHAPES, device) + parameters(SMALL, device, torch.float16)
    optimizer = train(kind(params, lr=0.1, weight_decay=0.3, maximize=True, master_weights=True), earlier)
    before, scale = snapshot(optimizer), torch.tensor(64.0, device=device)
    set_grads(optimizer, 3, scale=64.0)
    optimizer.step(grad_scale=scale)
    assert not torch.allclose(params[0], before["param 0"], atol=0.01)
    optimizer.param_groups[0]["lr"], _ = 0.7, scale.fill_(2.0)  # As a scheduler and a scaler would.
    optimizer.undo_step()
    for name, tensor in snapshot(optimizer).items():
        if name in before:
            torch.testing.assert_close(
                tensor, before[name], rtol=1e-6, atol=1e-7, msg=lambda m, n=name: n + m
            )
        elif "master" not in name:
            assert not tensor.any()


def test_undo_takes_a_first_gradient_back_to_exact_zeros(device):
    """As for an embedding's new rows. What rounding left of `exp_avg` would be divided by eps at the next step."""
    optimizer = FusedAdam([param := torch.randn(3000, device=device, requires_grad=True)])
    for used in 1000, 1000, 3000:
        param.grad = torch.randn_like(param) * (torch.arange(3000, device=device) < used)
        optimizer.step()
    optimizer.undo_step()
    state = optimizer.state[param]
    assert (state["exp_avg_sq"][:1000] > 0).all()
    assert not state["exp_avg"][1000:].any() and not state["exp_avg_sq"][1000:].any()


@pytest.mark.parametrize("spike", [3.0, 30.0, 300.0, 1e4, 1e9, 1e30, torch.inf, torch.nan])
@pytest.mark.parametrize("where", [slice(None), 5], ids=["all", "one"])
def test_undo_after_a_spike_is_right_or_refused(spike, where, device):
    optimizer = train(FusedAdam(parameters([(40,), (0,), (2000,)], device), weight_decay=0.01), [1, 2, 3])
    before = snapshot(optimizer)
    set_grads(optimizer, 4)
    params_of(optimizer)[2].grad[where] = spike
    optimizer.step()
    after = snapshot(optimizer)
    if not spike <= 30:
        with pytest.raises(RuntimeError, match="rounded away"):
            optimizer.undo_step()
        assert_same_bits(snapshot(optimizer), after)
        return
    optimizer.undo_step()
    for name, tensor in snapshot(optimizer).items():
        if tensor.numel():
            assert (tensor - before[name]).abs().max() <= 2e-4 * before[name].abs().max(), name


@pytest.mark.parametrize(
    "options, spoil, cause",
    [
        ({}, FusedAdam.undo_step, "no step to undo"),
        ({}, lambda o: o.load_state_dict(o.state_dict()), "no step to undo"),
        ({}, FusedAdam.zero_grad, "has changed"),
        ({}, lambda o: set_grads(o, 2), "has changed"),
        ({}, lambda o: o.zero_grad(set_to_none=False), "has changed"),
        ({}, lambda o: params_of(o)[1].detach().mul_(2), "has changed"),
        ({"amsgrad": True}, id, "amsgrad"),
        ({"betas": (0.0, 0.9)}, id, "beta of 0"),
        ({"weight_decay": 10.0, "decoupled_weight_decay": True}, id, "forgets the old parameter"),
    ],
)
def test_undo_refuses_what_it_cannot_invert(options, spoil, cause, device):
    spoil(optimizer := train(both(device, **options)[0], [1]))
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=cause):
        optimizer.undo_step()
    assert_same_bits(snapshot(optimizer), before)


def test_undo_refuses_16_bit_moments(device):
    with pytest.raises(RuntimeError, match="master_weights"):
        train(FusedAdam(parameters(SMALL, device, torch.float16)), [1]).undo_step()


# ---- Bad input ----


@pytest.mark.parametrize(
    "name, bad",
    [
        ("lr", -1),
        ("lr", torch.ones(2)),
        ("betas", (0.9, 1)),
        ("betas", 0.9),
        ("eps", None),
        ("weight_decay", torch.nan),
    ],
)
def test_a_bad_setting_is_named_and_adds_no_group(name, bad, device):
    optimizer = both(device)[0]
    with pytest.raises((TypeError, ValueError), match=f"{name} must"):
        optimizer.add_param_group({"params": parameters(SMALL, device), name: bad})
    assert len(optimizer.param_groups) == 1


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_bad_tensors_are_named_before_anything_changes(device):
    with pytest.raises(TypeError, match="params must be float32"):
        FusedAdam(parameters(SMALL, device, torch.float64))
    with pytest.raises(ValueError, match="params must not hold a tensor twice"):
        FusedAdam(2 * parameters(SMALL, device))
    for spoil, cause in [
        (lambda p, _: setattr(p, "grad", p.grad.to_sparse()), "grad must be a dense"),
        (
            lambda _, state: state.update(exp_avg=state["exp_avg"][1:]),
            "exp_avg must have its parameter's shape",
        ),
        (
            lambda _, state: state.update(exp_avg=state["exp_avg"].half()),
            "exp_avg must have its parameter's dtype",
        ),
        (lambda _, state: state.update(step=state["step"].half()), "step must be one float32"),
        (lambda _, state: state.update(exp_avg_sq=state["exp_avg"].to("meta")), "exp_avg_sq must be on"),
        (lambda p, _: setattr(p, "data", expanded(p.data)), "param must not be an expanded"),
    ]:
        optimizer = train(both(device)[0], [1])
        first, second = params_of(optimizer)
        before = first.detach().clone()
        spoil(second, optimizer.state[second])
        with pytest.raises((TypeError, ValueError), match=cause):
            optimizer.step()
        assert torch.equal(first, before) and optimizer.state[first]["step"] == 1
    with pytest.raises(TypeError, match="grad_scale must be a tensor"):
        train(both(device)[0], [1]).step(grad_scale=2.0)


def test_tensors_that_share_memory_are_refused(device):
    param = torch.ones(3, device=device)
    tied = FusedAdam([torch.nn.Parameter(param), torch.nn.Parameter(param)])
    with pytest.raises(ValueError, match="must not share memory"):
        train(tied, [1])
    assert param.tolist() == [1, 1, 1]
    (params, *rest, steps), _ = as_lists(device)
    with pytest.raises(ValueError, match="must not share memory"):
        fused_adam_(params, *rest, [steps[0]] * len(params))
    fused_adam_(params, *rest, steps, copies=params)  # A parameter may be its own copy.
    assert all(step == 1 for step in steps)


def test_gradients_made_in_inference_mode(device):
    ours, theirs = both(device)
    with torch.inference_mode():
        set_grads(ours, 1)
    ours.step()
    assert_close(ours, train(theirs, [1]))
    with pytest.raises(RuntimeError, match="cannot be undone"):  # A write to them would go unnoticed.
        ours.undo_step()


# ---- As a function, compiled, and copied ----


def as_lists(device, shapes=SMALL):
    params, grads = draw(shapes, device), draw(shapes, device, torch.float16, seed=1)
    moments = [[torch.zeros_like(param) for param in params] for _ in "mv"]
    steps = [torch.zeros((), device=device) for _ in params]
    return [params, grads, *moments, steps], [param.bfloat16() for param in params]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_function_equals_its_reference(compiled, device):
    torch.compiler.reset()
    backend, results = "inductor" if device.type == "cuda" else "aot_eager", []
    ours = torch.compile(fused_adam_, fullgraph=True, backend=backend) if compiled else fused_adam_
    for function in ours, fused_adam_reference:
        (lists, copies), lr = as_lists(device), torch.tensor(0.1, device=device)
        flags = [
            function(
                *lists, lr=lr, weight_decay=0.1, grad_scale=torch.tensor(scale, device=device), copies=copies
            )
            for scale in (4.0, 0.0, 2.0)
        ]
        assert [float(flag) for flag in flags] == [0, 1, 0]
        results.append([lists, copies])
    torch.testing.assert_close(*results)


def test_the_function_names_a_list_that_does_not_fit(device):
    (params, grads, *rest), _ = as_lists(device)
    for bad, cause in (grads[:1], "grads must have a tensor for each"), (grads[0], "grads must be a list"):
        with pytest.raises((TypeError, ValueError), match=cause):
            fused_adam_(params, bad, *rest)


def test_a_step_inside_a_compiled_function(device):
    torch.compiler.reset()
    ours, theirs = both(device)
    step = torch.compile(lambda: ours.step(), backend="aot_eager")
    for seed in 1, 2:
        set_grads(ours, seed)
        step()
    assert_close(ours, train(theirs, [1, 2]))


def test_the_export_works_without_the_package(device, tmp_path):
    (tmp_path / "copied.py").write_text(export.full_source("fused_adam"), encoding="utf-8")
    script = f"""
import runpy, sys, torch
sys.modules["lecture_code"] = None
for _ in range(2):
    param = torch.ones(3, device="{device}", requires_grad=True)
    param.grad = torch.tensor([5.0, -0.1, 0.0], device="{device}")
    runpy.run_path("copied.py")["FusedAdamW"]([param], lr=0.5, weight_decay=0.5).step()
    torch.testing.assert_close(param.tolist(), [0.25, 1.25, 0.75], atol=1e-6, rtol=0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("arch", CARDS)
def test_it_compiles_for_other_cards(arch, monkeypatch):
    # No kernel runs, so what this would judge is never written.
    monkeypatch.setattr("lecture_code.kernels.fused_adam.has_lost_the_past", lambda *_: torch.tensor(False))

    def launching():
        params = parameters(SMALL, "cpu", torch.float16 if arch == "sm_75" else torch.bfloat16)
        set_grads(optimizer := FusedAdam(params, master_weights=True), 1)
        optimizer.step(grad_scale=torch.tensor(2.0))
        optimizer.undo_step()

    assert_compiles_and_fits(launching, arch)


# ---- On a GPU ----


@pytest.mark.gpu
def test_in_a_cuda_graph_with_a_scheduled_lr_and_an_overflow(device):
    ours = FusedAdamW(parameters(SHAPES, device), lr=torch.tensor(0.1, device=device), skip_overflow=True)
    theirs = TorchAdamW(parameters(SHAPES, device), lr=0.1)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (ours, theirs)]
    train(ours, [1]), train(theirs, [1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for seed in 2, 3:
        train(both(device)[0])  # Its tables must not take the place of the graph's.
        for scheduler in schedulers:
            scheduler.step()
        for param, twin in zip(params_of(ours), params_of(train(theirs, [seed])), strict=True):
            param.grad.copy_(twin.grad)
        graph.replay()
    params_of(ours)[1].grad.fill_(torch.inf)
    graph.replay()
    assert ours.overflowed == 1
    assert_close(ours, theirs)


@pytest.mark.gpu
def test_on_the_current_stream_without_waiting(device):
    ours, theirs = both(device)
    scaler, stream = torch.amp.GradScaler(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for turn in range(4):
            if turn == 2:  # By now everything is compiled, and the stream has memory.
                torch.cuda.synchronize()
                torch.cuda._sleep(2_000_000_000)
            ours.zero_grad()
            scaler.scale(sum(param.square().sum() for param in params_of(ours))).backward()
            scaler.step(ours)
            scaler.update()
        assert not stream.query()
    stream.synchronize()
    for _ in range(4):
        theirs.zero_grad()
        sum(param.square().sum() for param in params_of(theirs)).backward()
        theirs.step()
    assert_close(ours, theirs)


@pytest.mark.gpu
def test_thousands_of_tensors(device):
    assert_close(
        *(train(optimizer, [1]) for optimizer in both(device, [(n % 5000,) for n in range(0, 14000, 7)]))
    )


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(device):
    param = nn.Parameter(torch.ones(2**31 + 5001, dtype=torch.bfloat16, device=device))
    param.grad = torch.ones_like(param)
    param.grad[-3:] = -1
    FusedAdam([param], lr=0.5, skip_overflow=True).step()
    assert param[-3:].tolist() == [1.5] * 3 and param[:-3].min() == param[:-3].max() == 0.5
    del param
    torch.cuda.empty_cache()


def test_load_hooks_have_the_first_word_and_the_last(device):
    param = torch.nn.Parameter(torch.ones(3, device=device, dtype=torch.bfloat16))
    first, second = (FusedAdam([param], master_weights=True) for _ in range(2))
    param.grad = torch.ones_like(param)
    first.step()

    def unwrap_and_replace(_, wrapped):
        state = copy.deepcopy(wrapped["optimizer"])
        state["state"][0]["exp_avg"].fill_(1 / 3)
        return state

    second.register_load_state_dict_pre_hook(unwrap_and_replace)
    second.register_load_state_dict_post_hook(lambda loaded: loaded.state[param]["exp_avg_sq"].fill_(1 / 7))
    for _ in range(2):
        second.load_state_dict({"optimizer": first.state_dict()})
        assert torch.equal(second.state[param]["exp_avg"].cpu(), torch.full((3,), 1 / 3))
        assert torch.equal(second.state[param]["exp_avg_sq"].cpu(), torch.full((3,), 1 / 7))


@pytest.mark.parametrize("kind", [FusedAdam, FusedAdamW])
def test_it_takes_the_switches_of_torchs_implementations(kind, device):
    for switch in "fused", "foreach", "capturable":
        param = torch.nn.Parameter(torch.zeros(3, device=device))
        param.grad = torch.ones_like(param)
        kind([param], lr=0.5, **{switch: True}).step()
        torch.testing.assert_close(param.detach(), torch.full_like(param, -0.5))
    with pytest.raises(ValueError, match="differentiable must be False"):
        kind([param], differentiable=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_masters_follow_a_write_that_leaves_no_mark(dtype, device):
    param = nn.Parameter(torch.ones(2100, device=device, dtype=dtype))
    optimizer, param.grad = FusedAdam([param], lr=1e-4, master_weights=True), torch.ones_like(param)
    optimizer.step()
    step = optimizer.step
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        step = graph.replay
    param.data[1::2] = 5
    step()
    expected = torch.tensor([1 - 2e-4, 5 - 1e-4], device=device).repeat(1050)
    torch.testing.assert_close(optimizer.state[param]["master"], expected, rtol=0, atol=1e-6)


def test_a_partial_overlap_is_refused_and_neighbours_are_not(device):
    memory = torch.zeros(10, device=device)
    for second, overlaps in (memory[4:], True), (memory[5:], False):
        params = [nn.Parameter(memory[:5]), nn.Parameter(second)]
        for param in params:
            param.grad = torch.ones_like(param)
        if overlaps:
            with pytest.raises(ValueError, match="must not share memory"):
                FusedAdam(params).step()
        else:
            FusedAdam(params, lr=0.5).step()
    torch.testing.assert_close(memory, torch.full_like(memory, -0.5))


def test_a_decay_to_nothing_is_not_undone_when_the_rate_is_a_tensor(device):
    param = nn.Parameter(torch.ones(3, device=device))
    optimizer = FusedAdamW([param], lr=torch.tensor(0.1, device=device), weight_decay=10)
    param.grad = torch.ones_like(param)
    optimizer.step()
    with pytest.raises(RuntimeError, match="forgets the old parameter"):
        optimizer.undo_step()
