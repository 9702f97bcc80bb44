"""From statements about image-class pairs, in any order and perhaps at odds, to a label table.

A statement is one int64 (row, class, rank, present), so that one in-place sort groups tens of millions.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sharding.errors import UserError
from sharding.labels import LabelTable, Rows

_CLASS_BITS = 24
_VERDICT_BITS = 3  # two for the rank, one for present
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Settled:
    labels: LabelTable
    conflicts: int  # pairs that were given both values
    first_conflict: tuple[int, int] | None  # (row, class)


def pack(
    row: np.ndarray, cls: np.ndarray, present: np.ndarray | bool, rank: np.ndarray | int = 0
) -> np.ndarray:
    """Statements. `rank` runs from 0, the most trusted, to 3."""
    pair = np.asarray(row, np.int64) << _CLASS_BITS | np.asarray(cls, np.int64)
    return pair << _VERDICT_BITS | rank << 1 | present


def settle(parts: list[np.ndarray], num_rows: int, num_classes: int, exhaustive: bool = False) -> Settled:
    """The most trusted statement decides a pair; a tie leaves it unknown. Empties `parts` to free memory."""
    if num_classes >= 1 << _CLASS_BITS:
        raise UserError(f"{num_classes:,} classes are past the limit of {(1 << _CLASS_BITS) - 1:,}.")
    statements = np.concatenate([np.zeros(0, np.int64), *parts])
    parts.clear()
    statements.sort()
    lengths = np.zeros((2, num_rows), np.int32)
    classes: list[list[np.ndarray]] = [[np.zeros(0, np.int32)], [np.zeros(0, np.int32)]]
    conflicts, first_conflict = 0, None
    for block in _blocks(statements):
        block = block[np.diff(block, prepend=-1) != 0]
        starts = np.flatnonzero(np.diff(block >> _VERDICT_BITS, prepend=-1))
        best = block[starts]
        row = best >> (_CLASS_BITS + _VERDICT_BITS)
        cls = (best >> _VERDICT_BITS & ((1 << _CLASS_BITS) - 1)).astype(np.int32)
        tied = np.append(block, -1)[starts + 1] >> 1 == best >> 1
        in_favour = np.add.reduceat(block & 1, starts)
        disputed = np.flatnonzero((in_favour > 0) & (in_favour < np.diff(starts, append=len(block))))
        conflicts += len(disputed)
        if len(disputed) and first_conflict is None:
            first_conflict = int(row[disputed[0]]), int(cls[disputed[0]])
        for present in (1,) if exhaustive else (0, 1):
            kept = ~tied & (best & 1 == present)
            counts = np.bincount(row[kept] - row[0])
            lengths[present, row[0] : row[0] + len(counts)] += counts
            classes[present].append(cls[kept])
    negatives, positives = (Rows.from_lengths(lengths[n], np.concatenate(classes[n])) for n in (0, 1))
    return Settled(LabelTable(positives, negatives, num_classes, exhaustive), conflicts, first_conflict)


def _blocks(statements: np.ndarray) -> Iterator[np.ndarray]:
    """Stretches of sorted statements that never split a pair."""
    start = 0
    while start < len(statements):
        last = statements[min(start + _BLOCK, len(statements)) - 1] | ((1 << _VERDICT_BITS) - 1)
        stop = int(np.searchsorted(statements, last, side="right"))
        yield statements[start:stop]
        start = stop
