"""Whether a step of Adam can be solved for the old values, or has rounded them away."""

import torch
from torch import Tensor

from lecture_code.kernels.parts.adam_step import Slot

# A float32 sum keeps 24 bits. If it grew by more than this, under 13 are left of the old value: an error of 10⁻⁴.
MOST_GROWTH = 2**11


def has_lost_the_past(slot: Slot, factors: Tensor) -> Tensor:
    """`factors` is this tensor's row of what `factors_kernel` stored. The answer stays on the device."""
    step, unscale, l2, shrink, _, beta2, rate2, step_size, correction, eps = factors[:10]
    if slot.param.numel() == 0:
        return torch.zeros_like(step, dtype=torch.bool)
    v = slot.exp_avg_sq
    param = (slot.param + step_size * slot.exp_avg / (v.sqrt() / correction + eps)) / shrink
    grad = unscale * slot.grad.float() + l2 * param
    old_v = (v - rate2 * grad * grad) / beta2
    is_finite = old_v.isfinite().all()  # Any other NaN or infinity leads to one here.
    has_digits = (step == 1) | (v.max() <= MOST_GROWTH * beta2 * old_v.max())  # Before step 1, all was 0.
    return (step != 0) & ~(is_finite & has_digits)
