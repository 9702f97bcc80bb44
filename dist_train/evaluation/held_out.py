"""How well known positives are ranked without having been trained on, where no label is verified absent.

Every image that is not a known positive counts as absent, although some are not. So these figures are far
below a true mAP, and good only for comparing with each other and with chance.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dist_train.exposure import soft_targets, views
from dist_train.exposure.stage import ExposureStage
from dist_train.exposure.teacher import Block
from sharding.labels import LabelTable, Rows

BINS, HIGHEST = 1024, 4.0
"""Scores are counted in bins that are even in asinh(score), so that no images × classes array is needed."""
CANNOT_SHOW = (
    "Missing positives count as errors in this, so it is far below the true mAP. It shows neither precision, "
    "nor how well the positives that nobody tagged are found: `softexposure audit` does."
)


def of_teacher(stage: ExposureStage) -> dict[str, float]:
    """mAP in percent over the training images, each known positive scored without its own label."""
    return _rank_positives(stage, stage.teacher.held_out_scores) | of_names(stage)


def of_names(stage: ExposureStage) -> dict[str, float]:
    """The same from the class names alone, if the backbone reads them. All ranks call it."""
    if stage.names is None:
        return {}
    labels = stage.dataset.labels
    nothing = LabelTable(Rows.empty(len(labels)), Rows.empty(len(labels)), labels.num_classes)
    teacher = soft_targets.fit_teacher(stage.views, nothing, stage.names, stage.world)
    found = _rank_positives(stage, lambda block: teacher.scores(block.views))
    return {"map_names": found["map"]} if found else {}


def _rank_positives(stage: ExposureStage, score: Callable[[Block], Tensor]) -> dict[str, float]:
    labels, world = stage.dataset.labels, stage.world
    first_bins = BINS * torch.arange(labels.num_classes, device=world.device)

    def count() -> list[Tensor]:
        everything, positives = first_bins.new_zeros(2, labels.num_classes * BINS)
        for block in stage.views.blocks(views.sample(len(labels)), labels.positives, world):
            best_first = (HIGHEST - score(block).asinh()) * (BINS / 2 / HIGHEST)
            bins = best_first.long().clamp_(0, BINS - 1) + first_bins
            for counts, chosen in ((everything, bins.flatten()), (positives, bins[block.rows, block.labels])):
                counts.index_add_(0, chosen, torch.ones_like(chosen))
        return [everything, positives]

    everything, positives = (counts.view(-1, BINS).cpu().numpy() for counts in world.add_up(count))
    # A class's only positive has nothing to be found by.
    if not (scored := positives.sum(1) > 1).any():
        return {}
    everything, positives = everything[scored], positives[scored]
    precisions = positives.cumsum(1) / np.maximum(everything.cumsum(1), 1)
    return {
        "map": 100 * float(np.mean((precisions * positives).sum(1) / positives.sum(1))),
        "map_chance": 100 * float(np.mean(positives.sum(1) / everything.sum(1))),
    }


def describe(figures: dict[str, float]) -> str:
    names = f", and names alone give {figures['map_names']:.1f}" if "map_names" in figures else ""
    return f"mAP {figures['map']:.1f}, where chance is {figures['map_chance']:.1f}{names}"
