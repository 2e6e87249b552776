"""Names what went wrong in a trial, from its trace and its values. The source text plays no part."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lecture_code.exercises.cases import Case
from lecture_code.exercises.report import UNFUSED, Fault
from lecture_code.exercises.trial import Trial
from lecture_code.lab.tracing.addresses import addresses_of
from lecture_code.lab.tracing.traffic import READS, WRITES, memory_of

# These only move numbers. They count against the budget, but do none of the task's arithmetic.
_MOVES = {
    "clone", "_to_copy", "copy_", "fill_", "zero_", "cat", "stack", "repeat", "constant_pad_nd", "scalar_tensor",
    "zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full",
}  # fmt: skip
Passes = Callable[[Case, bool], bool]  # Tries the answer on another case, strictly or not.


def diagnose(trial: Trial, passes: Passes) -> None:
    """Raise a Fault unless the answer is right on this case."""
    _check_who_worked(trial)
    _check_inputs(trial)
    _check_form(trial)
    for race in (race for launch in trial.traffic.launches for race in launch.races):
        raise Fault(race.verdict, race.message)
    for name in trial.eager:
        if (wrong := trial.wrong(name)).any():
            raise _explain(trial, name, wrong, passes)


def check_habits(trial: Trial) -> None:
    """Raise a Fault for what gave right values here, but would not on a GPU or on longer sums."""
    for launch in trial.traffic.launches:
        if trial.task.sums_in_float32 and "half sum" in launch.events:
            raise Fault(
                "half-precision accumulation",
                f"{launch.name} adds in 16 bits, which round at every step and overflow early. These values got "
                "away with it. Convert to float32 before any `tl.sum`, and keep every accumulator in float32.",
            )
        for memory, touches in launch.touches.items() if launch.restored is not None else ():
            rewrites = np.isin(touches.accesses(*WRITES)[0], touches.accesses(*READS)[0]).any()
            if rewrites and memory not in (launch.restored or ()):
                raise Fault(
                    "autotuning repeats an update",
                    f"On a GPU, the autotuner runs {launch.name} many times, and each run updates {touches.name} "
                    "again. Name that argument in `reset_to_zero=` or `restore_value=`.",
                )


def _check_who_worked(trial: Trial) -> None:
    task, launches = trial.task, trial.traffic.launches
    for launch in launches:
        if launch.module.startswith("lecture_code."):
            raise Fault("the package did the work", f"{launch.name} is the course's own kernel. Write yours.")
    if trial.traffic.host_reads:
        raise Fault(
            "waits for the GPU" if task.language == "PyTorch" else "PyTorch did the work",
            f"It brings a tensor's values to the host, with {trial.traffic.host_reads[0]}(). "
            "The work has to stay on the device.",
        )
    if task.language == "PyTorch":
        return
    if other := {launch.language for launch in launches} - {"PyTorch", task.language}:
        raise Fault("wrong language", f"This task asks for {task.language}, and that is {other.pop()}.")
    allowed = {*_MOVES, *task.torch_may}
    arithmetic = [each.name for each in launches if each.language == "PyTorch" and each.name not in allowed]
    if arithmetic:
        raise Fault(
            "PyTorch did the work",
            f"PyTorch ran {', '.join(dict.fromkeys(arithmetic))}. The arithmetic belongs in your kernel; "
            "the launcher may only allocate, and take views.",
        )
    if not any(launch.language == task.language for launch in launches):
        raise Fault("no kernel ran", f"The function returned without launching a {task.language} kernel.")


def _check_inputs(trial: Trial) -> None:
    for name, before in list(trial.originals.items())[trial.task.in_place :]:
        if not isinstance(before, Tensor):
            continue
        after = trial.arguments[name].detach()
        if after.shape != before.shape:
            raise Fault(
                "changed input",
                f"The call changed the shape of {name} to {list(after.shape)}. A method whose name ends in `_` "
                "changes the caller's tensor.",
            )
        if (changed := (after != before) & ~(after.isnan() & before.isnan())).any():
            raise Fault(
                "changed input",
                f"The call changed {name}, first at {changed.nonzero()[0].tolist()}. The caller may need it again, "
                "and so may autograd. Store into a tensor of your own.",
            )


def _check_form(trial: Trial) -> None:
    if list(trial.outputs) != list(trial.eager):
        wanted = (
            "one tensor" if len(trial.eager) == 1 or trial.task.gradients else f"{len(trial.eager)} tensors"
        )
        raise Fault("wrong form", f"The function must return {wanted}.")
    for name, eager in trial.eager.items():
        if not isinstance(actual := trial.outputs[name], Tensor):
            raise Fault(
                "wrong form", f"{name} is {type(actual).__name__}, and not a tensor. Is a `return` missing?"
            )
        for quality in "shape", "dtype":
            if (found := getattr(actual, quality)) != (expected := getattr(eager, quality)):
                raise Fault("wrong form", f"The {quality} of {name} is {found}, and should be {expected}.")


def _touched(trial: Trial, tensor: Tensor, kinds: tuple[str, ...]) -> Tensor:
    """Which of a tensor's elements some launch accessed in one of these ways."""
    found = np.zeros(tensor.shape, bool)
    for launch in trial.traffic.launches:
        if touches := launch.touches.get(memory_of(tensor)):
            found |= np.isin(addresses_of(tensor), touches.accesses(*kinds)[0])
            found |= bool(touches.counted[kinds[0]])  # An operator of PyTorch's is taken to touch them all.
    return torch.from_numpy(found)


def _is_near(actual: Tensor, exact: Tensor, wrong: Tensor, share: float) -> bool:
    """Whether the error is below this share of the largest output."""
    actual, exact = actual.double(), exact.double()
    return bool((actual - exact)[wrong].abs().max() < share * exact.abs().max())


def _explain(trial: Trial, name: str, wrong: Tensor, passes: Passes) -> Fault:
    task, case, actual, exact = trial.task, trial.case, trial.outputs[name].detach(), trial.exact[name]
    where = tuple(wrong.nonzero()[0].tolist())
    seen = (
        f"At {list(where)}, {name} is {actual[where].item():.6g} and should be {exact[where].item():.6g} "
        f"({int(wrong.sum()):,} of {wrong.numel():,} wrong)."
    )
    if case.edge:
        seen = f"It is right on ordinary values, but not with {case.edge.words}. {seen}"
    if exact[wrong].isnan().all():
        return Fault(
            "NaN swallowed",
            f"{seen} `tl.maximum` and `fmaxf` prefer any number to a NaN, and every comparison with one is false. "
            "Let a NaN through, as `z < 0 ? 0 : z` does: hiding it hides a training run that has diverged.",
        )
    if task.language == "PyTorch":
        return Fault("wrong values", f"{seen} {case.edge.advice}".strip() if case.edge else seen)
    events = {event for launch in trial.traffic.launches for event in launch.events}
    finite = bool(actual[wrong].isfinite().all())

    if case.gradient_layout != "contiguous":
        return Fault(
            "ignored strides",
            f"Autograd may send a gradient of any strides: that of a `.sum()` is one number, broadcast. Call "
            f"`.contiguous()` on it, which is free where it is so already. {seen}",
        )
    if case.strided:
        return Fault(
            "ignored strides",
            f"It is right for contiguous tensors, and wrong for these. Element [i, j] lies at "
            f"i * stride(0) + j * stride(1), and each tensor has strides of its own. So has the result: "
            f"`empty_like` keeps a transposed layout. {seen}",
        )
    if not task.in_place and (missed := wrong & ~_touched(trial, actual, WRITES)).any():
        return Fault(
            "output never written",
            f"No program stores to {name} at {missed.nonzero()[0].tolist()} ({int(missed.sum()):,} of "
            f"{wrong.numel():,} elements). Does the grid round up, and do the offsets and the mask reach the end?",
        )
    if not finite and "exp overflow" in events:
        return Fault(
            "overflow in exp",
            f"An exp overflowed: in float32 that takes an argument of only 89. Rearrange the formula so that "
            f"the argument is never positive, for instance by taking off a maximum. {seen}",
        )
    if (
        not finite
        and not case.edge
        and not _touched(trial, actual, ("store",))[wrong].any()
        and not task.in_place
    ):
        return Fault(
            "output not zeroed", f"Atomics add to what is there, and `empty` leaves anything there. {seen}"
        )
    if "masked load" in events and not finite and passes(case, False):
        return Fault(
            "padding leaks",
            f"A masked load without `other=` leaves its spare lanes undefined, and they reach the result. {seen}",
        )
    if (
        "half sum" in events
        and (actual[wrong].isinf().any() or _is_near(actual, exact, wrong, 0.25))  # overflow, or rounding
        and passes(replace(case, dtype=torch.float32), True)
    ):
        return Fault(
            "half-precision accumulation",
            f"It is right in float32, but here it adds in 16 bits, which round at every step and overflow early. "
            f"Convert to float32 right after loading. {seen}",
        )
    if "dot" in events and actual.dtype == torch.float32 and _is_near(actual, exact, wrong, 0.01):
        seen += ' `tl.dot` rounds float32 operands to TF32, unless it is given `input_precision="ieee"`.'
    if case.edge:
        return Fault("wrong values", f"{seen} {case.edge.advice}".strip())
    gathered = any(isinstance(t, Tensor) and not t.is_floating_point() for t in trial.arguments.values())
    for argument, tensor in trial.arguments.items():
        if isinstance(tensor, Tensor) and not gathered and (unread := ~_touched(trial, tensor, READS)).any():
            return Fault(
                "input never read",
                f"No program loads {argument}{unread.nonzero()[0].tolist()}. Is an offset wrong, "
                f"or a block shorter than the data? {seen}",
            )
    if (
        "masked load" in events
        and task.whole_tiles
        and not _is_near(actual, exact, wrong, 0.002)  # A slight error may just not show at another size.
        and passes(replace(case, size=task.whole_tiles), True)
    ):
        return Fault(
            "padding leaks",
            f"It is right when the tensors fill whole tiles, and wrong when lanes are masked. Spare lanes must be "
            f"neutral where they are reduced (0 in a sum, -inf in a maximum), and must not be counted. {seen}",
        )
    for launch in trial.traffic.launches:
        for touches in launch.touches.values():
            if any(kind == "store" and len(np.unique(at)) < len(at) for kind, at, _, _ in touches.chunks):
                return Fault(
                    "two lanes store to one element",
                    f"One store to {touches.name} names an element twice, and only one of the values stays. {seen}",
                )
    if any(launch.shared is not None and len(launch.shared) for launch in trial.traffic.launches):
        seen += (
            " Threads that pass values through shared memory need __syncthreads() between the steps, or "
            "__syncwarp() if they are in one warp."
        )
    return Fault("wrong values", seen)


def check_budget(trial: Trial, with_bytes: bool) -> None:
    task, traffic, least = trial.task, trial.traffic, trial.least_bytes
    if len(traffic.launches) > task.launches:
        names = [launch.name for launch in traffic.launches]
        listed = ", ".join(names[:8]) + ", ..." * (len(names) > 8)
        raise Fault(
            UNFUSED,
            f"The values are right, but it makes {len(names):,} launches where the budget is {task.launches}: "
            f"{listed}."
            + " A fill is a launch, and `torch.empty` is none."
            * any("zeros" in name for name in names),
        )
    if with_bytes and task.traffic and (moved := traffic.moved(distinct=True)) > task.traffic * least:
        raise Fault(
            UNFUSED,
            f"The values are right, but {moved:,} bytes travel where the budget is {int(task.traffic * least):,}. "
            f"Keep what lies between the steps in registers. `lab.watch` shows where the bytes go.",
        )
    if with_bytes and task.requests and (moved := traffic.moved()) > task.requests * least:
        raise Fault(
            UNFUSED,
            f"The values are right, but its loads and stores ask for {moved:,} bytes where the budget is "
            f"{int(task.requests * least):,}. Use what you have loaded more than once. `lab.watch` shows the count.",
        )
