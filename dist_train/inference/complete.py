"""A data set's tags in full: its known positives, and the model's where nothing is known."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from dist_train.evaluation.evaluator import model_columns
from dist_train.evaluation.metrics import logits_of
from dist_train.inference import parts, tables
from dist_train.inference.scan import ScoredBatch, scanner
from dist_train.inference.trained import TrainedModel
from dist_train.runtime.loading import all_batches
from sharding.dataset import Dataset

SOURCES = ("known", "predicted")
SEPARATOR = "|"


def complete(
    trained: TrainedModel, dataset: Dataset, out: Path, threshold: float | np.ndarray, wide: bool = False
) -> Counter[str]:
    """Returns the number of tags from each of `SOURCES`. All ranks call it."""
    rows, batches = _Rows(trained, dataset, out, threshold, wide), all_batches(len(dataset), trained.world)
    scan = scanner(trained, dataset)

    def compute(numbers: list[int]) -> Iterator[parts.Piece]:
        return map(rows.of, scan([batches[number] for number in numbers]))

    data = [dataset.location, dataset.images_fingerprint, dataset.labels_fingerprint, rows.labels]
    inputs = {"complete": data, "cuts": rows.cuts.tolist(), "wide": wide}
    return parts.write(trained, out, rows.schema, inputs, len(batches), compute)


class _Rows:
    def __init__(
        self, trained: TrainedModel, dataset: Dataset, out: Path, threshold: float | np.ndarray, wide: bool
    ) -> None:
        self.dataset, self.out, self.wide = dataset, out, wide
        self.shared = model_columns(dataset, trained.classes) >= 0
        self.cuts = logits_of(threshold, len(trained.classes))
        self.labels = [entry.id for entry in dataset.classes]
        self.as_json = any(SEPARATOR in label for label in self.labels)
        self.ids = tables.text_column(out, self.labels)
        self.names = tables.text_column(out, [entry.name for entry in dataset.classes])
        self.schema = pl.Schema(dict.fromkeys(["image", "tags", *SOURCES], pl.String))
        if not wide:
            named = {} if self.names.equals(self.ids) else {"name": pl.String}
            self.schema = pl.Schema(
                {"image": pl.String, "label": pl.String, "score": pl.Float32, "source": pl.String} | named
            )

    def of(self, batch: ScoredBatch) -> parts.Piece:
        """An image's known tags come first, and then the others, best first."""
        labels = self.dataset.labels.dense(batch.ids)
        logits, tagged = np.full(labels.shape, np.nan, np.float32), labels > 0
        logits[:, self.shared] = batch.logits
        tagged[:, self.shared] |= (batch.labels == 0) & (batch.logits >= self.cuts[batch.columns])
        row, label = np.nonzero(tagged)
        order = np.lexsort((-logits[row, label], -labels[row, label], row))
        row, label = row[order], label[order]
        source = (labels[row, label] == 0).astype(np.int64)
        counts = dict(zip(SOURCES, np.bincount(source, minlength=len(SOURCES)).tolist(), strict=True))
        images = tables.text_column(self.out, self.dataset.names(batch.ids))
        if self.wide:
            chosen = {"tags": source >= 0} | {name: source == at for at, name in enumerate(SOURCES)}
            lists = {name: self._lists(row[own], label[own], len(images)) for name, own in chosen.items()}
            return pl.DataFrame({"image": images} | lists), counts
        with np.errstate(over="ignore"):
            scores = pl.Series(1 / (1 + np.exp(-logits[row, label]))).fill_nan(None)
        columns = {"image": images[row], "label": self.ids[label], "name": self.names[label], "score": scores}
        return pl.DataFrame(columns | {"source": pl.Series(SOURCES)[source]}).select(
            self.schema.names()
        ), counts

    def _lists(self, row: np.ndarray, label: np.ndarray, images: int) -> pl.Series:
        lists = [
            [self.labels[at] for at in own] for own in np.split(label, row.searchsorted(range(1, images)))
        ]
        cells = [
            json.dumps(own, ensure_ascii=False) if self.as_json else SEPARATOR.join(own) for own in lists
        ]
        return tables.text_column(self.out, cells)
