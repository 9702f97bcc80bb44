"""The neighbours that have been found so far, on disk. The backbone is frozen, so they never change."""

import time
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np

from dist_train.exposure import cache
from dist_train.exposure.embeddings import Embeddings
from dist_train.exposure.neighbours.index import Neighbours
from dist_train.runtime.world import World
from sharding.atomic import PARTIAL

JOURNAL = 1 << 16
"""New answers that a rank holds before it writes them."""
ABANDONED_SECONDS = 3600


class NeighbourTable:
    """Ranks write new answers to journal files of their own, and one rank at a time merges them in.

    That is safe on network file systems. A row is marked known only once it is on disk, and a journal
    is deleted only after that, so a crash at any moment leaves no wrong row.
    """

    def __init__(self, embeddings: Embeddings, k: int, recall: float, world: World) -> None:
        self.world, self.images = world, len(embeddings)
        self.row = np.dtype([("image", "<i4"), ("ids", "<i4", (k,)), ("similarities", "<f4", (k,))])
        self.folder = cache.folder(
            embeddings.folder, "neighbours", world, k=k, centre=embeddings.centre, recall=recall
        )
        self.journals = self.folder / "journals"
        self.fresh: list[np.ndarray] = []
        world.run_on_main(self._sweep)
        self.merge_journals()

    def complete(self) -> bool:
        return self.world.run_on_main(lambda: bool(self.known.all()))

    def add(self, images: np.ndarray, found: Neighbours) -> None:
        self.fresh.append(np.rec.fromarrays([images, *found], self.row))
        if sum(map(len, self.fresh)) >= JOURNAL:
            self.flush()

    def flush(self) -> None:
        if self.fresh:
            cache.save(self.journals / f"{uuid.uuid4().hex}.npy", np.concatenate(self.fresh))
            self.fresh = []

    def merge_journals(self) -> None:
        """Bring all ranks' answers into the table. All ranks call it."""
        self.world.gather(self.flush)
        rows, known = self.folder / "rows.npy", self.folder / "known.npy"
        if self.world.run_on_main(lambda: not known.exists() or any(self.journals.glob("*.npy"))):
            with cache.filling(self.folder, self.world):
                self.world.run_on_main(lambda: self._merge(rows, known))
        self.rows, self.known = cache.load(rows), cache.load(known)

    def _merge(self, rows_path: Path, known_path: Path) -> None:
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
