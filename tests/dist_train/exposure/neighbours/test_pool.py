"""Real Ray, each time in a process of its own, as users start it."""

import os
import re
import shutil
import subprocess
import sys
import uuid

import numpy as np
import psutil
import pytest


def survivors(mark):
    def marked(process):
        try:
            return process.environ().get("MARK") == mark and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    return psutil.wait_procs(list(filter(marked, psutil.process_iter())), timeout=15)[1]


def neighbour_table(cache):
    (rows,) = cache.glob("embeddings-*/neighbours-*/rows.npy")
    return np.load(rows)


@pytest.mark.parametrize("recall", [1, 0.9])
def test_two_ranks_under_torchrun_share_a_pool_that_answers_like_the_local_index(job, tmp_path, recall):
    mark, settings = (
        uuid.uuid4().hex,
        {"loss.name": "se", "exposure.search": "faiss", "exposure.recall": recall},
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words = job.words(
        settings | {"exposure.actors": 3, "exposure.cache_dir": tmp_path / "pool", "data.workers": 2}
    )
    done = subprocess.run(
        [*torchrun, *meeting, "-m", "dist_train", *words],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | {"MARK": mark, "GLOO_SOCKET_IFNAME": "lo"},
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("A pool of 3 Ray actors") == 1
    assert "on 101 images" in done.stdout
    assert not survivors(mark)

    job.train(settings | {"exposure.cache_dir": tmp_path / "local", "run.dir": tmp_path / "alone"})
    assert np.array_equal(neighbour_table(tmp_path / "pool"), neighbour_table(tmp_path / "local"))


FAILING_JOB = """
import os, signal, sys
from pathlib import Path
import numpy as np, psutil, torch
from dist_train.config.schema import ExposureConfig
from dist_train.exposure.neighbours.pool import open_pool
from dist_train.exposure.embeddings import Embeddings
from dist_train.runtime.world import World

space, ids = Embeddings(Path(sys.argv[1]), False, torch.device("cpu")), np.arange(40)
try:
    with open_pool(space, ExposureConfig(k=4, centre=False, actors=2), World()) as pool:
        before = pool.submit(ids, space.stored[ids])()
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        print("listening", {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"})
        os.kill(pool.ray.get(pool.actors[0].__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
        print("same", np.array_equal(pool.submit(ids, space.stored[ids])().ids, before.ids))
        raise ZeroDivisionError
except ZeroDivisionError:
    print("left", psutil.wait_procs(family[1:], timeout=15)[1])
"""


@pytest.mark.skipif(
    os.geteuid() or not all(map(shutil.which, ["unshare", "ip", "strace"])),
    reason="needs root, unshare, ip and strace",
)
def test_a_private_ray_keeps_to_loopback_survives_a_killed_actor_and_ends_after_an_error(
    make_embeddings, clustered, tmp_path
):
    # The namespace has an address and a default route that lead nowhere, to tempt Ray.
    network = (
        "ip link set lo up && ip link add v0 type veth peer name v1 && ip addr add 192.0.2.2/24 dev v0 && "
        'ip link set v0 up && ip link set v1 up && ip route add default via 192.0.2.1 && exec "$@"'
    )
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,bind", "-o", tmp_path / "trace"]
    job = [sys.executable, "-c", FAILING_JOB, make_embeddings(clustered(100)).folder]
    done = subprocess.run(
        ["unshare", "--net", "sh", "-c", network, "sh", *trace, *job],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    listening, same, left = re.findall(r"^(?:listening|same|left) .*", done.stdout, re.MULTILINE)
    assert set(re.findall(r"'(.*?)'", listening)) in ({"127.0.0.1"}, {"127.0.0.1", "::ffff:127.0.0.1"})
    assert (same, left) == ("same True", "left []")
    calls = [line for line in (tmp_path / "trace").read_text().splitlines() if "bind(" not in line]
    contacted = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(.*?)"', "\n".join(calls)))
    assert contacted
    assert contacted <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["ddp", "deepspeed"])
def test_actors_on_the_gpu_answer_like_the_ranks_own_index(job, tmp_path, engine):
    settings = {"loss.name": "se", "engine.device": "cuda", "engine.name": engine, "data.workers": 2}
    done = job.run(settings | {"exposure.actors": 2, "exposure.cache_dir": tmp_path / "pool"})
    assert done.returncode == 0, done.stderr
    assert "A pool of 2 Ray actors" in done.stdout and "1 × cuda" in done.stdout
    job.train(settings | {"exposure.cache_dir": tmp_path / "local", "run.dir": tmp_path / "alone"})
    assert np.array_equal(*(neighbour_table(tmp_path / cache)["ids"] for cache in ("pool", "local")))
