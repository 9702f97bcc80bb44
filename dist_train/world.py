"""The ranks of a job, and what they say to each other outside the gradient exchange."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dist_train import hardware
from dist_train.config import EngineConfig
from sharding.errors import UserError

T = TypeVar("T")
RENDEZVOUS = "SOFTEXPOSURE_RENDEZVOUS"
"""Names a URL at which ranks meet, in place of torchrun's address and port."""
PATIENCE = timedelta(days=2)
LOST_PEER = re.compile(r"Connection (closed|reset)|Timed out waiting|Broken pipe")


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
    """For set-up, in which one rank may work for hours while the others wait."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def say(self, message: str) -> None:
        if self.leads:
            print(message, flush=True)

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and give each all the results. One rank's mistake stops them all."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            outcome: T | UserError = work()
        except UserError as error:
            outcome = error
        dist.all_gather_object(outcomes, outcome, self.patient_group)
        for outcome in outcomes:
            if isinstance(outcome, UserError):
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
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, os.environ.get(RENDEZVOUS), timeout, size, rank)
    try:
        groups = [dist.new_group(backend="gloo", timeout=limit) for limit in (timeout, PATIENCE)]
        yield World(device, rank, size, local_size, *groups)
    except RuntimeError as error:
        if not LOST_PEER.search(str(error)):
            raise
        raise UserError(
            f"Rank {rank} lost contact with another rank, which failed or cannot be reached. "
            "The same command resumes from the last checkpoint."
        ) from None
    finally:
        dist.destroy_process_group()
