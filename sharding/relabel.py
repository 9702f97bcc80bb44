"""Adding and correcting labels, without touching shards or embeddings."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.importers.class_list import read_classes
from sharding.importers.label_file import LabelRows, read_rows, tabulate
from sharding.importers.sheet import is_parquet
from sharding.labels import LabelTable
from sharding.options import MinusOne
from sharding.output import claim, publish_derived
from sharding.pairs import settle, unpack
from sharding.spreadsheet import unescape
from sharding.summary import Summary


def relabel(
    source: str | Path,
    labels: Path,
    out: str | Path,
    classes: Path | None = None,
    minus_one: MinusOne | None = None,
    skip_missing: bool = False,
) -> Summary:
    """The rows of `labels` that have a value replace what `source` says. `classes` may add new classes."""
    dataset = Dataset.open(source)
    with claim(out) as folder:
        old = dataset.labels
        known = {entry.id for entry in dataset.classes}
        added = [entry for entry in read_classes(classes) if entry.id not in known] if classes else []
        if added and old.exhaustive:
            raise UserError(
                f"{dataset.location} is exhaustive, so the new class {added[0].id!r} would count as absent "
                "from every other image. Shard the data again with all its labels."
            )
        vocabulary, summary = dataset.classes + added, Summary()
        names = dataset.names(np.arange(len(dataset)))
        rows = read_rows(labels) if is_parquet(labels) else _unescaped(read_rows(labels))
        new = tabulate(rows, names, vocabulary, summary, dataset.location, False, minus_one, skip_missing)
        if not new.stored:
            raise UserError(f"{labels} has no value filled in. Write 1 for present or 0 for absent.")
        merged = settle(unpack(new, rank=0) + unpack(old, rank=1), len(old), len(vocabulary), old.exhaustive)
        fresh, corrected = _changes(old, merged.labels, merged.conflicts)
        summary.notes.append(
            f"{fresh:,} labels added, {corrected:,} corrected, {new.stored - fresh - corrected:,} confirmed"
        )
        summary.note(len(added), "classes added")
        return publish_derived(folder, dataset, merged.labels, vocabulary, summary)


def _unescaped(rows: LabelRows) -> LabelRows:
    """Undo what keeps names as text in the CSV files that we write."""
    frame = rows.frame
    for column in ("image", "label"):
        escaped = frame[column].filter(frame[column].str.starts_with("'")).unique()
        if len(escaped):
            frame = frame.with_columns(pl.col(column).replace({cell: unescape(cell) for cell in escaped}))
    return replace(rows, frame=frame)


def _changes(old: LabelTable, merged: LabelTable, overruled: int) -> tuple[int, int]:
    """Labels added and corrected. `overruled` counts the stored labels that changed their value."""
    grown = merged.stored - old.stored
    # An exhaustive table stores only positives: `overruled` of them went, and the rest of the change came.
    return (0, 2 * overruled + grown) if old.exhaustive else (grown, overruled)
