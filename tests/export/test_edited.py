"""A reader changes an export. On the CPU it then gives the card's values, or says what it cannot run."""

import subprocess
import sys

import pytest

from lecture_code import export

EDITS = """

@triton.jit
def counting_kernel(out_ptr, end):
    for i in range(-3, end):
        tl.store(out_ptr + i + 3, i % 2 + (i // 2).to(tl.float32) * 10)


@triton.jit
def bfloat16_kernel(x_ptr, out_ptr, WHAT: tl.constexpr):
    place = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + place)
    if WHAT == "dot":
        tl.store(out_ptr + place, tl.dot(x, x))
    else:
        tl.store(out_ptr + place, tl.fma(x, x, x))


def in_bfloat16():
    x = (torch.arange(256).view(16, 16) % 3 - 1.0).bfloat16()
    for what, expected in {"dot": x @ x, "fma": x * x + x}.items():
        try:
            launch(bfloat16_kernel, 1, x, out := torch.zeros(16, 16), WHAT=what)
            print(what, "right" if torch.equal(out, expected.float()) else "wrong")
        except Exception as error:
            print(what, "refused" if f"the CPU cannot run tl.{what}" in str(error) else error)
"""
SET_UP = "from lecture_code import lab; lab.setup(); "


def printed(folder, text, program):
    (folder / "edited.py").write_text(text + EDITS, encoding="utf-8")
    command = [sys.executable, "-c", f"from edited import *; {program}"]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.splitlines()


@pytest.mark.parametrize(("first", "verdict"), [("", "refused"), (SET_UP, "right")], ids=["alone", "set-up"])
def test_an_added_bfloat16_operation_is_never_wrong(first, verdict, tmp_path):
    lines = printed(tmp_path, export.full_source("bias_act"), f"{first}in_bfloat16()")
    assert lines[-2:] == [f"{what} {verdict}" for what in ("dot", "fma")]


@pytest.mark.parametrize(
    ("source", "launching"),
    [
        (export.full_source, "launch(counting_kernel, 1, out, 0)"),
        (export.simple_source, "allow_cpu([counting_kernel]); counting_kernel[(1,)](out, 0)"),
    ],
    ids=["full", "short"],
)
def test_after_set_up_a_loops_variable_is_typed(source, launching, tmp_path):
    program = f"{SET_UP}out = torch.zeros(3); {launching}; print(out.tolist())"
    assert printed(tmp_path, source("bias_act"), program)[-1] == "[-11.0, -10.0, -1.0]"
