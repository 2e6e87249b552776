import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from lecture_code import kernels, lab
from lecture_code.kernels.parts import tiling
from lecture_code.lab.estimating.following import Follower
from lecture_code.lab.estimating.gpus import GPUS
from lecture_code.lab.fusion import TraceError
from tests.lab.estimating import kernels as mine
from tests.lab.estimating.kernels import meta


def work_of(function, *args):
    (work,) = Follower(GPUS["H100"]).follow(function, args, {})
    return work


def read_bytes(function, *args):
    work = Follower(GPUS["H100"]).follow(function, args, {})[-1]
    return sum(each.nbytes for each in work.transfers if not each.is_write)


# ---- What the sample counts ----


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(n=st.integers(2**20, 2**31 - 1), programs=st.integers(1, 1000))
def test_a_loop_that_is_jumped_over_moves_all_its_bytes(n, programs):
    assert lab.estimate(mine.square, meta(n), programs).hbm_bytes == pytest.approx(8 * n, rel=0.1)


@pytest.mark.parametrize(("stride", "bytes_each"), [(1, 4), (2, 8), (8, 32), (16, 64), (100, 64)])
def test_a_stride_costs_whole_bursts(stride, bytes_each):
    assert read_bytes(mine.square, meta(2**24 * stride)[::stride]) == pytest.approx(
        2**24 * bytes_each, rel=0.01
    )


def test_a_matmuls_flops_and_bytes_are_counted_exactly():
    found = lab.estimate(mine.matmul, meta(1024, 16384, dtype=torch.half), meta(16384, 512, dtype=torch.half))
    assert found.flops == 2 * 1024 * 512 * 16384
    assert found.hbm_bytes == 2 * (1024 * 16384 + 16384 * 512 + 1024 * 512)


def test_the_sample_agrees_with_the_interpreter():
    a, b = torch.randn(128, 1024).half(), torch.randn(1024, 64).half()
    watched, work = lab.watch(mine.matmul, a, b), work_of(mine.matmul, a, b)
    assert (work.flops, work.amounts["l2"]) == (watched.flops, watched.moved())


def test_indices_decide_how_much_of_a_table_is_read():
    table, count = meta(2**20, 256), 2**17
    assert read_bytes(mine.lookup, torch.randperm(2**20)[:count], table) == pytest.approx(
        count * 1032, rel=0.05
    )
    few = read_bytes(lambda table: mine.lookup(torch.arange(count, device="cuda") % 4096, table), table)
    assert few == pytest.approx(4096 * 1024 + 8 * count, rel=0.05)


def test_indices_without_values_are_drawn_from_the_table_and_named():
    found = lab.estimate(mine.lookup, meta(2**17, dtype=torch.int64), meta(2**20, 256))
    assert found.hbm_bytes == pytest.approx(2**17 * 2048, rel=0.05)
    assert found.notes == ("The values of `ids` are not known, and were drawn from below 1,048,576.",)


def test_a_loops_length_may_come_from_an_earlier_kernel():
    def both(lengths, x):
        mine.ends_kernel[(1,)](lengths, starts := lengths.new_zeros(513))
        mine.segments(starts, x)

    lengths = torch.linspace(0, 200_000, 512).long()
    assert read_bytes(both, lengths, meta(2**28)) == pytest.approx(4 * lengths.sum().item(), rel=0.05)


def test_cuda_bank_conflicts_are_counted_and_named():
    passes = {
        pitch: work_of(mine.column_sums, meta(2**20), pitch, 6400).amounts["passes"] for pitch in (32, 33)
    }
    others = 33 + 2  # It fills the table, and has one load and one store in global memory.
    assert passes == {
        32: pytest.approx(2**15 * (others + 32 * 6400)),
        33: pytest.approx(2**15 * (others + 6400)),
    }
    assert "Bank conflicts" in lab.estimate(mine.column_sums, meta(2**20), 32, 6400).advice[0]


# ---- What it says ----


def test_each_fault_is_named_and_costs_time():
    good = lab.estimate(mine.square, meta(2**26))
    assert good.bound == "HBM bandwidth" and 2**29 / 3350e3 < good.us < 2**29 / 2500e3
    few = lab.estimate(mine.square, meta(2**26), 8)
    assert few.advice[0].startswith("8 programs for 132 SMs") and few.us > 10 * good.us
    strided = lab.estimate(mine.square, meta(2**29)[::8])
    assert (
        "`x` use 12% of each 32-byte sector" in strided.advice[0]
        and "tl.load(x + i * stride" in strided.advice[0]
    )
    contended = lab.estimate(lambda x, total: mine.column_sums(x, total=total), meta(2**22), meta(1))
    assert contended.bound == "atomics" and contended.advice[0].startswith("4,194,304 atomics queue")


def test_it_is_always_called_an_estimate_and_other_cards_are_marked():
    h100, t4 = (lab.estimate(mine.square, meta(2**26), card=card) for card in ("H100", "t4"))
    assert t4.us > 8 * h100.us
    for show in repr, lambda found: found._repr_markdown_():
        assert "Estimate for the H100: about" in show(h100)
        assert "Estimate for the T4 (not validated for this card)" in show(t4)


def test_an_autotuned_kernel_takes_its_best_configuration_that_compiles():
    found = lab.estimate(mine.tuned_square, meta(2**26))
    assert found.launches == 1 and re.search(
        "BLOCK=1024.* the best of 2 configurations, out of 3", found.notes[0]
    )


def test_a_wait_without_end_is_cut_short_and_said_to_be():
    found = lab.estimate(lambda flag: mine.waiting_kernel[(1,)](flag), torch.zeros(1, dtype=torch.int32))
    assert "no end in sight" in found.notes[0]


# ---- Whole functions ----


class Square(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return mine.square(x)

    @staticmethod
    def backward(_, grad):
        mine.column_sums(out := mine.square(grad))
        return out


def test_a_mixture_with_a_backward_pass_changes_nothing():
    weight, x = torch.nn.Parameter(torch.ones(4096)), torch.arange(4096.0)

    def step(x):
        Square.apply(x.mul_(2) * weight).backward(x)

    found = lab.estimate(step, x)
    assert {k.name: k.launches for k in found.kernels} == {"mul": 3, "square_kernel": 2, "columns": 1}
    assert weight.grad is None and torch.equal(x, torch.arange(4096.0))


def test_a_custom_operator_is_opened():
    operator = torch.library.custom_op(
        "estimating::square", mine.square, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    assert [kernel.name for kernel in lab.estimate(operator, meta(2**20)).kernels] == ["square_kernel"]


def test_the_packages_operations_take_the_cards_tiles(monkeypatch):
    x, weight = torch.randn(64, 4096), torch.randn(4096)
    found = lab.estimate(kernels.rms_norm, x, weight)
    assert tiling.ASSUMED_CARD is None
    monkeypatch.setattr(tiling, "ASSUMED_CARD", tiling.H100)
    assert found.kernels[0].programs == lab.watch(kernels.rms_norm, x, weight).launches[0].grid[0] == 64


def test_long_attention_is_estimated_by_its_plain_kernel():
    x = torch.empty(32, 12, 1024, 64, dtype=torch.float16, device="meta")
    assert [kernel.name for kernel in lab.estimate(kernels.attention, x, x, x).kernels] == [
        "attention_kernel"
    ]


def test_an_optimiser_follows_its_table_of_pointers_and_is_left_alone():
    weights = [torch.nn.Parameter(torch.zeros(2**20)) for _ in range(3)]
    for weight in weights:
        weight.grad = torch.ones(2**20)
    optimiser = kernels.FusedAdam(weights)
    step = next(kernel for kernel in lab.estimate(optimiser.step).kernels if kernel.name == "adam_kernel")
    assert step.hbm_bytes == pytest.approx(3 * 2**20 * 28, rel=0.05)
    assert not optimiser.state and not any(weight.any() for weight in weights)


def test_eager_code_is_bound_by_bytes_flops_or_launches():
    big = meta(8192, 8192, dtype=torch.bfloat16)
    assert lab.estimate(F.linear, big, big).bound == "matmul throughput"
    assert lab.estimate(torch.relu, big).bound == "HBM bandwidth"
    chain = lab.estimate(lambda x: x.sin().cos().exp().tanh(), meta(8))
    assert chain.bound == "launch overhead" and "CUDA graph" in chain.advice[-1]
    assert lab.estimate(lambda x: x.view(-1)[1:], big).us == 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: lab.estimate(mine.square, meta(8), card="H900"), ValueError, "card must be one of H100"),
        (lambda: lab.estimate(mine.square_kernel, meta(8)), TypeError, "a function that launches kernels"),
        (
            lambda: lab.estimate(torch.compile(torch.sin, backend="eager"), meta(8)),
            TypeError,
            "must not be compiled",
        ),
        (
            lambda: lab.estimate(mine.segments, meta(9, dtype=torch.int64), meta(99)),
            TraceError,
            "`starts`, which is a meta",
        ),
        (
            lambda: lab.estimate(mine.lookup, torch.full((4,), 9), meta(8, 256)),
            TraceError,
            "reaches outside its tensors",
        ),
        (
            lambda: lab.estimate(mine.column_sums, meta(8).half()),
            TraceError,
            "must be a tensor of torch.float32",
        ),
        (
            lambda: lab.estimate(lambda x: mine.square_kernel[(1,)](x, x, 8, 1, 3), meta(8)),
            TraceError,
            "power of 2",
        ),
        (
            lambda: lab.estimate(lambda x: mine.square_kernel[(1,)](x), meta(8)),
            TraceError,
            r"square_kernel\(\) missing",
        ),
        (
            lambda: lab.estimate(lambda x: mine.square_kernel[1](x, x, 8, 1, 1024), meta(8)),
            TraceError,
            "a grid is a tuple",
        ),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, rows, new: cache.index_copy_(0, rows, new),
        lambda cache, rows, new: cache.scatter_(0, rows[:, None].expand_as(new), new),
    ],
    ids=["index_copy_", "scatter_"],
)
def test_writing_a_few_rows_costs_the_same_in_any_cache(write):
    small, large = (lab.estimate(write, meta(n, 4096), torch.arange(16), meta(16, 4096)) for n in (64, 2**15))
    assert large.us == pytest.approx(small.us, rel=0.05) and large.us < 10
