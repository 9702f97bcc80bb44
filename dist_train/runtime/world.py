"""The ranks of a job, and their collective operations outside the gradient exchange."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sharding.errors import UserError

T = TypeVar("T")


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
    setup_group: Any = None
    """For set-up, in which one rank may work for hours while the others wait. The heartbeat guards it."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and give each all the results. One rank's mistake stops them all."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            outcome: T | Exception = work()
        except (UserError, OSError) as error:
            outcome = error
        dist.all_gather_object(outcomes, outcome, self.setup_group)
        for outcome in outcomes:
            if isinstance(outcome, UserError | OSError):
                raise outcome
        return outcomes

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on the main rank and give every rank its result."""
        results: list[Any] = self.gather(lambda: work() if self.is_main else None)
        return results[0]

    def main_first(self, work: Callable[[], T]) -> T:
        """Run `work` on the main rank and then on the others, so that only one downloads what it needs."""
        results: list[T] = []
        self.run_on_main(lambda: results.append(work()))
        self.gather(lambda: None if self.is_main else results.append(work()))
        return results[0]

    def add_up(self, work: Callable[[], Sequence[torch.Tensor]]) -> list[torch.Tensor]:
        """Run `work` on every rank, however long it takes, and sum each of its tensors over the ranks."""
        results: list[torch.Tensor] = []
        self.gather(lambda: results.extend(work()))
        return [self.sum(tensor.contiguous()) for tensor in results]

    def barrier(self) -> None:
        self.gather(lambda: None)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum over ranks, in place, on the device."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrite with the main rank's, on the device."""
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
