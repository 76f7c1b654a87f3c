"""Refusing a request that cannot fit in the host's memory, before anything is allocated."""

import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

_CGROUP_ROOT, _CGROUP_LIST = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
VECTORS_PER_RUN = 16  # of parameters, in a run's state and its results
_COPIES_PER_FIT, _COUNTERS_PER_FIT = 4, 16  # of its parameters, in results and their conversions


def require_memory(element_count: float, subject: str, remedy: str) -> None:
    """Raise ValueError if `element_count` float64 numbers exceed `get_memory_limit`."""
    if (required_bytes := 8 * element_count) > (limit := get_memory_limit()):
        raise ValueError(
            f"{subject} would need about {required_bytes / 2**30:,.1f} GiB, and this process can "
            f"use {limit / 2**30:,.1f} GiB. {remedy}"
        )


def count_result_elements(fit_count: int, parameter_count: int) -> int:
    return int(fit_count) * (_COPIES_PER_FIT * parameter_count + _COUNTERS_PER_FIT)


def get_memory_limit() -> int:
    """Return the smallest of the physical memory, the cgroup limits and RLIMIT_AS, in bytes."""
    limits = [_read_machine_limit()]
    if sys.platform == "linux":
        import resource

        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)  # RLIM_INFINITY is -1


@cache
def _read_machine_limit() -> int:
    return min([psutil.virtual_memory().total, *_iterate_cgroup_limits()])


def _iterate_cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroups and their ancestors, in versions 2 and 1."""
    for line in _CGROUP_LIST.read_text().splitlines() if _CGROUP_LIST.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for directory in (group, *group.parents):
            for path in (directory / "memory.max", "memory" / directory / "memory.limit_in_bytes"):
                if (file := _CGROUP_ROOT / path).exists() and file.read_text().strip().isdecimal():
                    yield int(file.read_text())
