"""One host's node of a Ray that spans hosts: with a token, on ports of its own, on one address."""

import os
import secrets
import time
from contextlib import AbstractContextManager
from pathlib import Path

from dist_train.runtime import host, ray_runtime
from dist_train.runtime.interrupts import on_signal
from launcher.cluster import binding
from sharding.errors import Fault, UserError
from sharding.machine import cores


def running(
    bind: str, head: str | None, token: Path, gpus: int | None
) -> AbstractContextManager[ray_runtime.Node]:
    """The node. A head writes the file `token` if there is none, and later child processes find it."""
    if not head and not token.exists():
        with os.fdopen(os.open(token, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(secrets.token_hex(32))
    if not token.is_file() or not token.read_bytes().strip():
        raise UserError(f"{token} holds no token. Give the file that the head has written, or a copy of it.")
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(token.absolute()))
    return ray_runtime.node(bind, head, cores(), gpus)


def serve(bind: str, head: str | None, token: Path, all_interfaces: bool) -> None:
    """Run the node until a signal comes."""
    host.interface(bind)
    signals: list[int] = []
    with (
        on_signal(signals.append),
        binding.only(bind, unless=all_interfaces),
        running(bind, head, token, None) as node,
    ):
        print(
            f"Ready: RAY_AUTH_TOKEN_PATH={token.absolute()} exposure.ray_address={node.address}", flush=True
        )
        while not signals:
            if not node.alive():
                raise Fault(f"The Ray node has died, or has lost the head at {node.address}. Start it again.")
            time.sleep(0.2)
