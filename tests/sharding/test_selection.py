import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.labels import LabelTable
from sharding.masks import mask, mask_labels
from sharding.selection import Scores

IMAGES, CLASSES = 200, 6
IDS = np.arange(IMAGES)


def example(seed):
    rng = np.random.default_rng(seed)
    truth = np.where(rng.random((IMAGES, CLASSES)) < 0.2, 1, -1).astype(np.int8)
    values = truth + rng.normal(size=truth.shape)
    order = rng.permutation(truth.size)
    return truth, LabelTable.from_dense(truth, True), values, Scores(order, values.ravel()[order])


@given(seed=st.integers(0, 999))
def test_each_protocol_keeps_the_true_labels_that_it_names(seed):
    truth, labels, values, scores = example(seed)

    def kept(protocol, **options):
        known = mask_labels(labels, protocol, seed=seed, **options).dense(IDS)
        assert np.array_equal(known[known != 0], truth[known != 0])
        return known != 0

    def ranks(values):
        return (-values).argsort(0).argsort(0)

    counts = (truth > 0).sum(0)
    assert not kept("positives", keep=0.5)[truth < 0].any()
    assert (kept("spot-check", per_class=30).sum(0) == 30).all()
    best_positives = ranks(np.where(truth > 0, values, -np.inf)) < np.ceil(0.15 * counts)
    assert np.array_equal(kept("obvious", keep=0.15, scores=scores), best_positives)
    assert np.array_equal(kept("proposed", keep=0.6, scores=scores), ranks(values) < (0.6 * counts).clip(20))

    earlier = mask_labels(labels, "paper", keep=0.3)
    before = earlier.dense(IDS) != 0
    likeliest = ranks(np.where(before, -np.inf, values).ravel()).reshape(truth.shape) < 50
    assert np.array_equal(kept("likeliest", checks=50, scores=scores, onto=earlier), before | likeliest)
    late = kept("spot-check", per_class=30, onto=earlier, only=[2])
    assert late[:, 2].sum() == 30 and np.array_equal(np.delete(late, 2, 1), np.delete(before, 2, 1))


def test_merged_halves_look_different_and_each_knows_its_own_classes():
    _, labels, values, _ = example(0)
    values[IDS % 2 == 0, :3] += 8
    known = mask_labels(labels, "merged", scores=Scores(np.arange(values.size), values.ravel())).dense(IDS)
    patterns = {tuple(row) for row in known[::2] != 0}, {tuple(row) for row in known[1::2] != 0}
    assert sorted(map(list, patterns)) == [[(False, True) * 3], [(True, False) * 3]]


def test_scores_are_read_by_name_and_those_of_another_set_are_refused(drawn, tmp_path):
    full = Dataset.open(drawn.full)
    image, label = np.argwhere(full.labels.dense(np.arange(len(full))) > 0)[7]
    rows = {"image": full.names(np.array([0, image])), "label": [full.classes[label].id] * 2, "score": [0, 1]}
    pl.DataFrame(rows).write_csv(scores := tmp_path / "scores.csv")
    mask(drawn.full, tmp_path / "one", "likeliest", checks=1, scores=scores)
    assert Dataset.open(tmp_path / "one").labels.dense(np.array([image]))[0, label] == 1
    pl.DataFrame(rows | {"label": ["cat", "dog"]}).write_csv(scores)
    with pytest.raises(UserError, match="does not hold scores of"):
        mask(drawn.full, tmp_path / "two", "likeliest", checks=1, scores=scores)
