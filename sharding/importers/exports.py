"""Exports of labelling tools, told apart by their suffix."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from sharding.errors import UserError
from sharding.importers.cvat import read_cvat, read_cvat_checks
from sharding.importers.image_names import ImageNames
from sharding.importers.label_file import LabelRows
from sharding.importers.label_studio import read_label_studio, read_label_studio_checks


def is_export(path: Path) -> bool:
    return Path(path).suffix.lower() in (".json", ".xml", ".zip")


def read_export(path: Path, images: ImageNames) -> LabelRows:
    """What any project's export states. A label that it leaves open keeps its stored value."""
    rows = read_label_studio(path, images, exhaustive=False) if _is_json(path) else read_cvat(path)
    return replace(rows, frame=rows.frame.with_columns(pl.col("value").replace("unknown", "")))


def read_checks(path: Path) -> LabelRows:
    """The export of a project that was made by `softexposure tasks`."""
    if not is_export(path):
        raise UserError(f"{path} is no export. Give Label Studio's .json file, or CVAT's .zip or .xml.")
    rows = read_label_studio_checks(path) if _is_json(path) else read_cvat_checks(path)
    if not len(rows.frame):
        raise UserError(
            f"{path} has no checks from `softexposure tasks`. Other projects' labels go into `relabel`."
        )
    return rows


def _is_json(path: Path) -> bool:
    return Path(path).suffix.lower() == ".json"
