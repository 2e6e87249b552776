"""What is particular to `lora_linears`. The promise suite has the rest."""

import dataclasses

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lecture_code import kernels, lab
from lecture_code.kernels.parts import tiling
from lecture_code.kernels.parts.tiling import adapters as adapter_tiling
from tests.cards import assume_card
from tests.promises.checks import (
    check_gradients,
    check_gradients_together,
    check_values,
    gradients,
    upstream_gradient,
)
from tests.promises.lora_operations import QKV, layers_in, lora_linears
from tests.promises.test_dropout import with_known_mask
from tests.promises.test_other_cards import assert_compiles_and_fits, launch_once
from tests.promises.test_tma import kernels_of

LAYER = st.tuples(st.sampled_from([0, 1, 7, 16, 40]), st.sampled_from([0, 1, 3, 8, 20]), st.booleans())


@settings(max_examples=25)
@given(
    layers=st.lists(LAYER, min_size=1, max_size=4),
    leading=st.lists(st.integers(0, 9), max_size=2),
    inputs=st.sampled_from([0, 1, 5, 16, 40]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    adapter_dtype=st.sampled_from([None, torch.float32]),
    scales=st.sampled_from([(1, 1, 1, 1), (0.5, 2, 0, -1)]),
    as_on_a_card=st.booleans(),
)
@example(
    layers=[(0, 3, False), (0, 0, False), (1, 1, False), (7, 0, False)], leading=[], inputs=1, dtype=torch.bfloat16,
    adapter_dtype=torch.float32, scales=(1, 1, 1, 1), as_on_a_card=False,
)  # fmt: skip
def test_any_layers(layers, leading, inputs, dtype, adapter_dtype, scales, as_on_a_card, device):
    """Of a few float32 elements, eager's largest error is a matter of luck, and no measure for ours.

    So the layers have 16 bits, and an adapter with a tiny gradient is judged on several inputs together.
    """
    op = lora_linears("any", layers, [], scales[: len(layers)], adapter_dtype=adapter_dtype)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if as_on_a_card:
            assume_card(monkeypatch, sms=4)
        tensors = op.inputs((*leading, inputs), dtype, device)
        tiny = adapter_dtype and any(0 < rank * width < 4 for n, rank, _ in layers for width in (n, inputs))
        others = [tensors | {"x": torch.randn_like(tensors["x"])} for _ in range(7 if tiny else 0)]
        check_gradients_together(op, [tensors, *others])


def test_the_most_layers(device):
    op = lora_linears("eight", [(8 + place, place, place % 2) for place in range(8)], [])
    check_gradients(op, op.inputs((5, 16), torch.float16, device))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (lambda layer: {"layers": None}, TypeError, "layers must be a list"),
        (lambda layer: {"layers": []}, ValueError, "1 to 8 layers, got 0"),
        (lambda layer: {"layers": [layer] * 9}, ValueError, "1 to 8 layers, got 9"),
        (lambda layer: {"layers": layer}, TypeError, r"must be \(weight, bias, lora_a, lora_b\), got Tensor"),
        (lambda layer: {"layers": [layer, layer[:2]]}, TypeError, r"got 2 items, in layers\[1\]"),
        (lambda layer: {"layers": [(None, *layer[1:])]}, TypeError, "weight must"),
        (lambda layer: {"scale": [1.0] * 3}, ValueError, "scale must .* 2 layers, got 3"),
        (lambda layer: {"dropout_p": [0.1]}, ValueError, "dropout_p must .* 2 layers, got 1"),
        (lambda layer: {"dropout_p": [0.1, 2]}, ValueError, r"dropout_p must .*layers\[1\]"),
    ],
)
def test_bad_layers_are_named(changes, error, words, device):
    x, *layer = (torch.ones(shape, device=device) for shape in ((2, 3), (4, 3), (4,), (1, 3), (4, 1)))
    with pytest.raises(error, match=words):
        kernels.lora_linears(**{"x": x, "layers": [layer, layer], "scale": 1.0} | changes(layer))


@pytest.mark.parametrize("dropout_p", [0.0, (0.5, 0.2, 0.0)], ids=["plain", "dropout"])
@pytest.mark.parametrize(
    ("inputs", "dtype", "by_cublas"),
    [(32, torch.bfloat16, False), (33, torch.bfloat16, True), (32, torch.float32, True)],
    ids=["fused", "misaligned", "float32"],
)
def test_both_routes_of_the_base_products(inputs, dtype, by_cublas, dropout_p, device, monkeypatch):
    """The middle layer has neither an adapter nor a bias, so on cuBLAS's route no kernel of ours writes its output."""
    assume_card(monkeypatch)
    op = with_known_mask(lora_linears("routes", QKV, [], dropout_p=dropout_p))
    tensors = op.inputs((20, inputs), dtype, device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gradients(op, tensors, upstream_gradient(op, tensors), wanted=["x"])
    assert [event.name for event in profile.events()].count("aten::addmm_") == (2 + 3 if by_cublas else 0)
    check_gradients(op, tensors)


def test_each_layer_has_a_mask_of_its_own(device):
    x, eye = torch.ones(64, 32, device=device), torch.eye(32, device=device)
    outs = kernels.lora_linears(x, [(0 * eye, None, eye, eye)] * 4, scale=1, dropout_p=[0.5, 0.5, 0.75, 0])
    first, second, third = (out != 0 for out in outs[:3])
    for kept, share in (
        (first, 0.5),
        (second, 0.5),
        (third, 0.25),
        (first & second, 0.25),
        (first & third, 0.125),
    ):
        assert kept.float().mean().item() == pytest.approx(share, abs=0.05)
    assert [out.unique().tolist() for out in outs] == [[0, 2], [0, 2], [0, 4], [1]]


def test_an_output_may_go_unused_or_be_changed_in_place(device):
    op = dataclasses.replace(lora_linears("one", QKV, []), pick=lambda outs: outs[2].mul_(2))
    tensors = op.inputs((2, 5, 16), torch.float32, device)
    check_values(op, tensors)
    check_gradients(op, tensors, wanted=["x", "lora_a2", "lora_b2"])


def test_layers_may_share_their_tensors(device):
    op = lora_linears("tied", QKV[:1], [])

    def twice(function):
        return lambda x, scale, dropout_p, **tensors: function(x, layers_in(tensors) * 2, scale=(scale, 2))

    op = dataclasses.replace(
        op, function=twice(kernels.lora_linears), reference=twice(kernels.lora_linears_reference)
    )
    check_gradients(op, op.inputs((9, 16), torch.float32, device))


def test_the_launches_and_bytes_of_the_docstring(monkeypatch):
    """Within a launch, the programs that need the same rows of x run together, so those cross HBM once."""
    monkeypatch.setattr(tiling, "ASSUMED_CARD", tiling.H100._replace(interpreted=True))  # So one tile.
    op = lora_linears("qkv", [(64, 4, False), (32, 4, False), (32, 4, False)], [])
    tensors = op.inputs((48, 64), torch.bfloat16, "cpu")
    x, layers = tensors["x"].requires_grad_(), layers_in(tensors)
    adapters = [matrix.requires_grad_() for layer in layers for matrix in layer[2:]]
    low, stacking = 48 * 12 * x.itemsize, sum(matrix.nbytes for matrix in adapters)

    grad_outs = [x.new_ones(48, len(layer[0])) for layer in layers]

    def both_passes(x):
        return torch.autograd.grad(kernels.lora_linears(x, layers, scale=1.0), [x, *adapters], grad_outs)

    both = lab.watch(both_passes, x)
    forward, backward = (
        dataclasses.replace(both, launches=part) for part in (both.launches[:3], both.launches[3:])
    )
    assert kernels_in(forward) == ["concatenate", "thin_products", "sums_of_products"]
    assert forward.loaded("x", distinct=True) == 2 * x.nbytes
    assert forward.stored() == stacking + low + sum(out.nbytes for out in grad_outs)

    assert kernels_in(backward) == ["concatenate", *["thin_products"] * 2, "split_sums", "sums_of_products"]
    assert backward.loaded("x") == x.nbytes
    # The adapters' gradients are stored as float32 sums, and then in their own dtype.
    assert backward.stored() == stacking + low + (2 + 1) * stacking + x.nbytes


def kernels_in(traffic):
    return [launch.name.removesuffix("_kernel") for launch in traffic.launches]


@pytest.mark.parametrize(("layers", "dropout_p"), [(QKV, 0.0), (QKV[:2], 0.3)], ids=["three", "dropout"])
def test_the_tuned_variant(layers, dropout_p, device, monkeypatch):
    """With few SMs, the As are stacked, and the tiles are large."""
    assume_card(monkeypatch, sms=2)
    monkeypatch.setattr(adapter_tiling, "SHORT_NS", 0)
    op = with_known_mask(lora_linears("tma", layers, [], dropout_p=dropout_p))
    check_gradients(op, op.inputs((400, 264), torch.bfloat16, device))
    monkeypatch.setattr(tiling, "ASSUMED_CARD", tiling.H100._replace(sms=2))
    launched = kernels_of(lambda: launch_once(op, (400, 264), torch.bfloat16))
    assert "tma_sums_kernel" in launched and "sums_of_products_kernel" not in launched
    assert_compiles_and_fits(lambda: launch_once(op, (400, 264), torch.bfloat16), "sm_90")


def test_cublas_takes_the_low_rank_product_of_misaligned_float32(device, monkeypatch):
    assume_card(monkeypatch, sms=1)
    op = lora_linears("wide", [(35, 32, True), (19, 32, False)], [], (0.5, 0.5))
    tensors = op.inputs((400, 151), torch.float32, device)
    on_cpu = {name: tensor.cpu() for name, tensor in tensors.items()}
    assert "thin_products_kernel" not in kernels_of(lambda: op(on_cpu))
    for _ in range(2):  # On a GPU, by a plan.
        check_values(op, tensors)
        check_gradients(op, tensors)
