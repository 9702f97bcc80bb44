"""Joining data sets, whose images stay where they are."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sharding.classes import Class, unite
from sharding.dataset import Dataset
from sharding.digests import first_copies
from sharding.errors import UserError, quoted
from sharding.index import write_index
from sharding.labels import LabelTable
from sharding.manifest import Images
from sharding.output import claim, publish
from sharding.overlay import Layer, overlay
from sharding.pairs import Settled
from sharding.storage import Location
from sharding.summary import Summary


def merge(sources: Sequence[str | Path], out: str | Path) -> Summary:
    """Identical images become one sample with the labels of all. Where those disagree, it is unknown."""
    if len(sources) < 2:
        raise UserError("merge joins two data sets or more. Give another.")
    datasets = [Dataset.open(source) for source in sources]
    with claim(out) as folder:
        classes, columns = _classes(datasets)
        first = first_copies(np.concatenate([dataset.digests for dataset in datasets]))
        is_first = first == np.arange(len(first))
        cuts, count = np.cumsum([len(dataset) for dataset in datasets])[:-1], int(is_first.sum())
        rows = np.split((np.cumsum(is_first) - 1)[first], cuts)
        layers = [Layer(d.labels, 0, *places) for d, *places in zip(datasets, rows, columns, strict=True)]
        settled = _settle(layers, count, len(classes))

        summary = Summary(conflicts=settled.conflicts)
        kept = [np.flatnonzero(part) for part in np.split(is_first, cuts)]
        names = _names(datasets, kept, summary)
        summary.note(len(first) - count, "copies of an image, joined with the first")
        summary.note(len(classes) - len(datasets[0].classes), f"classes that {datasets[0].location} lacks")
        given = sum(sum(dataset.labels.totals()) for dataset in datasets)
        summary.drop(given - sum(settled.labels.totals()), "repeated or contradicted on a copy")
        if settled.first_conflict:
            row, cls = settled.first_conflict
            summary.notes.append(
                f"labels in conflict are now unknown, such as {quoted(classes[cls].name)} for {names[row]}"
            )
        index = shared_index(folder, datasets, kept, names, summary)
        return publish(folder, index, settled.labels, classes, summary)


def shared_index(
    folder: Location, datasets: list[Dataset], kept: list[np.ndarray], names: list[str], summary: Summary
) -> Images:
    """Write an index of the rising samples `kept` of each data set, which points into their shards."""
    shards, entries = [], []
    for dataset, ids in zip(datasets, kept, strict=True):
        own_shards, own_entries = dataset.entries(ids)
        shards += [replace(s, path=(dataset.folder / s.path).relative_to(folder)) for s in own_shards]
        entries.append(own_entries)
    homes = dict.fromkeys(str(folder / shard.path / "..") for shard in shards)
    summary.notes.append(f"the images are read from {', '.join(homes)}, which must stay in place")
    levels = {dataset.manifest.images.white_level or 0 for dataset in datasets} - {0}
    if len(levels) > 1:
        summary.notes.append(
            f"the sets' white levels differ: deep images are now all scaled by {max(levels):,}"
        )
    return write_index(folder, shards, np.concatenate(entries), names, max(levels, default=None))


def _classes(datasets: list[Dataset]) -> tuple[list[Class], list[np.ndarray]]:
    classes: list[Class] = []
    columns = []
    for dataset in datasets:
        try:
            classes, places = unite(classes, dataset.classes)
        except UserError as error:
            raise UserError(f"{dataset.location} cannot join the sets before it: {error}") from None
        columns.append(places)
    return classes, columns


def _settle(layers: list[Layer], num_rows: int, num_classes: int) -> Settled:
    """The result stays exhaustive, and so small, if every set asked everything and all copies agree."""
    if all(layer.labels.exhaustive and layer.labels.num_classes == num_classes for layer in layers):
        settled = overlay(layers, num_rows, num_classes, exhaustive=True)
        united = _positives_per_row(settled.labels)
        if all(np.array_equal(_positives_per_row(layer.labels), united[layer.rows]) for layer in layers):
            return settled
    return overlay(layers, num_rows, num_classes)


def _positives_per_row(labels: LabelTable) -> np.ndarray:
    return np.diff(labels.positives.offsets)


def _names(datasets: list[Dataset], kept: list[np.ndarray], summary: Summary) -> list[str]:
    """A name that an earlier set uses for another image goes behind that of its own data set."""
    names: dict[str, None] = {}
    renamed = 0
    for dataset, ids in zip(datasets, kept, strict=True):
        prefix = posixpath.basename(dataset.folder.path)
        for name in dataset.names(ids):
            renamed += name in names
            while name in names:
                name = f"{prefix}/{name}"
            names[name] = None
    summary.note(renamed, "images now called DATASET/NAME, as their name was taken")
    return list(names)
