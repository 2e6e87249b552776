"""How much main memory this process may use. In a container, that is less than the machine has."""

import contextlib
import sys
from pathlib import Path

import psutil

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def memory_bytes() -> int:
    return min(psutil.virtual_memory().total, _container_limit())


def free_bytes() -> int:
    return min(psutil.virtual_memory().available, _container_limit() - psutil.Process().memory_info().rss)


def _container_limit() -> int:
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max" for no limit.
            return int(path.read_text())
    return sys.maxsize
