"""How many cores and how much memory this process may really use."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def cores() -> int:
    """The CPU affinity, or the container's quota if that is lower."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(allowed or 1, _cpu_quota())))


@functools.cache
def memory() -> int:
    """Bytes of physical memory, or the container's limit if that is lower."""
    limits = [*_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")]
    sizes = [limit[0] for limit in limits]
    if hasattr(os, "sysconf"):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(sizes, default=8 << 30)


@functools.cache
def _cpu_quota() -> float:
    quotas = [quota / period for quota, period in _limits("cpu.max")]
    legacy = zip(_limits("cpu/cpu.cfs_quota_us"), _limits("cpu/cpu.cfs_period_us"), strict=False)
    quotas += [quota[0] / period[0] for quota, period in legacy if quota[0] > 0]
    return min(quotas, default=math.inf)


def _limits(name: str) -> Iterator[list[int]]:
    """The numbers in a control file, for this process's group and each group above it."""
    group = Path()
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            if line.startswith("0::"):
                group = Path(line[3:].lstrip("/"))
    for level in (group, *group.parents):
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max" for no limit.
            yield [int(word) for word in (_CGROUPS / level / name).read_text().split()]
