"""Label Studio's JSON and JSON-MIN exports: choices, taxonomies, and the labels of regions."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import polars as pl
from msgspec import Struct, ValidationError, convert

from sharding.errors import UserError, quoted
from sharding.images import is_image_name
from sharding.importers.answers import ANSWER, IMAGE_FIELD, LABEL_FIELD, answered_rows
from sharding.importers.image_names import ImageNames
from sharding.importers.json_file import read_json
from sharding.importers.label_file import LabelRows
from sharding.importers.lookup import plain_paths
from sharding.importers.values import number

_EXPECTED = "Label Studio's export as JSON or JSON-MIN"
_UPLOADED = re.compile(r"^.*upload/(\d+/)?")
_UPLOAD_MARK = re.compile(r"^[0-9a-f]{8}-")
# What JSON-MIN puts beside the answers.
_BOOKKEEPING = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}
Answers = dict[str, bool]
"""One person's view of an image: whether each class that they spoke of is present."""


class _Result(Struct):
    from_name: str = ""
    value: dict[str, Any] = {}


class _Annotation(Struct):
    result: list[_Result] = []
    was_cancelled: bool = False


class _Task(Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []  # as they were called before version 1.0


def read_label_studio(
    path: Path, images: ImageNames, exhaustive: bool, fields: tuple[str, ...] = ()
) -> LabelRows:
    """Predictions, drafts and skipped tasks are no labels. Where people disagree, the label is unknown.

    `fields` are the names of the controls to read; by default all.
    """
    tasks = read_json(path, list[dict[str, Any]], _EXPECTED)
    if len((checks := _checks(path, tasks)).frame):
        return checks
    views: dict[str, list[Answers]] = defaultdict(list)
    first: dict[str, int] = {}
    fields = fields or _minimal_fields(path, tasks)
    for at, task in enumerate(tasks, 1):
        try:
            data, answers = _full(convert(task, _Task), fields) if "data" in task else _minimal(task, fields)
        except ValidationError as error:
            raise UserError(f"{path}, task {at}: {error}. Give {_EXPECTED}.") from None
        image = _image(data, f"{path}, task {at}")
        first.setdefault(image, at)
        views[image] += answers
    names = _local_names(list(views), images)
    rows, disputed = [], 0
    for image, answers in views.items():
        rows += [(first[image], names[image], "", "")] * bool(answers)
        for label in dict.fromkeys(label for view in answers for label in view):
            said = {view.get(label, False) for view in answers if exhaustive or label in view}
            disputed += len(said) > 1
            rows.append((first[image], names[image], label, "unknown" if len(said) > 1 else str(said.pop())))
    counts = {
        "tasks without an annotation": sum(not answers for answers in views.values()),
        "labels left unknown, as the annotators disagree": disputed,
    }
    found = LabelRows.of(str(path), rows, lambda at: f"{path}, task {at}")
    return replace(found, notes=[f"{what}: {count:,}" for what, count in counts.items() if count])


def read_label_studio_checks(path: Path) -> LabelRows:
    """A row for each task that `softexposure tasks` wrote."""
    return _checks(path, read_json(path, list[dict[str, Any]], _EXPECTED))


def _checks(path: Path, tasks: list[dict[str, Any]]) -> LabelRows:
    replies, others = [], []
    for at, task in enumerate(tasks, 1):
        data = task.get("data", task)
        if not isinstance(data, dict) or LABEL_FIELD not in data:
            others.append(at)
            continue
        try:
            image, label = convert([data.get(IMAGE_FIELD), data[LABEL_FIELD]], tuple[str, str])
            replies.append((at, image, label, _chosen(task)))
        except ValidationError as error:
            raise UserError(f"{path}, task {at}: {error}. Give {_EXPECTED}.") from None
    if replies and others:
        raise UserError(
            f"{path}, task {others[0]} is not from `softexposure tasks`, as others are. Export them apart."
        )
    return answered_rows(str(path), replies, lambda at: f"{path}, task {at}")


def _chosen(task: dict[str, Any]) -> list[str]:
    """Every annotator's choice for a check."""
    if "data" not in task:
        return [convert(task.get(ANSWER) or "", str)]
    done = [one for one in convert(task, _Task).annotations if not one.was_cancelled]
    return [word for one in done for r in one.result if r.from_name == ANSWER for word in _labels(r.value)]


def _full(task: _Task, fields: tuple[str, ...]) -> tuple[dict[str, Any], list[Answers]]:
    return task.data, [
        _answers([(r.from_name, r.value) for r in one.result if not fields or r.from_name in fields])
        for one in task.annotations + task.completions
        if not one.was_cancelled
    ]


def _minimal(task: dict[str, Any], fields: tuple[str, ...]) -> tuple[dict[str, Any], list[Answers]]:
    results = []
    for name in fields:
        for value in task[name] if isinstance(task.get(name), list) else [task.get(name)]:
            results.append((name, value if isinstance(value, dict) else {"choices": [value] * bool(value)}))
    answers = _answers(results)
    return task, [answers] * bool(answers or task.get("annotation_id"))


def _minimal_fields(path: Path, tasks: list[dict[str, Any]]) -> tuple[str, ...]:
    """JSON-MIN writes a single choice as plain text, just like the task's own data."""
    kinds: dict[str, Counter[bool]] = defaultdict(Counter)
    for task in tasks:
        for name, value in () if "data" in task else task.items():
            if name not in _BOOKKEEPING and isinstance(value, str | dict | list) and not _address(value):
                kinds[name][isinstance(value, str)] += 1
    if len(kinds) > 1 and (doubtful := [name for name, counts in kinds.items() if not counts[False]]):
        raise UserError(
            f"{path}: {quoted(doubtful[0])} may be an answer or a task's data. Export as JSON, or give "
            f"`shard label-studio` each field of answers among {quoted(list(kinds))} as --label-key."
        )
    return tuple(kinds)


def _answers(results: list[tuple[str, dict[str, Any]]]) -> Answers:
    answers: Answers = {}
    for control, value in results:
        for label in _labels(value):
            if label.casefold() in ("yes", "no", "true", "false", "present", "absent"):
                answers[control] = bool(number(label))  # The question is the class.
            else:
                answers[label] = True
    return answers


def _labels(value: dict[str, Any]) -> Iterator[str]:
    for kind, items in value.items():
        if (kind in ("choices", "taxonomy") or kind.endswith("labels")) and isinstance(items, list):
            for item in items:  # A taxonomy's item is a path, all of whose steps are present.
                yield from (
                    step for step in (item if isinstance(item, list) else [item]) if isinstance(step, str)
                )


def _address(value: Any) -> str | None:
    """The path of the image file that `value` points to."""
    if not isinstance(value, str):
        return None
    if is_image_name(value) and not value.startswith("/data/") and "://" not in value:
        return value
    try:
        url = urlsplit(value)
    except ValueError:
        return None
    path = parse_qs(url.query).get("d", [unquote(url.path)])[0]
    return path if is_image_name(path) else None


def _image(data: dict[str, Any], place: str) -> str:
    found = {name: path for name, value in data.items() if (path := _address(value))}
    if "image" not in found and len(found) != 1:
        raise UserError(f"{place} names {len(found)} image files, and not one. Give {_EXPECTED}, of images.")
    return found.get("image") or next(iter(found.values()))


def _local_names(addresses: list[str], images: ImageNames) -> dict[str, str]:
    """An uploaded file is stored behind a random mark, which the user's own copy does not have."""
    stored = [_UPLOADED.sub("", address) for address in addresses]
    at_hand = set(images.find(plain_paths(stored).unique()).filter(pl.col("row").is_not_null())["image"])
    names = [
        name if plain in at_hand or name == address else _UPLOAD_MARK.sub("", name)
        for address, name, plain in zip(addresses, stored, plain_paths(stored), strict=True)
    ]
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise UserError(
            f"two uploads were both called {quoted(twice)}. Give Label Studio's upload folder as --images."
        )
    return dict(zip(addresses, names, strict=True))
