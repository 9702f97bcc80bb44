"""Small, seeded versions of the ways in which people label, on generated embeddings."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score

from dist_train.config.schema import LossConfig
from dist_train.exposure import soft_targets, views
from dist_train.exposure.calibration import anchor, likelihood
from dist_train.exposure.calibration.estimate import calibrate
from dist_train.exposure.calibration.histogram import histogram
from dist_train.exposure.views import Views
from dist_train.losses import Context, Evidence, entry_losses
from dist_train.runtime.world import World
from sharding.labels import LabelTable
from sharding.masks import mask_labels
from sharding.selection import Scores

IMAGES, CLASSES, WIDTH = 3000, 12, 48
IDS = np.arange(IMAGES)
RNG = np.random.default_rng(0)
DIRECTIONS = RNG.normal(size=(CLASSES, WIDTH))
PREVALENCES = np.geomspace(0.4, 0.03, CLASSES)


def draw(seed):
    rng = np.random.default_rng(seed)
    truth = rng.random((IMAGES, CLASSES)) < PREVALENCES
    return truth @ DIRECTIONS + 1.6 * rng.normal(size=(IMAGES, WIDTH)), truth


(FEATURES, TRUTH), (VAL_FEATURES, VAL_TRUTH) = draw(1), draw(2)
FULL = LabelTable.from_dense(TRUTH.astype(np.int8), exhaustive=True)
OBVIOUSNESS = (FEATURES - FEATURES.mean(0)) @ DIRECTIONS.T
SCORES = Scores(np.arange(TRUTH.size), OBVIOUSNESS.ravel())
PAPER = mask_labels(FULL, "paper", keep=0.1)
MASKS = {
    "paper": PAPER,
    "positives": mask_labels(FULL, "positives", keep=0.2),
    "per-class": mask_labels(FULL, "per-class", per_class=20),
    "single": mask_labels(FULL, "single-positive"),
    "obvious": mask_labels(FULL, "obvious", keep=0.15, scores=SCORES),
    "proposed": mask_labels(FULL, "proposed", keep=0.4, scores=SCORES),
    "likeliest": mask_labels(FULL, "likeliest", checks=500, scores=SCORES, onto=PAPER),
    "late": mask_labels(FULL, "spot-check", per_class=80, onto=PAPER, only=[0]),
    "merged": mask_labels(FULL, "merged", scores=SCORES),
}


def targets_for(embeddings, labels):
    seen, world = Views(embeddings, labels.num_classes), World(embeddings.device)
    teacher = soft_targets.fit_teacher(seen, labels, None, world)
    calibration = soft_targets.calibrate(teacher, seen, labels, world)
    return soft_targets.probabilities(np.arange(len(labels)), teacher, calibration, seen).cpu(), calibration


def linear_probe(loss, labels, targets=None):
    """mAP and F1 on fresh images."""
    features, known = torch.tensor(FEATURES).float(), torch.from_numpy(labels.dense(IDS))
    layer = torch.nn.Linear(WIDTH, CLASSES)
    torch.nn.init.zeros_(layer.weight), torch.nn.init.constant_(layer.bias, -2)
    adam = torch.optim.Adam(
        [{"params": layer.weight, "weight_decay": 0.01}, {"params": layer.bias, "lr": 0.2}], 0.02
    )
    for step in range(100):
        context = Context(LossConfig(name=loss), Evidence(targets), epoch=step // 10)
        adam.zero_grad()
        entry_losses(layer(features), known, context).sum(1).mean().backward()
        adam.step()
    logits = layer(torch.tensor(VAL_FEATURES).float()).detach().numpy()
    return 100 * average_precision_score(VAL_TRUTH, logits), 100 * f1_score(
        VAL_TRUTH.ravel(), logits.ravel() > 0
    )


def assert_right_or_said_so(targets, missing, truth):
    assert targets.sum() == pytest.approx(missing.estimate, rel=0.1, abs=0.01 * truth)
    right = truth / 1.5 <= targets.sum() <= truth * 1.5
    assert right or (missing.undetermined and missing.low <= truth <= missing.high), (missing, truth)


@pytest.mark.parametrize("name", MASKS)
def test_the_targets_sum_to_the_missing_positives_or_the_range_says_otherwise(make_embeddings, device, name):
    targets, calibration = targets_for(make_embeddings(FEATURES, True, device), MASKS[name])
    unknown = MASKS[name].dense(IDS) == 0
    assert_right_or_said_so(targets.numpy()[unknown], calibration.missing(), TRUTH[unknown].sum())
    if name == "late":
        late = unknown[:, 0]
        assert targets[late, 0].sum() == pytest.approx(TRUTH[late, 0].sum(), rel=0.2)


@pytest.fixture(scope="module")
def contest(make_embeddings):
    """For a mask, each loss's mAP and F1."""

    @functools.cache
    def results(name):
        targets = targets_for(make_embeddings(FEATURES, True), MASKS[name])[0]
        return {loss: linear_probe(loss, MASKS[name], targets) for loss in ("cse", "fe", "ne", "llr")}

    return results


@pytest.mark.parametrize("name", MASKS)
def test_the_default_beats_full_exposure(contest, name):
    assert all(np.greater(contest(name)["cse"], contest(name)["fe"]))


BEHIND = {"merged": "ne ranks better where a class is checked on half"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.xfail(name in BEHIND, reason=BEHIND.get(name, "")))
        for name in MASKS
    ],
)
def test_the_default_is_no_worse_than_the_best_peer(contest, name):
    (mean_ap, f1), (best_ap, best_f1) = contest(name)["cse"], np.max(list(contest(name).values()), 0)
    assert mean_ap > best_ap - 1 and f1 > best_f1 - 2, contest(name)


@pytest.mark.parametrize("choice", ["likeliest", "uncertain", "random"])
def test_five_rounds_of_true_answers_cost_no_map(make_embeddings, choice):
    embeddings, labels, results = make_embeddings(FEATURES, True), PAPER, []
    for _ in range(6):
        targets = targets_for(embeddings, labels)[0]
        results.append(linear_probe("cse", labels, targets)[0])
        random = torch.rand(targets.shape, generator=torch.Generator().manual_seed(0))
        priority = {"likeliest": targets, "uncertain": -(targets - 0.5).abs(), "random": random}[choice]
        scores = SCORES._replace(values=priority.numpy().ravel())
        labels = mask_labels(FULL, "likeliest", checks=200, scores=scores, onto=labels)
    assert min(results[1:]) > results[0] - 1, results


@pytest.mark.parametrize("checks", [700, 1200, 1800])
def test_many_answers_at_the_top_of_a_common_class_leave_its_other_positives_missing(checks):
    rng, prevalences = np.random.default_rng(0), np.array([0.55, *[0.03] * 19])
    truth = rng.random((5000, 20)) < prevalences
    scores = rng.normal(size=truth.shape) + truth * rng.uniform(1, 7, truth.shape)
    scores = (scores - scores.mean(0)) / scores.std(0)
    ranks = (-scores - rng.normal(0, 0.1, truth.shape)).argsort(0).argsort(0)
    known = (ranks < checks * prevalences / 0.55) | (rng.random(truth.shape) < np.where(truth, 0.1, 0.004))
    counts = histogram(torch.tensor(scores), torch.tensor(known * (2 * truth - 1)))
    missing, hidden = calibrate(counts, counts.sum(1)).missing([0]), (truth & ~known)[:, 0].sum()
    assert missing.low < hidden < missing.high and hidden / 2 < missing.estimate < 2 * hidden


@pytest.mark.parametrize(("noise", "most"), [(0, 1.5), (3, 2)])
def test_nearly_complete_labels_are_not_counted_many_times_over(make_embeddings, noise, most):
    features = FEATURES + noise * np.random.default_rng(4).normal(size=FEATURES.shape)
    labels = mask_labels(FULL, "paper", keep=0.9)
    targets, calibration = targets_for(make_embeddings(features, True), labels)
    unknown = labels.dense(IDS) == 0
    assert_right_or_said_so(targets.numpy()[unknown], calibration.missing(), TRUTH[unknown].sum())
    assert calibration.missing().estimate < most * TRUTH[unknown].sum()


def test_embeddings_that_say_nothing_give_low_targets_and_a_range(make_embeddings):
    rng = np.random.default_rng(3)
    truth = rng.random((IMAGES, CLASSES)) < 0.04
    labels = mask_labels(LabelTable.from_dense(truth.astype(np.int8), True), "paper", keep=0.3)
    targets, calibration = targets_for(make_embeddings(rng.normal(size=FEATURES.shape), True), labels)
    unknown = labels.dense(IDS) == 0
    assert calibration.missing().undetermined and targets.mean() < 0.1
    assert_right_or_said_so(targets.numpy()[unknown], calibration.missing(), truth[unknown].sum())


def test_a_sample_of_the_images_is_enough(make_embeddings, monkeypatch):
    monkeypatch.setattr(views, "SAMPLE_IMAGES", 1000)
    targets, calibration = targets_for(make_embeddings(FEATURES, True), MASKS["positives"])
    unknown = MASKS["positives"].dense(IDS) == 0
    assert targets.numpy()[unknown].sum() == pytest.approx(TRUTH[unknown].sum(), rel=0.33)
    assert calibration.missing().low <= TRUTH[unknown].sum() <= calibration.missing().high


@settings(max_examples=15)
@given(images=st.integers(1, 30), classes=st.integers(1, 5), seed=st.integers(0, 99), alike=st.booleans())
def test_targets_are_probabilities_however_little_is_known(make_embeddings, images, classes, seed, alike):
    """Classes with one positive or none, images without labels, no negatives, identical images."""
    rng = np.random.default_rng(seed)
    known = rng.choice([1, -(seed % 2), 0], (images, classes), p=[0.1, 0.1, 0.8]).astype(np.int8)
    known[0, 0] = 1
    embeddings = make_embeddings(np.ones((images, 8)) if alike else rng.normal(size=(images, 8)), True)
    targets, calibration = targets_for(embeddings, LabelTable.from_dense(known))
    estimate, low, high = calibration.missing()
    assert ((targets >= 0) & (targets <= 1)).all()
    assert 0 <= low <= estimate <= high + 1e-6 <= (known == 0).sum() + 1e-3


@pytest.mark.parametrize("at_random", [False, True])
def test_the_likelihoods_gradient_is_autograds(at_random):
    scores = torch.tensor((OBVIOUSNESS - OBVIOUSNESS.mean(0)) / OBVIOUSNESS.std(0))
    counts = histogram(scores, torch.from_numpy(MASKS["likeliest"].dense(IDS))).double()
    totals = 2 * counts.sum(1)
    model = likelihood.Likelihood(counts, totals, anchor.guess(counts, totals), at_random)
    theta = model.start(torch.tensor(likelihood.PRIORS).double()[:, 1]).requires_grad_()
    (expected,) = torch.autograd.grad(model(theta).sum(), theta)
    torch.testing.assert_close(model.derivatives()[0], expected, atol=1e-4, rtol=1e-6)
