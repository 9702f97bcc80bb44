"""Starting several ranks on this machine."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from dist_train.runtime.host import LOOPBACK, RENDEZVOUS
from dist_train.runtime.interrupts import on_signal
from launcher.cluster import children
from sharding.errors import BUG, FAULT, MISTAKE

GRACE_SECONDS = 30
"""How long the other ranks get to end by themselves after one has failed."""


class Ranks:
    """One host's `ranks` of a job's `size`. Their standard error goes to `write`, each error only once."""

    def __init__(
        self,
        command: Sequence[str],
        ranks: range,
        size: int,
        variables: Mapping[str, str],
        write: Callable[[str], Any],
        **options: Any,
    ) -> None:
        self.ranks, self.write = ranks, write
        self.errors: dict[str, int] = {}
        common = {**variables, "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(len(ranks))}
        self.processes = [
            children.start(
                command,
                common | {"RANK": str(rank), "LOCAL_RANK": str(local)},
                stderr=subprocess.PIPE,
                **options,
            )
            for local, rank in enumerate(ranks)
        ]
        self.readers = [
            threading.Thread(target=self._read, args=(rank, stream), daemon=True)
            for rank, process in zip(ranks, self.processes, strict=True)
            for stream in (process.stdout, process.stderr)
            if stream
        ]
        for reader in self.readers:
            reader.start()

    def statuses(self) -> list[int | None]:
        return [process.poll() for process in self.processes]

    def signal(self, number: int) -> None:
        for process in self.processes:
            process.send_signal(number)

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        for reader in self.readers:
            reader.join(5)

    def _read(self, rank: int, stream: IO[str]) -> None:
        in_error = False
        for line in stream:
            in_error = in_error or line.startswith("error: ")
            if not in_error or self.errors.setdefault(line, rank) == rank:
                self.write(line)


def wait(poll: Callable[[], Sequence[int | None]], write: Callable[[str], Any]) -> int:
    """The job's exit status, given its ranks', once all have ended or the time after a failure is up."""
    deadline = float("inf")
    while None in (statuses := poll()) and time.monotonic() < deadline:
        if any(statuses):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.1)
    failures = [status for status in statuses if status]
    for rank, status in enumerate(statuses):
        if status and status < 0:
            write(f"error: Rank {rank} was killed by signal {-status}.\n")
    # The cause counts, and not that the other ranks have lost contact.
    cause = min(failures, key=lambda code: (code > 0, code not in (MISTAKE, BUG), code == FAULT), default=0)
    return cause if cause >= 0 else 128 - cause


def run_ranks(arguments: Sequence[str], count: int) -> int:
    """Run `softexposure ARGUMENTS` as `count` ranks, passing signals on, and return their exit status.

    They meet through a file and talk over loopback, whereas torchrun's store listens on every interface.
    """
    with tempfile.TemporaryDirectory(prefix="softexposure-") as folder:
        variables = {
            name: os.environ.get(name, LOOPBACK) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        }
        variables[RENDEZVOUS] = f"file://{Path(folder, 'rendezvous')}"
        ranks = Ranks(
            children.python("launcher", *arguments), range(count), count, variables, sys.stderr.write
        )
        with on_signal(ranks.signal), closing(ranks):
            return wait(ranks.statuses, sys.stderr.write)
