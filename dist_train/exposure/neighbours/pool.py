"""The index cut into slices, each held by a Ray actor."""

import itertools
import math
import os
import secrets
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dist_train.config.schema import ExposureConfig
from dist_train.exposure.embeddings import Embeddings
from dist_train.exposure.neighbours.index import IndexSlice, Neighbours, merge
from dist_train.runtime import hardware, ray_runtime
from dist_train.runtime.world import World
from sharding.errors import Fault, UserError
from sharding.machine import cores
from sharding.order import split_range

ANSWER_SECONDS = 1800
"""Time for an actor to be placed, load its slice and answer."""
RETRIES = 20
"""How often one lookup may be cut short by its actor's death."""
REPORT_SECONDS = 10
"""Time for a node that has just started, or has just been given a GPU back, to say so."""


class SliceActor:
    """Built from paths alone, so that Ray can build it again after a crash."""

    def __init__(
        self,
        folder: Path,
        rows: range,
        exposure: ExposureConfig,
        ivf_file: Path | None,
        gpu: bool,
        per_host: int,
    ) -> None:
        device = hardware.choose_device("cuda" if gpu else "cpu")
        hardware.tune(device)
        torch.set_num_threads(max(cores() // per_host, 1))
        self.slice = IndexSlice(folder, rows, exposure, device, ivf_file)

    def lookup(self, ids: np.ndarray, stored: np.ndarray) -> Neighbours:
        return self.slice.lookup(ids, stored)


class Pool:
    """Fans a lookup out to all slices and merges their answers."""

    def __init__(self, ray: Any, actors: list[Any], k: int) -> None:
        self.ray, self.actors, self.k = ray, actors, k

    def submit(self, ids: np.ndarray, stored: np.ndarray) -> Callable[[], Neighbours]:
        queries = self.ray.put(stored)  # Passed by value, they would be stored once for every actor.
        answers = [actor.lookup.remote(ids, queries) for actor in self.actors]

        def result() -> Neighbours:
            try:
                return merge(self.ray.get(answers, timeout=ANSWER_SECONDS), self.k)
            except self.ray.exceptions.RayError as error:
                # An exception in an actor would be raised again; a death or a silence may not recur.
                raised = "Traceback" in str(error) or "creation task" in str(error)
                raise (UserError if raised and "errors.Fault:" not in str(error) else Fault)(
                    f"The actor pool failed: {str(error).strip().splitlines()[-1]}\n"
                    "Each Ray node needs this package, exposure.cache_dir and memory for its slices."
                ) from None

        return result


@contextmanager
def open_pool(
    embeddings: Embeddings, exposure: ExposureConfig, world: World, ivf_file: Path | None = None
) -> Iterator[Pool]:
    """One pool that all ranks share. The main rank owns it, and any private Ray, until the block ends."""
    namespace = world.run_on_main(lambda: f"softexposure-{uuid.uuid4().hex}")
    names = [f"slice-{number}" for number in range(min(exposure.actors, len(embeddings)))]
    with ExitStack() as stack:
        address = exposure.ray_address or stack.enter_context(_private_ray(len(names), world))
        world.gather(lambda: bool(stack.enter_context(ray_runtime.connect(address, namespace))))
        ray = ray_runtime.import_ray()
        owned: list[Any] = []
        on_gpus = world.device.type == "cuda"
        world.run_on_main(
            lambda: owned.extend(_create_actors(ray, names, embeddings, exposure, ivf_file, on_gpus))
        )
        yield Pool(ray, owned or [ray.get_actor(name) for name in names], exposure.k)
        world.barrier()


def _gpu_claim(ray: Any, group: Any, actors: int, claim: float | None, on_gpus: bool) -> float:
    """The share of a GPU for each actor. Where the ranks are `on_gpus`, it is 0 only if that is asked for."""
    needed = on_gpus if claim is None else claim > 0
    deadline = time.monotonic() + (REPORT_SECONDS if needed and not group else 0)
    while True:
        parts = group.bundle_specs if group else [ray.available_resources()]
        if (free := sum(part.get("GPU", 0) for part in parts)) >= 1 or time.monotonic() >= deadline:
            break
        time.sleep(0.2)
    if claim is None:
        if needed and free < 1:
            raise UserError(
                "Ray has no free GPU for the pool. Start its nodes where they see the GPUs, or set "
                "exposure.actor_gpus=0 to search on their CPUs, or exposure.actors=0 to search on the ranks."
            )
        claim = math.floor(1e4 / math.ceil(actors / int(free))) / 1e4 if free >= 1 else 0
    if claim * actors > free + 1e-6:
        raise UserError(
            f"{actors} actors claim {claim} of a GPU each, and Ray has {free} free. "
            "Lower exposure.actor_gpus."
        )
    return claim


def _create_actors(
    ray: Any,
    names: list[str],
    embeddings: Embeddings,
    exposure: ExposureConfig,
    ivf_file: Path | None,
    on_gpus: bool,
) -> list[Any]:
    group = ray_runtime.reserved_group()
    claim = _gpu_claim(ray, group, len(names), exposure.actor_gpus, on_gpus)
    places = _places(ray, group, claim > 0)
    per_host = math.ceil(len(names) / len(places))
    actor = ray.remote(num_cpus=0, num_gpus=claim, max_restarts=-1, max_task_retries=RETRIES)(SliceActor)
    # Ray puts an actor that claims nothing on a random node, whichever it prefers. A group is a claim.
    memory = None if group else 1 << 20
    slices = [split_range(range(len(embeddings)), number, len(names)) for number in range(len(names))]
    return [
        actor.options(name=name, scheduling_strategy=place, memory=memory).remote(
            embeddings.folder, rows, exposure, ivf_file, claim > 0, per_host
        )
        for name, rows, place in zip(names, slices, itertools.cycle(places))
    ]


def _places(ray: Any, group: Any, on_gpus: bool) -> list[Any]:
    """A scheduling strategy for each node that actors are dealt to."""
    strategies = ray.util.scheduling_strategies
    if group:
        return [
            strategies.PlacementGroupSchedulingStrategy(group, node) for node in range(group.bundle_count)
        ]
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    if on_gpus:
        return ["SPREAD"] * len(nodes)
    # `soft` lets an actor move when its node dies.
    return [strategies.NodeAffinitySchedulingStrategy(node, soft=True) for node in nodes]


@contextmanager
def _private_ray(actors: int, world: World) -> Iterator[str]:
    """The address of a Ray on loopback, with a token that only the ranks know."""
    if world.local_size < world.size:
        raise UserError(
            "Ranks on several hosts cannot share a private Ray. Run `softexposure ray-node` on each and "
            "set exposure.ray_address, or set exposure.actors=0."
        )
    # Ray reads its token once a process, so a second pool in the same process needs the same one.
    token = world.run_on_main(lambda: os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32))
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)
    gpus = torch.cuda.device_count() if world.device.type == "cuda" else 0
    with ExitStack() as stack:
        node = ray_runtime.node(ray_runtime.LOCALHOST, None, min(actors, cores()), gpus)
        yield world.run_on_main(lambda: stack.enter_context(node).address)
