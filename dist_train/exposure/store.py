"""Arrays with a row for each image, which all ranks fill together in a cache folder.

Each rank writes its parts straight to their place in the files, so nothing is left to join. A part counts
once its marker exists, which is written after its rows are on disk.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from dist_train.exposure import cache
from dist_train.runtime.files import read_json
from dist_train.runtime.world import World
from sharding.atomic import atomic
from sharding.dataset import Dataset

COMPLETE = "complete"
DIGESTS = "digests.npy"
PART_UNIT, MAX_PART = 128, 8192
"""Images that a crash can cost a rank."""

Rows = dict[str, np.ndarray]
"""The same images' rows of each array, by file name."""


def is_complete(folder: Path) -> bool:
    return (folder / COMPLETE).exists()


def fill(
    folder: Path,
    dataset: Dataset,
    world: World,
    example: Callable[[], Rows],
    compute: Callable[[list[np.ndarray]], Iterator[Rows]],
) -> None:
    """Fill the arrays in `folder`, unless they are complete. All ranks call it.

    `example` gives rows of the right types and shapes. `compute` gives the rows for each of a list of arrays
    of ids. It is not asked for images that a folder with the same inputs holds for another data set.
    """
    if world.run_on_main(lambda: is_complete(folder)):
        return
    with cache.filling(folder, world):
        if world.run_on_main(lambda: is_complete(folder)):
            return
        parts = _parts(len(dataset), folder)
        missing = world.run_on_main(lambda: _begin(folder, parts, dataset, example()))
        own = {marker: parts[marker] for marker in missing[world.rank :: world.size]}
        world.gather(lambda: _fill_parts(folder, own, compute))
        world.run_on_main(lambda: _finish(folder, parts))


def _parts(images: int, folder: Path) -> dict[Path, range]:
    """By marker. The cut does not depend on the number of ranks, so neither does any rounding."""
    size = int(np.clip(images // (1024 * PART_UNIT) * PART_UNIT, PART_UNIT, MAX_PART))
    return {folder / f"part-{start}": range(images)[start : start + size] for start in range(0, images, size)}


def _begin(folder: Path, parts: dict[Path, range], dataset: Dataset, example: Rows) -> list[Path]:
    """Create the files, and return the markers of the parts that are missing."""
    for name, rows in example.items():
        if not (folder / name).exists():
            with atomic(folder / name) as scratch:
                np.lib.format.open_memmap(scratch, "w+", rows.dtype, (len(dataset), *rows.shape[1:]))
    if not (folder / DIGESTS).exists():
        cache.save(folder / DIGESTS, dataset.digests)
    return [marker for marker in parts if not marker.exists()]


def _fill_parts(
    folder: Path, parts: dict[Path, range], compute: Callable[[list[np.ndarray]], Iterator[Rows]]
) -> None:
    files = {path.name: cache.load(path) for path in folder.glob("*.npy")}
    digests, donors = files.pop(DIGESTS), list(_donors(folder))
    sources = [_locate(digests[ids.start : ids.stop], donors) for ids in parts.values()]
    wanted = [np.array(ids)[donor < 0] for ids, (donor, _) in zip(parts.values(), sources, strict=True)]
    computed = compute([ids for ids in wanted if len(ids)])

    def store(marker: Path, donor: np.ndarray, row: np.ndarray, fresh: Rows) -> None:
        ids = parts[marker]
        for name, file in files.items():
            rows = np.empty((len(ids), *file.shape[1:]), file.dtype)
            for number in np.unique(donor):
                chosen = donor == number
                rows[chosen] = (
                    fresh[name] if number < 0 else cache.load(donors[number][0] / name)[row[chosen]]
                )
            _write(folder / name, file.offset + ids.start * file.strides[0], rows)  # type: ignore[attr-defined]
        with atomic(marker) as scratch:
            scratch.touch()

    # A part goes to the disk while the next is computed.
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(lambda: None)
        for marker, (donor, row) in zip(parts, sources, strict=True):
            fresh = next(computed) if (donor < 0).any() else {}
            writing.result()
            writing = thread.submit(store, marker, donor, row, fresh)
        writing.result()


def _write(path: Path, offset: int, rows: np.ndarray) -> None:
    """Opened for writing alone, so that a network file system sends these bytes and not whole pages."""
    with os.fdopen(os.open(path, os.O_WRONLY), "wb") as file:
        file.seek(offset)
        file.write(rows.data)
        file.flush()
        os.fsync(file.fileno())


Donor = tuple[Path, np.ndarray, np.ndarray]
"""A complete folder, its images' digests in rising order, and the row of each."""


def _donors(folder: Path) -> Iterator[Donor]:
    def inputs(path: Path) -> dict[str, object]:
        return read_json(path / cache.INPUTS) | {"images": None}

    kind = folder.name.rpartition("-")[0]
    for other in sorted(folder.parent.glob(f"{kind}-*")):
        if is_complete(other) and inputs(other) == inputs(folder):
            digests = cache.load(other / DIGESTS)
            order = np.argsort(digests, kind="stable")
            yield other, digests[order], order


def _locate(digests: np.ndarray, donors: list[Donor]) -> tuple[np.ndarray, np.ndarray]:
    """For each image, the number of a donor that has it, or -1, and its row there."""
    donor, row = np.full(len(digests), -1), np.zeros(len(digests), np.int64)
    for number, (_, theirs, rows) in enumerate(donors):
        places = np.searchsorted(theirs, digests).clip(max=len(theirs) - 1)
        found = theirs[places] == digests
        donor[found], row[found] = number, rows[places[found]]
    return donor, row


def _finish(folder: Path, parts: dict[Path, range]) -> None:
    with atomic(folder / COMPLETE) as scratch:
        scratch.touch()
    for marker in parts:
        marker.unlink()
