import importlib

import pytest

from lecture_code.kernels.parts import tma_lora
from tests.cards import assume_card


@pytest.fixture(autouse=True)
def gpu_tiles_at_small_sizes(monkeypatch):
    """Run a GPU's tiles, and reach the largest of them with few enough rows for the interpreter."""
    monkeypatch.setattr(importlib.import_module("lecture_code.kernels.lora_mlp"), "MANY_ROWS", 512)
    assume_card(monkeypatch, sms=4)
    monkeypatch.setattr(tma_lora, "DEEP", 128)


@pytest.fixture
def as_shipped(gpu_tiles_at_small_sizes, monkeypatch):
    """The tiles that a user gets."""
    monkeypatch.undo()
