"""Running a job on a Ray cluster: a placement group reserves its nodes, and an actor on each starts ranks."""

import os
import queue
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dist_train.runtime import host, ray_runtime
from dist_train.runtime.interrupts import Stopped, on_signal
from launcher.cluster import children, local
from launcher.cluster.plan import Plan
from sharding.errors import BUG, FAULT, MISTAKE
from sharding.machine import CORES

SILENCE_SECONDS = 120
"""An actor that takes longer to answer counts as lost."""
PREFIXES = ("AWS_", "AZURE_", "FSSPEC_", "GOOGLE_", "HF_", "MLFLOW_", "NCCL_", "SOFTEXPOSURE_", "WANDB_")
PASSED_ON = (*PREFIXES, "TORCH_NCCL_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
"""How the names of the user's variables begin that the ranks get."""


class NodeActor:
    """Ranks are processes of their own, so that they get signals and may fork loaders as anywhere else."""

    def place(self) -> tuple[str, int]:
        """This node's address, and a free port on it."""
        self.address = ray_runtime.import_ray().util.get_node_ip_address()
        return self.address, host.free_port(self.address)

    def start(self, plan: Plan, number: int, variables: Mapping[str, str], folder: Path) -> None:
        self.lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.ranks = local.Ranks(
            children.python("dist_train", *plan.words()),
            range(number * plan.ranks, (number + 1) * plan.ranks),
            plan.nodes * plan.ranks,
            {
                "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or host.interface(self.address),
                **variables,
            },
            self.lines.put,
            stdout=subprocess.PIPE,
            cwd=folder if folder.is_dir() else None,
        )

    def poll(self, signals: list[int]) -> tuple[list[int | None], list[str]]:
        """Pass `signals` on, and return the ranks' exit statuses and new output."""
        for number in signals:
            self.ranks.signal(number)
        if None not in (statuses := self.ranks.statuses()):
            self.ranks.close()
        return statuses, [self.lines.get() for _ in range(self.lines.qsize())]


def users_variables() -> dict[str, str]:
    """They travel as an actor's arguments. Ray would write a `runtime_env` to its logs and command lines."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.upper().startswith(PASSED_ON) and name != host.RENDEZVOUS
    }


def visible_gpus() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "")


def launch(plan: Plan, restarts: int) -> int:
    """Run the job to its end, or until a signal, a mistake or a bug, and return its exit status."""
    signals: list[int] = []
    address = plan.settings.get("exposure.ray_address") or os.environ.get("RAY_ADDRESS") or "auto"
    with ray_runtime.connect(address) as ray, on_signal(signals.append):
        plan.settings["exposure.ray_address"] = ray.get_runtime_context().gcs_address
        for attempt in range(restarts + 1):
            status = _Attempt(ray, plan, attempt, signals).run()
            if status in (0, MISTAKE, BUG) or signals:
                return status
            if attempt < restarts:
                print(f"Restarting from the last checkpoint: {attempt + 1} of {restarts}", flush=True)
    print(f"error: The job has failed {restarts + 1} times. The same command resumes.", file=sys.stderr)
    return status


@dataclass
class _Attempt:
    ray: Any
    plan: Plan
    number: int
    signals: list[int]
    actors: list[Any] = field(default_factory=list)
    passed_on: int = 0
    lost: set[int] = field(default_factory=set)

    def run(self) -> int:
        ray, plan = self.ray, self.plan
        bundle = {"CPU": plan.cpus} | ({"GPU": plan.gpus} if plan.gpus else {})
        group = ray.util.placement_group([bundle] * plan.nodes, "STRICT_SPREAD")
        try:
            self._wait_for(group)
            self._start(group)
            return local.wait(self._poll, sys.stderr.write)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            print(f"error: Cannot start ranks: {cause}\nEach node needs this package.", file=sys.stderr)
            return FAULT
        finally:
            ray.util.remove_placement_group(group)  # Its actors die with it, and their ranks with them.

    def _wait_for(self, group: Any) -> None:
        """Without a limit, because an autoscaler may be starting the nodes."""
        plan, seconds = self.plan, 0
        while not group.wait(1):
            if self.signals:
                raise Stopped(self.signals[0])
            if (seconds := seconds + 1) % 60 == 5:
                free = self.ray.available_resources()
                print(
                    f"Waiting for {plan.nodes} nodes with {plan.cpus} CPUs and {plan.gpus} GPUs each. Ray "
                    f"has {free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs free. See --nodes, "
                    "--ranks-per-node, --cpus-per-rank and engine.device.",
                    flush=True,
                )

    def _start(self, group: Any) -> None:
        ray, plan = self.ray, self.plan
        within = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        options = [{"num_cpus": 0, "scheduling_strategy": within(group, node)} for node in range(plan.nodes)]
        self.actors = [ray.remote(NodeActor).options(**own).remote() for own in options]
        gpus = [""] * plan.nodes
        if plan.gpus:
            # A passing task learns which GPUs are reserved. Pool actors can then claim them too.
            ask = ray.remote(num_gpus=plan.gpus)(visible_gpus)
            gpus = ray.get([ask.options(**own).remote() for own in options], timeout=SILENCE_SECONDS)
        (address, port), *_ = ray.get(
            [actor.place.remote() for actor in self.actors], timeout=SILENCE_SECONDS
        )
        variables = users_variables() | {
            "MASTER_ADDR": address,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_RESTART_COUNT": str(self.number),
            CORES: str(plan.cpus),
            "OMP_NUM_THREADS": str(plan.cpus // plan.ranks),
            ray_runtime.PLACEMENT_GROUP: group.id.hex(),
        }
        started = [
            actor.start.remote(plan, node, variables | {"CUDA_VISIBLE_DEVICES": gpus[node]}, Path.cwd())
            for node, actor in enumerate(self.actors)
        ]
        ray.get(started, timeout=SILENCE_SECONDS)

    def _poll(self) -> list[int | None]:
        new, self.passed_on = self.signals[self.passed_on :], len(self.signals)
        answers = {
            node: actor.poll.remote(new) for node, actor in enumerate(self.actors) if node not in self.lost
        }
        statuses: list[int | None] = []
        for node in range(self.plan.nodes):
            own, lines = [FAULT] * self.plan.ranks, []
            try:
                if node in answers:
                    own, lines = self.ray.get(answers[node], timeout=SILENCE_SECONDS)
            except self.ray.exceptions.RayError:
                self.lost.add(node)
                print(f"error: Node {node} of the job has died or cannot be reached.", file=sys.stderr)
            print(*lines, sep="", end="", flush=True)
            statuses += own
        return statuses
