"""Turning a pre-emption signal or Ctrl-C into an orderly stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Stopped(SystemExit):
    """The job has stopped for a signal, and exits with the status that a shell would report for it."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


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
