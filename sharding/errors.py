"""The errors that every command shows without a traceback, and their exit statuses."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

MISTAKE = 2
"""The exit status of a command that would fail in the same way again. Ray ends a stranded process with 1."""
BUG = 70
"""That of a crash that would recur: EX_SOFTWARE."""
FAULT = 75
"""That of a command that is worth starting again: EX_TEMPFAIL."""
BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError)
"""Exceptions that come from the code, and not from the hardware or the network."""
# What NFS, Lustre and FUSE mounts report while their server is away.
_PASSING = "EAGAIN EBUSY ECOMM ECONNABORTED EHOSTDOWN EHOSTUNREACH EIO ENETDOWN ENETUNREACH ENOTCONN"
_PASSING += " EREMOTEIO ESHUTDOWN ESTALE ETIMEDOUT"
_MAX_QUOTED = 200
_MAX_MESSAGE = 2000


class UserError(Exception):
    """Something the user can put right. The message names the file, the place and the remedy."""


class Fault(UserError):
    """Another process, a host or the storage has failed. The command itself is right."""


class Damaged(UserError):
    """A file has been read without an error, and its content is wrong."""


def is_passing(error: BaseException) -> bool:
    """Whether this is a failure of the file system that may be gone on another attempt."""
    return isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _PASSING.split()


def exit_status(error: BaseException) -> int:
    """For a `UserError` or an `OSError`."""
    return FAULT if isinstance(error, Fault) or is_passing(error) else MISTAKE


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
    otherwise = "Check the storage, and run again." if is_passing(error) else "Check the path."
    return f"{error.strerror or error}. {remedies.get(error.errno or 0, otherwise)}"


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


@contextmanager
def reported() -> Iterator[None]:
    """End the program with a line or two for a user's mistake, a fault, or a refusal by the file system."""
    try:
        yield
    except UserError as error:
        _refuse(str(error), exit_status(error))
    except OSError as error:
        if not error.strerror:
            raise
        place = f"{error.filename}: " if error.filename else ""
        _refuse(place + cause(error), exit_status(error))


def _refuse(message: str, status: int) -> NoReturn:
    print(f"error: {_shortened(message, _MAX_MESSAGE)}", file=sys.stderr)
    sys.exit(status)
