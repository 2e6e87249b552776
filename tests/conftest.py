import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from lecture_code import hardware

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    for marker, present in ("gpu", hardware.has_gpu()), ("nvcc", shutil.which("nvcc")):
        if not present:
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def plans_at_once(monkeypatch):
    """On a GPU, every call but the first of its layout follows a plan."""
    if dispatch := sys.modules.get("lecture_code.kernels.parts.dispatch"):
        monkeypatch.setattr(dispatch, "CALLS_BEFORE_A_PLAN", 0)
        dispatch.forget_plans()


@pytest.fixture
def exports_by_themselves():
    """They run in Triton's interpreter, as the package does, even if an earlier test has called `lab.setup()`."""
    with mock.patch("triton.JITFunction.runs_on_cpu", False, create=True):
        yield


@pytest.fixture(scope="session")
def device():
    return hardware.device()


@pytest.fixture(scope="session")
def criteo_samples():
    """The folder of real Criteo rows, which their licence keeps out of this repository."""
    folder = os.environ.get("CRITEO_SAMPLES")
    if not folder:
        pytest.skip("set CRITEO_SAMPLES to a folder of real Criteo rows (docs/data.md)")
    return Path(folder)
