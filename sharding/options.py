"""Choices that all importers share. It imports nothing heavy, so that the command line can show them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Flavour = Literal["coco", "coco-panoptic", "lvis"]
Meaning = Literal["absent", "unknown"]
Unlisted = Literal["skip", "absent", "unknown"]
Protocol = Literal[
    "paper",
    "random",
    "per-class",
    "single-positive",
    "positives",
    "spot-check",
    "obvious",
    "proposed",
    "likeliest",
    "merged",
]


@dataclass(frozen=True)
class Options:
    max_side: int | None = None  # shrink larger images to this many pixels on their longer side
    skip_missing: bool = False
    skip_unreadable: bool = False
    shard_mb: float = 256.0


@dataclass(frozen=True)
class Reading:
    """How to read a table of labels. What is left out is taken from the table, or asked for."""

    exhaustive: bool = False  # what is not said is absent
    minus_one: Meaning | None = None
    blank: Meaning | None = None
    unlisted: Unlisted | None = None  # what becomes of the images that have no row
    image_column: str | None = None
    label_columns: Sequence[str] = ()
    value_column: str | None = None
    class_columns: Sequence[str] = ()
    ignore_columns: Sequence[str] = ()
    tag_separator: str | None = None


DEFAULTS = Options()
AS_WRITTEN = Reading()
