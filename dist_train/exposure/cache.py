"""Folders of results, named by a fingerprint of all that the results depend on."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout

from dist_train.runtime import agreement
from dist_train.runtime.world import World
from sharding import locks, retries
from sharding.atomic import PARTIAL, atomic
from sharding.errors import Damaged, UserError, cause, is_passing

log = logging.getLogger(__name__)
INPUTS = "inputs.json"
VERSION = 2
"""Part of every fingerprint. Raise it when the same inputs come to give other results."""


def path_for(parent: Path, kind: str, **inputs: Any) -> Path:
    """The folder in `parent` for the results of this kind that follow from `inputs`."""
    return parent / f"{kind}-{hashlib.sha256(_describe(inputs).encode()).hexdigest()[:24]}"


def _describe(inputs: dict[str, Any]) -> str:
    return json.dumps({"version": VERSION, **inputs}, sort_keys=True, indent=1)


def folder(parent: Path, kind: str, world: World, **inputs: Any) -> Path:
    """`path_for` as the main rank spells it, created and seen by all ranks."""

    def make() -> Path:
        path = path_for(parent, kind, **inputs)
        if not (path / INPUTS).exists():
            try:
                path.mkdir(parents=True, exist_ok=True)
                with locks.held(path / "lock"), atomic(path / INPUTS) as scratch:
                    scratch.write_text(_describe(inputs))
            except OSError as error:
                if is_passing(error):
                    raise
                raise UserError(
                    f"Cannot write to {path}: {error.strerror}. Set exposure.cache_dir."
                ) from None
        return path

    path = world.run_on_main(make)
    agreement.check_visible(path / INPUTS, "exposure.cache_dir", world)
    return path


@contextmanager
def filling(path: Path, world: World) -> Iterator[None]:
    """Make other jobs wait while this one's ranks fill `path`."""
    with ExitStack() as stack:

        def acquire() -> None:
            try:
                stack.enter_context(locks.held(path / "lock", timeout=0))
            except Timeout:
                log.info("Waiting for another job that is filling %s", path)
                stack.enter_context(locks.held(path / "lock"))
            for abandoned in path.glob(f".*{PARTIAL}"):
                abandoned.unlink()

        world.run_on_main(acquire)
        agreement.check_shared(path, "exposure.cache_dir", world)
        yield


def save(path: Path, array: np.ndarray) -> None:
    def write() -> None:
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.save(file, array, allow_pickle=False)

    retries.patiently(write, f"write {path}")


def load(path: Path, mode: Any = "r") -> np.ndarray:
    """The array, memory-mapped."""

    def read() -> np.ndarray:
        try:
            return np.load(path, mmap_mode=mode, allow_pickle=False)
        except (FileNotFoundError, ValueError, EOFError) as error:
            raise Damaged(
                f"Cannot read {path}: {error}. Delete {path.parent} to have it made again."
            ) from None

    try:
        return retries.reading(path, read)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {cause(error)}") from None
