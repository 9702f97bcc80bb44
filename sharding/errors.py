"""The error that every command shows without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

MISTAKE = 2
"""The exit status of a command that would fail in the same way again. Ray ends a stranded process with 1."""


class UserError(Exception):
    """Something the user can put right. The message names the file, the place and the remedy."""


@contextmanager
def reported() -> Iterator[None]:
    """End the program with a line or two for a user's mistake, or for a refusal by the file system."""
    try:
        yield
    except UserError as error:
        _refuse(str(error))
    except OSError as error:
        if not error.strerror:
            raise
        place = f"{error.filename}: " if error.filename else ""
        _refuse(f"{place}{error.strerror}. Check the path, its permissions and the free space.")


def _refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(MISTAKE)
