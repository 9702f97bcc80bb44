"""The nearest images to an image, from one slice of the embeddings or from all of them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch.nn.functional import embedding

from dist_train.config.schema import ExposureConfig
from dist_train.exposure.embeddings import BLOCK, Embeddings
from dist_train.exposure.neighbours import search
from dist_train.exposure.neighbours.ivf import IVF
from dist_train.runtime import hardware

T = TypeVar("T")
MISSING = -1
ROUNDING = 2**-11
"""The most that rounding a unit vector to float16 changes a cosine."""
RERANK_FLOATS = {"cpu": 1 << 20, "cuda": 1 << 26}


class Neighbours(NamedTuple):
    ids: np.ndarray
    """[B, k] int32, nearest first, the lower id first among equals. `MISSING` where the images run out."""
    similarities: np.ndarray
    """[B, k] float32 cosines, and -inf where the id is `MISSING`."""


class Index(Protocol):
    def submit(self, ids: np.ndarray, stored: np.ndarray) -> Callable[[], Neighbours]:
        """Start a lookup for the images `ids`. Call the result to wait for the answer."""


def merge(candidates: Sequence[Neighbours], k: int) -> Neighbours:
    """The nearest k of each row's candidates."""
    rows = len(candidates[0].ids)
    padding = Neighbours(np.full((rows, k), MISSING, np.int32), np.full((rows, k), -np.inf, np.float32))
    ids, similarities = (np.concatenate(parts, 1) for parts in zip(*candidates, padding, strict=True))
    ids = np.where(np.isfinite(similarities), ids, MISSING).astype(np.int32)
    nearest = np.lexsort((ids, -similarities))[:, :k]
    return Neighbours(np.take_along_axis(ids, nearest, 1), np.take_along_axis(similarities, nearest, 1))


class IndexSlice:
    """Search in `rows` of the embeddings: in all of them, or in the nearest of the clusters in that file.

    The back end only proposes candidates. They are ranked by inner products that are computed pair by
    pair, so an answer does not depend on the back end, the cut into slices or the other queries.
    """

    def __init__(
        self,
        folder: Path,
        rows: range,
        exposure: ExposureConfig,
        device: torch.device,
        ivf_file: Path | None = None,
    ) -> None:
        self.k, self.first = exposure.k, rows.start
        self.embeddings = Embeddings(folder, bool(exposure.centre), device)
        self.vectors = torch.empty(len(rows), self.embeddings.width, dtype=torch.float16, device=device)
        for ids, vectors in self.embeddings.blocks(rows):
            self.vectors[ids[0] - rows.start : ids[-1] + 1 - rows.start] = vectors
        self.search = search.create(
            exposure.search, self.vectors, exposure.faiss_scratch_mb, IVF.load(ivf_file) if ivf_file else None
        )
        # A GPU has room for one copy, and ranks the rounded vectors that it searches. On a CPU the back end
        # has its own, so these give way to the stored embeddings, which no second rounding has touched.
        self.origin = torch.zeros(self.embeddings.width, device=device)
        if device.type == "cpu":
            self.origin = self.embeddings.origin
            self.vectors = torch.empty_like(self.vectors)
            self.vectors.numpy()[:] = self.embeddings.stored[rows.start : rows.stop]
        lengths = [(part - self.origin).norm(dim=1) for part in self.vectors.split(BLOCK)]
        self.lengths = torch.cat(lengths).clamp_(min=1e-12)

    def lookup(self, ids: np.ndarray, stored: np.ndarray) -> Neighbours:
        """Neighbours of images, given with their [B, D] stored embeddings. None is its own neighbour."""
        own = hardware.to_device(ids - self.first, self.embeddings.device)
        return self._nearest(self.embeddings.unit(stored), own, 2 * self.k + 12)

    def _nearest(self, queries: torch.Tensor, own: torch.Tensor, count: int) -> Neighbours:
        limit = min(len(self.vectors), search.MAX_CANDIDATES)
        scores, rows = self.search(queries, min(count, limit))
        step = max(RERANK_FLOATS[rows.device.type] // (rows.shape[1] * self.embeddings.width), 1)
        pairs = zip(queries.split(step), rows.clamp(min=0).split(step), strict=True)
        exact = torch.cat([self._cosines(*pair) for pair in pairs])
        exact.masked_fill_((rows < 0) | (rows == own[:, None]), -torch.inf)
        found = merge([Neighbours((rows + self.first).cpu().numpy(), exact.cpu().numpy())], self.k)
        # Where rounding or ties could have kept a nearer image from the candidates, ask for more.
        least = scores[:, -1].cpu().numpy()
        doubtful = np.isfinite(least) & (
            found.similarities[:, -1] <= least + self.search.tolerance + ROUNDING
        )
        if count < limit and doubtful.any():
            found.ids[doubtful], found.similarities[doubtful] = self._nearest(
                queries[doubtful], own[doubtful], 4 * count
            )
        return found

    def _cosines(self, queries: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        centred = embedding(rows, self.vectors).float().sub_(self.origin)
        return centred.mul_(queries[:, None]).sum(2) / self.lengths[rows]


class LocalIndex:
    """The whole index in this process. A GPU searches it in the background.

    A CPU searches when the answer is wanted. It has no cores to spare, and a second thread would run at
    half the speed: its OpenMP team sleeps between operations, and glibc maps its large buffers anew.
    """

    def __init__(
        self, embeddings: Embeddings, exposure: ExposureConfig, ivf_file: Path | None = None
    ) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.stream = torch.cuda.Stream(embeddings.device) if embeddings.device.type == "cuda" else None
        self.whole = self._start(
            lambda: IndexSlice(
                embeddings.folder, range(len(embeddings)), exposure, embeddings.device, ivf_file
            )
        )

    def submit(self, ids: np.ndarray, stored: np.ndarray) -> Callable[[], Neighbours]:
        return self._start(lambda: self.whole().lookup(ids, stored))

    def close(self) -> None:
        self.thread.shutdown(cancel_futures=True)

    def _start(self, work: Callable[[], T]) -> Callable[[], T]:
        if not (stream := self.stream):
            return cache(work)

        def run() -> T:
            torch.cuda.set_device(stream.device)  # A new thread begins on GPU 0.
            with torch.cuda.stream(stream):
                return work()

        return self.thread.submit(run).result
