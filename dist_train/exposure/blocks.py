"""Passes over the embeddings and known positives of a data set, shared among the ranks."""

from collections.abc import Iterator

import numpy as np

from dist_train.exposure.embeddings import Embeddings
from dist_train.exposure.prototypes import gather
from dist_train.exposure.teacher import Block
from dist_train.runtime.world import World
from sharding.labels import LabelTable
from sharding.order import uniform

SAMPLE_IMAGES = 32_768
BLOCK_NUMBERS = {"cpu": 1 << 22, "cuda": 1 << 27}
"""In a block's largest tensor."""


def sample(images: int) -> np.ndarray:
    """The ids of all images, or of one from each of `SAMPLE_IMAGES` equal stretches."""
    if images <= SAMPLE_IMAGES:
        return np.arange(images)
    edges = np.arange(SAMPLE_IMAGES + 1) * images // SAMPLE_IMAGES
    return edges[:-1] + (uniform(edges[:-1]) * np.diff(edges)).astype(np.int64)


def labelled(labels: LabelTable) -> np.ndarray:
    """The ids of the images that have a known positive."""
    return np.flatnonzero(np.diff(labels.positives.offsets))


def split(ids: np.ndarray, embeddings: Embeddings, classes: int) -> list[np.ndarray]:
    numbers = embeddings.num_views * max(embeddings.width, classes)
    size = max(BLOCK_NUMBERS[embeddings.device.type] // numbers, 1)
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def load(ids: np.ndarray, embeddings: Embeddings, labels: LabelTable) -> Block:
    return Block(embeddings.views(ids), *gather(labels.positives, ids, embeddings.device))


def of_rank(ids: np.ndarray, embeddings: Embeddings, labels: LabelTable, world: World) -> Iterator[Block]:
    for some in split(ids, embeddings, labels.num_classes)[world.rank :: world.size]:
        yield load(some, embeddings, labels)
