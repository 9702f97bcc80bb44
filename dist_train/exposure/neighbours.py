"""Each image's neighbours: from the table on disk, or from the index, whose answers join the table."""

import itertools
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from dist_train.config import ExposureConfig
from dist_train.exposure import cache, cells
from dist_train.exposure.index import Index, LocalIndex, Neighbours
from dist_train.exposure.pool import open_pool
from dist_train.exposure.space import Space
from dist_train.world import World
from sharding.atomic import PARTIAL

GROUP = 1024
"""Images a lookup, at least. A search reads its whole slice however few images it is for."""
JOURNAL = 1 << 16
"""New answers that a rank holds before it writes them."""
ABANDONED_SECONDS = 3600


class NeighbourTable:
    """Ranks write new answers to journal files of their own, and one rank at a time folds them in.

    That is safe on network file systems. A row is marked known only once it is on disk, and a journal
    is deleted only after that, so a crash at any moment leaves no wrong row.
    """

    def __init__(self, space: Space, k: int, recall: float, world: World) -> None:
        self.world, self.images = world, len(space)
        self.row = np.dtype([("image", "<i4"), ("ids", "<i4", (k,)), ("similarities", "<f4", (k,))])
        self.folder = cache.folder(space.folder, "neighbours", world, k=k, centre=space.centre, recall=recall)
        self.journals = self.folder / "journals"
        self.fresh: list[np.ndarray] = []
        world.lead(self._sweep)
        self.fold()

    def complete(self) -> bool:
        return self.world.lead(lambda: bool(self.known.all()))

    def add(self, images: np.ndarray, found: Neighbours) -> None:
        self.fresh.append(np.rec.fromarrays([images, *found], self.row))
        if sum(map(len, self.fresh)) >= JOURNAL:
            self.flush()

    def flush(self) -> None:
        if self.fresh:
            cache.save(self.journals / f"{uuid.uuid4().hex}.npy", np.concatenate(self.fresh))
            self.fresh = []

    def fold(self) -> None:
        """Bring all ranks' answers into the table. All ranks call it."""
        self.world.gather(self.flush)
        rows, known = self.folder / "rows.npy", self.folder / "known.npy"
        if self.world.lead(lambda: not known.exists() or any(self.journals.glob("*.npy"))):
            with cache.filling(self.folder, self.world):
                self.world.lead(lambda: self._fold(rows, known))
        self.rows, self.known = cache.load(rows), cache.load(known)

    def _fold(self, rows_path: Path, known_path: Path) -> None:
        if not known_path.exists():
            self.journals.mkdir(exist_ok=True)
            cache.save(rows_path, np.broadcast_to(np.zeros((), self.row), self.images))
            cache.save(known_path, np.zeros(self.images, bool))
        journals = list(self.journals.glob("*.npy"))
        rows, known = (np.lib.format.open_memmap(path) for path in (rows_path, known_path))
        for journal in map(cache.load, journals):
            rows[journal["image"]] = journal
        rows.flush()
        for journal in map(cache.load, journals):
            known[journal["image"]] = True
        known.flush()
        for path in journals:
            path.unlink()

    def _sweep(self) -> None:
        """Journals are written without the lock, so only its age tells that a partial one is abandoned."""
        for path in self.journals.glob(f".*{PARTIAL}"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()


class Lookups:
    def __init__(self, space: Space, table: NeighbourTable, index: Index | None) -> None:
        self.space, self.table, self.index = space, table, index

    def __call__(self, ids: np.ndarray) -> Neighbours:
        return self._ask(ids)()

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Neighbours]:
        """The neighbours of each batch of ids. The index works on later batches meanwhile."""
        asked: deque[tuple[list[np.ndarray], Callable[[], Neighbours]]] = deque()
        requests = ((group, self._ask(np.concatenate(group))) for group in _groups(batches))
        asked.extend(itertools.islice(requests, 1))
        while asked:
            asked.extend(itertools.islice(requests, 1))
            group, answer = asked.popleft()
            ends = np.cumsum([len(ids) for ids in group])[:-1]
            yield from map(Neighbours, *(np.split(part, ends) for part in answer()))

    def fill(self, ids: np.ndarray | None = None) -> None:
        """Put the neighbours of `ids`, or of all images, in the table. All ranks share the work."""
        world, size = self.table.world, 2 * GROUP
        wanted = range(len(self.space)) if ids is None else ids
        starts = range(world.rank * size, len(wanted), world.size * size)
        blocks = (np.asarray(wanted[start : start + size]) for start in starts)
        world.gather(lambda: sum(1 for _ in self.stream(blocks)))
        self.table.fold()

    def _ask(self, ids: np.ndarray) -> Callable[[], Neighbours]:
        new = ~self.table.known[ids]
        rows = self.table.rows[ids]
        found = Neighbours(rows["ids"].copy(), rows["similarities"].copy())
        if not new.any():
            return lambda: found
        assert self.index
        pending = self.index.submit(ids[new], self.space.stored[ids[new]])

        def answer() -> Neighbours:
            fresh = pending()
            found.ids[new], found.similarities[new] = fresh
            self.table.add(ids[new], fresh)
            return found

        return answer


def _groups(batches: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
    group, size = [], 0
    for ids in batches:
        group.append(ids)
        size += len(ids)
        if size >= GROUP:
            yield group
            group, size = [], 0
    if group:
        yield group


@contextmanager
def open_lookups(space: Space, exposure: ExposureConfig, world: World) -> Iterator[Lookups]:
    """Starts an index only if the table lacks answers."""
    recall = exposure.recall or 1.0
    table = NeighbourTable(space, exposure.k, recall, world)
    with ExitStack() as stack:
        index: Index | None = None
        if not table.complete():
            cut = _cells(space, exposure.k, recall, table) if recall < 1 < len(space) else None
            if exposure.actors:
                index = stack.enter_context(open_pool(space, exposure, world, cut))
                world.say(f"A pool of {exposure.actors} Ray actors serves the lookups")
            else:
                index = stack.enter_context(closing(LocalIndex(space, exposure, cut)))
        yield Lookups(space, table, index)
        table.fold()


def _cells(space: Space, k: int, recall: float, table: NeighbourTable) -> Path:
    path = table.folder / "cells.safetensors"
    with cache.filling(table.folder, table.world):
        table.world.lead(lambda: None if path.exists() else cells.fit(space, k, recall).save(path))
    return path
