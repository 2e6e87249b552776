"""m = beta1 m + (1 - beta1) g;  v = beta2 v + (1 - beta2) g²;  param -= lr m̂ / (sqrt(v̂) + eps), for a list of tensors

m̂ and v̂ are m / (1 - beta1^step) and v / (1 - beta2^step). Adam adds `weight_decay * param` to g, and AdamW first
multiplies the parameter by `1 - lr * weight_decay`.

Counted in tensors the size of the parameters, eager Adam reads 11 and writes 7, in 7 launches for each parameter. Ours
reads 4 and writes 3, in one launch for all parameters of a dtype, after a tiny one that counts the step. Looking for
an overflow reads the gradients once more.
"""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lecture_code.kernels.parts.adam_step import (
    COPY_IS_LIVE,
    DECOUPLED,
    MAXIMIZE,
    AdamPlan,
    Slot,
    count_step,
    find_overflow,
    pack_settings,
)
from lecture_code.kernels.parts.adam_undo import has_lost_the_past
from lecture_code.kernels.parts.dispatch import can_launch, is_plain, opaque
from lecture_code.kernels.support import check_number, check_tensors

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


@torch.no_grad()
def fused_adam_reference(
    params: Sequence[Tensor], grads: Sequence[Tensor], exp_avgs: Sequence[Tensor], exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor], *, lr: float | Tensor = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8, weight_decay: float = 0.0, decoupled_weight_decay: bool = False,
    grad_scale: Tensor | None = None, copies: Sequence[Tensor] | None = None,
) -> Tensor | None:  # fmt: skip
    overflow = None
    if grad_scale is not None:
        grads = [grad.to(param.dtype) / grad_scale for param, grad in zip(params, grads, strict=True)]
        overflow = grad_scale.new_tensor(not all(grad.isfinite().all() for grad in grads))  # This waits.
        if overflow:
            return overflow
    for param, grad, m, v, step in zip(params, grads, exp_avgs, exp_avg_sqs, steps, strict=True):
        count, grad = step.add_(1).item(), grad.to(param.dtype)
        if decoupled_weight_decay:
            param.mul_(1 - lr * weight_decay)
        elif weight_decay:
            grad = grad + weight_decay * param
        m.lerp_(grad, 1 - betas[0])
        v.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
        param -= lr / (1 - betas[0] ** count) * m / ((v / (1 - betas[1] ** count)).sqrt() + eps)
    for copy, param in zip(copies or (), params, strict=False):
        copy.copy_(param)
    return overflow


# ---- Settings ----


def _check_scalar(name: str, tensor: object, device: torch.device) -> None:
    check_tensors(**{name: tensor})
    assert isinstance(tensor, Tensor)
    if not torch.compiler.is_compiling() and not is_plain(tensor):
        raise TypeError(f"{name} must hold its value in memory of its own, and not be a negated view")
    if tensor.dtype != torch.float32 or tensor.numel() != 1 or tensor.device != device:
        raise ValueError(
            f"{name} must be one float32 on {device}, "
            f"got {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
        )


def _adam_numbers(group: Mapping[str, Any]) -> list[float]:
    """lr, beta1, beta2, eps and the weight decay. An lr on a GPU counts as 0 here: the kernel adds it."""
    lr, betas = group["lr"], group["betas"]
    if isinstance(lr, Tensor) and lr.numel() != 1:
        raise ValueError(f"lr must have one element, got shape {list(lr.shape)}")
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise TypeError(f"betas must be two numbers, got {betas!r}")
    named = [("lr", 0.0 if isinstance(lr, Tensor) else lr), ("betas", betas[0]), ("betas", betas[1])]
    named += [("eps", group["eps"]), ("weight_decay", group["weight_decay"])]
    for name, value in named:
        if not 0 <= check_number(name, value) < (1 if name == "betas" else math.inf):
            raise ValueError(
                f"{name} must be at least 0 and {'below 1' if name == 'betas' else 'finite'}, got {value}"
            )
    return [float(value) for _, value in named]


def _packed_settings(lr: object, numbers: list[float], flags: int, device: torch.device) -> bytes:
    if not isinstance(lr, Tensor):
        return pack_settings(0, *numbers, flags)
    if lr.is_cpu and (device.type != "cpu" or lr.dtype != torch.float32):
        return pack_settings(0, lr.item(), *numbers[1:], flags)
    _check_scalar("lr", lr, device)
    return pack_settings(lr.data_ptr(), *numbers, flags)


# ---- As a function ----


def _overflow_output(params: Sequence[Tensor], *_: Any) -> Tensor:
    return params[0].new_zeros((), dtype=torch.float32)


@opaque(_overflow_output, mutates=("params", "exp_avgs", "exp_avg_sqs", "steps", "copies"))
def _adam_update(
    params: Sequence[Tensor], grads: Sequence[Tensor], exp_avgs: Sequence[Tensor], exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor], copies: Sequence[Tensor], lr: Tensor | None, numbers: list[float], flags: int,
    grad_scale: Tensor | None,
) -> Tensor:  # fmt: skip
    if len({id(param) for param in params}) < len(params):
        raise ValueError("params must not hold a tensor twice")
    settings, nones = _packed_settings(lr, numbers, flags, params[0].device), [None] * len(params)
    columns = zip(params, grads, exp_avgs, exp_avg_sqs, nones, copies or nones, steps, strict=True)
    plan, overflow = AdamPlan([Slot(*tensors) for tensors in columns]), _overflow_output(params)
    tables = plan.upload(grads, [settings] * len(params))
    if grad_scale is not None:
        find_overflow(tables, overflow, grad_scale)
    plan.update(tables, count_step(tables, overflow, grad_scale))
    # Autograd cannot see a write through an address.
    torch.autograd.graph.increment_version([*params, *copies])
    return overflow


@torch.no_grad()
def fused_adam_(
    params: Sequence[Tensor], grads: Sequence[Tensor], exp_avgs: Sequence[Tensor], exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor], *, lr: float | Tensor = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8, weight_decay: float = 0.0, decoupled_weight_decay: bool = False,
    grad_scale: Tensor | None = None, copies: Sequence[Tensor] | None = None,
) -> Tensor | None:  # fmt: skip
    """One step, written over `params`, the moments and `steps`. `copies` get the new parameters in their own dtypes.

    With a `grad_scale`, the gradients are divided by it. If one of them is then not finite nothing changes, and the
    result, a tensor on the device, is 1 and not 0.
    """
    lists = {
        "params": params,
        "grads": grads,
        "exp_avgs": exp_avgs,
        "exp_avg_sqs": exp_avg_sqs,
        "steps": steps,
    }
    for name, tensors in (lists if copies is None else lists | {"copies": copies}).items():
        if not isinstance(tensors, (list, tuple)) or not all(
            isinstance(tensor, Tensor) for tensor in tensors
        ):
            raise TypeError(f"{name} must be a list of tensors")
        if len(tensors) != len(params):
            raise ValueError(
                f"{name} must have a tensor for each of the {len(params)} params, got {len(tensors)}"
            )
    numbers = _adam_numbers({"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
    if not params:
        return None if grad_scale is None else torch.zeros_like(grad_scale)
    if grad_scale is not None:
        _check_scalar("grad_scale", grad_scale, params[0].device)
    overflow = _adam_update(
        list(params), list(grads), list(exp_avgs), list(exp_avg_sqs), list(steps), list(copies or ()),
        lr if isinstance(lr, Tensor) else None, numbers, DECOUPLED * bool(decoupled_weight_decay), grad_scale,
    )  # fmt: skip
    return None if grad_scale is None else overflow


# ---- As an optimiser ----


def _why_not_invertible(group: Mapping[str, Any]) -> str | None:
    if group["amsgrad"]:
        return "amsgrad's maximum forgets the value that it replaces"
    if min(group["betas"]) < 1e-6:
        return "a beta of 0 forgets the old moment"
    return None


def _marks(tensors: Sequence[Tensor]) -> list[object]:
    """Each of these changes when its tensor is written."""
    try:
        return list(map(attrgetter("_version"), tensors))
    except RuntimeError:  # A tensor made in inference mode counts no writes, so it always looks changed.
        return [object() if tensor.is_inference() else tensor._version for tensor in tensors]


class FusedAdam(torch.optim.Optimizer):
    """`torch.optim.Adam`, with its arguments and its state dict, and these two more.

    With `master_weights`, the state holds a float32 original of each 16-bit parameter, and float32 moments. A step
    updates the original, and writes the parameter as its rounded copy. With `skip_overflow`, a step in which any
    gradient is not finite changes nothing. `overflowed` is a tensor that is nonzero if the last step was skipped.
    `foreach`, `fused` and `capturable` choose among torch's implementations. This one is all three, whatever they say.
    """

    # GradScaler then hands us its two tensors, and does not wait for the GPU.
    _step_supports_amp_scaling = True

    def __init__(
        self, params: Any, lr: float | Tensor = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0.0, amsgrad: bool = False, *, maximize: bool = False,
        decoupled_weight_decay: bool = False, master_weights: bool = False, skip_overflow: bool = False,
        foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        if differentiable:
            raise ValueError(
                "differentiable must be False: autograd cannot see the step. torch.optim.Adam has it"
            )
        self.master_weights, self.skip_overflow = master_weights, skip_overflow
        self.overflowed: Tensor | None = None
        self._last_step: tuple[Any, ...] | None = None
        self._kept_plan: dict[str, Any] = {}
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        defaults |= {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        # "fused" tells torch.optim.Adam, should it load our state dict, that the steps are counted on the device.
        super().__init__(params, defaults | {"fused": True})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _adam_numbers(param_group)
            if len(set(param_group["params"])) < len(param_group["params"]):
                raise ValueError("params must not hold a tensor twice")
            for param in param_group["params"]:
                if param.requires_grad:
                    check_tensors(params=param)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def _has_master(self, param: Tensor) -> bool:
        return self.master_weights and param.dtype != torch.float32

    def _start_state(self, param: Tensor, amsgrad: bool) -> None:
        check_tensors(params=param)
        if param.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "take a step before capturing one, or every replay would start the state again"
            )
        state, has_master = self.state[param], self._has_master(param)
        state.setdefault("step", param.new_zeros((), dtype=torch.float32))
        for name in MOMENTS[: 2 + amsgrad]:
            state.setdefault(name, torch.zeros_like(param, dtype=torch.float32 if has_master else None))
        if has_master and "master" not in state:
            state["master"] = param.detach().float()

    def _slot(self, param: Tensor, grad: Tensor, amsgrad: bool) -> Slot:
        state, has_master = self.state[param], self._has_master(param)
        if MOMENTS[1 + amsgrad] not in state or (has_master and "master" not in state):
            self._start_state(param, amsgrad)
        original, copy = (state["master"], param) if has_master else (param, None)
        maximum = state["max_exp_avg_sq"] if amsgrad else None
        return Slot(original, grad, state["exp_avg"], state["exp_avg_sq"], maximum, copy, state["step"])

    def _members(self) -> tuple[list[Tensor], list[Tensor], list[bytes], list[bool]]:
        """Each parameter that has a gradient, that gradient, its packed settings, and whether it uses amsgrad."""
        params, grads, amsgrads = [], [], []
        settings: list[bytes] = []
        for group in self.param_groups:
            for param in group["params"]:
                if (grad := param.grad) is not None:
                    params.append(param)
                    grads.append(grad)
            if count := len(params) - len(settings):
                flags = DECOUPLED * bool(group["decoupled_weight_decay"]) + MAXIMIZE * bool(group["maximize"])
                settings += count * [
                    _packed_settings(
                        group["lr"], _adam_numbers(group), flags | COPY_IS_LIVE, params[-1].device
                    )
                ]
                amsgrads += count * [bool(group["amsgrad"])]
        return params, grads, settings, amsgrads

    def _state_tensors(self) -> list[Tensor]:
        return list(chain.from_iterable(map(dict.values, self.state.values())))

    def _signature(self, params: list[Tensor], grads: list[Tensor], amsgrads: list[bool]) -> list[Any] | None:
        """All that a plan takes for granted. A stale address would be written blindly, so every step compares this."""
        both = params + grads
        try:  # These lists are most of a step's host time, and `map` builds them in C.
            return [
                list(map(Tensor.data_ptr, params + self._state_tensors())), list(map(id, params)),
                list(map(attrgetter("nbytes"), both)), list(map(attrgetter("dtype"), both)),
                all(map(Tensor.is_contiguous, both)) or list(map(Tensor.stride, both)),
                list(map(Tensor.get_device, grads)), any(map(Tensor.is_neg, grads)), amsgrads, self.master_weights,
            ]  # fmt: skip
        except (TypeError, RuntimeError):  # Not all are dense tensors. If that matters, the plan will say so.
            return None

    def _plan(self, params: list[Tensor], grads: list[Tensor], amsgrads: list[bool]) -> AdamPlan:
        kept = self._kept_plan
        if kept and kept["signature"] == self._signature(params, grads, amsgrads):
            return kept["plan"]
        kept.clear()
        plan = AdamPlan(list(map(self._slot, params, grads, amsgrads)))
        if not plan.temporaries and (signature := self._signature(params, grads, amsgrads)):
            # Once a tensor of the state is freed, one of another size could take its address.
            watches = [
                weakref.ref(tensor, lambda _: kept.update(signature=[])) for tensor in self._state_tensors()
            ]
            kept.update(plan=plan, signature=signature, watches=watches)
        return plan

    def step(self, closure: Callable[[], Any] | None = None, *, grad_scale: Tensor | None = None) -> Any:
        """With a `grad_scale`, the gradients count as divided by it, and a step in which they overflow is skipped."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Like torch's own optimisers, this one ends the graph that torch.compile is tracing.
        (torch.compiler.disable(self._step) if torch.compiler.is_compiling() else self._step)(grad_scale)
        return loss

    def _step(self, scale: Tensor | None) -> None:
        if not can_launch():
            raise RuntimeError(
                "a tracer or torch.func would miss FusedAdam's step; trace `fused_adam_` instead"
            )
        params, grads, settings, amsgrads = self._members()
        if not params:
            self.overflowed = self._last_step = None
            return
        device, looks = params[0].device, self.skip_overflow or scale is not None
        # GradScaler sets these two for the length of a step.
        overflow, scalers = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        for name, tensor in ("grad_scale", scale), ("grad_scale", scalers), ("found_inf", overflow):
            if tensor is not None:
                _check_scalar(name, tensor, device)
        if scalers is not None:
            scale = scalers if scale is None else scale * scalers

        plan = self._plan(params, grads, amsgrads)
        tables = plan.upload(grads, settings)
        if looks:
            overflow = (
                torch.zeros((), dtype=torch.float32, device=device) if overflow is None else overflow.clone()
            )
            find_overflow(tables, overflow, scale)
        factors = count_step(tables, overflow, scale)
        plan.update(tables, factors)
        torch.autograd.graph.increment_version(params)  # Autograd cannot see a write through an address.
        obstacle = next(filter(None, map(_why_not_invertible, self.param_groups)), None)
        used = list(map(weakref.ref, grads))  # Weak, so that zero_grad still frees them.
        self.overflowed, self._last_step = overflow, (factors, obstacle, used, _marks(params + grads))

    @torch.no_grad()
    def undo_step(self) -> None:
        """Take the last step back by inverting it, which keeps no old values and is exact only up to rounding.

        It needs the step's gradients, so call it before `zero_grad`. It remembers the step's settings and scale.
        After a step that was skipped it changes nothing. What it cannot invert, it refuses with a RuntimeError.
        """
        if self._last_step is None:
            raise RuntimeError("there is no step to undo: only the last one can be undone, and only once")
        (factors, obstacle, used, marks), (params, grads, settings, amsgrads) = (
            self._last_step,
            self._members(),
        )
        if _marks(params + grads) != marks or any(
            old() is not new for old, new in zip(used, grads, strict=True)
        ):
            obstacle = obstacle or "a gradient or a parameter has changed since"
        if not self.master_weights and any(param.dtype != torch.float32 for param in params):
            obstacle = (
                obstacle or "16-bit moments were rounded after they were used; pass master_weights=True"
            )
        if not obstacle and self._has_forgotten_parameters(factors):
            obstacle = "lr * weight_decay is 1, which forgets the old parameter"
        if obstacle:
            raise RuntimeError(f"the step cannot be undone: {obstacle}")
        plan = self._plan(params, grads, amsgrads)
        tables = plan.upload(grads, settings)
        if [table.tensors for table in tables] != [len(each) for each in factors]:
            raise RuntimeError("the step cannot be undone: the groups have changed since")
        slots = list(map(self._slot, params, grads, amsgrads))
        in_order = [slots[place] for rows in plan.rows.values() for place in rows]
        if torch.stack(list(map(has_lost_the_past, in_order, torch.cat(factors)))).any():
            raise RuntimeError(
                "the step cannot be undone: a gradient was not finite, or so much larger than those before it that "
                "the old moments were rounded away. Clip the gradients, or look at them before the step"
            )
        plan.update(tables, factors, undo=True)
        torch.autograd.graph.increment_version(params)
        self._last_step = None

    def _has_forgotten_parameters(self, factors: list[Tensor]) -> bool:
        """A rate may lie on the device, so this reads what the step multiplied the parameters by, and waits for it."""
        decays = any(group["decoupled_weight_decay"] and group["weight_decay"] for group in self.param_groups)
        return decays and any(((each[:, 0] != 0) & (each[:, 3].abs() < 1e-6)).any() for each in factors)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._last_step:  # On a GPU, zeroing them all at once leaves no mark on the gradients.
            self._last_step = None, "zero_grad has changed the gradients since", [], []
        super().zero_grad(set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state dicts, and those of `torch.optim.Adam` and `AdamW`."""
        saved: dict[Tensor, dict[str, Any]] = {}
        # Ours are the innermost hooks, so the user's have the first word on what is loaded, and the last.
        with (
            self.register_load_state_dict_pre_hook(
                lambda _, final: saved.update(self._checked_states(final))
            ),
            self.register_load_state_dict_post_hook(lambda _: self._take_unrounded(saved), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _checked_states(self, state_dict: dict[str, Any]) -> dict[Tensor, dict[str, Any]]:
        pairs = zip(state_dict["param_groups"], self.param_groups, strict=False)
        saved = {
            param: state_dict["state"][key]
            for theirs, ours in pairs
            for key, param in zip(theirs["params"], ours["params"], strict=False)
            if state_dict["state"].get(key)
        }
        for group in state_dict["param_groups"]:
            if missing := {"lr", "betas", "eps", "weight_decay"} - group.keys():
                raise ValueError(
                    f"state_dict must be Adam's, but a group has no {', '.join(sorted(missing))}"
                )
            _adam_numbers(group)
        for param, state in saved.items():
            if missing := {"step", *MOMENTS[:2]} - state.keys():
                raise ValueError(
                    f"state_dict must be Adam's, but a state has no {', '.join(sorted(missing))}"
                )
            for name in (*MOMENTS, "master"):
                if name in state and state[name].shape != param.shape:
                    raise ValueError(
                        f"state_dict must fit the parameters, but has {name} of shape {list(state[name].shape)} "
                        f"for one of shape {list(param.shape)}"
                    )
        return saved

    def _take_unrounded(self, saved: dict[Tensor, dict[str, Any]]) -> None:
        """The base class has rounded everything to the parameter's dtype."""
        for param, theirs in saved.items():
            state, has_master = self.state[param], self._has_master(param)
            state["step"] = torch.as_tensor(theirs["step"]).to(param.device, torch.float32, copy=True)
            state.pop("master", None)
            # An original that has been through torch.optim.Adam is rounded and stale. The next step makes a new one.
            keeps_master = has_master and "master" in theirs and theirs["master"].dtype == torch.float32
            for name in theirs.keys() & {*MOMENTS, *["master"] * keeps_master}:
                state[name] = torch.empty_like(param, dtype=torch.float32 if has_master else None).copy_(
                    theirs[name]
                )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "master_weights": self.master_weights,
            "skip_overflow": self.skip_overflow,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.overflowed = self._last_step = None
        self._kept_plan = {}
        for group in self.param_groups:
            group["fused"], group["foreach"] = True, None
            for name in "amsgrad", "maximize", "decoupled_weight_decay":
                group.setdefault(name, False)


class FusedAdamW(FusedAdam):
    """`torch.optim.AdamW`: the weight decay shrinks the parameters, and stays out of the moments."""

    def __init__(
        self, params: Any, lr: float | Tensor = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 1e-2, amsgrad: bool = False, *, maximize: bool = False, master_weights: bool = False,
        skip_overflow: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False,
        differentiable: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True,
            master_weights=master_weights, skip_overflow=skip_overflow, differentiable=differentiable,
        )  # fmt: skip

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
