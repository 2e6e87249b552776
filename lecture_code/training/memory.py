"""Refuses a model that cannot fit before it is built: a host that runs out of memory kills without a word."""

import contextlib
from collections.abc import Iterator

import torch

from lecture_code import hardware, machine
from lecture_code.distributed import group, place_tables
from lecture_code.models.dlrm import DLRMConfig

_ADVICE = "use smaller tables or layers, or a smaller batch size"


def weight_bytes(config: DLRMConfig) -> int:
    return 4 * (config.table_parameters + config.mlp_parameters)


def state_bytes(config: DLRMConfig) -> int:
    """The weights, and Adam's two averages of each: what a checkpoint holds."""
    return weight_bytes(config) * (3 if config.optimizer == "adam" else 1)


def training_bytes(config: DLRMConfig, batch_size: int, fused: bool = False) -> int:
    """An estimate of a step's peak: the state, the gradients, and each layer's output with its gradient."""
    gradients = config.mlp_parameters + (0 if config.sparse_gradients else config.table_parameters)
    vectors = 1 + len(config.cardinalities)
    outputs = sum(config.bottom_widths) + 2 * vectors * config.embedding_dim + sum(config.top_widths)
    if fused and config.interaction == "outer":  # In place of the products: a symmetric copy of their weight.
        outputs -= config.interaction_width
        gradients += config.interaction_width * config.top_widths[1]
    return state_bytes(config) + 4 * gradients + 2 * 4 * batch_size * outputs


def rank_bytes(config: DLRMConfig, batch_size: int, fused: bool, ranks: int, rank: int) -> int:
    """`training_bytes` for one of several ranks: its own tables, its share of the batch, and what it sends."""
    tables = place_tables(config.cardinalities, ranks)[rank]
    elsewhere = config.table_parameters - config.embedding_dim * sum(config.cardinalities[t] for t in tables)
    copies = (3 if config.optimizer == "adam" else 1) + (not config.sparse_gradients)
    sent = config.mlp_parameters + 2 * batch_size * len(tables) * config.embedding_dim
    return training_bytes(config, -(-batch_size // ranks), fused) + 4 * (sent - copies * elsewhere)


def _sharded_needs(
    config: DLRMConfig, batch_size: int, device: torch.device, collecting: bool, fused: bool
) -> dict[torch.device, int]:
    """The ranks of one machine have a GPU each, but one main memory between them."""
    (place, count), ranks = hardware.local_rank() or (0, 1), group.world_size()
    here = range(group.rank() - place, group.rank() - place + count)
    placement, row_bytes = place_tables(config.cardinalities, ranks), 4 * config.embedding_dim
    host = count * row_bytes * max(config.cardinalities)  # Each draws every table, one at a time.
    if collecting and 0 in here:  # An export holds the weights twice.
        host = max(host, state_bytes(config), 2 * weight_bytes(config))
    if device.type == "cpu":
        return {device: host + sum(rank_bytes(config, batch_size, fused, ranks, rank) for rank in here)}
    drawn = row_bytes * sum(config.cardinalities[table] for rank in here for table in placement[rank])
    return {
        device: rank_bytes(config, batch_size, fused, ranks, group.rank()),
        torch.device("cpu"): host + drawn,
    }


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return machine.free_bytes()


def check_fits(
    config: DLRMConfig, batch_size: int, device: torch.device, saving: bool, fused: bool = False
) -> None:
    needs = {device: training_bytes(config, batch_size, fused)}
    if group.is_joined():
        needs = _sharded_needs(config, batch_size, device, saving, fused)
    elif device.type != "cpu":  # The weights are drawn on the host, and a checkpoint passes through it.
        needs[torch.device("cpu")] = state_bytes(config) if saving else weight_bytes(config)
    for place, needed in needs.items():
        if needed > (free := free_bytes(place)):
            raise MemoryError(
                f"this model needs about {needed / 1e9:,.1f} GB of {'main' if place.type == 'cpu' else 'GPU'} "
                f"memory at batch size {batch_size:,}, and {free / 1e9:,.1f} GB is free; {_ADVICE}"
            )


@contextlib.contextmanager
def naming_exhaustion() -> Iterator[None]:
    """Turn torch's allocation failures into MemoryError. On the CPU they have no type of their own."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise MemoryError(f"training ran out of memory; {_ADVICE}") from error
        raise
