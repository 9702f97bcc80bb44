"""The error that every command shows without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something the user can put right. The message names the file, the place and the remedy."""


@contextmanager
def reported() -> Iterator[None]:
    """End the program with a line or two for a user's mistake, or for a refusal by the file system."""
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if not error.strerror:
            raise
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {place}{error.strerror}. Check the path, its permissions and the free space.")
