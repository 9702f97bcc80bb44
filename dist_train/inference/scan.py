"""A data set's labels beside a model's logits, a batch at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dist_train.evaluation.evaluator import model_columns
from dist_train.inference.trained import TrainedModel
from dist_train.runtime.loading import rank_batches
from sharding.dataset import Dataset
from sharding.progress import progress


class ScoredBatch(NamedTuple):
    """Over the K classes that the data set and the model share."""

    ids: np.ndarray
    """[B] samples."""
    columns: np.ndarray
    """[K] the model's output for each class."""
    labels: np.ndarray
    """int8 [B, K]: +1 present, -1 absent, 0 unknown."""
    logits: np.ndarray
    """float32 [B, K]."""

    def take(self, rows: np.ndarray) -> "ScoredBatch":
        return ScoredBatch(self.ids[rows], self.columns, self.labels[rows], self.logits[rows])


def scan(trained: TrainedModel, dataset: Dataset) -> Iterator[ScoredBatch]:
    """This rank's batches. All ranks call it, then iterate by themselves."""
    return scanner(trained, dataset)(rank_batches(len(dataset), trained.world))


def scanner(trained: TrainedModel, dataset: Dataset) -> Callable[[list[range]], Iterator[ScoredBatch]]:
    """A function that scores any batches. All ranks call this one, and each may call that by itself."""
    columns = model_columns(dataset, trained.classes)
    shared = np.flatnonzero(columns >= 0)
    loader = trained.loader(dataset)

    def each(batches: list[range]) -> Iterator[ScoredBatch]:
        with progress("Scoring", len(batches), show=trained.world.is_main) as advance:
            for batch in loader.scan(batches):
                logits = trained.logits(batch.images).float().cpu().numpy()[:, columns[shared]]
                labels = dataset.labels.dense(batch.ids)[:, shared]
                yield ScoredBatch(batch.ids, columns[shared], labels, logits)
                advance(1)

    return each
