"""Notices, in a few microseconds, that someone has changed a model or its optimiser since a step was planned."""

from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lecture_code.models import stock

_TRAITS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class Watch:
    """Holds the very tables in which a change would show, so that a step need not walk the model."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        modules, self._parameters, self._optimizer = [*model.modules()], [*model.parameters()], optimizer
        self._owners = [*modules, optimizer]
        self._attributes = [*map(vars, self._owners)]
        self._children = [module._modules for module in modules if module._modules]
        self._weights = [module._parameters.values() for module in modules if module._parameters]
        self._hooks = [
            *chain(*map(stock.call_hooks, modules)),
            *stock.global_hooks(),
            *stock.step_hooks(optimizer),
        ]
        self._hooks += [
            table for each in self._parameters for table in _TRAITS(each)[1:] if table is not None
        ]
        self._groups = optimizer.param_groups
        self._seen, self._children_seen = self._state(), [*map(dict, self._children)]

    def _state(self) -> tuple[Any, ...]:
        """`map` builds these lists in C, each in under a microsecond."""
        return (
            any(self._hooks),
            sum(map(len, self._attributes)),  # A `forward` that is set on the object.
            self._attributes[-1].get("step"),
            len(self._groups),
            [*map(type, self._owners)],
            [*map(id, chain.from_iterable(self._weights))],
            [*map(_TRAITS, self._parameters)],
            [*map(Tensor.data_ptr, self._parameters)],
        )

    def has_changed(self) -> bool:
        return (
            self._state() != self._seen
            or self._children != self._children_seen
            or self._optimizer.param_groups is not self._groups  # `load_state_dict` makes new ones.
        )

    def has_hooks(self) -> bool:
        """Whether any code of the user's is to run beside the modules, the gradients or the optimiser's step."""
        # A learning-rate scheduler sets a `step` that notes the call, around whichever it finds.
        step: Any = vars(self._optimizer).get("step")
        only_noted = hasattr(step, "_wrapped_by_lr_sched") and step.__wrapped__ is type(self._optimizer).step
        return any(self._hooks) or not (step is None or only_noted)

    def state_addresses(self) -> list[int]:
        """Where the optimiser's state lies, which a CUDA graph has built in."""
        values = chain.from_iterable(map(dict.values, self._optimizer.state.values()))
        return [value.data_ptr() for value in values if isinstance(value, Tensor)]
