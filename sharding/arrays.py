"""A data set's tables as .npy files, memory-mapped even when the data set is remote."""

from pathlib import Path

import numpy as np

from sharding import locks, retries
from sharding.atomic import atomic
from sharding.errors import UserError, is_passing
from sharding.machine import cache_root
from sharding.manifest import Table, checksum
from sharding.storage import Location


def save(folder: Location, part: str, arrays: dict[str, np.ndarray]) -> dict[str, Table]:
    """Write each array to `folder/part/NAME.npy`."""
    tables = {}
    for name, array in arrays.items():
        path = f"{part}/{name}.npy"
        with (folder / path).create() as scratch:
            with scratch.open("wb") as file:
                np.save(file, array, allow_pickle=False)
            tables[name] = Table(path, scratch.stat().st_size, checksum(scratch))
    return tables


def load(folder: Location, table: Table, cache_dir: str | None, verify: bool = False) -> np.ndarray:
    """Map a table into memory. Its size is always checked, and its checksum on download or if asked."""
    file = folder / table.path

    def read(path: Path) -> np.ndarray:
        if path.stat().st_size != table.bytes or (verify and checksum(path) != table.sha256):
            raise ValueError(path)
        # A plain view, because indexing a np.memmap costs a Python call each time.
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))

    try:
        path = Path(file.path) if file.is_local else _download(file, table, cache_dir)
        return retries.reading(path, lambda: read(path))
    except FileNotFoundError:
        raise UserError(
            f"{file} is missing. Restore it; the result of mask or relabel needs its source to stay in place."
        ) from None
    except ValueError:
        if not table.path.startswith(("index/", "labels/")):
            raise UserError(
                f"{folder} was made from {file / '../..'}, which has been sharded again or changed, so its "
                f"labels would fall on other images. Restore that data set, or make {folder} again."
            ) from None
        raise UserError(f"{file} differs from its manifest. Restore it, or shard the data again.") from None
    except OSError as error:
        if is_passing(error):
            raise
        raise UserError(f"cannot load {file}: {error}. Check the permissions and free space.") from None


def _download(file: Location, table: Table, cache_dir: str | None) -> Path:
    if not table.sha256.isalnum():  # it becomes a file name
        raise ValueError(table.sha256)
    path = cache_root(cache_dir) / "tables" / f"{table.sha256}.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    with locks.held(path.with_suffix(".lock")):  # the ranks of a node download it once
        if not path.exists() or checksum(path) != table.sha256:
            with atomic(path) as scratch:
                file.download(scratch)
                if checksum(scratch) != table.sha256:
                    raise ValueError(file)
    return path
