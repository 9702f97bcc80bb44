"""How a job ends early: in an orderly stop for a signal, by a user's mistake, or by a fault."""

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sharding import retries
from sharding.errors import BUG, BUGS, FAULT, reported
from sharding.signals import SIGNALS


class Stopped(SystemExit):
    """The job has stopped for a signal, and exits with the status that a shell would report for it."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


@contextmanager
def on_signal(handler: Callable[[int], None]) -> Iterator[None]:
    """Python delivers signals to the main thread only, so elsewhere this does nothing."""
    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()

    def receive(number: int, _frame: object) -> None:
        retries.HURRY.set()
        handler(number)

    before = {number: signal.signal(number, receive) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
        retries.HURRY.clear()


def stop_now(number: int) -> None:
    raise Stopped(number)


@contextmanager
def exit_statuses() -> Iterator[None]:
    """Report errors, and exit so that a launcher can tell a fault from a mistake or a bug."""
    try:
        with reported():
            yield
    except Exception as error:
        traceback.print_exc()
        # torch reports a failing GPU or network as a RuntimeError.
        recurs = isinstance(error, (*BUGS, ImportError, NotImplementedError, RecursionError, ValueError))
        sys.exit(BUG if recurs else FAULT)
