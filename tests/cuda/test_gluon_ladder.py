"""Lesson 20's rungs in Gluon: in the compiler's output, on a model of the card, and on the card."""

import inspect
import math
import re

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lecture_code import hardware, lab
from lecture_code.cuda.tensor_cores import (
    HOPPER_RUNGS,
    gluon_kernels,
    hopper_launch,
    hopper_matmul,
    runs_hopper,
)
from lecture_code.cuda.tensor_cores.operands import padded_product
from lecture_code.kernels.parts import tiling
from lecture_code.lab import internals
from tests import gluon_model, sass
from tests.cuda.test_tensor_cores import exact, whole

SOURCE = inspect.getsource(gluon_kernels)
SMALL = {"block_m": 64, "block_n": 64, "block_k": 32, "warps": 4, "group_m": 2}
every_rung = pytest.mark.parametrize("method", HOPPER_RUNGS)


def is_right_on_the_model(m, n, k, method, source=SOURCE, **tiles):
    def launch(a, b, c):
        planned = hopper_launch(a, b, c.fill_(math.nan), method, **tiles)
        few = min(planned.programs, 2) if method == "persistent" else planned.programs
        gluon_model.run(source, *planned._replace(programs=few))

    a, b = whole(m, k, device="cpu"), whole(k, n, device="cpu")
    return torch.equal(padded_product(a, b, launch), exact(a, b))


@every_rung
@settings(max_examples=15)
@given(m=st.integers(1, 330), n=st.integers(1, 200), k=st.integers(1, 400), stages=st.integers(2, 5))
@example(m=300, n=130, k=1, stages=3)
def test_any_shape_on_the_model(method, m, n, k, stages):
    assert is_right_on_the_model(m, n, k, method, stages=stages, **SMALL)


@every_rung
def test_the_usual_tiles_on_the_model(method):
    assert is_right_on_the_model(300, 600, 600, method)


@pytest.mark.parametrize(
    ("method", "right", "wrong"),
    [
        ("TMA", "turn // STAGES % 2", "0"),
        ("wgmma", "warpgroup_mma_wait(1,", "warpgroup_mma_wait(2,"),
        ("persistent", "(turn // STAGES + 1) % 2", "turn // STAGES % 2"),
        ("persistent", "release(empty, turn + STAGES - 1, start > 0)", "release(empty, turn, True)"),
        ("persistent", "release(empty, turn - 1, True)", "pass"),
        ("persistent", "tma.store_wait(0)  #", "#"),
    ],
)
def test_the_model_would_notice_a_mistake(method, right, wrong):
    with pytest.raises(AssertionError):
        assert is_right_on_the_model(300, 600, 600, method, SOURCE.replace(right, wrong))


def square_launch(method, **tiles):
    x = torch.empty(4096, 4096, dtype=torch.bfloat16)
    return hopper_launch(x, x, x, method, **tiles)


def test_only_the_last_rung_has_a_program_for_each_sm():
    assert [square_launch(method).programs for method in HOPPER_RUNGS] == [1024, 512, 512, 132]


@pytest.mark.parametrize(
    ("method", "tiles"), [("TMA", {}), ("wgmma", {}), ("persistent", {}), ("persistent", SMALL)]
)
def test_the_compiled_code(method, tiles):
    kernel, _, args, options = square_launch(method, **tiles)
    compiled = internals.compile_triton(kernel, "sm_90", *args, **options)
    ptx, code = compiled.asm["ptx"], sass.disassembled(compiled)
    assert ".target sm_90a" in ptx and compiled.metadata.shared <= tiling.H100.shared_bytes
    assert "cp.async.bulk.tensor.2d" in ptx and "mbarrier.try_wait.parity" in ptx
    assert not re.search(r"\b(LDG|STG|LDL|STL)\b", code) and not sass.unset_uniform_reads(code)
    assert ("mma.sync" in ptx, "wgmma.mma_async" in ptx) == (method == "TMA", method != "TMA")
    assert ("setmaxnreg" in ptx) == (method == "persistent")
    if method != "TMA":
        # ptxas may wait after every product, and only warns of it. One turn's must run on into the next.
        assert re.findall(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", code)[-2:] == ["1", "0"]
        # One thread frees a stage for all the warps, so they must meet first.
        after_the_wait = ptx.partition("wgmma.wait_group.sync.aligned 1")[2]
        assert re.search(r"\bbar(rier)?\.sync|mbarrier\.arrive", after_the_wait)[0].startswith("bar")


def test_the_analyser_reads_gluon():
    kernel, _, args, options = square_launch("wgmma", **SMALL)
    report = lab.analyze(kernel, *args, **options)
    assert report[0].compiled.having("HGMMA") and "wgmma_kernel" in str(report)


def test_tiles_that_cannot_work_are_refused():
    for tiles, words in ({"warps": 4}, "128 sums"), ({"block_m": 64}, "8 warps need a block_m of 128"):
        with pytest.raises(ValueError, match=words):
            square_launch("wgmma", **tiles)


def test_the_cpu_says_that_it_cannot_run_them():
    with pytest.raises(hardware.CpuCannotRun, match="Hopper"):
        hopper_matmul(whole(8, 8, device="cpu"), whole(8, 8, device="cpu"))


@pytest.mark.gpu
@pytest.mark.skipif(not runs_hopper(hardware.device()), reason="only Hopper has wgmma")
@every_rung
@pytest.mark.parametrize("tiles", [{}, {"stages": 3}, {"stages": 2, **SMALL}], ids=str)
def test_on_the_card(method, tiles):
    for m, n, k in (
        (1, 1, 1),
        (128, 256, 64),
        (300, 600, 600),
        (5000, 3000, 8),
        (3001, 4003, 2005),
        (4096,) * 3,
    ):
        a, b = whole(m, k), whole(k, n)
        expected = exact(a, b)
        for _ in range(5):  # A race would show only now and then.
            assert torch.equal(hopper_matmul(a, b, method, **tiles), expected)
    a, b = torch.randn(2, 1000, 1000, device=a.device).bfloat16()
    lab.assert_matches(lambda a, b: hopper_matmul(a, b.T, method, **tiles), lambda a, b: a @ b.T, a, b)
