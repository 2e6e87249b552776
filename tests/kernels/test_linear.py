"""The GEMM under `linear` and `lora_linear`: tiles, split-K, packing, and the ways to multiply float32."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lecture_code import kernels
from lecture_code.kernels.parts import operands
from lecture_code.kernels.parts.tiling import H100, card_of
from lecture_code.kernels.parts.tiling.matmul import (
    MULTIPLY_ADDS_PER_NS,
    Gemm,
    adapter_gradients_tiling,
    matmul_tiling,
    small_lora_tiling,
    thin_tiling,
)
from lecture_code.lab.accuracy import assert_as_accurate, assert_matches
from tests.cards import CARDS, assume_card
from tests.promises.checks import check_gradients, check_values, gradients, in_float64, upstream_gradient
from tests.promises.operations import OPERATIONS, each, every_dtype, linear, lora_linear
from tests.promises.test_dropout import with_known_mask
from tests.promises.test_layouts import transposed
from tests.promises.test_other_cards import assert_compiles_and_fits, launch_once
from tests.promises.test_tma import kernels_of

ENTRIES = {op.id: op for op in OPERATIONS}
sizes = st.integers(0, 17).flatmap(lambda bits: st.integers(2**bits // 2, 2**bits))


@pytest.fixture(autouse=True)
def a_small_card(monkeypatch):
    assume_card(monkeypatch, sms=4)


@pytest.fixture
def set_precision():
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    yield lambda precision: setattr(matmul, "fp32_precision", precision)
    matmul.fp32_precision = before


@settings(max_examples=200)
@given(
    st.sampled_from(list(CARDS.values())), sizes, sizes, sizes, st.sampled_from(list(MULTIPLY_ADDS_PER_NS)),
    st.sampled_from([4, 8, 16]), st.sampled_from([0, 16, 64]),
)  # fmt: skip
@example(CARDS["sm_75"], 8, 8, 33, "tf32", 16, 64)
def test_the_parts_cover_k_once(card, M, N, K, precision, vector_bytes, rank):
    gemm = Gemm(card, M, N, K, precision, vector_bytes)
    for tiling in matmul_tiling(gemm, rank=rank), thin_tiling(gemm), adapter_gradients_tiling(gemm, True):
        assert (tiling.parts - 1) * tiling.span < max(K, 1) <= tiling.parts * tiling.span
        assert tiling.span % tiling.k == 0 and tiling.tiles == -(-M // tiling.m) * -(-N // tiling.n)
        assert tiling.parts == 1 or tiling.programs <= 4 * card.sms  # So the partial sums stay small.


@pytest.mark.parametrize(
    "shape", [(16, 1024, 8192), (64, 64, 65536), (512, 768, 768), (4096, 4096, 4096)], ids=str
)
def test_most_of_an_h100_gets_work(shape):
    assert matmul_tiling(Gemm(H100, *shape, "half")).programs > H100.sms // 2


def test_new_lengths_take_few_kernels():
    tilings = (matmul_tiling(Gemm(H100, M, 2048, 2048, "half")) for M in range(2, 8192, 13))
    assert len({(*tiling.constants.values(), tiling.parts > 1) for tiling in tilings}) <= 16


@pytest.mark.parametrize(
    ("entry", "kernel"),
    [
        ("linear-split-k", "finish_linear_kernel"),
        ("linear-packed", "pad_kernel"),
        ("lora_linear", "small_lora_kernel"),
        ("lora_linear-split-k", "finish_lora_kernel"),
        ("lora_linear-packed", "pad_kernel"),
        ("lora_linear-rank-256", "adapted_matmul_kernel"),
    ],
)
def test_the_promises_reach_each_kernel(entry, kernel):
    op = ENTRIES[entry]
    for shape in op.shapes:
        assert kernel in kernels_of(lambda shape=shape: launch_once(op, shape, torch.bfloat16))


@pytest.mark.parametrize("arch", CARDS)
def test_those_kernels_compile_and_fit(arch):
    def launching():
        for entry, rows in ("linear-split-k", 9), ("lora_linear-split-k", 9), ("linear-packed", 1):
            op = ENTRIES[entry]
            op(op.inputs((rows, op.shapes[0][1]), torch.float16, "cpu"))

    assert_compiles_and_fits(launching, arch)


@every_dtype
def test_one_row(dtype, device):
    op = linear("linear", "gelu", outputs=21, residual=True)
    for inputs in 13, 2500:
        tensors = op.inputs((1, inputs), dtype, device)
        check_gradients(op, tensors)
        tensors["x"][0, -1] = torch.inf
        check_values(op, tensors)


@each([ENTRIES["linear-packed"], ENTRIES["lora_linear-packed"]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_packing_transposes(op, dtype, device):
    tensors = op.inputs(op.shapes[0], dtype, device)
    check_gradients(op, {name: transposed(tensor) for name, tensor in tensors.items()})


@each(
    [
        linear("linear", "relu", outputs=19, shapes=[(9, 2100)], dropout_p=0.3),
        lora_linear("lora_linear", rank=65, outputs=2100, shapes=[(9, 19)], dropout_p=0.3),
    ]
)
def test_dropout_in_a_finishing_kernel(op, device):
    assert any("finish" in name for name in kernels_of(lambda: launch_once(op, op.shapes[0], torch.float16)))
    check_gradients(with_known_mask(op), op.inputs(op.shapes[0], torch.float16, device))


@pytest.mark.parametrize("rank", [5, 32])
def test_few_rows_in_float32_get_programs_of_one_warp(rank, device):
    op = lora_linear("lora_linear", rank=rank, outputs=136, dropout_p=0.2)
    tensors = op.inputs((9, 328), torch.float32, device)
    assert small_lora_tiling(operands.gemm_of(tensors["x"], tensors["weight"].T, 9, 136), rank).warps == 1
    check_gradients(with_known_mask(op), tensors)


def test_float32_keeps_its_infinities_and_its_largest_numbers(device):
    x, weight = torch.randn(40, 64, device=device), 0.1 * torch.randn(40, 64, device=device)
    weight[0], weight[1, 0] = 1.0, 0.0  # These have no rest, and an infinity times 0 is NaN.
    x[0, 0], x[1, 5], x[2, 7], weight[2, 9] = torch.inf, -torch.inf, torch.nan, torch.inf
    assert_matches(kernels.linear, kernels.linear_reference, x, weight)
    x[3, 3] = torch.finfo(torch.float32).max  # Rounded to bfloat16, it would be infinite.
    assert_matches(kernels.linear, kernels.linear_reference, x, weight[3:])


def test_float32_is_as_exact_where_one_term_is_the_whole_sum(device):
    """Eager then rounds but once. Three TF32 products, the usual way to split, are off by up to 5 ulps."""
    x = torch.eye(64, device=device) * torch.rand(64, device=device)
    assert_matches(kernels.linear, kernels.linear_reference, x, torch.rand(200, 64, device=device))


def test_tf32_is_rounded_and_not_truncated(device, monkeypatch):
    monkeypatch.setattr(operands, "uses_tf32", lambda _: True)
    x = torch.tensor([1 + 0.75 * 2**-10, -1 - 0.25 * 2**-10, torch.inf, torch.nan], device=device)[:, None]
    expected = torch.tensor([1 + 2**-10, -1, torch.inf, torch.nan], device=device)[:, None]
    torch.testing.assert_close(
        kernels.linear(x, x[:2]), expected * expected[:2].T, rtol=0, atol=0, equal_nan=True
    )


def test_the_cpu_ignores_cudas_tf32_setting(set_precision):
    set_precision("tf32")
    assert_matches(kernels.linear, kernels.linear_reference, torch.randn(40, 64), torch.randn(40, 64))


@pytest.mark.gpu
@each(
    [
        linear(
            "linear",
            "gelu",
            outputs=256,
            residual=True,
            shapes=[(64, 64), (1024, 512), (128, 8192), (130, 263)],
        ),
        lora_linear("lora_linear", rank=16, outputs=1024, shapes=[(128, 64), (1024, 512)]),
        ENTRIES["outer_linear-wide"],
        ENTRIES["lora_mlp-many-rows"],
    ]
)
def test_tf32_follows_torchs_setting(op, device, set_precision):
    if card_of(torch.empty(0, device=device)).arch < 80:
        pytest.skip("this card has no TF32")
    for shape in op.shapes:
        tensors, errors = op.inputs(shape, torch.float32, device), []
        exact = op.eager(in_float64(tensors))
        for precision in "tf32", "ieee", "tf32":
            set_precision(precision)
            errors.append((op(tensors) - exact).norm() / exact.norm())
        assert errors[1] < 1e-6 < errors[0] == errors[2] < 5e-4  # Truncating would make it 7e-4.


@each([ENTRIES["lora_linear"], ENTRIES["lora_linear-tma"]])
def test_a_float32_adapter_on_a_16_bit_layer(op, device):
    tensors = op.inputs(op.shapes[0], torch.float32, device)
    tensors = {name: t if name.startswith("lora") else t.bfloat16() for name, t in tensors.items()}
    grad_out = upstream_gradient(op, tensors)
    ours, eager = (gradients(function, tensors, grad_out) for function in (op, op.eager))
    exact = gradients(op.eager, in_float64(tensors), grad_out.double())
    for name in eager:
        assert_as_accurate(ours[name], eager[name], exact[name], name)
