import errno
import fcntl
import re
import shutil
import socket

import pytest
from typer.testing import CliRunner

from launcher.cli import app
from launcher.commands import doctor
from sharding.errors import UserError
from tests.support.forked import Ranks


def run_doctor(words):
    app(["doctor", *words])


def test_a_sound_host_passes_and_is_left_as_it_was(job, tmp_path):
    output = Ranks(job.words({"engine.name": "deepspeed"}), main=run_doctor).finish()
    checks = [
        "versions",
        "devices",
        "shared memory",
        "data.train",
        "data.val",
        "run.dir",
        "exposure.cache_dir",
        "weights",
        "pool",
    ]
    assert re.findall("^ok +(.*?):", output, re.MULTILINE) == checks
    assert not list(tmp_path.iterdir())


def test_each_problem_comes_with_its_remedy(job, drawn, tmp_path, monkeypatch):
    shard = next(shutil.copytree(drawn.full, tmp_path / "copy").rglob("*.tar"))
    shard.unlink()
    (tmp_path / "file").touch()
    version = doctor._version
    monkeypatch.setattr(doctor, "_version", lambda name: "1.15.1" if name == "faiss-gpu" else version(name))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        changes = {
            "data.train": tmp_path / "copy",
            "run.dir": tmp_path / "file" / "run",
            "data.workers": 100_000,
            "data.image_size": 4096,
            "exposure.ray_address": f"127.0.0.1:{silent.getsockname()[1]}",
        }
        result = CliRunner().invoke(app, ["doctor", *job.words(changes)])
    assert result.exit_code == 1
    problems = dict(re.findall("^PROBLEM (.*?): (.*)", result.output, re.MULTILINE))
    remedies = {
        "versions": "Uninstall both",
        "shared memory": "--shm-size",
        "data.train": f"{shard} is missing. Restore",
        "run.dir": "move run.dir",
        "pool": "Start it, or correct the address",
    }
    assert problems.keys() == remedies.keys()
    assert all(remedy in problems[name] for name, remedy in remedies.items())


def test_a_missing_or_old_package_is_named(job, monkeypatch):
    version = doctor._version
    monkeypatch.setattr(doctor, "_version", lambda name: {"deepspeed": None}.get(name, version(name)))
    assert "deepspeed" not in doctor._versions(job.config())
    with pytest.raises(UserError, match=r"deepspeed is missing\. pip install 'deepspeed"):
        doctor._versions(job.config({"engine.name": "deepspeed"}))
    monkeypatch.setattr(doctor, "_version", lambda name: {"timm": "0.9"}.get(name, version(name)))
    with pytest.raises(UserError, match=r"timm is 0\.9"):
        doctor._versions(job.config())


def test_storage_without_flock_passes_and_one_without_locks_or_renames_does_not(job, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert "takes locks" in doctor._storage("run.dir", job.config())
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with pytest.raises(UserError, match="Cannot lock a file"):
        doctor._storage("run.dir", job.config())
    monkeypatch.undo()
    monkeypatch.setattr("pathlib.Path.replace", unsupported)
    with pytest.raises(UserError, match="Cannot replace a file"):
        doctor._storage("run.dir", job.config())
