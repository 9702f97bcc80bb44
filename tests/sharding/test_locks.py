"""Locks on a file system without `flock`, for which a failing system call stands in."""

import errno
import fcntl
import multiprocessing
import os
import signal
import time

import pytest
from filelock import Timeout

from sharding import locks
from sharding.errors import FAULT


@pytest.fixture(autouse=True)
def no_flock(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)


def test_a_live_holder_keeps_its_lock_and_a_silent_one_loses_it_and_ends(tmp_path):
    forks = multiprocessing.get_context("fork")
    holding = forks.Event()

    def hold():
        with locks.held(tmp_path / "lock"):
            holding.set()
            time.sleep(60)

    holder = forks.Process(target=hold, daemon=True)
    holder.start()
    try:
        assert holding.wait(30)
        with pytest.raises(Timeout), locks.held(tmp_path / "lock", timeout=0):
            pass
        os.kill(
            holder.pid, signal.SIGSTOP
        )  # Like a dead host, and unlike a dead process, it only falls silent.
        with locks.held(tmp_path / "lock", timeout=0):
            os.kill(holder.pid, signal.SIGCONT)
            holder.join(30)
        assert holder.exitcode == FAULT
    finally:
        holder.kill()


def test_sharding_leaves_no_lease_behind(forty, out):
    assert forty(out).images == 40
    assert not list(out.rglob("*lock*"))
