"""How the ranks of a job meet and form their process groups."""

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from dist_train.runtime import hardware, host
from dist_train.runtime.heartbeat import Heartbeat
from dist_train.runtime.world import World
from sharding.errors import Fault

START_TIMEOUT = timedelta(minutes=5)
"""The least time that ranks get to start."""
SETUP_TIMEOUT = timedelta(days=2)
LOST_PEER = re.compile(
    r"Connection (closed|reset)|Timed out waiting|Broken pipe|NCCL communicator was aborted"
)


@contextmanager
def join(device_name: str, timeout_seconds: float) -> Iterator[World]:
    """Meet the other ranks, as torchrun's environment variables describe them."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = hardware.choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    hardware.tune(device, local_size)
    if size == 1:
        yield World(device)
        return
    timeout = timedelta(seconds=timeout_seconds)
    lost = Fault(
        f"Rank {rank} lost contact with another rank, which has ended or has been silent for "
        f"engine.timeout_seconds={timeout_seconds:g}. The same command resumes."
    )
    if master := os.environ.get("MASTER_ADDR"):
        # Gloo would go by the host's name, which many hosts resolve to loopback.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", host.interface(host.address_towards(master)))
    try:
        store = _meet(rank, size, max(timeout, START_TIMEOUT))
        dist.init_process_group(backend_for(device), None, timeout, size, rank, store)
        votes, setup, heartbeat = (
            dist.new_group(None, limit, "gloo") for limit in (timeout, SETUP_TIMEOUT, timeout)
        )
        with Heartbeat(heartbeat, lost, dist.destroy_process_group):
            yield World(device, rank, size, local_size, votes, setup)
    except RuntimeError as error:
        if "connectFullMesh" in str(error):
            raise Fault(
                f"Rank {rank} cannot connect to another rank. Unless that one has died, name the interface "
                "that joins the hosts in GLOO_SOCKET_IFNAME, and let their firewalls pass it."
            ) from None
        if isinstance(error, dist.DistNetworkError | dist.DistStoreError) or LOST_PEER.search(str(error)):
            raise lost from None
        raise


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def _meet(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A store of this start's own, once all ranks are there.

    torchrun keeps its store over restarts, and a rank would find the dead ranks' addresses in it. So each
    rank posts a random nonce, and the main rank answers under that nonce with a new key prefix.
    """
    store, _, _ = next(
        dist.rendezvous(os.environ.get(host.RENDEZVOUS, "env://"), rank, size, timeout=timeout)
    )
    store.set_timeout(timeout)
    nonce = uuid.uuid4().hex
    if rank:
        store.set(f"nonce/{rank}", nonce)
        nonce = store.get(f"answer/{nonce}").decode()
        store.add(f"{nonce}/arrived", 1)
    else:
        deadline = time.monotonic() + timeout.total_seconds()
        while store.add(f"{nonce}/arrived", 0) < size - 1:
            if time.monotonic() > deadline:
                raise dist.DistStoreError("not all ranks came")
            for theirs in set(store.multi_get([f"nonce/{other}" for other in range(1, size)])):
                store.set(f"answer/{theirs.decode()}", nonce)
            time.sleep(0.02)
    return dist.PrefixStore(nonce, store)
