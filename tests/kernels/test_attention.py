"""What is particular to attention. tests/promises holds it to the promises that every operation makes."""

import subprocess
import sys
from functools import partial
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right

from lecture_code import kernels, lab
from lecture_code.kernels import support
from lecture_code.kernels.parts import dispatch, tiling, tma_attention
from lecture_code.kernels.parts.attention_tiles import piece_widths
from lecture_code.kernels.parts.joined_attention import joined_attention
from lecture_code.kernels.parts.tiling import attention as tiling_attention
from lecture_code.lab.accuracy import assert_matches
from lecture_code.lab.internals import compile_triton
from lecture_code.lab.interpreter.races import Races
from tests.cards import assume_card
from tests.promises.checks import assert_same_bits, check_gradients, gradients, upstream_gradient
from tests.promises.operation import Operation
from tests.promises.operations import every_dtype
from tests.promises.test_other_cards import CARDS

causal_or_not = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


@pytest.fixture(autouse=True)
def gpu_tiles(monkeypatch):
    """With so few SMs, the keys are split only where a test asks for it."""
    assume_card(monkeypatch, sms=1)


def dense(function=kernels.attention, reference=kernels.attention_reference, **options):
    return Operation("attention", function, reference, None, [], options)


def packed(function=kernels.packed_attention, reference=kernels.packed_attention_reference, **options):
    return dense(function, reference, **options)


def draw(leading, queries, keys, size, device, dtype=torch.float16):
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(*leading, length, size, generator=generator).to(device, dtype)
        for name, length in (("q", queries), ("k", keys), ("v", keys))
    }


def draw_packed(lengths, heads, size, device, dtype=torch.float16):
    qkv = torch.randn(sum(lengths), 3, heads, size, generator=torch.Generator().manual_seed(0))
    ends = torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32)
    return {"qkv": qkv.to(device, dtype), "cumulative_lengths": ends.to(device)}


# ---- Masks and shapes ----


@pytest.mark.parametrize("queries", [1, 4, 9])
def test_the_reference_masks_as_pytorch_does(queries):
    q, k, v = draw((2, 3), queries, 9, 8, "cpu", torch.float64).values()
    expected = F.scaled_dot_product_attention(q, k, v, causal_lower_right(queries, 9))
    torch.testing.assert_close(kernels.attention_reference(q, k, v, causal=True), expected)


@pytest.mark.parametrize("queries", [1, 5, 70])
def test_a_decoding_step_sees_the_whole_cache(queries, device):
    """The cache's unused end holds NaN, and the answer is the last rows of the whole sequence's."""
    q, k, v = draw((1, 2), 140, 140, 32, device).values()
    k_cache, v_cache = (F.pad(x, (0, 0, 0, 50), value=torch.nan)[:, :, :140] for x in (k, v))
    assert_matches(
        lambda q, *_: kernels.attention(q[:, :, -queries:], k_cache, v_cache, causal=True),
        lambda *qkv: kernels.attention_reference(*qkv, causal=True)[:, :, -queries:],
        *(q, k, v),
    )


@settings(max_examples=12)
@given(queries=st.integers(1, 200), cached=st.integers(0, 140), causal=st.booleans())
def test_any_lengths(queries, cached, causal, device):
    lengths = (queries, queries + cached) if causal else (queries, cached)
    check_gradients(dense(causal=causal), draw((1, 1), *lengths, 16, device))


@pytest.mark.parametrize("head_dim", [1, 17, 40, 80, 96, 104, 129, 160, 192, 256])
@pytest.mark.parametrize("queries", [5, 70])
def test_head_dimensions(head_dim, queries, device):
    check_gradients(dense(causal=True), draw((1, 1), queries, 80, head_dim, device, torch.bfloat16))


@pytest.mark.parametrize("head_dim", [72, 96, 128, 160, 192, 255, 256])
def test_the_tiles_of_long_sequences(head_dim, device, monkeypatch):
    monkeypatch.setattr(tiling_attention, "LONG_LOOP", 64)
    check_gradients(dense(causal=True), draw((1, 1 + (head_dim < 128)), 130, 135, head_dim, device))


def test_float32_weights_keep_their_digits_among_many_keys(device):
    """With equal scores each weight is 1 / keys, though float32 holds its exponent to only 2⁻²¹."""
    q, k, v = draw((1, 1), 1, 777, 16, device, torch.float32).values()
    out = kernels.attention(0 * q, k, v.requires_grad_())
    out.backward(torch.ones_like(out))
    torch.testing.assert_close(v.grad, torch.full_like(v, 1 / 777), rtol=2e-7, atol=0)


@given(head_dim=st.integers(1, 256))
def test_two_pieces_cover_a_head_with_less_padding_than_one(head_dim):
    first, second = piece_widths(head_dim, 16)
    assert {first, second} <= {0, 16, 32, 64, 128, 256} and (second > 0) == (first < head_dim)
    sums = [a + b for a in (16, 32, 64, 128, 256) for b in (0, 16, 32, 64, 128)]
    assert first + second == min(width for width in sums if width >= head_dim)


@pytest.mark.parametrize("lengths", [(5, 5, 8), (5, 1100, 8), (70, 70, 256)], ids=str)
@pytest.mark.parametrize("axis", range(4), ids=["batch", "heads", "queries", "keys"])
def test_empty(axis, lengths, device, monkeypatch):
    assume_card(monkeypatch, sms=4)
    shape = [1, 2, *lengths]
    shape[axis] = 0
    check_gradients(dense(), draw(shape[:2], *shape[2:], device))


def test_one_key_gives_no_gradient_to_the_scores(device):
    check_gradients(dense(), draw((2, 2), 3, 1, 64, device, torch.float32))


def test_heads_that_run_in_groups(device, monkeypatch):
    monkeypatch.setattr(tiling_attention, "CACHED_BYTES", 4 * 2 * 130 * 16 * 2)  # Groups of 4 and 2.
    check_gradients(dense(causal=True), draw((2, 3), 130, 130, 16, device))


def test_the_tiles_of_a_smaller_card(device, monkeypatch):
    assume_card(monkeypatch, shared_bytes=99 * 1024, arch=89)
    for size in 64, 128, 256:
        check_gradients(dense(causal=True), draw((1, 1), 70, 75, size, device))
    check_gradients(dense(causal=True), draw((1, 1), 70, 75, 64, device, torch.float32))


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_the_copy_engine_reads_ragged_views_of_a_cache(offset, device, monkeypatch):
    assume_card(monkeypatch, sms=4)
    tensors = draw((2, 2), 70, 135, 128, device, torch.bfloat16)
    for name, x in tensors.items():
        padded = F.pad(x.transpose(1, 2), (offset, 8 - offset, 0, 0, 0, 9), value=torch.nan)
        tensors[name] = padded[:, :-9, :, offset : offset + 128].transpose(1, 2)
    with mock.patch.object(tma_attention, "describe_heads", wraps=tma_attention.describe_heads) as describe:
        for causal in False, True:
            check_gradients(dense(causal=causal), tensors)
    assert describe.called == (offset == 0 and tiling.card_of(tensors["q"]).is_hopper)


def test_limits_are_refused():
    x = torch.zeros(1, 1, 1, 1)
    with pytest.raises(ValueError, match="q must have a head dimension of at most 256, got 257"):
        kernels.attention(*[x.expand(1, 1, 2, 257)] * 3)
    with pytest.raises(ValueError, match="k must have at most 1,073,741,824 tokens"):
        kernels.attention(x, *[x.expand(1, 1, 2**30 + 1, 1)] * 2)
    with pytest.raises(ValueError, match="got 1 keys and 2 queries"):
        kernels.attention(x.expand(1, 1, 2, 1), x, x, causal=True)


# ---- Split keys ----


def launches_of(function, *args, **kwargs):
    """The (kernel, grid, *arguments) and constants of each launch, with none of them run."""
    with mock.patch.object(support, "interpret") as launches:
        function(*args, **kwargs)
    return launches.call_args_list


def kernel_names(tensors, **options):
    on_cpu = {name: x.detach().cpu() for name, x in tensors.items()}
    return [args[0].__name__ for args, _ in launches_of(train_once, **on_cpu, **options)]


@every_dtype
@pytest.mark.parametrize(
    ("queries", "backward"),
    [(1, "few_queries_backward_kernel"), (13, "few_queries_backward_kernel"), (70, "split_queries_kernel")],
)
def test_a_long_cache_is_split_among_programs(queries, backward, dtype, device, monkeypatch):
    """The last split has so few keys that the first queries see none of them."""
    assume_card(monkeypatch, sms=12)
    tensors = draw((2, 1) if queries < 70 else (1, 2), queries, 1030, 40, device, dtype)
    expected = ["split_attention_kernel", "merge_splits_kernel", backward, "add_partials_kernel"]
    assert kernel_names(tensors, causal=True)[:4] == expected
    check_gradients(dense(causal=True), tensors)


@settings(max_examples=6)
@given(queries=st.integers(1, 80), cached=st.integers(0, 200), causal=st.booleans(), splits=st.integers(2, 9))
def test_any_split(queries, cached, causal, splits, device):
    with mock.patch.object(tiling_attention, "key_splits", lambda *_: splits):
        dispatch.forget_plans()
        check_gradients(dense(causal=causal), draw((2, 2), queries, queries + cached, 16, device))


def test_splits_of_minus_infinity_and_of_nan(device, monkeypatch):
    assume_card(monkeypatch, sms=12)
    q, k, v = draw((4, 1), 16, 1100, 16, device).values()
    k[0, :, :900, 0] = k[1, :, :, 0] = -torch.inf
    k[2, :, 700, 0] = v[3, :, 700, 0] = torch.nan
    assert_matches(kernels.attention, kernels.attention_reference, q.abs() + 1, k, v)


@pytest.mark.parametrize("arch", ["sm_89", "sm_90"])
def test_a_growing_cache_needs_few_kernels(arch, monkeypatch):
    monkeypatch.setattr(tiling, "ASSUMED_CARD", CARDS[arch])
    q, cache = torch.empty(1, 2, 1, 64).half(), torch.empty(1, 2, 70_000, 64).half()
    variants = set()
    for keys in (*range(1, 300), *range(300, 70_000, 331)):
        for (kernel, _grid, *args), constants in launches_of(kernels.attention, q, *[cache[:, :, :keys]] * 2):
            sizes = [
                (arg == 1, arg % 16 == 0)
                for param, arg in zip(kernel.params, args, strict=False)
                if type(arg) is int and not param.do_not_specialize
            ]
            variants.add((kernel.__name__, *sizes, *constants.items()))
    assert 3 <= len(variants) <= 8


# ---- Range ----


@pytest.mark.parametrize("large", "qkv")
def test_bfloat16_keeps_its_range(large, device):
    """A million is infinite in float16, and a millionth has hardly a digit left."""
    tensors = draw((1, 2), 40, 40, 16, device, torch.bfloat16)
    tensors[large] *= 2**20
    if large != "v":
        tensors["k" if large == "q" else "q"] *= 2**-20
    check_gradients(dense(causal=True), tensors)


def test_a_first_block_of_scores_that_are_all_minus_infinity(device):
    q, k, v = draw((1, 1), 3, 200, 16, device).values()
    k[:, :, :150, 0] = -torch.inf
    assert_matches(kernels.attention, kernels.attention_reference, q.abs(), k, v)
    x = torch.randn(2, 20_000, device=device).half()
    x[:, :10_000] = -torch.inf
    assert_matches(kernels.softmax, kernels.softmax_reference, x)


# ---- Memory ----


def split_heads(projection, heads):
    return projection.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()


def test_views_of_one_projection_are_read_where_they_lie(device):
    def merged(attention):
        return lambda x: attention(*split_heads(x, 3), causal=True).transpose(1, 2).flatten(2)

    x = torch.randn(2, 40, 3 * 3 * 16, device=device).half()
    check_gradients(dense(merged(kernels.attention), merged(kernels.attention_reference)), {"x": x})
    assert [launch.name for launch in lab.watch(merged(kernels.attention), x).launches] == [
        "attention_kernel"
    ]


@pytest.mark.parametrize(("length", "splits"), [(9, 1), (70, 1), (70, 2)])
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_a_joined_projection_gets_the_same_gradient_in_one_piece(
    length, splits, dropout_p, device, monkeypatch
):
    monkeypatch.setattr(tiling_attention, "key_splits", lambda *_: splits)
    joined = dense(seeded(joined_attention), dropout_p=dropout_p)
    apart = dense(
        seeded(lambda qkv: kernels.attention(*qkv.permute(2, 0, 3, 1, 4), causal=True, dropout_p=dropout_p))
    )
    tensors = {"qkv": torch.randn(2, length, 3, 2, 16, device=device).half()}
    grad_out = torch.randn(2, 2, length, 16, device=device).half()
    for _ in range(2):  # On a GPU, by a plan.
        assert_same_bits(gradients(joined, tensors, grad_out), gradients(apart, tensors, grad_out))


def train_once(q, k, v, **options):
    out = kernels.attention(*(x.requires_grad_() for x in (q, k, v)), **options)
    out.backward(q.detach())


def test_memory_is_linear_in_the_length(monkeypatch):
    monkeypatch.setattr(support, "interpret", lambda *_, **__: None)

    def allocated(length):
        tensors = draw((1, 2), length, length, 16, "cpu")
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            train_once(**tensors, causal=True, dropout_p=0.1)
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert 4 * 2 * 1024 * 16 * 2 < allocated(1024) < 1024 * 1024
    assert allocated(4096) <= 4 * allocated(1024)


def test_masked_blocks_are_skipped(monkeypatch):
    monkeypatch.setattr(
        tiling_attention, "attention_step", lambda *_: tiling_attention.AttentionStep(32, 32, 4, 1)
    )
    tensors = draw((1, 1), 128, 128, 16, "cpu")
    full, causal = (
        [launch.flops for launch in lab.watch(train_once, **tensors, causal=causal).launches if launch.flops]
        for causal in (False, True)
    )
    assert [16 * flops for flops in causal] == [10 * flops for flops in full] and len(full) == 3


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "heads", "length"])
def test_keys_past_2_to_the_31(axis, device):
    tensors = draw((3, 3), 3, 3, 16, device, torch.bfloat16)
    strides = list(tensors["k"].stride())
    strides[axis] = 2**30 + 16
    memory = torch.empty(2**31 + 1024, dtype=torch.bfloat16, device=device)
    tensors["k"] = tensors["v"] = memory.as_strided(tensors["k"].shape, strides).copy_(tensors["k"])
    check_gradients(dense(causal=True), tensors)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(300, 256, 20, 20, 16), (2, 12, 1024, 1024, 64), (1, 5, 4096, 4096, 128)], ids=str
)
def test_many_heads_and_long_sequences(shape, device):
    check_gradients(dense(causal=True), draw(shape[:2], *shape[2:], device))


def test_compiled_with_heads_and_a_growing_cache(device):
    torch.compiler.reset()
    op, backend = dense(causal=True), "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(op.__call__, fullgraph=True, backend=backend)
    for keys in 20, 21:
        check_gradients(op, draw((2, 2), 3, keys, 16, device), function=compiled)


# ---- Dropout ----


def kept_weights(leading, queries, keys, p, device):
    """The next call's mask: with equal scores, and the identity for V, the output is the dropped weights."""
    q, v = torch.zeros(*leading, queries, keys, device=device), torch.eye(keys, device=device)
    v = v.expand(*leading, -1, -1)
    return kernels.attention(q.half(), v.half(), v.half(), dropout_p=p) != 0


def dropped_reference(q, k, v, mask, causal, dropout_p):
    identity = torch.eye(k.shape[-2], device=v.device, dtype=v.dtype)
    weights = kernels.attention_reference(q, k, identity, causal=causal)
    return (weights * mask / (1 - dropout_p)) @ v


def seeded(function):
    def call(**arguments):
        torch.manual_seed(7)
        return function(**arguments)

    return call


@pytest.mark.parametrize("head_dim", [128, 256])
def test_dropout_beside_the_copy_engine(head_dim, device, monkeypatch):
    assume_card(monkeypatch, sms=4)
    mask = seeded(kept_weights)(leading=(2, 2), queries=70, keys=128, p=0.3, device=device)
    op = dense(seeded(kernels.attention), partial(dropped_reference, mask=mask), causal=True, dropout_p=0.3)
    check_gradients(op, draw((2, 2), 70, 128, head_dim, device))


def test_every_token_head_and_call_has_a_mask_of_its_own(device):
    masks = torch.stack([kept_weights((2, 2), 150, 128, 0.3, device) for _ in range(2)])
    assert len(masks.flatten(0, 3).unique(dim=0)) == 2 * 2 * 2 * 150
    assert len(masks.mT.flatten(0, 3).unique(dim=0)) == 2 * 2 * 2 * 128
    assert abs(masks.float().mean() - 0.7) < 0.006


@every_dtype
def test_the_backward_pass_rebuilds_the_mask(dtype, device):
    torch.manual_seed(7)
    mask = kept_weights((1, 2), 135, 140, 0.3, device)
    reference = lambda **arguments: dropped_reference(**arguments, mask=mask)  # noqa: E731
    op = dense(seeded(kernels.attention), reference, causal=True, dropout_p=0.3)
    check_gradients(op, draw((1, 2), 135, 140, 16, device, dtype))


@pytest.mark.parametrize("queries", [5, 70])
def test_splits_share_one_mask(queries, device, monkeypatch):
    mask = seeded(kept_weights)(leading=(1, 2), queries=queries, keys=200, p=0.3, device=device)
    monkeypatch.setattr(tiling_attention, "key_splits", lambda *_: 3)
    op = dense(seeded(kernels.attention), partial(dropped_reference, mask=mask), causal=True, dropout_p=0.3)
    check_gradients(op, draw((1, 2), queries, 200, 16, device))


def test_packed_sequences_each_have_their_own_rows_of_the_mask(device):
    torch.manual_seed(7)
    masks = kept_weights((1, 2), 70, 40, 0.3, device)[0].split([30, 40], dim=1)

    def reference(qkv, cumulative_lengths, **options):
        outputs = [
            dropped_reference(*sequence.permute(1, 2, 0, 3), mask[..., : len(sequence)], **options)
            for sequence, mask in zip(qkv.split([30, 40]), masks, strict=True)
        ]
        return torch.cat(outputs, 1).transpose(0, 1)

    op = packed(seeded(kernels.packed_attention), reference, causal=True, dropout_p=0.3)
    check_gradients(op, draw_packed([30, 0, 40], 2, 16, device))


def test_dropping_everything(device):
    check_gradients(dense(dropout_p=1), draw((1, 1), 20, 20, 16, device))


def test_compiled_calls_draw_fresh_masks(device):
    torch.compiler.reset()
    op, tensors = dense(dropout_p=0.5), draw((1, 1), 20, 20, 16, device)
    twice = torch.compile(lambda: (op(tensors), op(tensors)), fullgraph=True, backend="aot_eager")
    assert len({out.float().sum().item() for out in (*twice(), *twice())}) == 4


@pytest.mark.gpu
def test_replays_draw_fresh_masks(device):
    op, tensors = dense(dropout_p=0.5), draw((1, 1), 20, 20, 16, device)
    op(tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = op(tensors)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


# ---- Packed sequences ----


@causal_or_not
@pytest.mark.parametrize("lengths", [[], [0, 0], [0, 128, 0, 0, 1, 200, 0], [129, 130]], ids=str)
def test_packed(lengths, causal, device):
    check_gradients(packed(causal=causal), draw_packed(lengths, 2, 16, device))


@settings(max_examples=8)
@given(lengths=st.lists(st.integers(0, 40), min_size=1, max_size=7))
def test_any_packed_lengths(lengths, device):
    check_gradients(packed(causal=True), draw_packed(lengths, 1, 16, device))


def test_a_sequence_never_sees_its_neighbours(device):
    op, tensors = packed(causal=True), draw_packed([5, 20, 7], 2, 16, device)
    grad_out = upstream_gradient(op, tensors)
    clean = gradients(op, tensors, grad_out)
    for spoiled in tensors["qkv"], grad_out:
        spoiled[:5] = spoiled[25:] = torch.nan
    for name, result in gradients(op, tensors, grad_out).items():
        assert_same_bits(result[5:25], clean[name][5:25])


BAD_LENGTHS = [[1, 8], [0, 7], [0, 9], [0, 6, 3, 8], [0, -2, 8], [0, 2**40, 8]]


@pytest.mark.parametrize("ends", BAD_LENGTHS, ids=str)
def test_bad_lengths_are_refused_and_could_do_no_harm(ends):
    qkv, module = torch.randn(8, 3, 1, 16), sys.modules[kernels.packed_attention.__module__]
    with pytest.raises(ValueError, match="cumulative_lengths must"):
        kernels.packed_attention(qkv, torch.tensor(ends))

    def train(qkv, ends):
        kernels.packed_attention(qkv.requires_grad_(), ends).sum().backward()

    # `watch` raises at an access outside a tensor. Sequences that overlap are bound to race for rows inside one.
    with mock.patch.object(module, "_check_lengths"), mock.patch.object(Races, "found", return_value=[]):
        names = [launch.name for launch in lab.watch(train, qkv, torch.tensor(ends)).launches]
    assert "packed_keys_kernel" in names


@pytest.mark.gpu
def test_bad_lengths_stop_a_gpu():
    script = """
import torch
from lecture_code.kernels import packed_attention
packed_attention(torch.randn(8, 3, 1, 16).half().cuda(), torch.tensor([0, 6, 3, 8]).cuda()).cpu()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode and "cumulative_lengths must rise" in done.stdout + done.stderr


# ---- Other cards ----


# Compiling is slow. Every card gets one size, and the smallest card that takes a set of tiles gets all of them.
BUILDS = [
    *((arch, 64, torch.bfloat16) for arch in CARDS),
    *((arch, size, torch.bfloat16) for arch in ("sm_89", "sm_90") for size in (128, 256)),
    ("sm_80", 256, torch.float32),
    ("sm_90", 128, torch.float32),
    ("sm_75", 128, torch.float32),
    ("sm_75", 256, torch.float32),
    ("gfx942", 256, torch.float32),
]


@pytest.mark.parametrize(("arch", "size", "dtype"), BUILDS, ids=str)
def test_compiles_and_fits(arch, size, dtype, monkeypatch):
    """Aligned operands are the ones that fill shared memory. The smallest size has dropout, and is packed."""
    limit = CARDS[arch].shared_bytes
    monkeypatch.setattr(tiling, "ASSUMED_CARD", CARDS[arch]._replace(sms=4))
    with mock.patch.object(support, "interpret") as launches:
        if size == 64:
            qkv, ends = draw_packed([256, 256], 2, size, "cpu", dtype).values()
            kernels.packed_attention(qkv.requires_grad_(), ends, causal=True, dropout_p=0.1).sum().backward()
        else:
            train_once(**draw((2, 2), 256, 256, size, "cpu", dtype), causal=True)
    assert launches.call_count == 3
    for (kernel, _grid, *args), options in launches.call_args_list:
        assert compile_triton(kernel, arch, *args, **options).metadata.shared <= limit, kernel


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        ("sm_75", torch.float32),
        ("sm_80", torch.float32),
        ("sm_89", torch.bfloat16),
        ("sm_90", torch.bfloat16),
        ("gfx942", torch.bfloat16),
    ],
    ids=str,
)
def test_decoding_compiles_and_fits(arch, dtype, monkeypatch):
    monkeypatch.setattr(tiling, "ASSUMED_CARD", CARDS[arch])
    launches = launches_of(train_once, **draw((1, 1), 16, 2048, 256, "cpu", dtype), causal=True)
    assert len(launches) == 4
    for (kernel, _grid, *args), options in launches:
        assert compile_triton(kernel, arch, *args, **options).metadata.shared <= CARDS[arch].shared_bytes, (
            kernel
        )


def check_huge_scores(length, size, dtype, device):
    """The scores reach 10⁶ to 10⁹. Small whole numbers times a power of two keep them exact in every dtype."""
    q, k = ((size * torch.randint(-15, 16, (2, length, 48), device=device) / 8).to(dtype) for _ in range(2))
    v, grad_out = torch.randn(2, 2, length, 48, device=device).to(dtype)
    scores = q.double() @ k.double().mT
    alone = (scores == scores.amax(-1, keepdim=True)).sum(-1, keepdim=True) == 1
    weights = (scores / 48**0.5).softmax(-1)
    out = kernels.attention(q, k, v.requires_grad_())
    out.backward(grad_out := grad_out * alone)
    torch.testing.assert_close(out, (weights @ v.double()).to(dtype))
    torch.testing.assert_close(v.grad, (weights.mT @ grad_out.double()).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [2**10, 2**13, 2**15])
@pytest.mark.parametrize("splits", [1, 2])
def test_huge_scores_pick_one_key_in_both_passes(splits, size, dtype, device, monkeypatch):
    monkeypatch.setattr(tiling_attention, "key_splits", lambda *_: splits)
    check_huge_scores(70, size, dtype, device)
