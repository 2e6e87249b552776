"""A transformer's step on the decoding kernels: five launches a layer for one sequence, and seven for more."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lecture_code import kernels
from lecture_code.kernels.matvec import gated, side_by_side
from lecture_code.kernels.paged_attention import attend_to_cache
from lecture_code.kernels.parts.projection import Norm, Projection
from lecture_code.kernels.qkv_matvec import Pages, queries_and_cache_
from lecture_code.models.decoding.cache import PagedCache

# From a left-padded batch and its mask to the last token's logits, and each layer's k and v as
# [batch, kv_heads, length, head_dim].
Prefill = Callable[[Tensor, Tensor], tuple[Tensor, Sequence[tuple[Tensor, Tensor]]]]


class Block(NamedTuple):
    attention_norm: Norm
    qkv: Sequence[Projection]
    head_norms: Sequence[Norm]  # Of q and k, or none.
    scale: float
    window: int | None
    o: Projection
    mlp_norm: Norm
    gate: Projection | None  # Without one, the MLP has GPT-2's GELU.
    up: Projection
    down: Projection


class Transformer(NamedTuple):
    """The model's own tensors. None is copied."""

    embedding: Tensor
    position_embedding: Tensor | None
    angles: Callable[[int], tuple[Tensor, Tensor]] | None  # RoPE's cos and sin, for so many positions.
    blocks: Sequence[Block]
    norm: Norm
    head: Projection


class FusedDecoder:
    """A step reads its positions from the device, and touches the same memory each time, so it can be captured."""

    can_capture = True
    cache: PagedCache

    def __init__(self, transformer: Transformer, prefill: Prefill) -> None:
        self.transformer, self._prefill = transformer, prefill
        self._angles: tuple[Tensor | None, Tensor | None] = None, None

    def prefill(self, ids: Tensor, mask: Tensor, room: int) -> Tensor:
        """A prompt is a matmul's work, so the model's own forward pass does it, and we take over its cache."""
        logits, keys_and_values = self._prefill(ids, mask)
        (batch, kv_heads, _, head_dim), blocks = keys_and_values[0][0].shape, self.transformer.blocks
        self.lengths = mask.sum(1, dtype=torch.int32)
        self._prompts = self.lengths.tolist()
        self._counters = self.lengths.new_zeros(batch * len(blocks[0].qkv[0].weight) // head_dim)
        self.cache = PagedCache(self.transformer.embedding, len(blocks), kv_heads, head_dim, batch)
        self.reserve(room)
        row, col, block, slot = self.cache.slots_of(mask)
        for stored, pair in zip(self.cache.blocks, keys_and_values, strict=True):
            for pages, heads in zip(stored, pair, strict=True):
                pages[block, :, slot] = heads[row, :, col].to(pages.dtype)
        return logits

    def reserve(self, steps: int) -> None:
        self.cache.reserve([length + steps for length in self._prompts])
        if self.transformer.angles:
            self._angles = self.transformer.angles(max(self._prompts) + steps)

    def step(self, tokens: Tensor) -> Tensor:
        """In the weights' own dtype. Under autocast, each step would have to copy them all."""
        with torch.autocast(tokens.device.type, enabled=False):
            return self._step(tokens)

    def _step(self, tokens: Tensor) -> Tensor:
        model, places = self.transformer, self.lengths
        position = None if model.position_embedding is None else F.embedding(places, model.position_embedding)
        self.lengths += 1
        # The kernels below start early. That is safe after a launch of PyTorch's, which waits for all before it.
        x = F.embedding(tokens, model.embedding)
        if position is not None:
            x += position
        for block, (k_cache, v_cache) in zip(model.blocks, self.cache.blocks, strict=True):
            pages = Pages(k_cache, v_cache, self.cache.block_table, self.lengths, *self._angles)
            q = queries_and_cache_(
                *_prologue(x, block.attention_norm), block.qkv, pages, block.head_norms, early=True
            )
            mixed = attend_to_cache(q, *pages[:4], self._counters, block.scale, block.window, next_early=True)
            x = side_by_side(mixed.flatten(1), None, [block.o], residual=x, early=True)
            if block.gate is None:
                hidden = side_by_side(*_prologue(x, block.mlp_norm), [block.up], "gelu", early=True)
            else:
                hidden = gated(*_prologue(x, block.mlp_norm), block.gate, block.up, early=True)
            x = side_by_side(hidden, None, [block.down], residual=x, early=True)
        return side_by_side(*_prologue(x, model.norm), [model.head], early=True)


def _prologue(x: Tensor, norm: Norm) -> tuple[Tensor, Norm | None]:
    """Every program works a prologue out for itself. For more than one token, a launch of its own is quicker."""
    if len(x) == 1:
        return x, norm
    if norm.centered:
        return kernels.layer_norm(x, norm.weight, norm.bias, norm.eps).to(x.dtype), None
    return kernels.rms_norm(x, norm.weight, norm.eps).to(x.dtype), None
