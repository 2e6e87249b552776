"""outᵢ = x Wᵢᵀ + biasᵢ + scaleᵢ * dropoutᵢ(x) Aᵢᵀ Bᵢᵀ, for several layers i that share the input x

Such are a transformer's q, k and v, and its gate and up. Each layer's tensors are as in `lora_linear.py`, which comes
first. For three layers, `lora_linear` reads x 6 times forward and 3 times backward. It also writes three gradients of
x, which autograd then adds. Here each of those steps is one launch, which reads x once and writes one gradient:

    forward     low = factor * mask(x) [A₁; A₂; …]ᵀ      outᵢ = lowᵢ Bᵢᵀ + x Wᵢᵀ + biasᵢ
    backward    grad_lowᵢ = factor * grad_outᵢ Bᵢ        grad_x = Σ mask(grad_lowᵢ Aᵢ) + Σ grad_outᵢ Wᵢ
                [grad_A₁; grad_A₂; …] = grad_lowᵀ mask(x)   grad_Bᵢ = grad_outᵢᵀ lowᵢ

Both formulas on the right are sums of products, and `sums_of_products_kernel` works them out. The thin products are in
`parts/adapters.py`. On a Hopper card, large 16-bit layers take `parts/tma_lora_linears.py`. Where cuBLAS is the
quicker, the kernel leaves the products with W for it to add.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.lora_linear import check_adapter, lora_linear_reference
from lecture_code.kernels.parts.adapters import (
    Adapters,
    Layer,
    a_gradient_products,
    adapter_gradients_,
    adapters_of,
    as_layers,
    b_gradient_products,
    draw_seeds,
    empty_gradients,
    low_gradient,
    low_of,
)
from lecture_code.kernels.parts.cublas import compact, product
from lecture_code.kernels.parts.dispatch import FusedFunction, needs_grad, opaque, planned, record
from lecture_code.kernels.parts.dropout import Dropout, check_dropout, is_kept
from lecture_code.kernels.parts.matmul import (
    add_bias,
    add_product,
    cast_operands,
    check_layer,
    grouped_corner,
    load_matrix,
    matmul_dtype,
    store_matrix,
)
from lecture_code.kernels.parts.operands import aligned, as_operand, gemm_of, vector_bytes
from lecture_code.kernels.parts.tiling import dot_side
from lecture_code.kernels.parts.tiling.adapters import fuses_base_product, layers_tiling, tma_layers_tiling
from lecture_code.kernels.parts.tma_lora_linears import can_describe_sums, tma_sums_
from lecture_code.kernels.support import cdiv, check_number, flatten_rows, launch

MOST_LAYERS = 8  # Each is compiled into the kernels.
LayerTensors = Sequence[Tensor | None]  # weight, bias, lora_a, lora_b


def lora_linears_reference(
    x: Tensor, layers: Sequence[Any],
    *, scale: float | Sequence[float], dropout_p: float | Sequence[float] = 0.0,
) -> tuple[Tensor, ...]:  # fmt: skip
    options = zip(_for_each("scale", scale, layers), _for_each("dropout_p", dropout_p, layers), strict=True)
    return tuple(
        F.linear(x, *layer[:2])
        if layer[2] is None
        else lora_linear_reference(x, *layer, scale=s, dropout_p=p)
        for layer, (s, p) in zip(layers, options, strict=True)
    )


def _for_each(name: str, value: Any, layers: Sequence[Any]) -> Sequence[Any]:
    if not isinstance(value, (list, tuple)):
        return [value] * len(layers)
    if len(value) != len(layers):
        raise ValueError(
            f"{name} must be a number, or one for each of the {len(layers)} layers, got {len(value)}"
        )
    return value


# ---- Kernel ----


class Sum(NamedTuple):
    """out = Σ mask(low @ up) + Σ a @ b + bias + residual"""

    out: Tensor
    adapters: list[tuple[Tensor, Tensor, Dropout | None]]
    products: list[tuple[Tensor, Tensor]]
    bias: Tensor | None = None
    residual: Tensor | None = None


@triton.jit
def store_sum(
    row: tl.tensor, col: tl.tensor, out: tl.tuple, adapters: tl.tuple, products: tl.tuple, bias_ptr: tl.tensor,
    residual: tl.tuple, ADAPTERS: tl.constexpr, PRODUCTS: tl.constexpr,
    BLOCK_RANK: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    acc = tl.zeros([row.shape[0], col.shape[1]], tl.float32)
    for which in tl.static_range(ADAPTERS):
        low, up = aligned(adapters[which][0]), aligned(adapters[which][1])
        if adapters[which][2] is None:
            acc = add_product(acc, low, up, row, col, 0, low.cols, BLOCK_RANK, PRECISION)
        else:
            term = add_product(tl.zeros_like(acc), low, up, row, col, 0, low.cols, BLOCK_RANK, PRECISION)
            acc += tl.where(is_kept(adapters[which][2], row, col), term, 0.0)
    for which in tl.static_range(PRODUCTS):
        a, b = aligned(products[which][0]), aligned(products[which][1])
        acc = add_product(acc, a, b, row, col, 0, a.cols, BLOCK_K, PRECISION)
    acc = add_bias(acc, bias_ptr, col, out.cols)
    if residual is not None:
        acc += load_matrix(aligned(residual), row, col).to(tl.float32)
    store_matrix(aligned(out), row, col, acc)


@triton.jit(do_not_specialize=["tiles_down"])
def sums_of_products_kernel(
    first_out_ptr: tl.tensor, sums: tl.tuple, tiles_down: tl.tensor, SUMS: tl.constexpr, BLOCK_RANK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The outputs are tiled as if they lay side by side, so the programs that need the same rows of x run together."""
    down, across = grouped_corner(tl.program_id(0), tiles_down, tl.num_programs(0) // tiles_down, 1, 1)
    row = down.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    for which in tl.static_range(SUMS):
        tiles_across = tl.cdiv(sums[which][0].cols, BLOCK_N)
        if (across >= 0) & (across < tiles_across):
            col = across.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            store_sum(row, col, *sums[which], BLOCK_RANK, BLOCK_K, PRECISION)
        across -= tiles_across


# ---- Launchers ----


def _store_sums(sums: list[Sum]) -> None:
    """All have the same rows, and as many terms to their products."""
    M, N, first = len(sums[0].out), sum(each.out.shape[1] for each in sums), sums[0].products
    if M * N == 0:
        return
    narrowest = min(vector_bytes(matrix) for each in sums for pair in each.products for matrix in pair)
    gemm = gemm_of(*first[0], M, N)._replace(K=sum(len(b) for _, b in first), vector_bytes=narrowest)
    rank = max((len(up) for each in sums for _, up, _ in each.adapters), default=0)
    masked = any(dropout is not None for _, _, dropout in sums[0].adapters)
    if (tuned := tma_layers_tiling(gemm, rank, masked)) and can_describe_sums(sums):
        tma_sums_(sums, rank, tuned)
        return
    fused = fuses_base_product(gemm)
    ours = [
        each for each in sums if fused or each.adapters or each.bias is not None or each.residual is not None
    ]
    if ours:
        tiling = layers_tiling(gemm, fused)
        down, across = cdiv(M, tiling.m), sum(cdiv(each.out.shape[1], tiling.n) for each in ours)
        launch(
            sums_of_products_kernel, down * across, ours[0].out, tuple(_described(each, fused) for each in ours), down,
            SUMS=len(ours), BLOCK_RANK=dot_side(rank, min(tiling.k, 64)), **tiling.constants,
        )  # fmt: skip
    for each in [] if fused else sums:
        for place, (a, b) in enumerate(each.products):
            if place or any(each is started for started in ours):
                each.out.addmm_(compact(a), compact(b))
            else:
                torch.mm(compact(a), compact(b), out=each.out)


def _described(total: Sum, with_products: bool) -> tuple[Any, ...]:
    adapters = tuple((as_operand(low), as_operand(up), dropout) for low, up, dropout in total.adapters)
    products = tuple((as_operand(a), as_operand(b)) for a, b in total.products if with_products)
    bias = None if total.bias is None else total.bias.contiguous()
    counts = (
        tl.constexpr(len(adapters)),
        tl.constexpr(len(products)),
    )  # Triton 3.6 has no `len` for what holds a None.
    return (
        as_operand(total.out),
        adapters or None,
        products or None,
        bias,
        as_operand(total.residual),
        *counts,
    )


def layer_outputs(
    x: Tensor, layers: Sequence[Layer], adapters: Adapters, low: Tensor,
    residual: Tensor | None = None, outs: list[Tensor] | None = None,
) -> list[Tensor]:  # fmt: skip
    """Of the matrix x. They are written to `outs`, if those are given."""
    outs = outs or [x.new_empty(len(x), len(layer.weight)) for layer in layers]
    sums = [
        Sum(out, [], [(x, layer.weight.T)], layer.bias, residual)
        for out, layer in zip(outs, layers, strict=True)
    ]
    for each, adapter in zip(sums, adapters.each, strict=True):
        if len(adapter.a):
            each.adapters.append((low[:, adapter.ranks], adapter.b.T, None))
    _store_sums(sums)
    return outs


def input_gradient(
    grad_outs: Sequence[Tensor], layers: Sequence[Layer], adapters: Adapters, grad_low: Tensor
) -> Tensor:
    """As a matrix."""
    grad_x = grad_outs[0].new_empty(len(grad_outs[0]), layers[0].weight.shape[1])
    terms = [(grad_low[:, each.ranks], each.a, each.dropout) for each in adapters.stacked]
    products = [(grad_out, layer.weight) for grad_out, layer in zip(grad_outs, layers, strict=True)]
    _store_sums([Sum(grad_x, terms, products)])
    return grad_x


def layers_forward(
    x: Tensor, layers: Sequence[Layer], seeds: Tensor | None, residual: Tensor | None = None
) -> tuple[list[Tensor], Tensor]:
    """The outputs of the matrix x, and `low`."""
    adapters = adapters_of(x, layers, seeds)
    low = low_of(x, adapters)
    return layer_outputs(x, layers, adapters, low, residual), low


def layers_backward(
    x: Tensor, layers: Sequence[Layer], seeds: Tensor | None, low: Any, grad_outs: Sequence[Tensor],
    for_x: bool, for_adapters: bool = True,
) -> tuple[Tensor | None, list[Any], list[Any]]:  # fmt: skip
    """The gradients of the matrix x, of each A and of each B."""
    adapters = adapters_of(x, layers, seeds)
    grad_low = low_gradient(grad_outs, adapters)
    grad_as, grad_bs = empty_gradients(layers if for_adapters else [])
    if for_adapters:
        products = a_gradient_products(x, grad_low, adapters) + b_gradient_products(grad_outs, low, adapters)
        adapter_gradients_(grad_as + grad_bs, products)
    return input_gradient(grad_outs, layers, adapters, grad_low) if for_x else None, grad_as, grad_bs


def _separated(flat: Sequence[Any]) -> tuple[list[Tensor], list[bool], list[float]]:
    """For an operator: the tensors, which of the layers' they are, and the numbers.

    In a list that may hold None, PyTorch would not apply a negated view's sign.
    """
    layers = as_layers(flat)
    slots = [tensor for layer in layers for tensor in layer[:4]]
    numbers = [number for layer in layers for number in layer[4:]]
    return [t for t in slots if t is not None], [t is not None for t in slots], numbers


def _joined(tensors: list[Tensor], present: list[bool], numbers: list[float]) -> list[Layer]:
    given = iter(tensors)
    slots: list[Any] = [next(given) if is_there else None for is_there in present]
    return [Layer._make(slots[2 * i : 2 * i + 4] + numbers[i : i + 2]) for i in range(0, len(numbers), 2)]


def _forward_outputs(x: Tensor, _: Any, *separated: Any) -> list[Tensor]:
    layers, rows = _joined(*separated), x.shape[:-1].numel()
    rank = sum(layer.lora_a.shape[0] for layer in layers if layer.lora_a is not None)
    return [*(x.new_empty(*x.shape[:-1], layer.weight.shape[0]) for layer in layers), x.new_empty(rows, rank)]


@opaque(_forward_outputs)
def _forward(
    x: Tensor, seeds: Tensor | None, tensors: list[Tensor], present: list[bool], numbers: list[float]
) -> list[Tensor]:
    """The outputs, and then `low`."""
    outs, low = layers_forward(flatten_rows(x), _joined(tensors, present, numbers), seeds)
    return [*(out.view(*x.shape[:-1], out.shape[1]) for out in outs), low]


def _backward_outputs(
    x: Tensor, _: Any, __: Any, for_x: bool, for_adapters: bool, ___: Any, *separated: Any
) -> list[Tensor]:
    grad_as, grad_bs = empty_gradients(_joined(*separated) if for_adapters else [])
    return [x.new_empty(x.shape if for_x else 0), *(grad for grad in grad_as + grad_bs if grad is not None)]


@opaque(_backward_outputs)
def _backward(
    x: Tensor, seeds: Tensor | None, low: Tensor, for_x: bool, for_adapters: bool, grad_outs: list[Tensor],
    tensors: list[Tensor], present: list[bool], numbers: list[float],
) -> list[Tensor]:  # fmt: skip
    """The gradient of x, which is empty unless it is asked for, and then those of the As and of the Bs."""
    layers = _joined(tensors, present, numbers)
    grad_x, grad_as, grad_bs = layers_backward(
        flatten_rows(x), layers, seeds, low, list(map(flatten_rows, grad_outs)), for_x, for_adapters
    )
    grads = [grad for grad in grad_as + grad_bs if grad is not None]
    return [x.new_empty(0) if grad_x is None else grad_x.view(x.shape), *grads]


@planned
def _flat_forward(x: Tensor, seeds: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
    return tuple(_forward(x, seeds, *_separated(flat)))


@planned
def _flat_backward(
    x: Tensor, seeds: Tensor | None, low: Tensor, for_x: bool, for_adapters: bool, count: int, *rest: Any
) -> tuple[Tensor, ...]:
    return tuple(_backward(x, seeds, low, for_x, for_adapters, list(rest[:count]), *_separated(rest[count:])))


# ---- Autograd ----


class LoraLinears(FusedFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seeds: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
        *outs, low = _flat_forward(x, seeds, *flat)
        tensors, ctx.present, ctx.numbers = _separated(flat)
        ctx.save_for_backward(x, seeds, low, *tensors)
        return tuple(out.detach() for out in outs)  # Autograd would refuse to let a view be changed in place.

    @staticmethod
    def backward(ctx: Any, *grad_outs: Tensor) -> tuple[Tensor | None, ...]:
        (x, seeds, low, *tensors), for_x = ctx.saved_tensors, ctx.needs_input_grad[0]
        layers, needs = _joined(tensors, ctx.present, ctx.numbers), as_layers(ctx.needs_input_grad[2:])
        for_adapters = any(need.lora_a or need.lora_b for need in needs)
        flat = [value for layer in layers for value in layer]
        grad_x, *found = _flat_backward(x, seeds, low, for_x, for_adapters, len(layers), *grad_outs, *flat)
        pairs, grads = zip(found[: len(found) // 2], found[len(found) // 2 :], strict=True), list[Any]()
        for layer, need, grad_out in zip(layers, needs, grad_outs, strict=True):
            grads += (
                product(flatten_rows(grad_out).T, flatten_rows(x)) if need.weight else None,  # As a rule, W is frozen.
                flatten_rows(grad_out).sum(0) if need.bias else None,
                *(next(pairs) if for_adapters and layer.lora_a is not None else (None, None)),
                None, None,
            )  # fmt: skip
        return grad_x if for_x else None, None, *grads


def _checked_layer(x: Tensor, tensors: Any, scale: float, dropout_p: float) -> Layer:
    if not (is_list := isinstance(tensors, (list, tuple))) or len(tensors) != 4:
        found = f"{len(tensors)} items" if is_list else type(tensors).__name__
        raise TypeError(f"each of layers must be (weight, bias, lora_a, lora_b), got {found}")
    weight, bias, *matrices = tensors
    check_layer(x, weight, bias)
    scale, dropout_p, dtype = (
        check_number("scale", scale),
        check_dropout(dropout_p),
        matmul_dtype(x, weight=weight, bias=bias),
    )
    weight, bias = (t if t is None or t.dtype == dtype else t.to(dtype) for t in (weight, bias))
    if matrices[0] is None and matrices[1] is None:
        return Layer(weight, bias, None, None, 0.0, 0.0)
    check_adapter(x, weight, *matrices)
    lora_a, lora_b = (
        matrix if matrix.dtype in (torch.float32, dtype) else matrix.to(matmul_dtype(x, **{name: matrix}))
        for name, matrix in zip(("lora_a", "lora_b"), matrices, strict=True)
    )
    return Layer(weight, bias, lora_a, lora_b, scale, dropout_p)


def lora_linears(
    x: Tensor, layers: Sequence[LayerTensors],
    *, scale: float | Sequence[float], dropout_p: float | Sequence[float] = 0.0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`lora_linear(x, *layer)` for each of 1 to 8 layers, each a tuple `(weight, bias, lora_a, lora_b)`.

    In a layer without an adapter, A and B are None. `scale` and `dropout_p` are numbers, or one for each layer.
    """
    if not isinstance(layers, (list, tuple)):
        raise TypeError(
            f"layers must be a list of (weight, bias, lora_a, lora_b), got {type(layers).__name__}"
        )
    if not 1 <= len(layers) <= MOST_LAYERS:
        raise ValueError(f"layers must hold 1 to {MOST_LAYERS} layers, got {len(layers)}")
    options = zip(
        layers, _for_each("scale", scale, layers), _for_each("dropout_p", dropout_p, layers), strict=True
    )
    checked = []
    for place, each in enumerate(options):
        try:
            checked.append(_checked_layer(x, *each))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{error}, in layers[{place}]") from None
    (x,), flat = cast_operands(x), [value for layer in checked for value in layer]
    seeds = draw_seeds(checked, x.device)
    if needs_grad(x, *_separated(flat)[0]):
        return record(LoraLinears, x, seeds, *flat)
    return _flat_forward(x, seeds, *flat)[:-1]
