"""The index cut into slices, each held by a Ray actor. The only module of training that imports Ray."""

import logging
import math
import os
import secrets
import signal
import site
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from dist_train import hardware
from dist_train.config import ExposureConfig
from dist_train.exposure.index import Neighbours, Slice, merge
from dist_train.exposure.space import Space
from dist_train.world import World
from sharding.errors import UserError
from sharding.order import share

ANSWER_SECONDS = 1800
"""Time for an actor to be placed, load its slice and answer."""
RESTARTS = 100
OBJECT_STORE_BYTES = 256 << 20
LONGEST_TEMP_DIR = 24
"""Ray puts sockets below it, and their paths are limited to 107 bytes."""


class SliceActor:
    """Built from paths alone, so that Ray can build it again after a crash."""

    def __init__(self, folder: Path, rows: range, exposure: ExposureConfig, gpu: bool, per_host: int) -> None:
        torch.set_num_threads(max(hardware.cores() // per_host, 1))
        self.slice = Slice(folder, rows, exposure, hardware.choose_device("cuda" if gpu else "cpu"))

    def lookup(self, ids: np.ndarray, embeddings: np.ndarray) -> Neighbours:
        return self.slice.lookup(ids, embeddings)


class Pool:
    """Fans a lookup out to all slices and merges their answers."""

    def __init__(self, ray: Any, actors: list[Any], k: int) -> None:
        self.ray, self.actors, self.k = ray, actors, k

    def submit(self, ids: np.ndarray, embeddings: np.ndarray) -> Callable[[], Neighbours]:
        answers = [actor.lookup.remote(ids, embeddings) for actor in self.actors]

        def result() -> Neighbours:
            try:
                return merge(self.ray.get(answers, timeout=ANSWER_SECONDS), self.k)
            except self.ray.exceptions.RayError as error:
                raise UserError(
                    f"The actor pool failed: {str(error).strip().splitlines()[-1]}\n"
                    "Each Ray node needs this package, exposure.cache_dir and memory for its slices."
                ) from None

        return result


@contextmanager
def open_pool(space: Space, exposure: ExposureConfig, world: World) -> Iterator[Pool]:
    """One pool that all ranks share. The first rank owns it, and any private Ray, until the block ends."""
    namespace = world.lead(lambda: f"softexposure-{uuid.uuid4().hex}")
    names = [f"slice-{number}" for number in range(min(exposure.actors, len(space)))]
    with ExitStack() as stack:
        if exposure.ray_address:
            ray = stack.enter_context(_connect(exposure.ray_address, namespace))
        else:
            ray = stack.enter_context(_private_ray(namespace, len(names), world))
        owned: list[Any] = []
        world.lead(lambda: owned.extend(_create_actors(ray, names, space, exposure)))
        yield Pool(ray, owned or [ray.get_actor(name) for name in names], exposure.k)
        world.barrier()


def _create_actors(ray: Any, names: list[str], space: Space, exposure: ExposureConfig) -> list[Any]:
    free = ray.available_resources().get("GPU", 0)
    claim = exposure.actor_gpus
    if claim is None:
        claim = math.floor(1e4 / math.ceil(len(names) / int(free))) / 1e4 if free >= 1 else 0
    if claim * len(names) > free + 1e-6:
        raise UserError(
            f"{len(names)} actors claim {claim} of a GPU each, and Ray has {free} free. "
            "Lower exposure.actor_gpus."
        )
    per_host = math.ceil(len(names) / sum(node["Alive"] for node in ray.nodes()))
    actor = ray.remote(
        num_cpus=0,
        num_gpus=claim,
        max_restarts=RESTARTS,
        max_task_retries=RESTARTS,
        scheduling_strategy="SPREAD",
    )(SliceActor)
    slices = [share(range(len(space)), number, len(names)) for number in range(len(names))]
    return [
        actor.options(name=name).remote(space.folder, rows, exposure, claim > 0, per_host)
        for name, rows in zip(names, slices, strict=True)
    ]


@contextmanager
def _private_ray(namespace: str, actors: int, world: World) -> Iterator[Any]:
    """A Ray that listens on loopback only, wants a token, and contacts nobody."""
    if world.local_size < world.size:
        raise UserError(
            "Ranks on several hosts cannot share a private Ray. "
            "Set exposure.ray_address to a Ray cluster that spans them, or exposure.actors=0."
        )
    # Ray reads its token once a process, so a second pool in the same process needs the same one.
    token = world.lead(lambda: os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32))
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    with ExitStack() as stack:

        def start() -> str:
            parent = None if len(tempfile.gettempdir()) <= LONGEST_TEMP_DIR else "/tmp"
            home = stack.enter_context(tempfile.TemporaryDirectory("", "ray-", parent, True))
            # Without this file in its home, a head asks cloud metadata servers where it runs.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            with patch.dict(os.environ, HOME=home, PYTHONUSERBASE=site.getuserbase()):
                ray = stack.enter_context(
                    _connect(
                        "local",
                        namespace,
                        num_cpus=min(actors, hardware.cores()),
                        num_gpus=torch.cuda.device_count() if world.device.type == "cuda" else 0,
                        object_store_memory=OBJECT_STORE_BYTES,
                        include_dashboard=False,
                        _temp_dir=home,
                    )
                )
            return ray.get_runtime_context().gcs_address

        address = world.lead(start)
        yield _import_ray() if world.leads else stack.enter_context(_connect(address, namespace))


@contextmanager
def _connect(address: str, namespace: str, **options: Any) -> Iterator[Any]:
    ray = _import_ray()
    if ray.is_initialized():
        raise UserError("This process is already connected to a Ray. Call ray.shutdown() first.")
    if address == "local" and ray._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise UserError(
            "Ray was imported too early to be kept on loopback. Set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 "
            "before importing it, or give exposure.ray_address."
        )
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(
                address, namespace=namespace, logging_level=logging.ERROR, log_to_driver=False, **options
            )
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise UserError(
                f"Cannot use Ray at {address}: {str(error).splitlines()[0]}\n"
                "Check exposure.ray_address, and give the cluster's token in RAY_AUTH_TOKEN_PATH."
            ) from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray replaces it.
        yield ray
    finally:
        ray.shutdown()


def _import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise UserError("Ray is not installed. Install it, or set exposure.actors=0.") from None
    return ray
