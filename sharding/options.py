"""Choices that all importers share. It imports nothing heavy, so that the command line can show them."""

from dataclasses import dataclass
from typing import Literal

Flavour = Literal["coco", "coco-panoptic", "lvis"]
MinusOne = Literal["absent", "unknown"]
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


DEFAULTS = Options()
