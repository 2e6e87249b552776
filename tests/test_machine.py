"""A container's limit counts, not only the machine's size."""

import pytest

from lecture_code import criteo, machine
from lecture_code.criteo.writing import write_synthetic


def test_a_log_past_the_containers_memory_is_refused(tmp_path, monkeypatch):
    write_synthetic(log := tmp_path / "log.parquet", 200)
    monkeypatch.setattr(machine, "_CONTAINER_LIMITS", (tmp_path / "absent", limit := tmp_path / "limit"))
    limit.write_text("max\n")
    assert len(criteo.read(log)) == 200
    limit.write_text("70000\n")
    assert machine.free_bytes() < machine.memory_bytes() == 70_000
    with pytest.raises(ValueError, match="over 100 rows do not fit"):
        criteo.read(log)
