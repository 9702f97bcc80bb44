"""What this machine offers a job: its cores, and a folder for caches."""

import os
from pathlib import Path

CORES = "SOFTEXPOSURE_CORES"
"""The environment variable that holds how many of this host's cores the job may use."""


def cores() -> int:
    """The cores that this process may use, which under Slurm or Ray are fewer than the machine has."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Ray pins no process to its cores, and not every Slurm does.
    return min(allowed, *(int(os.environ.get(name) or allowed) for name in (CORES, "SLURM_CPUS_PER_TASK")))


def cache_root(setting: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "softexposure"
    return Path(setting or os.environ.get("SOFTEXPOSURE_CACHE") or default).expanduser().resolve()
