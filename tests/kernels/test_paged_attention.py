"""What is particular to `paged_attention`: the table, the lengths, the splits and their merge."""

import importlib
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lecture_code import kernels
from lecture_code.kernels import support
from lecture_code.kernels.parts import tiling
from lecture_code.kernels.parts.tiling.decoding import PAGED, paged_tiling
from lecture_code.lab.accuracy import assert_matches
from lecture_code.lab.internals import compile_triton
from tests.cards import CARDS, assume_card
from tests.promises.checks import assert_same_bits, poisoned
from tests.promises.operations import DTYPES, every_dtype
from tests.promises.test_other_cards import assert_compiles_and_fits
from tests.sass import disassembled


@pytest.fixture
def small_splits(monkeypatch):
    """A card's tiles, cut down so that 100 keys take several steps, splits and steps of the merge."""
    assume_card(monkeypatch)
    for name, value in {"least_share": 16, "tile_bytes": 1, "merged": 128, "most_splits": 4}.items():
        monkeypatch.setitem(PAGED, name, value)


def paged(lengths, device, heads=(4, 2), head_dim=16, block_size=8, dtype=torch.float32, room=0, window=None):
    """Shuffled blocks, NaN in every slot that is not to be read, and junk in every such entry of the table."""
    batch, most_blocks = len(lengths), -(-max(*lengths, room, 1) // block_size)
    q = torch.randn(batch, heads[0], head_dim).to(dtype)
    k, v = torch.full((2, batch * most_blocks, heads[1], block_size, head_dim), torch.nan, dtype=dtype)
    blocks = torch.randperm(batch * most_blocks).view(batch, most_blocks)
    table = torch.tensor([-1, 2**31 - 1]).repeat(batch, most_blocks)[:, :most_blocks]
    for b, length in enumerate(lengths):
        entry = (position := torch.arange(length)[-(window or length) :]) // block_size
        table[b, entry] = blocks[b, entry]
        for cache in k, v:
            cache[table[b, entry], :, position % block_size] = torch.randn(len(entry), heads[1], head_dim).to(
                dtype
            )
    return [tensor.to(device) for tensor in (q, k, v, table, torch.tensor(lengths))]


def check(*arguments, **options):
    with poisoned():
        assert_matches(kernels.paged_attention, kernels.paged_attention_reference, *arguments, **options)


def launches_of(function):
    with mock.patch.object(support, "interpret") as launches:
        function()
    return launches.call_args_list


@pytest.mark.parametrize("window", [None, 6])
def test_the_reference_is_pytorchs_attention(window):
    q, k, v, table, lengths = paged([19, 0, 8], "cpu", dtype=torch.float64, window=window)
    out = kernels.paged_attention_reference(q, k, v, table, lengths, scale=0.3, window=window)
    assert not out[1].any()
    for b in 0, 2:
        seen = range(lengths[b])[-(window or 99) :]
        keys, values = (torch.stack([x[table[b, t // 8], :, t % 8] for t in seen], 1) for x in (k, v))
        expected = F.scaled_dot_product_attention(q[b, :, None], keys, values, scale=0.3, enable_gqa=True)
        torch.testing.assert_close(out[b], expected[:, 0])


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(0, 130), min_size=1, max_size=2),
    heads=st.sampled_from([(1, 1), (2, 2), (6, 2), (7, 1), (35, 1)]),
    head_dim=st.sampled_from([1, 5, 16, 80, 256]),
    block_size=st.sampled_from([1, 3, 16, 200]),
    dtype=st.sampled_from(DTYPES),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
    window=st.none() | st.integers(1, 140),
)
# One output, whose terms nearly cancel.
@example(
    lengths=[62],
    heads=(1, 1),
    head_dim=1,
    block_size=16,
    dtype=torch.float32,
    index_dtype=torch.int32,
    window=None,
)
def test_any_shape(lengths, heads, head_dim, block_size, dtype, index_dtype, window, device, small_splits):
    torch.manual_seed(0)
    q, k, v, *indices = paged(lengths, device, heads, head_dim, block_size, dtype, window=window)
    v = v.transpose(1, 2).contiguous().transpose(1, 2)  # vLLM's layout
    check(q, k, v, *(each.to(index_dtype) for each in indices), window=window)


@pytest.mark.parametrize("scale", [0, -0.5, 30.0])
def test_any_scale(scale, device, small_splits):
    check(*paged([70], device, dtype=torch.float16), scale=scale)


@every_dtype
def test_with_the_tiles_that_a_user_gets(dtype, device):
    check(*paged([2500, 0, 150], device, head_dim=64, block_size=16, dtype=dtype))


@pytest.mark.parametrize(
    ("lengths", "head_dim", "window"),
    [([129], 64, None), ([600, 0, 257], 40, None), ([700], 16, 20), ([4500], 64, None)],
)
def test_few_programs_take_their_keys_in_one_step(lengths, head_dim, window, device, monkeypatch):
    monkeypatch.setattr(tiling, "ASSUMED_CARD", tiling.H100)
    q, k, v, *_ = arguments = paged(lengths, device, (16, 8), head_dim, 16, torch.float16, window=window)
    tiles = paged_tiling(q, k, v, most_keys := window or max(lengths))
    assert tiles.splits * tiles.constants["BLOCK_N"] >= most_keys
    check(*arguments, window=window)


def test_a_split_whose_scores_are_all_minus_infinity_weighs_nothing(device, small_splits):
    q, k, v, table, lengths = paged([64], device, dtype=torch.float16)
    q[..., 0], k[table[0, :4], :, :, 0] = 1, -torch.inf
    assert kernels.paged_attention(q, k, v, table, lengths).isfinite().all()
    check(q, k, v, table, lengths)


def test_counters_come_back_as_zeros_and_save_their_fill(device, small_splits):
    arguments, counters = paged([100, 3, 40], device), torch.zeros(12, dtype=torch.int32, device=device)
    expected = kernels.paged_attention(*arguments)
    with mock.patch.object(torch.Tensor, "new_zeros", side_effect=AssertionError):
        for _ in range(3):
            assert_same_bits(kernels.paged_attention(*arguments, counters=counters), expected)
            assert not counters.any()
    for bad in counters[1:], counters.long(), counters[:1].expand(12), 0:
        with pytest.raises((TypeError, ValueError), match="counters must"):
            kernels.paged_attention(*arguments, counters=bad)


def test_a_short_sequence_in_a_wide_table_is_one_launch_and_is_not_split(monkeypatch):
    monkeypatch.setattr(tiling, "ASSUMED_CARD", tiling.H100)
    arguments = paged([150], "cpu", room=2048)
    ((kernel, grid, out, sums, *rest), options), *others = launches_of(
        lambda: kernels.paged_attention(*arguments)
    )
    assert not others and grid == (2 * 8,)
    sums.accs.fill_(7)
    support.interpret(kernel, grid, out, sums, *rest, **options)
    assert (sums.accs == 7).all()
    torch.testing.assert_close(out, kernels.paged_attention_reference(*arguments))


@pytest.mark.parametrize(
    ("name", "bad"),
    [("block_table", -1), ("block_table", 6), ("lengths", -1), ("lengths", 25), ("lengths", 2**32)],
)
def test_a_bad_index_raises_on_the_cpu_and_is_never_followed(name, bad, monkeypatch):
    """Without the launcher's check, the tensors have NaN or a wild entry on both sides."""
    q, k = torch.ones(2, 2, 16), torch.full((18, 1, 8, 16), torch.nan)[6:12].fill_(1)
    indices = {"block_table": torch.full((6, 3), 2**40)[2:4].fill_(0), "lengths": torch.tensor([20, 20])}
    indices[name].view(-1)[-1] = bad
    with pytest.raises(IndexError, match=f"{name} must be at least 0 and below .* got {bad}"):
        kernels.paged_attention(q, k, k, **indices)
    module = importlib.import_module("lecture_code.kernels.paged_attention")
    monkeypatch.setattr(module, "check_range_on_cpu", lambda *_: None)
    assert kernels.paged_attention(q, k, k, **indices).isfinite().all()


@pytest.mark.parametrize("arch", CARDS)
def test_the_largest_and_the_smallest_tiles_compile_and_fit(arch):
    """Triton makes a constant of an argument that is 1, which the interpreter does not."""
    half = torch.float16 if arch == "sm_75" else torch.bfloat16
    calls = [
        paged([1], "cpu", (32, 1), 256, 16, half, room=1024),
        paged([1], "cpu", (32, 1), 256, 16, torch.float32, room=1024),
        paged([1], "cpu", (1, 1), 1, 1, half),
    ]
    assert_compiles_and_fits(lambda: [kernels.paged_attention(*call) for call in calls], arch)


@pytest.mark.parametrize(
    ("room", "warps", "load"),
    [(1024, 8, "LDG.E.128"), (8192, 4, "LDG.E.128"), (8208, 4, "LDGSTS.E.BYPASS.128")],
)
def test_a_llamas_keys_come_by_vectorised_loads_which_are_asynchronous_if_there_are_several_steps(
    room, warps, load, monkeypatch
):
    monkeypatch.setattr(tiling, "ASSUMED_CARD", tiling.H100)
    arguments = paged([1], "cpu", (32, 8), 64, 16, torch.bfloat16, room=room)
    (((kernel, _, *args), options),) = launches_of(lambda: kernels.paged_attention(*arguments))
    sass = disassembled(compile_triton(kernel, "sm_90", *args, **options))
    assert options["num_warps"] == warps and load in sass and "HMMA" in sass
    assert "LDG.E.U16" not in sass and "STL" not in sass


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 16])
def test_one_graph_serves_every_length_and_repeats_bit_for_bit(batch, device):
    """A race in the merge would show as a replay that differs."""
    q, k, v, table, lengths = paged([4096] * batch, device, (32, 8), 64, 16, torch.bfloat16)
    counters = torch.zeros(batch * 32, dtype=torch.int32, device=device)
    kernels.paged_attention(q, k, v, table, lengths, counters=counters)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernels.paged_attention(q, k, v, table, lengths, counters=counters)
    for longest in 0, 1, 150, 257, 1000, 4096:
        lengths.random_(longest + 1)[0] = longest
        check(q, k, v, table, lengths)
        queries = [torch.randn_like(q) for _ in range(2)]  # So that a stale partial result is a wrong one.
        expected = [kernels.paged_attention(each, k, v, table, lengths) for each in queries]
        for turn in range(200):
            q.copy_(queries[turn % 2])
            graph.replay()
            assert torch.equal(out, expected[turn % 2])
    assert not counters.any()


@pytest.mark.gpu
def test_a_cache_of_more_than_2_to_the_31_elements(device):
    q, k, v, table, lengths = paged([300], device, head_dim=64, block_size=16, dtype=torch.bfloat16)
    skipped = 2**31 // k[0].numel()
    large = k.new_empty(skipped + 2 * len(k), *k.shape[1:])
    large[skipped:] = torch.cat([k, v])
    out = kernels.paged_attention(q, large[: -len(k)], large[len(k) :], (table + skipped).int(), lengths)
    assert_same_bits(out, kernels.paged_attention(q, k, v, table.int(), lengths))


@pytest.mark.gpu
def test_a_gpu_fails_an_assertion():
    """That ends the CUDA context, so each gets a process of its own."""
    setup = "import torch; from lecture_code.kernels import *; "
    setup += (
        "k = torch.ones(2, 1, 4, 16).cuda(); t = torch.tensor([[0, 1]]).cuda(); n = torch.tensor([8]).cuda()"
    )
    for name, indices in {"block_table": "t + 1, n", "lengths": "t, n + 1"}.items():
        code = f"{setup}; print(paged_attention(k[0], k, k, {indices}).cpu())"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert f"{name} must be" in done.stderr and done.returncode != 0
