"""How many cores the ranks that this process starts or runs may use."""

import os
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
# The files that hold a container's CPU quota and its period, under cgroup v2 and under v1.
QUOTA_FILES = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]


def usable_cores(cgroup: Path = CGROUP) -> int:
    """The smaller of this process's CPU affinity and its container's quota, and at least 1."""
    cores = len(os.sched_getaffinity(0))
    for names in QUOTA_FILES:
        with suppress(OSError, ValueError):  # no quota reads as "max" under v2, and -1 under v1
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                cores = min(cores, quota // period)
    return max(1, cores)
