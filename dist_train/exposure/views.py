"""What the teacher sees of each image, and passes over a data set that the ranks share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from dist_train.exposure import regions
from dist_train.exposure.embeddings import Embeddings
from dist_train.exposure.neighbours.index import MISSING, Neighbours
from dist_train.exposure.prototypes import gather
from dist_train.exposure.teacher import Block
from dist_train.runtime import hardware
from dist_train.runtime.world import World
from sharding.labels import Rows
from sharding.order import uniform

SAMPLE_IMAGES = 32_768
SHARPNESS = 10.0
"""Of the softmax over the neighbours' similarities."""
BLOCK_NUMBERS = {"cpu": 1 << 22, "cuda": 1 << 27}
"""In a block's largest tensor."""


@dataclass(frozen=True)
class Views:
    embeddings: Embeddings
    classes: int
    neighbours: Callable[[np.ndarray], Neighbours] | None = None
    """For a backbone without regions, whose one view is smoothed with those of similar images."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """V, D and C."""
        stored = self.embeddings.stored_regions
        return 1 + (stored[regions.CODES].shape[1] if stored else 0), self.embeddings.width, self.classes

    def __call__(self, ids: np.ndarray) -> Tensor:
        """[B, V, D] float32: the whole image, then any regions."""
        embeddings, device = self.embeddings, self.embeddings.device
        if embeddings.stored_regions:
            whole = normalize(hardware.to_device(embeddings.stored[ids], device).float())
            parts = regions.unpack(
                {name: rows[ids] for name, rows in embeddings.stored_regions.items()}, device
            )
            return torch.cat([whole[:, None], parts], 1)
        vectors = embeddings.vectors(ids)[:, None]
        if not self.neighbours:
            return vectors
        found = self.neighbours(ids)
        similarities = hardware.to_device(found.similarities, device)
        weights = (SHARPNESS * similarities).softmax(1).nan_to_num()  # A lone image has no neighbour.
        return vectors + weights[:, None] @ embeddings.vectors(np.where(found.ids == MISSING, 0, found.ids))

    def split(self, ids: np.ndarray) -> list[np.ndarray]:
        count, width, classes = self.shape
        size = max(BLOCK_NUMBERS[self.embeddings.device.type] // (max(count, 8) * max(width, classes)), 1)
        return [ids[start : start + size] for start in range(0, len(ids), size)]

    def block(self, ids: np.ndarray, labels: Rows) -> Block:
        return Block(self(ids), *gather(labels, ids, self.embeddings.device))

    def blocks(self, ids: np.ndarray, labels: Rows, world: World) -> Iterator[Block]:
        """This rank's share of `ids`."""
        return (self.block(some, labels) for some in self.split(ids)[world.rank :: world.size])


def sample(images: int) -> np.ndarray:
    """The ids of all images, or of one from each of `SAMPLE_IMAGES` equal stretches."""
    if images <= SAMPLE_IMAGES:
        return np.arange(images)
    edges = np.arange(SAMPLE_IMAGES + 1) * images // SAMPLE_IMAGES
    return edges[:-1] + (uniform(edges[:-1]) * np.diff(edges)).astype(np.int64)


def having(labels: Rows) -> np.ndarray:
    """The ids of the images that have any of these labels."""
    return np.flatnonzero(np.diff(labels.offsets))
