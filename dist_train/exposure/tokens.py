"""Training and scoring on the cached output of a frozen trunk, instead of on images."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from dist_train.exposure import cache
from sharding.images import View
from sharding.stream import Loader

TOKENS = "tokens.npy"


@dataclass(frozen=True)
class TokenLoader(Loader):
    """Gives the same batches as a `Loader`, with [B, T, D] float16 tokens as `images` and no augmentation."""

    folder: Path = field(kw_only=True)

    @cached_property
    def tokens(self) -> np.ndarray:
        return cache.load(self.folder / TOKENS)

    def read(self, ids: np.ndarray) -> dict[int, bytes]:
        return {}

    def decode(
        self, threads: ThreadPoolExecutor, ids: np.ndarray, encoded: dict[int, bytes], views: Sequence[View]
    ) -> torch.Tensor:
        return torch.from_numpy(np.take(self.tokens, ids, 0).view(np.ndarray))
