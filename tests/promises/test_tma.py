"""Hopper's tuned matmuls: when they are chosen, and the corners that the shared entries do not reach."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from lecture_code import kernels
from lecture_code.kernels import support
from lecture_code.kernels.parts import tiling, tma
from lecture_code.kernels.parts.operands import gemm_of
from lecture_code.kernels.parts.tiling import H100
from lecture_code.kernels.parts.tiling import matmul as tiling_matmul
from tests.promises.checks import (
    assert_same_bits,
    check_gradients,
    check_values,
    gradients,
    upstream_gradient,
)
from tests.promises.operations import OPERATIONS, each, linear, lora_linear
from tests.promises.test_dropout import with_known_mask
from tests.promises.test_other_cards import assert_compiles_and_fits, launch_once

TUNED = [op for op in OPERATIONS if "-tma" in op.id]
DROPPING = [
    linear("linear", "gelu", outputs=232, residual=True, shapes=[(650, 72)], dropout_p=0.1),
    lora_linear("lora_linear", rank=65, outputs=136, shapes=[(390, 200), (130, 136)], dropout_p=0.3),
]


def kernels_of(launching):
    with mock.patch.object(support, "interpret") as launches:
        launching()
    return {args[0].__name__ for args, _ in launches.call_args_list}


@each(TUNED + DROPPING)
def test_the_entries_reach_the_tuned_kernels(op):
    for shape in op.shapes:
        launched = kernels_of(lambda shape=shape: launch_once(op, shape, torch.bfloat16))
        assert launched & {"persistent_linear_kernel", "tma_adapted_matmul_kernel"}
        assert not launched & {"linear_kernel", "adapted_matmul_kernel"}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x[:, 1:73],
        lambda x: x[:, ::2],
        lambda x: x[:1, :72].expand(650, -1),
        lambda x: x.flatten().as_strided((650, 72), (73, 1)),
        lambda x: x[:, :72].float(),
    ],
    ids=["misaligned", "gaps", "expanded", "odd stride", "float32"],
)
def test_what_the_copy_engine_cannot_describe_goes_to_the_plain_kernel(spoil):
    x, weight, out = (
        torch.empty(shape, dtype=torch.float16) for shape in [(650, 144), (232, 72), (650, 232)]
    )
    for a, suits in (x[:, :72], True), (spoil(x), False):
        assert tma.suits_tma(gemm_of(a, weight.T, *out.shape), a, weight.T, out) == suits


@each(DROPPING)
def test_the_mask_is_the_plain_kernels(op, device):
    for shape in op.shapes:
        check_gradients(with_known_mask(op), op.inputs(shape, torch.float16, device))


def test_the_quick_exact_gelu_is_right_to_the_last_digit_in_both_tails(device):
    """The identity passes every float16 number from -8 to 8, and some beyond, to the epilogue as it is."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(torch.float16)
    z = every[(every.abs() <= 8) | (every.abs() > 65_000)]
    x = z[torch.arange(640 * 128) % len(z)].view(640, 128).nan_to_num()
    x[0], x[1], x[2] = torch.nan, 0, 0
    x[1, 0], x[2, 0] = torch.inf, -torch.inf
    identity = torch.eye(128, device=device).half()
    launched = kernels_of(lambda: kernels.linear(x.cpu(), identity.cpu(), activation="gelu_exact"))
    assert launched == {"persistent_linear_kernel"} or not tiling.card_of(x).is_hopper
    z = x.double() @ identity.double()
    exact = (0.5 * z * torch.erfc(-z / 2**0.5)).half()
    found = kernels.linear(x, identity, activation="gelu_exact")
    torch.testing.assert_close(found, exact, rtol=2**-10, atol=2**-24, equal_nan=True)


def test_split_k(device):
    op = linear("linear", "gelu", outputs=64, residual=True, shapes=[(64, 4104)])
    assert "tma_split_k_kernel" in kernels_of(lambda: launch_once(op, op.shapes[0], torch.bfloat16))
    check_values(op, op.inputs(op.shapes[0], torch.bfloat16, device))


def test_a_transposed_weight_and_a_sliced_input(device):
    tensors = TUNED[0].inputs((650, 72), torch.bfloat16, device)
    tensors["weight"], tensors["x"] = tensors["weight"].T.contiguous().T, tensors["x"].repeat(1, 2)[:, 8:80]
    check_values(TUNED[0], tensors)


def test_a_float32_residual_under_autocast(device):
    tensors = TUNED[0].inputs((650, 72), torch.float32, device)
    check_gradients(TUNED[0], tensors, forward_context=lambda: torch.autocast(device.type, torch.bfloat16))


@each(
    [
        linear("linear", "gelu", outputs=232, shapes=[(650, 72)], dropout_p=0.1),
        linear("linear-residual", "gelu", outputs=232, residual=True, shapes=[(650, 72)], dropout_p=0.1),
        lora_linear("lora_linear", rank=31, outputs=232, shapes=[(650, 2056)], dropout_p=0.1),
        lora_linear("lora_linear-rank-255", rank=255, outputs=232, shapes=[(650, 2056)]),
    ]
)
def test_ragged_shapes_fit_in_shared_memory(op):
    """Triton lays out an unaligned tensor's tiles differently, which can take more room."""
    assert_compiles_and_fits(lambda: launch_once(op, op.shapes[0], torch.bfloat16), "sm_90")


@pytest.mark.gpu
@each(
    [
        linear("linear", "gelu", outputs=3000, residual=True, shapes=[(5000, 200)]),
        linear("linear-narrow", "relu", outputs=368, shapes=[(20_000, 200)]),
        lora_linear("lora_linear", rank=16, outputs=2056, shapes=[(3000, 2104)]),
    ]
)
def test_with_more_tiles_than_multiprocessors(op, device, as_shipped):
    check_gradients(op, op.inputs(op.shapes[0], torch.bfloat16, device))


@pytest.mark.gpu
def test_as_a_threads_first_work_on_the_gpu(device):
    """Describing a matrix needs a CUDA context, which a new thread may not have yet."""
    x, weight = (torch.randn(rows, 72, device=device).half() for rows in (650, 232))
    expected, _ = kernels.linear(x, weight), kernels.linear(x, weight)
    del _  # The thread then finds its output in the allocator's cache.
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(kernels.linear, x, weight).result(), expected)


def test_a_float32_residual_fits_in_shared_memory():
    def launching():
        with torch.autocast("cpu", torch.bfloat16):
            launch_once(DROPPING[0], DROPPING[0].shapes[0], torch.float32)

    assert_compiles_and_fits(launching, "sm_90")


BADLY_FILLED = [
    linear("linear", "gelu", outputs=384, residual=True, shapes=[(384, 384)], dropout_p=0.1),
    linear("linear-relu", "relu", outputs=384, shapes=[(384, 384)]),
    linear("linear-bare", None, outputs=384, bias=False, shapes=[(384, 384)]),
    lora_linear("lora_linear", rank=24, outputs=384, shapes=[(384, 384)], dropout_p=0.3),
]


@pytest.fixture
def nine_tiles_on_four_sms(monkeypatch):
    monkeypatch.setattr(tiling_matmul, "LONG_K", 384)


@each(BADLY_FILLED)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_cublas_takes_a_product_whose_tiles_fill_the_card_badly(op, dtype, device, nine_tiles_on_four_sms):
    launched = kernels_of(lambda: launch_once(op, op.shapes[0], dtype))
    assert not launched & {"persistent_linear_kernel", "tma_adapted_matmul_kernel", "small_lora_kernel"}
    op, tensors = with_known_mask(op), op.inputs(op.shapes[0], dtype, device)
    check_values(op, tensors)
    check_gradients(op, tensors)
    grad_out = upstream_gradient(op, tensors)
    assert_same_bits(*(gradients(op, tensors, grad_out) for _ in range(2)))  # On a GPU, by a plan.


def test_cublas_under_autocast_with_a_float32_residual(device, nine_tiles_on_four_sms):
    op = linear("linear", None, outputs=384, residual=True)
    tensors = op.inputs((384, 384), torch.float32, device)
    check_gradients(op, tensors, forward_context=lambda: torch.autocast(device.type, torch.bfloat16))


@pytest.mark.parametrize(
    ("shape", "pays"),
    [
        ((1152, 4096, 14336), True),
        ((640, 4096, 4096), True),
        ((8192, 4096, 4096), False),
        ((8, 128256, 4096), False),
    ],
)
def test_on_an_h100_cublas_gets_only_the_awkward_sizes(shape, pays):
    gemm = tiling_matmul.Gemm(H100, *shape, "half", tma=True)
    assert tiling_matmul.cublas_pays(gemm, tiling_matmul.adapted_tiling(gemm, 16, masked=False)) == pays
