"""Precision, recall and the number of missing positives, from the answers to an audit."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dist_train.labelling.census import Census, shares_from
from dist_train.labelling.posterior import Posterior

PERMUTATIONS = 200


@dataclass(frozen=True)
class Answers:
    """About the checks that were drawn from the unknown labels of `census`. Each array is [checks]."""

    census: Census
    columns: np.ndarray
    bins: np.ndarray
    values: np.ndarray
    """+1 present, -1 absent, 0 left blank."""

    def posterior(self) -> Posterior:
        answered, present = np.zeros((2, *self.census.unknown.shape), np.int64)
        np.add.at(answered, (self.columns, self.bins), self.values != 0)
        np.add.at(present, (self.columns, self.bins), self.values > 0)
        return Posterior(self.census.unknown, answered, present, self.census.present)

    def pooled(self) -> Self:
        """As if all classes were one."""
        census = Census(self.census.counts.sum(1, keepdims=True))
        return type(self)(census, np.zeros_like(self.columns), self.bins, self.values)

    def blanks_follow_classes(self) -> bool:
        """As when a page that is grouped by class was left early. A permutation test of Pearson's χ²."""
        blank, classes = self.values == 0, np.unique(self.columns, return_inverse=True)[1]
        if not blank.any():
            return False
        sizes, generator = np.bincount(classes), np.random.default_rng(0)

        def statistic(chosen: np.ndarray) -> float:
            return float((np.bincount(classes, chosen) ** 2 / sizes).sum())

        observed = statistic(blank) - 1e-9
        return all(statistic(generator.permutation(blank)) < observed for _ in range(PERMUTATIONS))

    def with_blanks_as(self, value: int) -> Self:
        return type(self)(self.census, self.columns, self.bins, np.where(self.values, self.values, value))


def estimate(answers: Answers, cuts: np.ndarray) -> dict[str, float | None]:
    """Posterior medians and 95% intervals, when classes are predicted from the [C] logits `cuts`.

    `micro_` figures are about all labels of the audited set, and `unknown_` ones about its unknown labels.
    Rates are in percent. One that has nothing to divide by is None.
    """
    # Checks are drawn by score alone. Unless they were skipped by class, nothing need be assumed of classes.
    if (cuts == cuts[0]).all() and not answers.blanks_follow_classes():
        answers, cuts = answers.pooled(), cuts[:1]
    census, shares = answers.census, shares_from(cuts)
    found, missed = answers.posterior().totals(np.stack([shares, 1 - shares])).T
    absent, unknown, present = (census.counts * shares).sum((1, 2))
    missing = found + missed
    draws = {
        "micro_precision": _percent(found + present, absent + unknown + present),
        "micro_recall": _percent(found + present, missing + census.present.sum()),
        "unknown_precision": _percent(found, unknown),
        "unknown_recall": _percent(found, missing),
        "missing_positives": missing,
    }
    figures: dict[str, float | None] = {}
    for name, values in draws.items():
        for suffix, level in ("", 0.5), ("_low", 0.025), ("_high", 0.975):
            value = None if values is None else float(np.quantile(values, level))
            figures[name + suffix] = round(value) if value is not None and values is missing else value
    return figures


def _percent(part: np.ndarray, whole: np.ndarray | float) -> np.ndarray | None:
    return (100 * part / np.maximum(whole, 1e-9)).clip(0, 100) if np.any(whole) else None
