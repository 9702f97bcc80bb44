"""Starting and joining Ray so that it contacts nobody else. The only module that imports Ray."""

import logging
import os
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from sharding.errors import UserError
from sharding.signals import signals_blocked

LOCALHOST = "127.0.0.1"
PLACEMENT_GROUP = "SOFTEXPOSURE_PLACEMENT_GROUP"
"""Holds the id of the placement group in which `launch ray` has reserved the job's nodes."""
CONNECT_SECONDS = 30
OBJECT_STORE_BYTES = 256 << 20
LONGEST_TEMP_DIR = 24
"""Ray puts sockets below it, and their paths are limited to 107 bytes."""


class Node(NamedTuple):
    address: str
    """HOST:PORT of the cluster's head."""
    alive: Callable[[], bool]


def import_ray() -> Any:
    # Without the second, Ray finds its own address by routing to a public name server, even if given one.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    try:
        import ray
    except ImportError:
        raise UserError("Ray is not installed. Install it, or set exposure.actors=0.") from None
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # The caller may have imported Ray before.
    return ray


@contextmanager
def node(bind: str, head: str | None, cpus: int, gpus: int | None) -> Iterator[Node]:
    """Run a node at the address `bind`, on free ports, that joins `head` or else is a head itself."""
    ray = import_ray()
    from ray._private.node import Node as Processes
    from ray._private.parameter import RayParams

    class WithoutDashboard(Processes):
        def start_api_server(self, **_: Any) -> None:
            """Even with the dashboard and statistics off, it queries cloud metadata and sends a report."""
            self._webui_url = ""

    if head:
        _check_listening(head)
    # At Ray's niceness of 15, any busy process on the host would starve actors and ranks.
    os.environ.setdefault("RAY_worker_niceness", "0")
    parent = None if len(tempfile.gettempdir()) <= LONGEST_TEMP_DIR else "/tmp"
    with tempfile.TemporaryDirectory("", "ray-", parent, ignore_cleanup_errors=True) as folder:
        settings = RayParams(
            node_ip_address=bind,
            gcs_address=head,
            num_cpus=cpus,
            num_gpus=gpus,
            object_store_memory=OBJECT_STORE_BYTES,
            temp_dir=folder,
            dashboard_agent_listen_port=0,
            include_dashboard=False,
            include_log_monitor=False,  # type: ignore[arg-type]
            no_monitor=True,
        )
        logging.getLogger("ray").setLevel(logging.ERROR)
        with signals_blocked(), _explained(ray, head or bind):
            processes = WithoutDashboard(settings, head=not head, shutdown_at_exit=False)
        try:
            yield Node(processes.gcs_address, lambda: not processes.dead_processes())
        finally:
            _end(processes)


def _end(processes: Any) -> None:
    """Ray ends only those that it has started itself. Their children would linger for a minute."""
    import psutil

    descendants = []
    for _, process in processes.live_processes():
        with suppress(psutil.Error):
            descendants += psutil.Process(process.pid).children(recursive=True)
    processes.kill_all_processes(check_alive=False, wait=True)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def connect(address: str, namespace: str | None = None) -> Iterator[Any]:
    """Ray, as a driver of the cluster at `address`, which has a node on this host."""
    ray = import_ray()
    if ray.is_initialized():
        raise UserError("This process is already connected to a Ray. Call ray.shutdown() first.")
    if address != "auto":
        _check_listening(address)
    # Actors import from where this process did. Ray would put the current folder first, where a user's
    # `sharding.py` would hide our package.
    job = ray.job_config.JobConfig(_client_job=True, _py_driver_sys_path=[str(Path(__file__).parents[2])])
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        with _explained(ray, address):
            ray.init(
                address, namespace=namespace, job_config=job, logging_level=logging.ERROR, log_to_driver=False
            )
        if signal.getsignal(signal.SIGTERM) != on_sigterm:  # Ray replaces it, in the main thread.
            signal.signal(signal.SIGTERM, on_sigterm)
        yield ray
    finally:
        ray.shutdown()


def reserved_group() -> Any:
    """The placement group that `launch ray` has made for this job, or None."""
    ray, reserved = import_ray(), os.environ.get(PLACEMENT_GROUP)
    from ray.util.placement_group import PlacementGroup

    return PlacementGroup(ray.PlacementGroupID.from_hex(reserved)) if reserved else None


def _check_listening(address: str) -> None:
    """Ray itself would try for many minutes."""
    name, _, port = address.rpartition(":")
    if not name or "/" in name or not port.isdecimal() or int(port) > 65535:
        raise UserError(f"'{address}' is no Ray address. Give the head's HOST:PORT, or auto.")
    try:
        socket.create_connection((name.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except OSError as error:
        raise UserError(
            f"No Ray answers at {address}: {error.strerror or error}. Start it, or correct the address."
        ) from None


@contextmanager
def _explained(ray: Any, address: str) -> Iterator[None]:
    try:
        yield
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(
            f"Cannot use Ray at {address}: {str(error).splitlines()[0]}\n"
            "This host needs a node of that cluster, and its token in the file RAY_AUTH_TOKEN_PATH."
        ) from None
