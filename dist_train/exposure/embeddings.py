"""A data set's cached embeddings, and the unit vectors between which similarities are measured."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from dist_train.exposure import cache, regions
from dist_train.runtime import hardware

EMBEDDINGS = "embeddings.npy"
MEAN = "mean.npy"
BLOCK = 8192


@dataclass(frozen=True)
class Embeddings:
    folder: Path
    centre: bool
    device: torch.device

    @cached_property
    def stored(self) -> np.ndarray:
        """[N, D] float16, memory-mapped."""
        return cache.load(self.folder / EMBEDDINGS)

    @cached_property
    def origin(self) -> torch.Tensor:
        return hardware.to_device(cache.load(self.folder / MEAN) * self.centre, self.device)

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def width(self) -> int:
        return self.stored.shape[1]

    def vectors(self, ids: np.ndarray) -> torch.Tensor:
        """[*ids.shape, D] float32."""
        return self.unit(self.stored[ids])

    @cached_property
    def stored_regions(self) -> dict[str, np.ndarray]:
        """By file name. Empty unless the backbone pools by attention."""
        files = [self.folder / name for name in (regions.CODES, regions.MEANS, regions.STEPS)]
        return {file.name: cache.load(file) for file in files if file.exists()}

    def unit(self, stored: np.ndarray) -> torch.Tensor:
        """Stored rows, centred if `centre` is set and scaled to unit length."""
        features = hardware.to_device(stored, self.device).float()
        return torch.nn.functional.normalize(features - self.origin, dim=-1)

    def blocks(self, rows: range | None = None) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Ids and vectors of `rows`, or of all, a block at a time."""
        rows = range(len(self)) if rows is None else rows
        for start in range(rows.start, rows.stop, BLOCK):
            ids = np.arange(start, min(start + BLOCK, rows.stop))
            yield ids, self.vectors(ids)
