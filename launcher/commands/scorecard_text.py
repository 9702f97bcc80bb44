"""An evaluation's summary, for a terminal."""

from pathlib import Path
from typing import Any

from dist_train.evaluation.scorecard import GROUPS, overlap_note


def decided_by(summary: dict[str, Any]) -> str:
    return f"From a score of {summary['threshold']:g}" if summary["threshold"] else "By the run's thresholds"


def as_text(summary: dict[str, Any], rival: Path | None) -> str:
    lines = [
        "mAP {map:.2f} (95% interval {map_low:.2f} to {map_high:.2f}; chance {map_chance:.2f}) "
        "on {images:,} ".format(**summary)
        + ("training images" if summary["scored_on_training_images"] else "images"),
        *filter(None, [overlap_note(summary)]),
        "{classes_scored:,} classes scored, {classes_left_out:,} left out".format(**summary),
    ]
    for group in GROUPS.values():
        if count := summary[f"classes_{group}"]:
            score, chance = summary[f"map_{group}"], summary[f"map_{group}_chance"]
            lines.append(f"  {group:<9}mAP {score:6.2f} (chance {chance:5.2f}) over {count:,} classes")
    if summary["map_low"] <= summary["map_chance"]:
        lines.append("The model is not shown to rank these labels better than chance.")
    lines.append(f"{decided_by(summary)}:")
    for title, prefix in (("mean of classes", ""), ("all labels pooled", "micro_")):
        precision, recall, f1 = (summary[prefix + name] for name in ("precision", "recall", "f1"))
        lines.append(f"  {title:<19}precision {precision:6.2f}  recall {recall:6.2f}  F1 {f1:6.2f}")
    if rival:
        low, high = summary["gain_low"], summary["gain_high"]
        verdict = "within the noise" if low <= 0 <= high else "beyond the noise"
        lines.append(
            f"Against {rival}: {summary['gain']:+.2f} mAP (95% interval {low:+.2f} to {high:+.2f}), "
            f"{verdict} of this data set"
        )
        images = "images that one or both were trained on" if summary["gain_on_training_images"] else "images"
        lines.append(
            f"  on the {summary['gain_classes']:,} classes that both have, "
            f"and {summary['gain_images']:,} {images}"
        )
    return "\n".join(lines)
