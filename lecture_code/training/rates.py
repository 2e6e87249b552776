"""Keeps an optimiser's learning rates on the device, where a CUDA graph reads them at each replay."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from lecture_code.kernels import FusedAdam, FusedAdamW


class DeviceRates:
    """The optimiser keeps its numbers, so a scheduler and a checkpoint see nothing of this."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._rates = torch.zeros(len(optimizer.param_groups), dtype=torch.float32, device=device).unbind()
        self._uploaded = [0.0] * len(self._rates)
        # SGD takes a tensor only in its fused form, which wants a parameter laid out as its gradient is.
        self._takes_tensors = type(optimizer) in (Adam, AdamW, FusedAdam, FusedAdamW) or (
            type(optimizer) is SGD
            and all(p.is_contiguous() for group in optimizer.param_groups for p in group["params"])
        )

    def of(self, group: dict[str, Any]) -> Tensor:
        return next(r for r, g in zip(self._rates, self._optimizer.param_groups, strict=True) if g is group)

    def upload(self) -> None:
        for place, group in enumerate(self._optimizer.param_groups):
            if not isinstance(rate := group["lr"], Tensor) and rate != self._uploaded[place]:
                self._rates[place].fill_(rate)
                self._uploaded[place] = rate

    def frozen_settings(self) -> list[Any]:
        """Those that a captured `step` would keep for good. A tensor is read at each replay."""
        return [
            id(value) if isinstance(value, Tensor) else value
            for group in self._optimizer.param_groups
            for key, value in group.items()
            if key != "params" and (key != "lr" or isinstance(value, Tensor) or not self._takes_tensors)
        ]

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Meanwhile the optimiser's step reads the rates from the device, if it can."""
        groups = self._optimizer.param_groups if self._takes_tensors else []
        before = [dict(group) for group in groups]
        for group, rate in zip(groups, self._rates, strict=False):
            if not isinstance(group["lr"], Tensor):
                group["lr"] = rate
                if type(self._optimizer) is SGD:
                    group.update(fused=True, foreach=False)
        try:
            yield
        finally:
            for group, settings in zip(groups, before, strict=True):
                group.update(settings)
