"""The sparse label table: for each sample, the classes known to be present and known to be absent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

# Rows and entries handled at once, which bounds temporaries on sets of millions.
_BLOCK_ROWS = 1 << 18
_BLOCK_ENTRIES = 1 << 22


def row_blocks(lengths: np.ndarray, entries: int = 1 << 20) -> list[np.ndarray]:
    """All row numbers, cut so that a block has about so many entries."""
    work = lengths + 1
    return np.split(np.arange(len(work)), np.flatnonzero(np.diff((np.cumsum(work) - work) // entries)) + 1)


@dataclass(frozen=True, eq=False)
class Rows:
    """A set of classes for each sample: `classes[offsets[i]:offsets[i + 1]]`, in rising order."""

    offsets: np.ndarray  # int64 [N + 1]
    classes: np.ndarray  # int32 [entries]

    @classmethod
    def from_lengths(cls, lengths: np.ndarray, classes: np.ndarray) -> Self:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(offsets, classes.astype(np.int32, copy=False))

    @classmethod
    def empty(cls, num_rows: int) -> Self:
        return cls(np.zeros(num_rows + 1, np.int64), np.zeros(0, np.int32))

    @classmethod
    def stack(cls, blocks: Sequence["Rows"]) -> Self:
        lengths = np.concatenate([np.diff(block.offsets) for block in blocks])
        return cls.from_lengths(lengths, np.concatenate([block.classes for block in blocks]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        return self.offsets[ids + 1] - self.offsets[ids]

    def gather(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The entries of samples `ids` as int64 (row, class), where `row` indexes into `ids`."""
        ids = np.asarray(ids, np.int64)
        lengths = self.lengths(ids)
        row = np.repeat(np.arange(len(ids)), lengths)
        shift = self.offsets[ids] - (np.cumsum(lengths) - lengths)
        return row, self.classes[np.arange(len(row)) + shift[row]].astype(np.int64)

    def take(self, ids: np.ndarray) -> Self:
        """The rows `ids`, in that order."""
        blocks = [
            self.gather(ids[start : start + _BLOCK_ROWS])[1].astype(np.int32)
            for start in range(0, len(ids), _BLOCK_ROWS)
        ]
        return self.from_lengths(self.lengths(ids), np.concatenate([np.zeros(0, np.int32), *blocks]))

    def transpose(self, num_classes: int) -> Self:
        """For each class, the rows that hold it."""
        owner = np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.offsets))
        return self.from_lengths(self.counts(num_classes), owner[np.argsort(self.classes, kind="stable")])

    def counts(self, num_classes: int) -> np.ndarray:
        """int64 [C]: how many rows hold each class."""
        counts = np.zeros(num_classes, np.int64)
        for start in range(0, len(self.classes), _BLOCK_ENTRIES):
            counts += np.bincount(self.classes[start : start + _BLOCK_ENTRIES], minlength=num_classes)
        return counts


@dataclass(frozen=True, eq=False)
class LabelTable:
    """Known labels. In an exhaustive table all that is not positive is negative, and `negatives` is empty."""

    positives: Rows
    negatives: Rows
    num_classes: int
    exhaustive: bool = False

    @classmethod
    def from_dense(cls, values: np.ndarray, exhaustive: bool = False) -> Self:
        """From int8 [N, C] of +1 present, -1 absent and 0 unknown."""

        def rows(known: np.ndarray) -> Rows:
            return Rows.from_lengths(known.sum(axis=1), np.nonzero(known)[1])

        negatives = Rows.empty(len(values)) if exhaustive else rows(values < 0)
        return cls(rows(values > 0), negatives, values.shape[1], exhaustive)

    @classmethod
    def stack(cls, blocks: Sequence["LabelTable"]) -> Self:
        """The samples of tables with the same classes, one table after another."""
        positives, negatives = (
            Rows.stack([b.positives for b in blocks]),
            Rows.stack([b.negatives for b in blocks]),
        )
        return cls(positives, negatives, blocks[0].num_classes, blocks[0].exhaustive)

    def __len__(self) -> int:
        return len(self.positives)

    def known_per_row(self) -> np.ndarray:
        """int64 [N], with the implicit negatives of an exhaustive table."""
        if self.exhaustive:
            return np.full(len(self), self.num_classes)
        return np.diff(self.positives.offsets) + np.diff(self.negatives.offsets)

    def gather_negatives(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `negatives.gather`, with the implicit ones."""
        if not self.exhaustive:
            return self.negatives.gather(ids)
        row, cls = np.nonzero(self.dense(ids) < 0)
        return row, cls

    @property
    def stored(self) -> int:
        """The number of labels that are written out, as opposed to implied by `exhaustive`."""
        return len(self.positives.classes) + len(self.negatives.classes)

    def positive_counts(self) -> np.ndarray:
        """int64 [C]."""
        return self.positives.counts(self.num_classes)

    def negative_counts(self) -> np.ndarray:
        """int64 [C], with the implicit negatives of an exhaustive table."""
        if self.exhaustive:
            return len(self) - self.positive_counts()
        return self.negatives.counts(self.num_classes)

    def totals(self) -> tuple[int, int]:
        """The numbers of positives and of negatives, implicit ones included."""
        positives = len(self.positives.classes)
        if self.exhaustive:
            return positives, len(self) * self.num_classes - positives
        return positives, len(self.negatives.classes)

    def dense(self, ids: np.ndarray) -> np.ndarray:
        """int8 [B, C] of +1 present, -1 absent and 0 unknown."""
        values = np.full((len(ids), self.num_classes), -1 if self.exhaustive else 0, np.int8)
        values[self.negatives.gather(ids)] = -1
        values[self.positives.gather(ids)] = 1
        return values

    def take(self, ids: np.ndarray) -> "LabelTable":
        """The samples `ids`, in that order."""
        return LabelTable(
            self.positives.take(ids), self.negatives.take(ids), self.num_classes, self.exhaustive
        )

    def transpose(self) -> "LabelTable":
        """The same labels with a row a class and a column a sample."""
        positives, negatives = (rows.transpose(self.num_classes) for rows in (self.positives, self.negatives))
        return LabelTable(positives, negatives, len(self), self.exhaustive)
