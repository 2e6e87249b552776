"""A whole training step on the course's kernels, replayed as a CUDA graph on a GPU."""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import SGD, Optimizer

from lecture_code.kernels import FusedAdam, FusedAdamW
from lecture_code.kernels.parts.dispatch import is_plain, is_traced
from lecture_code.kernels.support import check_shape, check_tensors
from lecture_code.models.dlrm import DLRM
from lecture_code.models.dlrm.fused import FusedDLRM, fused_forward
from lecture_code.models.dlrm.schedule import Schedule, is_as_built
from lecture_code.models.stock import is_stock
from lecture_code.training.rates import DeviceRates
from lecture_code.training.watch import Watch

MAX_STEPS_AT_ONCE = 256
_WARM_UP_CALLS = 3  # Compiling kernels and making the optimiser's state cannot be captured.


class FusedStep:
    """`step(dense, sparse, labels)` trains `model` on one batch of any size, and returns the loss.

    Activations are in `dtype`; parameters and their gradients stay in float32. Under plain SGD, a `dot` model's
    tables are updated in place and get no gradient. Nor do its hidden layers' weights, up to a batch of 512.

    A graph is captured once the batch size has stood for three calls. A scheduler may change the learning rate at any
    time. If other settings keep changing, the optimiser's step moves out of the graph. Hooks, modules of your own and
    optimisers that keep count on the host would be left out of a replay. With any of those, a step is autograd over the
    fused layers, or has no graph. Each call notices such a change, and a move or a loaded state.
    """

    def __init__(
        self, model: DLRM, optimizer: Optimizer, *, dtype: torch.dtype = torch.bfloat16, graph: bool = True
    ) -> None:
        if dtype not in (torch.bfloat16, torch.float32):
            raise ValueError(f"dtype must be bfloat16 or float32, since the loss is not scaled; got {dtype}")
        self.model, self.optimizer, self.dtype, self._wants_graph = model, optimizer, dtype, graph
        self._plan()

    def _plan(self) -> None:
        """Choose how to take a step, from the model and the optimiser as they are now."""
        model, optimizer = self.model, self.optimizer
        groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
        for name, parameter in model.named_parameters():
            if parameter.dtype != torch.float32 or not parameter.requires_grad or parameter not in groups:
                raise ValueError(
                    f"{name} must be float32, unfrozen and in the optimiser; to train otherwise, use FusedDLRM"
                )
        watch, self._table = Watch(model, optimizer), model.embeddings.weight
        self._table_group = groups[self._table]
        has_own_forward = not (is_stock(model, DLRM) or is_stock(model, FusedDLRM))
        self._forward: Callable[..., Tensor] = (
            model if has_own_forward else functools.partial(fused_forward, model)
        )
        is_usual = is_as_built(model) and not (has_own_forward or watch.has_hooks())
        self._schedule = (
            Schedule(model, self.dtype) if is_usual and model.config.interaction == "dot" else None
        )
        # Applying a sparse gradient waits for the GPU, which a graph cannot do.
        self._graphing = (
            self._wants_graph and self._table.is_cuda and is_usual
            and bool(self._schedule or not model.embeddings.sparse_gradients) and _can_replay(optimizer)
        )  # fmt: skip
        self._watch, self._rates = watch, DeviceRates(optimizer, self._table.device)
        self._last_frozen, self._changes, self._optimizer_is_outside = self._rates.frozen_settings(), 0, False
        self._forget_graph()

    def _forget_graph(self) -> None:
        self._graph: torch.cuda.CUDAGraph | None = None
        self._captured_for: object = None
        self._last_settings: object = None
        self._repeats = 0

    def __call__(self, dense: Tensor, sparse: Tensor, labels: Tensor) -> Tensor:
        self._check(dense, sparse, labels)
        return self._run((dense, sparse, labels), None)

    def several(self, dense: Tensor, sparse: Tensor, labels: Tensor, batch_size: int) -> Tensor:
        """A step on each `batch_size` rows in turn, and their losses. The last batch may be shorter.

        One graph holds all the steps, so the host's work is that of one. It pays when a step lasts about 100 µs.
        """
        self._check(dense, sparse, labels)
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        if len(dense) > MAX_STEPS_AT_ONCE * batch_size:
            raise ValueError(
                f"dense must hold at most {MAX_STEPS_AT_ONCE} batches of {batch_size}, got {len(dense):,} rows"
            )
        return self._run((dense, sparse, labels), batch_size)

    def _run(self, rows: Sequence[Tensor], batch_size: int | None) -> Tensor:
        if not self._graphing:
            return self._steps(rows, batch_size).clone()
        settings = batch_size, self._settings(*rows)
        if self._optimizer_is_outside and batch_size is not None:
            batches = zip(*(tensor.split(batch_size) for tensor in rows), strict=True)
            return torch.stack([self._run(batch, None) for batch in batches])
        if self._graph is not None and self._watch.state_addresses() != self._state_addresses:
            self._forget_graph()
        self._repeats = self._repeats + 1 if settings == self._last_settings else 0
        self._last_settings = settings
        self._rates.upload()
        if (
            settings != self._captured_for and self._repeats < _WARM_UP_CALLS
        ):  # Such as an epoch's short last batch.
            with torch.cuda.device(self._table.device):
                loss = self._steps(_copies(*rows), batch_size)
        else:
            if settings != self._captured_for:
                with torch.cuda.device(self._table.device):  # A replay finds its device by itself.
                    self._capture(rows, batch_size)
                self._captured_for = settings
            loss = self._replay(rows)
        if self._optimizer_is_outside:
            self._update()
        return loss.clone()

    def _replay(self, rows: Sequence[Tensor]) -> Tensor:
        for slot, tensor in zip(self._slots, rows, strict=True):
            slot.copy_(tensor)
        assert self._graph is not None
        self._graph.replay()
        if self._optimizer_is_outside:  # `zero_grad`, or a short batch, may have put others in their place.
            for parameter, grad in self._grads:
                parameter.grad = grad
        return self._loss

    def _check(self, dense: Tensor, sparse: Tensor, labels: Tensor) -> None:
        if self._watch.has_changed():
            self._plan()
        check_tensors(model=self._table, dense=dense, labels=labels)
        self.model.check_batch(dense, sparse)
        check_shape("labels", labels, dense.shape[:1])
        if sparse.device != dense.device:
            raise ValueError(f"sparse must be on {dense.device} like dense, got {sparse.device}")
        if not dense.shape[0]:
            raise ValueError("dense must have at least one row, since the loss is a mean")
        if (self._schedule or self._graphing) and (
            dense.requires_grad or labels.requires_grad or is_traced()
        ):
            raise ValueError(
                "this step gives its inputs no gradient, and cannot be traced; use FusedDLRM for that"
            )

    def _settings(self, dense: Tensor, _sparse: Tensor, labels: Tensor) -> object:
        """All that a graph would freeze. A learning rate that is a tensor is read at each replay."""
        for group in self.optimizer.param_groups:
            rate, stays_on_device = group["lr"], group.get("fused") or group.get("capturable")
            if isinstance(rate, Tensor) and not (rate.is_cuda and stays_on_device):
                raise ValueError(
                    "lr must be a number in a graph, or a tensor on the GPU for a fused optimiser"
                )
        frozen, before = self._rates.frozen_settings(), self._last_frozen
        self._last_frozen, self._changes = frozen, self._changes + 1 if frozen != before else 0
        self._optimizer_is_outside |= self._changes >= 2  # As when OneCycleLR moves the momentum too.
        in_kernels = self._is_plain_sgd()
        return dense.shape, dense.dtype, labels.dtype, in_kernels, self._optimizer_is_outside or frozen

    def _capture(self, rows: Sequence[Tensor], batch_size: int | None) -> None:
        """A capture only notes the launches, so it trains nothing."""
        self._graph = self._captured_for = None
        self.model.zero_grad()
        self._slots, graph = _copies(*rows), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # Other threads are reading ahead.
            self._loss = self._steps(self._slots, batch_size)
        self._graph, self._state_addresses = graph, self._watch.state_addresses()
        self._grads = [(parameter, parameter.grad) for parameter in self.model.parameters()]

    def _steps(self, rows: Sequence[Tensor], batch_size: int | None) -> Tensor:
        if batch_size is None:
            return self._step(*rows)
        batches = zip(*(tensor.split(batch_size) for tensor in rows), strict=True)
        return torch.stack(
            [self._step(*batch).clone() for batch in batches]
        )  # A step overwrites the last loss.

    @torch.enable_grad()
    def _step(self, dense: Tensor, sparse: Tensor, labels: Tensor) -> Tensor:
        cast = not self._schedule and self.dtype != torch.float32  # The schedule does its own casting.
        with torch.autocast(dense.device.type, torch.bfloat16, enabled=cast, cache_enabled=False):
            if self._schedule:
                if not (is_plain(dense) and is_plain(labels)):
                    raise TypeError(
                        "dense and labels must be plain tensors, and not fake ones or negated views"
                    )
                rate, alike = self._rate_for_kernels(), len(self.optimizer.param_groups) == 1
                loss = self._schedule.run(dense, sparse, labels, rate, rate if alike else None)
            else:
                self.model.zero_grad()
                logits = self._forward(dense.float(), sparse)
                loss = F.binary_cross_entropy_with_logits(logits.float(), labels.float())
        if loss.requires_grad:
            loss.backward()
        if not self._graphing:
            self._update()
        elif not self._optimizer_is_outside:
            with self._rates.lent():
                self._update()
        return loss.detach()

    def _update(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            self.optimizer.step()

    def _is_plain_sgd(self) -> bool:
        """Whether the tables' update is nothing more than `-= rate * gradient`."""
        group = self._table_group
        return type(self.optimizer) is SGD and not (
            group["momentum"] or group["weight_decay"] or group["maximize"] or isinstance(group["lr"], Tensor)
        )

    def _rate_for_kernels(self) -> float | Tensor | None:
        if not self._is_plain_sgd():
            return None
        return self._rates.of(self._table_group) if self._graphing else self._table_group["lr"]


def _can_replay(optimizer: Optimizer) -> bool:
    """Whether all that changes from one of its steps to the next lies on the GPU. Of a subclass we cannot know."""
    if type(optimizer) in (SGD, FusedAdam, FusedAdamW):
        return True
    if not (type(optimizer).__module__.startswith("torch.optim.") and "capturable" in optimizer.defaults):
        return False
    if not all(group["capturable"] for group in optimizer.param_groups):
        raise ValueError("optimizer must be made with capturable=True to run in a graph; or pass graph=False")
    return True


def _copies(*batch: Tensor) -> list[Tensor]:
    """Triton compiles for a tensor's strides and alignment, so the warm-up must see what the capture will."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in batch]
