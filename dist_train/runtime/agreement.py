"""Checks that all ranks were given the same job and see the same storage."""

import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dist_train.runtime.world import World
from sharding.atomic import PARTIAL
from sharding.errors import UserError

VISIBLE_SECONDS = 5
"""Network file systems show another host's new file with a delay."""


def check_same(values: Mapping[str, Any], world: World) -> None:
    first, *others = world.gather(lambda: values)
    for rank, theirs in enumerate(others, 1):
        if different := [key for key in first if theirs.get(key) != first[key]]:
            raise UserError(
                f"Ranks 0 and {rank} differ in {', '.join(different)}. "
                "Give every host the same settings, data sets and version."
            )


def check_visible(file: Path, key: str, world: World) -> None:
    """All ranks must find `file`, which the main rank has made below the setting `key`."""

    def look() -> None:
        deadline = time.monotonic() + VISIBLE_SECONDS
        while not file.exists():
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {world.rank} does not see what rank 0 writes to {file.parent}. "
                    f"Put {key} on storage that all hosts share, at the same path."
                )
            time.sleep(0.1)

    world.gather(look)


def check_shared(folder: Path, key: str, world: World) -> None:
    """A host may have a folder of the same name on its own disk, so only a new file tells."""
    if world.size == 1:
        return
    probe = folder / world.run_on_main(lambda: f".{uuid.uuid4().hex}{PARTIAL}")
    world.run_on_main(probe.touch)
    try:
        check_visible(probe, key, world)
    finally:
        if world.is_main:
            probe.unlink(missing_ok=True)
