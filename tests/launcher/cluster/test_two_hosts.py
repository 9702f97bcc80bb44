"""torchrun, `ray-node` and `launch ray` on two hosts."""

import re
import signal
import sys
from pathlib import Path

import pytest

from sharding.errors import MISTAKE
from tests.support.forked import gone, steps_logged, until
from tests.support.hosts import SOFTEXPOSURE
from tests.support.plants import same_bits

JOB = {"loss.name": "se", "data.val": None, "checkpoint.every_steps": 5}
ENDLESS = JOB | {"train.epochs": 10_000}
RANK = r"^\S+ -\w -m dist_train"


def start_node(host, folder, *options):
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,sendto",
        "-o",
        folder / f"{host.name}.trace",
    ]
    node = ["ray-node", f"--bind={host.address}", f"--token-file={folder / 'token'}", *options]
    host.variables["RAY_AUTH_TOKEN_PATH"] = str(folder / "token")
    return host.start(*trace, *SOFTEXPOSURE, *node)


def ready(node):
    return node.wait_for(r"exposure.ray_address=(\S+)\n")[1]


@pytest.fixture
def cluster(hosts, tmp_path):
    """The address of a Ray with a node on each host. Neither may contact a third address."""
    address = ready(start_node(hosts[0], tmp_path))
    ready(start_node(hosts[1], tmp_path, f"--join={address}"))
    yield address
    for host in hosts:
        host.die()
    calls = "".join(trace.read_text() for trace in tmp_path.glob("*.trace"))
    contacted = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(?:::ffff:)?(.*?)"', calls))
    assert contacted - {"127.0.0.1", "::1"} == {host.address for host in hosts}
    token = (tmp_path / "token").read_text()
    assert not any(token in log.read_text() for log in tmp_path.glob("*.log"))


def trains_on(job, program, steps=5):
    goal = steps_logged(job.folder) + steps
    until(lambda: steps_logged(job.folder) >= goal or program.process.poll() is not None, program.output)
    assert steps_logged(job.folder) >= goal, program.output()


def saves(job, program):
    until(
        lambda: any(job.folder.glob("checkpoints/step-*")) or program.process.poll() is not None,
        program.output,
    )
    assert program.process.poll() is None, program.output()


def test_torchrun_spreads_the_pool_restarts_a_rank_and_ends_at_a_cut(job, hosts, cluster):
    pool = {"exposure.actors": 4, "exposure.ray_address": cluster, "engine.timeout_seconds": 20}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    torchrun += [f"--master-addr={hosts[0].address}", "--master-port=29500"]
    agents = [
        host.start(*torchrun, f"--node-rank={number}", "-m", "dist_train", *job.words(ENDLESS | pool))
        for number, host in enumerate(hosts)
    ]
    saves(job, agents[0])
    assert [len(host.processes("^ray::SliceActor")) for host in hosts] == [2, 2]

    hosts[1].processes(RANK)[0].kill()
    agents[0].wait_for("Resuming from step")
    trains_on(job, agents[0])

    hosts[1].run("ip", "link", "set", "wire", "down")
    for number, agent in enumerate(agents):
        assert agent.wait() != 0
        assert f"Rank {number} lost contact with another rank" in agent.output()


def test_launch_ray_restarts_from_the_checkpoint_and_saves_at_ctrl_c(job, start, hosts, cluster, tmp_path):
    settings = JOB | {"train.epochs": 30}
    run = tmp_path / "it's a $(run)"
    words = job.words(settings | {"run.dir": run.name, "exposure.ray_address": cluster})
    job.folder = run
    hosts[0].variables["HF_TOKEN"] = "hush-hush"
    launcher = hosts[0].start(*SOFTEXPOSURE, "launch", "ray", "--nodes=2", *words)
    saves(job, launcher)
    (rank,) = hosts[1].processes(RANK)
    rank.suspend()
    assert rank.environ()["HF_TOKEN"] == "hush-hush"
    assert "hush-hush" not in launcher.output() and not any(host.processes("hush-hush") for host in hosts)
    token = (tmp_path / "token").read_text()
    # The launcher is a driver, not one of the Ray's own processes: docs/clusters.md states its open port.
    (driver,) = hosts[0].processes(r"^\S+ -m launcher launch")
    pid = re.search(r"NSpid:.*\s(\d+)", Path(f"/proc/{driver.pid}/status").read_text())[1]
    for host, but in zip(hosts, [f"pid={pid},", "^$"], strict=True):
        assert len(host.processes("^ray::SliceActor")) == 1
        assert host.listening(but) - {"127.0.0.1", "::1"} == {host.address}
        assert not host.processes(token)
    rank.kill()
    launcher.wait_for("(?s)killed by signal 9.*Restarting from the last checkpoint.*Resuming from step")
    trains_on(job, launcher, 1)
    launcher.signal(signal.SIGINT)
    assert launcher.wait() == 130, launcher.output()
    assert "Stopped and saved" in launcher.output()
    assert gone([process for host in hosts for process in host.processes(f"{RANK}|^ray::(Node|Slice)Actor")])

    start(settings | {"run.dir": run}, 2).finish()
    start(settings, 2).finish()
    assert same_bits(run, tmp_path / "run")


def test_launch_ray_finishes_a_job_and_does_not_repeat_a_mistake(job, hosts, cluster, tmp_path):
    launch = [*SOFTEXPOSURE, "launch", "ray", "--nodes=2"]
    settings = {"loss.name": "ne", "exposure.ray_address": cluster, "train.epochs": 1}
    (tmp_path / "private").mkdir()
    hosts[1].run("mount", "-t", "tmpfs", "tmpfs", tmp_path / "private")
    refused = hosts[0].start(*launch, *job.words(settings | {"run.dir": tmp_path / "private"}))
    assert refused.wait() == MISTAKE
    assert re.fullmatch(
        r"(error: Rank \d does not see .* Put run.dir on storage that all .*\n){1,2}", refused.output()
    )

    assert "on 101 images" in hosts[1].run(*launch, *job.words(settings))

    (tmp_path / "wrong").write_text("0" * 64)
    stranger = hosts[0].start(
        "env", f"RAY_AUTH_TOKEN_PATH={tmp_path / 'wrong'}", *launch, *job.words(settings)
    )
    assert stranger.wait() == MISTAKE
    assert "error: Cannot use Ray" in stranger.output() and "Traceback" not in stranger.output()


def test_launch_ray_waits_for_a_node_to_replace_a_dead_one(job, hosts, cluster, tmp_path):
    settings = ENDLESS | {"loss.name": "ne", "exposure.ray_address": cluster}
    launcher = hosts[0].start(*SOFTEXPOSURE, "launch", "ray", "--nodes=2", *job.words(settings))
    saves(job, launcher)
    hosts[1].processes(r"^\S+ -m launcher ray-node")[0].kill()
    launcher.wait_for("Node . of the job has died")
    ready(start_node(hosts[1], tmp_path, f"--join={cluster}"))
    launcher.wait_for("Resuming from step")
    trains_on(job, launcher)
    ranks = [process for host in hosts for process in host.processes(RANK)]
    launcher.signal(signal.SIGKILL)
    assert len(ranks) == 2 and gone(ranks)


def test_two_heads_that_start_together_on_one_host_get_ports_of_their_own(hosts, tmp_path):
    host = hosts[0]
    node = [*SOFTEXPOSURE, "ray-node", f"--bind={host.address}"]
    heads = [host.start(*node, f"--token-file={tmp_path / name}") for name in "ab"]
    assert len(set(map(ready, heads))) == 2
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600
    processes = host.processes("ray")
    for head in heads:
        head.signal(signal.SIGTERM)
    assert [head.wait() for head in heads] == [0, 0]
    assert gone(processes)
