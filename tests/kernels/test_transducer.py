"""The transducer's joint and loss: their oracles, the two layouts, and lengths and labels good and bad."""

import importlib
import itertools
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchaudio.functional import rnnt_loss

from lecture_code import kernels
from lecture_code.kernels import transducer_joint, transducer_loss
from lecture_code.kernels.parts import lattices
from lecture_code.kernels.parts.lattices import lattice_mask
from lecture_code.lab.accuracy import assert_as_accurate
from lecture_code.lab.tracing.watching import Watcher
from tests.cards import assume_card
from tests.promises.checks import assert_same_bits, check_gradients, gradients, poisoned
from tests.promises.operation import Operation
from tests.promises.test_other_cards import CARDS, assert_compiles_and_fits

loss_module = importlib.import_module("lecture_code.kernels.transducer_loss")
RAGGED = [(4, 2), (1, 3), (3, 0), (1, 0), (2, 3)]  # Frames and labels.
both_layouts = pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])


@pytest.fixture
def gpu_tiles(monkeypatch):
    assume_card(monkeypatch)


def as_operation(name, **options):
    return Operation(name, getattr(kernels, name), getattr(kernels, f"{name}_reference"), None, [], options)


def lengths_of(sizes, device):
    frames, labels = torch.tensor(sizes, dtype=torch.int32, device=device).T.contiguous()
    return {"frame_lengths": frames, "label_lengths": labels}


def mask_of(sizes, device):
    frames, labels = map(max, zip(*sizes, strict=True))
    return lattice_mask(*lengths_of(sizes, device).values(), frames, labels + 1)


def joint_inputs(sizes, cols, device, dtype=torch.float32):
    sequences, frames, width = mask_of(sizes, device).shape
    f, g = (torch.randn(sequences, rows, cols).to(device, dtype) for rows in (frames, width))
    return {"f": f, "g": g, **lengths_of(sizes, device)}


def loss_inputs(sizes, classes, device, dtype=torch.float32, packed=False):
    """Neither the first class nor the last is a label, so either can be the blank."""
    inside = mask_of(sizes, device)
    logits = (2 * torch.randn(*inside.shape, classes)).to(device, dtype)
    labels = torch.randint(1, classes - 1, (len(sizes), inside.shape[2] - 1), dtype=torch.int32).to(device)
    return {"logits": logits[inside] if packed else logits, "labels": labels, **lengths_of(sizes, device)}


# ---- The joint ----


def test_the_packed_joint_is_the_definition_row_by_row(device):
    f, g, *lengths = joint_inputs([*RAGGED, (0, 2)], 5, device).values()
    rows = [f[b, t] + g[b, u] for b, (T, U) in enumerate(RAGGED) for t in range(T) for u in range(U + 1)]
    assert_same_bits(transducer_joint(f, g, *lengths, packed=True), torch.stack(rows))


@pytest.mark.parametrize(
    "dtype, options",
    [
        (torch.float32, {"packed": True, "relu": True}),
        (torch.float16, {"packed": True, "total": 1000}),
        (torch.bfloat16, {}),
    ],
    ids=["packed", "spare-rows", "padded"],
)
def test_the_joint_across_tiles(dtype, options, device, gpu_tiles):
    tensors = joint_inputs([(37, 1), (0, 2), (3, 4)], 144, device, dtype)
    check_gradients(as_operation("transducer_joint", **options), tensors)


@settings(max_examples=8)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=1, max_size=3),
    cols=st.integers(0, 40),
    packed=st.booleans(),
)
def test_the_joint_with_any_lengths(sizes, cols, packed, device):
    tensors = joint_inputs(sizes, cols, device, torch.float16)
    check_gradients(as_operation("transducer_joint", relu=True, packed=packed), tensors)


def test_both_layouts_get_one_dropout_mask_and_ignore_the_padding(device):
    tensors, inside = joint_inputs(RAGGED, 9, device), mask_of(RAGGED, device)
    tensors["f"][~inside[:, :, 0]] = tensors["g"][~inside[:, 0]] = torch.nan
    grad_out = torch.randn(*inside.shape, 9, device=device).masked_fill(~inside[..., None], torch.nan)
    results = []
    for packed in False, True:
        torch.manual_seed(1)
        op = as_operation("transducer_joint", relu=True, dropout_p=0.4, packed=packed)
        results.append(gradients(op, tensors, grad_out[inside] if packed else grad_out))
    assert not results[0]["output"][~inside].any()
    torch.testing.assert_close(
        results[0] | {"output": results[0]["output"][inside]}, results[1], rtol=0, atol=0
    )


# ---- The loss ----


def by_enumeration(tensors, blank):
    """Every alignment: each way to place the labels among the moves before the final blank."""
    losses = []
    for logits, labels, frames, length in zip(*tensors.values(), strict=True):
        log_probs, paths = logits.log_softmax(-1), []
        for emitting in itertools.combinations(range(frames + length - 1), int(length)):
            t = u = path = 0
            for move in range(frames + length):
                path = path + log_probs[t, u, labels[u] if move in emitting else blank]
                t, u = (t, u + 1) if move in emitting else (t + 1, u)
            paths.append(path)
        losses.append(-torch.stack(paths).logsumexp(0))
    return torch.stack(losses)


@both_layouts
def test_the_loss_is_the_sum_over_all_alignments(packed, device):
    """The upstream gradients are negative, zero and positive, and two sequences have no labels."""
    tensors, inside = loss_inputs(RAGGED, 5, device), mask_of(RAGGED, device)
    upstream = torch.tensor([-1.5, 2.0, -0.5, 1.0, 0.0], device=device)
    exact = tensors | {"logits": tensors["logits"].double()}
    expected = gradients(partial(by_enumeration, blank=0), exact, upstream.double())
    if packed:
        tensors["logits"], expected["logits"] = tensors["logits"][inside], expected["logits"][inside]
    op = as_operation("transducer_loss", blank=0, reduction="none")
    for function in op, op.eager:
        found = gradients(function, tensors, upstream)
        torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-6, atol=3e-6)


@pytest.mark.parametrize("reduction, blank", [("none", -1), ("mean", 0), ("sum", -1)])
def test_the_loss_is_torchaudios(reduction, blank, device):
    tensors = loss_inputs([(12, 6), (7, 0), (2, 5)], 29, "cpu")
    upstream = torch.tensor([-2.0, 1.0, 0.5]) if reduction == "none" else torch.tensor(-2.0)
    expected = gradients(
        lambda t: rnnt_loss(*t.values(), blank=blank, reduction=reduction), tensors, upstream
    )
    op = as_operation("transducer_loss", blank=blank, reduction=reduction)
    found = gradients(op, {name: t.to(device) for name, t in tensors.items()}, upstream.to(device))
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-5, atol=5e-5)


@both_layouts
def test_with_no_labels_at_all_the_loss_is_the_blanks(packed, device):
    tensors = loss_inputs([(3, 0), (3, 0)], 4, device, packed=packed)
    assert tensors["labels"].shape == (2, 0)
    expected = -tensors["logits"].log_softmax(-1)[..., -1].view(2, 3).sum(1)
    torch.testing.assert_close(transducer_loss(**tensors, reduction="none"), expected)
    check_gradients(as_operation("transducer_loss"), tensors)


@settings(max_examples=8)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 5), st.integers(0, 4)), min_size=1, max_size=3),
    classes=st.integers(3, 70),
    packed=st.booleans(),
)
def test_the_loss_with_any_lengths(sizes, classes, packed, device):
    check_gradients(
        as_operation("transducer_loss"), loss_inputs(sizes, classes, device, torch.float16, packed)
    )


@both_layouts
def test_the_loss_across_tiles_and_warps(packed, device, gpu_tiles):
    sizes, classes = ([(2, 3), (8, 35)], 21) if packed else ([(3, 1), (2, 2)], 1025)
    tensors = loss_inputs(sizes, classes, device, torch.bfloat16, packed)
    check_gradients(as_operation("transducer_loss", reduction="sum"), tensors)


def test_the_loss_reads_no_padding_and_spare_rows(device):
    tensors, inside = loss_inputs(RAGGED, 5, device), mask_of(RAGGED, device)
    op, upstream = as_operation("transducer_loss"), torch.ones((), device=device)
    expected = gradients(op, tensors, upstream)
    tensors["logits"][~inside], tensors["labels"][~inside[:, 0, 1:]] = torch.nan, -(2**31)
    assert_same_bits(gradients(op, tensors, upstream), expected)
    spare = torch.cat([tensors["logits"][inside], tensors["logits"][~inside]])
    with poisoned():
        found = gradients(op, tensors | {"logits": spare}, upstream)
    cells, after = found["logits"].tensor_split([int(inside.sum())])
    torch.testing.assert_close(cells, expected["logits"][inside])
    assert not after.any() and not expected["logits"][~inside].any()


def test_minus_infinity_forbids_a_move(device):
    tensors = loss_inputs([(3, 2), (3, 2)], 5, device)
    tensors["logits"][0, 0, :, 1:4] = tensors["logits"][1, :, :, 1:4] = -torch.inf
    op, upstream = as_operation("transducer_loss", reduction="none"), torch.ones(2, device=device)
    found = gradients(op, tensors, upstream)
    nearly = gradients(op.eager, tensors | {"logits": tensors["logits"].clamp(min=-1e4)}, upstream)
    torch.testing.assert_close([each[0] for each in found.values()], [each[0] for each in nearly.values()])
    assert found["output"][1] == torch.inf  # No path is left.


# ---- The two together ----


def head(f, g, weight, labels, frame_lengths, label_lengths, total):
    lengths = frame_lengths, label_lengths
    hidden = transducer_joint(f, g, *lengths, relu=True, packed=total is not None, total=total)
    return transducer_loss(hidden @ weight, labels, *lengths)


def head_inputs(sizes, device):
    labels = loss_inputs(sizes, 6, device)["labels"]
    return joint_inputs(sizes, 8, device) | {"weight": torch.randn(8, 6, device=device), "labels": labels}


def test_a_packed_head_with_spare_rows_compiles_and_trains_like_a_padded_one(device):
    torch.compiler.reset()
    compiled = torch.compile(
        head, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for sizes, total in (RAGGED, 40), (RAGGED[:2], 17):
        tensors, one = head_inputs(sizes, device), torch.ones((), device=device)
        expected = gradients(lambda t: head(**t, total=None), tensors, one)
        with poisoned():
            found = gradients(lambda t, total=total: compiled(**t, total=total), tensors, one)
        torch.testing.assert_close(found, expected)


@pytest.mark.gpu
def test_one_cuda_graph_serves_any_lengths_that_fit(device):
    tensors, one = head_inputs(RAGGED, device), torch.ones((), device=device)
    step = partial(gradients, lambda t: head(**t, total=40), tensors, one)
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    for name, lengths in lengths_of([(2, 0), (4, 3), (1, 1), (4, 1), (3, 2)], device).items():
        tensors[name].copy_(lengths)
    graph.replay()
    torch.testing.assert_close(replayed, gradients(lambda t: head(**t, total=None), tensors, one))


@pytest.mark.gpu
@pytest.mark.parametrize("labels", [100, 700, 4095])
def test_long_diagonals_agree_with_eager_and_repeat(labels, device):
    """Here a diagonal spans many warps, which the interpreter cannot imitate."""
    tensors = loss_inputs([(150, labels), (40, labels // 2), (150, 33)], 8, device, packed=True)
    op, upstream = as_operation("transducer_loss", reduction="none"), torch.randn(3, device=device)
    check_gradients(op, tensors, upstream)
    first = gradients(op, tensors, upstream)
    for _ in range(20):
        assert_same_bits(gradients(op, tensors, upstream), first)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["transducer_joint", "transducer_loss"])
def test_both_passes_over_more_than_2_to_the_31_packed_elements(name, device):
    """One sequence, repeated. The last copy is checked."""
    if name == "transducer_joint":
        op, one = (
            as_operation(name, packed=True, relu=True),
            joint_inputs([(64, 31)], 1024, device, torch.bfloat16),
        )
    else:
        op, one = (
            as_operation(name, reduction="none"),
            loss_inputs([(64, 31)], 1024, device, torch.bfloat16, True),
        )
    upstream = torch.randn_like(op.eager(one))
    found = gradients(
        op, {key: torch.cat([t] * 1030) for key, t in one.items()}, torch.cat([upstream] * 1030)
    )
    assert max(tensor.numel() for tensor in found.values()) > 2**31
    exact = gradients(
        op.eager, {k: t.double() if t.is_floating_point() else t for k, t in one.items()}, upstream.double()
    )
    for key, eager in gradients(op.eager, one, upstream).items():
        assert_as_accurate(found[key][-len(eager) :], eager, exact[key], key)
    del found
    torch.cuda.empty_cache()


@pytest.mark.parametrize("arch", CARDS)
def test_the_largest_tiles_compile_and_fit(arch, gpu_tiles):
    """Each layout goes to half of the cards."""
    packed = list(CARDS).index(arch) % 2 == 0

    def launching():
        joint = as_operation("transducer_joint", packed=packed, relu=True, dropout_p=0.1)
        gradients(lambda t: joint(t).sum(), joint_inputs([(2, 1)], 64, "cpu"), torch.ones(()))
        tensors = loss_inputs([(2, 4095)], 1024, "cpu", torch.float16, packed)
        gradients(as_operation("transducer_loss"), tensors, torch.ones(()))

    assert_compiles_and_fits(launching, arch)


# ---- Bad lengths and labels ----

BAD_LENGTHS = [("frame_lengths", -1), ("frame_lengths", 2**40), ("label_lengths", -1), ("label_lengths", 4)]
BAD_LABELS = [("labels", -1), ("labels", 5), ("labels", 4), ("labels", 2**40)]


def spoiled(tensors, name, value):
    tensor = tensors[name].long()
    tensor[1] = value
    return tensors | {name: tensor}


@pytest.mark.parametrize(
    "name, value", [*BAD_LENGTHS, ("frame_lengths", 5), ("frame_lengths", 0), *BAD_LABELS]
)
def test_the_cpu_names_what_is_out_of_range(name, value):
    message = f"{name} must be .* got {value} .* sequence 1"
    with pytest.raises(IndexError if name == "labels" else ValueError, match=message):
        transducer_loss(**spoiled(loss_inputs(RAGGED, 5, "cpu"), name, value))
    if name != "labels" and value != 0:
        with pytest.raises(ValueError, match=message):
            transducer_joint(**spoiled(joint_inputs(RAGGED, 5, "cpu"), name, value))


def test_too_few_packed_rows_are_refused():
    with pytest.raises(ValueError, match=r"total must be at least .* 28, got 27"):
        transducer_joint(**joint_inputs(RAGGED, 5, "cpu"), packed=True, total=27)
    tensors = loss_inputs(RAGGED, 5, "cpu", packed=True)
    with pytest.raises(ValueError, match=r"rows of logits must be at least .* 28, got 27"):
        transducer_loss(**tensors | {"logits": tensors["logits"][1:]})


@pytest.mark.parametrize("name, value", [*BAD_LENGTHS, ("frame_lengths", 9), *BAD_LABELS[::3]])
def test_the_kernels_stay_inside_without_those_checks(name, value, monkeypatch):
    """As on a GPU, but with every address checked. Nine frames are too many for the padding, and for 16 rows."""
    monkeypatch.setattr(lattices, "count_cells", lambda *_: 0)
    monkeypatch.setattr(loss_module, "_check_labels_on_cpu", lambda *_: None)
    monkeypatch.setattr("lecture_code.lab.interpreter.builder.Builder.create_assert", lambda *_: None)
    with Watcher({}).watching():
        for total in None, 16:
            tensors = spoiled(head_inputs(RAGGED[:2], "cpu"), name, value)
            gradients(lambda t, total=total: head(**t, total=total), tensors, torch.ones(()))


@pytest.mark.gpu
def test_a_gpu_fails_an_assertion():
    """That ends the CUDA context, so each gets a process of its own."""
    setup = "import torch; from lecture_code.kernels import *; "
    setup += "x = torch.ones(2, 3, 2, 4).cuda(); one = torch.ones(2).long().cuda()"
    calls = {
        "frame_lengths must": "transducer_loss(x, one[:, None], 4 * one, one)",
        "label_lengths must": "transducer_joint(x[:, :, 0], x[:, 0], one, -one)",
        "packed rows must": "transducer_joint(x[:, :, 0], x[:, 0], one, one, packed=True, total=3)",
        "labels must": "transducer_loss(x, 9 * one[:, None], one, one)",
    }
    processes = {
        message: subprocess.Popen(
            [sys.executable, "-c", f"{setup}; print({call}.cpu())"], stderr=subprocess.PIPE, text=True
        )
        for message, call in calls.items()
    }
    for message, process in processes.items():
        assert message in process.communicate()[1] and process.returncode != 0
