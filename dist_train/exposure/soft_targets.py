"""The default loss's evidence: the teacher's scores, calibrated."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from dist_train.exposure import teacher, views
from dist_train.exposure.calibration import anchor, estimate, histogram, likelihood, mixed_model
from dist_train.exposure.calibration.estimate import Calibration
from dist_train.exposure.embeddings import Embeddings
from dist_train.exposure.teacher import Teacher
from dist_train.exposure.views import Views
from dist_train.runtime import hardware
from dist_train.runtime.world import World
from sharding.labels import LabelTable

START_DEVIATION = 1.75
"""Of a class's logits over the images, in a classifier that starts from the teacher."""
START_IMAGES = 4096


def constants() -> dict[str, object]:
    """Of the teacher and the calibration, for cache keys and for the run's record."""
    modules = views, histogram, anchor, likelihood, mixed_model, estimate
    found = {name: value for module in modules for name, value in vars(module).items() if name.isupper()}
    numbers = {name.lower(): value for name, value in found.items() if isinstance(value, float | tuple)}
    counts = {"sample_images": views.SAMPLE_IMAGES, "bins": histogram.BINS, "steps": mixed_model.STEPS}
    return teacher.CONSTANTS._asdict() | numbers | counts


def fitted_on(labels: LabelTable) -> np.ndarray:
    """The ids of all images that `fit_teacher` and `calibrate` look at."""
    labelled = np.union1d(views.having(labels.positives), views.having(labels.negatives))
    return np.union1d(views.sample(len(labels)), labelled)


def fit_teacher(seen: Views, labels: LabelTable, names: Tensor | None, world: World) -> Teacher:
    """All ranks call it."""
    sample = partial(seen.blocks, views.sample(len(labels)), labels.positives, world)
    labelled, refuted = (
        partial(seen.blocks, views.having(rows), rows, world) for rows in (labels.positives, labels.negatives)
    )
    return teacher.fit(sample, labelled, refuted, seen.shape, names, world)


def calibrate(fitted: Teacher, seen: Views, labels: LabelTable, world: World) -> Calibration:
    """All ranks call it."""

    def count() -> list[Tensor]:
        counts = torch.zeros(labels.num_classes, histogram.BINS, 3, dtype=torch.int64, device=world.device)
        for ids in seen.split(views.sample(len(labels)))[world.rank :: world.size]:
            scores = fitted.held_out_scores(seen.block(ids, labels.positives))
            counts += histogram.histogram(scores, hardware.to_device(labels.dense(ids), world.device))
        return [counts]

    (counts,) = world.add_up(count)
    positives, negatives = labels.positive_counts(), labels.negative_counts()
    totals = np.stack([positives, negatives, len(labels) - positives - negatives], 1)
    return estimate.calibrate(counts, hardware.to_device(totals, world.device))


def probabilities(ids: np.ndarray, fitted: Teacher, calibration: Calibration, seen: Views) -> Tensor:
    """[B, C] that a class is present, where its label is unknown."""
    return calibration.probabilities(torch.cat([fitted.scores(seen(part)) for part in seen.split(ids)]))


def linear_classifier(fitted: Teacher, embeddings: Embeddings, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A [C] bias and [C, D] weight that imitate the teacher on raw embeddings. `bias` is logit prevalence."""
    ids = views.sample(len(embeddings))
    features = torch.from_numpy(np.array(embeddings.stored[ids[:: -(-len(ids) // START_IMAGES)]])).float()
    directions = fitted.directions().cpu()
    deviations = (features @ directions.T).std(0, correction=0)[:, None]
    weight = torch.where(deviations > 1e-6, directions * START_DEVIATION / deviations, 0)
    # A rare class's mean score is that of its median logit plus half the variance.
    return bias - START_DEVIATION**2 / 2 * weight.any(1) - weight @ features.mean(0), weight
