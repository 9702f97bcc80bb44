"""Fitting a run's thresholds to a labelled data set or to an audit."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dist_train.inference.scan import scan
from dist_train.inference.thresholds import Thresholds
from dist_train.inference.trained import TrainedModel
from dist_train.labelling import threshold_search
from dist_train.labelling.audit_file import read_audit
from dist_train.labelling.census import Census
from dist_train.labelling.threshold_search import Choice
from dist_train.runs.folder import Run
from sharding.dataset import Dataset
from sharding.digests import among
from sharding.errors import UserError

ADVICE = {
    "unmeasured": "too few labels to judge by: give images that show them",
    "uncertain": "not shown to be precise enough: check more labels",
    "imprecise": "even their best scores are wrong too often: label more of them, and train again",
}


def from_audit(run: Run, files: Sequence[Path], target: float | None) -> Thresholds:
    filled = read_audit(run, files)
    answers = filled.answers
    count = np.count_nonzero(answers.values)
    basis = f"{count:,} checks of the unknown labels of {Path(filled.about['location']).name}"
    if blank := len(answers.values) - count:
        taken = "taken to have been skipped regardless of the image"
        if answers.blanks_follow_classes():
            taken = "gather in some classes, which are taken to be like the rest"
        basis += f" ({blank:,} more are blank, and {taken})"
    choose = partial(threshold_search.choose, answers.posterior(), answers.census)
    choice = _shippable(choose, target, basis, "Draw a further audit and give both files")
    return _described(run, choice, answers.census.unknown.sum(1), target, basis)


def from_data(trained: TrainedModel, dataset: Dataset, target: float | None) -> Thresholds:
    """Images that were trained on are left out, unless there are no others. All ranks call it."""
    run, digests = trained.run, trained.run.trained_on(dataset)
    seen = np.zeros(len(dataset), bool) if digests is None else among(dataset.digests, digests)
    if seen.all() and dataset.labels_fingerprint == run.describe()["data"]["labels"]:
        raise UserError(
            f"{run.folder} was trained on the labels of {dataset.location}, so they cannot show its "
            "precision. Give other images, or use `softexposure audit` and --audit."
        )
    kept = seen if seen.all() else ~seen
    batches = (batch.take(kept[batch.ids]) for batch in scan(trained, dataset))
    census = Census.of(batches, len(trained.classes), trained.world)
    if not census.present.any():
        raise UserError(f"{dataset.location} has no verified positive to go by. Use `softexposure audit`.")
    basis = f"{kept.sum():,} {'training ' * bool(seen.all())}images of {Path(dataset.location).name}"
    remedy = "Give more images"
    if census.unknown.any():
        basis += ", with unknown labels counted as absent"
        remedy = "Unknown labels count as absent here, so use `softexposure audit` and --audit"
    choose = partial(threshold_search.from_labels, census)
    choice = trained.world.run_on_main(lambda: _shippable(choose, target, basis, remedy))
    return _described(run, choice, census.present.sum(1), target, basis)


def _shippable(
    choose: Callable[[float | None], Choice], target: float | None, basis: str, remedy: str
) -> Choice:
    choice = choose(target)
    if np.isfinite(choice.cuts).any():
        return choice
    lower = (tenths / 10 for tenths in range(9, 0, -1) if tenths / 10 < (target or 0))
    if possible := next((one for one in lower if np.isfinite(choose(one).cuts).any()), None):
        remedy += f", or ask for --precision {possible:g}, which some reach"
    aim = f" at a precision of {100 * target:g}%" if target else ""
    raise UserError(f"No class can ship{aim}, going by {basis}. {remedy}. Nothing was stored.")


def _described(run: Run, choice: Choice, support: np.ndarray, target: float | None, basis: str) -> Thresholds:
    ships = np.isfinite(choice.cuts)
    rows: list[dict[str, Any]] = []
    for at, entry in enumerate(run.classes()):
        rates = {
            "precision": choice.class_precision,
            "precision_low": choice.class_low,
            "recall": choice.class_recall,
        }
        reason = "imprecise" if target and choice.class_high[at] < target else "uncertain"
        if not choice.class_high[at] or (not support[at] and reason == "uncertain"):
            reason = "unmeasured"
        rows.append(
            {"label": entry.id, "name": entry.name}
            | {"threshold": float(1 / (1 + np.exp(-choice.cuts[at]))) if ships[at] else None}
            | {name: 100 * float(values[at]) if ships[at] else None for name, values in rates.items()}
            | {"reason": None if ships[at] else reason}
        )
    pooled = 100 * choice.precision, 100 * choice.precision_low, 100 * choice.recall
    return Thresholds(target and round(100 * target, 6), basis, *pooled, rows)
