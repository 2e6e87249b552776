"""The forward and backward pass of a `dot` DLRM as one list of launches, without autograd."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lecture_code import kernels
from lecture_code.kernels.parts import mlp_step
from lecture_code.kernels.parts.recomputed_layer import two_layers, two_layers_backward_
from lecture_code.kernels.parts.tiling.dlrm import recomputing_pays
from lecture_code.models.dlrm.eager import DLRM, Embeddings, SignedLog
from lecture_code.models.dlrm.fused import can_fuse_interaction, linear_layers
from lecture_code.models.stock import is_stock

_ALIGNMENT = 16
# Up to this batch one program sums a tile of a gradient, so adding it to the weight rounds once, as SGD does.
_ONE_SPAN = 512
_Launch = Callable[[], None]


@dataclass(frozen=True)
class _Layer:
    """A linear layer, with copies in the step's dtype. The weight's rows are padded with zeros."""

    source: nn.Linear
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class _Sums:
    """All that the kernels add to. It lies in one buffer, so that one launch clears it."""

    buffer: Tensor
    loss: Tensor
    grads: dict[Tensor, Tensor]


def is_as_built(model: DLRM) -> bool:
    """Whether its modules are just those that `DLRM` makes, and that the schedule's launches stand for."""

    def alternate(layers: list[nn.Module]) -> bool:
        linears, relus = layers[0::2], layers[1::2]
        return all(is_stock(layer, nn.Linear) and layer.bias is not None for layer in linears) and all(
            is_stock(layer, nn.ReLU) for layer in relus
        )

    if not (is_stock(model.embeddings, Embeddings) and is_stock(model.bottom, nn.Sequential)):
        return False
    if not can_fuse_interaction(model):
        return False
    log, *bottom = model.bottom
    top: list[Any] = list(model.top)
    whole = len(bottom) % 2 == 0 < len(bottom) and len(top) % 2 == 1
    return (
        whole
        and is_stock(log, SignedLog)
        and alternate(bottom)
        and alternate(top)
        and top[-1].out_features == 1
    )


class Schedule:
    """Owns the buffers of a step. The parameters stay in float32, and activations are in `dtype`."""

    def __init__(self, model: DLRM, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        bottom, top = linear_layers(model.bottom), linear_layers(model.top)
        self._bottom, self._top = [*map(self._layer, bottom)], [*map(self._layer, top)]
        # A CUDA graph may hold their addresses, so they are never replaced.
        self._sums: dict[bool, _Sums] = {}
        self._table_grad: Tensor | None = None
        device = model.embeddings.weight.device
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def _layer(self, source: nn.Linear) -> _Layer:
        weight = source.weight.new_empty(source.out_features, _aligned(source.in_features), dtype=self.dtype)
        bias = weight.new_empty(source.out_features)
        return _Layer(source, weight, bias)

    def _cleared_sums(self, in_place: bool) -> _Sums:
        if in_place not in self._sums:
            *hidden, head = (layer.source for layer in self._bottom + self._top)
            summed = [head.weight, head.bias, *(layer.bias for layer in hidden)]
            summed += [] if in_place else [layer.weight for layer in hidden]
            sizes = [_aligned(parameter.numel()) for parameter in summed]
            buffer = head.weight.new_empty(sum(sizes) + 1)
            *pieces, loss = buffer.split([*sizes, 1])
            grads = {p: piece[: p.numel()].view(p.shape) for p, piece in zip(summed, pieces, strict=True)}
            self._sums[in_place] = _Sums(buffer, loss, grads)
        self._sums[in_place].buffer.zero_()
        return self._sums[in_place]

    @torch.no_grad()
    def run(
        self,
        dense: Tensor,
        sparse: Tensor,
        labels: Tensor,
        table_rate: float | Tensor | None,
        weight_rate: float | Tensor | None = None,
    ) -> Tensor:
        """Set the MLPs' `.grad`, and return the loss, which the next run overwrites.

        With a `table_rate`, the tables take their SGD step here and get no gradient. Without, they get a dense one.
        A `weight_rate` does the same for the hidden layers' weights, if the batch is small.
        """
        table, sizes = self.model.embeddings.weight, self.model.config.cardinalities
        bottom, (*top, head) = self._bottom, self._top
        if len(dense) > _ONE_SPAN or not all(layer.source.weight.is_contiguous() for layer in bottom + top):
            weight_rate = None
        sums = self._cleared_sums(in_place=weight_rate is not None)
        grads = sums.grads
        mlp_step.pack_(
            [tensor for layer in bottom + top for tensor in (layer.weight, layer.bias[None])],
            [tensor for layer in bottom + top for tensor in (layer.source.weight, layer.source.bias[None])],
        )

        logs = mlp_step.signed_log(dense, bottom[0].weight.shape[1], self.dtype)
        below = _forward(bottom, logs, may_recompute=weight_rate is None)
        x, vectors = kernels.embedding_interaction_forward(below[-1], table, sparse, sizes, pad_to=_ALIGNMENT)
        above = _forward(top, x, may_recompute=False)
        grad = mlp_step.click_loss_(
            sums.loss, grads[head.source.weight], grads[head.source.bias], grads[top[-1].source.bias] if top else None,
            above.pop(), head.source.weight, head.source.bias, labels,
        )  # fmt: skip

        # Nothing waits for a weight's gradient, so the top's run beside the tables' step, which waits for its atomics.
        postponed: list[_Launch] = []
        grad = _backward(top, above, grad, grads, weight_rate, postponed.append)
        if table_rate is not None:
            target, table.grad = table.detach(), None
        else:  # A step of -1 from zero leaves the gradient itself.
            self._table_grad = torch.empty_like(table) if self._table_grad is None else self._table_grad
            target = table.grad = self._table_grad.zero_()
        rate = -1 if table_rate is None else table_rate
        with _meanwhile(postponed, self._side_stream):
            grad = kernels.embedding_interaction_sgd_(
                target, sparse, sizes, vectors, grad, learning_rate=rate
            )
            grad = mlp_step.input_gradient_(grads[bottom[-1].source.bias], grad, None, below.pop())
            _backward(bottom, below, grad, grads, weight_rate, operator.call, to_input=False)

        for layer in self._bottom + self._top:
            weight, bias = layer.source.weight, layer.source.bias
            weight.grad, bias.grad = grads.get(weight), grads[bias]
        return sums.loss[0]


def _aligned(count: int) -> int:
    return count + -count % _ALIGNMENT


def _forward(layers: list[_Layer], x: Tensor, may_recompute: bool) -> list[Any]:
    """The input, and each layer's output. The first layer's is None if the backward pass is to recompute it."""
    activations: list[Any] = [x]
    if may_recompute and len(layers) > 1 and recomputing_pays(x, layers[1].source.weight):
        first, second, *layers = layers
        x = two_layers(x, first.weight, first.bias, second.weight, second.bias)
        activations += [None, x]
    for layer in layers:
        x = kernels.linear(x, layer.weight[:, : x.shape[1]], layer.bias, activation="relu")
        activations.append(x)
    return activations


def _backward(
    layers: list[_Layer], inputs: list[Any], grad: Tensor, grads: dict[Tensor, Tensor], rate: float | Tensor | None,
    launch: Callable[[_Launch], object], to_input: bool = True,
) -> Tensor:  # fmt: skip
    """`grad` has been through the last layer's ReLU already. `inputs` is emptied, to free memory early.

    The weights' gradients are handed to `launch`.
    """
    for place in reversed(range(len(layers))):
        layer, x = layers[place], inputs.pop()
        if x is None:
            first = layers[0]
            two_layers_backward_(
                grads[first.source.weight], grads[first.source.bias], grads[layer.source.weight], grad, inputs.pop(),
                first.weight, first.bias, layer.weight,
            )  # fmt: skip
            break
        launch(partial(_weight_gradient_, layer, grad, x, grads, rate))
        weight = layer.weight[:, : x.shape[1]]
        if place:
            grad = mlp_step.input_gradient_(grads[layers[place - 1].source.bias], grad, weight, x)
        elif to_input:  # There is no ReLU below it.
            grad = kernels.linear(grad, weight.T)
    return grad


def _weight_gradient_(
    layer: _Layer, grad: Tensor, x: Tensor, grads: dict[Tensor, Tensor], rate: float | Tensor | None
) -> None:
    """With a rate it goes straight into the weight. The rest of the pass reads the layer's copy, which is still old."""
    if rate is None:
        mlp_step.weight_gradient_(grads[layer.source.weight], grad, x)
    elif isinstance(rate, Tensor):
        mlp_step.weight_gradient_(layer.source.weight, grad, x, factor=-1.0, rate=rate)
    else:
        mlp_step.weight_gradient_(layer.source.weight, grad, x, factor=-rate)


@contextlib.contextmanager
def _meanwhile(launches: list[_Launch], side: torch.cuda.Stream | None) -> Iterator[None]:
    """Run `launches` on a second stream beside the block. The caller's list keeps their tensors from being reused."""
    if side is None:
        for launch in launches:
            launch()
        yield
        return
    current = torch.cuda.current_stream(side.device)
    side.wait_stream(current)
    try:
        with torch.cuda.stream(side):
            for launch in launches:
                launch()
        yield
    finally:
        current.wait_stream(side)
