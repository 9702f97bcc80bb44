"""The default loss's evidence: the teacher's scores, calibrated."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from dist_train.exposure import blocks, teacher
from dist_train.exposure.calibration import estimate, histogram, likelihood, mixed_model
from dist_train.exposure.calibration.estimate import Calibration
from dist_train.exposure.embeddings import Embeddings
from dist_train.exposure.teacher import Teacher
from dist_train.runtime import hardware
from dist_train.runtime.world import World
from sharding.labels import LabelTable

START_DEVIATION = 1.75
"""Of a class's logits over the images, in a classifier that starts from the teacher."""
START_IMAGES = 4096


def constants() -> dict[str, object]:
    """Of the teacher and the calibration, for cache keys and for the run's record."""
    modules = blocks, histogram, likelihood, mixed_model, estimate
    found = {name: value for module in modules for name, value in vars(module).items() if name.isupper()}
    numbers = {name.lower(): value for name, value in found.items() if isinstance(value, float | tuple)}
    return teacher.CONSTANTS._asdict() | numbers | {"sample_images": blocks.SAMPLE_IMAGES}


def fit_teacher(embeddings: Embeddings, labels: LabelTable, names: Tensor | None, world: World) -> Teacher:
    """All ranks call it."""
    sample, labelled = (
        partial(blocks.of_rank, ids, embeddings, labels, world)
        for ids in (blocks.sample(len(labels)), blocks.labelled(labels))
    )
    shape = embeddings.num_views, embeddings.width, labels.num_classes
    return teacher.fit(sample, labelled, shape, names, world)


def calibrate(fitted: Teacher, embeddings: Embeddings, labels: LabelTable, world: World) -> Calibration:
    """All ranks call it."""

    def count() -> list[Tensor]:
        counts = torch.zeros(labels.num_classes, histogram.BINS, 3, dtype=torch.int64, device=world.device)
        sample = blocks.split(blocks.sample(len(labels)), embeddings, labels.num_classes)
        for ids in sample[world.rank :: world.size]:
            scores = fitted.held_out_scores(blocks.load(ids, embeddings, labels))
            counts += histogram.histogram(scores, hardware.to_device(labels.dense(ids), world.device))
        return [counts]

    (counts,) = world.add_up(count)
    positives, negatives = labels.positive_counts(), labels.negative_counts()
    totals = np.stack([positives, negatives, len(labels) - positives - negatives], 1)
    return estimate.calibrate(counts, hardware.to_device(totals, world.device))


def probabilities(
    ids: np.ndarray, fitted: Teacher, calibration: Calibration, embeddings: Embeddings
) -> Tensor:
    """[B, C] that a class is present, where its label is unknown."""
    parts = blocks.split(ids, embeddings, len(fitted.prototypes))
    return calibration.probabilities(torch.cat([fitted.scores(embeddings.views(part)) for part in parts]))


def linear_classifier(fitted: Teacher, embeddings: Embeddings, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A [C] bias and [C, D] weight that imitate the teacher on raw embeddings. `bias` is logit prevalence."""
    ids = blocks.sample(len(embeddings))
    features = torch.from_numpy(np.array(embeddings.stored[ids[:: -(-len(ids) // START_IMAGES)]])).float()
    directions = fitted.directions().cpu()
    deviations = (features @ directions.T).std(0, correction=0)[:, None]
    weight = torch.where(deviations > 1e-6, directions * START_DEVIATION / deviations, 0)
    # A rare class's mean score is that of its median logit plus half the variance.
    return bias - START_DEVIATION**2 / 2 * weight.any(1) - weight @ features.mean(0), weight
