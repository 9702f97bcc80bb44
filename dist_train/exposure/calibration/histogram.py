"""All that calibration sees of a data set: for each class, how many labels have which score."""

import torch
from torch import Tensor

BINS, LOWEST, HIGHEST = 40, -2.5, 4.5
"""Bins are even in asinh(score), so they reach from -6 to 45 deviations."""


def bin_centres() -> Tensor:
    return (LOWEST + (torch.arange(BINS, dtype=torch.float64) + 0.5) * (HIGHEST - LOWEST) / BINS).sinh()


def bin_of(scores: Tensor) -> Tensor:
    return ((scores.asinh() - LOWEST) * (BINS / (HIGHEST - LOWEST))).long().clamp_(0, BINS - 1)


def histogram(scores: Tensor, labels: Tensor) -> Tensor:
    """[C, BINS, 3] positives, negatives and unknowns by score. Those of batches and of ranks add up.

    `scores` [B, C] have mean 0 and deviation 1 in each class, and none has seen its own entry's label.
    """
    classes = scores.shape[1]
    places = (
        (bin_of(scores) + BINS * torch.arange(classes, device=scores.device)) * 3
        + (labels < 0)
        + 2 * (labels == 0)
    )
    return places.flatten().bincount(minlength=classes * BINS * 3).view(classes, BINS, 3)
