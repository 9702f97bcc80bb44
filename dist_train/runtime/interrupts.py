"""How a job ends early: in an orderly stop for a signal, by a user's mistake, or by a fault."""

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sharding.errors import UserError, reported
from sharding.signals import SIGNALS

FAULT = 75
"""The exit status of a rank that is worth starting again: EX_TEMPFAIL."""


class Stopped(SystemExit):
    """The job has stopped for a signal, and exits with the status that a shell would report for it."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class Fault(UserError):
    """Another process or host has failed. The command itself is right."""


@contextmanager
def on_signal(handler: Callable[[int], None]) -> Iterator[None]:
    """Python delivers signals to the main thread only, so elsewhere this does nothing."""
    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda received, _: handler(received)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def stop_now(number: int) -> None:
    raise Stopped(number)


@contextmanager
def exit_statuses() -> Iterator[None]:
    """Report errors, and exit so that a launcher can tell a mistake from a fault or a crash."""
    try:
        with reported():
            try:
                yield
            except Fault as fault:
                print(f"error: {fault}", file=sys.stderr)
                sys.exit(FAULT)
    except Exception:
        traceback.print_exc()
        sys.exit(FAULT)
