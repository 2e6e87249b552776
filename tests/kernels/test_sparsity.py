"""The 2:4 mask and the permutation search. They have no gradient, so their promises are held here."""

import itertools
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lecture_code import export, kernels
from lecture_code.kernels import sparsity_mask, sparsity_permutation, sparsity_score, support, swap_gains
from lecture_code.lab.accuracy import assert_matches
from tests.cards import assume_card
from tests.promises import test_layouts
from tests.promises.checks import assert_same_bits, poisoned
from tests.promises.operations import every_dtype
from tests.promises.test_other_cards import CARDS, assert_compiles_and_fits

FUNCTIONS = [sparsity_mask, swap_gains, sparsity_permutation]
every_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)


@pytest.fixture
def gpu_tiles(monkeypatch):
    assume_card(monkeypatch)


def whole_numbers(rows, cols, device, dtype=torch.float32):
    """Sums of these are exact, so that every tie is a tie for the oracle too. The columns differ in size."""
    return (torch.randn(rows, cols) * torch.rand(cols) * 30).round().to(device, dtype)


def reference_of(function):
    return getattr(kernels, f"{function.__name__}_reference")


def kept(weight):
    return weight.double().abs().unflatten(1, (-1, 4)).topk(2).values.sum().item()


def brute_force(eight):
    """The score of each way to divide eight columns into two groups of four."""
    firsts = [four for four in itertools.combinations(range(8), 4) if 0 in four]
    assert len(firsts) == 35
    return [kept(eight[:, [*four, *sorted({*range(8)} - {*four})]]) for four in firsts]


# ---- The mask ----


def test_the_mask_on_every_pattern_of_ties(device, gpu_tiles):
    weight = torch.cartesian_prod(*[torch.tensor([0, -1, 1, 2, -3, torch.inf, torch.nan, -torch.nan])] * 4)
    weight = weight.view(8, -1).to(device)
    mask = sparsity_mask(weight)
    assert (mask.view(-1, 4).sum(1) == 2).all()
    assert_same_bits(mask.cpu(), kernels.sparsity_mask_reference(weight.cpu()))


@every_dtype
@settings(max_examples=10)
@given(shape=st.lists(st.integers(0, 21), min_size=1, max_size=3))
def test_the_mask_keeps_what_the_score_counts(shape, dtype, device):
    weight = torch.randn(shape).to(device, dtype)
    assert_same_bits(mask := sparsity_mask(weight), kernels.sparsity_mask_reference(weight))
    torch.testing.assert_close(sparsity_score(weight), (weight * mask).float().abs().sum(-1))


# ---- The search ----


@settings(max_examples=6)
@given(rows=st.integers(1, 40))
def test_eight_columns_against_brute_force(rows, device):
    weight = whole_numbers(rows, 8, device)
    scores = brute_force(weight)
    assert sparsity_score(weight).sum() == scores[0]
    assert swap_gains(weight).tolist() == [[score - scores[0] for score in scores]]
    assert kept(weight[:, sparsity_permutation(weight)]) == max(scores)


def test_the_search_makes_a_double_swap_where_no_single_one_gains(device):
    """Among these, a search with single swaps would be stuck at the start."""
    single = [
        n for n, four in enumerate(itertools.combinations(range(1, 8), 3)) if sum(c > 3 for c in four) != 2
    ]
    for _ in range(1000):
        scores = brute_force(weight := whole_numbers(6, 8, device))
        if max(scores) > max(scores[n] for n in single) == scores[0]:
            break
    assert (
        max(scores[n] for n in single)
        == scores[0]
        < kept(weight[:, sparsity_permutation(weight)])
        == max(scores)
    )


@every_dtype
def test_the_gains_across_tiles(dtype, device, gpu_tiles):
    with poisoned():
        assert_matches(swap_gains, kernels.swap_gains_reference, torch.randn(70, 16).to(device, dtype))


@pytest.mark.parametrize("groups", [3, 10])
def test_the_search_ends_where_no_two_groups_can_do_better(groups, device):
    weight = whole_numbers(20, 4 * groups, device)
    before, order = weight.clone(), sparsity_permutation(weight)
    assert_same_bits(weight, before)
    assert_same_bits(order, kernels.sparsity_permutation_reference(weight))
    assert sorted(order.tolist()) == list(range(4 * groups))
    assert kept(weight) < kept(weight[:, sparsity_permutation(weight, rounds=1)]) <= kept(weight[:, order])
    for one, other in itertools.combinations(order.view(-1, 4), 2):
        scores = brute_force(weight[:, torch.cat([one, other])])
        assert max(scores) == scores[0]


@pytest.mark.parametrize("shape", [(0, 8), (5, 0), (5, 4), (1, 8), (66_000, 8)], ids=str)
@every_function
def test_edge_shapes(function, shape, device):
    weight = (
        whole_numbers(*shape, device).clamp(-50, 50) if shape[0] < 100 else torch.zeros(shape, device=device)
    )
    weight[-1:] = torch.arange(shape[1], device=device)
    if function is sparsity_permutation and shape[0] > 100:
        weight = weight[-4100:]  # The same loop as in `swap_gains`, and the interpreter would run it twice.
    assert_same_bits(function(weight), reference_of(function)(weight))


def test_groups_with_nan_or_infinity_stay_and_the_rest_are_searched(device):
    weight = whole_numbers(9, 16, device)
    weight[2, 1], weight[4, 6] = torch.nan, torch.inf
    assert_same_bits(swap_gains(weight), kernels.swap_gains_reference(weight))
    order = sparsity_permutation(weight)
    assert order[:8].tolist() == list(range(8))
    assert kept(weight[:, order[8:]]) == max(brute_force(weight[:, 8:])) > kept(weight[:, 8:])


def test_all_candidates_are_scored_in_one_launch():
    with mock.patch.object(support, "interpret") as launches:
        assert swap_gains(torch.ones(3, 400)).shape == (4950, 35)
    assert launches.call_count == 1


# ---- The other promises ----


def far_apart(tensor):
    memory = tensor.new_empty(2**31 + 32 + tensor.shape[1])
    return memory.as_strided(tensor.shape, (2**30 + 16, 1)).copy_(tensor)


@pytest.mark.parametrize(
    "name", ["transposed", "every_other", "sliced", "misaligned", "expanded", "far_apart"]
)
def test_strides(name, device):
    weight = getattr(test_layouts, name, far_apart)(whole_numbers(3, 12, device, torch.bfloat16))
    for function in FUNCTIONS:
        assert_same_bits(function(weight), reference_of(function)(weight))


@every_function
def test_under_torch_compile_and_autocast(function, device):
    torch.compiler.reset()
    compiled = torch.compile(
        function, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for shape in (5, 8), (7, 12):
        weight = whole_numbers(*shape, device).requires_grad_()
        with torch.autocast(device.type, torch.bfloat16):
            assert_same_bits(compiled(weight), reference_of(function)(weight))


@pytest.mark.gpu
@every_function
def test_in_a_cuda_graph(function, device):
    """A capture fails on a host synchronisation. The size takes the search to several warps."""
    weight = whole_numbers(100, 1200, device, torch.bfloat16)
    function(weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = function(weight)
    weight.copy_(whole_numbers(100, 1200, device))
    graph.replay()
    assert_same_bits(out, reference_of(function)(weight))


@pytest.mark.gpu
def test_the_most_columns_and_more_than_2_to_the_31_elements(device):
    weight = whole_numbers(8, 16384, device)
    order = sparsity_permutation(weight, rounds=2)
    assert_same_bits(order, kernels.sparsity_permutation_reference(weight, rounds=2))
    tall, end = (
        torch.zeros(2**31 // 64 + 2**21, 64, dtype=torch.float16, device=device),
        whole_numbers(9, 64, device),
    )
    tall[-9:] = end
    assert_same_bits(sparsity_mask(tall)[-9:], kernels.sparsity_mask_reference(end))
    assert_same_bits(swap_gains(tall), kernels.swap_gains_reference(end))
    del tall
    torch.cuda.empty_cache()


@every_function
def test_bad_input_names_the_argument(function, device):
    weight = torch.ones(3, 8, device=device)
    bad = [
        weight.tolist(),
        weight.double(),
        weight.int(),
        weight.to_sparse(),
        weight.to("meta"),
        weight[0, 0],
    ]
    if function is not sparsity_mask:
        bad += [weight[0], weight[:, 1:], weight[:, :1].expand(-1, 16388)]
    for each in bad:
        with pytest.raises((TypeError, ValueError), match="weight must"):
            function(each)


@pytest.mark.parametrize("rounds", [-1, 10_001, 2.0, None])
def test_bad_rounds(rounds):
    with pytest.raises((TypeError, ValueError), match="rounds must"):
        sparsity_permutation(torch.ones(3, 8), rounds=rounds)


@pytest.mark.parametrize("arch", CARDS)
def test_compiles_and_fits(arch, gpu_tiles):
    weight = torch.ones(64, 64, dtype=torch.float16, requires_grad=True)

    def launching():
        sparsity_score(weight).sum().backward()
        sparsity_mask(weight), swap_gains(weight), sparsity_permutation(weight, rounds=1)

    assert_compiles_and_fits(launching, arch)


def test_the_exported_search_works_without_the_package(device, tmp_path):
    (tmp_path / "search.py").write_text(export.full_source("sparsity_permutation"), encoding="utf-8")
    torch.save(weight := whole_numbers(9, 12, device), tmp_path / "weight.pt")
    script = "import sys, torch; sys.modules['lecture_code'] = None; import search; "
    script += "print(search.sparsity_permutation(torch.load('weight.pt')).tolist())"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == str(kernels.sparsity_permutation_reference(weight).tolist()), done.stderr
