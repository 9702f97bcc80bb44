"""Where the wall time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Seconds by stage. Time in an inner stage does not count for the outer one."""

    def __init__(self, stage: str) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._stage, self._since = stage, time.perf_counter()

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        outer = self._switch(stage)
        try:
            yield
        finally:
            self._switch(outer)

    def read(self, *stages: str) -> list[float]:
        """The seconds of these stages so far."""
        self._switch(self._stage)
        return [self._seconds.get(stage, 0.0) for stage in stages]

    def take(self) -> dict[str, float]:
        """The seconds since they were last taken."""
        self._switch(self._stage)
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds

    def _switch(self, stage: str) -> str:
        now, previous = time.perf_counter(), self._stage
        self._seconds[previous] += now - self._since
        self._stage, self._since = stage, now
        return previous
