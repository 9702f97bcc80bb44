"""What an evaluation found: the summary in eval.json, and the details behind it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dist_train.evaluation import metrics
from dist_train.runs.folder import Run
from dist_train.runtime.files import read_json, write_json
from sharding.classes import Class
from sharding.dataset import Dataset

GROUPS = {"r": "rare", "c": "common", "f": "frequent"}
GROUP_LIMITS = (10, 100)
"""LVIS's: the most positives of a rare class, and of a common one."""
ERROR_CANDIDATES = 20
"""How far down a class's errors to look for an image that no other class has taken."""


class Entries(NamedTuple):
    """Verified labels with the model's logits, each [entries]."""

    images: np.ndarray
    classes: np.ndarray
    logits: np.ndarray
    present: np.ndarray


@dataclass(frozen=True)
class Basis:
    """The part of a data set that is scored."""

    images: np.ndarray
    """bool [N]."""
    classes: np.ndarray
    """bool [C]. Each has positives and negatives in those images."""
    positives: np.ndarray
    """[C] counts in those images."""
    negatives: np.ndarray
    trained_on: bool | None
    """Whether the model has seen those images. None if that is not known."""


@dataclass(frozen=True)
class Scorecard:
    summary: dict[str, Any]
    """The content of eval.json. Metrics are in percent."""
    classes: list[dict[str, Any]]
    """A row for each class of the data set. The metrics of one that is left out are None."""
    errors: list[dict[str, Any]]
    """The verified labels that the model contradicts most, worst first: one a class and kind."""
    replicates: list[float]
    """Of mAP, from the bootstrap."""
    data: dict[str, str]
    """The data set's location and fingerprints."""
    curves: dict[str, list[int]] = field(default_factory=dict)
    """By the id of a scored class, its precision in percent at each of `metrics.RECALLS`."""

    def save(self, run: Run) -> None:
        write_json(run.details, vars(self))
        write_json(run.evaluation, self.summary)

    @classmethod
    def load(cls, run: Run) -> "Scorecard | None":
        """The details behind the run's eval.json, if they are stored."""
        details = read_json(run.details)
        return cls(**details) if details and details["summary"] == read_json(run.evaluation) else None

    def gain_over(self, other: "Scorecard") -> dict[str, Any] | None:
        """The difference in mAP and its interval, if both were scored on the same labels and classes."""
        if self._basis() != other._basis():
            return None
        gain = self.summary["map"] - other.summary["map"]
        differences = np.subtract(self.replicates, other.replicates)
        low, high = metrics.interval(gain, differences)
        return {"gain": gain, "gain_low": low, "gain_high": high}

    def _basis(self) -> tuple[Any, ...]:
        scored = [row["ap"] is not None for row in self.classes]
        return self.data["images"], self.data["labels"], self.data.get("left_out"), scored


def identify(dataset: Dataset, images: np.ndarray) -> dict[str, str]:
    left_out = {} if images.all() else {"left_out": hashlib.sha256(images.tobytes()).hexdigest()}
    return {
        "location": dataset.location,
        "images": dataset.images_fingerprint,
        "labels": dataset.labels_fingerprint,
    } | left_out


def overlap_note(summary: dict[str, Any]) -> str | None:
    """What a reader of the score must know about the images that the model was trained on."""
    if summary.get("scored_on_training_images"):
        return "The model was trained on all of these images, so the score says nothing about new ones."
    if count := summary.get("images_left_out"):
        return f"Images left out of the score, as the model was trained on them: {count:,}."
    if summary.get("scored_on_training_images", False) is None:
        return "The run's training set is not at hand, so whether it holds these images could not be checked."
    return None


def score(entries: Entries, dataset: Dataset, basis: Basis, threshold: float | np.ndarray) -> Scorecard:
    """Of the `entries` that lie within `basis`. `threshold` is one score, or one for each class."""
    count, scored, positives, negatives = (
        len(dataset.classes),
        basis.classes,
        basis.positives,
        basis.negatives,
    )
    if not (within := basis.images[entries.images] & scored[entries.classes]).all():
        entries = Entries(*(column[within] for column in entries))
    said = entries.logits >= metrics.logits_of(threshold, count)[entries.classes]
    correct, accepted = (
        np.bincount(entries.classes[which], minlength=count) for which in (said & entries.present, said)
    )
    rates = metrics.precision_recall_f1(correct, accepted, positives)
    columns = {
        "ap": metrics.class_precisions(entries.classes, entries.logits, entries.present, count),
    } | rates
    columns["ap_chance"] = metrics.chance_precisions(positives, negatives)
    curves = metrics.class_curves(entries.classes, entries.logits, entries.present, count)
    pooled = metrics.precision_recall_f1(*(counts[scored].sum() for counts in (correct, accepted, positives)))
    groups = _groups(dataset.classes, positives)
    replicates = 100 * metrics.bootstrap(*entries, scored)

    def mean(column: str, among: np.ndarray = scored) -> float | None:
        return 100 * float(columns[column][among].mean()) if among.any() else None

    estimate = mean("ap")
    assert estimate is not None
    low, high = metrics.interval(estimate, replicates)
    summary: dict[str, Any] = {
        "map": estimate,
        "map_chance": mean("ap_chance"),
        "images": int(basis.images.sum()),
        "images_left_out": int((~basis.images).sum()),
        "scored_on_training_images": basis.trained_on,
        "classes_scored": int(scored.sum()),
        "classes_left_out": int((~scored).sum()),
        "map_low": max(low, 0.0),
        "map_high": min(high, 100.0),
    }
    for group in GROUPS.values():
        among = scored & (groups == group)
        summary |= {f"map_{group}": mean("ap", among), f"classes_{group}": int(among.sum())}
        summary[f"map_{group}_chance"] = mean("ap_chance", among)
    summary["threshold"] = None if isinstance(threshold, np.ndarray) else threshold
    summary |= {name: mean(name) for name in rates}
    summary |= {f"micro_{name}": 100 * float(value) for name, value in pooled.items()}
    rows = [
        {"label": entry.id, "name": entry.name, "group": str(groups[at])}
        | {"positives": int(positives[at]), "negatives": int(negatives[at])}
        | {name: 100 * float(column[at]) if scored[at] else None for name, column in columns.items()}
        for at, entry in enumerate(dataset.classes)
    ]
    return Scorecard(
        summary,
        rows,
        _worst(entries, dataset),
        replicates.tolist(),
        identify(dataset, basis.images),
        {
            dataset.classes[at].id: np.rint(100 * curves[at]).astype(int).tolist()
            for at in np.flatnonzero(scored)
        },
    )


def _groups(classes: Sequence[Class], positives: np.ndarray) -> np.ndarray:
    by_count = np.array(list(GROUPS.values()))[np.searchsorted(GROUP_LIMITS, positives)]
    return np.array(
        [GROUPS.get(c.frequency or "", group) for c, group in zip(classes, by_count, strict=True)]
    )


def _worst(entries: Entries, dataset: Dataset) -> list[dict[str, Any]]:
    """One a class and kind at most, and each image once, or one class or one photo would supply them all."""
    chosen, images = [], set()
    for present, sign in ((False, 1), (True, -1)):
        wrong = np.flatnonzero((entries.present == present) & (sign * entries.logits > 0))
        wrong = wrong[np.lexsort((entries.images[wrong], -sign * entries.logits[wrong]))]
        by_class = np.argsort(entries.classes[wrong], kind="stable")
        labels, classes = entries.classes[wrong][by_class], set()
        early = np.arange(len(labels)) - np.searchsorted(labels, labels) < ERROR_CANDIDATES
        for at in wrong[np.sort(by_class[early])]:
            if entries.classes[at] not in classes and entries.images[at] not in images:
                chosen.append(at)
                classes.add(entries.classes[at])
                images.add(entries.images[at])
    return [
        {
            "sample": int(entries.images[at]),
            "image": name,
            "label": dataset.classes[entries.classes[at]].id,
            "name": dataset.classes[entries.classes[at]].name,
            "present": bool(entries.present[at]),
            "score": float(np.exp(-np.logaddexp(0, -entries.logits[at]))),
        }
        for at, name in zip(chosen, dataset.names(entries.images[chosen]), strict=True)
    ]
