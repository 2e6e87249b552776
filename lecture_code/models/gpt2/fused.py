"""GPT-2's forward pass on the course's kernels, from the eager layers' parameters. A block is seven launches.

A module that has a hook, or is not of the class that we put there, is called instead, so that it has its say.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lecture_code import kernels
from lecture_code.kernels.parts.dispatch import needs_grad
from lecture_code.kernels.parts.indices import check_range_on_cpu
from lecture_code.kernels.parts.joined_attention import joined_attention
from lecture_code.kernels.parts.pre_norm import pre_norm
from lecture_code.models.gpt2.cache import KVCache
from lecture_code.models.gpt2.eager import MLP, Attention, Block, Transformer, is_plain_table
from lecture_code.models.gpt2.whole_block import Options, whole_block
from lecture_code.models.lora import LoRALinear
from lecture_code.models.stock import is_stock


def fused_block(block: Block, x: Tensor, cache: KVCache | None = None) -> Tensor:
    """`block(x, cache)`"""
    if not (
        is_stock(block, Block) and is_stock(attn := block.attn, Attention) and is_stock(mlp := block.mlp, MLP)
    ):
        return block(x, cache)
    dropout_p = _dropout_p(block)
    if cache is None and torch.is_grad_enabled() and (out := _trained_block(block, x)) is not None:
        return out
    normed, x = _branch(block.ln_1, x, attn.c_attn)
    mixed = _attend(attn, _project(attn.c_attn, normed), cache)
    x = _project(attn.c_proj, mixed.transpose(1, 2).flatten(2), dropout_p=dropout_p, residual=x)
    normed, x = _branch(block.ln_2, x, mlp.c_fc)
    hidden = _project(mlp.c_fc, normed, activation="gelu")
    return _project(mlp.c_proj, hidden, dropout_p=dropout_p, residual=x)


def fused_transformer(transformer: Transformer, ids: Tensor, cache: KVCache | None = None) -> Tensor:
    """`transformer(ids, cache)`"""
    if not is_stock(transformer, Transformer):
        return transformer(ids, cache)
    start = cache.length if cache else 0
    if is_plain_table(transformer.wte) and is_plain_table(transformer.wpe):
        x = kernels.token_embedding(
            ids.long(), transformer.wte.weight, transformer.wpe.weight, start=start, dropout_p=_dropout_p(transformer)
        )  # fmt: skip
    else:
        x = transformer.embed(ids, start)
    block: Any
    for block in transformer.h:
        x = fused_block(block, x, cache)
    return _normalise(transformer.ln_f, x)


def fused_loss(hidden: Tensor, embedding: Tensor, target: Tensor, label_smoothing: float) -> Tensor:
    """`F.cross_entropy(hidden @ embedding.T, target)`"""
    if not torch.compiler.is_compiling():
        check_range_on_cpu("labels", target, len(embedding), -100)
    loss = kernels.linear_cross_entropy(hidden, embedding, target, label_smoothing=label_smoothing)
    return loss if torch.is_autocast_enabled(hidden.device.type) else loss.to(hidden.dtype)


def _dropout_p(module: Any) -> float:
    return module.dropout_p if module.training else 0.0


def _trained_block(block: Block, x: Tensor) -> Tensor | None:
    """The same kernels with less work for the host, if all the block's layers are ours."""
    attn, mlp, ln_1, ln_2 = block.attn, block.mlp, block.ln_1, block.ln_2
    first, second = [attn.c_attn, attn.c_proj], [mlp.c_fc, mlp.c_proj]
    if not (
        _is_plain_norm(ln_1)
        and _is_plain_norm(ln_2)
        and all(is_stock(each, nn.Linear) for each in first + second)
    ):
        return None
    layers: list[Any] = [ln_1, *first, ln_2, *second]
    options = Options(attn.heads, ln_1.eps, ln_2.eps, _dropout_p(attn), _dropout_p(block))
    return whole_block(x, [tensor for layer in layers for tensor in (layer.weight, layer.bias)], options)


def _attend(attn: Attention, qkv: Tensor, cache: KVCache | None) -> Tensor:
    if cache is None and needs_grad(qkv):
        heads = 3, attn.heads, qkv.shape[-1] // (3 * attn.heads)
        return joined_attention(qkv.unflatten(-1, heads), _dropout_p(attn))
    return kernels.attention(*attn.split(qkv, cache), causal=True, dropout_p=_dropout_p(attn))


def _is_plain_norm(norm: nn.LayerNorm) -> bool:
    return is_stock(norm, nn.LayerNorm) and norm.weight is not None and len(norm.normalized_shape) == 1


def _normalise(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    return kernels.layer_norm(x, norm.weight, norm.bias, norm.eps) if _is_plain_norm(norm) else norm(x)


def _branch(norm: nn.LayerNorm, x: Tensor, layer: nn.Module) -> tuple[Tensor, Tensor]:
    """`norm(x)` for the layer, and the x that the branch is added to."""
    if needs_grad(x) and _is_plain_norm(norm) and is_stock(layer, nn.Linear):
        return pre_norm(x, norm.weight, norm.bias, norm.eps)
    return _normalise(norm, x), x


def _project(
    layer: Any, x: Tensor,
    *, activation: str | None = None, dropout_p: float = 0.0, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`dropout(act(layer(x))) + residual`"""
    epilogue: dict[str, Any] = {"activation": activation, "dropout_p": dropout_p, "residual": residual}
    if is_stock(layer, nn.Linear):
        return kernels.linear(x, layer.weight, layer.bias, **epilogue)
    if is_stock(layer, LoRALinear) and layer.merged:
        return kernels.linear(x, layer.inference_weight(), layer.bias, **epilogue)
    out = layer(x)  # An adapted layer has its own kernel, which has no such epilogue.
    if activation:
        out = kernels.bias_act(out, activation=activation)
    out = F.dropout(out, dropout_p)
    return out if residual is None else out + residual
