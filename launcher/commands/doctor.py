"""Checks of this host. Each says what it found, or raises a `UserError` that names the remedy."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib import import_module, metadata
from pathlib import Path

from filelock import Timeout
from packaging.requirements import Requirement

from dist_train.config.schema import Config
from sharding import locks
from sharding.atomic import atomic
from sharding.errors import UserError
from sharding.machine import cache_root, cores

SHARED_MEMORY = Path("/dev/shm")
LEAST_FREE_BYTES = 1 << 30
SHOWN = ("torch", "torchvision", "timm", "ray", "faiss-cpu", "faiss-gpu", "deepspeed")
ROUNDING = 2e-3
"""How far a cosine of float16 vectors, as on a GPU, may lie from that of float32 ones."""


def examine(config: Config) -> bool:
    """Print a line for each check, and return whether all have passed."""
    checks: dict[str, Callable[[Config], str]] = {
        "versions": _versions,
        "devices": _devices,
        "shared memory": _shared_memory,
        **{key: partial(_dataset, key) for key in ("data.train", "data.val") if config.flat()[key]},
        **{key: partial(_storage, key) for key in ("run.dir", "data.cache_dir") if config.flat()[key]},
        "exposure.cache_dir": partial(_storage, "exposure.cache_dir"),
        "weights": _weights,
        "pool": _pool,
    }
    passed = True
    for name, check in checks.items():
        try:
            print(f"ok      {name}: {check(config)}", flush=True)
        except Exception as error:  # A broken installation raises anything, and the other checks still tell.
            remedy = "" if isinstance(error, UserError) else ". Mend the problems above, or install again."
            print(f"PROBLEM {name}: {' '.join(str(error).split())}{remedy}", flush=True)
            passed = False
    return passed


def _versions(config: Config) -> str:
    installed = {name: version for name in SHOWN if (version := _version(name))}
    if {"faiss-cpu", "faiss-gpu"} <= set(installed):
        raise UserError("faiss-cpu and faiss-gpu overwrite each other. Uninstall both, then install one.")
    extra = {"extra": "deepspeed" if config.engine.name == "deepspeed" else ""}
    for wanted in map(Requirement, metadata.requires("softexposure") or []):
        if wanted.marker and not wanted.marker.evaluate(extra):
            continue
        version = _version(wanted.name) or _version(wanted.name.replace("faiss-cpu", "faiss-gpu"))
        if not version or not wanted.specifier.contains(version, prereleases=True):
            raise UserError(
                f"{wanted.name} is {version or 'missing'}. pip install '{wanted.name}{wanted.specifier}'"
            )
    try:
        import_module("torchvision")
    except (ImportError, OSError, RuntimeError) as error:
        raise UserError(f"torchvision does not load: {error}. Install it and torch in one command.") from None
    return ", ".join(f"{name} {version}" for name, version in installed.items())


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _devices(config: Config) -> str:
    import torch

    from dist_train.runtime import hardware

    device = hardware.choose_device(config.engine.device)
    precision = str(hardware.choose_precision(device, config.engine.precision)).removeprefix("torch.")
    if device.type == "cpu":
        return f"{cores()} cores, no GPU in use, {precision}"
    for number in range(torch.cuda.device_count()):
        hardware.choose_device("cuda", number)
        try:
            torch.ones(8, 8, device=f"cuda:{number}").square().sum().item()
        except RuntimeError as error:
            raise UserError(
                f"GPU {number} cannot compute: {str(error).splitlines()[0]}. "
                "Free it, or install a build of torch for its architecture."
            ) from None
    gpus = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name(device)}"
    return f"{gpus}, CUDA {torch.version.cuda}, {cores()} cores, {precision}"


def _shared_memory(config: Config) -> str:
    import torch

    from dist_train.runtime import hardware
    from dist_train.runtime.loading import choose_workers, inference_batch
    from sharding.stream import PREFETCH

    if not SHARED_MEMORY.is_dir():
        return f"this system has no {SHARED_MEMORY} to run out of"
    device = hardware.choose_device(config.engine.device)
    ranks = torch.cuda.device_count() if device.type == "cuda" else 1
    workers = ranks * choose_workers(device, config.data.workers, ranks)
    images = max(workers * inference_batch(device), (config.train.batch_size or 0) * bool(workers))
    needed = PREFETCH * images * 3 * max(config.data.image_size, config.exposure.image_size) ** 2
    free = shutil.disk_usage(SHARED_MEMORY).free
    found = f"{SHARED_MEMORY} has {free / 1e9:.2f} GB free; {workers} loaders need {needed / 1e9:.2f} GB"
    if free < needed:
        raise UserError(f"{found}. Enlarge it (docker run --shm-size), or lower data.workers.")
    return found


def _dataset(key: str, config: Config) -> str:
    from dist_train.runtime.world import World
    from dist_train.training.context import open_dataset

    dataset = open_dataset(key, config, World())
    return f"{len(dataset):,} images, and every shard has its size"


def _storage(key: str, config: Config) -> str:
    with _scratch(key, config) as folder:
        for what, works in ("lock", _locks), ("replace", _replaces), ("append to and cut", _appends):
            try:
                problem = None if works(folder / works.__name__) else "it has no effect"
            except OSError as error:
                problem = error.strerror or str(error)
            if problem:
                raise UserError(
                    f"Cannot {what} a file in {folder.parent}: {problem}. Mend that, or move {key}."
                )
        free = shutil.disk_usage(folder).free
        if free < LEAST_FREE_BYTES:
            raise UserError(f"{folder.parent} has only {free / 1e9:.2f} GB free. Make room, or move {key}.")
    return f"{folder.parent} takes locks, renames and appends, and has {free / 1e9:,.0f} GB free"


def _locks(file: Path) -> bool:
    with locks.held(file):
        try:
            with locks.held(file, timeout=0, outwait=False):
                return False
        except Timeout:
            pass
    with locks.held(file, timeout=0):
        return True


def _replaces(file: Path) -> bool:
    for text in "old", "new":
        with atomic(file) as scratch:
            scratch.write_text(text)
    return file.read_text() == "new"


def _appends(file: Path) -> bool:
    """As the metrics are logged and rewound, and as ranks write their rows into one array."""
    for data in b"ab", b"cd":
        with file.open("ab") as opened:
            opened.write(data)
    with file.open("r+b") as opened:
        opened.write(b"x")
        opened.truncate(3)
    return file.read_bytes() == b"xbc"


def _weights(config: Config) -> str:
    from launcher.cluster import weights

    names = weights.fetch(config)
    return f"this host has all that it needs of {' and '.join(names)}" if names else "none are needed"


def _pool(config: Config) -> str:
    import numpy as np
    import torch

    from dist_train.exposure import cache
    from dist_train.exposure.embeddings import EMBEDDINGS, MEAN, Embeddings
    from dist_train.exposure.neighbours.index import LocalIndex
    from dist_train.exposure.neighbours.pool import open_pool
    from dist_train.runtime import hardware
    from dist_train.runtime.world import World

    exposure = config.exposure.model_copy(update={"actors": config.exposure.actors or 1, "centre": False})
    stored = np.random.default_rng(0).normal(size=(2048, 16)).astype(np.float16)
    ids, world = np.arange(32), World(hardware.choose_device(config.engine.device))
    with _scratch("exposure.cache_dir", config) as folder:
        cache.save(folder / EMBEDDINGS, stored)
        cache.save(folder / MEAN, np.zeros(16, np.float32))
        trial = Embeddings(folder, False, torch.device("cpu"))
        with closing(LocalIndex(trial, exposure)) as index, open_pool(trial, exposure, world) as pool:
            found, expected = (each.submit(ids, stored[ids])() for each in (pool, index))
    # Rounding may swap images that are almost equally near, so their similarities are compared.
    if not np.allclose(found.similarities, expected.similarities, rtol=0, atol=ROUNDING):
        raise UserError(
            "The actors find other neighbours than this process. Give all nodes the same versions."
        )
    return f"{exposure.actors} actor(s) on {exposure.ray_address or 'a private Ray'} answer correctly"


@contextmanager
def _scratch(key: str, config: Config) -> Iterator[Path]:
    """A passing folder on the file system that `key` points to, whose own folder need not exist yet."""

    setting = config.flat()[key]
    if "://" in (setting or ""):
        raise UserError(f"{key} is a URL. Give a local or mounted path.")
    path = cache_root(setting) if key == "exposure.cache_dir" else Path(setting).expanduser().absolute()
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".doctor-", dir=existing, ignore_cleanup_errors=True)
    except OSError as error:
        raise UserError(f"Cannot write to {existing}: {error.strerror}. Mend that, or move {key}.") from None
    with scratch as folder:
        yield Path(folder)
