"""DLRM's forward pass on the course's kernels, under autograd. It works with any optimiser."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lecture_code import kernels
from lecture_code.models.dlrm.eager import DLRM


def linear_layers(mlp: nn.Module) -> list[nn.Linear]:
    return [layer for layer in mlp.children() if isinstance(layer, nn.Linear)]


def _look_up(model: DLRM, sparse: Tensor) -> Tensor:
    """The backward pass of `gather` is one kernel of atomics, where that of an embedding first sorts the ids."""
    if model.config.sparse_gradients:
        return model.embeddings(sparse)
    table, rows = model.embeddings.weight, model.embeddings.rows(sparse)
    return table.gather(0, rows.reshape(-1, 1).expand(-1, table.shape[1])).view(*rows.shape, table.shape[1])


def fused_bottom(model: DLRM, dense: Tensor) -> Tensor:
    x = model.bottom[0](dense)
    for layer in linear_layers(model.bottom):
        x = kernels.linear(x, layer.weight, layer.bias, activation="relu")
    return x


def fused_top(model: DLRM, x: Tensor) -> Tensor:
    """The logits. `x` is a `dot` model's interaction, which zeros may pad, or any other's vectors end to end."""
    first, *rest = linear_layers(model.top)
    if model.config.interaction == "outer":
        x = kernels.outer_linear(x, first.weight, first.bias)
        x = x.relu() if rest else x
    else:
        weight = F.pad(first.weight, (0, x.shape[1] - first.in_features))
        x = kernels.linear(x, weight, first.bias, activation="relu" if rest else None)
    for layer in rest:
        x = kernels.linear(x, layer.weight, layer.bias, activation=None if layer is rest[-1] else "relu")
    return x.squeeze(1)


def fused_forward(model: DLRM, dense: Tensor, sparse: Tensor) -> Tensor:
    """`model(dense, sparse)`, from the same parameters."""
    model.check_batch(dense, sparse)
    config, x = model.config, fused_bottom(model, dense)
    if config.interaction == "dot":
        # Tensor cores are fed 16 bytes at a time, which rows of 367 numbers would not allow.
        x = kernels.embedding_interaction(
            x, model.embeddings.weight, sparse, config.cardinalities,
            pad_to=16, sparse_gradient=config.sparse_gradients,
        )  # fmt: skip
    else:
        x = torch.cat([x, _look_up(model, sparse).flatten(1).to(x.dtype)], dim=1)
    return fused_top(model, x)


class FusedDLRM(DLRM):
    """A `DLRM` with the same state dict, whose forward and backward passes run on the course's kernels."""

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        return fused_forward(self, dense, sparse)
