import json
import shutil
from unittest import mock

import pytest

from lecture_code import hardware, kernels, lab
from lecture_code.lab import dependencies, recordings
from lecture_code.lab.fingerprint import fingerprint


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.setattr(recordings, "course_path", lambda *_: tmp_path)

    def become(card, recording=False):
        monkeypatch.setattr(hardware, "has_gpu", lambda: card != "CPU")
        monkeypatch.setattr(hardware, "card", lambda: card)
        monkeypatch.setenv(recordings.RECORD_VARIABLE, "1" if recording else "")

    return become


@pytest.mark.parametrize("size", [3, 50_000], ids=["plain", "compressed"])
def test_a_recording_stands_alone_or_beside_a_live_run(size, machine):
    calls = []

    def experiment():
        calls.append(None)
        return {"run": len(calls), "values": list(range(size))}

    machine("H100", recording=True)
    lab.measure("x", experiment)
    machine("CPU")
    (alone,) = lab.measure("x", experiment)
    assert len(calls) == 1 and alone.data["values"] == list(range(size))
    assert alone.label.startswith("recorded on H100") and not alone.outdated
    assert lab.measure("x", experiment, code=["more code"])[0].label.endswith("with other code")
    machine("T4")
    ours, theirs = lab.measure("x", experiment)
    assert ours == alone and theirs.data["run"] == 2 and theirs.label.startswith("measured now on T4")


def test_what_cannot_be_loaded_is_explained(machine, tmp_path):
    machine("CPU")
    with pytest.raises(FileNotFoundError, match="needs a GPU"):
        lab.measure("absent", lambda: 1)
    with pytest.raises(ValueError, match="name must"):
        lab.recorded("../x")
    (tmp_path / "later.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="format 2"):
        lab.recorded("later")


def test_the_hash_sees_code_and_not_comments_or_layout():
    plain = fingerprint(["def f(x):\n    return g(x, 1)"])
    assert plain == fingerprint(
        ['def f(x):\n    """Doc."""\n    return g(\n        x,  # why\n        1,\n    )']
    )
    assert plain != fingerprint(["def f(x):\n    return g(x, 2)"])


def test_two_slashes_divide_in_python_and_begin_a_comment_in_cuda(tmp_path):
    def hashes(name):
        found = set()
        for text in "x = y // 2", "x = y // 3":
            (tmp_path / name).write_text(text)
            found.add(fingerprint([tmp_path / name]))
        return found

    assert (len(hashes("kernel.py")), len(hashes("kernel.cu"))) == (2, 1)
    assert fingerprint(["x = y // 2"]) != fingerprint(["x = y // 3"])


@pytest.mark.parametrize(
    ("file", "old", "counts"),
    [
        ("kernels/softmax.py", "x.ndim == ", True),
        ("kernels/support.py", "max(count - ", True),
        ("kernels/parts/tiling/__init__.py", "shared_bytes=", True),
        ("cuda/csrc/pack.cuh", "struct ", True),
        ("kernels/parts/tiling/__init__.py", "def dot_side", False),
        ("kernels/attention.py", "def attention_reference", False),
        ("kernels/parts/interpreter.py", "def interpret", False),
    ],
)
def test_the_hash_follows_imports_to_what_is_used(file, old, counts, tmp_path, monkeypatch):
    before = fingerprint([uses_the_package])
    shutil.copytree(dependencies.ROOT / "lecture_code", tmp_path / "lecture_code")
    text = (path := tmp_path / "lecture_code" / file).read_text()
    assert old in text
    path.write_text(text.replace(old, f"{old}1"))
    monkeypatch.setattr(dependencies, "ROOT", tmp_path)
    assert (fingerprint([uses_the_package]) != before) == counts


def helper(x):
    return kernels.softmax(x)


def uses_the_package(x):
    from lecture_code import cuda

    return cuda.bias_act(helper(x))


def test_a_lambda_in_the_middle_of_a_call_is_followed():
    experiment, _ = (
        lambda x: helper(x), None)  # fmt: skip
    before = fingerprint([experiment])
    with mock.patch.dict(globals(), helper=uses_the_package):
        assert fingerprint([experiment]) != before
