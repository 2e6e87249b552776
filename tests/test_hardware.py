from types import SimpleNamespace

import pytest
import torch

from lecture_code import hardware


@pytest.fixture
def t4(monkeypatch):
    monkeypatch.delenv(hardware.DEVICE_VARIABLE, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(total_memory=15 * 10**9))


def test_sizes_and_dtypes_suit_a_t4(t4):
    assert hardware.half_dtype() == torch.float16
    assert hardware.fit(2048, bytes_each=3_000_000) == 2048
    assert hardware.fit(2048, bytes_each=10_000_000) == 512


def test_the_variable_overrides_the_choice(t4, monkeypatch):
    assert hardware.has_gpu()
    monkeypatch.setenv(hardware.DEVICE_VARIABLE, "cpu")
    assert hardware.card() == "CPU"
    monkeypatch.setenv(hardware.DEVICE_VARIABLE, "tpu")
    with pytest.raises(ValueError, match="'cpu' or 'cuda'"):
        hardware.device()
    monkeypatch.setenv(hardware.DEVICE_VARIABLE, "cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="sees no GPU"):
        hardware.device()


def test_tiles_and_training_suit_a_t4(t4, monkeypatch):
    from lecture_code import training
    from lecture_code.kernels.parts import tiling

    facts = SimpleNamespace(
        shared_memory_per_block_optin=64 * 1024, multi_processor_count=40, major=7, minor=5
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
    assert tiling._card.__wrapped__(torch.device("cuda")) == tiling.Card(
        sms=40, shared_bytes=64 * 1024, arch=75
    )
    assert training.Options(fused=True).dtype == torch.float32


def test_under_torchrun_each_process_has_a_gpu_or_none_has(t4, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name, value in {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert hardware.device() == torch.device("cuda", 1) and "nccl" in hardware.backend()
    assert not hardware.idle_gpus()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert (hardware.card(), hardware.backend(), hardware.idle_gpus()) == ("CPU", "gloo", 2)
    monkeypatch.setenv(hardware.DEVICE_VARIABLE, "cuda")
    with pytest.raises(ValueError, match="3 processes need a GPU each"):
        hardware.device()
