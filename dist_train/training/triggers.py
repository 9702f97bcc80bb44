"""When to save and when to stop. Signals and clocks differ between ranks, so the ranks vote."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from dist_train.config.schema import CheckpointConfig
from dist_train.runtime.interrupts import on_signal
from dist_train.runtime.world import World


class Triggers:
    def __init__(self, steps: range, config: CheckpointConfig, world: World) -> None:
        self.steps, self.config, self.world = steps, config, world
        self.signal = 0
        """The signal for which all ranks have agreed to stop before the last step, or 0."""
        self._received: list[int] = []
        self._saved_at = time.monotonic()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        with on_signal(self._received.append):
            yield

    def __iter__(self) -> Iterator[int]:
        """The steps, up to a stop. A step's vote is cast as it begins, and travels while it is computed."""
        for step in self.steps:
            overdue = time.monotonic() - self._saved_at > 60 * self.config.every_minutes
            self._votes = self.world.vote(max(self._received, default=0), overdue)
            yield step
            if self.save_due(step):
                self._saved_at = time.monotonic()
            if step + 1 < self.steps.stop and (signal := self._votes()[0]):
                self.signal = signal
                return

    def save_due(self, step: int) -> bool:
        """Whether to save after the current `step`. All ranks get the same answer."""
        every = self.config.every_steps
        return any(self._votes()) or step + 1 == self.steps.stop or bool(every and (step + 1) % every == 0)
