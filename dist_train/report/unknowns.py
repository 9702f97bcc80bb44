"""What a run's model and exposure stage believe about the unknown labels, from a sample of the images."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dist_train.exposure.cache import INPUTS
from dist_train.exposure.embeddings import MEAN
from dist_train.exposure.stage import can_teach
from dist_train.inference.trained import TrainedModel
from dist_train.labelling.scoring import score_batches, stage_for
from dist_train.labelling.suggest import Budget, Ranking
from dist_train.losses import LOSSES, Needs
from dist_train.runtime.files import read_json
from dist_train.runtime.loading import inference_batch
from sharding.dataset import Dataset
from sharding.machine import cache_root

SAMPLE = 2048
QUICK_TO_INDEX = 100_000
BUDGET = Budget(missing=12, wrong=0, per_class=1, likeliest=True)
BINS = 20


@dataclass(frozen=True)
class Unknowns:
    images: int
    """How many were looked at."""
    suggestions: list[dict[str, Any]]
    """Rows of `suggest`, each with its `sample`."""
    histogram: np.ndarray | None
    """[BINS] unknowns in the whole set, by their calibrated probability of being present."""
    leaning: float | None
    """Under `se`, the share of the unknowns whose temperature is positive."""


def look_at_unknowns(trained: TrainedModel, dataset: Dataset) -> Unknowns:
    size = inference_batch(trained.world.device)
    starts = range(0, len(dataset), size)
    chosen = np.unique(np.linspace(0, len(starts) - 1, SAMPLE // size).round().astype(int))
    batches = [range(len(dataset))[starts[at] : starts[at] + size] for at in chosen]
    images, ranking, counts = sum(map(len, batches)), Ranking(dataset, BUDGET), np.zeros(BINS)
    ready = _is_ready(trained, dataset)
    with stage_for(trained, dataset) if ready else nullcontext() as stage:
        for batch in score_batches(trained, dataset, stage, batches):
            ranking.add(batch)
            if batch.evidence is not None:
                counts += torch.histc(batch.evidence[batch.labels == 0].sigmoid(), BINS, 0, 1).cpu().numpy()
        rows = ranking.table(stage).to_dicts()
    return Unknowns(
        images,
        [row | {"sample": int(sample)} for row, sample in zip(rows, ranking.best()[0]["image"], strict=True)],
        counts * len(dataset) / images if counts.any() else None,
        _leaning(trained, dataset, batches) if ready else None,
    )


def _is_ready(trained: TrainedModel, dataset: Dataset) -> bool:
    """Whether evidence is quick to get. A report is not worth embedding or indexing a large set for."""
    exposure = trained.config.exposure
    wanted = {
        "images": dataset.images_fingerprint,
        "backbone": exposure.backbone,
        "image_size": exposure.image_size,
    }
    embedded = any(
        wanted.items() <= read_json(file.with_name(INPUTS)).items()
        for file in cache_root(exposure.cache_dir).glob(f"*/{MEAN}")
    )
    indexed = trained.run.estimates.exists() or len(dataset) <= QUICK_TO_INDEX
    return embedded and indexed and can_teach(dataset, exposure)


def _leaning(trained: TrainedModel, dataset: Dataset, batches: list[range]) -> float | None:
    if LOSSES[trained.config.loss.name].needs in (Needs.SOFT_TARGETS, Needs.PRIORS):
        return None
    positive = total = 0
    with stage_for(trained, dataset, bool(trained.config.exposure.centre)) as stage:
        exposure = stage.for_loss()
        exposure.prefetch(np.concatenate(batches))
        for ids in map(np.array, batches):
            if (temperatures := exposure.evidence(ids).temperatures) is None:
                return None
            unknown = dataset.labels.dense(ids) == 0
            positive += int((temperatures.cpu().numpy()[unknown] > 0).sum())
            total += int(unknown.sum())
    return positive / total if total else None
