"""Gives one module another `forward`, by moving it to a subclass that passes for its own class.

A `forward` that was set on the instance would still name the first module in a replica of `nn.DataParallel`, and would
go round the gradient checkpointing that transformers puts in the class.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from lecture_code.models.stock import alteration

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
Forward = Callable[..., Any]


def own_class(module: nn.Module) -> type[nn.Module]:
    """The class that it has when it is not patched."""
    return vars(type(module)).get("unpatched", type(module))


def is_patched(module: nn.Module) -> bool:
    return own_class(module) is not type(module)


def role_of(kind: type) -> str | None:
    """What follows the family's name, such as "MLP", if this is one of transformers' own classes."""
    for family, prefix in FAMILIES.items():
        if kind.__module__ == f"transformers.models.{family}.modeling_{family}":
            return kind.__name__.removeprefix(prefix)
    return None


def patched_alteration(module: nn.Module) -> str | None:
    """Why it must be called, where a kernel could otherwise read its weights."""
    return alteration(module, type(module)) if is_patched(module) else f"is a {type(module).__name__}"


@functools.cache
def patched_class(kind: Any, fused: Forward) -> type[nn.Module]:
    """Its name and its signature stay, since `save_pretrained`, `Trainer` and `generate` read them."""
    original = kind.forward

    @functools.wraps(original)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A wrapper, such as accelerate's for autocast, may still hold this function after `unpatch`.
        if type(self) is kind:
            return original(self, *args, **kwargs)
        return fused(self, original, *args, **kwargs)

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _blank, (kind, fused), self.__getstate__()

    # `torch.compile` counts recompilations by code object.
    forward.__code__ = forward.__code__.replace(co_name=fused.__name__)  # type: ignore[attr-defined]
    members = {"forward": forward, "__reduce_ex__": reduce, "unpatched": kind, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


def _blank(kind: Any, fused: Forward) -> nn.Module:
    return object.__new__(patched_class(kind, fused))
