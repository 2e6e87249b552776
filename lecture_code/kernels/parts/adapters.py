"""The adapters of several LoRA layers that share an input, and their thin products, many to a launch.

The A matrices are stacked, so that one product with x gives every layer's `low`, side by side. The same holds for
their gradients. Under dropout each layer has a mask of its own, and so a product of its own in the same launch. So
has each layer of a small x, which the L2 cache holds, since stacking takes a launch.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.lora_linear import thin_product
from lecture_code.kernels.parts.cublas import compact
from lecture_code.kernels.parts.dropout import Dropout, as_dropout, dropout_gain
from lecture_code.kernels.parts.matmul import Matrix
from lecture_code.kernels.parts.operands import as_operand, gemm_of
from lecture_code.kernels.parts.partial_sums import add_partials, new_partials, sum_partials
from lecture_code.kernels.parts.tiling import block_for
from lecture_code.kernels.parts.tiling.adapters import cublas_takes_low, stacking_pays, thin_tilings
from lecture_code.kernels.parts.tiling.rows import partial_sums_tile
from lecture_code.kernels.support import cdiv, launch


class Layer(NamedTuple):
    """The arguments of `lora_linear`. A and B are None in a layer without an adapter."""

    weight: Tensor
    bias: Tensor | None
    lora_a: Any
    lora_b: Any
    scale: float
    dropout_p: float


class Adapter(NamedTuple):
    """A and B in x's dtype. A layer without an adapter has one of rank 0."""

    a: Tensor
    b: Any
    ranks: slice  # Its columns of `low`.
    factor: float
    dropout: Dropout | None


class Adapters(NamedTuple):
    each: list[Adapter]
    stacked: list[Adapter]  # As few as x has to be multiplied by: one, unless their masks or factors differ.

    @property
    def rank(self) -> int:
        return self.each[-1].ranks.stop


class ThinProduct(NamedTuple):
    """factor * mask(wide) @ thin, which goes to this place in a flat tensor."""

    wide: Tensor
    thin: Tensor
    factor: float
    dropout: Dropout | None
    offset: int
    strides: tuple[int, int]


# ---- Kernels ----


@triton.jit
def concatenate_kernel(out_ptr: tl.tensor, in_ptrs: tl.tuple, sizes: tl.tuple, BLOCK: tl.constexpr) -> None:
    """`torch.cat` would launch a kernel for each tensor that it has to round."""
    index = (tl.program_id(0) // len(in_ptrs)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    for which in tl.static_range(len(in_ptrs)):
        if tl.program_id(0) % len(in_ptrs) == which:
            mask = index < sizes[which]
            tl.store(out_ptr + index, tl.load(in_ptrs[which] + index, mask).to(tl.float32), mask)
        out_ptr += sizes[which]


@triton.jit(do_not_specialize=["parts"])
def thin_products_kernel(
    partials_ptr: tl.tensor, parts: tl.tensor, part_stride: tl.tensor, products: tl.tuple,
    PRODUCTS: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The loop is unrolled, and a program takes part in one of its products."""
    program = tl.program_id(0)
    for which in tl.static_range(PRODUCTS):
        program -= take_thin_product(
            program, partials_ptr, parts, part_stride, *products[which], TRANSPOSED, PRECISION
        )


@triton.jit
def take_thin_product(
    program: tl.tensor, partials_ptr: tl.tensor, parts: tl.tensor, part_stride: tl.tensor,
    wide: tl.tuple, thin: tl.tuple, factor: tl.tensor, dropout: tl.tuple, offset: tl.tensor, strides: tl.tuple,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return how many programs it has."""
    programs = parts * tl.cdiv(wide.rows, BLOCK_M) * tl.cdiv(thin.cols, BLOCK_N)
    if (program >= 0) & (program < programs):
        out = Matrix(partials_ptr + offset, wide.rows, thin.cols, strides[0], strides[1])
        thin_product(
            program, out, part_stride, wide, thin, factor, dropout, tl.cdiv(wide.cols, parts * BLOCK_K) * BLOCK_K,
            TRANSPOSED, BLOCK_M, BLOCK_N, BLOCK_K, PRECISION,
        )  # fmt: skip
    return programs.to(tl.int32)


@triton.jit(do_not_specialize=["parts"])
def split_sums_kernel(
    partials_ptr: tl.tensor, parts: tl.tensor, total: tl.tensor, out_ptrs: tl.tuple, sizes: tl.tuple,
    BLOCK_PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`partials.sum(0).split(sizes)`, each in a tensor and a dtype of its own."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sums = sum_partials(partials_ptr, index, parts, total, BLOCK_PARTS)
    for which in tl.static_range(len(out_ptrs)):
        tl.store(out_ptrs[which] + index, sums, (index >= 0) & (index < sizes[which]))
        index -= sizes[which]


# ---- Launchers ----


def as_layers(flat: Sequence[Any]) -> list[Layer]:
    """Autograd and launch plans see only a flat list of arguments."""
    fields = len(Layer._fields)
    return [Layer._make(flat[start : start + fields]) for start in range(0, len(flat), fields)]


def draw_seeds(layers: Sequence[Layer], device: torch.device) -> Tensor | None:
    """One for each layer, as `draw_seed` would."""
    drops = any(layer.dropout_p for layer in layers)
    return torch.randint(2**62, (len(layers),), device=device) if drops else None


def adapters_of(x: Tensor, layers: Sequence[Layer], seeds: Tensor | None) -> Adapters:
    """Both passes call this, which is cheaper than keeping the copies."""
    like, adapted = layers[0].weight, [layer for layer in layers if layer.lora_a is not None]
    lora_as, lora_bs = [layer.lora_a for layer in adapted], [layer.lora_b for layer in adapted]
    stack, rank = None, sum(map(len, lora_as))
    if (len(adapted) > 1 and stacking_pays(x)) or any(
        matrix.dtype != like.dtype for matrix in lora_as + lora_bs
    ):
        sizes = [rank * like.shape[1], *map(Tensor.numel, lora_bs)]
        stack, *pieces = _concatenated(lora_as + lora_bs, like.dtype).split_with_sizes(sizes)
        stack = stack.view(rank, like.shape[1])
        lora_as = list(stack.split_with_sizes(list(map(len, lora_as))))
        lora_bs = [piece.view(b.shape) for piece, b in zip(pieces, lora_bs, strict=True)]

    each, start, pairs = [], 0, zip(lora_as, lora_bs, strict=True)
    for place, layer in enumerate(layers):
        a, b = (layer.weight[:0], layer.weight[:, :0]) if layer.lora_a is None else next(pairs)
        seed = seeds[place:] if seeds is not None and layer.dropout_p else None
        factor = layer.scale * dropout_gain(layer.dropout_p)
        each.append(
            Adapter(a, b, slice(start, start := start + len(a)), factor, as_dropout(seed, layer.dropout_p))
        )
    stacked = [adapter for adapter in each if len(adapter.a)]
    if stack is not None and seeds is None and len({adapter.factor for adapter in stacked}) == 1:
        stacked = [Adapter(stack, None, slice(0, rank), stacked[0].factor, None)]
    return Adapters(each, stacked)


def _concatenated(matrices: list[Tensor], dtype: torch.dtype) -> Tensor:
    sizes = tuple(map(Tensor.numel, matrices))
    out = matrices[0].new_empty(sum(sizes), dtype=dtype)
    block = block_for(out, max(sizes), 1024)
    sources = tuple(matrix.contiguous() for matrix in matrices)
    launch(concatenate_kernel, len(sizes) * cdiv(max(sizes), block), out, sources, sizes, BLOCK=block)
    return out


def _thin_partials(out: Tensor, products: list[ThinProduct], transposed: bool) -> Tensor:
    """Partial sums of the contiguous `out`, as `new_partials` gives them."""
    # Only the wide operand's layout matters.
    gemms = [gemm_of(p.wide, p.wide, len(p.wide), p.thin.shape[1]) for p in products]
    tilings = thin_tilings(gemms, all(p.wide.stride(1) == 1 and p.dropout is None for p in products))
    partials, first = new_partials(out, tilings[0].parts), tilings[0]
    described = tuple(
        (as_operand(p.wide), as_operand(p.thin), *p[2:], *map(tl.constexpr, tiling[:3]))
        for p, tiling in zip(products, tilings, strict=True)
    )
    launch(
        thin_products_kernel, sum(tiling.programs for tiling in tilings), partials, first.parts, out.numel(), described,
        PRODUCTS=len(products), TRANSPOSED=transposed, PRECISION=first.precision,
        num_warps=first.warps, num_stages=first.stages,
    )  # fmt: skip
    return partials


def _side_by_side(like: Tensor, rank: int, products: list[ThinProduct]) -> Tensor:
    out = like.new_empty(len(like), rank)
    return add_partials(out, _thin_partials(out, products, transposed=False)) if out.numel() else out


def low_of(x: Tensor, adapters: Adapters) -> Tensor:
    """factor * mask(x) Aᵀ, for all the layers side by side."""
    if len(adapters.stacked) == 1 and cublas_takes_low(gemm_of(x, x, len(x), adapters.rank)):
        a, _, _, factor, dropout = adapters.stacked[0]
        if dropout is None:
            return x.new_empty(len(x), adapters.rank).addmm_(
                compact(x), compact(a.to(x.dtype).T), beta=0, alpha=factor
            )
    products = [
        ThinProduct(x, a.T, factor, dropout, ranks.start, (adapters.rank, 1))
        for a, _, ranks, factor, dropout in adapters.stacked
    ]
    return _side_by_side(x, adapters.rank, products)


def low_gradient(grad_outs: Sequence[Tensor], adapters: Adapters) -> Tensor:
    """factor * grad_out B, for all the layers side by side."""
    products = [
        ThinProduct(grad_out, b, factor, None, ranks.start, (adapters.rank, 1))
        for grad_out, (a, b, ranks, factor, _) in zip(grad_outs, adapters.each, strict=True)
        if len(a)
    ]
    return _side_by_side(grad_outs[0], adapters.rank, products)


def a_gradient_products(x: Tensor, grad_low: Tensor, adapters: Adapters) -> list[ThinProduct]:
    """grad_lowᵀ mask(x), for `adapter_gradients_`. It is worked out as its transpose, which has x on the left."""
    return [
        ThinProduct(x.T, grad_low[:, ranks], 1.0, dropout, 0, (1, x.shape[1]))
        for _, _, ranks, _, dropout in adapters.stacked
    ]


def b_gradient_products(grad_outs: Sequence[Tensor], low: Tensor, adapters: Adapters) -> list[ThinProduct]:
    """grad_outᵀ low, for `adapter_gradients_`."""
    return [
        ThinProduct(grad_out.T, low[:, adapter.ranks], 1.0, None, 0, (len(adapter.a), 1))
        for grad_out, adapter in zip(grad_outs, adapters.each, strict=True)
        if len(adapter.a)
    ]


def adapter_gradients_(grads: Sequence[Tensor | None], products: list[ThinProduct]) -> None:
    """Fill the gradients that are not None. Laid end to end, they are the products laid end to end."""
    *offsets, total = 0, *itertools.accumulate(len(p.wide) * p.thin.shape[1] for p in products)
    if total:
        placed = [product._replace(offset=offset) for product, offset in zip(products, offsets, strict=True)]
        flat = products[0].wide.new_empty(total, dtype=torch.float32)
        split_sums_(grads, _thin_partials(flat, placed, transposed=True).view(-1, total))


def split_sums_(outs: Sequence[Tensor | None], partials: Tensor) -> None:
    """Add [parts, total] down its columns, and share the sums out among the tensors that are not None."""
    if present := tuple(out for out in outs if out is not None):
        tile = partial_sums_tile(partials, *partials.shape)
        launch(
            split_sums_kernel, tile.across, partials, *partials.shape, present, tuple(map(Tensor.numel, present)),
            BLOCK_PARTS=tile.rows, BLOCK=tile.cols, num_warps=tile.warps,
        )  # fmt: skip


def empty_gradients(layers: Sequence[Layer]) -> tuple[list[Any], list[Any]]:
    """For each layer's A, and for each layer's B."""

    def like(matrix: Tensor | None) -> Tensor | None:
        return None if matrix is None else matrix.new_empty(matrix.shape)

    return [like(layer.lora_a) for layer in layers], [like(layer.lora_b) for layer in layers]
