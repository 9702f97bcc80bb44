"""A file that cannot be read is not a damaged one."""

import errno
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from dist_train.exposure import cache
from dist_train.runs.checkpoints import Checkpoints
from dist_train.runtime import files
from dist_train.runtime.interrupts import exit_statuses, on_signal
from sharding import retries
from sharding.errors import BUG, FAULT, MISTAKE, Damaged, Fault

STALE = OSError(errno.ESTALE, "Stale file handle")
UNREADABLE = Path("/proc/self/mem")
"""Reading its first byte gives a real EIO."""
needs_linux = pytest.mark.skipif(not UNREADABLE.exists(), reason="needs /proc")


@pytest.fixture
def checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "WAITS", (0, 0, 0))
    saved = Checkpoints(tmp_path, 2)
    for step in 1, 2:
        saved.save(step, {"weight": torch.ones(3)})
    return saved


def failing(real, *errors):
    left = list(errors)

    def call(*arguments, **options):
        if left:
            raise left.pop()
        return real(*arguments, **options)

    return call


def test_a_stale_handle_costs_no_checkpoint(checkpoints, monkeypatch):
    monkeypatch.setattr(files, "safe_open", failing(files.safe_open, *[FileNotFoundError()] * 2))
    monkeypatch.setattr(Path, "open", failing(Path.open, STALE, STALE))
    monkeypatch.setattr(Path, "iterdir", failing(Path.iterdir, STALE))
    assert checkpoints.newest_good() == 2 and checkpoints.steps() == [1, 2]


@needs_linux
def test_a_lasting_read_error_is_a_fault_that_sets_nothing_aside(checkpoints):
    checkpoints.path(3).symlink_to(UNREADABLE)
    for read in checkpoints.newest_good, lambda: cache.load(checkpoints.path(3)):
        with pytest.raises(Fault, match="Input/output error") as caught:
            read()
        assert "Delete" not in str(caught.value)
    assert checkpoints.steps() == [1, 2, 3]


def test_only_wrong_content_is_damage(checkpoints, tmp_path):
    checkpoints.path(2).write_bytes(b"cut")
    assert checkpoints.newest_good() == 1 and checkpoints.path(2).with_suffix(".damaged").exists()
    cache.save(array := tmp_path / "a.npy", np.ones(99))
    array.write_bytes(array.read_bytes()[:-8])
    with pytest.raises(Damaged, match="Delete"):
        cache.load(array)


@needs_linux
def test_a_signal_ends_the_wait(monkeypatch):
    monkeypatch.setattr(retries, "WAITS", (0,) * retries.BRIEF + (60,))
    monkeypatch.setattr(retries, "time", type("Clock", (), {"monotonic": lambda: 0, "sleep": lambda _: None}))
    received = []
    timer = threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    with on_signal(received.append), pytest.raises(Fault):
        timer.start()
        retries.reading(UNREADABLE, UNREADABLE.read_bytes)
    assert received == [signal.SIGUSR1] and not retries.HURRY.is_set()


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (STALE, FAULT),
        (RuntimeError("CUDA error"), FAULT),
        (OSError(errno.ENOSPC, "No space"), MISTAKE),
        (TypeError(), BUG),
    ],
)
def test_only_what_may_pass_asks_for_a_restart(error, status):
    with pytest.raises(SystemExit) as ended, exit_statuses():
        raise error
    assert ended.value.code == status
