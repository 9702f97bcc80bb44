import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from dist_train.config.schema import ExposureConfig
from dist_train.exposure import calibration, logistic
from dist_train.exposure.neighbours.index import IndexSlice
from sharding.labels import LabelTable


def world_of(images, classes, keep, seed=0):
    """Embeddings that show their classes through noise, the truth, and the positives that stay known."""
    rng = np.random.default_rng(seed)
    truth = rng.random((images, classes)) < 0.08
    embeddings = truth @ rng.normal(size=(classes, 48)) + 1.2 * rng.normal(size=(images, 48))
    return embeddings, truth, (truth & (rng.random(truth.shape) < keep)).astype(np.int8)


def fit(space, known):
    index = IndexSlice(space.folder, range(len(space)), ExposureConfig(centre=True), space.device)
    ids = np.arange(len(space))
    fitted = calibration.calibrate(
        space, LabelTable.from_dense(known), lambda i: index.lookup(i, space.stored[i])
    )
    return fitted, fitted.probabilities(
        calibration.smooth(space, ids, index.lookup(ids, space.stored[ids]))
    ).cpu().numpy()


@pytest.mark.parametrize("keep", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("sample", [10**6, 2500])
def test_it_finds_the_missing_positives_and_their_number(make_embeddings, device, monkeypatch, keep, sample):
    monkeypatch.setattr(calibration, "SAMPLE_IMAGES", sample)
    embeddings, truth, known = world_of(5000, 20, keep)
    fitted, probabilities = fit(make_embeddings(embeddings, True, device), known)
    looked_at = calibration.TOP * known[calibration.sample(5000)].sum()
    standard_error = np.sqrt(keep * (1 - keep) / looked_at)
    assert fitted.known_share == pytest.approx(keep, abs=3 * standard_error)
    assert roc_auc_score(truth[known == 0], probabilities[known == 0]) > 0.95
    missing = known.sum() * (1 / fitted.known_share - 1)
    assert probabilities[known == 0].sum() == pytest.approx(missing, rel=0.25, abs=0.1 * truth.sum())


@pytest.mark.parametrize(("copies", "directions"), [(1, 48), (12, 512)])
def test_a_known_positive_is_scored_as_if_it_were_unknown(make_embeddings, copies, directions):
    embeddings, _, known = world_of(60, 4, 0.8)
    embeddings = np.tile(embeddings, copies)
    space, ids = make_embeddings(embeddings, True), np.arange(60)
    vectors = space.vectors(ids)
    smoothed = vectors + vectors.roll(1, 0) / 2
    smoothed -= smoothed.mean(0)
    scores = calibration._Ridge(space, LabelTable.from_dense(known), smoothed).scores(ids, smoothed)

    x = vectors.double().numpy()
    ridge = np.linalg.solve(x.T @ x + np.trace(x.T @ x) / directions * np.eye(48 * copies), x.T)
    for image, label in np.ndindex(known.shape):
        y = known[:, label].astype(float)
        y[image] = 0
        raw = smoothed.numpy() @ (ridge @ y)
        assert scores[image, label].item() == pytest.approx(
            raw[image] / raw.std() if y.any() else 0, abs=2e-3
        )


@given(images=st.integers(1, 30), classes=st.integers(1, 5), seed=st.integers(0, 99), alike=st.booleans())
def test_chances_are_probabilities_however_little_is_known(make_embeddings, images, classes, seed, alike):
    """Classes with one positive or none, images without labels, no negatives, fewer images than k."""
    rng = np.random.default_rng(seed)
    known = rng.choice([1, -(seed % 2), 0], (images, classes), p=[0.1, 0.1, 0.8]).astype(np.int8)
    known[0, 0] = 1
    fitted, probabilities = fit(
        make_embeddings(np.ones((images, 8)) if alike else rng.normal(size=(images, 8)), True), known
    )
    assert 0 < fitted.known_share < 1
    assert ((probabilities >= 0) & (probabilities < 1)).all()


def test_logistic_regression_is_scikit_learns():
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(500, 3)), rng.uniform(1, 20, 500)
    targets = rows @ [2, -1, 0] + rng.logistic(size=500) > 0
    expected = LogisticRegression(fit_intercept=False, tol=1e-9).fit(rows, targets, weights).coef_[0]
    assert logistic.fit(*map(torch.tensor, (rows, targets, weights))).numpy() == pytest.approx(
        expected, abs=1e-3
    )
