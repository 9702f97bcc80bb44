"""File locks that end with their holder, also on a file system without `flock`."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from sharding.errors import FAULT, UserError

LEASE_SECONDS = 60.0
"""Without `flock`, the time after which a holder that gives no sign of life loses its lock."""
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def held(path: Path, timeout: float = -1, poll_seconds: float = 0.05, outwait: bool = True) -> Iterator[None]:
    """Hold the lock `path`, or raise `filelock.Timeout`. With a negative `timeout`, wait for ever.

    Without `flock` the lock is a lease, which a thread renews. Only time tells whether its holder is dead,
    so with `outwait` the wait is at least as long as a lease lasts.
    """
    with ExitStack() as stack:
        try:
            lock = FileLock(path, fallback_to_soft=False)
            stack.enter_context(lock.acquire(timeout, poll_seconds))
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            lease = SoftFileLease(
                f"{path}.lease", lease_duration=LEASE_SECONDS, on_compromise=lambda _: _give_way(path)
            )
            wait = max(timeout, 1.5 * LEASE_SECONDS) if outwait and timeout >= 0 else timeout
            stack.enter_context(lease.acquire(wait, poll_seconds))
        yield


@contextmanager
def held_or_refused(path: Path, refusal: str) -> Iterator[None]:
    """Hold the lock `path`, or raise a `UserError` if another process does."""
    with ExitStack() as stack:
        try:
            stack.enter_context(held(path, timeout=0))
        except Timeout:
            raise UserError(refusal) from None
        yield


def _give_way(path: Path) -> None:
    """Another job may be writing by now, so this one must not write again, even to clean up."""
    print(f"error: This process has lost the lock {path}. The same command resumes.", file=sys.stderr)
    os._exit(FAULT)
