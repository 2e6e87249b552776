"""Makes transformers' `save_pretrained`, and so its `Trainer`, save a model with our adapters as the model that it is.

`from_pretrained` passes over the tensors that it does not know. Left alone, it would give back the base model.
"""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from torch import nn

from lecture_code.models.lora import adapting
from lecture_code.models.lora.layer import LoRALinear
from lecture_code.models.lora.peft_rules import CONFIG
from lecture_code.models.lora.saving import write_adapters


def extend_save_pretrained() -> None:
    """It has to be the class's method: a layer may be adapted without our ever seeing the model around it."""
    if modeling := sys.modules.get("transformers.modeling_utils"):
        _extend(modeling.PreTrainedModel)


@functools.cache
def _extend(base: Any) -> None:
    plain_save = base.save_pretrained

    @functools.wraps(plain_save)
    def save_pretrained(
        model: Any, save_directory: Any, is_main_process: bool = True, state_dict: Any = None,
        *rest: Any, **options: Any,
    ) -> Any:  # fmt: skip
        def save(state: Any) -> Any:
            return plain_save(model, save_directory, is_main_process, state, *rest, **options)

        layers = adapting.adapters(model).values()
        if all(layer.merged for layer in layers):
            check_no_adapter_in(save_directory, model)
            return _save_merged(model, state_dict, save) if layers else save(state_dict)
        # The state dict lets `Trainer` resume to the bit, and `from_pretrained` applies an adapter that lies beside it.
        if options.get("push_to_hub"):
            raise ValueError(
                "push_to_hub=True would leave the adapters behind; call model.push_to_hub instead"
            )
        if is_main_process:
            write_adapters(model, Path(save_directory), beside_weights=True)
        options.setdefault("save_original_format", False)  # `Trainer` would not find renamed tensors again.
        return save(state_dict)

    base.save_pretrained = save_pretrained


def check_no_adapter_in(folder: str | os.PathLike[str], model: nn.Module) -> None:
    """Before saving weights that have adapters merged into them."""
    merged = (
        getattr(m, "holds_adapter", False) or (isinstance(m, LoRALinear) and m.merged)
        for m in model.modules()
    )
    if Path(folder, CONFIG).exists() and any(merged):
        raise ValueError(
            f"{folder} holds an adapter, which transformers would add to the merged weights a second time; "
            "save them in another folder"
        )


def _save_merged(model: Any, state_dict: Any, save: Callable[[Any], Any]) -> Any:
    """As plain weights, which any program can read."""
    state = dict(model.state_dict() if state_dict is None else state_dict)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoRALinear)}
    for name, layer in layers.items():
        state[f"{name}.weight"] = layer.merged_weight
        del state[f"{name}.lora_a"], state[f"{name}.lora_b"]
    if adapting.tied_parameters(model).isdisjoint(layer.weight for layer in layers.values()):
        return save(state)
    with mock.patch.object(model.config, "tie_word_embeddings", False):
        return save(state)
