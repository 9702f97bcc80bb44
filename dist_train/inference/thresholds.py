"""The thresholds that are stored with a run, and decide which classes an image is tagged with."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dist_train.runs.folder import Run
from dist_train.runtime.files import read_json, write_json
from sharding.errors import UserError

DEFAULT = 0.5


@dataclass(frozen=True)
class Thresholds:
    """Rates are in percent."""

    target: float | None
    """The precision that was asked for, or None for the best F1."""
    basis: str
    """What they were fitted to, in words."""
    precision: float
    """Expected, of all tags pooled."""
    precision_low: float
    recall: float
    classes: list[dict[str, Any]]
    """In the order of the model's outputs. `threshold` is a score, or None for a class that cannot ship."""

    def scores(self) -> np.ndarray:
        """[C], with 1 for a class that is never predicted."""
        return np.array([1.0 if row["threshold"] is None else row["threshold"] for row in self.classes])

    def save(self, run: Run) -> None:
        write_json(run.thresholds, vars(self) | {"weights": run.weights_checksum()})

    @classmethod
    def load(cls, run: Run) -> Self | None:
        if not run.thresholds.exists():
            return None
        stored, weights = read_json(run.thresholds), run.weights_checksum()
        remedy = "Run `softexposure thresholds` again, or delete it."
        try:
            if stored.pop("weights") != weights:
                raise UserError(f"{run.thresholds} was fitted to another model. {remedy}")
            thresholds = cls(**stored)
            labels, scores = [row["label"] for row in thresholds.classes], thresholds.scores()
            if labels != [entry.id for entry in run.classes()] or not ((scores >= 0) & (scores <= 1)).all():
                raise ValueError
        except (AttributeError, KeyError, TypeError, ValueError):
            raise UserError(
                f"{run.thresholds} is damaged: it needs a threshold from 0 to 1, or null, for each of the "
                f"model's classes. {remedy}"
            ) from None
        return thresholds


def in_force(run: Run, given: float | None = None) -> float | np.ndarray:
    """The score from which a class is predicted: as `given`, else the run's [C] thresholds, else 0.5."""
    if given is not None:
        return given
    stored = Thresholds.load(run)
    return stored.scores() if stored else DEFAULT
