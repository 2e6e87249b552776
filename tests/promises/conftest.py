import pytest

from lecture_code.kernels.parts.tiling.chunks import CHUNK
from lecture_code.kernels.parts.tiling.matmul import TMA_FROM_NS
from tests.cards import assume_card


@pytest.fixture(autouse=True)
def gpu_tiles_at_small_sizes(monkeypatch):
    """Run a GPU's tiles, and reach the largest of them with few enough rows for the interpreter."""
    assume_card(monkeypatch, sms=4)
    monkeypatch.setitem(TMA_FROM_NS, "half", 150)
    for name, value in {"least_tokens": 8, "step": 8, "least_logits": 0}.items():
        monkeypatch.setitem(CHUNK, name, value)


@pytest.fixture
def as_shipped(gpu_tiles_at_small_sizes, monkeypatch):
    """The tiles that a user gets."""
    monkeypatch.undo()
