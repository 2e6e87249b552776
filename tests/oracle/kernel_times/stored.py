"""Holds `lab.estimate` against the benchmarks' stored H100 results: `python -m tests.oracle.kernel_times.stored`."""

import collections
import json

import torch

from lecture_code import lab
from lecture_code.benchmarks.cases import CASES
from lecture_code.benchmarks.operations import Case, as_timed
from lecture_code.resources import course_path
from tests.oracle.kernel_times.fit import summary


def arguments(case, result):
    dtype = case.dtype or torch.bfloat16
    inputs = [*case.inputs, *([(result["shapes"][-1], 1)] if case.backward else [])]
    return [
        torch.randint(values.start, values.stop, shape)
        if isinstance(values, range)
        else torch.empty(shape, dtype=dtype, device="meta")
        for shape, values in inputs
    ]


def main():
    torch.manual_seed(0)
    ratios = collections.defaultdict(list)
    for case in CASES:
        path = course_path("data", "benchmarks") / f"{case.name}.json"
        if not isinstance(case, Case) or case.timer == "wall" or case.group == "matmul" or not path.exists():
            continue
        result = json.loads(path.read_text())
        for name, contender in {"eager": case.eager, **case.ours}.items():
            us = (result["peers"] | result["ours"])[name]["median"]
            ratio = lab.estimate(as_timed(case, contender), *arguments(case, result)).us / us
            ratios["eager" if name == "eager" else "the package's kernels"].append(ratio)
            print(f"{us:9.1f} µs, estimated {ratio:5.2f} times that: {case.name}, {name}", flush=True)
    for title, each in ratios.items():
        print(summary(title, each))


if __name__ == "__main__":
    main()
