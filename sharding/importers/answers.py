"""How the tasks that we write for labelling tools name their checks, and what the answers come to."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from sharding.importers.label_file import LabelRows

ANSWER = "answer"  # the control in Label Studio, and the attribute in CVAT
IMAGE_FIELD, LABEL_FIELD = "softexposure_image", "softexposure_label"  # in a Label Studio task's data
CHECK_ATTRIBUTE = "softexposure_check"  # of a CVAT tag: its image and label, as a JSON list
_VALUES = {"yes": "1", "no": "0"}


def answered_rows(
    source: str, replies: Iterable[tuple[int, str, str, list[str]]], place: Callable[[int], str]
) -> LabelRows:
    """A row for each check, from its line, image, label and all that was chosen for it.

    Only "no" is absent. A check that has neither "yes" nor "no", or both, is unknown.
    """
    checks: dict[tuple[str, str], tuple[int, set[str]]] = {}
    for line, image, label, chosen in replies:
        said = checks.setdefault((image, label), (line, set()))[1]
        said.update(_VALUES[word] for word in map(str.casefold, chosen) if word in _VALUES)
    rows = [
        (line, *pair, next(iter(said)) if len(said) == 1 else "unknown")
        for pair, (line, said) in checks.items()
    ]
    counts = {
        "checks without an answer": sum(not said for _, said in checks.values()),
        "checks left open, as the annotators disagree": sum(len(said) > 1 for _, said in checks.values()),
    }
    notes = [f"{what}: {count:,}" for what, count in counts.items() if count]
    return replace(LabelRows.of(source, rows, place), notes=notes)
