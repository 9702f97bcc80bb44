"""What the job script runs on each node: this node's part of Ray, then torchrun."""

import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from dist_train.config.parsing import parse
from dist_train.config.schema import Config
from dist_train.runtime import host, ray_runtime
from dist_train.runtime.interrupts import Stopped, exit_statuses, on_signal, stop_now
from launcher.cluster import binding, children, ray_node
from launcher.cluster.slurm import WARNING_SECONDS
from sharding.atomic import atomic
from sharding.errors import BUG, MISTAKE, Fault, UserError
from sharding.machine import cache_root, cores
from sharding.signals import SIGNALS

MEETING_SECONDS = 300
RESULTS = (
    "*/part-*",
    "*/complete",
    "*/*.safetensors",
    "*/*/*.safetensors",
    "*/*/known.npy",
    "*/*/journals/*",
)
"""The files in the cache that show work which a later start need not repeat."""


def main(
    settings: list[str],
    meeting: Annotated[Path, typer.Option()],
    ranks: int = 1,
    gpus: int = 0,
    restarts: int = 0,
    all_interfaces: bool = False,
) -> None:
    number, nodes = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_JOB_NUM_NODES"])
    if not meeting.is_dir():
        raise UserError(f"{socket.gethostname()} cannot see {meeting}. Put run.dir on shared storage.")
    config, began = parse(settings), meeting.stat().st_mtime
    try:
        with on_signal(stop_now), ExitStack() as stack:
            address = _own_address(number, meeting) if nodes > 1 else ray_runtime.LOCALHOST
            exposure = config.exposure
            if exposure.actors:  # Then the ranks are Ray's drivers, which listen too.
                stack.enter_context(binding.only(address, unless=all_interfaces))
            if exposure.actors and not exposure.ray_address:
                head = _read(meeting / "ray") if number else None
                node = stack.enter_context(ray_node.running(address, head, meeting / "token", gpus))
                if not number:
                    _write(meeting / "ray", node.address)
                print(f"Ray node at {address} with {cores()} CPUs, head at {node.address}", flush=True)
                settings = [*settings, f"exposure.ray_address={node.address}"]
            options = [f"--nnodes={nodes}", f"--node-rank={number}", f"--nproc-per-node={ranks}"]
            os.environ.setdefault("OMP_NUM_THREADS", str(max(cores() // ranks, 1)))
            _torchrun(
                [*options, f"--max-restarts={restarts}"], settings, None if number else address, meeting
            )
    except Stopped as stop:
        (meeting / "stopped").touch()
        if not number and stop.code == 128 + signal.SIGUSR1 and not _has_advanced(config, began):
            (meeting / "stalled").touch()
            raise UserError(
                "The job's time was up before it had stored anything, so it is not requeued. Raise --time."
            ) from None
        raise


def _has_advanced(config: Config, since: float) -> bool:
    run, cache = Path(config.run.dir or ""), cache_root(config.exposure.cache_dir)
    stored = [*run.glob("checkpoints/step-*"), *run.glob("model.safetensors")]
    for file in stored + [file for pattern in RESULTS for file in cache.glob(pattern)]:
        with suppress(FileNotFoundError):
            if file.stat().st_mtime > since:
                return True
    return False


def _torchrun(options: Sequence[str], settings: Sequence[str], master: str | None, meeting: Path) -> None:
    """In this process, so that it gets a signal once, whether Slurm signals tasks or all their children."""
    from torch.distributed import TCPStore, run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if master:
        # torchrun adopts a store that this process already serves, here on a free port of one address.
        listener = socket.create_server(
            (master, 0), family=socket.AF_INET6 if ":" in master else socket.AF_INET
        )
        port = listener.getsockname()[1]
        _store = TCPStore(
            master,
            port,
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )
        _write(meeting / "torchrun", f"--master-addr={master} --master-port={port}")
    signals = f"--signals-to-handle={','.join(number.name for number in SIGNALS)}"
    words = [*options, *_read(meeting / "torchrun").split(), signals, f"--shutdown-timeout={WARNING_SECONDS}"]
    try:
        run.run(run.parse_args([*words, "--no-python", *children.python("dist_train", *settings)]))
    except SignalException as received:
        raise Stopped(received.sigval) from None
    except ChildFailedError as error:
        statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        if lasting := {MISTAKE, BUG} & set(statuses.values()):
            sys.exit(min(lasting))
        raise Fault(f"Ranks ended with the statuses {statuses}. The same command resumes.") from None


def _own_address(number: int, meeting: Path) -> str:
    """The one that leads to another node of the job. This node's own name may resolve to loopback."""
    return host.address_towards(_read(meeting / "peers").split()[0 if number else 1])


def _write(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text)


def _read(path: Path) -> str:
    deadline = time.monotonic() + MEETING_SECONDS
    # Listing the folder makes a network file system look again.
    while path not in path.parent.iterdir():
        if time.monotonic() > deadline:
            raise Fault(
                f"The first node has not written {path} in {MEETING_SECONDS} seconds. See its output."
            )
        time.sleep(0.2)
    return path.read_text()


if __name__ == "__main__":
    app = typer.Typer(pretty_exceptions_enable=False, add_completion=False)
    app.command()(main)
    with exit_statuses():
        app()
