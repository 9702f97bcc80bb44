"""A guess of each class's prevalence, for the level of q that labels alone seldom fix.

The guess is the upper share of a mixture of the scores. A rare class has too few positives to make a mode,
and its mixture splits the negatives instead. The known positives and the sum over the classes show that.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_train.exposure.calibration.histogram import bin_centres
from dist_train.exposure.calibration.mixture import fit_mixture

MOST_SELECTIVE = 8.0
"""Known positives are not believed to be the best-scoring ones of more than so many times their number."""
MOST_LABELS = 15.0
"""Mixtures that give an image more classes than this, beyond its known ones, are doubted."""
LEAST_LABELS = 2.0
"""They then give way to at least so many."""
USUAL_SHARE = 0.25
"""Of a class's positives, taken for known where its mixture is not believed."""
LEAST_SHARE = 0.1
"""Among doubted mixtures, one stands if it leaves this part of the usual share known."""


class Anchor(NamedTuple):
    """Each [C]."""

    share: Tensor
    """The logit of the prevalence."""
    precision: Tensor
    """Of `share`."""
    slope: Tensor
    """Of logit q over the score."""
    seen: Tensor
    """From 0 to 1: whether the sample has enough positives to show a mode."""
    refuted: Tensor
    """From 0 to 1: how far the mixture has given way."""
    most: Tensor
    """The prevalence if every mixture is right after all."""


def guess(counts: Tensor, totals: Tensor) -> Anchor:
    """From the [C, BINS, 3] histogram of a sample and the [C, 3] totals of all images."""
    t = bin_centres().to(counts)
    upper, slope, variance = fit_mixture(counts, t)
    positives, images = totals[:, 0], totals.sum(1)
    # A class with few positives in the sample shows no second mode, and takes the others' known share.
    sampled = positives * counts.sum((1, 2)) / images
    seen = (sampled.square() / (sampled.square() + 4)).where(positives > 0, 1)
    trust = seen / variance
    known = ((trust * positives).sum() + 1e-9) / (trust * upper.sigmoid() * images).sum()
    share = (positives / known / images).logit(1e-9).minimum(upper).lerp(upper, seen)

    prevalence, found = share.sigmoid(), (positives + 0.5) / images
    crowding = (prevalence - positives / images).sum() / MOST_LABELS
    refuted = above(prevalence / _most_if_at_random(counts) / MOST_SELECTIVE)
    crowded = above(crowding)
    doubted = crowded.maximum(above(2 * refuted.mean()))
    usual = (found * (LEAST_LABELS * crowded / found.sum()).clamp(min=1 / USUAL_SHARE)).clamp(max=0.5)
    refuted = refuted.maximum(doubted * above(upper.sigmoid() / usual * LEAST_SHARE))
    # Where a class is rare, the slope of its log odds is about the mean score of its positives.
    rare_slope = (counts[..., 0] @ t + slope) / (counts[..., 0].sum(1) + 1)
    return Anchor(
        share.lerp(usual.logit().minimum(share), refuted),
        trust.lerp(torch.ones_like(trust), refuted),
        slope.lerp(rare_slope, refuted),
        seen,
        refuted,
        prevalence / crowding.clamp(min=1).sqrt(),
    )


def _most_if_at_random(counts: Tensor) -> Tensor:
    """[C] twice the share of the images that score above the median known positive, or 1 without any."""
    positives = counts[..., 0]
    wanted = positives.cumsum(1) - positives.sum(1, keepdim=True) / 2
    inside = ((wanted + 1e-9) / (positives + 1e-12)).clamp(0, 1)
    return (2 * (inside * counts.sum(2)).sum(1) / counts.sum((1, 2))).clamp(max=1)


def above(ratio: Tensor) -> Tensor:
    """Rises from 0 to 1 over one doubling, centred on a ratio of 1."""
    return (ratio.clamp(min=1e-30).log2() + 0.5).clamp(0, 1)
