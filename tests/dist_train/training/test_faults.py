"""The rows of the table in docs/faults.md, each with real processes."""

import os
import re
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from dist_train import losses
from dist_train.exposure import store
from dist_train.runs import checkpoints
from dist_train.runtime import heartbeat
from dist_train.runtime.host import RENDEZVOUS
from sharding.errors import FAULT, MISTAKE
from tests.support.forked import PATIENCE, Ranks, gone, steps_logged, until
from tests.support.hosts import enter_network
from tests.support.plants import (
    ask_for_each_batch,
    at_step,
    count_calls,
    die,
    hold,
    hold_at,
    same_bits,
    together,
)

EXPOSED = {"loss.name": "se", "data.val": None, "checkpoint.every_steps": 3}
PLAIN = EXPOSED | {"loss.name": "ne"}
LOST = "lost contact with another rank"


@pytest.fixture(scope="module")
def unbroken(tiny, drawn, tmp_path_factory):
    """The run folder of two ranks that nothing has disturbed."""
    folder = tmp_path_factory.mktemp("unbroken")
    places = {"data.train": drawn.partial, "run.dir": folder / "run", "exposure.cache_dir": folder / "cache"}
    Ranks(
        [f"{key}={value}" for key, value in (tiny | EXPOSED | places).items() if value is not None], 2
    ).finish()
    return folder / "run"


def assert_same_run(job, unbroken):
    assert same_bits(job.folder, unbroken)
    rows, expected = ([(row["step"], row["loss"]) for row in job.metrics(f)] for f in (job.folder, unbroken))
    assert rows == expected


def die_writing(pattern, _rank):
    """Die with half of a file written, or with a finished journal about to be deleted."""
    replace, unlink = Path.replace, Path.unlink

    def replace_or_die(scratch, target):
        if re.search(pattern, str(target)):
            os.truncate(scratch, scratch.stat().st_size // 2)
            die()
        return replace(scratch, target)

    def unlink_or_die(path, **options):
        return (
            die()
            if re.search(pattern, f"delete {path}") and path.suffix == ".npy"
            else unlink(path, **options)
        )

    Path.replace, Path.unlink = replace_or_die, unlink_or_die


def test_sigkill_while_any_file_is_written_costs_no_bit(job, start, unbroken, tmp_path):
    files = [
        "/embeddings.npy",
        "part-128",
        "/complete",
        "/mean.npy",
        "known.npy",
        "journals/",
        "delete .*journals/",
        "step-0+6",
        "/model",
    ]
    for pattern in files:
        ranks = start(EXPOSED, 2, partial(die_writing, pattern))
        statuses = ranks.wait()
        assert -signal.SIGKILL in statuses and set(statuses) <= {-signal.SIGKILL, FAULT}, ranks.output()
        assert "Traceback" not in ranks.output()
    (job.folder / "checkpoints" / ".tmpAb12Cd").write_bytes(b"as safetensors leaves it")
    for journal in tmp_path.rglob("journals/.*"):
        os.utime(journal, (0, 0))
    start(EXPOSED, 2).finish()
    assert_same_run(job, unbroken)
    assert {path.name for path in tmp_path.rglob(".*")} <= {".lock"}


def test_a_signal_to_any_one_rank_stops_all_at_one_step(job, start, unbroken, gate):
    for step, number, rank in [(1, signal.SIGTERM, 1), (4, signal.SIGUSR1, 0), (7, signal.SIGINT, 1)]:
        gate.unlink(missing_ok=True)
        ranks = start(EXPOSED, 2, at_step(step, partial(hold, gate), rank))
        ranks.wait_for("Holding")
        os.kill(ranks.processes[rank].pid, number)
        gate.touch()
        assert ranks.wait() == [128 + number] * 2, ranks.output()
        assert f"Stopped and saved at step {step + 1}." in ranks.output()
    assert "Resuming from step 8" in start(EXPOSED, 2).finish()
    assert_same_run(job, unbroken)


def test_a_killed_actor_and_a_sigterm_to_every_process_change_no_answer(job, start, unbroken, gate, tmp_path):
    settings, second = EXPOSED | {"exposure.actors": 2, "data.workers": 2}, tmp_path / "second-gate"
    ranks = start(settings, 2, together(ask_for_each_batch, hold_at(1, gate), hold_at(4, second)))

    def actors():
        return [process for process in ranks.family(0) if process.name().startswith("ray::Slice")]

    ranks.wait_for("Holding")
    victim, other = actors()
    victim.kill()
    gate.touch()
    ranks.wait_for("(?s)Holding.*Holding")
    assert other in actors() and victim not in actors() and len(actors()) == 2
    everyone = ranks.family(0) + ranks.family(1)
    for process in everyone:
        process.terminate()
    second.touch()
    assert ranks.wait() == [128 + signal.SIGTERM] * 2, ranks.output()
    assert "Stopped and saved at step 5." in ranks.output()
    assert gone(everyone)
    start(EXPOSED, 2).finish()
    assert_same_run(job, unbroken)


@pytest.mark.parametrize("engine", ["ddp", "deepspeed"])
def test_when_a_rank_dies_the_other_says_so_and_no_loader_stays(start, gate, engine):
    ranks = start(PLAIN | {"engine.name": engine, "data.workers": 1}, 2, hold_at(2, gate))
    ranks.wait_for("Holding")
    everyone = ranks.family(0) + ranks.family(1)
    everyone[0].kill()
    assert ranks.wait() == [-signal.SIGKILL, FAULT]
    assert LOST in ranks.output(1) and "Traceback" not in ranks.output()
    assert len(everyone) == 4 and gone(everyone)


def test_a_killed_loader_process_is_explained(start, gate):
    ranks = start(PLAIN | {"data.workers": 1}, 1, hold_at(2, gate))
    ranks.wait_for("Holding")
    ranks.family(0)[1].kill()
    assert ranks.wait() == [FAULT]
    assert "A loader process was killed" in ranks.output() and "Traceback" not in ranks.output()


def hold_in(owner, name, gate, rank):
    """The main rank holds in its first call of `owner.name`, where the others wait with all patience."""

    def held(original, *arguments):
        hold(gate)
        return original(*arguments)

    heartbeat.GRACE_SECONDS = 1
    if rank == 0:
        count_calls({"store": store, "checkpoints": checkpoints}[owner], name, 1, held)


@pytest.mark.parametrize("frozen", [0, 1], ids=["the working rank", "the waiting rank"])
def test_a_rank_that_falls_silent_during_set_up_ends_the_other(start, gate, frozen):
    ranks = start(EXPOSED | {"engine.timeout_seconds": 5}, 2, partial(hold_in, "store", "_finish", gate))
    ranks.wait_for("Holding")
    ranks.family(frozen)[0].suspend()
    other = ranks.processes[1 - frozen]
    other.join(90)
    assert other.exitcode == FAULT
    assert "silent for engine.timeout_seconds=5" in ranks.output(1 - frozen)


def test_a_rank_may_work_alone_for_longer_than_the_time_out(start, gate):
    settings = PLAIN | {"engine.timeout_seconds": 8, "train.epochs": 1}
    ranks = start(settings, 2, partial(hold_in, "checkpoints", "write_tensors", gate))
    ranks.wait_for("Holding")
    time.sleep(10)
    gate.touch()
    assert "The model is in" in ranks.finish()


def cut(shard):
    os.truncate(shard, shard.stat().st_size // 2)


def changed(shard):
    data = shard.read_bytes()
    shard.write_bytes(data[:2000] + bytes(len(data) // 2) + data[2000 + len(data) // 2 :])


@pytest.mark.parametrize("damage", [cut, changed, Path.unlink], ids=["cut", "changed", "missing"])
def test_a_shard_that_is_damaged_during_a_run_or_before_it_is_named(start, drawn, tmp_path, gate, damage):
    shard = next(shutil.copytree(drawn.full, tmp_path / "copy").rglob("*.tar"))
    settings = PLAIN | {"data.train": tmp_path / "copy", "train.epochs": 4}
    during = start(settings, 2, hold_at(1, gate))
    during.wait_for("Holding")
    damage(shard)
    gate.touch()
    during.wait()
    for ranks in (during, start(settings, 2)):
        assert MISTAKE in ranks.wait() and set(ranks.wait()) <= {MISTAKE, FAULT}
        assert f"error: shard {shard} " in ranks.output() and "Traceback" not in ranks.output()


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("needs root, to mount a small file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_and_a_damaged_checkpoint_leave_the_last_good_one(start, unbroken, small_disk, gate):
    folder = small_disk / "run"
    settings = EXPOSED | {"run.dir": folder}
    ranks = start(settings, 2, hold_at(8, gate))
    ranks.wait_for("Holding")
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 100_000))
    gate.touch()
    assert ranks.wait() == [MISTAKE] * 2
    assert re.search("error: Cannot write .*No space.*The checkpoint of step 6 is kept", ranks.output(1))
    assert "Traceback" not in ranks.output()

    (small_disk / "filler").unlink()
    cut(folder / "checkpoints" / "step-000000006.safetensors")
    output = start(settings, 2).finish()
    assert re.search("step-000000006.safetensors cannot be read.*\nResuming from step 3", output)
    assert same_bits(folder, unbroken)


def spoil_every_loss(rank):
    if rank == 1:
        losses.declare("ne")(lambda logits, labels, context: logits / 0)


def test_a_loss_that_stays_not_finite_stops_all_ranks(job, start):
    ranks = start(PLAIN | {"train.epochs": 10}, 2, spoil_every_loss)
    assert ranks.wait() == [MISTAKE] * 2
    assert all("has not been finite for" in ranks.output(rank) for rank in (0, 1))
    assert not (job.folder / "model.safetensors").exists()


def test_a_second_job_is_refused_the_run_folder_and_waits_for_the_cache(job, start, unbroken, gate, tmp_path):
    first = start(EXPOSED, 2, partial(hold_in, "store", "_finish", gate))
    first.wait_for("Holding")
    same_folder = start(EXPOSED, 2)
    assert same_folder.wait() == [MISTAKE] * 2
    assert f"Another job is using {job.folder}" in same_folder.output()
    same_cache = start(EXPOSED | {"run.dir": tmp_path / "other"}, 2)
    same_cache.wait_for("Waiting for another job that is filling")
    gate.touch()
    first.finish()
    assert "Embedding" not in same_cache.finish()
    assert same_bits(job.folder, unbroken) and same_bits(tmp_path / "other", unbroken)


def go_to_own_folder(parent, rank):
    (parent / str(rank)).mkdir()
    os.chdir(parent / str(rank))


def test_relative_paths_mean_what_they_mean_to_the_first_rank(start, tmp_path):
    settings = EXPOSED | {"run.dir": "run", "exposure.cache_dir": "cache", "train.epochs": 1}
    start(settings, 2, partial(go_to_own_folder, tmp_path)).finish()
    assert (tmp_path / "0" / "run" / "model.safetensors").exists()
    assert not list((tmp_path / "1").iterdir())


def train_with_own_seed(words):
    from tests.support.forked import train

    train([*words, f"train.seed={os.environ['RANK']}"])


def test_ranks_with_different_settings_are_refused(job, start):
    ranks = start(PLAIN, 2, main=train_with_own_seed)
    assert ranks.wait() == [MISTAKE] * 2
    assert "Ranks 0 and 1 differ in train.seed" in ranks.output()
    assert not job.folder.exists()


def test_the_launcher_passes_ctrl_c_on_and_takes_its_ranks_along_when_killed(job):
    command = job.command(PLAIN | {"train.epochs": 10_000}, ranks=2)
    for number, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        before = steps_logged(job.folder)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
            try:
                until(lambda: steps_logged(job.folder) > before or launcher.poll() is not None)  # noqa: B023
                ranks = psutil.Process(launcher.pid).children()
                launcher.send_signal(number)
                output = launcher.communicate(timeout=PATIENCE)[0]
            finally:
                launcher.kill()
        assert launcher.returncode == status
        assert len(ranks) == 2 and gone(ranks)
        assert (
            "Stopped and saved" if number == signal.SIGINT else f"Resuming from step {before}\n"
        ) in output


def test_a_cut_network_ends_the_ranks_on_both_sides(start, hosts, gate):
    meeting = {RENDEZVOUS: "env://", "MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500"}
    plants = together(partial(enter_network, [host.pid for host in hosts]), hold_at(2, gate))
    ranks = start(
        PLAIN | {"engine.name": "deepspeed", "engine.timeout_seconds": 8}, 2, plants, variables=meeting
    )
    ranks.wait_for("Holding")
    hosts[1].run("ip", "link", "set", "wire", "down")
    gate.touch()
    assert ranks.wait(patience=90) == [FAULT] * 2
    assert all(LOST in ranks.output(rank) for rank in (0, 1))
