"""The interpreter's faults and refusals. Its values are held to a GPU's in tests/oracle."""

import contextlib
import threading
import warnings

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from lecture_code import lab
from lecture_code.hardware import CpuCannotRun
from lecture_code.lab import internals
from lecture_code.lab.interpreter import floats, turns
from lecture_code.lab.interpreter.builder import IS_TRITON_3_6
from lecture_code.lab.interpreter.undefined import UndefinedBehaviour, UndefinedWarning
from lecture_code.lab.tracing import triton_hooks
from tests.oracle.triton_values.case import Case
from tests.oracle.triton_values.comparing import decoded, differs


@pytest.fixture(autouse=True)
def interpreting():
    triton_hooks.interpret_cpu_launches()


def run(body, *tensors, **more):
    tensors = tensors or [torch.arange(8, dtype=torch.int32)]
    return [decoded(result).tolist() for result in Case("under test", body, *tensors, **more).run("cpu")]


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        ("tl.store(X + i, q)", "a store uses"),
        ("tl.store(X + i, 1, q > 3)", "a store uses"),
        ("tl.store(X, tl.sum(q))", "a store uses"),
        ("tl.store(X + i, tl.cumsum(q.to(tl.float32)), i > 0)", "a store uses"),
        ("tl.load(X + q % 8)", "a load uses"),
        ("tl.atomic_add(X + i, q)", "an atomic uses"),
        ("if tl.max(q) > 50:\n    pass", "a condition takes"),
        ("for _ in range(tl.max(q)):\n    pass", "a loop's bound takes"),
    ],
)
def test_dividing_by_a_masked_loads_zero_is_a_fault_where_it_counts(use, complaint):
    with pytest.raises(
        UndefinedBehaviour, match=f"{complaint} .* divided by zero\nkernel, line .*: q = 12 // b"
    ):
        run(f"b = tl.load(X + i, i > 0, 0)\nq = 12 // b\n{use}")


def test_dividing_by_a_masked_loads_zero_is_no_fault_in_lanes_that_are_dropped():
    body = (
        "q = 12 // tl.load(X + i, i > 0, 0)\nyield tl.sum(tl.where(x > 0, q, 0)); yield q * x\n"
        "tl.store(X + i, tl.load(X + q % 8, x > 0, 0), x > 0)"
    )
    assert run(body) == [30, [0, 12, 12, 12, 12, 10, 12, 7], [0, 4, 6, 4, 3, 2, 2, 1]]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("tl.store(X + i, 12 // x, x != 0)", "divides an integer by zero"),
        ("yield tl.gather(x, x + 1, 0)", "index outside its source"),
        ("yield tl.gather(x, x - 1, 0)", "index outside its source"),
        ("tl.assume(tl.load(X) > 0)", "tl.assume is told something false"),
        ("yield tl.load((X.to(tl.pointer_type(tl.int8)) + 2).to(X.dtype))", "4-byte load is misaligned"),
        ("for _ in range(0, 4, tl.load(X)):\n    pass", "run-time step of 0"),
        ("tl.make_tensor_descriptor(X + 1, [4], [1], [4])", "multiples of 16 bytes"),
        ("tl.make_tensor_descriptor(X, [8], [1], [4]).load([1])", "multiple of 16 bytes"),
    ],
)
def test_what_is_undefined_on_a_gpu_is_named(body, complaint):
    with pytest.raises(UndefinedBehaviour, match=complaint):
        run(body)


def test_masked_lanes_without_other_give_the_cards_zero_and_warn_only_if_they_count():
    with pytest.warns(UndefinedWarning, match="no `other=`") as caught:
        assert run("v = tl.load(X + i, i < 4)\nyield tl.sum(v)") == [6]
    assert caught[0].filename == "<case under test>"
    with warnings.catch_warnings(action="error"):
        assert run("v = tl.load(X + i, i < 4)\ntl.store(X + i, 2 * v, i < 4)") == [[0, 2, 4, 6, 4, 5, 6, 7]]


def test_a_warning_names_every_load_that_may_be_its_cause():
    with pytest.warns(UndefinedWarning, match=r"Or the cause is here:\n.*spoilt = "):
        run(
            "spoilt = tl.load(X + i, i < 3)\nv = tl.load(X + i, i < 4)\ntl.store(X + i, v * tl.sum(spoilt), i < 4)"
        )


@pytest.mark.parametrize(
    "body", ["assert tl.load(X) > 0, 'too small'", "tl.device_assert(x > 0, 'too small')"]
)
def test_debug_turns_assertions_on(body):
    with pytest.raises(AssertionError, match=r"program \(0, 0, 0\): too small"):
        run(body, options={"debug": True})


def test_a_lock_that_is_never_given_back_does_not_hang():
    with pytest.raises(RuntimeError, match=r"program \(1, 0, 0\) waits for ever"):
        run("while tl.atomic_cas(X, 0, 1) == 1:\n    pass", grid=(2,))
    assert run("while tl.atomic_add(X, 1) < 3000:\n    pass")[0][0] == 3001
    onwards = "k = 0\nwhile k < 3000:\n    tl.atomic_add(X + k, 1)\n    k += 1"
    assert run(onwards, torch.zeros(3000)) == [[1] * 3000]


BARRIERS = """
    me, count = tl.program_id(0), tl.num_programs(0)
    for turn in range(3):
        mine = tl.load(Y + (me + 1) % count + turn * count)
        tl.store(Y + me + (turn + 1) * count, mine)
        tl.atomic_add(X, 1)
        while tl.load(X, volatile=True) < (turn + 1) * count:
            pass
"""


def test_programs_can_meet_at_barriers_across_the_grid():
    threads, rows = threading.active_count(), torch.zeros(4, 132, dtype=torch.int32)
    rows[0] = torch.arange(132)
    arrived, rows = run(BARRIERS, torch.zeros(1, dtype=torch.int32), rows, grid=(132,))
    assert arrived == [3 * 132] and rows[3] == [*range(3, 132), 0, 1, 2]
    assert threading.active_count() == threads


def test_a_fault_behind_a_barrier_ends_every_program():
    threads = threading.active_count()
    with pytest.raises(IndexError, match="outside Y"):
        run(BARRIERS, torch.zeros(1, dtype=torch.int32), torch.zeros(14), grid=(4,))
    assert threading.active_count() == threads


def test_a_barrier_for_more_programs_than_fit_on_the_card_never_opens(monkeypatch):
    monkeypatch.setattr(turns, "MOST_WAITING", 3)
    assert run(BARRIERS, torch.zeros(1, dtype=torch.int32), torch.zeros(16), grid=(3,)) == [[9]]
    with pytest.raises(RuntimeError, match="waits for ever"):
        run(BARRIERS, torch.zeros(1, dtype=torch.int32), torch.zeros(16), grid=(4,))


@pytest.mark.parametrize(
    ("body", "kind", "complaint"),
    [
        ("if x > 0:\n    pass", TypeError, r"not a block of shape \[8\]"),
        ("for _ in range(2.5):\n    pass", TypeError, "must be integers"),
        ("n = 4\ntl.arange(0, n)", ValueError, "constexpr"),
        ("tl.static_assert(x.numel == 4, 'four')", AssertionError, "four"),
    ],
)
def test_the_compilers_errors_are_errors(body, kind, complaint):
    with pytest.raises(kind, match=complaint):
        run(body)


@triton.jit
def fill_kernel(out_ptr, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + index, min(BLOCK, n), index < n)


@pytest.mark.parametrize(
    ("grid", "options", "kind", "complaint"),
    [
        (2, {}, TypeError, r"such as \(4,\); got 2"),
        ((2.0,), {}, TypeError, "tuple of integers"),
        ((1, 65536), {}, ValueError, "65535"),
        ((-1,), {}, ValueError, "from 0"),
        ((1,), {"BLOCK_SIZE": 4}, TypeError, "no parameter BLOCK_SIZE"),
        ((1,), {"n": 4}, TypeError, r"fill_kernel\(\) got multiple values"),
        ((1,), {"num_warps": 3}, AssertionError, "power of 2"),
    ],
)
def test_a_launch_that_a_gpu_refuses_is_refused(grid, options, kind, complaint):
    with pytest.raises(kind, match=complaint):
        fill_kernel[grid](torch.zeros(8), 8, 4, **options)


def test_a_launch_leaves_the_compiler_working_and_returns_what_it_makes():
    out = torch.zeros(6)
    compiled = fill_kernel[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](out, 6, 4)
    assert out.tolist() == [4] * 6
    assert compiled.asm["ptx"] == internals.compile_triton(fill_kernel, "sm_90", out, 6, 4).asm["ptx"]
    warm = fill_kernel.warmup(out, 6, BLOCK=8, grid=(1,))
    assert out.tolist() == [4] * 6 and 0 < warm.n_regs < 256 and warm.n_spills == warm.metadata.shared == 0
    warm[1, 1, 1](out, 6, 8)
    assert out.tolist() == [6] * 6


def test_an_autotuner_prunes_before_it_takes_the_first():
    configs = [triton.Config({"BLOCK": size}) for size in (2, 8, 16)]
    prune = {
        "early_config_prune": lambda configs, named, **_: [
            c for c in configs if c.kwargs["BLOCK"] >= named["n"]
        ]
    }
    triton.autotune(configs, ["n"], prune)(fill_kernel)[(1,)](out := torch.zeros(6), 6)
    assert out.tolist() == [6] * 6


def test_a_kernel_may_use_its_enclosing_functions_names(capsys):
    step = tl.constexpr(3)

    @triton.jit
    def add_step(x):
        return x + step

    @triton.jit
    def kernel(x_ptr):
        tl.device_print("at", add_step(tl.arange(0, 2)))
        print(x_ptr + 1, tl.load(x_ptr).to(tl.uint8))

    kernel[(1,)](torch.tensor([-1, 0]))
    assert capsys.readouterr().out == "pid (0, 0, 0) at [3 4]\nx_ptr + 1 255\n"


def test_a_kernel_that_was_made_for_tritons_own_interpreter_runs_in_ours():
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        kernel = triton.jit(fill_kernel.fn)
    kernel[(1,)](out := torch.zeros(4), 3, 4)
    assert out.tolist() == [3, 3, 3, 0]
    with pytest.raises(IndexError, match="outside out_ptr"):
        kernel[(2,)](out, 6, 4)
    assert lab.watch(lambda out: kernel[(2,)](out, 6, 4), torch.zeros(6)).stored() == 24


def test_a_plain_helper_for_debugging_can_test_a_value(capsys):
    helpers = "def say_if(condition, x):\n    if condition:\n        print(f'x is {x}')"
    run("say_if(tl.program_id(0) == 1, tl.load(X + tl.program_id(0) + 4))", helpers=helpers, grid=(3,))
    assert capsys.readouterr().out == "x is 5\n"


@pytest.mark.parametrize(
    ("body", "what"),
    [
        ("tl.make_tensor_descriptor(X, [1, 8], [8, 1], [1, 8]).gather(i, 0)", "a tensor descriptor's gather"),
        (
            "tl.inline_asm_elementwise('brev.b32 $0, $1;', '=r,r', [x], x.dtype, True, 1)",
            "the inline PTX `brev",
        ),
        ("mine(x)", "the external function my_own"),
    ],
)
def test_the_cpu_says_what_it_cannot_run(body, what):
    helpers = """
        @tl.core.extern
        def mine(x, _semantic=None):
            symbols = {(tl.int32,): ("my_own", tl.int32)}
            return tl.core.extern_elementwise("", "", [x], symbols, is_pure=True, _semantic=_semantic)
    """
    with pytest.raises(CpuCannotRun, match=f"^the CPU cannot run {what}"):
        run(body, helpers=helpers)


def test_gluon_is_refused():
    from triton.experimental import gluon

    with pytest.raises(CpuCannotRun, match="the CPU cannot run Gluon"):
        gluon.jit(fill_kernel.fn)[(1,)](torch.zeros(4), 4, 4)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-9, 9)), min_size=8, max_size=8))
def test_lanes_that_share_an_address_take_turns(pairs):
    places, values = torch.tensor(pairs, dtype=torch.int32).T.contiguous()
    totals, seen = [0] * 4, []
    for place, value in pairs:
        seen.append(totals[place])
        totals[place] += value
    body = "yield tl.atomic_add(Z + x, y)\nyield tl.load(Z + tl.arange(0, 4))"
    assert run(body, places, values, torch.zeros(4, dtype=torch.int32))[:2] == [seen, totals]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(seed=st.integers(0, 2**32), bits=st.integers(1, 53), spread=st.sampled_from([0, 30, 120, 600]))
def test_fma_rounds_once(dtype, seed, bits, spread):
    """Short mantissas make ties, and half of the sums cancel."""
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        mantissas = rng.integers(-(2**bits), 2**bits, (3, 64)) / 2**bits
        x, y, z = np.ldexp(mantissas, rng.integers(-spread, spread + 1, (3, 64))).astype(dtype)
        z[::2] = -(x * y)[::2]
        exact = floats.exactly(lambda x, y, z: x * y + z, "rn", dtype, x, y, z)
        assert not differs(floats.fma(x, y, z), exact).any()


@pytest.mark.skipif(IS_TRITON_3_6, reason="Triton 3.6 does not compile it")
def test_a_kernel_may_take_any_number_of_arguments():
    @triton.jit
    def kernel(out_ptr, *rest):
        tl.store(out_ptr, rest[0] + tl.load(rest[1]))

    kernel[(1,)](out := torch.zeros(1), 3, torch.tensor([2.0]))
    assert out.item() == 5


@triton.jit
def steps_kernel(x_ptr, steps_ptr, STEPS: tl.constexpr):
    """At each step a program may load, store or add at one place of x."""
    for step in tl.static_range(STEPS):
        at = steps_ptr + 3 * (STEPS * tl.program_id(0) + step)
        kind, place, value = tl.load(at), tl.load(at + 1), tl.load(at + 2).to(tl.float32)
        tl.load(x_ptr + place, kind == 1, other=0.0)
        tl.store(x_ptr + place, value, kind == 2)
        tl.atomic_add(x_ptr + place, value, kind == 3)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=6, max_size=6))
def test_races_are_exactly_the_conflicts_between_programs(steps):
    table = torch.tensor(
        [(kind, place, 2**number) for number, (kind, place) in enumerate(steps)], dtype=torch.int32
    )
    has_race = any(
        i // 2 != j // 2 and here == there and one and other and (one != other or one == 2)
        for i, (one, here) in enumerate(steps)
        for j, (other, there) in enumerate(steps)
    )
    with pytest.raises(UndefinedBehaviour, match=r"x_ptr\[\d\]") if has_race else contextlib.nullcontext():
        steps_kernel[(3,)](torch.zeros(5), table, STEPS=2)


def test_programs_may_store_one_value_and_read_it_back():
    def launch(*values):
        table = torch.tensor([[(2, 0, value), (1, 0, 0)] for value in values], dtype=torch.int32)
        steps_kernel[(len(values),)](torch.zeros(1), table, STEPS=2)

    launch(7, 7, 7)
    with pytest.raises(
        UndefinedBehaviour, match=r"program \(0, 0, 0\) and program \(2, 0, 0\) both store .*\n.*store"
    ):
        lab.watch(launch, 7, 7, 8)


def test_a_helpers_keyword_only_default_holds():
    @triton.jit
    def shifted(x, *, by=3):
        return x + by

    @triton.jit
    def kernel(x_ptr):
        tl.store(x_ptr, shifted(tl.load(x_ptr)) * shifted(0, by=2))

    kernel[(1,)](x := torch.ones(1))
    assert x.item() == 8
