"""Real ranks without their four seconds of imports: each is forked from a process that has made them."""

import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from dist_train.runtime.host import LOOPBACK, RENDEZVOUS
from dist_train.runtime.interrupts import exit_statuses
from dist_train.runtime.logs import log_to_stdout

PATIENCE = 300
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["dist_train.training.jobs", "torch._dynamo", "deepspeed", "pytest", __name__])


class Ranks:
    """A job's ranks. `prepare(rank)` runs first in each, to plant a fault; `main(words)` is the job."""

    def __init__(self, words, count=1, prepare=None, variables=None, main=None):
        self.folder = tempfile.TemporaryDirectory(prefix="ranks-")
        self.logs = [Path(self.folder.name, f"{rank}.log") for rank in range(count)]
        common = {
            **os.environ,
            RENDEZVOUS: f"file://{self.folder.name}/rendezvous",
            "GLOO_SOCKET_IFNAME": LOOPBACK,
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            **(variables or {}),
        }
        self.processes = []
        for rank, log in enumerate(self.logs):
            log.touch()
            own = common | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            self.processes.append(FORKS.Process(target=_rank, args=(words, own, log, prepare, main or train)))
            self.processes[-1].start()

    def running(self):
        return any(process.is_alive() for process in self.processes)

    def wait(self, patience=PATIENCE):
        """The exit statuses."""
        until(lambda: not self.running(), self.output, patience)
        return [process.exitcode for process in self.processes]

    def finish(self, patience=PATIENCE):
        assert not any(self.wait(patience)), self.output()
        return self.output()

    def output(self, rank=None):
        return "".join(log.read_text() for log in (self.logs if rank is None else [self.logs[rank]]))

    def wait_for(self, pattern):
        until(lambda: re.search(pattern, self.output()) or not self.running(), self.output)
        assert re.search(pattern, self.output()), self.output()

    def family(self, rank):
        """The rank's process, then all that descend from it."""
        process = psutil.Process(self.processes[rank].pid)
        return [process, *process.children(recursive=True)]

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()


def until(condition, describe=str, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited in vain. {describe()}"
        time.sleep(0.02)
    return result


def gone(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return until(lambda: not any(map(alive, processes)), lambda: str(list(filter(alive, processes))))


def steps_logged(folder):
    path = folder / "metrics.jsonl"
    rows = path.read_text().split("\n")[:-1] if path.exists() else []
    return json.loads(rows[-1])["step"] if rows else 0


def train(words):
    from dist_train.config import parsing
    from dist_train.training import jobs

    jobs.train(parsing.parse(words))


def _rank(words, variables, log, prepare, main):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)  # For loaders, as in a rank started afresh.
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(file, stream.fileno())
    torch.set_num_threads(1)
    log_to_stdout()
    if prepare:
        prepare(int(variables["RANK"]))
    with exit_statuses():
        main(words)
