"""Where the commands' log goes. A program that uses the Python API sets up `logging` for itself."""

import logging
import os

LOGGER = logging.getLogger("dist_train")


class _Printer(logging.Handler):
    """Unlike a StreamHandler it looks up `sys.stdout` each time, which a progress bar replaces."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), flush=True)


def log_to_stdout() -> None:
    """All ranks log alike, so only the main rank's lines are shown."""
    LOGGER.handlers, LOGGER.propagate = [_Printer()], False
    LOGGER.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
