"""The launchers that the decoding loop calls, where the promises' suite does not reach, and their machine code."""

import importlib
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from lecture_code import kernels
from lecture_code.kernels import support
from lecture_code.kernels.matvec import gated, side_by_side
from lecture_code.kernels.paged_attention import attend_to_cache
from lecture_code.kernels.parts import cache_write, few_tokens, tiling
from lecture_code.kernels.parts.projection import Norm, Projection
from lecture_code.kernels.parts.tiling.matvec import matvec_tiling
from lecture_code.kernels.qkv_matvec import Pages, queries_and_cache_
from lecture_code.lab.accuracy import assert_as_accurate, assert_matches
from lecture_code.lab.internals import compile_triton
from tests.cards import CARDS, assume_card
from tests.promises.checks import assert_same_bits, poisoned
from tests.promises.matvec_operations import qkv_matvec
from tests.promises.operations import DTYPES
from tests.promises.test_layouts import every_other, misaligned, transposed
from tests.sass import INSTRUCTION, disassembled, unset_uniform_reads

NORMS = [None, "rms", "layer", "layer with bias"]
one_and_several = pytest.mark.parametrize("M", [1, 3])


class Draw:
    """Seeded arguments for M tokens of K features."""

    def __init__(self, M, K, dtype, device):
        self.M, self.K, self.dtype, self.device = M, K, dtype, device
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape, std=1.0, mean=0.0, dtype=None):
        return (std * torch.randn(shape, generator=self.generator) + mean).to(
            self.device, dtype or self.dtype
        )

    def x(self, mean=0.0):
        return self(self.M, self.K, mean=mean)

    def norm(self, kind, width=None):
        weight, bias = self(width or self.K, std=0.3, mean=1.0), self(width or self.K)
        return kind and Norm(weight, 1e-5, bias if kind == "layer with bias" else None, kind != "rms")

    def layer(self, N, bits=None, has_bias=False, rank=0, adapter_dtype=None):
        layer = Projection(self(N, self.K, std=max(self.K, 1) ** -0.5), self(N) if has_bias else None)
        if bits:
            packed, scales, offsets = kernels.quantize_weight(
                layer.weight, bits, 64 if self.K % 64 == 0 else 32
            )
            layer = layer._replace(weight=packed, scales=scales, offsets=offsets)
        if rank:
            lora_a, lora_b = (
                self(*shape, std=shape[1] ** -0.5, dtype=adapter_dtype)
                for shape in [(rank, self.K), (N, rank)]
            )
            layer = layer._replace(lora_a=lora_a, lora_b=lora_b, scale=0.5)
        return layer

    def pages(self, kv_heads, head_dim, block_size=4, has_rope=True, most_blocks=3):
        """No two sequences share a block."""
        blocks, capacity = self.M * most_blocks, most_blocks * block_size
        table = torch.randperm(blocks, generator=self.generator, dtype=torch.int32).view(self.M, most_blocks)
        lengths = torch.randint(1, capacity + 1, (self.M,), generator=self.generator, dtype=torch.int32)
        caches, angles = (
            (self(blocks, kv_heads, block_size, head_dim) for _ in "kv"),
            self(capacity, head_dim),
        )
        cos, sin = (angles.cos(), angles.sin()) if has_rope else (None, None)
        return Pages(*caches, table.to(self.device), lengths.to(self.device), cos, sin)


# ---- The same in plain PyTorch ----


def normed(x, norm):
    if norm is None:
        return x
    if norm.centered:
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def projected(x, layer):
    weight = layer.weight
    if layer.scales is not None:
        if weight.shape[1] < x.shape[1]:
            weight = torch.stack([weight & 15, weight >> 4], -1).flatten(1)
        groups = weight.unflatten(1, (layer.scales.shape[1], -1)).to(
            torch.promote_types(x.dtype, torch.float32)
        )
        weight = (groups * layer.scales[..., None] + layer.offsets[..., None]).flatten(1).to(x.dtype)
    out = F.linear(x, weight, layer.bias)
    if layer.lora_a is not None:  # As under autocast.
        out = out + layer.scale * F.linear(F.linear(x, layer.lora_a.to(x.dtype)), layer.lora_b.to(x.dtype))
    return out


def eager_side_by_side(x, norm, layers, activation=None, residual=None):
    out = torch.cat([projected(normed(x, norm), layer) for layer in layers], 1)
    out = F.gelu(out, approximate="tanh") if activation else out
    return out if residual is None else out + residual


def eager_gated(x, norm, gate, up):
    return F.silu(projected(normed(x, norm), gate)) * projected(normed(x, norm), up)


def eager_heads(x, norm, layers, pages, head_norms=()):
    q, k, v = (
        projected(normed(x, norm), layer).unflatten(1, (-1, pages.k_cache.shape[3])) for layer in layers
    )
    if head_norms:
        q, k = map(normed, (q, k), head_norms)
    if pages.cos is not None:
        cos, sin = (table[pages.lengths - 1, None] for table in (pages.cos, pages.sin))
        q, k = (y * cos + torch.cat([-y.chunk(2, -1)[1], y.chunk(2, -1)[0]], -1) * sin for y in (q, k))
    return torch.cat([q, k, v], 1)


def fused_heads(x, norm, layers, pages, head_norms=(), early=False):
    """Each token's q, and the k and v in its slot. No other slot may have changed."""
    caches, block_size = pages[:2], pages.k_cache.shape[2]
    expected, position = [cache.clone() for cache in caches], pages.lengths.long() - 1
    q = queries_and_cache_(x, norm, layers, pages, head_norms, early)
    block, slot = pages.block_table.gather(1, position[:, None] // block_size)[:, 0], position % block_size
    for cache, before in zip(caches, expected, strict=True):
        before[block, :, slot] = cache[block, :, slot]
        assert_same_bits(cache, before)
    return torch.cat([q, *(cache[block, :, slot] for cache in caches)], 1)


EAGER = {side_by_side: eager_side_by_side, gated: eager_gated, fused_heads: eager_heads}


def in_float64(args):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, args)


def check(function, *args, early=False):
    with poisoned():
        actual = function(*args, early=early)
    assert_as_accurate(actual, EAGER[function](*args), EAGER[function](*in_float64(args)))


# ---- Values ----
# The bound comes from eager's largest error, so a call needs a few dozen outputs: on a handful, eager may be lucky.


def random_step(random, device, patch):
    """The tiles, x, its norm, and a maker of layers."""
    if random.random() < 0.5:
        assume_card(patch, sms=1)
    M, formats = (
        random.choice([1, 1, 1, 2, 7, 16, 17, 35]),
        random.choice([[None], [None], [4], [8], [None, 4, 8]]),
    )
    dtype, kind = random.choice(DTYPES), random.choice(NORMS)
    K = random.choice([random.randint(8, 70), 300]) if formats == [None] else 32 * random.randint(1, 9)
    draw = Draw(M, K, dtype, device)

    def layer(N):
        adapter = random.choice([0, 0, 0, 1, 8, 19]), random.choice([dtype, torch.float32])
        return draw.layer(N, random.choice(formats), random.random() < 0.5, *adapter)

    return draw, draw.x(random.choice([0, 50]) if kind in NORMS[2:] else 0), draw.norm(kind), layer


random_steps = given(random=st.randoms(use_true_random=True), early=st.booleans())


@settings(max_examples=25)
@random_steps
def test_layers_side_by_side(random, early, device):
    with pytest.MonkeyPatch.context() as patch:
        draw, x, norm, layer = random_step(random, device, patch)
        widths = [random.randint(30, 50), *random.choice([(), (), (1, 7)])]
        epilogue = random.choice([None, "gelu"]), random.choice([None, draw(len(x), sum(widths))])
        check(side_by_side, x, norm, list(map(layer, widths)), *epilogue, early=early)


@settings(max_examples=15)
@random_steps
def test_gated(random, early, device):
    with pytest.MonkeyPatch.context() as patch:
        _, x, norm, layer = random_step(random, device, patch)
        check(gated, x, norm, layer(N := random.randint(30, 40)), layer(N), early=early)


@settings(max_examples=15)
@random_steps
def test_queries_and_cache(random, early, device):
    with pytest.MonkeyPatch.context() as patch:
        draw, x, norm, layer = random_step(random, device, patch)
        head_dim, kv_heads = random.choice([7, 8, 10]), random.choice([1, 2])
        pages = draw.pages(kv_heads, head_dim, random.choice([1, 4, 5]), has_rope=head_dim % 2 == 0)
        layers = [layer(heads * head_dim) for heads in (2, kv_heads, kv_heads)]
        check(fused_heads, x, norm, layers, pages, early=early)


@pytest.mark.parametrize(("M", "head_dim", "heads"), [(1, 12, 9), (3, 8, 2), (2, 5, 2)])
def test_qwen3s_head_norms(M, head_dim, heads, device):
    draw = Draw(M, 64, torch.bfloat16, device)
    layers = [
        draw.layer(heads * head_dim, rank=3),
        draw.layer(head_dim, 4),
        draw.layer(head_dim, has_bias=True),
    ]
    pages, head_norms = (
        draw.pages(1, head_dim, has_rope=head_dim % 2 == 0),
        [draw.norm("rms", head_dim) for _ in "qk"],
    )
    check(fused_heads, draw.x(), draw.norm("rms"), layers, pages, head_norms)


@pytest.mark.parametrize("sms", [None, 132], ids=["own tiles", "a card's tiles"])
@pytest.mark.parametrize(
    ("M", "K", "formats", "dtype"),
    [
        (1, 4133, (None, None), torch.bfloat16),
        (1, 2208, (None, 4), torch.float32),
        (1, 2208, (8, 4), torch.float16),
        (3, 2208, (4, None), torch.bfloat16),
    ],
)
def test_several_steps_along_k_and_a_large_mean(M, K, formats, dtype, sms, device, monkeypatch):
    if sms:
        assume_card(monkeypatch, sms=sms)
    draw = Draw(M, K, dtype, device)
    check(
        gated,
        draw.x(100),
        draw.norm("layer with bias"),
        *(draw.layer(7 if dtype.itemsize == 2 else 24, bits) for bits in formats),
    )


@pytest.mark.parametrize(
    ("N", "K", "bits", "tile"),
    [
        (60, 8200, None, (4, 2048, 8)),
        (130, 1024, None, (8, 1024, 4)),
        (32, 8192, 4, (4, 8192, 8)),
        (520, 64, 4, (16, 1024, 1)),
        (520, 64, 8, (16, 512, 1)),
    ],
)
def test_one_tokens_tiles_for_long_rows_and_for_many(N, K, bits, tile, device, monkeypatch):
    assume_card(monkeypatch, sms=1)
    draw = Draw(1, K, torch.bfloat16, device)
    constants = matvec_tiling(x := draw.x(), N, bits and 128 // bits, False, False).constants
    assert (constants["BLOCK_N"], constants["BLOCK_K"], constants["num_warps"]) == tile
    check(side_by_side, x, draw.norm("rms"), [draw.layer(N, bits)], early=True)


@one_and_several
def test_rounding_a_large_mean_costs_float32_no_digits(M, device):
    draw = Draw(M, 61, torch.float32, device)
    x, norm, layers = draw.x(10_000), draw.norm("layer"), [draw.layer(9)]
    exact = eager_side_by_side(*in_float64((x, norm, layers)))
    torch.testing.assert_close(side_by_side(x, norm, layers), exact.float())


@one_and_several
def test_float32s_rstd_is_rounded_once(M, device):
    """The squares of small integers are exact, and the weight picks out a 1."""
    weight, norm = torch.eye(1, 300, device=device), Norm(torch.ones(300, device=device), 2.0**-17)
    for x in torch.randint(-9, 10, (20, M, 300), device=device).float():
        x[:, 0] = 1
        rstd = (x.double().square().mean(1, keepdim=True) + norm.eps) ** -0.5
        assert_same_bits(side_by_side(x, norm, [Projection(weight)]), rstd.float())


@pytest.mark.parametrize("norm", NORMS[:3])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_one_token_with_nan_or_infinity(value, norm, device):
    draw = Draw(1, 40, torch.bfloat16, device)
    x = draw.x()
    x[0, 7] = value
    check(side_by_side, x, draw.norm(norm), [draw.layer(9)])


@one_and_several
def test_no_features_leave_the_bias(M, device):
    draw = Draw(M, 0, torch.float32, device)
    layer = draw.layer(5, has_bias=True)
    assert_same_bits(side_by_side(draw.x(), draw.norm("rms"), [layer]), layer.bias.expand(M, -1))


@one_and_several
@pytest.mark.parametrize("layout", [transposed, every_other, misaligned])
def test_any_strides_and_the_caches_are_written_in_place(M, layout, device):
    draw = Draw(M, 64, torch.float16, device)
    layers = [draw.layer(12, 4, rank=3), draw.layer(6, 8), draw.layer(6, has_bias=True)]
    arguments = draw.x(), draw.norm("layer with bias"), layers, draw.pages(1, 6)
    check(fused_heads, *tree_map_only(torch.Tensor, layout, arguments), early=True)


@one_and_several
def test_autocast_rounds_x_only_after_the_norm(M, device):
    draw = Draw(M, 40, torch.float32, device)
    x, weight, norm_weight = 1e6 * draw.x(), draw.layer(9).weight, draw.norm("rms").weight
    with torch.autocast(device.type, torch.float16):
        assert_matches(kernels.matvec, kernels.matvec_reference, x, weight, norm_weight=norm_weight)
        assert_matches(kernels.matvec, kernels.matvec_reference, draw.x(), weight, residual=1e6 * draw(M, 9))


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("M", [1, 16])
def test_a_llamas_layer_gives_the_same_bits_when_its_kernels_start_early(M, bits, device):
    draw, wide = Draw(M, 2048, torch.bfloat16, device), Draw(M, 8192, torch.bfloat16, device)
    x, norm, pages, down = draw.x(), draw.norm("rms"), draw.pages(8, 64, 16), wide.layer(2048, bits)
    *qkv, o, gate, up = (draw.layer(N, bits) for N in (2048, 512, 512, 2048, 8192, 8192))
    check(fused_heads, x, norm, qkv, pages)
    check(gated, x, norm, gate, up)
    check(side_by_side, wide.x(), None, [down], None, x)
    counters = pages.lengths.new_zeros(32 * M)

    def layers(early, x=x):
        for _ in range(8):
            q = queries_and_cache_(x, norm, qkv, pages, early=early)
            mixed = attend_to_cache(q, *pages[:4], counters, None, None, next_early=early)
            x = side_by_side(mixed.flatten(1), None, [o], residual=x, early=early)
            x = side_by_side(gated(x, norm, gate, up, early), None, [down], residual=x, early=early)
        return x

    expected, graph = layers(False), torch.cuda.CUDAGraph()
    assert_same_bits(layers(True), expected)
    with torch.cuda.graph(graph):
        replayed = layers(True)
    for _ in range(20):
        graph.replay()
        assert_same_bits(replayed, expected)


# ---- The cache ----

QKV = qkv_matvec("qkv_matvec_", [], block_size=3, most_blocks=2)
BAD_PLACES = [("lengths", bad) for bad in (0, -1, 7, 2**40)] + [
    ("block_table", bad) for bad in (-1, 7, 2**30)
]


@pytest.mark.parametrize(("name", "bad"), BAD_PLACES)
def test_a_bad_table_or_length_raises_on_the_cpu_and_the_kernel_writes_nothing_for_it(name, bad, monkeypatch):
    tensors = QKV.inputs((3, 8), torch.float32, "cpu")
    tensors[name][1:] = bad
    memory = torch.zeros(2, 21, 1, 3, 6)
    tensors["k_cache"], tensors["v_cache"] = memory[:, 7:14]
    with pytest.raises(IndexError, match=f"{name} must be"):
        kernels.qkv_matvec_(**tensors)
    assert not memory.any()

    monkeypatch.setattr(cache_write, "_check_slots_on_cpu", lambda *_: None)
    monkeypatch.setattr(importlib.import_module("lecture_code.kernels.qkv_matvec"), "WITH_ASSERTIONS", {})
    kernels.qkv_matvec_(**tensors)
    block, slot = divmod(tensors["lengths"][0].item() - 1, 3)
    written = [7 + tensors["block_table"][0, block].item(), 0, slot]
    assert memory.any(-1).nonzero().tolist() == [[0, *written], [1, *written]]


@pytest.mark.gpu
def test_a_gpu_fails_an_assertion_on_a_bad_table():
    """That ends the CUDA context, so it gets a process of its own."""
    script = """
import torch
from lecture_code.kernels import qkv_matvec_
w, caches, one = torch.ones(2, 2).cuda(), torch.zeros(2, 1, 1, 1, 2).cuda(), torch.ones(1, 1).int().cuda()
print(qkv_matvec_(w[:1], w, w, w, *caches, one, one[0]).cpu())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode != 0 and "must name a slot of the cache" in done.stderr


def test_a_position_needs_its_angles():
    tensors = QKV.inputs((1, 8), torch.float32, "cpu") | {"lengths": torch.tensor([5])}
    with pytest.raises(IndexError, match="lengths must be at least 1 and below 5"):
        kernels.qkv_matvec_(**tensors | {name: tensors[name][:4] for name in ("cos", "sin")})


def test_a_cache_that_cannot_be_written_or_turned_is_refused(device):
    tensors = QKV.inputs((2, 8), torch.float32, device)
    with pytest.raises(ValueError, match="v_cache must not be an expanded tensor"):
        kernels.qkv_matvec_(**tensors | {"v_cache": tensors["v_cache"][:1].expand_as(tensors["v_cache"])})
    with pytest.raises(ValueError, match="must not get a negated view"):
        kernels.qkv_matvec_(**tensors | {"k_cache": torch._neg_view(tensors["k_cache"])})
    with pytest.raises(ValueError, match="k_cache must have an even head_dim"):
        kernels.qkv_matvec_(**qkv_matvec("odd", [], head_dim=5).inputs((2, 8), torch.float32, device))


def test_autograd_notices_each_write(device):
    tensors = QKV.inputs((2, 8), torch.float32, device)
    for name in "k_cache", "v_cache":  # On a GPU, the second call follows a plan.
        loss = (tensors[name] * torch.ones((), device=device, requires_grad=True)).sum()
        kernels.qkv_matvec_(**tensors)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


# ---- Machine code ----


def launches_on(card, launching):
    with mock.patch.object(support, "interpret") as launches, mock.patch.object(tiling, "ASSUMED_CARD", card):
        launching()
    assert launches.called
    return [(kernel, args, options) for (kernel, _, *args), options in launches.call_args_list]


def compiled_for(arch, launching):
    """A CPU tensor never starts early, so that is turned on here."""
    early = {"EARLY": True, "launch_pdl": True} if CARDS[arch].arch >= 90 else {}
    for kernel, args, options in launches_on(CARDS[arch]._replace(sms=1), launching):
        assert not any(param.is_constexpr for param in kernel.params[: len(args)])
        compiled = compile_triton(kernel, arch, *args, **options | (early if "EARLY" in options else {}))
        assert compiled.metadata.shared <= CARDS[arch].shared_bytes, kernel
        if early and "EARLY" in options:
            assert "griddepcontrol.wait" in compiled.asm["ptx"]
        if arch == "sm_90" and "wgmma" in compiled.asm["ptx"]:
            assert not unset_uniform_reads(disassembled(compiled)), kernel
        yield compiled


@pytest.mark.parametrize("arch", CARDS)
def test_the_largest_tiles_compile_and_fit(arch):
    """A float32 adapter's A beside a 16-bit x takes the most shared memory."""
    half = torch.float16 if arch == "sm_75" else torch.bfloat16
    few, one = Draw(16, 1024, half, "cpu"), Draw(1, 256, half, "cpu")

    def launching():
        gated(few.x(), few.norm("rms"), few.layer(64, 4), few.layer(64, rank=64, adapter_dtype=torch.float32))
        queries_and_cache_(one.x(), None, [one.layer(2)] * 3, one.pages(1, 2, 5))

    assert len(list(compiled_for(arch, launching))) == 3


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_sizes_of_1_and_the_head_norms_compile(arch):
    """Triton makes a constant of an argument that is 1, which the interpreter does not."""
    draw = Draw(1, 1, torch.float32, "cpu")
    layers, head_norms = [draw.layer(1)] * 3, [draw.norm("rms")] * 2
    pages = draw.pages(1, 1, block_size=1, has_rope=False, most_blocks=1)
    norm = draw.norm("layer with bias")
    assert (
        len(list(compiled_for(arch, lambda: queries_and_cache_(draw.x(), norm, layers, pages, head_norms))))
        == 2
    )


@pytest.mark.parametrize("bits", [None, 4])
def test_on_an_h100_one_token_has_vectorised_loads_and_no_spills(bits):
    draw = Draw(1, 2048, torch.bfloat16, "cpu")
    (compiled,) = compiled_for(
        "sm_90", lambda: gated(draw.x(), draw.norm("rms"), *[draw.layer(64, bits)] * 2)
    )
    names = [name for name, _ in INSTRUCTION.findall(disassembled(compiled))]
    assert not [name for name in names if re.match("LDL|STL", name)]
    loads = {name for name in names if name.startswith("LDG")}
    # A group's scale is one number. EF is "evict first".
    assert loads == {"LDG.E.128", "LDG.E.U16" if bits else "LDG.E.EF.128"}


@pytest.mark.parametrize("arch", CARDS)
def test_only_nvidias_cards_from_the_h100_on_start_early(arch, monkeypatch):
    monkeypatch.setattr(tiling, "ASSUMED_CARD", CARDS[arch])
    constants = matvec_tiling(
        SimpleNamespace(shape=(1, 64), itemsize=2, is_cuda=True), 64, None, False, True
    ).constants
    assert constants["EARLY"] == ("launch_pdl" in constants) == (arch in ("sm_90", "sm_120"))


@pytest.mark.parametrize("name", [None, "weight", "scales", "offsets"])
def test_a_weight_that_has_just_been_copied_is_not_read_early(name):
    draw, module = Draw(1, 128, torch.float16, "cpu"), importlib.import_module("lecture_code.kernels.matvec")
    layer = draw.layer(3, 4)
    layer = layer._replace(**{name: transposed(getattr(layer, name))}) if name else layer
    with mock.patch.object(module, "tiling_of") as tiling_of:
        module.weights_and_tiling(draw.x(), None, [layer], False, True)
    assert tiling_of.call_args.args[-1] is (name is None)


def test_it_imports_and_hashes_without_nvidias_part_of_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.language.extra.cuda", None)
    monkeypatch.delattr(tl.extra, "cuda")
    assert runpy.run_path(few_tokens.__file__)["project"].cache_key


def test_a_plain_cache_of_a_new_length_needs_no_new_kernel():
    draw = Draw(1, 8, torch.float16, "cpu")

    def constants(length):
        _, positions = cache_write.as_destinations(draw(1, 1, 2), *draw.pages(1, 2, length, most_blocks=1))
        return [field.value for field in positions if isinstance(field, tl.constexpr)]

    assert constants(100) == constants(101) != constants(128)
