"""A training step of DLRM: forward, backward and the update of every parameter."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lecture_code import hardware
from lecture_code.benchmarks.steps import COMPILE_OPTIONS, Batch, Contender, StepCase, package_files
from lecture_code.models.dlrm import DLRM, DLRMConfig
from lecture_code.training.fused import FusedStep
from lecture_code.training.stepping import make_optimizer

Options = dict[str, Any] | None  # for torch.compile; None means eager
SOURCES = package_files(
    "benchmarks/dlrm_steps.py", "training/fused.py", "training/rates.py", "models/dlrm/[efs]*.py",
    "kernels/parts/mlp_step.py", "kernels/linear.py", "kernels/embedding_interaction.py", "kernels/outer_linear.py",
)  # fmt: skip


def draw_batches(config: DLRMConfig, rows: int, count: int = 8) -> list[Batch]:
    """The ids are log-uniform, so that hot rows collide as they do in a real log."""
    generator, sizes = torch.Generator().manual_seed(0), torch.tensor(config.cardinalities)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(rows, *shape, generator=generator, dtype=torch.float64)

    def batch() -> Batch:
        dense, sparse = (1000 ** uniform(config.dense_features)).floor(), sizes ** uniform(len(sizes))
        return tuple(
            t.to(hardware.device()) for t in (dense.float(), sparse.long(), (uniform() < 0.25).float())
        )

    return [batch() for _ in range(count)]


def _model(config: DLRMConfig) -> DLRM:
    torch.manual_seed(0)
    with hardware.device():
        return DLRM(config)


def _loss_function(model: DLRM, half: bool) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    def loss_of(dense: Tensor, embedded: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(dense.device.type, torch.bfloat16, enabled=half, cache_enabled=False):
            logits = model.top(model.interaction(model.bottom(dense), embedded)).squeeze(1)
        return F.binary_cross_entropy_with_logits(logits.float(), labels)

    return loss_of


def _compiled(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    return function if options is None else torch.compile(function, dynamic=False, options=options)


def _contender(model: DLRM, step: Callable[..., object], capture: bool) -> Contender:
    def probe(dense: Tensor, sparse: Tensor, labels: Tensor) -> Mapping[str, Tensor]:
        def read() -> dict[str, Tensor]:
            mlps = {
                name: torch.cat([p.detach().flatten()[:100_000] for p in getattr(model, name).parameters()])
                for name in ("bottom", "top")
            }
            # In a huge batch the peers round away much of a small table's update, so the largest table is compared.
            largest = int(model.embeddings.cardinalities.argmax())
            return mlps | {"table": model.embeddings(sparse).detach()[:, largest]}

        before = read()
        step(dense, sparse, labels)
        return {f"{name} update": after - before[name] for name, after in read().items()}

    return Contender(step, probe, capture)


def usual(config: DLRMConfig, options: Options) -> Contender:
    """26 `nn.Embedding(sparse=True)` with `optim.SGD`. A sparse gradient can be neither compiled nor captured."""
    model = _model(config)
    pieces = model.embeddings.weight.detach().split(list(config.cardinalities))
    tables = nn.ModuleList(nn.Embedding.from_pretrained(piece, freeze=False, sparse=True) for piece in pieces)
    parameters = [*model.bottom.parameters(), *model.top.parameters(), *tables.parameters()]
    optimizer = torch.optim.SGD(parameters, config.learning_rate)
    loss_of = _compiled(_loss_function(model, half=True), options)

    def step(dense: Tensor, sparse: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        rows = (sparse + 1) % model.embeddings.cardinalities
        loss_of(
            dense, torch.stack([table(rows[:, i]) for i, table in enumerate(tables)], 1), labels
        ).backward()
        optimizer.step()

    return _contender(model, step, capture=False)


def expert(config: DLRMConfig, options: Options) -> Contender:
    """One flat table updated by `index_add_`, the rest under `torch.compile`, and all of it graphed."""
    model = _model(config)
    table = model.embeddings.weight.detach()
    optimizer = torch.optim.SGD([*model.bottom.parameters(), *model.top.parameters()], config.learning_rate)

    def look_up(sparse: Tensor) -> tuple[Tensor, Tensor]:
        rows = model.embeddings.rows(sparse)
        return rows.flatten(), F.embedding(rows, table)

    gather, loss_of = _compiled(look_up, options), _compiled(_loss_function(model, half=True), options)

    def step(dense: Tensor, sparse: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        rows, embedded = gather(sparse)
        loss_of(dense, embedded.requires_grad_(), labels).backward()
        table.index_add_(0, rows, embedded.grad.flatten(0, 1), alpha=-config.learning_rate)
        optimizer.step()

    return _contender(model, step, capture=True)


def plain(config: DLRMConfig, options: Options, half: bool) -> Contender:
    """The eager model with dense gradients and the config's optimiser, graphed."""
    model = _model(config)
    optimizer, from_vectors = make_optimizer(model, hardware.has_gpu()), _loss_function(model, half)
    loss_of = _compiled(
        lambda dense, sparse, labels: from_vectors(dense, model.embeddings(sparse), labels), options
    )

    def step(*batch: Tensor) -> None:
        optimizer.zero_grad()
        loss_of(*batch).backward()
        optimizer.step()

    return _contender(model, step, capture=True)


def fused(config: DLRMConfig, scheduled: bool = False) -> Contender:
    model = _model(config)
    step = FusedStep(model, make_optimizer(model, hardware.has_gpu()))
    if not scheduled:
        return _contender(model, step, capture=False)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(step.optimizer, gamma=0.9999)

    def scheduled_step(*batch: Tensor) -> None:
        step(*batch)
        scheduler.step()

    return _contender(model, scheduled_step, capture=False)


def dot_case(config: DLRMConfig, rows: int) -> StepCase:
    return StepCase(
        name=f"dlrm_{rows}",
        group="dlrm",
        title=f"DLRM SGD step, batch {rows}",
        draw=partial(draw_batches, config, rows),
        peers={
            "eager": partial(usual, config, None),
            "torch.compile": partial(usual, config, {}),
            "expert": partial(expert, config, {}),
            "expert, padded": partial(expert, config, COMPILE_OPTIONS["compile, padded"]),
            "max-autotune": partial(expert, config, COMPILE_OPTIONS["max-autotune"]),
        },
        ours=partial(fused, config),
        tolerance=0.2,  # In bfloat16, rounding switches some ReLUs.
        sources=SOURCES,
        timer="wall",
    )


def outer_case(config: DLRMConfig, half: bool) -> StepCase:
    modes: dict[str, Options] = {"eager": None, **COMPILE_OPTIONS}
    return StepCase(
        name="dlrm_outer" if half else "dlrm_outer_float32",
        group="dlrm_outer_product",
        title=f"outer DLRM Adam step, batch {config.batch_size}"
        + ("" if half else "; peers in float32, ours not"),
        draw=partial(draw_batches, config, config.batch_size),
        peers={name: partial(plain, config, options, half) for name, options in modes.items()},
        ours=partial(fused, config),
        tolerance=0.5,  # Adam's first update is a gradient's sign, and this lets one sign in 16 differ.
        sources=SOURCES,
        timer="wall",
    )
