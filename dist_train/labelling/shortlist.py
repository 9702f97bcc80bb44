"""The best entries of a table that is seen a few rows at a time, and never held."""

import numpy as np

ENTRY = np.dtype(
    [("image", "i8"), ("label", "i8"), *((name, "f4") for name in ("priority", "score", "model", "evidence"))]
)
"""Entries are ranked by `priority`. The last three are logarithms of probabilities."""


class Shortlist:
    def __init__(self, size: int, classes: int, per_class: int | None = None) -> None:
        self.size, self.per_class = size, per_class or size
        self.floors = np.full(classes, -np.inf if size else np.inf, np.float32)
        """[C] the priorities below which no entry of a class can join the list."""
        self._parts, self._waiting = [np.zeros(0, ENTRY)], 0

    def add(self, entries: np.ndarray) -> None:
        if len(entries):
            self._parts.append(entries)
            self._waiting += len(entries)
        if self._waiting > self.size:
            self.best()

    def best(self) -> np.ndarray:
        """Best first. Ties go by image and class, so the order of arrival does not matter."""
        entries = np.concatenate(self._parts)
        entries = entries[np.lexsort((entries["label"], entries["image"], -entries["priority"]))]
        by_class = np.argsort(entries["label"], kind="stable")
        labels = entries["label"][by_class]
        places = np.empty(len(entries), np.int64)
        places[by_class] = np.arange(len(entries)) - np.searchsorted(labels, labels)
        last = entries[places == self.per_class - 1]
        np.maximum.at(self.floors, last["label"], last["priority"])
        entries = entries[places < self.per_class][: self.size]
        if 0 < len(entries) == self.size:
            np.maximum(self.floors, entries["priority"][-1], out=self.floors)
        self._parts, self._waiting = [entries], 0
        return entries
