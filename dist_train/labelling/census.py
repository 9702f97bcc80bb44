"""How many labels of a data set have which score: all that audits and thresholds keep of its logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from dist_train.inference.scan import ScoredBatch
from dist_train.runtime.world import World

BINS = 512
WIDTH = 1 / 16
EDGES = (np.arange(BINS + 1) - BINS // 2) * WIDTH
"""Logits from -16 to 16. Beyond them, float32 scores are hardly told apart."""
CENTRES = EDGES[:-1] + WIDTH / 2


def bins_of(logits: np.ndarray) -> np.ndarray:
    return (np.floor(logits / WIDTH) + BINS // 2).clip(0, BINS - 1).astype(np.int64)


def shares_from(cuts: np.ndarray) -> np.ndarray:
    """[C, BINS]: the share of each bin that reaches its class's logit in `cuts`, which may be infinite."""
    return ((EDGES[1:] - cuts[:, None]) / WIDTH).clip(0, 1)


@dataclass(frozen=True)
class Census:
    counts: np.ndarray
    """int64 [3, C, BINS] of the absent, unknown and present labels, over the model's classes."""

    @classmethod
    def empty(cls, classes: int) -> Self:
        return cls(np.zeros((3, classes, BINS), np.int64))

    @classmethod
    def of(cls, batches: Iterator[ScoredBatch], classes: int, world: World) -> Self:
        """Of all ranks' `batches`. All ranks call it."""

        def count() -> list[torch.Tensor]:
            census = cls.empty(classes)
            for batch in batches:
                census.add(batch)
            return [torch.from_numpy(census.counts).to(world.device)]

        return cls(world.add_up(count)[0].cpu().numpy())

    def add(self, batch: ScoredBatch) -> None:
        rows = (batch.labels.astype(np.int64) + 1) * self.counts.shape[1] + batch.columns
        np.add.at(self.counts.reshape(-1), (rows * BINS + bins_of(batch.logits)).ravel(), 1)

    @property
    def absent(self) -> np.ndarray:
        return self.counts[0]

    @property
    def unknown(self) -> np.ndarray:
        return self.counts[1]

    @property
    def present(self) -> np.ndarray:
        return self.counts[2]
