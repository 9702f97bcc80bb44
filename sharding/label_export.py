"""A data set's labels and classes as the tables that `shard csv` and `relabel` read."""

from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

from sharding.dataset import Dataset
from sharding.labels import row_blocks

TextColumn = Callable[[list[str]], pl.Series]
"""Users' texts as the output file must hold them."""


def label_schema(dataset: Dataset) -> pl.Schema:
    """`name` is a column only where it adds to the id."""
    named = any(entry.name != entry.id for entry in dataset.classes)
    return pl.Schema(
        {"image": pl.String, "label": pl.String, "value": pl.Int8} | ({"name": pl.String} if named else {})
    )


def label_frames(dataset: Dataset, text: TextColumn, positives_only: bool = False) -> Iterator[pl.DataFrame]:
    """A row for each known label, in blocks. An image with none has one row without a label."""
    labels, schema = dataset.labels, label_schema(dataset)
    none = pl.Series([None], dtype=pl.String)
    keys, names = (text([getattr(c, part) for c in dataset.classes]).append(none) for part in ("id", "name"))
    lengths = np.diff(labels.positives.offsets) if positives_only else labels.known_per_row()
    for ids in row_blocks(lengths):
        empty = np.flatnonzero(lengths[ids] == 0)
        parts = {1: labels.positives.gather(ids), -1: (empty, np.full(len(empty), labels.num_classes))}
        if not positives_only:
            parts[0] = labels.gather_negatives(ids)
        row, cls = map(np.concatenate, zip(*parts.values(), strict=True))
        value = np.repeat(np.array(list(parts), np.int8), [len(own) for own, _ in parts.values()])
        order = np.argsort(row, kind="stable")
        columns = {
            "image": text(dataset.names(ids))[row[order]],
            "label": keys[cls[order]],
            "value": pl.Series(value[order]).replace(-1, None),
            "name": names[cls[order]],
        }
        yield pl.DataFrame(columns).select(schema.names())


def class_frame(dataset: Dataset) -> pl.DataFrame:
    rows = [(entry.id, entry.name, entry.description or "") for entry in dataset.classes]
    return pl.DataFrame(rows, ["id", "name", "description"], orient="row")
