"""Putting the report together."""

import base64
import hashlib
import io
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import ExifTags, Image

from dist_train.config.schema import FREE_ON_RESUME
from dist_train.labelling.thresholds import ADVICE
from dist_train.report import charts
from dist_train.report.run_summary import Request, RunSummary
from dist_train.runs.folder import Run
from sharding.atomic import atomic
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.images import decode

THUMBNAIL = 176


def write_report(folders: Sequence[Path], out: Path, request: Request) -> list[str]:
    """Returns notes on what had to be left out."""
    if len(folders) > len(charts.COLOURS):
        raise UserError(
            f"A report compares up to {len(charts.COLOURS)} runs, not {len(folders)}. Give fewer."
        )
    for folder in folders:
        Run(folder).describe()
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = list(map(str, folders))
    runs = [RunSummary(folder, name, request) for folder, name in zip(folders, names, strict=True)]
    with atomic(out) as scratch:
        scratch.write_text(_render(runs, request.images), "utf-8", "backslashreplace")
    return [f"{run.name}: {note}" for run in runs for note in run.notes]


def _render(runs: list[RunSummary], images: bool) -> str:
    files = resources.files(__package__)
    script = (files / "page.js").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = lambda value, form=",": "–" if value is None else format(value, form)
    first = runs[0].scorecard
    return environment.from_string((files / "page.html").read_text("utf-8")).render(
        runs=runs,
        advice=ADVICE,
        colours=charts.COLOURS,
        style=(files / "page.css").read_text("utf-8"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        charts={title: _inline("image/svg+xml", svg) for title, svg in charts.draw(runs).items()},
        gains=[run.scorecard.gain_over(first) if first and run.scorecard else None for run in runs],
        differences=_differences(runs),
        table=_class_table(runs),
        thumbnail=lambda dataset, sample: _thumbnail(dataset, sample) if images and dataset else None,
    )


def _differences(runs: list[RunSummary]) -> dict[str, list[Any]]:
    """The settings that decide the result and differ. Paths are cut to their last part."""
    keys = [
        key
        for key in runs[0].settings
        if key in ("data.train", "data.val") or not key.startswith(FREE_ON_RESUME)
    ]
    values = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {
        key: [Path(value).name if isinstance(value, str) else value for value in row]
        for key, row in values.items()
        if len(set(row)) > 1
    }


def _class_table(runs: list[RunSummary]) -> dict[str, Any] | None:
    """Counts are the first scored run's. Beside them stand its rates, or with several runs each one's AP."""
    cards = [(run, run.scorecard) for run in runs if run.scorecard]
    if not cards:
        fitted = next((run for run in runs if run.thresholds), None)
        if not fitted:
            return None
        rows = fitted.class_thresholds()
        names = {"title": "class", "kind": "text", "values": [row["name"] for row in rows.values()]}
        return {"columns": [names, *_threshold_columns(fitted, list(rows), "")], "sorted": 2}
    lead, card = cards[0]
    known = lead.known_positives()
    columns: dict[str, list[Any]] = {"class": [row["name"] for row in card.classes]}
    ids = [row["label"] for row in card.classes]
    if ids != columns["class"]:
        columns["id"] = ids
    columns["group"] = [row["group"] for row in card.classes]
    columns["training positives"] = [known.get(label) for label in ids]
    columns |= {
        f"verified {kind}": [row[kind] for row in card.classes] for kind in ("positives", "negatives")
    }
    rates = [("AP", card, "ap")] + [(name, card, name.lower()) for name in ("precision", "recall", "F1")]
    if len(cards) > 1:
        rates = [(f"AP, {run.name}", own, "ap") for run, own in cards]
    table = [
        {"title": title, "kind": "text" if isinstance(values[0], str) else "count", "values": values}
        for title, values in columns.items()
    ]
    for title, own, key in rates:
        found = {row["label"]: round(row[key], 2) for row in own.classes if row[key] is not None}
        table.append({"title": title, "kind": "percent", "values": [found.get(label) for label in ids]})
    if card.curves:
        curves = [card.curves.get(label) for label in ids]
        table.append({"title": "precision by recall", "kind": "curve", "values": curves})
    for run in runs:
        table += _threshold_columns(run, ids, f", {run.name}" * (len(runs) > 1))
    return {"columns": table, "sorted": len(columns)}


def _threshold_columns(run: RunSummary, ids: list[str], suffix: str) -> list[dict[str, Any]]:
    rows = run.class_thresholds()
    columns = [
        ("threshold", "score", "threshold"),
        ("expected precision", "percent", "precision"),
        ("held back", "text", "reason"),
    ]
    return [
        {"title": title + suffix, "kind": kind, "values": [rows.get(label, {}).get(key) for label in ids]}
        for title, kind, key in columns
        if rows
    ]


def _thumbnail(dataset: Dataset, sample: int) -> str:
    """In the photo's own shape. Encoded anew, which leaves its metadata behind."""
    data = dataset.read(np.array([sample]))[0]
    square = Image.fromarray(decode(data, THUMBNAIL, decoding=dataset.decoding))
    with Image.open(io.BytesIO(data)) as source:
        on_its_side = source.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        sides = source.size[::-1] if on_its_side else source.size
    width, height = (max(round(THUMBNAIL * side / max(sides)), 1) for side in sides)
    square.resize((width, height), Image.Resampling.LANCZOS).save(file := io.BytesIO(), "JPEG", quality=80)
    return _inline("image/jpeg", file.getvalue())


def _inline(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
