"""A decoder's linear layers. One with an adapter of PEFT's runs on `lora_linear`, and any other is called.

The choice is made at each call, so adapters may be added, switched, disabled or merged after `patch`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lecture_code import kernels
from lecture_code.kernels.lora_linear import MAX_RANK
from lecture_code.kernels.support import FLOAT_DTYPES
from lecture_code.models.stock import alteration, global_hooks


def project(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`. Without an adapter there is nothing to fuse, so that is cuBLAS's."""
    if not is_adapted(layer) or adapter_obstacle(layer):
        return layer(x)
    (name,), base = _active(layer), layer.base_layer
    dropout = layer.lora_dropout[name]
    return kernels.lora_linear(
        x, base.weight, base.bias, layer.lora_A[name].weight, layer.lora_B[name].weight,
        scale=layer.scaling[name], dropout_p=getattr(dropout, "p", 0.0) if dropout.training else 0.0,
    )  # fmt: skip


def is_adapted(layer: Any) -> bool:
    """Whether it is a layer of PEFT's that has more to do than call its base."""
    return (
        type(layer).__module__.startswith("peft.tuners.lora.")
        and not (layer.disable_adapters or layer.merged)
        and bool(_active(layer))
    )


def _active(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def adapter_obstacle(layer: Any) -> str | None:
    """Why `lora_linear` cannot stand in for an adapted layer, in words that can follow its name."""
    kind, (name, *others) = type(layer), _active(layer)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return f"is a {kind.__name__}"
    if change := alteration(layer, kind):
        return change
    if others:
        return "has several active adapters"
    if variant := layer.lora_variant.get(name):
        return f"is a {type(variant).__name__}"
    base, lora_a, lora_b = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    for part, module in ("a base", base), ("an A", lora_a), ("a B", lora_b):
        if change := linear_obstacle(module):
            return f"has {part} that {change}"
    dropout = layer.lora_dropout[name]
    if change := alteration(dropout, nn.Identity if type(dropout) is nn.Identity else nn.Dropout):
        return f"has a dropout that {change}"
    if lora_a.bias is not None or lora_b.bias is not None:
        return "has a bias in its adapter"
    if lora_a.out_features > MAX_RANK:
        return f"has a rank over {MAX_RANK}"
    if not {lora_a.weight.dtype, lora_b.weight.dtype} <= {torch.float32, base.weight.dtype}:
        return "has an adapter in neither float32 nor its base's dtype"
    return None


def linear_obstacle(layer: Any) -> str | None:
    """Why a kernel cannot multiply by this layer's weight in its place."""
    if change := alteration(layer, nn.Linear):
        return change
    if any(global_hooks()):
        return "is under a global hook"
    return None if suits_kernels(layer.weight) else "has a quantised or otherwise unusual weight"


def suits_kernels(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor or type(tensor) is nn.Parameter
    return plain and tensor.dtype in FLOAT_DTYPES and (tensor.is_cuda or tensor.is_cpu)
