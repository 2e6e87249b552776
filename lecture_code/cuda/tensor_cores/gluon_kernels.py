"""c = a @ b on a Hopper card, in Gluon. The ladder goes on from `csrc/matmul_tensor_cores.cu`, one idea a rung:

5. `tma_kernel`          TMA copies whole tiles, and an mbarrier says when they have landed
6. `wgmma_kernel`        four warps multiply at once, straight from shared memory and without waiting
7. `specialized_kernel`  one warp only loads, and the others only multiply
8. the same, with one program for each SM, so that a tile's store overlaps the next tile's loads

`a`, `b` and `c` are tensor descriptors, which know the tiles' shapes. TMA loads zeros beyond a matrix's edges, and
stores nothing there. Turn `t` of a program's loops uses stage `t % STAGES` of the ring, for the `t // STAGES`-th time.

One thread starts a copy, or arrives at an mbarrier, for all the warps of its partition. Triton's releases differ in
where they make the other warps catch up first, so every `sync_warps()` that is needed is written out.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    mma_v2,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

Matrix: TypeAlias = tma.tensor_descriptor
Shared: TypeAlias = gl.shared_memory_descriptor
# Triton 3.6 has only the longer names.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

# ---- What the rungs share ----


@gluon.jit
def tile_count(a: Matrix, b: Matrix) -> gl.tensor:
    return gl.cdiv(a.shape[0], a.block_shape[0]) * gl.cdiv(b.shape[1], b.block_shape[1])


@gluon.jit
def tile_corner(a: Matrix, b: Matrix, tile: gl.tensor, GROUP_M: gl.constexpr) -> gl.tuple:
    """Grouped ordering: the tiles go down GROUP_M rows before they go across, so neighbours share their loads in L2."""
    in_group = GROUP_M * gl.cdiv(b.shape[1], b.block_shape[1])
    first = tile // in_group * GROUP_M
    height = min(gl.cdiv(a.shape[0], a.block_shape[0]) - first, GROUP_M)
    place = tile % in_group
    return (first + place % height) * a.block_shape[0], place // height * b.block_shape[1]


@gluon.jit
def new_mbarriers(STAGES: gl.constexpr) -> Shared:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=1)
    fence_async_shared()
    sync_warps()
    return barriers


@gluon.jit
def new_ring(a: Matrix, b: Matrix, STAGES: gl.constexpr) -> gl.tuple:
    """For each stage: a tile of a, a tile of b, and the mbarrier that says when they are full."""
    a_tiles = gl.allocate_shared_memory(a.dtype, [STAGES, a.block_shape[0], a.block_shape[1]], a.layout)
    b_tiles = gl.allocate_shared_memory(b.dtype, [STAGES, b.block_shape[0], b.block_shape[1]], b.layout)
    return a_tiles, b_tiles, new_mbarriers(STAGES)


@gluon.jit
def fetch(
    a: Matrix, b: Matrix, ring: gl.tuple, stage: gl.tensor, top: gl.tensor, left: gl.tensor, start: gl.tensor
) -> None:
    """Start to fill a stage with the tiles at `start` along k, unless that is past the end."""
    a_tiles, b_tiles, full = ring
    wanted = start < a.shape[1]
    mbarrier.expect(full.index(stage), a.block_type.nbytes + b.block_type.nbytes, pred=wanted)
    async_load(a, [top, start], full.index(stage), a_tiles.index(stage), pred=wanted)
    async_load(b, [start, left], full.index(stage), b_tiles.index(stage), pred=wanted)


@gluon.jit
def store(c: Matrix, c_tile: Shared, values: gl.tensor, top: gl.tensor, left: gl.tensor) -> None:
    """Start to store `values` by way of shared memory."""
    tma.store_wait(0)  # The last store has left c_tile.
    sync_warps()
    c_tile.store(values)
    fence_async_shared()  # Or TMA might not see what the threads wrote.
    sync_warps()
    async_store(c, [top, left], c_tile)


@gluon.jit
def finish(c: Matrix, acc: gl.tensor, full: Shared, top: gl.tensor, left: gl.tensor) -> None:
    """Store a program's only tile. The ring is done with, so the compiler can use its memory."""
    store(c, gl.allocate_shared_memory(c.dtype, c.block_shape, c.layout), acc.to(c.dtype), top, left)
    tma.store_wait(0)
    STAGES: gl.constexpr = full.shape[0]
    for stage in gl.static_range(STAGES):  # Until here their memory must not be put to another use.
        mbarrier.invalidate(full.index(stage))


@gluon.jit
def mma_zeros(BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr) -> gl.tensor:
    """The layout of mma.sync's sums, which rung 2 spelled out lane by lane."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [2, gl.num_warps() // 2], [16, 8])
    return gl.zeros([BLOCK_M, BLOCK_N], gl.float32, layout)


@gluon.jit
def wgmma_zeros(BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr) -> gl.tensor:
    """The warps lie one below another, and each holds 16 whole rows of the sums at a time."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BLOCK_N, 16])
    return gl.zeros([BLOCK_M, BLOCK_N], gl.float32, layout)


# ---- Rung 5 ----


@gluon.jit
def tma_kernel(a: Matrix, b: Matrix, c: Matrix, STAGES: gl.constexpr, GROUP_M: gl.constexpr) -> None:
    BLOCK_K: gl.constexpr = a.block_shape[1]
    top, left = tile_corner(a, b, gl.program_id(0), GROUP_M)
    ring = new_ring(a, b, STAGES)
    a_tiles, b_tiles, full = ring
    for ahead in gl.static_range(STAGES):
        fetch(a, b, ring, ahead, top, left, ahead * BLOCK_K)

    acc = mma_zeros(a.block_shape[0], b.block_shape[1])
    sums: gl.constexpr = acc.type.layout
    for turn in range(gl.cdiv(a.shape[1], BLOCK_K)):
        stage = turn % STAGES
        mbarrier.wait(full.index(stage), turn // STAGES % 2)
        for step in gl.static_range(0, BLOCK_K, 16):
            a_part = a_tiles.index(stage).slice(step, 16, dim=1).load(gl.DotOperandLayout(0, sums, 2))
            b_part = b_tiles.index(stage).slice(step, 16, dim=0).load(gl.DotOperandLayout(1, sums, 2))
            acc = mma_v2(a_part, b_part, acc)
        fence_async_shared()
        sync_warps()  # Every warp has read this stage, so TMA may fill it again.
        fetch(a, b, ring, stage, top, left, (turn + STAGES) * BLOCK_K)
    finish(c, acc, full, top, left)


# ---- Rung 6 ----


@gluon.jit
def wgmma_kernel(a: Matrix, b: Matrix, c: Matrix, STAGES: gl.constexpr, GROUP_M: gl.constexpr) -> None:
    BLOCK_K: gl.constexpr = a.block_shape[1]
    top, left = tile_corner(a, b, gl.program_id(0), GROUP_M)
    ring = new_ring(a, b, STAGES)
    a_tiles, b_tiles, full = ring
    for ahead in gl.static_range(STAGES - 1):
        fetch(a, b, ring, ahead, top, left, ahead * BLOCK_K)

    acc = wgmma_zeros(a.block_shape[0], b.block_shape[1])
    for turn in range(gl.cdiv(a.shape[1], BLOCK_K)):
        stage = turn % STAGES
        mbarrier.wait(full.index(stage), turn // STAGES % 2)
        running = warpgroup_mma(a_tiles.index(stage), b_tiles.index(stage), acc, is_async=True)
        acc = warpgroup_mma_wait(1, deps=[running])  # This turn's product runs on. The last turn's is done,
        sync_warps()  # in every warp, so its stage is free.
        later = turn + STAGES - 1
        fetch(a, b, ring, later % STAGES, top, left, later * BLOCK_K)
    finish(c, warpgroup_mma_wait(0, deps=[acc]), full, top, left)


# ---- Rungs 7 and 8 ----


@gluon.jit
def producer(a: Matrix, b: Matrix, ring: gl.tuple, empty: Shared, GROUP_M: gl.constexpr) -> None:
    STAGES: gl.constexpr = empty.shape[0]
    turn = 0
    for tile in range(gl.program_id(0), tile_count(a, b), gl.num_programs(0)):
        top, left = tile_corner(a, b, tile, GROUP_M)
        for start in range(0, a.shape[1], a.block_shape[1]):
            # Wait for the lap before this one. A new mbarrier lets a wait for parity 1 through.
            mbarrier.wait(empty.index(turn % STAGES), (turn // STAGES + 1) % 2)
            fetch(a, b, ring, turn % STAGES, top, left, start)
            turn += 1


@gluon.jit
def consumer(
    a: Matrix, b: Matrix, c: Matrix, ring: gl.tuple, empty: Shared, c_tile: Shared, GROUP_M: gl.constexpr
) -> None:
    STAGES: gl.constexpr = empty.shape[0]
    a_tiles, b_tiles, full = ring
    turn = 0
    for tile in range(gl.program_id(0), tile_count(a, b), gl.num_programs(0)):
        acc = wgmma_zeros(a.block_shape[0], b.block_shape[1])
        for start in range(0, a.shape[1], a.block_shape[1]):
            stage = turn % STAGES
            mbarrier.wait(full.index(stage), turn // STAGES % 2)
            running = warpgroup_mma(a_tiles.index(stage), b_tiles.index(stage), acc, is_async=True)
            acc = warpgroup_mma_wait(1, deps=[running])
            release(empty, turn + STAGES - 1, start > 0)  # The last turn's stage.
            turn += 1
        acc = warpgroup_mma_wait(0, deps=[acc])
        release(empty, turn - 1, True)
        top, left = tile_corner(a, b, tile, GROUP_M)
        store_in_parts(c, c_tile, acc.to(c.dtype), top, left)
    tma.store_wait(0)


@gluon.jit
def release(empty: Shared, turn: gl.tensor, wanted: gl.tensor) -> None:
    sync_warps()
    mbarrier.arrive(empty.index(turn % empty.shape[0]), pred=wanted)


@gluon.jit
def store_in_parts(c: Matrix, c_tile: Shared, values: gl.tensor, top: gl.tensor, left: gl.tensor) -> None:
    """If the ring leaves room for only half of a tile, the halves take turns."""
    HALF: gl.constexpr = values.shape[1] // 2
    if c.block_shape[1] == HALF:
        first, second = gl.split(gl.permute(gl.reshape(values, [values.shape[0], 2, HALF]), [0, 2, 1]))
        store(c, c_tile, first, top, left)
        store(c, c_tile, second, top, left + HALF)
    else:
        store(c, c_tile, values, top, left)


@gluon.jit
def specialized_kernel(a: Matrix, b: Matrix, c: Matrix, STAGES: gl.constexpr, GROUP_M: gl.constexpr) -> None:
    ring, empty = new_ring(a, b, STAGES), new_mbarriers(STAGES)
    c_tile = gl.allocate_shared_memory(c.dtype, c.block_shape, c.layout)
    # The launch's warps are the consumer. The producer gets one more warp, with 40 registers a thread.
    gl.warp_specialize(
        [(consumer, (a, b, c, ring, empty, c_tile, GROUP_M)), (producer, (a, b, ring, empty, GROUP_M))],
        [1],
        [40],
    )
