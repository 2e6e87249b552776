"""DLRM in plain PyTorch.

    dense [B, 13]  -> bottom MLP -> [B, D]     \\
                                                 interaction -> top MLP -> logits [B]
    sparse [B, 26] -> embeddings -> [B, 26, D] /
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lecture_code.models.dlrm.config import DLRMConfig


class SignedLog(nn.Module):
    """Squashes counts that run from a little below zero into the millions."""

    def forward(self, counts: Tensor) -> Tensor:
        return counts.sign() * counts.abs().log1p()


class Embeddings(nn.Module):
    """Raw ids [B, F] -> vectors [B, F, D]. The F tables lie end to end in one matrix, `weight`."""

    cardinalities: Tensor
    offsets: Tensor

    def __init__(self, cardinalities: Sequence[int], dim: int, sparse_gradients: bool = False) -> None:
        super().__init__()
        self.sparse_gradients = sparse_gradients
        self.weight = nn.Parameter(torch.empty(sum(cardinalities), dim))
        for table in self.weight.detach().split(list(cardinalities)):
            table.uniform_(-(len(table) ** -0.5), len(table) ** -0.5)
        # Both follow from the config, so they stay out of the state dict.
        offsets = [0, *itertools.accumulate(cardinalities[:-1])]
        self.register_buffer("cardinalities", torch.tensor(cardinalities), persistent=False)
        self.register_buffer("offsets", torch.tensor(offsets), persistent=False)

    def rows(self, ids: Tensor) -> Tensor:
        """The row of `weight` that each id hashes to."""
        return (ids + 1) % self.cardinalities + self.offsets

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(self.rows(ids), self.weight, sparse=self.sparse_gradients)


class Interaction(nn.Module):
    """The dense vector [B, D] and the embeddings [B, F, D] -> the top MLP's input [B, width].

    cat: the F + 1 vectors end to end. outer: the product of every two numbers of that.
    dot: the dense vector, then the dot product of every two vectors, in the order of `torch.tril_indices`.
    """

    pairs: Tensor

    def __init__(self, kind: str, vectors: int) -> None:
        super().__init__()
        self.kind = kind
        if kind == "dot":
            row, col = torch.tril_indices(vectors, vectors, -1)
            self.register_buffer("pairs", row * vectors + col, persistent=False)

    def forward(self, dense: Tensor, embedded: Tensor) -> Tensor:
        vectors = torch.cat([dense.unsqueeze(1), embedded], dim=1)
        if self.kind == "dot":
            dots = torch.bmm(vectors, vectors.transpose(1, 2))
            return torch.cat([dense, dots.flatten(1).index_select(1, self.pairs)], dim=1)
        flat = vectors.flatten(1)
        if self.kind == "outer":
            return torch.bmm(flat.unsqueeze(2), flat.unsqueeze(1)).flatten(1)
        return flat

    def extra_repr(self) -> str:
        return self.kind


def _layers(widths: Sequence[int]) -> list[tuple[str, nn.Module]]:
    layers: list[tuple[str, nn.Module]] = []
    for place, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        layers += [(f"linear{place}", nn.Linear(inputs, outputs)), (f"relu{place}", nn.ReLU())]
    return layers


class DLRM(nn.Module):
    """`model(dense, sparse)` gives the logits [B] of a click, from counts and ids as the log holds them."""

    embeddings_type: type[Embeddings] = Embeddings  # A subclass may keep its tables another way.

    def __init__(self, config: DLRMConfig) -> None:
        super().__init__()
        self.config = config
        self.bottom = nn.Sequential(OrderedDict([("log", SignedLog()), *_layers(config.bottom_widths)]))
        self.embeddings = self.embeddings_type(
            config.cardinalities, config.embedding_dim, config.sparse_gradients
        )
        self.interaction = Interaction(config.interaction, 1 + len(config.cardinalities))
        self.top = nn.Sequential(OrderedDict(_layers(config.top_widths)[:-1]))  # A logit may be negative.

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        self.check_batch(dense, sparse)
        return self.top(self.interaction(self.bottom(dense), self.embeddings(sparse))).squeeze(1)

    def check_batch(self, dense: Tensor, sparse: Tensor) -> None:
        counts, tables = self.config.dense_features, len(self.config.cardinalities)
        if dense.ndim != 2 or dense.shape[1] != counts:
            raise ValueError(f"dense must have shape [batch, {counts}], got {list(dense.shape)}")
        if sparse.shape != (dense.shape[0], tables):
            raise ValueError(f"sparse must have shape {[dense.shape[0], tables]}, got {list(sparse.shape)}")
        if sparse.dtype != torch.int64:
            raise TypeError(f"sparse must hold int64 ids, got {sparse.dtype}")
