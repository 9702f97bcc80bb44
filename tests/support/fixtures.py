import os
import shutil
import subprocess

import pytest

from tests.support.forked import Ranks
from tests.support.hosts import two_hosts


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    """Two hosts on a network of their own, which share the file system."""
    programs = all(map(shutil.which, ["unshare", "nsenter", "ip", "strace", "cc"]))
    if os.geteuid() or not programs or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs root with namespaces, unshare, nsenter, ip, strace and cc")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with two_hosts(tmp_path) as pair:
        yield pair


@pytest.fixture
def gate(tmp_path):
    """The file that lets a held rank go on."""
    return tmp_path / "gate"


@pytest.fixture
def start(job):
    """Starts the tiny job, with changed settings, as forked ranks. None of them outlives the test."""
    started = []

    def start(changes=None, count=1, prepare=None, **options):
        started.append(Ranks(job.words(changes), count, prepare, **options))
        return started[-1]

    yield start
    for ranks in started:
        ranks.kill()
