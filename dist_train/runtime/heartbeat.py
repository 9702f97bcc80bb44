"""Ends a rank whose peers are gone, whatever its main thread is doing or waiting for."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from sharding.errors import Fault, UserError, exit_status

BEAT_SECONDS = 1.0
GRACE_SECONDS = 15.0
"""Time for the main thread to notice a failure and clean up, before the process is ended under it."""


class Heartbeat:
    """A thread on each rank tells the others every second whether the rank works, is done or has failed.

    A rank may work alone for hours, but its thread cannot be silent for longer than `group`'s time-out.
    `leave` is called at the end of the block, under the same guard, because it can hang too.
    """

    def __init__(self, group: Any, lost: Fault, leave: Callable[[], None]) -> None:
        self.group, self.leave = group, leave
        self.error: BaseException = lost
        self.failed = False
        self.leaving, self.silent, self.left = threading.Event(), threading.Event(), threading.Event()

    def __enter__(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.failed = error is not None
        if isinstance(error, UserError | OSError):
            self.error = error
        self.leaving.set()
        try:
            self.silent.wait()
            self.leave()
        finally:
            self.left.set()

    def _watch(self) -> None:
        all_done = self._beat()
        self.group = None  # Its connections close with its last reference.
        self.silent.set()
        if not all_done and not self.left.wait(GRACE_SECONDS):
            print(f"error: {self.error}", file=sys.stderr, flush=True)
            os._exit(exit_status(self.error))

    def _beat(self) -> bool:
        """Returns True once all ranks are done, and False once one has failed or is silent."""
        while True:
            leaving = self.leaving.wait(BEAT_SECONDS)
            news = torch.tensor([not leaving, self.failed], dtype=torch.uint8)
            try:
                dist.all_reduce(news, dist.ReduceOp.MAX, self.group)
            except RuntimeError:
                return False
            working, failed = news.tolist()
            if failed or not working:
                return not failed
