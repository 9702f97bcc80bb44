"""Waiting out a store's or a file system's passing failures, and no others."""

import os
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar

from sharding.errors import Fault, is_passing

PATIENCE = 900
"""Seconds. Less than the default `engine.timeout_seconds`, for which the other ranks wait meanwhile."""
WAITS: tuple[float, ...] = (0.1, 0.5, 2, 5, 10, 20, *[30] * 30)
"""Seconds before each further attempt."""
BRIEF = 4
"""The further attempts that are made where waiting for long would be wrong."""
HURRY = threading.Event()
"""Set while the process should stop for a signal."""
_NOTICE_SECONDS = 60
# By name, so that no store's package is imported: the base classes in aiohttp, botocore, httpx and requests.
_NETWORK = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "TimeoutError",
    "TransportError",
}
_LASTING = {"SSLCertVerificationError", "ClientSSLError", "UnsupportedProtocol"}
_jitter = random.Random()
_noticed = -float("inf")

T = TypeVar("T")


def patiently(action: Callable[[], T], what: str, known: bool = True) -> T:
    """Repeat `action` while it fails in a way that may pass, and raise a `Fault` when patience ends.

    `what` completes "cannot ...". A store that is not `known` to have answered may just be mistyped.
    """
    deadline, attempts = time.monotonic() + PATIENCE, 0
    while True:
        try:
            return action()
        except Exception as error:
            short = isinstance(error, EOFError)  # A reply that was cut, or else a file that is.
            if not (short or _may_pass(error)) or (short and attempts >= min(BRIEF, len(WAITS))):
                raise
            status, headers = reply_of(error)
            # The library's own words may hold a signed URL.
            reason = f"HTTP {status}" if status else _reason(error)
        patient = (known or status or is_restart()) and not HURRY.is_set()
        left = deadline - time.monotonic()
        if left <= 0 or attempts >= len(WAITS) or (attempts >= BRIEF and not patient):
            raise Fault(f"cannot {what}: {reason}. Check the storage and its address, and run again.")
        wait = min(max(WAITS[attempts], _asked_wait(headers)) * _jitter.uniform(1, 1.2), left)
        if wait > 5:
            _notice(f"cannot {what}: {reason}. Trying again for up to {left:.0f} seconds.")
        if HURRY.wait(wait):
            time.sleep(min(wait, 1))
        attempts += 1


def reading(path: Path, read: Callable[[], T]) -> T:
    """`patiently` for a local or mounted file."""
    return patiently(read, f"read {path}")


def reply_of(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The status and headers of the HTTP reply behind `error`, in whichever client's spelling."""
    for each in _causes(error):
        response: Any = getattr(each, "response", None)
        if isinstance(response, dict):
            about = response.get("ResponseMetadata", {})
            status, headers = about.get("HTTPStatusCode"), about.get("HTTPHeaders")
        elif response is not None:
            status, headers = getattr(response, "status_code", None), getattr(response, "headers", None)
        else:
            status = getattr(each, "status", None) or getattr(each, "code", None)
            headers = getattr(each, "headers", None)
        # aiohttp's own errors, such as for a cut reply, have the status 400 but no headers.
        if isinstance(status, int) and status >= 300 and headers is not None:
            return status, {name.lower(): value for name, value in headers.items()}
    return None, {}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _may_pass(error: BaseException) -> bool:
    if status := reply_of(error)[0]:
        # S3 reports a stalled upload as 400.
        return status in (408, 429) or (status >= 500 and status != 501) or isinstance(error, TimeoutError)
    kinds = {kind.__name__ for each in _causes(error) for kind in type(each).__mro__}
    return not kinds & _LASTING and (bool(kinds & _NETWORK) or any(map(is_passing, _causes(error))))


def _reason(error: BaseException) -> str:
    *_, first = _causes(error)
    return getattr(first, "strerror", None) or type(first).__name__


def _asked_wait(headers: Mapping[str, str]) -> float:
    """Seconds, from `Retry-After`, or from the `RateLimit` that the Hugging Face Hub sends."""
    after = headers.get("retry-after", "").strip()
    if after.isdecimal():
        return float(after)
    with suppress(ValueError):
        return parsedate_to_datetime(after).timestamp() - time.time()
    spent = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(spent[1]) if spent else 0


def is_restart() -> bool:
    """Whether a launcher has started this job before, in which case its addresses were right."""
    return any(os.environ.get(f"{name}_RESTART_COUNT", "0") != "0" for name in ("TORCHELASTIC", "SLURM"))


def _notice(message: str) -> None:
    global _noticed
    if time.monotonic() - _noticed > _NOTICE_SECONDS:
        _noticed = time.monotonic()
        print(f"warning: {message}", file=sys.stderr, flush=True)
