"""Average precision, its uncertainty, and precision and recall, all from verified labels alone."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from sharding.errors import UserError

REPLICATES = 200
MAX_WEIGHTS = 1 << 24
"""Bootstrap weights held at once."""
NORMAL_95 = 1.96
RECALLS = np.arange(1, 11) / 10
"""Where a precision-recall curve is read."""


def average_precision(scores: np.ndarray, present: np.ndarray) -> float:
    """Of one class's verified entries: not interpolated, and with one threshold for equal scores.

    Precision matters only at the scores of positives, so two sorts and two searches find it.
    """
    everything, positives = np.sort(scores), np.sort(scores[present])
    accepted = len(everything) - np.searchsorted(everything, positives)
    correct = len(positives) - np.searchsorted(positives, positives)
    return float(np.mean(correct / accepted))


def class_precisions(classes: np.ndarray, scores: np.ndarray, present: np.ndarray, count: int) -> np.ndarray:
    """[count] average precisions from verified entries; NaN for a class without positives or negatives."""
    precisions = np.full(count, np.nan)
    for number, own in enumerate(_by_class(classes, count)):
        truths = present[own]
        if 0 < np.count_nonzero(truths) < len(truths):
            precisions[number] = average_precision(scores[own], truths)
    return precisions


def chance_precisions(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """[C] expected AP of a random ranking: the share of positives, and a little more in a short list.

    Bestgen, "Exact expected average precision of the random baseline for system evaluation" (2015).
    """
    total = np.maximum(positives + negatives, 2)
    harmonic = torch.special.digamma(torch.from_numpy(total + 1.0)).numpy() + np.euler_gamma
    return (positives - 1 + negatives * harmonic / total) / (total - 1)


def class_curves(classes: np.ndarray, scores: np.ndarray, present: np.ndarray, count: int) -> np.ndarray:
    """[count, RECALLS] precisions where each recall is first reached; NaN without positives."""
    curves = np.full((count, len(RECALLS)), np.nan)
    for number, own in enumerate(_by_class(classes, count)):
        everything, positives = np.sort(scores[own]), np.sort(scores[own][present[own]])
        if len(positives):
            cuts = positives[-np.ceil((RECALLS * len(positives)).round(6)).astype(int)]
            correct, accepted = (len(part) - np.searchsorted(part, cuts) for part in (positives, everything))
            curves[number] = correct / accepted
    return curves


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 < threshold < 1:
        raise UserError(f"The threshold {threshold} is not between 0 and 1. Give one such as 0.5.")


def logits_of(thresholds: float | np.ndarray, count: int) -> np.ndarray:
    """[count] logits of one score, or of a score for each class. No logit reaches that of 1."""
    scores = np.broadcast_to(np.asarray(thresholds, np.float64), count)
    with np.errstate(divide="ignore"):
        return np.log(scores / (1 - scores)).round(7)


def precision_recall_f1(
    correct: np.ndarray, accepted: np.ndarray, positives: np.ndarray
) -> dict[str, np.ndarray]:
    """From counts of verified entries. Precision is 0 where nothing is accepted, as in scikit-learn."""
    return {
        "precision": correct / np.maximum(accepted, 1),
        "recall": correct / np.maximum(positives, 1),
        "f1": 2 * correct / np.maximum(accepted + positives, 1),
    }


def bootstrap(
    images: np.ndarray, classes: np.ndarray, scores: np.ndarray, present: np.ndarray, scored: np.ndarray
) -> np.ndarray:
    """[REPLICATES] means of AP over the classes in the mask `scored`, under random weights for the images.

    Exponential weights (the Bayesian bootstrap) never leave a rare class without a positive. They are the
    same for any model on the same labels, so two models' replicates can be compared in pairs.
    """
    ranked = [
        _RankedClass(images[own], scores[own], present[own])
        for own, counts in zip(_by_class(classes, len(scored)), scored, strict=True)
        if counts
    ]
    count, generator = int(images.max()) + 1, np.random.default_rng(0)
    block = max(MAX_WEIGHTS // count, 1)
    means = []
    for start in range(0, REPLICATES, block):
        shape = count, min(block, REPLICATES - start)
        weights = torch.from_numpy(generator.standard_exponential(shape, np.float32)).clamp_(min=1e-9)
        total = torch.zeros(shape[1], dtype=torch.float64)
        for one in ranked:
            total += one.average_precision(weights)
        means.append(total / len(ranked))
    return torch.cat(means).numpy()


def interval(estimate: float, replicates: np.ndarray) -> list[float]:
    """95%, around the estimate: on small classes the replicates themselves lie too high."""
    margin = NORMAL_95 * float(np.std(replicates, ddof=1))
    return [estimate - margin, estimate + margin]


class _RankedClass:
    """One class's images, best first, in groups that each end at the score of a positive."""

    def __init__(self, images: np.ndarray, scores: np.ndarray, present: np.ndarray) -> None:
        thresholds = np.unique(-scores[present])
        order = np.argsort(-scores, kind="stable")
        order = order[-scores[order] <= thresholds[-1]]
        self.bags = []
        for chosen in (order, order[present[order]]):
            starts = np.concatenate([[0], np.searchsorted(-scores[chosen], thresholds[:-1], side="right")])
            self.bags.append([torch.from_numpy(part.astype(np.int32)) for part in (images[chosen], starts)])

    def average_precision(self, weights: torch.Tensor) -> torch.Tensor:
        """[R] under [images, R] weights."""
        accepted, gained = (embedding_bag(ids, weights, starts, mode="sum") for ids, starts in self.bags)
        correct = gained.cumsum(0)
        return (gained * correct / accepted.cumsum(0)).sum(0) / correct[-1]


def _by_class(classes: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """The positions of each class's entries. Narrow integers get NumPy's radix sort."""
    order = np.argsort(classes.astype(np.min_scalar_type(count)), kind="stable")
    return iter(np.split(order, np.cumsum(np.bincount(classes, minlength=count))[:-1]))
