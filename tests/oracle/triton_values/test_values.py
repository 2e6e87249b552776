"""Holds the interpreter to what an H100 gave."""

import re
import warnings

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice

from lecture_code.hardware import CpuCannotRun
from lecture_code.lab.interpreter.undefined import UndefinedBehaviour
from lecture_code.lab.tracing import triton_hooks
from lecture_code.lab.tracing.pretending import as_if_on_a_gpu
from lecture_code.resources import course_path
from tests.oracle.triton_values.case import Case
from tests.oracle.triton_values.comparing import BOUNDS, Bound, bound_of, decoded, differs
from tests.oracle.triton_values.inputs import whole
from tests.oracle.triton_values.record import CASES, read

RECORDING = read()
SAME_TRITON = triton.__version__ == RECORDING["versions"]["triton"]

# These must raise on the CPU, whatever the card gave.
RAISES = {
    r"unused_zero_divisor-.*": (UndefinedBehaviour, "divides an integer by zero"),
    r"float8e4b15": (CpuCannotRun, "the CPU cannot run float8e4b15"),
}
# Triton 3.6 made the recording, and the CPU follows the Triton that is installed. With a later one, these cases
# must equal a twin: the same kernel, with one text put for another.
CHANGED = {
    r"neg-b?float\d+": ("-x", "x * -1.0"),  # It was 0 - x, which is +0 for +0.
    r"float_argument-tiny": ("-s", "s * -1.0"),
    r"call_results": (r"constant\(\) % 4", "-7 % 4"),  # A constant that was returned became an int32.
    r"histogram_outside": ("5, 32", "5, 32, mask=(x.ravel() >= 0) & (x.ravel() < 7)"),  # It wrapped.
    r"full-float8.*": (
        r"tl.full\((.*), (tl.float8\w+)\)\)",
        r"tl.full(\1, tl.float32).to(\2))",
    ),  # It was refused.
}
# Names that Triton 3.6 lacks, so that the card has not run them: a use of each, and what must give the same.
NEWER = {
    "squeeze": ("tl.squeeze(x[None], 0)", "x"),
    "unsqueeze": ("tl.unsqueeze(x, 1)", "x[:, None]"),
    "to_tensor": ("tl.to_tensor(-7) % 4", "-3"),
    "expect_zero": ("tl.expect_zero(x * 0, x > 0)", "x * 0"),
}
CANNOT_RUN = {
    "float8e4b15": "x.to(tl.float16).to(tl.float8e4b15)",
    "globaltimer": "tl.extra.cuda.globaltimer()",
    "smid": "tl.extra.cuda.smid()",
}
if hasattr(tl, "atomic_load"):  # From Triton 3.9 on.
    CANNOT_RUN |= {
        "atomic_load": "tl.atomic_load(X)",
        "atomic_store": "tl.atomic_store(X, 1)",
        "atomic_poll": "tl.atomic_poll(X, 1)",
    }
# Triton has them for AMD's cards alone, so that neither an H100 nor the CPU takes them.
NOT_ON_NVIDIA = {
    "float8e4b8": "x.to(tl.float32).to(tl.float8e4b8)",
    "float8e5b16": "x.to(tl.float32).to(tl.float8e5b16)",
    "fast_tanhf": "libdevice.fast_tanhf(x.to(tl.float32))",
}
# Types and the compiler's own helpers, which compute nothing.
NOT_OPERATIONS = {
    *("TRITON_MAX_TENSOR_NUMEL", "block_type", "const", "constexpr_type", "dtype", "slice", "tuple", "void"),
    *("tensor_descriptor", "convert_custom_float8_sm70", "convert_custom_float8_sm80"),
}


@pytest.fixture(autouse=True, scope="module")
def on_the_cpu():
    triton_hooks.interpret_cpu_launches()


def on_cpu(case):
    with warnings.catch_warnings(action="ignore"), as_if_on_a_gpu():  # Some names are deprecated.
        return case.run("cpu")


def lookup(table, name):
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)


def assert_same(ours, cards, bound=None, inputs=()):
    assert [result[:2] for result in ours] == [result[:2] for result in cards]
    for place, (our, card) in enumerate(zip(map(decoded, ours), map(decoded, cards), strict=True)):
        wrong = np.flatnonzero(differs(our, card, bound, inputs))[:5]
        assert not len(wrong), f"result {place}, at {wrong}: {our.flat[wrong]} should be {card.flat[wrong]}"


@pytest.mark.parametrize("name", CASES)
def test_the_cpu_gives_what_the_card_gave(name):
    case, card = CASES[name], RECORDING["cases"].get(name, {})
    assert card.get("hash") == case.hash(), "this case is new or has changed: record it on a GPU"
    if raises := lookup(RAISES, name):
        with pytest.raises(raises[0], match=raises[1]):
            on_cpu(case)
    elif not SAME_TRITON and (change := lookup(CHANGED, name)):
        assert_same(on_cpu(case), on_cpu(case.changed(*change)))
    elif "refused" in card:
        with pytest.raises((AttributeError, ValueError), match=r"Expected dtype|has no"):
            on_cpu(case)
    else:
        assert_same(on_cpu(case), card["results"], bound_of(name), case.tensors)


def yielding(expression):
    return on_cpu(Case(expression, f"yield {expression}", whole("int32", 8)))


@pytest.mark.parametrize("name", [name for name in NEWER if hasattr(tl, name)])
def test_a_newer_name_gives_what_its_equivalent_does(name):
    assert_same(*map(yielding, NEWER[name]))


@pytest.mark.parametrize("name", CANNOT_RUN)
def test_what_the_cpu_cannot_run_says_so_and_is_in_the_manual(name):
    with pytest.raises(CpuCannotRun, match=r"^the CPU cannot run "):
        yielding(CANNOT_RUN[name])
    assert name in course_path("docs", "triton_on_the_cpu.md").read_text("utf-8")


@pytest.mark.parametrize("name", NOT_ON_NVIDIA)
def test_what_is_for_amd_alone_is_refused(name):
    with pytest.raises((AttributeError, ValueError), match=name.removeprefix("float")):
        yielding(NOT_ON_NVIDIA[name])


def test_every_public_name_is_covered_or_listed():
    sources = "".join(case.source for case in CASES.values())
    listed = {*NEWER, *CANNOT_RUN, *NOT_ON_NVIDIA, *NOT_OPERATIONS}
    functions = {name for name, value in vars(cuda.libdevice).items() if callable(value)}
    public = {
        r"tl\.": tl.__all__,
        r"tl\.(math\.)?": [name for name, value in vars(tl.math).items() if tl.core.is_builtin(value)],
        r"libdevice\.": functions | {name for name, value in vars(libdevice).items() if callable(value)},
        r"cuda\.": cuda.__all__,
    }
    missing = [
        name
        for prefix, names in public.items()
        for name in names
        if name not in listed and not re.search(rf"{prefix}{name}\b", sources)
    ]
    assert not missing


def test_nothing_is_recorded_or_excused_that_is_no_case():
    assert RECORDING["cases"].keys() == CASES.keys() and "H100" in RECORDING["card"]
    assert set(map(bound_of, CASES)) == {*BOUNDS, None}
    assert all(any(re.fullmatch(pattern, name) for name in CASES) for pattern in (*RAISES, *CHANGED))


def test_the_comparison_can_fail():
    card = np.array([1, 0, np.nan, 2], np.float32)
    ours = np.array([1 + 2**-22, -0.0, -np.nan, np.nan], np.float32)
    assert differs(ours, card).tolist() == [True, True, False, True]
    assert differs(ours, card, Bound("", 1)).tolist() == [True, False, False, True]
    assert differs(ours, card, Bound("", 2)).tolist() == [False, False, False, True]
