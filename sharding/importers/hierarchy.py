"""Labels that follow from others: a positive implies its ancestors, and a negative its descendants."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from sharding.labels import LabelTable, Rows
from sharding.pairs import pack, settle

Edge = tuple[str, str]  # child, parent
_BLOCK_ROWS = 1 << 15


def expand(
    labels: LabelTable, ids: Sequence[str], edges: Iterable[Edge], keep: int
) -> tuple[LabelTable, int]:
    """Add the implied labels, and then keep the first `keep` classes. Also counts the new conflicts.

    `ids` names the table's classes. A given label beats an implied one; two implied ones cancel out.
    """
    edges = list(edges)
    ancestors = _reachable(ids, edges)
    descendants = _reachable(ids, [(parent, child) for child, parent in edges])
    blocks, conflicts = [], 0
    for start in range(0, len(labels), _BLOCK_ROWS):
        rows = np.arange(start, min(start + _BLOCK_ROWS, len(labels)))
        statements = []
        for present, given, implies in (
            (True, labels.positives, ancestors),
            (False, labels.negatives, descendants),
        ):
            row, cls = given.gather(rows)
            source, implied = implies.gather(cls)
            statements.append(pack(row, cls, present)[cls < keep])
            statements.append(pack(row[source], implied, present, rank=1)[implied < keep])
        settled = settle(statements, len(rows), keep, labels.exhaustive)
        blocks.append(settled.labels)
        conflicts += settled.conflicts
    return LabelTable.stack(blocks), conflicts


def _reachable(ids: Sequence[str], edges: list[Edge]) -> Rows:
    """For each class, the others that can be reached along `edges`."""
    position = {name: at for at, name in enumerate(ids)}
    onward = defaultdict(set)
    for start, end in edges:
        onward[start].add(end)
    rows = []
    for name in ids:
        seen, frontier = {name}, {name}
        while frontier := {end for start in frontier for end in onward[start]} - seen:
            seen |= frontier
        rows.append(sorted(position[other] for other in seen - {name} if other in position))
    return Rows.from_lengths(
        np.array([len(row) for row in rows]), np.array([at for row in rows for at in row])
    )
