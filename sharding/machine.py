"""What this machine offers a job: its cores, and a folder for caches."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

CORES = "SOFTEXPOSURE_CORES"
"""The environment variable that holds how many of this host's cores the job may use."""


def cores() -> int:
    """The cores that this process may use, which a container, Slurm or Ray may limit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allowed = min(allowed, _quota(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")) or allowed)
    # Ray pins no process to its cores, and not every Slurm does.
    return min(allowed, *(int(os.environ.get(name) or allowed) for name in (CORES, "SLURM_CPUS_PER_TASK")))


@cache
def _quota(mount: Path, membership: Path) -> int | None:
    """The least CPU quota, in cores, of this process's cgroup and those above it, in version 1 or 2."""
    folders, quotas = [mount, mount / "cpu"], []
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                folders += [mount / controllers / part for part in (group, *group.parents)]
    for folder in folders:
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # Without a quota, it reads "max" or -1.
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    return min(quotas, default=None)


def cache_root(setting: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "softexposure"
    return Path(setting or os.environ.get("SOFTEXPOSURE_CACHE") or default).expanduser().resolve()
