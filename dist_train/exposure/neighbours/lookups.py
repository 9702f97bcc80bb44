"""Each image's neighbours: from the table on disk, or from the index, whose answers join the table."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

from dist_train.config.schema import ExposureConfig
from dist_train.exposure import cache
from dist_train.exposure.embeddings import Embeddings
from dist_train.exposure.neighbours import ivf
from dist_train.exposure.neighbours.index import Index, LocalIndex, Neighbours
from dist_train.exposure.neighbours.pool import open_pool
from dist_train.exposure.neighbours.table import NeighbourTable
from dist_train.runtime.world import World

log = logging.getLogger(__name__)
GROUP = 1024
"""Images a lookup, at least. A search reads its whole slice however few images it is for."""


class Lookups:
    """Neighbours by sample id. Ids that are announced to `prefetch` are searched for in the background."""

    def __init__(self, embeddings: Embeddings, table: NeighbourTable, index: Index | None) -> None:
        self.embeddings, self.table, self.index = embeddings, table, index
        self.lookahead = 2 * GROUP if index else 0
        """How many ids ahead to announce, so that one request is under way while another is used up."""
        self._queued: set[int] = set()
        self._requested: dict[int, tuple[Callable[[], Neighbours], int]] = {}
        """For each id: the call that waits for its request's answer, and its row in that answer."""

    def prefetch(self, ids: np.ndarray) -> None:
        for sample in ids[~self.table.known[ids]].tolist():
            if sample not in self._requested:
                self._queued.add(sample)
                if len(self._queued) == GROUP:
                    self._submit()

    def __call__(self, ids: np.ndarray) -> Neighbours:
        rows = self.table.rows[ids]
        found = Neighbours(rows["ids"].copy(), rows["similarities"].copy())
        self.prefetch(ids)
        samples = ids.tolist()
        if not self._queued.isdisjoint(samples):
            self._submit()
        for place in np.flatnonzero(~self.table.known[ids]):
            wait, row = self._requested[samples[place]]
            answer = wait()
            found.ids[place], found.similarities[place] = answer.ids[row], answer.similarities[row]
        for sample in samples:
            self._requested.pop(sample, None)
        return found

    def fill(self, ids: np.ndarray | None = None) -> None:
        """Put the neighbours of `ids`, or of all images, in the table. All ranks share the work."""
        world, size = self.table.world, 2 * GROUP
        wanted = range(len(self.embeddings)) if ids is None else ids

        def fill_own() -> None:
            waiting = []
            for start in range(world.rank * size, len(wanted), world.size * size):
                block = np.asarray(wanted[start : start + size])
                if len(new := block[~self.table.known[block]]):
                    waiting.append(self._request(new))
                if len(waiting) > 1:
                    waiting.pop(0)()
            for wait in waiting:
                wait()

        world.gather(fill_own)
        self.table.merge_journals()

    def _submit(self) -> None:
        samples, self._queued = sorted(self._queued), set()
        wait = self._request(np.array(samples))
        self._requested |= {sample: (wait, row) for row, sample in enumerate(samples)}

    def _request(self, ids: np.ndarray) -> Callable[[], Neighbours]:
        assert self.index
        pending = self.index.submit(ids, self.embeddings.stored[ids])

        @functools.cache
        def wait() -> Neighbours:
            found = pending()
            self.table.add(ids, found)
            return found

        return wait


@contextmanager
def open_lookups(embeddings: Embeddings, exposure: ExposureConfig, world: World) -> Iterator[Lookups]:
    """Starts an index only if the table lacks answers."""
    recall = exposure.recall or 1.0
    table = NeighbourTable(embeddings, exposure.k, recall, world)
    with ExitStack() as stack:
        index: Index | None = None
        if not table.complete():
            on_gpus = world.device.type == "cuda"
            if exposure.actors and exposure.actor_gpus is not None:
                on_gpus = exposure.actor_gpus > 0
            approximate = recall < 1 < len(embeddings) and not on_gpus
            ivf_file = _fit_ivf(embeddings, exposure.k, recall, table) if approximate else None
            if exposure.actors:
                index = stack.enter_context(open_pool(embeddings, exposure, world, ivf_file))
                log.info("A pool of %d Ray actors serves the lookups", exposure.actors)
            else:
                index = stack.enter_context(closing(LocalIndex(embeddings, exposure, ivf_file)))
        yield Lookups(embeddings, table, index)
        table.merge_journals()


def _fit_ivf(embeddings: Embeddings, k: int, recall: float, table: NeighbourTable) -> Path:
    path = table.folder / "ivf.safetensors"
    with cache.filling(table.folder, table.world):
        table.world.run_on_main(lambda: None if path.exists() else ivf.fit(embeddings, k, recall).save(path))
    return path
