"""Starting several ranks on this machine."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from dist_train.interrupts import on_signal
from dist_train.world import RENDEZVOUS

GRACE_SECONDS = 30
"""How long the other ranks get to end by themselves after one has failed."""


def run_ranks(arguments: Sequence[str], ranks: int) -> int:
    """Run `softexposure ARGUMENTS` as `ranks` ranks, passing signals on, and return their exit status.

    They meet through a file and talk over loopback, whereas torchrun's store listens on every interface.
    """
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory(prefix="softexposure-") as folder:
        shared = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **os.environ} | {
            RENDEZVOUS: f"file://{Path(folder, 'rendezvous')}",
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
        }
        processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", "launcher", *arguments],
                env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            )
            for rank in range(ranks)
        ]

        def pass_on(number: int) -> None:
            for process in processes:
                process.send_signal(number)

        try:
            with on_signal(pass_on):
                return _wait(processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()


def _wait(processes: list[subprocess.Popen[bytes]]) -> int:
    failure, deadline = 0, float("inf")
    while True:
        statuses = [process.poll() for process in processes]
        if not failure and any(statuses):
            failure, deadline = next(filter(None, statuses)), time.monotonic() + GRACE_SECONDS
        if None not in statuses or time.monotonic() > deadline:
            return failure if failure >= 0 else 128 - failure
        time.sleep(0.05)
