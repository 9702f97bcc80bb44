"""Large sets of rare classes, as histograms. Their negatives' scores are skewed, as real ones are."""

import numpy as np
import pytest
import torch

from dist_train.exposure.calibration.estimate import calibrate
from dist_train.exposure.calibration.histogram import BINS, bin_of

IMAGES = 30_000


def estimate(classes, prevalence, separation, known, by_score=False):
    """The missing positives, over their true number. `separation` is in deviations of the negatives."""
    rng = np.random.default_rng(0)
    noise = rng.normal(size=IMAGES)
    noise += 0.08 * (noise**2 - 1)
    counts, truth = torch.zeros(classes, BINS, 3, dtype=torch.int64), 0
    for own, share in zip(counts, prevalence * rng.lognormal(-0.125, 0.5, classes), strict=True):
        present = rng.random(IMAGES) < share
        scores = noise + separation * present
        if by_score:
            proposals = scores + rng.normal(0, 0.7, IMAGES)
            checked = proposals > np.quantile(proposals, 1 - known * share)
        else:
            checked = present & (rng.random(IMAGES) < known)
        bins = bin_of(torch.tensor((scores - scores.mean()) / scores.std()))
        own.view(-1).add_(
            (3 * bins + torch.tensor(np.where(checked, ~present, 2))).bincount(minlength=3 * BINS)
        )
        truth += (present & ~checked).sum()
    return [number / truth for number in calibrate(counts, counts.sum(1)).missing()]


@pytest.mark.parametrize(
    ("case", "factor"),
    [
        pytest.param((40, 0.001, 7, 0.5), 1.5, id="tagged, and easy to see"),
        pytest.param((40, 0.001, 5, 0.6, True), 3, id="checked by score"),
        pytest.param((400, 0.004, 2, 0.25), 3, id="many, and hard to see"),
        pytest.param((40, 0.05, 5, 0.01), 1.5, id="common, with a few examples"),
    ],
)
def test_the_tail_of_the_negatives_does_not_pass_for_missing_positives(case, factor):
    ratio, low, high = estimate(*case)
    assert 1 / factor < ratio < factor and low <= 1 <= high


def test_the_range_holds_where_few_classes_are_rare_and_hard_to_see():
    _, low, high = estimate(40, 0.002, 2, 0.5)
    assert low <= 1 <= high


def test_many_classes_without_labels_get_a_few_an_image():
    ratio, _, _ = estimate(400, 0.004, 3, 0)
    assert 1 / 3 < ratio < 3
