"""Classes. They are told apart by id, since display names repeat."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sharding.errors import UserError


@dataclass(frozen=True)
class Class:
    id: str
    name: str
    frequency: str | None = None  # LVIS's groups: "r"are, "c"ommon or "f"requent
    description: str | None = None  # what the class means, in words, for a vision-language model

    def record(self) -> dict[str, str | None]:
        """As it is stored. Without a description it is as in format version 1, and so is its fingerprint."""
        return {key: value for key, value in vars(self).items() if value or key != "description"}


def match(source: Sequence[Class], target: Sequence[Class]) -> np.ndarray:
    """int64 [len(source)]: each source class's position in `target`, by id, or -1.

    Refuses lists in which most shared ids have different names.
    """
    position = {entry.id: at for at, entry in enumerate(target)}
    found = np.array([position.get(entry.id, -1) for entry in source], np.int64)
    pairs = [(entry, target[at]) for entry, at in zip(source, found, strict=True) if at >= 0]
    named = [(ours, theirs) for ours, theirs in pairs if ours.id not in (ours.name, theirs.name)]
    differing = [(ours, theirs) for ours, theirs in named if ours.name.casefold() != theirs.name.casefold()]
    # Releases rename a few classes. But LVIS v0.5, LVIS v1 and COCO all count from 1 through other lists.
    if 2 * len(differing) > len(named):
        ours, theirs = differing[0]
        raise UserError(
            f"the two sets of classes use the same ids for different things: {ours.id} is {ours.name!r} "
            f"in one and {theirs.name!r} in the other. Shard both from one release of the annotations."
        )
    return found
