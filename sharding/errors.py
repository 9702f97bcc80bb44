"""The error that every command shows without a traceback."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

MISTAKE = 2
"""The exit status of a command that would fail in the same way again. Ray ends a stranded process with 1."""
_MAX_QUOTED = 200
_MAX_MESSAGE = 2000


class UserError(Exception):
    """Something the user can put right. The message names the file, the place and the remedy."""


def quoted(text: object) -> str:
    """A user's value, short enough for a message."""
    return _shortened(repr(text), _MAX_QUOTED)


def cause(error: OSError) -> str:
    """Why the file system refused, and what to do about it."""
    remedies = {
        errno.ELOOP: "A link on that path leads back to itself: remove or correct it.",
        errno.ENOSPC: "Free some space.",
        errno.EDQUOT: "Free some space.",
        errno.EACCES: "Check its permissions.",
        errno.EPERM: "Check its permissions.",
        errno.EMFILE: "Raise `ulimit -n`.",
    }
    return f"{error.strerror or error}. {remedies.get(error.errno or 0, 'Check the path.')}"


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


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
        _refuse(place + cause(error))


def _refuse(message: str) -> NoReturn:
    print(f"error: {_shortened(message, _MAX_MESSAGE)}", file=sys.stderr)
    sys.exit(MISTAKE)
