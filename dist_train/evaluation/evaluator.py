"""Scoring a model on a data set: each image once, and only its verified labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dist_train.evaluation import metrics, scorecard
from dist_train.evaluation.scorecard import Basis, Entries, Scorecard
from dist_train.exposure.tokens import TokenLoader
from dist_train.models.folding import for_inference
from dist_train.models.network import Network
from dist_train.runtime import hardware
from dist_train.runtime.loading import rank_batches
from dist_train.runtime.world import World
from sharding.classes import Class, match
from sharding.dataset import Dataset
from sharding.digests import among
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
        threshold: float | np.ndarray = 0.5,
        trained_on: np.ndarray | None = None,
    ) -> None:
        """A class counts if the model has it, and it has `min_support` verified positives and a negative.

        Images with a digest in `trained_on` are left out, unless there are no others.
        `threshold` is one score, or a score for each of `model_classes`.
        """
        if not isinstance(threshold, np.ndarray):
            metrics.check_threshold(threshold)
        self.loader, self.world, self.dataset = loader, world, loader.dataset
        self.min_support = min_support
        self.columns = model_columns(self.dataset, model_classes)
        self.threshold = threshold[self.columns] if isinstance(threshold, np.ndarray) else threshold
        self.seen = None if trained_on is None else among(self.dataset.digests, trained_on)
        self.basis = self.basis_for(self.columns >= 0, self.seen)
        self.latest: Scorecard | None = None

    def __call__(self, network: Network) -> dict[str, Any]:
        """The content of eval.json. All ranks call it."""
        return self.scorecard(network).summary

    def scorecard(self, network: Network) -> Scorecard:
        """All ranks call it."""
        self.latest = self.score(self.collect(network), self.basis)
        return self.latest

    def basis_for(self, classes: np.ndarray, seen: np.ndarray | None) -> Basis:
        """What can be scored of the bool [C] `classes`, given the bool [N] images `seen` in training."""
        labels, where = self.dataset.labels, self.dataset.location
        images = np.ones(len(labels), bool)
        remedy = "If its label file lists all that is present, shard it with --exhaustive."
        if seen is not None and seen.any() and not seen.all():
            images = ~seen
            labels = labels.take(np.flatnonzero(images))
            where += f", without the {seen.sum():,} images that were trained on,"
            remedy = "Hold images out of training with `softexposure split`."
        positives, negatives = labels.positive_counts(), labels.negative_counts()
        support = positives * (classes & (negatives > 0))
        if not support.any():
            raise UserError(
                f"{where} cannot be scored: no class has both a verified positive and a verified "
                f"negative. {remedy}"
            )
        if support.max() < self.min_support:
            raise UserError(
                f"No class has {self.min_support:,} verified positives in {where.rstrip(',')}. "
                f"Lower --min-support to {support.max():,} or less."
            )
        trained_on = None if seen is None else bool(seen.all())
        return Basis(images, support >= max(self.min_support, 1), positives, negatives, trained_on)

    def collect(self, network: Network, also: Basis | None = None) -> Entries:
        """The logits at the verified labels of its own classes, and `also` those. All ranks call it."""
        classes = self.basis.classes | (also.classes if also else False)
        parts = self.world.gather(lambda: self._verified(network, classes))
        entries = _joined([chunk for chunks in parts for chunk in chunks])
        del parts
        # In the order of one rank, so that sums round alike on any number of them.
        if self.world.size > 1:
            order = np.argsort(entries.images, kind="stable")
            entries = Entries(*(column[order] for column in entries))
        check_finite(entries.logits)
        return entries

    def score(self, entries: Entries, basis: Basis) -> Scorecard:
        """All ranks call it."""
        return self.world.run_on_main(lambda: scorecard.score(entries, self.dataset, basis, self.threshold))

    @torch.inference_mode()
    def _verified(self, network: Network, classes: np.ndarray) -> list[Entries]:
        """This rank's verified entries."""
        # Tokens never meet the trunk, which takes a second to copy and convert.
        network = network if isinstance(self.loader, TokenLoader) else for_inference(network)
        chunks: list[Entries] = []
        recent: list[Entries] = []
        for batch in self.loader.scan(rank_batches(len(self.dataset), self.world)):
            labels = self.dataset.labels.dense(batch.ids)
            row, label = np.nonzero(labels * classes)
            places = hardware.to_device(np.stack([row, self.columns[label]]), self.world.device)
            logits = network(batch.images)[places[0], places[1]].cpu().numpy()
            ids = batch.ids[row].astype(np.int32)
            recent.append(Entries(ids, label.astype(np.int32), logits, labels[row, label] > 0))
            if len(recent) == BATCHES_A_CHUNK:
                chunks, recent = [*chunks, _joined(recent)], []
        return chunks + recent


def model_columns(dataset: Dataset, model_classes: Sequence[Class]) -> np.ndarray:
    """For each class of the data set, the model's output for it, or -1."""
    try:
        columns = match(dataset.classes, model_classes)
    except UserError as error:
        raise UserError(f"{dataset.location} does not fit the model: {error}") from None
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
