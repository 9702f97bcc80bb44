"""Drawing unknown labels at random, in strata of the model's score, in one pass over a data set."""

import numpy as np

from dist_train.inference.scan import ScoredBatch
from dist_train.labelling.census import BINS, CENTRES, Census, bins_of, shares_from

BINS_A_STRATUM = 4
STRATA = BINS // BINS_A_STRATUM
CANDIDATE = np.dtype([("image", "i8"), ("column", "i8"), ("bin", "i8"), ("key", "f8")])
TOP_SHARE = 0.05
"""Of the predicted labels: this many of the best scores are checked about equally often."""


class Reservoir:
    """A uniform sample of each stratum: the `size` unknown labels with the lowest random keys."""

    def __init__(self, size: int, seed: int) -> None:
        self.size, self.seed = size, seed
        self._ceilings = np.ones(STRATA)
        self._parts, self._waiting = [np.zeros(0, CANDIDATE)], 0

    def add(self, batch: ScoredBatch) -> None:
        # Seeded by the batch, so that the number of ranks changes nothing.
        keys = np.random.default_rng([self.seed, 1, int(batch.ids[0])]).random(batch.logits.shape)
        bins = bins_of(batch.logits)
        row, at = np.nonzero((batch.labels == 0) & (keys < self._ceilings[bins // BINS_A_STRATUM]))
        fields = [batch.ids[row], batch.columns[at], bins[row, at], keys[row, at]]
        self.merge(np.rec.fromarrays(fields, CANDIDATE))

    def merge(self, candidates: np.ndarray) -> None:
        if len(candidates):
            self._parts.append(candidates)
            self._waiting += len(candidates)
        if self._waiting > self.size * STRATA // 4:
            self._parts, self._waiting = [self.first(np.full(STRATA, self.size))], 0

    def first(self, counts: np.ndarray) -> np.ndarray:
        """A uniform sample of `counts[stratum]` labels from each stratum, and at most `size`."""
        held = np.concatenate(self._parts)
        held = held[np.lexsort((held["key"], held["bin"] // BINS_A_STRATUM))]
        strata = held["bin"] // BINS_A_STRATUM
        places = np.arange(len(held)) - np.searchsorted(strata, strata)
        last = places == self.size - 1
        self._ceilings[strata[last]] = held["key"][last]
        return held[places < counts[strata]]


def draw(reservoir: Reservoir, census: Census, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The checks in random order, so that any first part is a sample, and their inclusion probabilities."""
    generator = np.random.default_rng([reservoir.seed, 0])
    sizes = _by_stratum(census.unknown)
    probabilities = inclusion_probabilities(census, cuts, reservoir.size)
    # Systematic rounding (Madow, 1949) keeps the total, and each stratum's expected number.
    ends = np.floor(np.cumsum(sizes * probabilities).round(6) + generator.random())
    checks = generator.permutation(reservoir.first(np.diff(ends, prepend=0)))
    return checks, probabilities[checks["bin"] // BINS_A_STRATUM]


def inclusion_probabilities(census: Census, cuts: np.ndarray, checks: int) -> np.ndarray:
    """[STRATA] of an unknown label, when classes are predicted from the [C] logits `cuts`.

    A third of the checks serves precision, and a third recall. Both follow Neyman allocation, with the
    score standing in for the probability of being present. The last third gives each doubling of the
    rank as many checks, which serves any later threshold, and a model whose scores are no probabilities.
    """
    sizes, predicted = _by_stratum(census.unknown), _by_stratum(census.unknown * shares_from(cuts))
    scores = 1 / (1 + np.exp(-CENTRES.reshape(STRATA, -1).mean(1)))
    doubtful = scores.clip(0.1, 0.9)
    ranks = np.cumsum(sizes[::-1])[::-1] + max(TOP_SHARE * predicted.sum(), checks / 10)
    designs = [
        predicted * np.sqrt(doubtful * (1 - doubtful)),
        (sizes - predicted) * np.sqrt(scores.clip(max=0.5)),
        np.log(ranks / (ranks - sizes)),
    ]
    weights = sum(design / design.sum() for design in designs if design.sum() > 0) / np.maximum(sizes, 1)
    full = sizes == 0
    while not full.all():  # A stratum that is checked whole leaves its other checks to the rest.
        probabilities = weights * (checks - sizes[full].sum()) / (weights * sizes)[~full].sum()
        if not (probabilities[~full] > 1).any():
            return np.where(full, 1.0, probabilities)
        full |= probabilities > 1
    return np.ones(STRATA)


def _by_stratum(counts: np.ndarray) -> np.ndarray:
    return counts.sum(0).reshape(STRATA, -1).sum(1)
