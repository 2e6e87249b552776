"""Reads a model's tensors for the decoding kernels, which call none of its modules; or says why they must be called."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lecture_code.kernels.paged_attention import WIDEST_PAGED_HEAD
from lecture_code.kernels.parts.dispatch import is_plain
from lecture_code.kernels.parts.paged_checks import check_window
from lecture_code.kernels.parts.projection import Norm, Projection
from lecture_code.models.decoding.fused import Block, Transformer
from lecture_code.models.llama.attending import _window
from lecture_code.models.llama.classes import own_class, role_of
from lecture_code.models.llama.layers import activation_obstacle
from lecture_code.models.llama.projections import describe, suits_kernels
from lecture_code.models.llama.quantizing import QuantizedLinear
from lecture_code.models.lora.layer import LoRALinear
from lecture_code.models.stock import alteration, call_hooks, global_hooks, is_stock, unwrapped

# These only read the cache. Another implementation may compute anything.
_ATTENTIONS = "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3"
# transformers leaves these once it was asked for hidden states, or for gradient checkpointing. They change no value.
_IDLE_HOOKS = (
    "transformers.utils.output_capturing.",
    "transformers.modeling_utils.PreTrainedModel.enable_input_require_grads.",
)


class CannotFuseError(Exception):
    pass


def transformer_of(outer: nn.Module, model: Any, longest: int) -> Transformer:
    """`outer` is the model, or PEFT's wrapper of it. No sequence will have more than `longest` tokens."""
    return _Reader(outer, model).transformer(longest)


class _Reader:
    def __init__(self, outer: nn.Module, model: Any) -> None:
        self.outer, self.model, self.like = outer, model, model.get_input_embeddings().weight

    def refuse(self, module: nn.Module, reason: str) -> NoReturn:
        name = next((name for name, each in self.model.named_modules() if each is module), "")
        raise CannotFuseError(f"{name or 'the model'} {reason}")

    def unaltered(self, module: nn.Module) -> None:
        """accelerate's wrapper of `forward`, which `Trainer` leaves behind, only turns autocast on."""
        forward = vars(module).get("forward")
        if getattr(forward, "__module__", None) == "accelerate.utils.operations":
            forward = vars(module).get("_original_forward", forward)
        if forward and getattr(forward, "__func__", None) not in (
            type(module).forward,
            own_class(module).forward,
        ):
            self.refuse(module, "has had its forward replaced")
        for hook in (hook for table in call_hooks(module) for hook in table.values()):
            if not f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', '')}".startswith(
                _IDLE_HOOKS
            ):
                self.refuse(module, "has a hook")

    def stock(self, module: Any, role: str) -> Any:
        """The module, if it is transformers' own."""
        if role_of(own_class(module := unwrapped(module))) != role:
            self.refuse(module, f"is a {type(module).__name__}")
        self.unaltered(module)
        return module

    def tensors(self, module: nn.Module, *tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor is not None and not (suits_kernels(tensor) and is_plain(tensor)):
                self.refuse(module, f"has a {type(tensor).__name__} of {tensor.dtype} on {tensor.device}")
            if tensor is not None and tensor.device != self.like.device:
                self.refuse(module, f"is on {tensor.device}, and the embedding on {self.like.device}")

    def norm(self, module: Any, width: int) -> Norm:
        self.tensors(module, weight := (module := self.stock(module, "RMSNorm")).weight)
        if weight.shape != (width,):
            self.refuse(module, f"has a weight of shape {list(weight.shape)}")
        return Norm(weight, float(module.variance_epsilon))

    def linear(self, module: Any, inputs: int, outputs: int | None = None) -> Projection:
        if isinstance(module, QuantizedLinear):
            if reason := alteration(module, QuantizedLinear) or (not module.fused and "is not fused"):
                self.refuse(module, reason)
            self.tensors(module, module.scales, module.offsets, module.bias)
            layer, width = (
                Projection(module.packed, module.bias, module.scales, module.offsets),
                module.in_features,
            )
        elif is_stock(module, LoRALinear) and module.merged and module.fused:
            self.tensors(module, weight := module.inference_weight(), module.bias)
            layer, width = Projection(weight, module.bias), weight.shape[1]
        elif isinstance(found := describe(module), str):
            self.refuse(module, found)
        else:
            self.tensors(module, *found[:4])
            layer = Projection(found.weight, found.bias, None, None, found.lora_a, found.lora_b, found.scale)
            width = found.weight.shape[1]
        if width != inputs or outputs not in (None, len(layer.weight)):
            self.refuse(module, f"takes {width} inputs to {len(layer.weight)} outputs")
        return layer

    def blocks(self, decoder: Any, width: int) -> Iterator[Block]:
        for layer in decoder.layers[: self.model.config.num_hidden_layers]:
            layer = self.stock(layer, "DecoderLayer")
            attention, mlp = self.stock(layer.self_attn, "Attention"), self.stock(layer.mlp, "MLP")
            if reason := activation_obstacle(mlp.act_fn):
                self.refuse(mlp.act_fn, reason)
            if (head_dim := attention.head_dim) > WIDEST_PAGED_HEAD or head_dim % 2:
                self.refuse(attention, f"has a head_dim of {head_dim}")
            config = self.model.config
            queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
            projections = (attention.q_proj, queries), (attention.k_proj, keys), (attention.v_proj, keys)
            head_norms = (attention.q_norm, attention.k_norm) if config.model_type == "qwen3" else ()
            gate = self.linear(mlp.gate_proj, width)
            yield Block(
                self.norm(layer.input_layernorm, width),
                [self.linear(module, width, outputs) for module, outputs in projections],
                [self.norm(module, head_dim) for module in head_norms],
                float(attention.scaling), check_window(_window(attention)),
                self.linear(attention.o_proj, queries, width),
                self.norm(layer.post_attention_layernorm, width),
                gate, self.linear(mlp.up_proj, width, len(gate.weight)),
                self.linear(mlp.down_proj, len(gate.weight), width),
            )  # fmt: skip

    def rotary(self, module: Any, longest: int) -> Any:
        """Two kinds of scaling turn the angles of all positions anew, once a text outgrows the trained length."""
        module, config = self.stock(module, "RotaryEmbedding"), self.model.config
        trained = config.max_position_embeddings
        if module.rope_type == "longrope":
            trained = config.rope_parameters.get("original_max_position_embeddings", trained)
        if (module.rope_type == "longrope" or "dynamic" in module.rope_type) and longest > trained:
            self.refuse(module, f"changes its angles past {trained} tokens")
        return module

    def transformer(self, longest: int) -> Transformer:
        model, config = self.stock(self.model, "ForCausalLM"), self.model.config
        self.unaltered(self.outer)
        if any(global_hooks()):
            self.refuse(model, "is under a global hook")
        if config._attn_implementation not in _ATTENTIONS or not getattr(config, "is_causal", True):
            self.refuse(model, "has an attention of its own")
        decoder = self.stock(model.model, "Model")
        table = decoder.embed_tokens
        if type(table) is not nn.Embedding or table.max_norm is not None:
            self.refuse(table, "is no plain nn.Embedding")
        self.unaltered(table)
        self.tensors(table, table.weight)
        width = table.weight.shape[1]
        if not (blocks := list(self.blocks(decoder, width))):
            self.refuse(model, "has no layers")
        angles = partial(_angles, self.rotary(decoder.rotary_emb, longest), table.weight)
        return Transformer(
            table.weight,
            None,
            angles,
            blocks,
            self.norm(decoder.norm, width),
            self.linear(model.lm_head, width),
        )


def _angles(rotary: nn.Module, like: Tensor, positions: int) -> tuple[Tensor, Tensor]:
    cos, sin = rotary(like, torch.arange(positions, device=like.device)[None])
    return cos[0], sin[0]
