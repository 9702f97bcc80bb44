"""An audit's figures and a run's thresholds, for a terminal."""

from typing import Any

from dist_train.inference.thresholds import Thresholds
from dist_train.labelling.thresholds import ADVICE
from launcher.commands.scorecard_text import decided_by

NAMES_SHOWN = 30


def audit_as_text(summary: dict[str, Any]) -> str:
    def figure(name: str, form: str = ".1f") -> str:
        if summary[name] is None:
            return "undefined"
        middle, low, high = (format(summary[name + end], form) for end in ("", "_low", "_high"))
        return f"{middle} ({low} to {high})"

    lines = [
        "{checks:,} checks of {data}, which has {images:,} images. With 95% intervals:".format(**summary),
        f"Missing positives: {figure('missing_positives', ',')}, beside {summary['known_positives']:,} known",
        f"{decided_by(summary)}, which predict{'s' * bool(summary['threshold'])} "
        f"{summary['predicted_unknowns']:,} of the unknown labels:",
    ]
    for title, prefix in ("all labels", "micro"), ("unknown labels", "unknown"):
        lines.append(
            f"  {title:<16}precision {figure(f'{prefix}_precision')}  recall {figure(f'{prefix}_recall')}"
        )
    return "\n".join(lines + summary["warnings"])


def promise(thresholds: Thresholds) -> str:
    return (
        f"Predicted tags, pooled: precision about {thresholds.precision:.1f}, and at least "
        f"{thresholds.precision_low:.1f} with 97.5% confidence, going by {thresholds.basis}."
    )


def thresholds_as_text(thresholds: Thresholds) -> str:
    rows = thresholds.classes
    aim = f"a precision of {thresholds.target:g}%" if thresholds.target else "their best F1"
    lines = [
        f"{sum(row['threshold'] is not None for row in rows):,} of {len(rows):,} classes have a threshold "
        f"for {aim}. They find about {thresholds.recall:.0f}% of all positives.",
        promise(thresholds),
    ]
    for reason, advice in ADVICE.items():
        if names := [row["name"] for row in rows if row["reason"] == reason]:
            more = f", and {len(names) - NAMES_SHOWN:,} more (see --per-class)" * (len(names) > NAMES_SHOWN)
            lines += [
                f"{len(names):,} cannot ship yet; {advice}.",
                f"  {', '.join(names[:NAMES_SHOWN])}{more}",
            ]
    return "\n".join(lines)
