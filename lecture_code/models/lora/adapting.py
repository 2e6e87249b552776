"""Puts adapters into a model, merges them and takes them out. A call that fails leaves the model as it was."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lecture_code.models.lora import peft_rules
from lecture_code.models.lora.layer import LoRALinear
from lecture_code.models.lora.tuning import (
    freeze,
    keep_base_value,
    keep_notes_in_copies,
    mark_as_tuned,
    release_base_values,
)
from lecture_code.models.stock import named_layers, unwrapped


def adapters(model: nn.Module) -> dict[str, LoRALinear]:
    """The adapted layers, by the names that they would have in a model that is not compiled."""
    return {name: layer for name, layer in named_layers(model).items() if isinstance(layer, LoRALinear)}


def add_adapters(
    model: nn.Module, targets: str | Iterable[str], *, rank: int = 8, alpha: float = 8, dropout_p: float = 0.0,
    dtype: torch.dtype = torch.float32, fused: bool = True, modules_to_save: str | Iterable[str] = (),
) -> list[str]:  # fmt: skip
    """Adapt each linear layer whose name is, or ends in, one of `targets`. Returns the layers' names.

    So "q_proj" finds "layers.3.attention.q_proj", and "all-linear" every linear layer but the head, as in PEFT.
    A model's first adapters freeze all else, except `modules_to_save`, which are named in the same way.
    """
    layers = named_layers(model)
    whole = _find(layers, "modules_to_save", modules_to_save)
    if targets == "all-linear":
        inside = {id(module) for name in whole for module in layers[name].modules()}
        names = [name for name in peft_rules.all_linear(model) if id(layers[name]) not in inside]
    else:
        names = _find(layers, "targets", targets)
    if not names:
        raise ValueError("targets must name at least one linear layer")
    options = {"rank": rank, "alpha": alpha, "dropout_p": dropout_p, "dtype": dtype, "fused": fused}
    install(model, {name: adapt(name, layers[name], options) for name in names})
    for parameter in (each for name in whole for each in layers[name].parameters()):
        keep_base_value(parameter.requires_grad_())
        mark_as_tuned(parameter)
    return names


def _find(layers: Mapping[str, nn.Module], argument: str, targets: str | Iterable[str]) -> list[str]:
    targets = [targets] if isinstance(targets, str) else list(targets)
    for target in targets:
        if not isinstance(target, str):
            raise ValueError(f"{argument} must be the name of a layer, or a list of names")
        if not peft_rules.matching(layers, [target]):
            known = {name.rpartition(".")[2] for name, m in layers.items() if name and hasattr(m, "weight")}
            raise ValueError(f"no layer is named {target!r}; those with weights end in {sorted(known)}")
    return peft_rules.matching(layers, targets) if targets else []


def adapt(name: str, base: Any, options: Mapping[str, Any]) -> LoRALinear:
    if isinstance(base, LoRALinear):
        raise ValueError(f"layer {name!r} has an adapter already")
    try:
        return LoRALinear(base, **options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot adapt layer {name!r}: {error}") from None


def install(model: nn.Module, new: Mapping[str, LoRALinear]) -> None:
    layers = named_layers(model)
    uses = collections.Counter(map(id, layers.values()))
    for name in new:
        if uses[id(layers[name])] > 1:
            raise ValueError(
                f"layer {name!r} stands in the model under several names, which is not supported"
            )
    if not adapters(model):  # Later, whatever is unfrozen is so on purpose.
        for parameter in model.parameters():
            freeze(parameter)
    for name, layer in new.items():
        if isinstance(layers[name.rpartition(".")[0]], nn.TransformerEncoderLayer):
            layer.register_forward_pre_hook(_keep_off_the_fast_path)
    _replace(model, {layers[name]: layer for name, layer in new.items()})
    keep_notes_in_copies(model, has_adapters=True)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and adapters(module):
            module.use_nested_tensor = False  # It would hand the kernel a nested tensor.


def _replace(model: nn.Module, replacements: Mapping[Any, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if child in replacements:
                parent.add_module(name, replacements[child])


def _keep_off_the_fast_path(*_: object) -> None:
    """In inference that layer reads its children's weights and never calls them, unless one has a hook."""


def merge_adapters(model: nn.Module) -> None:
    layers = list(some_adapters(model).values())
    for layer, weight in zip(layers, [layer.adapted_weight() for layer in layers], strict=True):
        layer.merged_weight = weight


def unmerge_adapters(model: nn.Module) -> None:
    for layer in some_adapters(model).values():
        layer.unmerge()


def remove_adapters(model: nn.Module, *, merge: bool) -> None:
    """Put plain linear layers back: with the adapters' effect if `merge`, and else as they were. All stays frozen."""
    layers = some_adapters(model)
    if "" in layers:
        raise ValueError("model must hold the adapted layer, and not be it")
    plain = {layer: layer.without_adapter(merge) for layer in layers.values()}
    if merge and any(layer.weight in tied_parameters(model) for layer in layers.values()):
        untie_in_config(model)
    for layer in plain.values() if merge else ():
        mark_as_tuned(layer.get_parameter("weight"))  # Later adapters will stand on it.
    release_base_values(model, restore=not merge)
    _replace(model, plain)
    keep_notes_in_copies(model, has_adapters=False)


def tied_parameters(model: nn.Module) -> set[Tensor]:
    uses = collections.Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return {parameter for parameter, count in uses.items() if count > 1}


def untie_in_config(model: nn.Module) -> None:
    """The head now has a weight of its own, which transformers would replace by the embedding's when it next loads."""
    if getattr(config := getattr(unwrapped(model), "config", None), "tie_word_embeddings", False):
        config.tie_word_embeddings = False  # type: ignore[union-attr]


def some_adapters(model: nn.Module) -> dict[str, LoRALinear]:
    if not (found := adapters(model)):
        raise ValueError("the model has no adapters; add_adapters puts them in")
    return found
