"""Which images a model has been trained on, so that they are not taken for a test of it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sharding.atomic import atomic
from sharding.dataset import Dataset
from sharding.digests import DIGEST, first_copies
from sharding.errors import UserError


def united(*parts: np.ndarray | None) -> np.ndarray:
    """The digests that are in any of `parts`, each once."""
    digests = np.concatenate([part for part in parts if part is not None])
    return digests[first_copies(digests) == np.arange(len(digests))]


def save(path: Path, digests: np.ndarray) -> None:
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.save(file, digests, allow_pickle=False)


def load(path: Path) -> np.ndarray:
    with suppress(ValueError, EOFError):
        digests = np.load(path, mmap_mode="r", allow_pickle=False)
        if digests.dtype == DIGEST and digests.ndim == 1:
            return np.asarray(digests)
    raise UserError(f"{path} is damaged. Restore it or delete it.")


def recover(description: dict[str, Any], scored: Dataset | None) -> np.ndarray | None:
    """For a run that stores no digests: from its training set, if that is `scored` or is where it was."""
    fingerprint, location = description["data"]["images"], description["locations"]["train"]
    if scored and scored.images_fingerprint == fingerprint:
        return scored.digests
    with suppress(UserError):
        # A run folder may come from anyone, so it is never the reason for a request.
        train = None if "://" in location else Dataset.open(location)
        if train and train.is_local and train.images_fingerprint == fingerprint:
            return train.digests
    return None
