"""Remembers which of a model's own tensors a fine-tune has changed, and what they held, in notes on the tensors."""

import copy
from typing import Any

from torch import Tensor, nn

_NOTES = ("is_watched", "is_fine_tuned", "base_value")


def freeze(parameter: Tensor) -> None:
    """If it is unfrozen, trained and frozen again, `save_adapters` must still know that it has changed."""
    if parameter.is_floating_point() and not parameter.is_inference():
        _watch(parameter)
    parameter.requires_grad_(False)


def _watch(parameter: Tensor) -> None:
    was_trained, vars(parameter)["is_watched"] = parameter.requires_grad, True
    parameter.requires_grad_().register_post_accumulate_grad_hook(mark_as_tuned)
    parameter.requires_grad_(was_trained)


def mark_as_tuned(tensor: Tensor) -> None:
    vars(tensor)["is_fine_tuned"] = True


def is_tuned(tensor: Tensor) -> bool:
    """Whether it may differ from the base model's."""
    return tensor.requires_grad or "is_fine_tuned" in vars(tensor)


def keep_base_value(tensor: Tensor) -> None:
    """Before a fine-tune changes it, so that another can take that one's place. The copy is kept on the host."""
    if "base_value" not in vars(tensor):
        vars(tensor)["base_value"] = tensor.detach().to("cpu", copy=True), "is_fine_tuned" in vars(tensor)


def release_base_values(model: nn.Module, restore: bool) -> None:
    """Drop the copies. Without `restore`, what the model holds now is its base from here on."""
    for tensor in (*model.parameters(), *model.buffers()):
        value, was_tuned = vars(tensor).pop("base_value", (None, False))
        if restore and value is not None and value.shape == tensor.shape:  # It may have been resized since.
            tensor.detach().copy_(value)
            if not was_tuned:
                vars(tensor).pop("is_fine_tuned", None)


def keep_notes_in_copies(model: nn.Module, has_adapters: bool) -> None:
    for module in model.modules():
        if parameters := vars(module)["_parameters"]:
            vars(module)["_note_carrier"] = _NoteCarrier(parameters, has_adapters)


class _NoteCarrier:
    """`copy.deepcopy` drops a parameter's notes and hooks, and a pickle its hooks. This puts them on the copy."""

    def __init__(self, parameters: dict[str, Any], has_adapters: bool, notes: Any = ()) -> None:
        self.parameters, self.has_adapters = (
            parameters,
            has_adapters,
        )  # The module's own table, so never stale.
        for name, found in notes:
            vars(parameter := parameters[name]).update(found)
            if "is_watched" in found and not parameter.is_inference():
                _watch(parameter)

    def _arguments(self) -> tuple[Any, ...]:
        notes = [
            (name, {key: note for key, note in vars(parameter).items() if key in _NOTES})
            for name, parameter in self.parameters.items()
            if parameter is not None
        ]
        return self.parameters, self.has_adapters, notes

    def __deepcopy__(self, memo: dict[int, Any]) -> "_NoteCarrier":
        parameters, *rest = self._arguments()  # A base value is never written, so the copy can share it.
        return _NoteCarrier(copy.deepcopy(parameters, memo), *rest)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model whose adapters are gone opens without this package."""
        return (_NoteCarrier, self._arguments()) if self.has_adapters else (tuple, ())
