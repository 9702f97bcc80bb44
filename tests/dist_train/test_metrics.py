import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from dist_train.metrics import class_precisions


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
