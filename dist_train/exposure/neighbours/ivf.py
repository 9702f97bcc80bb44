"""The coarse quantiser of an inverted file (IVF; Sivic & Zisserman, 2003), for large sets on a CPU.

k-means groups the images into clusters, and a query searches only its nearest few. All slices share them,
and so the pool finds what one whole index would.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_train.exposure.embeddings import BLOCK, Embeddings
from dist_train.runtime.files import read_tensors, write_tensors

GRID = 2048
"""Unit vectors times this, rounded, have inner products that float32 holds exactly, in any order of sums."""
IMAGES_PER_CLUSTER = 64
"""Of the sample that k-means sees."""
ROUNDS = 8
TRIALS = 1024
MARGIN = 0.75
"""The trial images may miss this much of what the recall allows, because they are only a sample."""


class IVF(NamedTuple):
    centroids: Tensor
    """[L, D] on the grid."""
    probes: int
    """How many of its nearest clusters a query looks into."""

    def nearest(self, vectors: Tensor, count: int) -> Tensor:
        """[Q, count] clusters for [Q, D] unit vectors. No row depends on the others."""
        scores = (_on_grid(part) @ self.centroids.T for part in vectors.split(BLOCK))
        return torch.cat([part.topk(count).indices for part in scores])

    def save(self, path: Path) -> None:
        write_tensors(path, {"centroids": self.centroids, "probes": torch.tensor(self.probes)})

    @classmethod
    def load(cls, path: Path) -> "IVF":
        tensors = read_tensors(path)
        return cls(tensors["centroids"], int(tensors["probes"]))


def fit(embeddings: Embeddings, k: int, recall: float) -> IVF:
    """About √N clusters, and as many probes as it takes to find the share `recall` of true neighbours."""
    count = math.isqrt(len(embeddings))
    drawn = np.random.default_rng(0).choice(
        len(embeddings), min(count * IMAGES_PER_CLUSTER + TRIALS, len(embeddings)), False
    )
    ivf = IVF(_k_means(embeddings.vectors(drawn[-count * IMAGES_PER_CLUSTER :]), count), count)
    trials = drawn[:TRIALS]
    neighbours = _true_neighbours(embeddings, trials, min(k, len(embeddings) - 1))
    homes = torch.cat([ivf.nearest(embeddings.vectors(ids), 1) for ids in neighbours.T], 1)
    needed = ivf.nearest(embeddings.vectors(trials), count).argsort(1).gather(1, homes) + 1
    return ivf._replace(probes=math.ceil(needed.float().quantile(1 - MARGIN * (1 - recall))))


def _on_grid(vectors: Tensor) -> Tensor:
    return (vectors.float() * GRID).round_()


def _k_means(vectors: Tensor, count: int) -> Tensor:
    """[count, D] centroids on the grid. The sums are in float64, which is exact for whole numbers."""
    ivf = IVF(_on_grid(vectors[:count]), 1)
    for _ in range(ROUNDS):
        sums = ivf.centroids.double()  # A cluster that nobody joins stays where it is.
        for part in vectors.split(BLOCK):
            sums.index_add_(0, ivf.nearest(part, 1)[:, 0], _on_grid(part).double())
        ivf = IVF(_on_grid(torch.nn.functional.normalize(sums)), 1)
    return ivf.centroids


def _true_neighbours(embeddings: Embeddings, ids: np.ndarray, k: int) -> np.ndarray:
    """[len(ids), k], in one pass over the embeddings."""
    queries = embeddings.vectors(ids)
    best = queries.new_full((len(ids), k + 1), -torch.inf)
    images = torch.zeros_like(best, dtype=torch.int64)
    for block, vectors in embeddings.blocks():
        scores, rows = (queries @ vectors.T).topk(min(k + 1, len(block)))
        best, places = torch.cat([best, scores], 1).topk(k + 1)
        images = torch.cat([images, rows + int(block[0])], 1).gather(1, places)
    return images[:, 1:].cpu().numpy()  # The nearest is the image itself, or a copy in its cluster.
