"""Scoring a model on a data set: each image once, and only its verified labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dist_train import hardware, metrics, model
from dist_train.world import World
from sharding.classes import Class, match
from sharding.errors import UserError
from sharding.stream import Loader


class Evaluation:
    def __init__(self, loader: Loader, model_classes: Sequence[Class], world: World) -> None:
        self.loader, self.world, self.dataset = loader, world, loader.dataset
        self.columns = match(self.dataset.classes, model_classes)
        """For each class of the data set, the model's output with its id, or -1."""
        labels = self.dataset.labels
        if not (self.columns >= 0).any():
            raise UserError(
                f"{self.dataset.location} has none of the model's classes, such as '{model_classes[0].id}'. "
                "Shard both sets with the same --classes."
            )
        if not ((self.columns >= 0) & (labels.positive_counts() > 0) & (labels.negative_counts() > 0)).any():
            raise UserError(
                f"{self.dataset.location} cannot be scored: no class has both a verified positive and a "
                "verified negative. If its label file lists all that is present, shard it with --exhaustive."
            )

    def __call__(self, network: model.Network) -> dict[str, Any]:
        """The content of eval.json. All ranks call it."""
        parts = self.world.gather(lambda: self._verified_scores(network))
        images = sum(count for count, _ in parts)
        classes, scores, present = map(
            np.concatenate, zip(*(e for _, some in parts for e in some), strict=True)
        )
        if not np.isfinite(scores).all():
            raise UserError("The model's scores are not finite. Train with a lower train.learning_rate.")
        precisions = metrics.class_precisions(classes, scores, present, len(self.columns))
        scored = int(np.isfinite(precisions).sum())
        return {
            "map": 100 * float(np.nanmean(precisions)),
            "images": images,
            "classes_scored": scored,
            "classes_left_out": len(precisions) - scored,
        }

    @torch.inference_mode()
    def _verified_scores(self, network: model.Network) -> tuple[int, list[tuple[np.ndarray, ...]]]:
        """This rank's number of images, and each batch's verified entries as classes, logits and truths."""
        size, ids = model.inference_batch(self.world.device), range(len(self.dataset))
        # Batches are the same on any number of ranks, and so is the rounding within them.
        batches = [ids[start : start + size] for start in ids[::size]][self.world.rank :: self.world.size]
        entries: list[tuple[np.ndarray, ...]] = []
        images = 0
        for batch in self.loader.scan(batches):
            labels = self.dataset.labels.dense(batch.ids)
            row, label = np.nonzero(labels * (self.columns >= 0))
            places = hardware.to_device(np.stack([row, self.columns[label]]), self.world.device)
            scores = network(batch.images)[places[0], places[1]].cpu().numpy()
            entries.append((label.astype(np.int32), scores, labels[row, label] > 0))
            images += len(batch.ids)
        return images, entries
