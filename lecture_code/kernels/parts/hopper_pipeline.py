"""The warp-specialised pipeline under the Hopper attention kernels, in Gluon. Lesson 20 builds it for a matmul.

There is one program for each SM, and it takes job after job. A job is a block of one head's rows, which stay in shared
memory while the other side's rows stream past. One producer warp starts every TMA copy. Each consumer is a warpgroup
that has 64 of the job's rows, and does all their arithmetic.

Tiles pass through rings of stages. Tile `t` of a ring's stream uses stage `t % stages`, for the `t // stages`-th time.
One thread arrives at an mbarrier for its whole warpgroup, so the warps meet first.
"""

from typing import TypeAlias

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.experimental.gluon.language.nvidia.hopper import tma as gluon_tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor

from lecture_code.kernels.support import next_power_of_2

Described: TypeAlias = gluon_tma.tensor_descriptor
Shared: TypeAlias = gl.shared_memory_descriptor
# Triton 3.6 has only the longer names.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(gluon_tma, "async_load", None) or gluon_tma.async_copy_global_to_shared
async_store = getattr(gluon_tma, "async_store", None) or gluon_tma.async_copy_shared_to_global


def runs_gluon(tensor: Tensor) -> bool:
    """Triton's interpreter does not."""
    return tensor.is_cuda


def describe_swizzled(rows: int, *tensors: Tensor) -> tuple[GluonDescriptor, ...]:
    """Tiles of one head's rows. TMA pads the head dimension with zeros, to 64 or 128."""
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
    block = [1, 1, rows, next_power_of_2(tensors[0].shape[3])]
    return tuple(GluonDescriptor.from_tensor(x, block, layout) for x in tensors)


# ---- Rings ----


@gluon.jit
def new_mbarriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    fence_async_shared()
    sync_warps()
    return barriers


@gluon.jit
def new_tiles(X: Described, COUNT: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(X.dtype, [COUNT, 1, 1, X.block_shape[2], X.block_shape[3]], X.layout)


@gluon.jit
def new_ring(X: Described, STAGES: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    """The stages, and for each the mbarriers that say when it is full and when it is empty."""
    return new_tiles(X, STAGES), new_mbarriers(STAGES, 1), new_mbarriers(STAGES, READERS)


@gluon.jit
def stage_of(ring: gl.tuple, t: gl.tensor) -> gl.tuple:
    """The stage of tile t, and the parity of its lap. Unsigned division is the quicker."""
    STAGES: gl.constexpr = ring[0].shape[0]
    t = gl.cast(t, gl.uint32)
    return gl.cast(t % STAGES, gl.int32), gl.cast(t // STAGES % 2, gl.int32)


@gluon.jit
def as_matrix_tile(tile: Shared) -> Shared:
    return tile.reshape([tile.shape[2], tile.shape[3]])


@gluon.jit
def fill(ring: gl.tuple, t: gl.tensor, X: Described, corner: gl.tuple, EXTRA_BYTES: gl.constexpr = 0) -> None:
    tiles, full, empty = ring
    stage, lap = stage_of(ring, t)
    mbarrier.wait(empty.index(stage), 1 - lap)  # A new mbarrier lets a wait for parity 1 through.
    mbarrier.expect(full.index(stage), X.block_type.nbytes + EXTRA_BYTES)
    async_load(X, corner, full.index(stage), tiles.index(stage))


@gluon.jit
def acquire(ring: gl.tuple, t: gl.tensor) -> Shared:
    """Tile t, once it has landed."""
    tiles, full, _ = ring
    stage, lap = stage_of(ring, t)
    mbarrier.wait(full.index(stage), lap)
    return as_matrix_tile(tiles.index(stage))


@gluon.jit
def release(ring: gl.tuple, t: gl.tensor) -> None:
    sync_warps()
    mbarrier.arrive(ring[2].index(stage_of(ring, t)[0]))


# ---- Jobs ----


@gluon.jit
def job_count(X: Described, CAUSAL: gl.constexpr) -> gl.tensor:
    """How many jobs this program has. They are dealt out in turn, and under a causal mask in pairs."""
    RUN: gl.constexpr = 2 if CAUSAL else 1
    jobs, lap = X.shape[0] * X.shape[1] * gl.cdiv(X.shape[2], 128), RUN * gl.num_programs(0)
    return jobs // lap * RUN + min(max(jobs % lap - RUN * gl.program_id(0), 0), RUN)


@gluon.jit
def find_job(X: Described, job: gl.tensor, CAUSAL: gl.constexpr) -> gl.tuple:
    """Its batch, its head and its first row. A causal pair has a block from each end, so all pairs are equally long."""
    RUN: gl.constexpr = 2 if CAUSAL else 1
    blocks = gl.cdiv(X.shape[2], 128)
    number = (job // RUN * gl.num_programs(0) + gl.program_id(0)) * RUN + job % RUN
    head, block = number // blocks, number % blocks
    if CAUSAL:
        block = block // 2 if block % 2 == 1 else blocks - 1 - block // 2
    return head // X.shape[1], head % X.shape[1], block * 128


@gluon.jit
def key_blocks(Q: Described, K: Described, first: gl.tensor, CAUSAL: gl.constexpr) -> gl.tensor:
    """How many blocks of keys a job sees, whose first query is `first`."""
    keys = min(first + 128 + K.shape[2] - Q.shape[2], K.shape[2]) if CAUSAL else K.shape[2]
    return gl.cdiv(keys, K.block_shape[2])


@gluon.jit
def stream_keys(
    kept: gl.tuple, K: Described, V: Described, kept_ring: gl.tuple, ring: gl.tuple,
    CAUSAL: gl.constexpr,
) -> None:  # fmt: skip
    """The producer of a kernel that keeps queries, and whatever else is in `kept`. The keys come last block first."""
    Q = kept[0]
    group, t = Q.shape[1] // K.shape[1], 0
    for job in range(job_count(Q, CAUSAL)):
        batch, head, first = find_job(Q, job, CAUSAL)
        for consumer in gl.static_range(2):
            for i in gl.static_range(len(kept)):
                corner = batch, head, first + 64 * consumer, 0
                fill(kept_ring, (job * 2 + consumer) * len(kept) + i, kept[i], corner)
        for block in range(key_blocks(Q, K, first, CAUSAL) - 1, -1, -1):
            fill(ring, t, K, (batch, head // group, block * K.block_shape[2], 0))
            fill(ring, t + 1, V, (batch, head // group, block * K.block_shape[2], 0))
            t += 2


# ---- What the consumers share ----


@gluon.jit
def wgmma_zeros(COLS: gl.constexpr) -> gl.tensor:
    return gl.zeros([64, COLS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLS, 16]))


@gluon.jit
def rows_of(tile: gl.tensor) -> gl.tensor:
    return gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))


@gluon.jit
def is_left_of(tile: gl.tensor, limit: gl.tensor) -> gl.tensor:
    """Whether each element's column is below `limit`.

    Bits 1 and 2 of a column depend on the lane. Without them it is a constant, and so needs no register.
    """
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    return column & ~6 < limit - (column & 6)


@gluon.jit
def as_left_operand(tile: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """One wgmma's result lies in the registers just as the next one wants its left operand, so nothing moves."""
    return gl.convert_layout(tile.to(DTYPE), gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def hide_later_keys(
    tile: gl.tensor, Q: Described, K: Described, first: gl.tensor, start: gl.tensor,
    FILL: gl.constexpr, CAUSAL: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """The tile of the queries from `first` and the keys from `start`. Only one on the diagonal or at the edge pays."""
    keys = K.shape[2]
    fewest = min(first + 1 + keys - Q.shape[2], keys) if CAUSAL else keys
    if start + tile.shape[1] > fewest:
        seen = gl.minimum(fewest + rows_of(tile), keys)[:, None] if CAUSAL else keys
        tile = gl.where(is_left_of(tile, seen - start), tile, FILL)
    return tile


@gluon.jit
def store_staged(X: Described, corner: gl.tuple, staging: Shared, values: gl.tensor) -> None:
    """Start to store `values` by way of shared memory. TMA leaves out what lies past the tensor's edges."""
    gluon_tma.store_wait(0)  # The last store has left `staging`.
    sync_warps()
    as_matrix_tile(staging).store(values.to(X.dtype))
    fence_async_shared()
    sync_warps()
    async_store(X, corner, staging)
