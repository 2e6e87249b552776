"""The forward passes of a patched decoder. Each takes the module, and its own `forward` to fall back on."""

import sys
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache
from transformers.activations import ACT2FN
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lecture_code import kernels
from lecture_code.kernels.attention import MAX_HEAD_DIM
from lecture_code.models.llama.classes import Forward, patched_alteration
from lecture_code.models.llama.projections import project, suits_kernels
from lecture_code.models.stock import alteration, global_hooks, is_stock

SILU = type(ACT2FN["silu"])


def norm(self: Any, original: Forward, hidden_states: Tensor) -> Tensor:
    if not (suits_kernels(hidden_states) and suits_kernels(weight := self.weight)):
        return original(self, hidden_states)
    return kernels.rms_norm(hidden_states, weight, self.variance_epsilon)


def activation_obstacle(act_fn: nn.Module) -> str | None:
    return alteration(act_fn, nn.SiLU if type(act_fn) is nn.SiLU else SILU)


def mlp(self: Any, _: Forward, x: Tensor) -> Tensor:
    gate, up, act_fn = project(self.gate_proj, x), project(self.up_proj, x), self.act_fn
    fuses = (is_stock(act_fn, SILU) or is_stock(act_fn, nn.SiLU)) and suits_kernels(gate)
    return project(self.down_proj, kernels.swiglu(gate, up) if fuses else act_fn(gate) * up)


def attention(self: Any, original: Forward, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    key_mask, x = kwargs.pop("key_mask", None), kwargs.get("hidden_states")
    cache = kwargs.get("cache", kwargs.get("past_key_values"))  # Its name depends on transformers' version.
    if args or x is None or not suits_kernels(x) or not (cache is None or type(cache) is DynamicCache):
        return original(self, *args, **kwargs)
    (cos, sin), mask = kwargs.pop("position_embeddings"), kwargs.pop("attention_mask", None)
    for name in "hidden_states", "cache", "past_key_values":
        kwargs.pop(name, None)

    q, k, v = (
        project(layer, x).unflatten(-1, (-1, self.head_dim))
        for layer in (self.q_proj, self.k_proj, self.v_proj)
    )
    if self.config.model_type == "qwen3":
        q, k = self.q_norm(q), self.k_norm(k)
    (q, k), v = kernels.rotary(q.transpose(1, 2), k.transpose(1, 2), cos, sin), v.transpose(1, 2)
    if cache is not None:
        k, v = cache.update(k, v, self.layer_idx)

    dropout_p, window, weights = self.attention_dropout if self.training else 0.0, _window(self), None
    whole = key_mask is not None and key_mask.shape[1] == k.shape[2] == q.shape[2]
    if mask is not None and whole and self.head_dim <= MAX_HEAD_DIM and v.itemsize == 2:
        # Given a mask, PyTorch's kernels read it for every pair of tokens, and skip nothing.
        options = {"dropout_p": dropout_p, "scale": self.scaling, "window": window}
        out = kernels.attention(q, k, v, causal=True, key_mask=key_mask.to(q.device), **options).transpose(
            1, 2
        )
    else:  # Without one, theirs are the quicker.
        if self.config.model_type != "llama":
            kwargs["sliding_window"] = window
        eager = sys.modules[type(self).__module__].eager_attention_forward
        attend = ALL_ATTENTION_FUNCTIONS.get(self.config._attn_implementation, eager)
        out, weights = attend(self, q, k, v, mask, dropout=dropout_p, scaling=self.scaling, **kwargs)
    return project(self.o_proj, out.reshape(*x.shape[:-1], -1)), weights


def _window(self: Any) -> int | None:
    return (
        self.config.sliding_window
        if self.config.model_type == "mistral"
        else getattr(self, "sliding_window", None)
    )


def decoder_layer(self: Any, original: Forward, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    second = self.post_attention_layernorm
    must_call = patched_alteration(second) or any(global_hooks())
    if args or must_call or not (suits_kernels(hidden_states) and suits_kernels(second.weight)):
        return original(self, hidden_states, *args, **kwargs)
    mixed, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
    normed, total = kernels.add_rms_norm(mixed, hidden_states, second.weight, second.variance_epsilon)
    return total + self.mlp(normed)


def decoder(self: Any, original: Forward, *args: Any, **kwargs: Any) -> Any:
    """Its layers get a mask for every pair of tokens. If that is causal but for padding, they get the padding too."""
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    causal = getattr(self.config, "is_causal", True) and kwargs.get("is_causal") is not False
    # What a token that sees only padding gets depends on the implementation. Ours is 0, as SDPA's in float32.
    if isinstance(mask, Tensor) and mask.ndim == 2 and causal and self.config._attn_implementation == "sdpa":
        kwargs["key_mask"] = mask.bool()
    return original(self, *args, **kwargs)
