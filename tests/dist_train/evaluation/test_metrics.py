import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from dist_train.evaluation import metrics
from dist_train.evaluation.metrics import class_precisions


@given(st.integers(0, 1000), st.integers(1, 300), st.sampled_from([2, 10, 10**6]))
def test_average_precision_is_scikit_learns_also_with_ties(seed, entries, levels):
    rng = np.random.default_rng(seed)
    classes, present = rng.integers(12, size=entries), rng.random(entries) < 0.3
    scores = (rng.integers(levels, size=entries) - levels / 2).astype(np.float32)
    for number, found in enumerate(class_precisions(classes, scores, present, 13)):
        own = classes == number
        if len(set(present[own])) < 2:
            assert np.isnan(found)
        else:
            assert found == pytest.approx(average_precision_score(present[own], scores[own]))


def entries(seed, images=60, classes=5, levels=8, signal=3):
    """Every label of every image, with scores that tie."""
    rng = np.random.default_rng(seed)
    image, label = np.divmod(np.arange(images * classes), classes)
    present = rng.random(len(image)) < 0.3
    present[: 2 * classes] = image[: 2 * classes] == 0
    return (
        image,
        label,
        (rng.integers(levels, size=len(image)) + signal * present).astype(np.float32),
        present,
    )


@given(st.integers(0, 1000), st.sampled_from([2, 8, 1000]))
def test_a_replicate_is_scikit_learns_mean_under_its_weights(seed, levels):
    image, label, scores, present = entries(seed, levels=levels)
    scored = np.array([True, False, True, True, False])
    weights = np.random.default_rng(0).standard_exponential((60, metrics.REPLICATES), np.float32)[:, 7]
    expected = [
        average_precision_score(present[label == at], scores[label == at], sample_weight=weights)
        for at in np.flatnonzero(scored)
    ]
    assert metrics.bootstrap(image, label, scores, present, scored)[7] == pytest.approx(
        np.mean(expected), 1e-5
    )


def test_the_interval_is_as_wide_as_the_spread_between_data_sets(monkeypatch):
    monkeypatch.setattr(metrics, "MAX_WEIGHTS", 300 * 64)  # Several blocks of replicates.
    sets = [entries(seed, 300) for seed in range(100)]
    estimates = [class_precisions(*some[1:], 5).mean() for some in sets]
    intervals = [
        metrics.interval(estimate, metrics.bootstrap(*some, np.ones(5, bool)))
        for estimate, some in zip(estimates, sets, strict=True)
    ]
    assert 88 <= sum(low <= np.mean(estimates) <= high for low, high in intervals) <= 99
