"""What `evaluate --audit` reports, and what a reader must know beside the figures."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dist_train.evaluation.metrics import logits_of
from dist_train.inference.thresholds import in_force
from dist_train.labelling.audit_estimates import estimate
from dist_train.labelling.audit_file import read_audit
from dist_train.labelling.census import shares_from
from dist_train.runs.folder import Run
from dist_train.runtime.files import write_json

FIGURES = ("micro_precision", "micro_recall", "missing_positives")


def evaluate_audit(run: Run, files: Sequence[Path], threshold: float | None = None) -> dict[str, Any]:
    """The run keeps the latest result for its report, unless its folder is read-only."""
    filled, used = read_audit(run, files), in_force(run, threshold)
    answers, about = filled.answers, filled.about
    cuts = logits_of(used, len(run.classes()))
    blank = int(np.count_nonzero(answers.values == 0))
    summary: dict[str, Any] = estimate(answers, cuts) | {
        "threshold": None if isinstance(used, np.ndarray) else used,
        "data": about["location"],
        "images": about["images"],
        "training_images": about["training_images"],
        "known_positives": int(answers.census.present.sum()),
        "predicted_unknowns": round((answers.census.unknown * shares_from(cuts)).sum()),
        "checks": len(answers.values) - blank,
        "checks_blank": blank,
        "blanks_by_class": answers.blanks_follow_classes(),
        "rows_ignored": filled.ignored,
    }
    for word, value in ("absent", -1), ("present", 1):
        figures = estimate(answers.with_blanks_as(value), cuts) if blank else None
        summary[f"if_blanks_{word}"] = {name: figures[name] for name in FIGURES} if figures else None
    summary["warnings"] = _warnings(summary)
    with suppress(OSError):
        write_json(run.audit_result, summary)
    return summary


def _warnings(summary: dict[str, Any]) -> list[str]:
    warnings = []
    if blank := summary["checks_blank"]:
        low, high = (summary[f"if_blanks_{word}"] for word in ("absent", "present"))
        precision = "a precision of {micro_precision:.1f} and " * (low["micro_precision"] is not None)
        outcome = precision + "{missing_positives:,} missing positives"
        effect = "That biases nothing unless they were skipped for what the image shows."
        if summary["blanks_by_class"]:
            effect = "They gather in some classes, which are taken to be like the rest. Answer them to know."
        warnings.append(
            f"Checks left blank or deleted: {blank:,}. {effect} "
            f"All absent, they would give {outcome.format(**low)}; all present, {outcome.format(**high)}."
        )
    if ignored := summary["rows_ignored"]:
        warnings.append(f"Rows left out, as the audit did not draw them: {ignored:,}.")
    if summary["training_images"] != 0:
        count = summary["training_images"]
        warnings.append(
            (
                "The model may have been trained on"
                if count is None
                else f"The model was trained on {count:,} of"
            )
            + " these images and their known labels, so the figures over all labels may flatter it. "
            "Those over the unknown labels are the better guide to new images."
        )
    return warnings
