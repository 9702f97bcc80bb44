"""Laying label tables over one another, a block of samples at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sharding.errors import UserError
from sharding.labels import LabelTable, Rows, row_blocks
from sharding.pairs import Settled, pack, settle

MAX_LABELS = 1_000_000_000  # 4 GB of class numbers


@dataclass(frozen=True)
class Layer:
    labels: LabelTable
    rank: int = 0
    """From 0 to 2. The lowest decides a pair, and a tie leaves it unknown."""
    rows: np.ndarray | None = None
    """The result's row for each of the table's, if they differ."""
    classes: np.ndarray | None = None
    """And likewise its class."""


def overlay(layers: Sequence[Layer], num_rows: int, num_classes: int, exhaustive: bool = False) -> Settled:
    """What the layers say together. Unless the result is `exhaustive`, implicit negatives are written out."""
    lengths, placed = np.zeros(num_rows, np.int64), []
    for layer in layers:
        table = layer.labels
        rows = np.arange(len(table)) if layer.rows is None else layer.rows
        implicit = exhaustive and table.exhaustive
        np.add.at(lengths, rows, np.diff(table.positives.offsets) if implicit else table.known_per_row())
        order = np.argsort(rows, kind="stable")
        placed.append((layer, implicit, order, rows[order]))
    if lengths.sum() > MAX_LABELS:
        raise UserError(
            f"once some labels are unknown, every absent one must be stored: {lengths.sum():,} labels, "
            f"past the limit of {MAX_LABELS:,}. First thin out the exhaustive set with `mask`, or shard it "
            "without --exhaustive."
        )
    blocks, conflicts, first_conflict = [], 0, None
    for block in row_blocks(lengths):
        statements = []
        for layer, implicit, order, rows in placed:
            own = slice(*np.searchsorted(rows, [block[0], block[-1] + 1]))
            negatives = layer.labels.negatives.gather if implicit else layer.labels.gather_negatives
            for present, gather in (True, layer.labels.positives.gather), (False, negatives):
                row, cls = gather(order[own])
                cls = cls if layer.classes is None else layer.classes[cls]
                statements.append(pack(rows[own][row] - block[0], cls, present, layer.rank))
        settled = settle(statements, len(block), num_classes, exhaustive)
        blocks.append(settled.labels)
        conflicts += settled.conflicts
        if settled.first_conflict and not first_conflict:
            first_conflict = int(block[settled.first_conflict[0]]), settled.first_conflict[1]
    return Settled(LabelTable.stack(blocks), conflicts, first_conflict)


def unknown_layers(pairs: Rows, num_classes: int) -> list[Layer]:
    """Layers that make `pairs` unknown, whatever those of a higher rank say: a tie at the top."""
    none = Rows.empty(len(pairs))
    return [Layer(LabelTable(pairs, none, num_classes)), Layer(LabelTable(none, pairs, num_classes))]
