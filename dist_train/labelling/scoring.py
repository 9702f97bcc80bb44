"""Two scores for every label of a data set: the model's, and the exposure stage's."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from dist_train.evaluation.evaluator import model_columns
from dist_train.exposure.stage import ExposureStage, open_stage
from dist_train.inference.trained import TrainedModel
from dist_train.runtime import hardware
from dist_train.runtime.stopwatch import Stopwatch
from sharding.dataset import Dataset


@dataclass(frozen=True)
class BatchScores:
    """About one batch. Tensors are [B, C], over the data set's classes."""

    ids: np.ndarray
    labels: Tensor
    """+1 present, -1 absent, 0 unknown."""
    judged: Tensor
    """[C] whether the model has the class."""
    model: Tensor
    """Logits."""
    evidence: Tensor | None
    """Logits of being present, for a label that is not a known positive."""
    known_share: float

    def log_probabilities(self, present: bool, known: bool) -> Tensor:
        """[3, B, C] that a class is `present`, or absent: combined, by the model, and by the evidence.

        The geometric mean is high only where both agree. So it holds up under any loss, though `ne`
        makes a model say yes to nearly everything and `fe` makes it say no.
        """
        sign = 1 if present else -1
        model = logsigmoid(sign * self.model)
        if self.evidence is None:
            return torch.stack([model, model, torch.full_like(model, torch.nan)])
        # Being unknown speaks against a class by the odds 1 - ρ, which does not apply to a known label.
        shift = -float(np.log1p(-self.known_share)) if known else 0.0
        evidence = logsigmoid(sign * (self.evidence + shift))
        return torch.stack([(model + evidence) / 2, model, evidence])


def stage_for(
    trained: TrainedModel, dataset: Dataset, centre: bool = True
) -> AbstractContextManager[ExposureStage]:
    """The run's backbone over `dataset`. The teacher wants centred embeddings, whatever the run's loss."""
    config = trained.config.model_copy(deep=True)
    config.exposure.centre = centre
    return open_stage(dataset, config, trained.world, Stopwatch("start-up"))


def score_batches(
    trained: TrainedModel, dataset: Dataset, stage: ExposureStage | None, batches: Sequence[range]
) -> Iterator[BatchScores]:
    """The scores of each of this rank's `batches`. All ranks call it, then iterate by themselves."""
    device = trained.world.device
    columns = hardware.to_device(model_columns(dataset, trained.classes), device)
    known = dataset.labels.totals()[0]
    known_share = known / (known + stage.calibration.missing().estimate + 1) if stage else 0
    teacher, views = (stage.teacher, stage.views) if stage else (None, None)
    lookups = stage.lookups if stage and views and views.neighbours else None
    loader = replace(trained.loader(dataset), lookahead=lookups.lookahead if lookups else 0)

    def each() -> Iterator[BatchScores]:
        for batch in loader.scan(batches):
            if lookups:
                lookups.prefetch(batch.upcoming)
            evidence = None
            if stage and teacher and views:
                scores = teacher.held_out_scores(views.block(batch.ids, dataset.labels.positives))
                evidence = stage.calibration.probabilities(scores).logit(1e-7)
            labels = hardware.to_device(dataset.labels.dense(batch.ids), device)
            logits = trained.logits(batch.images)[:, columns]
            yield BatchScores(batch.ids, labels, columns >= 0, logits, evidence, known_share)

    return each()
