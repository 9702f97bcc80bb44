"""All that a report says about one run: from its folder, and from its data sets where they can be read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dist_train.evaluation.scorecard import Scorecard, overlap_note
from dist_train.inference.thresholds import Thresholds
from dist_train.inference.trained import TrainedModel, load_run
from dist_train.report.unknowns import Unknowns, look_at_unknowns
from dist_train.runs.folder import Run
from dist_train.runtime.files import read_json
from sharding.classes import Class, match
from sharding.dataset import Dataset
from sharding.errors import UserError

ERRORS = 12
"""Of each kind."""
CURVES = np.dtype([(name, float) for name in ("step", "loss", "map", "images", "seconds")])


@dataclass(frozen=True)
class Request:
    data: str | None = None
    """Score every run on this data set."""
    train: str | None = None
    """Where the training set is now."""
    images: bool = True
    settings: Mapping[str, Any] = field(default_factory=dict)


class RunSummary:
    def __init__(self, folder: Path, name: str, request: Request) -> None:
        self.run, self.name, self.request = Run(folder), name, request
        self.description = self.run.describe()
        self.settings: dict[str, Any] = self.description["settings"]
        self.curves = np.fromiter(
            (tuple(row.get(name) for name in CURVES.names or ()) for row in self.run.read_metrics()), CURVES
        )
        self.timings: dict[str, float] = read_json(self.run.timings)
        self.estimates: dict[str, float] = read_json(self.run.estimates)
        self.summary: dict[str, Any] = {} if request.data else read_json(self.run.evaluation)
        self.scorecard = None if request.data else Scorecard.load(self.run)
        self.audit: dict[str, Any] = read_json(self.run.audit_result)
        self.thresholds: Thresholds | None = None
        self.unknowns: Unknowns | None = None
        self.val: Dataset | None = None
        self.train: Dataset | None = None
        self.notes: list[str] = []
        """What is left out, and why."""
        if self.run.weights.exists():
            self.thresholds = Thresholds.load(self.run)
            self._score()
            self._sample_unknowns()
        else:
            self.notes.append("Training has not finished, so there are curves but no model to look at.")

    def known_positives(self) -> dict[str, int]:
        """In the training set, by the id that a class has in the scored set."""
        classes = (
            [Class(row["label"], row["name"]) for row in self.scorecard.classes] if self.scorecard else []
        )
        counts = self.description.get("positives", ())
        places = match(classes, self.run.classes())
        return {c.id: counts[at] for c, at in zip(classes, places, strict=True) if 0 <= at < len(counts)}

    def worst_errors(self, present: bool) -> list[dict[str, Any]]:
        """Classes that had a positive to learn from come first: the others' errors are no surprise."""
        known = self.known_positives()
        errors = [
            row for row in (self.scorecard.errors if self.scorecard else []) if row["present"] == present
        ]
        marked = [row | {"untrained": known.get(row.get("label", "")) == 0} for row in errors]
        return sorted(marked, key=lambda row: row["untrained"])[:ERRORS]

    def class_thresholds(self) -> dict[str, dict[str, Any]]:
        """The rows of the run's thresholds, by the id that a class has in the class table."""
        if not self.thresholds:
            return {}
        rows = self.scorecard.classes if self.scorecard else self.thresholds.classes
        places = match([Class(row["label"], row["name"]) for row in rows], self.run.classes())
        return {
            row["label"]: self.thresholds.classes[at] for row, at in zip(rows, places, strict=True) if at >= 0
        }

    @property
    def overlap(self) -> str | None:
        return overlap_note(self.summary)

    @cached_property
    def _trained(self) -> TrainedModel:
        return load_run(self.run.folder, self.request.settings)

    def _score(self) -> None:
        lacking = "Errors have no thumbnails" if self.scorecard else "Results by class are left out"
        with self._unless_given(self.request.data, lacking, "--data"):
            val = self._open(self.request.data, "val")
            if not self.scorecard:
                self.scorecard = self._trained.evaluate(self.request.data or val.location, threshold=0.5)
                self.summary = self.scorecard.summary
            if val.images_fingerprint != self.scorecard.data["images"]:
                raise UserError(f"{val.location} holds other images now.")
            self.val = val

    def _sample_unknowns(self) -> None:
        with self._unless_given(self.request.train, "Suggestions are left out", "--train"):
            train = self._open(self.request.train, "train")
            same = {"images": train.images_fingerprint, "labels": train.labels_fingerprint}
            if not self.request.train and same != self.description["data"]:
                raise UserError(f"{train.location} has changed since training.")
            self.unknowns, self.train = look_at_unknowns(self._trained, train), train

    def _open(self, given: str | None, part: str) -> Dataset:
        location = given or self.description.get("locations", {}).get(part) or self.settings[f"data.{part}"]
        if not location:
            raise UserError(f"The run has no data.{part}.")
        if not given and "://" in location:  # A run folder may come from anyone.
            raise UserError(f"data.{part} is remote, and is read only when named.")
        if not given and not Path(location).exists():
            raise UserError(f"data.{part} is no longer where it was.")
        dataset = Dataset.open(location).decoded_as(self.run.decoding())
        dataset.check_shards()
        return dataset

    @contextmanager
    def _unless_given(self, given: str | None, lacking: str, option: str) -> Iterator[None]:
        """Trouble with a data set is a note, unless the user has just named that set."""
        try:
            yield
        except UserError as error:
            if given:
                raise
            self.notes.append(f"{lacking}: {error} {option} names the data set.")
