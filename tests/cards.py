"""The cards that the kernels compile for, and a way to run a card's tiles on the CPU."""

import torch

from lecture_code import hardware
from lecture_code.kernels.parts import dispatch, tiling
from lecture_code.kernels.parts.tiling import Card

CARDS = {
    "sm_75": Card(sms=40, shared_bytes=64 * 1024, arch=75),
    "sm_80": Card(sms=108, shared_bytes=163 * 1024, arch=80),
    "sm_89": Card(sms=58, shared_bytes=99 * 1024, arch=89),
    "sm_90": tiling.H100,
    "sm_120": Card(sms=170, shared_bytes=99 * 1024, arch=120),
    "gfx942": Card(sms=304, shared_bytes=64 * 1024, arch=0),
}


def assume_card(monkeypatch, **changes):
    """Take the tiles of this machine's GPU, or of an H100. With few `sms`, small shapes reach the largest tiles."""
    card = tiling.card_of(torch.empty(0, device=hardware.device()))
    monkeypatch.setattr(tiling, "ASSUMED_CARD", card._replace(interpreted=False, **changes))
    dispatch.forget_plans()
