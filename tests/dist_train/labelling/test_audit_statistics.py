from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_train.inference.scan import ScoredBatch
from dist_train.labelling import threshold_search
from dist_train.labelling.audit_estimates import Answers, estimate
from dist_train.labelling.audit_sample import BINS_A_STRATUM, Reservoir, draw, inclusion_probabilities
from dist_train.labelling.census import Census, bins_of, shares_from

CLASSES = 6
HALF = np.zeros(CLASSES)


def simulated(seed, images=1500, known=0.1, scale=1.0, offsets=0.0):
    """A batch and its truth. Scores are calibrated only if `scale` is 1 and `offsets` are 0."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(-2.5, 2.5, (images, CLASSES))
    truth = np.where(rng.logistic(size=logits.shape) < logits + offsets, 1, -1).astype(np.int8)
    labels = truth * (rng.random(logits.shape) < known)
    return ScoredBatch(np.arange(images), np.arange(CLASSES), labels, scale * logits), truth


def census_of(batch):
    census = Census.empty(CLASSES)
    census.add(batch)
    return census


def drawn(batch, checks, seed):
    reservoir = Reservoir(checks, seed)
    for rows in np.array_split(batch.ids, 5):
        reservoir.add(batch.take(rows))
    return draw(reservoir, census_of(batch), HALF)


def answered(batch, truth, checks, seed=0):
    found, _ = drawn(batch, checks, seed)
    return Answers(census_of(batch), found["column"], found["bin"], truth[found["image"], found["column"]])


@given(st.integers(0, 99), st.integers(1, 400), st.sampled_from([0, 0.01, 1, 30]))
def test_an_audit_is_so_many_distinct_unknowns_and_any_can_be_drawn(seed, checks, scale):
    batch, _ = simulated(seed, 50, scale=scale)
    found, probabilities = drawn(batch, checks, seed)
    unknown = batch.labels == 0
    assert len(set(found[["image", "column"]].tolist())) == len(found) == min(checks, unknown.sum())
    assert unknown[found["image"], found["column"]].all()
    every = inclusion_probabilities(census_of(batch), HALF, checks)[bins_of(batch.logits) // BINS_A_STRATUM]
    assert 0 < every[unknown].min() <= every[unknown].max() <= 1
    assert every[unknown].sum() == pytest.approx(len(found))
    assert probabilities.tolist() == every[found["image"], found["column"]].tolist()


def test_labels_are_drawn_as_often_as_is_recorded():
    batch, _ = simulated(0, 20)
    counts, recorded = np.zeros((2, *batch.logits.shape))
    for seed in range(400):
        found, probabilities = drawn(batch, 25, seed)
        counts[found["image"], found["column"]] += 1
        recorded[found["image"], found["column"]] = probabilities
    assert (np.abs(counts - 400 * recorded) <= 4 * np.sqrt(400 * recorded * (1 - recorded)) + 1).all()


@given(st.lists(st.integers(-255, 255), min_size=CLASSES, max_size=CLASSES))
def test_the_census_counts_what_reaches_a_threshold(steps):
    (batch, _), cuts = simulated(1, 50), np.array(steps) / 16
    counted = (census_of(batch).counts * shares_from(cuts)).sum((1, 2))
    assert counted.tolist() == [((batch.logits >= cuts) & (batch.labels == v)).sum() for v in (-1, 0, 1)]


def true_figures(batch, truth, cuts):
    said, present = batch.logits >= cuts, truth > 0
    return {
        "micro_precision": 100 * present[said].mean(),
        "micro_recall": 100 * said[present].mean(),
        "missing_positives": (present & (batch.labels == 0)).sum(),
    }


@pytest.mark.parametrize("cuts", [HALF, np.array([-1, 0, 0.5, 1, 2, np.inf])])
def test_checking_everything_leaves_no_doubt(cuts):
    batch, truth = simulated(2, 100)
    figures = estimate(answered(batch, truth, 600), cuts)
    for name, value in true_figures(batch, truth, cuts).items():
        assert [figures[name + end] for end in ("_low", "", "_high")] == pytest.approx([value] * 3)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.2, 2), (3, -1.5)])
def test_intervals_hold_though_scores_mislead_and_low_ones_are_skipped(scale, offset):
    batch, truth = simulated(3, scale=scale, offsets=offset)
    held, true = [], true_figures(batch, truth, HALF)
    for seed in range(25):
        answers = answered(batch, truth, 300, seed)
        skipped = (answers.bins < 256) & (np.arange(300) % 2 == 0)
        figures = estimate(replace(answers, values=answers.values * ~skipped), HALF)
        held += [figures[f"{name}_low"] <= value <= figures[f"{name}_high"] for name, value in true.items()]
        assert figures["micro_precision_high"] - figures["micro_precision_low"] < 20
    assert np.mean(held) >= 0.88


def test_a_precision_of_nothing_is_undefined():
    figures = estimate(answered(*simulated(4), 100), np.full(CLASSES, np.inf))
    assert (figures["micro_precision"], figures["micro_recall"]) == (None, 0)


@pytest.mark.parametrize("source", ["labels", "audit"])
def test_thresholds_hold_on_unseen_images_and_a_hopeless_class_is_held_back(source):
    offsets = np.array([1, 1, 0, 0, -1, -9])
    unseen, unseen_truth = simulated(100, 20_000, offsets=offsets)
    for seed in range(4):
        batch, truth = simulated(seed, offsets=offsets)
        if source == "labels":
            choice = threshold_search.from_labels(census_of(batch._replace(labels=truth)), 0.8)
        else:
            answers = answered(batch, truth, 600, seed)
            choice = threshold_search.choose(answers.posterior(), answers.census, 0.8)
        figures = true_figures(unseen, unseen_truth, choice.cuts)
        assert figures["micro_precision"] >= 80 and figures["micro_recall"] > 30
        assert choice.precision > choice.precision_low >= 0.8
        assert choice.cuts[0] < choice.cuts[4] and choice.cuts[5] == np.inf


def test_the_best_f1_of_calibrated_scores_is_at_half_that_f1():
    """Lipton, Elkan and Narayanaswamy (2014)."""
    batch, truth = simulated(5, 4000)
    choice = threshold_search.from_labels(census_of(batch._replace(labels=truth)), None)
    f1 = 2 / (1 / choice.precision + 1 / choice.recall)
    assert 1 / (1 + np.exp(-choice.cuts)) == pytest.approx([f1 / 2] * CLASSES, abs=0.06)


def test_unknown_labels_never_count_for_a_threshold():
    batch, _ = simulated(6, known=0.3)
    positives_only = batch._replace(labels=batch.labels.clip(min=0))
    assert np.isinf(threshold_search.from_labels(census_of(positives_only), 0.8).cuts).all()


def test_blanks_that_gather_in_classes_are_told_from_those_at_random():
    answers = answered(*simulated(0), 300)
    by_class = replace(answers, values=answers.values * (answers.columns < 4))
    from_the_top = replace(answers, values=answers.values * (np.arange(300) < 200))
    assert [one.blanks_follow_classes() for one in (answers, from_the_top, by_class)] == [False, False, True]
