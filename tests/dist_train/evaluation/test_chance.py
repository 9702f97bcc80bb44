from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_train.evaluation import metrics


@given(st.integers(1, 5), st.integers(1, 5))
def test_chance_is_the_mean_over_all_rankings(positives, negatives):
    ranks = np.arange(positives + negatives)
    every = [metrics.average_precision(ranks, np.isin(ranks, at)) for at in combinations(ranks, positives)]
    assert metrics.chance_precisions(np.array([positives]), np.array([negatives])) == pytest.approx(
        np.mean(every)
    )


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=40))
def test_a_curve_is_read_where_each_recall_is_first_reached(entries):
    scores, present = map(np.array, zip(*entries, (5, True), strict=True))
    points = [((scores[present] >= cut).mean(), scores >= cut) for cut in np.unique(scores)[::-1]]
    expected = [
        next(present[said].mean() for r, said in points if r >= recall - 1e-9) for recall in metrics.RECALLS
    ]
    assert metrics.class_curves(np.zeros(len(scores), int), scores, present, 1)[0] == pytest.approx(expected)
