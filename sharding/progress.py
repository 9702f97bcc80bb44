"""The progress bar, with the time left. It shows only on a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

REDRAW_SECONDS = 0.1


@contextmanager
def progress(
    description: str, total: int, done: int = 0, show: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar."""
    # A launcher reads its ranks' standard error, so there only standard output is a terminal.
    on_stdout = sys.stdout.isatty()
    console = Console(stderr=not on_stdout)
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not (show and console.is_terminal),
        redirect_stdout=on_stdout,
        auto_refresh=False,  # That takes a thread, which is unsafe in a process that forks loader workers.
    )
    task, drawn_at = bar.add_task(description, total=total, completed=done), 0.0

    def advance(count: int) -> None:
        nonlocal drawn_at
        bar.advance(task, count)
        if time.monotonic() - drawn_at > REDRAW_SECONDS:
            bar.refresh()
            drawn_at = time.monotonic()

    with bar:
        yield advance
