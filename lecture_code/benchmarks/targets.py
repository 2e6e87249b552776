"""Every speed target, for an H100. `lecture-code bench --check` judges by these."""

import fnmatch
from typing import NamedTuple

from lecture_code.benchmarks.results import EVERY_PEER


class Target(NamedTuple):
    """A speed-up in the same run: over the peer that it is `against`, or else over the fastest but max-autotune."""

    triton: float
    cuda: float | None = None
    against: str | None = None
    over_eager: float | None = None  # A second target for Triton.


class SweepTarget(NamedTuple):
    """Speed-ups over eager."""

    worst: float
    mean: float


# The first pattern that fits a case's name counts.
TARGETS = {
    "pointwise_128x512": Target(1.0, cuda=1.0),
    "pointwise_*": Target(0.98, cuda=0.98),
    "row_sum_16384x8192": Target(0.98, cuda=0.98),
    "row_sum_*": Target(0.98),
    "lora_mlp_7": Target(2.5),
    "lora_mlp_65536": Target(3.0, against=EVERY_PEER),
    "layer_norm_*_backward": Target(1.1),
    "layer_norm_*": Target(0.98),
    "linear_gelu_*": Target(0.97),
    "cross_entropy_*": Target(1.5),
    "attention_*x64": Target(1.0, against="cuDNN"),
    "attention_*x128": Target(0.95, against="cuDNN"),
    "attention_*x64_backward": Target(1.05, against="cuDNN"),
    "attention_*x128_backward": Target(0.9, against="cuDNN"),
    "matmul_4096": Target(0.98, cuda=0.5),
    "matmul_8192": Target(0.98),
    "lora_linear_4096_dropout": Target(1.3),
    "lora_linear_4096": Target(1.2),
    "lora_linear_768_dropout": Target(1.6),
    "dlrm_65536": Target(3.0, against=EVERY_PEER),
    "dlrm_2048": Target(1.6),
    "dlrm_128": Target(1.3),
    "dlrm_outer": Target(1.2),
    "dlrm_outer_float32": Target(6.0),
    "gpt2_*": Target(1.1, against=EVERY_PEER),
    "linear_cross_entropy_*": Target(1.0),
    "llama_*_graphed": Target(1.15),
    "llama_1b_4x2048": Target(1.2),
    "llama_8b_*": Target(1.0),
    "llama_*": Target(2.0),
    "decoding_1b_1x128": Target(1.15),
    "decoding_1b_1x128_int4": Target(1.1),
    "decoding_1b_16x4096": Target(1.0),
    "decoding_gpt2": Target(8.0, against="eager"),
    "adamw_gpt2": Target(0.95, against="fused=True", over_eager=2.0),
    "adamw_*": Target(0.95, against="fused=True"),
    "*focal_loss*": Target(1.0, over_eager=2.0),
    "index_mul*": Target(1.0, over_eager=2.0),
    "transducer_*": Target(1.0, over_eager=2.0),
    "sparsity_*": Target(1.0, over_eager=2.0),
    "swap_gains": Target(1.0, over_eager=2.0),
    "host_layer_norm": Target(0.9, against="eager"),
    "host_layer_norm_backward": Target(0.7, against="eager"),
    "host_linear_gelu": Target(1.1, against="eager"),
    "host_lora_linear": Target(1.2, against="eager"),
    "host_dlrm_scheduler": Target(1 / 1.3, against="fixed rate"),
}
# Further targets of the decoding cases: a share of a copy's speed, and a speed-up over ours in another case.
COPY_SHARES = {"decoding_1b_16x4096": 0.7}
OVER_OUR_OWN = {"decoding_1b_1x128_int4": ("decoding_1b_1x128", 1.8)}
SWEEP_TARGETS = {
    "linear": SweepTarget(worst=0.8, mean=1.1),
    "linear_float32": SweepTarget(worst=0.8, mean=0.95),
    "lora_linear": SweepTarget(worst=1.0, mean=1.25),
    "lora_linears": SweepTarget(worst=1.0, mean=1.25),
    "linear_cross_entropy": SweepTarget(worst=0.8, mean=1.1),
    "attention": SweepTarget(worst=0.8, mean=0.95),
    "attention_masks": SweepTarget(worst=0.8, mean=0.95),
    "rows": SweepTarget(worst=0.95, mean=1.7),
}


def target_of(case: str) -> Target:
    """A case of other sizes, which has no target of its own, is to match its best peer."""
    matching = (target for pattern, target in TARGETS.items() if fnmatch.fnmatchcase(case, pattern))
    return next(matching, Target(1.0))
