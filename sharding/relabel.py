"""Adding, correcting and withdrawing labels, without touching shards or embeddings."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from sharding.classes import Class, unite
from sharding.dataset import Dataset
from sharding.errors import UserError, quoted
from sharding.importers.class_list import read_classes
from sharding.importers.exports import is_export, read_export
from sharding.importers.image_names import ImageNames
from sharding.importers.label_file import LabelRows, tabulate
from sharding.importers.label_table import read_rows
from sharding.importers.sheet import is_parquet
from sharding.labels import LabelTable, Rows, row_blocks
from sharding.options import AS_WRITTEN, Reading
from sharding.output import claim, publish_derived
from sharding.overlay import Layer, overlay, unknown_layers
from sharding.pairs import pack
from sharding.spreadsheet import unescape
from sharding.summary import Summary


def relabel(
    source: str | Path,
    labels: Path,
    out: str | Path,
    classes: Path | None = None,
    reading: Reading = AS_WRITTEN,
    skip_missing: bool = False,
) -> Summary:
    """The rows of `labels` that have a value replace what `source` says. `classes` may add new classes."""
    dataset = Dataset.open(source)
    with claim(out) as folder:
        old, summary = dataset.labels, Summary()
        listed = read_classes(classes) if classes else []
        vocabulary, places = unite(dataset.classes, listed)
        # The table's labels are read by the data set's ids, so a list that numbers them anew would mislead.
        position = {entry.id: at for at, entry in enumerate(dataset.classes)}
        if moved := [
            entry for entry, at in zip(listed, places, strict=True) if position.get(entry.id, at) != at
        ]:
            raise UserError(
                f"{classes} gives {moved[0].name!r} the id {moved[0].id!r}, which is another class's in "
                f"{dataset.location}. Use that data set's ids."
            )
        images = ImageNames(dataset.names(np.arange(len(dataset))), dataset.location)
        rows = _read(labels, images, vocabulary, reading)
        if rows.unlisted_columns:
            raise UserError(
                f"{labels}: the column {quoted(rows.unlisted_columns[0])} is no class of {dataset.location}. "
                "Add it with --classes, or pass --ignore-column."
            )
        new = tabulate(rows, images, vocabulary, summary, reading, skip_missing)
        withdrawn, added = len(new.unknown.classes), len(vocabulary) - old.num_classes
        if not new.labels.stored and not withdrawn:
            remedy = "Write 1 for present, 0 for absent, or unknown."
            if is_export(labels):
                remedy = "Export it again once there are answers."
            raise UserError(f"{labels} has no value filled in. {remedy}")
        layers = [*unknown_layers(new.unknown, len(vocabulary)), Layer(new.labels, 1), Layer(old, 2)]
        merged = overlay(
            layers, len(old), len(vocabulary), old.exhaustive and not withdrawn and not added
        ).labels
        before = np.concatenate([_values(old, new.labels.positives), -_values(old, new.labels.negatives)])
        fresh, corrected, confirmed = (int((before == value).sum()) for value in (0, -1, 1))
        summary.notes.append(f"{fresh:,} labels added, {corrected:,} corrected, {confirmed:,} confirmed")
        summary.note(int(np.count_nonzero(_values(old, new.unknown))), "labels made unknown")
        summary.note(added, "classes added")
        return publish_derived(folder, dataset, merged, vocabulary, summary)


def _read(labels: Path, images: ImageNames, classes: list[Class], reading: Reading) -> LabelRows:
    if not is_export(labels):
        rows = read_rows(labels, images, classes, reading)
        return rows if is_parquet(labels) else _unescaped(rows)
    if reading.blank or reading.minus_one or reading.tag_separator or _names_columns(reading):
        raise UserError(f"{labels} is an export, not a table. Leave out the options for columns and values.")
    return read_export(labels, images)


def _names_columns(reading: Reading) -> bool:
    several = reading.label_columns or reading.class_columns or reading.ignore_columns
    return bool(reading.image_column or reading.value_column or several)


def _unescaped(rows: LabelRows) -> LabelRows:
    """Undo what keeps names as text in the CSV files that we write."""
    frame = rows.frame
    for column in ("image", "label"):
        escaped = frame[column].filter(frame[column].str.starts_with("'")).unique()
        if len(escaped):
            frame = frame.with_columns(pl.col(column).replace({cell: unescape(cell) for cell in escaped}))
    return replace(rows, frame=frame)


def _values(labels: LabelTable, pairs: Rows) -> np.ndarray:
    """int8: +1, -1 or 0, as `labels` says, for each of `pairs`. They may have classes that it lacks."""
    values = []
    for ids in row_blocks(
        np.diff(pairs.offsets) + np.diff(labels.positives.offsets) + np.diff(labels.negatives.offsets)
    ):
        row, cls = pairs.gather(ids)
        asked, found = (
            pack(row, cls, False),
            -(labels.exhaustive & (cls < labels.num_classes)).astype(np.int8),
        )
        for value, rows in (1, labels.positives), (-1, labels.negatives):
            stored = np.append(pack(*rows.gather(ids), False), -1)
            found[stored[np.searchsorted(stored[:-1], asked)] == asked] = value
        values.append(found)
    return np.concatenate(values)
