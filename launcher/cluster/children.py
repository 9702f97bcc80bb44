"""Child processes that do not outlive their launcher."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

PR_SET_PDEATHSIG = 1


def python(*arguments: str) -> list[str]:
    """This interpreter, told not to import from the current folder."""
    return [sys.executable, "-P", "-m", *arguments]


def start(command: Sequence[str], variables: Mapping[str, str], **options: Any) -> subprocess.Popen[str]:
    """An orphaned rank would keep the run folder locked, so on Linux it dies with the calling thread."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        if prctl:
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    environment = {**os.environ, **variables}
    return subprocess.Popen(command, env=environment, preexec_fn=prepare, errors="replace", **options)
