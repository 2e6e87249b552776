"""Occupancy against NVIDIA's own figures: its calculator's header on any machine, and the driver on a GPU."""

import itertools
import re
import subprocess
from unittest import mock

import pytest
import torch

from lecture_code import cuda, lab
from lecture_code.cuda.source import CSRC
from lecture_code.kernels import support
from lecture_code.lab.analysis import nvrtc, occupancy
from lecture_code.lab.analysis.cards import CARDS
from tests.cards import assume_card
from tests.promises.operations import OPERATIONS, each
from tests.promises.test_other_cards import launch_once

CALCULATOR = """
#include <climits>
#include <cstdio>
#include <cuda_occupancy.h>
int main() {
    cudaOccDeviceProp card;
    cudaOccFuncAttributes kernel;
    cudaOccDeviceState state;
    int arch, block;
    size_t shared;
    while (scanf("%d %d %zu %d %d %zu %d", &arch, &card.maxThreadsPerMultiprocessor,
                 &card.sharedMemPerMultiprocessor, &block, &kernel.numRegs, &shared, &kernel.numBlockBarriers) == 7) {
        card.computeMajor = arch / 10, card.computeMinor = arch % 10;
        card.maxThreadsPerBlock = 1024, card.warpSize = 32, card.numSms = 1;
        card.regsPerBlock = card.regsPerMultiprocessor = 65536;
        card.sharedMemPerBlock = 48 * 1024, card.reservedSharedMemPerBlock = arch >= 80 ? 1024 : 0;
        card.sharedMemPerBlockOptin = card.sharedMemPerMultiprocessor - card.reservedSharedMemPerBlock;
        kernel.maxThreadsPerBlock = INT_MAX, kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
        kernel.maxDynamicSharedSizeBytes = card.sharedMemPerBlockOptin;
        cudaOccResult result;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &kernel, &state, block, shared)) return 1;
        printf("%d\\n", result.activeBlocksPerMultiprocessor);
    }
}
"""

TYPES = ("float", "__half", "__nv_bfloat16")
INSTANTIATIONS = {
    "bias_act_kernel": [f"{t}, {t}, {t}, {t}, {n}" for t in TYPES for n in (1, 4 if t == "float" else 8)],
    "bias_act_backward_kernel": [f"{t}, {n}" for t in TYPES for n in (1, 4 if t == "float" else 8)],
    "row_sum_kernel": [f"{t}, {t}" for t in TYPES],
    "transpose_tiled": ["0", "1"],
    "matmul_pipelined": [f"{rows}, {wide}" for rows in (8, 16) for wide in ("true", "false")],
    "matmul_mma": ["false", "true"],
    "matmul_cp_async": ["128, 3", "256, 4"],
}
FILES = sorted(path for path in CSRC.glob("*.cu") if "__global__" in path.read_text("utf-8"))


def kernels_of(path):
    names = re.findall(r"__global__ void (?:__launch_bounds__\(.*\)\s+)?(\w+)\(", path.read_text("utf-8"))
    return [f"{n}<{each}>" if each else n for n in names for each in INSTANTIATIONS.get(n, [""])]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_kernel_that_a_gpu_would_check_can_be_built(path):
    names = kernels_of(path)
    assert len(lab.analyze(path, arch="sm_90", kernels=names, time_limit=120)) == len(names) > 0


def test_occupancy_agrees_with_nvidias_calculator(tmp_path):
    (tmp_path / "calculator.cpp").write_text(CALCULATOR)
    include = f"-I{nvrtc.header_folders()[0]}"
    subprocess.run(["g++", include, "calculator.cpp", "-o", "calculator"], cwd=tmp_path, check=True)
    blocks, registers = (
        (1, 32, 33, 64, 96, 160, 256, 385, 768, 1024),
        (0, 8, 32, 33, 41, 64, 65, 100, 168, 169, 255),
    )
    shared = (0, 1, 2048, 6145, 20_000, 49_152, 65_536, 65_537, 101_376, 101_377, 166_912, 232_448, 232_449)
    cases = list(itertools.product(CARDS, blocks, registers, shared, (0, 1, 3, 16)))
    lines = [
        f"{a[3:]} {CARDS[a].warps * 32} {CARDS[a].shared_bytes} {b} {r} {s} {n}" for a, b, r, s, n in cases
    ]
    answers = subprocess.check_output(tmp_path / "calculator", input="\n".join(lines), text=True).split()
    wrong = [
        case for case, answer in zip(cases, answers, strict=True) if occupancy(*case).blocks != int(answer)
    ]
    assert not wrong, wrong[:5]


def test_occupancy_names_its_limit():
    assert occupancy("sm_90", 256, 128).limited_by == ["registers"]
    assert occupancy("sm_90", 256, 16, 100_000).limited_by == ["shared memory"]
    assert occupancy("sm_90", 32, 16).limited_by == ["blocks"]
    assert occupancy("sm_90", 768, 16).limited_by == ["warps"]


def this_arch():
    return "sm_{}{}".format(*torch.cuda.get_device_capability())


def drivers_figures(cubin, symbol, blocks, dynamic_shared):
    """The registers, the static shared bytes, and the blocks a multiprocessor for each block size."""
    from cuda.bindings import driver

    def call(function, *args):
        status, *results = function(*args)
        assert status == driver.CUresult.CUDA_SUCCESS, (function, status)
        return results[0] if results else None

    torch.zeros(1, device="cuda")  # This makes the context.
    attribute = driver.CUfunction_attribute
    module = call(driver.cuModuleLoadData, cubin)
    function = call(driver.cuModuleGetFunction, module, symbol.encode())
    call(
        driver.cuFuncSetAttribute,
        function,
        attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        dynamic_shared,
    )
    figures = (
        call(driver.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, function),
        call(driver.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
        [
            call(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, b, dynamic_shared)
            for b in blocks
        ],
    )
    call(driver.cuModuleUnload, module)
    return figures


@pytest.mark.gpu
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_occupancy_is_the_runtimes_for_our_cuda_kernels(path):
    """The driver is given the code that a launch would load, and not the analyser's own build."""
    arch, names, module = this_arch(), kernels_of(path), cuda.Module(path)
    report = lab.analyze(path, arch=arch, kernels=names, time_limit=120)
    assert len(report) == len([module[name] for name in names]) > 0
    cubin = module.compile(arch)
    for analysis in report:
        kernel, used = analysis.compiled, analysis.compiled.resources
        blocks = [block for block in (32, 96, 128, 256, 640, 1024) if block <= (kernel.most_threads or 1024)]
        ours = [
            occupancy(arch, b, used.registers, used.static_shared_bytes, used.barriers).blocks for b in blocks
        ]
        assert drivers_figures(cubin, kernel.symbol, [analysis.occupancy["block"], *blocks], 0) == (
            analysis.memory_model.registers,
            analysis.memory_model.shared_bytes,
            [analysis.occupancy["blocks_per_sm"], *ours],
        ), analysis.name


def triton_launches(op):
    """One launch of each kernel of the operation's forward and backward passes."""
    with mock.patch.object(support, "interpret") as launches:
        if op.in_place:
            op(op.inputs(op.shapes[-1], torch.float32, "cpu"))
        else:
            launch_once(op, op.shapes[-1], torch.float16)
    return list(
        {kernel: (kernel, args, options) for (kernel, _, *args), options in launches.call_args_list}.values()
    )


@pytest.mark.gpu
@each([op for op in OPERATIONS if not (op.is_cuda or op.variant)])
def test_occupancy_is_the_runtimes_for_our_triton_kernels(op, monkeypatch):
    assume_card(monkeypatch)
    launches = triton_launches(op)
    assert launches
    for kernel, args, options in launches:
        (analysis,) = lab.analyze(kernel, *args, arch=this_arch(), **options)
        built, fit = analysis.compiled, analysis.occupancy
        registers, _, blocks = drivers_figures(
            built.cubin, built.symbol, [fit["block"]], built.dynamic_shared_bytes
        )
        assert (registers, blocks) == (analysis.memory_model.registers, [fit["blocks_per_sm"]]), analysis.name
