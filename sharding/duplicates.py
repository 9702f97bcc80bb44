"""Images that a data set holds more than once, and whether the copies' labels agree."""

import csv
from dataclasses import dataclass
from typing import Self

import numpy as np

from sharding.digests import first_copies
from sharding.labels import LabelTable, Rows
from sharding.overlay import Layer, overlay
from sharding.spreadsheet import escape
from sharding.storage import Location

DUPLICATES = "duplicates.csv"


@dataclass(frozen=True)
class Duplicates:
    ids: np.ndarray  # the samples that have a twin, rising
    groups: np.ndarray  # for each of those, the number of its picture
    contradicted: np.ndarray  # for each picture, whether one copy has a class that is absent from another

    @classmethod
    def find(cls, digests: np.ndarray, labels: LabelTable) -> Self:
        first = first_copies(digests)
        ids = np.flatnonzero(np.bincount(first)[first] > 1)
        pictures, groups = np.unique(first[ids], return_inverse=True)
        contradicted = np.zeros(len(pictures), bool)
        if len(ids):
            # A contradiction takes a positive from some copy when the copies are laid over one another.
            own = labels.take(ids)
            positives = np.diff(_united_positives(own, groups).offsets)
            if labels.exhaustive:
                contradicted[groups[np.diff(own.positives.offsets) < positives[groups]]] = True
            else:
                agreed = overlay([Layer(own, rows=groups)], len(pictures), labels.num_classes).labels
                contradicted = np.diff(agreed.positives.offsets) < positives
        return cls(ids, groups, contradicted)

    @property
    def copies(self) -> int:
        """Beyond the first of each picture."""
        return len(self.ids) - len(self.contradicted)

    def with_shared_positives(self, labels: LabelTable) -> LabelTable:
        """The exhaustive table in which each copy has the classes of all copies."""
        if not len(self.ids):
            return labels
        rows = np.arange(len(labels))
        rows[self.ids] = len(labels) + self.groups
        united = _united_positives(labels.take(self.ids), self.groups)
        positives = Rows.stack([labels.positives, united]).take(rows)
        return LabelTable(positives, labels.negatives, labels.num_classes, exhaustive=True)

    def write(self, folder: Location, names: list[str]) -> None:
        """`names` are those of `ids`."""
        with (
            (folder / DUPLICATES).create() as scratch,
            scratch.open("w", encoding="utf-8", newline="") as file,
        ):
            rows = csv.writer(file)
            rows.writerow(["picture", "image", "contradicted"])
            for group, name in sorted(zip(self.groups.tolist(), names, strict=True)):
                rows.writerow([group + 1, escape(name), int(self.contradicted[group])])


def _united_positives(labels: LabelTable, groups: np.ndarray) -> Rows:
    positives = LabelTable(labels.positives, Rows.empty(len(labels)), labels.num_classes)
    return overlay(
        [Layer(positives, rows=groups)], int(groups.max()) + 1, labels.num_classes
    ).labels.positives
