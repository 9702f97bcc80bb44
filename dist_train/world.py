"""The ranks of a job, and what they say to each other outside the gradient exchange."""

import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dist_train import hardware, host
from dist_train.config import DataConfig, EngineConfig
from dist_train.heartbeat import Heartbeat
from dist_train.interrupts import Fault
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.stream import Loader

T = TypeVar("T")
MEETING = timedelta(minutes=5)
"""The least time that ranks get to start."""
PATIENCE = timedelta(days=2)
LOST_PEER = re.compile(
    r"Connection (closed|reset)|Timed out waiting|Broken pipe|NCCL communicator was aborted"
)


@dataclass(frozen=True)
class World:
    """By default, one rank on the CPU."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    size: int = 1
    local_size: int = 1
    """Ranks on this host."""
    host_group: Any = None
    """For small messages within a step, which must not wait for the GPU."""
    patient_group: Any = None
    """For set-up, in which one rank may work for hours while the others wait. The heartbeat guards it."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def say(self, message: str) -> None:
        if self.leads:
            print(message, flush=True)

    def loader(self, dataset: Dataset, image_size: int, data: DataConfig) -> Loader:
        """This rank's."""
        on_device = data.decode == "device"
        workers = 0 if on_device else hardware.choose_workers(self.device, data.workers, self.local_size)
        return Loader(dataset, image_size, self.device, workers, on_device)

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and give each all the results. One rank's mistake stops them all."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            outcome: T | Exception = work()
        except (UserError, OSError) as error:
            outcome = error
        dist.all_gather_object(outcomes, outcome, self.patient_group)
        for outcome in outcomes:
            if isinstance(outcome, UserError | OSError):
                raise outcome
        return outcomes

    def lead(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank and give every rank its result."""
        results: list[Any] = self.gather(lambda: work() if self.leads else None)
        return results[0]

    def barrier(self) -> None:
        self.gather(lambda: None)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum over ranks, in place, on the device."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrite with the first rank's, on the device."""
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def concatenate(self, tensor: torch.Tensor) -> torch.Tensor:
        """All ranks' tensors, of one shape, joined on the device."""
        if self.size == 1:
            return tensor
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor.contiguous())
        return torch.cat(parts)

    def vote(self, *values: int) -> Callable[[], list[int]]:
        """Start finding each value's greatest over ranks. Call the result to wait for them."""
        votes = torch.tensor(values)
        if self.size == 1:
            return votes.tolist
        work = dist.all_reduce(votes, dist.ReduceOp.MAX, self.host_group, async_op=True)

        def result() -> list[int]:
            work.wait()
            return votes.tolist()

        return result


@contextmanager
def join(engine: EngineConfig) -> Iterator[World]:
    """Meet the other ranks, as torchrun's environment variables describe them."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = hardware.choose_device(engine.device, int(os.environ.get("LOCAL_RANK", 0)))
    hardware.tune(device, local_size)
    if size == 1:
        yield World(device)
        return
    timeout = timedelta(seconds=engine.timeout_seconds)
    lost = Fault(
        f"Rank {rank} lost contact with another rank, which has ended or has been silent for "
        f"engine.timeout_seconds={engine.timeout_seconds:g}. The same command resumes."
    )
    if master := os.environ.get("MASTER_ADDR"):
        # Gloo would go by the host's name, which many hosts resolve to loopback.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", host.interface(host.own_towards(master)))
    try:
        store = _meet(rank, size, max(timeout, MEETING))
        dist.init_process_group(backend_for(device), None, timeout, size, rank, store)
        votes, patient, pulse = (
            dist.new_group(None, limit, "gloo") for limit in (timeout, PATIENCE, timeout)
        )
        with Heartbeat(pulse, lost, dist.destroy_process_group):
            yield World(device, rank, size, local_size, votes, patient)
    except RuntimeError as error:
        if "connectFullMesh" in str(error):
            raise Fault(
                f"Rank {rank} cannot connect to another rank. Unless that one has died, name the interface "
                "that joins the hosts in GLOO_SOCKET_IFNAME, and let their firewalls pass it."
            ) from None
        if isinstance(error, dist.DistNetworkError | dist.DistStoreError) or LOST_PEER.search(str(error)):
            raise lost from None
        raise


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def _meet(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A store of this start's own, once all ranks are there.

    torchrun keeps its store over restarts, and a rank would find the dead ranks' addresses in it. So each
    rank leaves a new word, and the first rank answers under that word with the name of a new part.
    """
    store, _, _ = next(
        dist.rendezvous(os.environ.get(host.RENDEZVOUS, "env://"), rank, size, timeout=timeout)
    )
    store.set_timeout(timeout)
    word = uuid.uuid4().hex
    if rank:
        store.set(f"word/{rank}", word)
        word = store.get(f"answer/{word}").decode()
        store.add(f"{word}/arrived", 1)
    else:
        deadline = time.monotonic() + timeout.total_seconds()
        while store.add(f"{word}/arrived", 0) < size - 1:
            if time.monotonic() > deadline:
                raise dist.DistStoreError("not all ranks came")
            for theirs in set(store.multi_get([f"word/{other}" for other in range(1, size)])):
                store.set(f"answer/{theirs.decode()}", word)
            time.sleep(0.02)
    return dist.PrefixStore(word, store)
