"""Filled-in audit files, matched with the audits that a run has drawn.

Only `image`, `label` and `value` are read. All else comes from the run's record, which no spreadsheet rounds.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from dist_train.labelling.audit import Audit
from dist_train.labelling.audit_estimates import Answers
from dist_train.runs.folder import Run
from sharding.classes import Class
from sharding.errors import UserError, quoted
from sharding.importers.image_names import ImageNames
from sharding.importers.label_file import tabulate
from sharding.importers.label_table import read_rows
from sharding.options import Reading
from sharding.summary import Summary

READING = Reading(image_column="image", label_columns=("label",), value_column="value")
Pair = tuple[str, int]
"""An image's name, and a class of the data set."""


@dataclass(frozen=True)
class FilledAudit:
    answers: Answers
    about: dict[str, Any]
    ignored: int
    """Rows that were not drawn. A person chose them, so they are no sample."""


def read_audit(run: Run, files: Sequence[Path]) -> FilledAudit:
    """Several files, or one that joins several audits of the same data set, count as one audit."""
    weights, by_data = run.weights_checksum(), defaultdict(list)
    for path in sorted(run.audits.glob("*.npz"), key=lambda path: -path.stat().st_mtime):
        if (stored := Audit.load(path)).about["weights"] == weights:
            by_data[tuple(stored.about["fingerprints"])].append(stored)
    if not by_data:
        raise UserError(
            f"{run.folder} has drawn no audit. Give the run that `softexposure audit` was called with."
        )
    readings, errors = [], []
    for audits in by_data.values():
        try:
            readings.append(_matched(run, audits, files))
        except UserError as error:
            errors.append(error)
    if not readings:
        raise next((error for error in errors if not isinstance(error, _OtherRows)), errors[0])
    filled = min(readings, key=lambda one: (one.ignored, len(one.answers.values)))
    _check_answered(filled.answers.values, files)
    return filled


class _OtherRows(UserError):
    pass


def _matched(run: Run, audits: list[Audit], files: Sequence[Path]) -> FilledAudit:
    names = sorted({check[0] for audit in audits for check in audit.checks})
    images = ImageNames(names, "the audit")
    classes = [Class(*entry) for entry in audits[0].about["classes"]]
    values: dict[Pair, int] = {}
    unmatched = 0
    for file in files:
        own, strangers = _read(file, images, classes)
        unmatched += strangers
        for pair, value in own.items():
            if value * values.get(pair, 0) < 0:
                raise UserError(
                    f"{file} contradicts an earlier file about {quoted(classes[pair[1]].name)} for "
                    f"{pair[0]}. Keep one of the answers."
                )
            values[pair] = value or values.get(pair, 0)
    drawn: dict[Pair, tuple[int, int]] = {}
    places = [{(name, label): (column, at) for name, label, column, at in one.checks} for one in audits]
    while True:  # The fewest audits that explain the rows. Their other checks were deleted, and so are blank.
        rest = values.keys() - drawn.keys()
        best = max(places, key=lambda own: (len(own.keys() & rest), -len(own)))
        if not best.keys() & rest:
            break
        drawn |= best
    ignored = unmatched + len(rest)
    if ignored >= len(values) - len(rest):
        raise _OtherRows(
            f"Most rows of {_listed(files)} were not drawn by an audit of {run.folder}. Give a file that "
            "`softexposure audit` wrote for this run, with its image and label columns unchanged."
        )
    columns, bins = np.array(list(drawn.values())).T
    answers = Answers(audits[0].census, columns, bins, np.array([values.get(pair, 0) for pair in drawn]))
    return FilledAudit(answers, audits[0].about, ignored)


def _read(file: Path, images: ImageNames, classes: list[Class]) -> tuple[dict[Pair, int], int]:
    """+1, -1 or 0 for each row about one of `images`, and the number of other rows."""
    rows = read_rows(file, images, classes, READING)
    frame = rows.frame.filter(pl.col("label") != "")
    others = images.find(frame["image"].unique()).filter(pl.col("row").is_null())["image"]
    strangers = int(frame["image"].is_in(others.implode()).sum())
    if strangers == len(frame):
        return {}, strangers
    as_listed = replace(rows, frame=frame.with_columns(value=pl.lit("1")))
    answered, listed = (
        tabulate(r, images, classes, Summary(), READING, True).labels for r in (rows, as_listed)
    )
    values: dict[Pair, int] = {}
    for value, stated in (0, listed.positives), (1, answered.positives), (-1, answered.negatives):
        row, label = stated.gather(np.arange(len(stated)))
        values |= {(images.names[at], cls): value for at, cls in zip(row, label.tolist(), strict=True)}
    return values, strangers


def _check_answered(values: np.ndarray, files: Sequence[Path]) -> None:
    if not values.any():
        raise UserError(f"{_listed(files)} has no value filled in. Write 1 for present and 0 for absent.")
    if not values.all() and not values.min() < 0 < values.max():
        word, other = ("present", "0 for absent") if values.max() > 0 else ("absent", "1 for present")
        raise UserError(
            f"Every answer in {_listed(files)} says {word}, and {np.count_nonzero(values == 0):,} checks are "
            f"blank or deleted. A blank counts as not checked: write {other}, or answer more rows."
        )


def _listed(files: Sequence[Path]) -> str:
    return ", ".join(map(str, files))
