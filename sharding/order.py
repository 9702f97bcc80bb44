"""Which sample each slot of each batch holds: a pure function of seed, epoch and step.

A *slot* is a position in the global batch. Each rank and worker fills the same slots in every step, so
their number cannot change the order. A slot reads *windows*: short runs of samples that lie side by side in a
shard, each fetched with one ranged read and shown in shuffled order. Every epoch cuts the data set
into new windows and deals them out at random, so a batch draws on as many independent places as it
has slots, and nobody reads a sample that somebody else shows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

WINDOW_BYTES = 1 << 20
MAX_WINDOW = 32


class Purpose(IntEnum):
    """What a random number is for. Each purpose gets numbers of its own."""

    ROTATION = 1
    DEAL = 2
    WINDOW = 3
    AUGMENTATION = 4
    MODEL = 5
    PAIRING = 6


def uniform(*keys: int | np.ndarray) -> np.ndarray:
    """Quantiser in [0, 1) that depend only on `keys`, which broadcast against each other.

    SplitMix64, because NumPy's generators may change between its releases and a run must resume.
    """
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = state + np.asarray(key).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return (state >> 11) / 2.0**53


def split_range(items: range, part: int, parts: int) -> range:
    """The `part`-th of `parts` consecutive parts of `items`, whose sizes differ by one at most."""
    return items[len(items) * part // parts : len(items) * (part + 1) // parts]


def window_for(mean_image_bytes: float) -> int:
    """Samples in a window: enough to pay for a request, few enough to hold one for every slot."""
    return int(np.clip(WINDOW_BYTES // max(mean_image_bytes, 1), 1, MAX_WINDOW))


@dataclass(frozen=True)
class Round:
    """Consecutive steps that are served from one window in each slot."""

    epoch: int
    ids: np.ndarray
    """[steps, slots] sample ids."""
    real: np.ndarray
    """[steps, slots]. False where an epoch's last batch is filled up with a repeat, which has no weight."""


@dataclass(frozen=True)
class Order:
    samples: int
    batch_size: int
    seed: int
    window: int = MAX_WINDOW

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // self.batch_size)

    def real_samples(self, step: int) -> int:
        """The size of the global batch at `step`, counted from 0 over all epochs."""
        return min(self.batch_size, self.samples - step % self.steps_per_epoch * self.batch_size)

    def rounds(self, steps: range, slots: range) -> Iterator[Round]:
        """What `slots` hold during `steps`."""
        per_epoch = self.steps_per_epoch
        for epoch in range(steps.start // per_epoch, -(-steps.stop // per_epoch)):
            first = max(steps.start - epoch * per_epoch, 0)
            last = min(steps.stop - epoch * per_epoch, per_epoch)
            starts, sizes = self._windows(epoch, slots)
            for number in range(first // self.window, -(-last // self.window)):
                begin = number * self.window
                ids, real = self._shuffle(epoch, starts[number], sizes[number])
                wanted = slice(max(first - begin, 0), last - begin)
                yield Round(epoch, ids[wanted], real[wanted])

    def _windows(self, epoch: int, slots: range) -> tuple[np.ndarray, np.ndarray]:
        """First ids and sizes of the epoch's windows, each [rounds, slots]."""
        # The slots that get one sample more are spread evenly, and so over all ranks.
        lengths = np.diff(np.arange(self.batch_size + 1) * self.samples // self.batch_size)
        begins = np.arange(0, self.steps_per_epoch, self.window)
        sizes = np.clip(lengths - begins[:, None], 0, self.window)
        deal = np.argsort(uniform(self.seed, Purpose.DEAL, epoch, np.arange(sizes.size)), kind="stable")
        dealt = sizes.ravel()[deal]
        starts = np.empty(sizes.size, np.int64)
        starts[deal] = np.cumsum(dealt) - dealt
        starts += int(uniform(self.seed, Purpose.ROTATION, epoch)[0] * self.samples)
        return starts.reshape(sizes.shape)[:, slots], sizes[:, slots]

    def _shuffle(self, epoch: int, starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = np.arange(self.window)[:, None]
        real = places < sizes
        keys = np.where(real, uniform(self.seed, Purpose.WINDOW, epoch, starts + places), 1.0)
        offsets = np.where(real, np.argsort(keys, axis=0, kind="stable"), 0)
        return (starts + offsets) % self.samples, real
