"""Two opinions on every label of a data set: the model's, and the calibrated evidence's."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from dist_train import hardware
from dist_train.evaluation import model_columns
from dist_train.exposure.calibration import smooth
from dist_train.exposure.stage import Sources
from dist_train.stopwatch import Stopwatch
from dist_train.trained import TrainedModel
from sharding.dataset import Dataset


@dataclass(frozen=True)
class Beliefs:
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

    def log_chances(self, present: bool, known: bool) -> Tensor:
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


@contextmanager
def open_sources(trained: TrainedModel, dataset: Dataset, centre: bool = True) -> Iterator[Sources]:
    """The run's backbone over `dataset`. Calibration wants centred embeddings, whatever the run's loss."""
    config = trained.config.model_copy(deep=True)
    config.exposure.centre = centre
    with ExitStack() as stack:
        yield Sources(dataset, config, trained.world, Stopwatch("start-up"), stack)


def survey(
    trained: TrainedModel, dataset: Dataset, sources: Sources | None, batches: Sequence[range]
) -> Iterator[Beliefs]:
    """The beliefs about each of this rank's `batches`. All ranks call it, then iterate by themselves."""
    device = trained.world.device
    columns = hardware.to_device(model_columns(dataset, trained.classes), device)
    fitted = sources.calibration if sources else None
    neighbours = sources.lookups.stream(map(np.array, batches)) if sources else iter(())

    def each() -> Iterator[Beliefs]:
        for batch in trained.loader(dataset).scan(batches):
            evidence = None
            if sources and fitted:
                evidence = fitted.chances(smooth(sources.space, batch.ids, next(neighbours))).logit(1e-12)
            labels = hardware.to_device(dataset.labels.dense(batch.ids), device)
            logits = trained.logits(batch.images)[:, columns]
            yield Beliefs(
                batch.ids, labels, columns >= 0, logits, evidence, fitted.known_share if fitted else 0
            )

    return each()
