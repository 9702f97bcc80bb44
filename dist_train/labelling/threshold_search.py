"""Choosing a threshold for each class, from a posterior that the classes share."""

from dataclasses import dataclass

import numpy as np

from dist_train.labelling.census import BINS, EDGES, Census
from dist_train.labelling.posterior import Posterior

RISK = 0.025
"""That the precision is below its bound, which is thus the lower end of a 95% interval."""
FLOORS = np.r_[0:0.9:0.025, 0.9:1:0.01]
LEAST_TAGS = 3
"""A threshold that fewer labels reach rests on nothing but the other classes."""
FLOORS_AT_ONCE = 8


@dataclass(frozen=True)
class Choice:
    """Rates are shares. Arrays are [C]."""

    cuts: np.ndarray
    """Logits, and infinite for a class that cannot ship."""
    precision: float
    precision_low: float
    recall: float
    class_precision: np.ndarray
    """For a class that cannot ship, these three are about its best scores."""
    class_low: np.ndarray
    class_high: np.ndarray
    class_recall: np.ndarray


def from_labels(census: Census, target: float | None) -> Choice:
    """Unknown labels count as absent: that can only understate precision, however labels were chosen."""
    labels = census.counts.sum(0)
    return choose(Posterior(labels, labels, census.present), Census.empty(len(labels)), target)


def choose(posterior: Posterior, known: Census, target: float | None) -> Choice:
    """For the precision `target`, or with None for each class's best F1.

    `known` has the labels beside the posterior's population. A model may have learnt them by heart, so
    they may lower the stated precision, and never raise it.

    Each class gets the lowest threshold at which its expected precision meets the target. Then the least
    likely tags of all classes are given up, which costs the least recall, until the pooled bound meets it.
    """
    probabilities = posterior.probabilities()
    tags, correct = _from_each_bin(posterior.population), _from_each_bin(posterior.population * probabilities)
    all_correct = correct + _from_each_bin(known.present)
    enough = tags >= LEAST_TAGS
    if target is None:
        all_tags = tags + _from_each_bin(known.present + known.absent)
        f1 = all_correct / np.maximum(all_tags + all_correct[:, :1], 1) * enough
        plans = np.where(f1.any(1), BINS - 1 - f1[:, ::-1].argmax(1), BINS)[None]
    else:
        precise = enough & (correct >= target * tags) & (posterior.population > 0)
        plans = np.stack([_first(precise & (probabilities >= floor)) for floor in FLOORS])
    starts, precision, low = np.full(len(tags), BINS), 0.0, 0.0
    for first in range(0, len(plans), FLOORS_AT_ONCE):
        some = plans[first : first + FLOORS_AT_ONCE]
        precisions, lows = _pooled(posterior, known, some)
        if len(passing := np.flatnonzero(lows >= (target or 0))):
            starts, precision, low = some[passing[0]], precisions[passing[0]], lows[passing[0]]
            break
    best = BINS - 1 - enough[:, ::-1].argmax(1)
    rates = posterior.class_rates(_shares(np.where(starts < BINS, starts, best)))
    found = (all_correct * (np.arange(BINS) == starts[:, None])).sum(1)
    class_low, class_high = np.quantile(rates, [RISK, 1 - RISK], axis=0)
    return Choice(
        np.where(starts < BINS, EDGES[starts], np.inf),
        float(precision),
        float(low),
        float(found.sum() / all_correct[:, 0].sum()),
        rates.mean(0),
        class_low,
        class_high,
        found / np.maximum(all_correct[:, 0], 1e-9),
    )


def _pooled(posterior: Posterior, known: Census, plans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[K] pooled precisions and their bounds, for as many unseen images, under [K, C] first bins."""
    shares = _shares(plans)
    tags, present, absent, answered, confirmed = (
        np.array([counts[part].sum() for part in shares])
        for counts in (
            posterior.population,
            known.present,
            known.absent,
            posterior.answered,
            posterior.present,
        )
    )
    correct = posterior.totals(shares, unseen=True)
    # Where all of these tags were checked, a curve that fits badly may not promise more than was counted.
    correct -= np.maximum(correct.mean(0) - confirmed, 0) * (answered == tags)
    draws = np.minimum(
        correct / np.maximum(tags, 1), (correct + present) / np.maximum(tags + present + absent, 1)
    )
    return draws.mean(0), np.quantile(draws, RISK, axis=0).clip(min=0)


def _from_each_bin(counts: np.ndarray) -> np.ndarray:
    """[C, BINS] sums over a bin and all above it."""
    return np.cumsum(counts[:, ::-1], 1)[:, ::-1]


def _first(allowed: np.ndarray) -> np.ndarray:
    return np.where(allowed.any(1), allowed.argmax(1), BINS)


def _shares(starts: np.ndarray) -> np.ndarray:
    return np.arange(BINS) >= starts[..., None]
