"""Classes. They are told apart by id, since display names repeat."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Class:
    id: str
    name: str
    frequency: str | None = None  # LVIS's groups: "r"are, "c"ommon or "f"requent


def match(source: Sequence[Class], target: Sequence[Class]) -> np.ndarray:
    """int64 [len(source)]: each source class's position in `target`, by id, or -1."""
    position = {entry.id: at for at, entry in enumerate(target)}
    return np.array([position.get(entry.id, -1) for entry in source], np.int64)
