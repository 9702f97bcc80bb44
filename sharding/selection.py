"""Masks in which a model's scores decide what gets labelled, as they do when people label in practice.

An entry's *key* is its sample times the number of classes, plus its class.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.labels import LabelTable, Rows
from sharding.spreadsheet import escape

LEAST_PROPOSED = 20
"""Images of each class, under `proposed`."""
POWER_ITERATIONS = 50


class Scores(NamedTuple):
    keys: np.ndarray
    values: np.ndarray

    def without(self, known: LabelTable) -> "Scores":
        unknown = ~np.isin(self.keys, known_keys(known))
        return Scores(self.keys[unknown], self.values[unknown])


def read_scores(path: Path, dataset: Dataset) -> Scores:
    """From a table that `predict` wrote for the data set."""
    parquet = path.suffix.lower() == ".parquet"

    def numbered(column: str, texts: list[str]) -> pl.Expr:
        written = texts if parquet else map(escape, texts)
        return pl.col(column).replace_strict(
            {text: at for at, text in enumerate(written)}, return_dtype=pl.Int64
        )

    images = numbered("image", dataset.names(np.arange(len(dataset))))
    labels = numbered("label", [entry.id for entry in dataset.classes])
    try:
        table = pl.read_parquet(path) if parquet else pl.read_csv(path, infer_schema=False)
        keys, values = table.select(images * len(dataset.classes) + labels, pl.col("score").cast(float))
    except pl.exceptions.PolarsError:
        raise UserError(
            f"{path} does not hold scores of {dataset.location}. "
            "Write them with `softexposure predict RUN DATASET --top-k 0`."
        ) from None
    return Scores(keys.to_numpy(), values.to_numpy())


def known_keys(labels: LabelTable) -> np.ndarray:
    """Of the labels that are stored."""
    return np.union1d(*(_keys(rows, labels.num_classes) for rows in (labels.positives, labels.negatives)))


def reveal(labels: LabelTable, keys: np.ndarray) -> tuple[Rows, Rows]:
    """The positives and the negatives among `keys`."""
    keys, classes = np.unique(keys), labels.num_classes
    present = np.isin(keys, _keys(labels.positives, classes))
    absent = ~present if labels.exhaustive else np.isin(keys, _keys(labels.negatives, classes))

    def rows(chosen: np.ndarray) -> Rows:
        return Rows.from_lengths(np.bincount(chosen // classes, minlength=len(labels)), chosen % classes)

    return rows(keys[present]), rows(keys[absent])


def obvious(labels: LabelTable, _rng: np.random.Generator, keep: float, scores: Scores) -> tuple[Rows, Rows]:
    """People tag what they notice: the share `keep` of each class's positives that score highest."""
    present = np.isin(scores.keys, _keys(labels.positives, labels.num_classes))
    wanted = np.ceil(keep * labels.positive_counts())
    return reveal(labels, _best_of_each_class(Scores(scores.keys[present], scores.values[present]), wanted))


def proposed(labels: LabelTable, _rng: np.random.Generator, keep: float, scores: Scores) -> tuple[Rows, Rows]:
    """As in Open Images, a model proposes its best images for each class, and people check those."""
    return reveal(labels, _best_of_each_class(scores, (keep * labels.positive_counts()).clip(LEAST_PROPOSED)))


def likeliest(
    labels: LabelTable, _rng: np.random.Generator, checks: int, scores: Scores
) -> tuple[Rows, Rows]:
    return reveal(labels, scores.keys[np.argsort(-scores.values, kind="stable")[:checks]])


def merged(labels: LabelTable, rng: np.random.Generator, scores: Scores) -> tuple[Rows, Rows]:
    """Two sets that look different, one labelled in full for the even classes and one for the odd.

    The images are halved along the first principal component of their scores.
    """
    image, label = np.divmod(scores.keys, labels.num_classes)
    values = scores.values - (np.bincount(label, scores.values) / np.bincount(label).clip(1))[label]
    side: np.ndarray = rng.normal(size=len(labels))
    for _ in range(POWER_ITERATIONS):
        side = np.bincount(image, values * np.bincount(label, values * side[image])[label], len(labels))
        side = side / (np.linalg.norm(side) + 1e-12)
    half = np.argsort(np.argsort(side, kind="stable")) * 2 // len(labels)
    return reveal(labels, scores.keys[half[image] == label % 2])


def _keys(rows: Rows, classes: int) -> np.ndarray:
    return np.repeat(np.arange(len(rows)) * classes, np.diff(rows.offsets)) + rows.classes


def _best_of_each_class(scores: Scores, wanted: np.ndarray) -> np.ndarray:
    order = np.lexsort((-scores.values, scores.keys % len(wanted)))
    label = scores.keys[order] % len(wanted)
    return scores.keys[order][np.arange(len(order)) - np.searchsorted(label, label) < wanted[label]]
