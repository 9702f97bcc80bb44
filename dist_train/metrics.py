"""Average precision on verified labels."""

import numpy as np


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
    by_class = np.argsort(classes.astype(np.min_scalar_type(count)), kind="stable")
    ends = np.cumsum(np.bincount(classes, minlength=count))[:-1]
    precisions = np.full(count, np.nan)
    groups = zip(np.split(scores[by_class], ends), np.split(present[by_class], ends), strict=True)
    for number, (class_scores, class_present) in enumerate(groups):
        if 0 < np.count_nonzero(class_present) < len(class_present):
            precisions[number] = average_precision(class_scores, class_present)
    return precisions
