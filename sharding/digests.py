"""Content hashes of images: what tells that two files are the same picture."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from sharding import locks
from sharding.atomic import atomic
from sharding.parallel import ordered_map

DIGEST = np.dtype("S16")
"""The first half of a SHA-256. NumPy sorts, searches and compares it."""
_CHUNK = 256


def digest(image: bytes) -> bytes:
    return hashlib.sha256(image).digest()[: DIGEST.itemsize]


def fingerprint(digests: np.ndarray) -> str:
    """Of a data set's images, in their order."""
    return hashlib.sha256(digests.tobytes()).hexdigest()


def first_copies(digests: np.ndarray) -> np.ndarray:
    """int64 [N]: for each image, the position of the first that has its bytes."""
    first = np.arange(len(digests))
    # Integers sort several times as fast as strings, and leave only the likely copies to compare in full.
    heads = _heads(digests)
    rising = np.sort(heads)
    likely = np.flatnonzero(np.isin(heads, rising[1:][rising[1:] == rising[:-1]]))
    _, starts, group = np.unique(digests[likely], return_index=True, return_inverse=True)
    first[likely] = likely[starts][group]
    return first


def among(digests: np.ndarray, others: np.ndarray) -> np.ndarray:
    """bool [N]: which of `digests` are in `others`."""
    return first_copies(np.concatenate([others, digests]))[len(others) :] < len(others)


def computed(read: Callable[[np.ndarray], list[bytes]], count: int, expected: str, cache: Path) -> np.ndarray:
    """The digests of a set that stores none. They are kept in `cache` under their fingerprint, `expected`."""

    def compute() -> np.ndarray:
        chunks = np.array_split(np.arange(count), 1 + count // _CHUNK)
        return np.concatenate(
            list(ordered_map(lambda ids: np.array([*map(digest, read(ids))], DIGEST), chunks))
        )

    path, found = cache / f"{digest(expected.encode()).hex()}.npy", None
    with suppress(OSError):  # Without a cache it only takes longer.
        cache.mkdir(parents=True, exist_ok=True)
        with locks.held(path.with_suffix(".lock")):  # The ranks of a node read the images once.
            with suppress(FileNotFoundError, ValueError, EOFError):
                if fingerprint(stored := np.load(path, mmap_mode="r")) == expected:
                    return np.asarray(stored)
            found = compute()
            with atomic(path) as scratch, scratch.open("wb") as file:
                np.save(file, found)
    return compute() if found is None else found


def _heads(digests: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(digests).view(np.uint64)[::2]
