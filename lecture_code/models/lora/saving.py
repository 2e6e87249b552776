"""Saves a fine-tune as PEFT does: a folder with `adapter_config.json` and `adapter_model.safetensors`."""

import itertools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from lecture_code.files import atomic_write
from lecture_code.models.lora import adapting, peft_rules, tuning
from lecture_code.models.lora.layer import LoRALinear
from lecture_code.models.lora.peft_rules import CONFIG, PREFIX, TRAINED, WEIGHTS
from lecture_code.models.stock import named_layers, plain_name, unwrapped


def save_adapters(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the adapters, merged or not, and all else that the base model lacks, such as a trained head.

    `load_adapters`, `peft.PeftModel.from_pretrained` and PEFT's auto classes open the folder.
    """
    _check_base_in(folder := Path(folder).expanduser(), adapting.some_adapters(model))
    write_adapters(unwrapped(model), folder)


def _check_base_in(folder: Path, layers: Mapping[str, LoRALinear]) -> None:
    """transformers applies an adapter to the weights that lie beside it, so those had better not be merged ones."""
    if not (paths := sorted(folder.glob("model*.safetensors"))) or not (folder / "config.json").exists():
        return
    weight = next(iter(layers.values())).weight.detach().cpu()
    for path, ours in itertools.product(
        paths, (weight, weight.T)
    ):  # It may be stored transposed, or renamed.
        with safetensors.safe_open(path, "pt") as file:
            alike = (key for key in file.keys() if file.get_slice(key).get_shape() == [*ours.shape])  # noqa: SIM118
            for stored in map(file.get_tensor, alike):
                if torch.equal(ours.to(stored.dtype), stored) or torch.equal(ours, stored.to(ours.dtype)):
                    return
    raise ValueError(
        f"{folder} holds a model that is not these adapters' base, such as their merged one, and transformers would "
        "add them to it; save them in another folder"
    )


def write_adapters(model: nn.Module, folder: Path, beside_weights: bool = False) -> None:
    layers, twin = adapting.some_adapters(model), peft_rules.counterpart(model)
    config = _adapter_settings(model, layers) | _base_settings(model, layers, twin)
    others = _other_tensors(model, layers, twin)
    whole = _whole_modules(model, layers, others, twin)
    config["modules_to_save"] = whole or None
    if beside_weights and any(name.rpartition(".")[0] not in whole for name in others):
        # transformers saves a reopened checkpoint as its adapter, its `modules_to_save` and the name of its base.
        config["base_model_name_or_path"] = str(folder.resolve())

    tensors: dict[str, Tensor] = {}
    for name, layer in layers.items():
        tensors |= {f"{name}.lora_A.weight": layer.lora_a, f"{name}.lora_B.weight": layer.lora_b}
    for name, tensor in others.items():
        owner, _, leaf = name.rpartition(".")
        tensors[f"{owner}.base_layer.{leaf}" if owner in layers else name] = twin.turn(name, tensor)
    stored = {PREFIX + name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}
    trained = json.dumps([name for name, tensor in others.items() if tensor.requires_grad])
    with atomic_write(folder / CONFIG) as config_path, atomic_write(folder / WEIGHTS) as weights_path:
        config_path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        safetensors.torch.save_file(stored, weights_path, {"format": "pt", TRAINED: trained})


def _adapter_settings(model: nn.Module, layers: Mapping[str, LoRALinear]) -> dict[str, Any]:
    if "" in layers:
        raise ValueError("model must hold the adapted layer, and not be it: PEFT knows a layer by its name")
    if len(rates := {layer.dropout_p for layer in layers.values()}) > 1:
        raise ValueError(f"PEFT's format has one dropout_p for all layers, and these have {sorted(rates)}")
    first = next(iter(layers.values()))
    # PEFT takes a name in a list as an ending, so "0" would find "block.0" too. A pattern is matched whole.
    unambiguous = peft_rules.matching(named_layers(model), list(layers)) == list(layers)
    return {
        "peft_type": "LORA",
        "target_modules": list(layers) if unambiguous else "|".join(map(re.escape, layers)),
        "r": first.rank,
        "rank_pattern": {
            f"^{re.escape(n)}": layer.rank for n, layer in layers.items() if layer.rank != first.rank
        },
        "lora_alpha": first.alpha,
        "alpha_pattern": {
            f"^{re.escape(n)}": layer.alpha for n, layer in layers.items() if layer.alpha != first.alpha
        },
        "lora_dropout": first.dropout_p,
    }


def _base_settings(
    model: nn.Module, layers: Mapping[str, LoRALinear], twin: peft_rules.Counterpart
) -> dict[str, Any]:
    """What PEFT's auto classes need in order to build the base model."""
    task = twin.task_type
    if not _leaves_adapters_alone(peft_rules.HEADS.get(task or "", []), layers):
        task = None  # Told the task, PEFT would pass over the adapters inside its head.
    known_class = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    return {
        "task_type": task,
        "auto_mapping": None if task else known_class,
        "base_model_name_or_path": str(getattr(model, "name_or_path", "")) or None,
        "fan_in_fan_out": any(
            layer.transposed or f"{name}.weight".endswith(twin.transposed) for name, layer in layers.items()
        ),
    }


def _leaves_adapters_alone(modules_to_save: list[str], layers: Mapping[str, LoRALinear]) -> bool:
    return peft_rules.matching(layers, list(layers), modules_to_save=modules_to_save) == list(layers)


def _other_tensors(
    model: Any, layers: Mapping[str, LoRALinear], twin: peft_rules.Counterpart
) -> dict[str, Tensor]:
    """The rest of the state dict, as far as it may differ from a base model that is loaded afresh."""
    modules = named_layers(model)
    heads = peft_rules.HEADS.get(twin.task_type or "", [])
    # A classifier's pooler is random too, if its base was a masked language model.
    whole = [modules[name] for name in _named(modules, heads and [*heads, "pooler"])]
    whole += [module for module in modules.values() if getattr(module, "track_running_stats", False)]
    if hasattr(model, "get_output_embeddings"):
        head = model.get_output_embeddings()
        if isinstance(head, LoRALinear):  # PEFT stores an adapted head's own weight too.
            whole.append(head)
        if _has_new_vocabulary(model):
            whole += [module for module in (model.get_input_embeddings(), head) if module is not None]
    state = {plain_name(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}
    state = {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}
    wanted = {tensor for module in whole for tensor in (*module.parameters(), *module.buffers())}
    ours = {tensor for layer in layers.values() for tensor in (layer.lora_a, layer.lora_b)}
    return {name: t for name, t in state.items() if t not in ours and (t in wanted or tuning.is_tuned(t))}


def _named(modules: Mapping[str, nn.Module], endings: list[str]) -> list[str]:
    return peft_rules.matching(modules, endings) if endings else []


def _has_new_vocabulary(model: Any) -> bool:
    """After `resize_token_embeddings`, the new rows are random."""
    if not (getattr(model, "name_or_path", "") and (size := getattr(model.config, "vocab_size", None))):
        return False
    try:
        return (
            type(model.config).from_pretrained(model.name_or_path, local_files_only=True).vocab_size != size
        )
    except (OSError, ValueError):
        return False


def _whole_modules(
    model: nn.Module, layers: Mapping[str, LoRALinear], others: Mapping[str, Tensor], twin: peft_rules.Counterpart
) -> list[str]:  # fmt: skip
    """PEFT's `modules_to_save`: the trained modules that it can replace by copies. It loads the rest in place."""
    if any(layer.weight.requires_grad for layer in layers.values()):
        return []  # The base itself is being trained, and copies of it would double its memory.
    modules, tied = named_layers(model), adapting.tied_parameters(model)
    whole = []
    for name in dict.fromkeys(key.rpartition(".")[0] for key, t in others.items() if t.requires_grad):
        keys = [f"{name}.{key}" for key in modules[name].state_dict()]
        is_trained = name and all(key in others and tuning.is_tuned(others[key]) for key in keys)
        # A copy would undo a tie, and a name that is another's ending would have that one copied too.
        if (
            is_trained
            and not any(others[key] in tied or key in twin.tied for key in keys)
            and sum(other.endswith(name) for other in modules) == 1
            and _leaves_adapters_alone([name], layers)
        ):
            whole.append(name)
    return whole
