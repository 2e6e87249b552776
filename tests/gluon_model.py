"""Runs the source of Gluon kernels as Python, on a model of TMA, mbarriers and wgmma.

Whatever is asynchronous happens at the worst time. A load spoils its tile at once, and lands only when it is waited
for. A product or a store reads its tiles only when it is waited for. A partition gives way whenever it arrives at an
mbarrier. The warps of a partition go in step here, so the model says nothing of `sync_warps`, fences or layouts.
"""

import ast
import math
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch


class Deadlock(AssertionError):
    pass


def nothing(*_, **__):
    pass


class Matrix:
    def __init__(self, descriptor):
        self.tensor, self.shape, self.block_shape = (
            descriptor.base.data,
            descriptor.shape,
            descriptor.block_shape,
        )
        self.dtype, self.layout = self.tensor.dtype, None
        self.block_type = SimpleNamespace(nbytes=self.tensor.itemsize * math.prod(self.block_shape))

    def inside(self, corner):
        assert min(corner) >= 0 and corner[-1] * self.tensor.itemsize % 16 == 0
        return self.tensor[
            tuple(slice(at, at + size) for at, size in zip(corner, self.block_shape, strict=True))
        ]


def start_of(tile, like):
    return tile[tuple(map(slice, like.shape))]


class Pointer:
    """To a contiguous tensor. An access outside it raises."""

    def __init__(self, tensor, offsets=0):
        self.tensor, self.offsets = tensor.data.view(-1), offsets

    def __add__(self, offsets):
        return Pointer(self.tensor, self.offsets + offsets)

    def load(self):
        return self.tensor.index_select(0, self.offsets)

    def store(self, values, inside):
        self.tensor.index_copy_(0, self.offsets[inside], values[inside].to(self.tensor.dtype))


class Shared:
    def __init__(self, values):
        self.values, self.shape = values, values.shape

    def index(self, place):
        assert 0 <= place < len(self.values)
        return Shared(self.values[place])

    def slice(self, start, length, dim):
        return Shared(self.values.narrow(dim, start, length))

    def reshape(self, shape):
        return Shared(self.values.view(shape))

    def permute(self, order):
        return Shared(self.values.permute(order))

    def load(self, _layout):
        return self.values.float()

    def store(self, values):
        assert values.shape == self.shape
        self.values.copy_(values)


class Barrier:
    def __init__(self):
        self.phase, self.bytes, self.loads = 0, 0, []

    def change(self, arrivals, size):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + size
        assert self.missing >= 0, "too many arrivals in one phase"
        if self.missing == self.bytes == 0:
            self.phase, self.missing = self.phase + 1, self.count

    def has_passed(self, parity):
        while self.phase % 2 == parity and self.loads:
            tile, values = self.loads.pop(0)
            tile.store(values)
            self.change(0, -values.nbytes)
        return self.phase % 2 != parity


class Sums(torch.Tensor):
    type = SimpleNamespace(layout=None)


class Program:
    def __init__(self, number, programs, warps):
        self.barriers, self.queues = [], defaultdict(list)
        self.order, self.idle, self.baton = [0], 0, threading.Condition()
        gl = SimpleNamespace(
            program_id=lambda _: number, num_programs=lambda _: programs, num_warps=lambda: warps,
            cdiv=lambda count, step: -(-count // step), static_range=range, int64=torch.int64, float32=torch.float32,
            zeros=lambda shape, dtype, _: torch.zeros(shape, dtype=dtype).as_subclass(Sums),
            reshape=torch.reshape, permute=torch.permute, split=lambda x: x.unbind(-1),
            allocate_shared_memory=self.allocate, warp_specialize=self.specialize,
            NVMMADistributedLayout=nothing, DotOperandLayout=nothing, SliceLayout=nothing,
            int32=None, uint32=None, fma=lambda a, b, c: (a.double() * b + c).float(),
            cast=lambda x, _: x, convert_layout=lambda x, *_, **__: x, load=Pointer.load,
            arange=lambda start, end, _: torch.arange(start, end), where=torch.where, exp2=torch.exp2, sum=torch.sum,
            max=torch.amax, maximum=torch.maximum, minimum=lambda x, most: x.clamp(max=most),
        )  # fmt: skip
        mbarrier = SimpleNamespace(
            init=lambda barrier, count: vars(barrier).update(count=count, missing=count),
            expect=lambda barrier, size, pred=True: pred and barrier.change(1, size),
            arrive=self.arrive, wait=self.wait, invalidate=nothing, MBarrierLayout=nothing,
        )  # fmt: skip
        tma = SimpleNamespace(store_wait=self.store_wait)
        self.names = {
            "gluon": SimpleNamespace(jit=lambda function: function), "gl": gl, "mbarrier": mbarrier, "tma": tma,
            "gluon_tma": tma, "async_load": self.load,
            "async_store": lambda c, corner, tile: self.stores.append((c.inside(corner), tile)),
            "sync_warps": nothing, "fence_async_shared": nothing, "mma_v2": lambda a, b, acc: acc + a @ b,
            "warpgroup_mma": self.multiply, "warpgroup_mma_wait": self.multiply_wait,
        }  # fmt: skip

    # Each partition waits for its own products and stores.
    products = property(lambda self: self.queues["products", self.order[0]])
    stores = property(lambda self: self.queues["stores", self.order[0]])

    def allocate(self, dtype, shape, _layout):
        if dtype != torch.int64:
            return Shared(torch.full(shape, math.nan, dtype=dtype))
        self.barriers += (barriers := [Barrier() for _ in range(shape[0])])
        return SimpleNamespace(index=dict(enumerate(barriers)).__getitem__, shape=shape)

    def load(self, matrix, corner, barrier, tile, pred=True):
        if pred:
            values, padded = matrix.inside(corner), torch.zeros(matrix.block_shape, dtype=matrix.dtype)
            start_of(padded, values).copy_(values)
            barrier.loads.append((tile, padded))
            tile.values.fill_(math.nan)

    def store_wait(self, pending):
        while len(self.stores) > pending:
            target, tile = self.stores.pop(0)
            target.copy_(start_of(tile.values, target))

    def multiply(self, a, b, acc, is_async, use_acc=True):
        acc = acc if use_acc else torch.zeros_like(acc)
        self.products.append((a, b, acc))
        return acc

    def multiply_wait(self, pending, deps):
        while len(self.products) > pending:
            a, b, acc = self.products.pop(0)
            acc += (a.load(None) if isinstance(a, Shared) else a.float()) @ b.load(None)
        return deps[0] if len(deps) == 1 else deps

    def arrive(self, barrier, pred=True):
        if pred:
            barrier.change(1, 0)
            self.give_way()

    def wait(self, barrier, parity):
        while not barrier.has_passed(parity):
            self.idle += 1
            if self.idle > 2 * len(self.order):
                raise Deadlock("every partition waits for an mbarrier")
            self.give_way()
        self.idle = 0

    def give_way(self):
        with self.baton:
            self.order.append(mine := self.order.pop(0))
            self.baton.notify_all()
            self.baton.wait_for(lambda: self.order[0] == mine)

    def specialize(self, partitions, _warps, _registers):
        def run(number):
            with self.baton:
                self.baton.wait_for(lambda: self.order[0] == number)
                try:
                    function, args = partitions[number]
                    function(*args)
                finally:
                    self.order.pop(0)
                    self.baton.notify_all()

        self.order = list(range(len(partitions)))
        with ThreadPoolExecutor(len(partitions)) as pool:
            list(pool.map(run, range(len(partitions))))


def as_argument(value):
    return (
        Matrix(value)
        if hasattr(value, "block_shape")
        else Pointer(value)
        if torch.is_tensor(value)
        else value
    )


def run(source, kernel, programs, args, options, helpers=()):
    """Carry out a launch on CPU tensors, with the Gluon functions of `source`. `helpers` stand in for Triton's."""
    functions = [
        node
        for node in ast.parse(source).body
        if "gluon.jit" in map(ast.unparse, getattr(node, "decorator_list", ()))
    ]
    module = ast.Module([*ast.parse("from __future__ import annotations").body, *functions], [])
    code, constants = compile(module, "<gluon>", "exec"), dict(options)
    warps = constants.pop("num_warps")
    for number in range(programs):
        program = Program(number, programs, warps)
        program.names.update(helpers)
        exec(code, program.names)
        program.names[kernel.__name__](*map(as_argument, args), **constants)
        under_way = *program.queues.values(), *(barrier.loads for barrier in program.barriers)
        assert not any(under_way), "the program ended with work under way"
