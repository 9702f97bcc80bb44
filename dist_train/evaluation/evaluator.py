"""Scoring a model on a data set: each image once, and only its verified labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dist_train.evaluation import scorecard
from dist_train.evaluation.scorecard import Entries, Scorecard
from dist_train.models.folding import for_inference
from dist_train.models.network import Network
from dist_train.runtime import hardware
from dist_train.runtime.loading import rank_batches
from dist_train.runtime.world import World
from sharding.classes import Class, match
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.stream import Loader

BATCHES_A_CHUNK = 256
"""Small arrays kept from every batch would pin the heap between the activations."""


class Evaluator:
    def __init__(
        self,
        loader: Loader,
        model_classes: Sequence[Class],
        world: World,
        min_support: int = 1,
        threshold: float = 0.5,
    ) -> None:
        """A class counts if the model has it, and it has `min_support` verified positives and a negative."""
        if not 0 < threshold < 1:
            raise UserError(f"The threshold {threshold} is not between 0 and 1. Give one such as 0.5.")
        self.loader, self.world, self.dataset, self.threshold = loader, world, loader.dataset, threshold
        self.columns = model_columns(self.dataset, model_classes)
        positives, negatives = self.dataset.labels.positive_counts(), self.dataset.labels.negative_counts()
        support = positives * ((self.columns >= 0) & (negatives > 0))
        if not support.any():
            raise UserError(
                f"{self.dataset.location} cannot be scored: no class has both a verified positive and a "
                "verified negative. If its label file lists all that is present, shard it with --exhaustive."
            )
        self.scored = support >= max(min_support, 1)
        if not self.scored.any():
            raise UserError(
                f"No class has {min_support:,} verified positives in {self.dataset.location}. "
                f"Lower --min-support to {support.max():,} or less."
            )
        self.latest: Scorecard | None = None

    def __call__(self, network: Network) -> dict[str, Any]:
        """The content of eval.json. All ranks call it."""
        return self.scorecard(network).summary

    def scorecard(self, network: Network) -> Scorecard:
        """All ranks call it."""
        parts = self.world.gather(lambda: self._verified(for_inference(network)))
        images = sum(count for count, _ in parts)
        entries = _joined([chunk for _, chunks in parts for chunk in chunks])
        del parts
        # In the order of one rank, so that sums round alike on any number of them.
        if self.world.size > 1:
            order = np.argsort(entries.images, kind="stable")
            entries = Entries(*(column[order] for column in entries))
        check_finite(entries.logits)
        self.latest = self.world.run_on_main(
            lambda: scorecard.score(entries, images, self.dataset, self.scored, self.threshold)
        )
        return self.latest

    @torch.inference_mode()
    def _verified(self, network: torch.nn.Module) -> tuple[int, list[Entries]]:
        """This rank's number of images, and its verified entries."""
        chunks: list[Entries] = []
        recent: list[Entries] = []
        images = 0
        for batch in self.loader.scan(rank_batches(len(self.dataset), self.world)):
            labels = self.dataset.labels.dense(batch.ids)
            row, label = np.nonzero(labels * self.scored)
            places = hardware.to_device(np.stack([row, self.columns[label]]), self.world.device)
            logits = network(batch.images)[places[0], places[1]].cpu().numpy()
            ids = batch.ids[row].astype(np.int32)
            recent.append(Entries(ids, label.astype(np.int32), logits, labels[row, label] > 0))
            images += len(batch.ids)
            if len(recent) == BATCHES_A_CHUNK:
                chunks, recent = [*chunks, _joined(recent)], []
        return images, chunks + recent


def model_columns(dataset: Dataset, model_classes: Sequence[Class]) -> np.ndarray:
    """For each class of the data set, the model's output with its id, or -1."""
    columns = match(dataset.classes, model_classes)
    if not (columns >= 0).any():
        raise UserError(
            f"{dataset.location} has none of the model's classes, such as '{model_classes[0].id}'. "
            "Shard both sets with the same --classes."
        )
    return columns


def check_finite(logits: np.ndarray) -> None:
    if not np.isfinite(logits).all():
        raise UserError("The model's scores are not finite. Train with a lower train.learning_rate.")


def _joined(chunks: Sequence[Entries]) -> Entries:
    return Entries(*map(np.concatenate, zip(*chunks, strict=True)))
