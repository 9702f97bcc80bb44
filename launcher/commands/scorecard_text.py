"""An evaluation's summary, for a terminal."""

from pathlib import Path
from typing import Any

from dist_train.evaluation.scorecard import GROUPS, overlap_note


def as_text(summary: dict[str, Any], rival: Path | None) -> str:
    lines = [
        "mAP {map:.2f} (95% interval {map_low:.2f} to {map_high:.2f}) on {images:,} ".format(**summary)
        + ("training images" if summary["scored_on_training_images"] else "images"),
        *filter(None, [overlap_note(summary)]),
        "{classes_scored:,} classes scored, {classes_left_out:,} left out".format(**summary),
    ]
    for group in GROUPS.values():
        if count := summary[f"classes_{group}"]:
            lines.append(f"  {group:<9}mAP {summary[f'map_{group}']:6.2f} over {count:,} classes")
    lines.append(f"From a score of {summary['threshold']:g}:")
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
