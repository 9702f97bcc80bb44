"""The one writer behind every importer: annotated image files in, a data set out."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sharding.classes import Class
from sharding.errors import UserError
from sharding.index import write_index
from sharding.labels import LabelTable
from sharding.options import Options
from sharding.output import claim, publish
from sharding.storage import Location
from sharding.summary import Summary
from sharding.tars import Plan, write_tars

_UNREADABLE = "unreadable.txt"


@dataclass
class Annotations:
    """What an importer found. Row i of `labels` belongs to the file `names[i]`."""

    names: list[str]  # relative to the folder of images
    classes: list[Class]
    labels: LabelTable
    summary: Summary = field(default_factory=Summary)
    rotations: np.ndarray | None = None  # counter-clockwise degrees


def write_dataset(
    images: Path, annotate: Callable[[], Annotations], out: str | Path, options: Options
) -> Summary:
    """`annotate` is called once `out` is known to be free, since it may take minutes."""
    with claim(out) as folder:
        found = annotate()
        order = _mixed_order(found.names)
        rotations = np.zeros(len(order), np.int16) if found.rotations is None else found.rotations[order]
        plan = Plan(Path(images), [found.names[at] for at in order], rotations, options)
        written, resumed = write_tars(folder, plan)

        skipped = order[[at for part in written for at in part.unreadable]]
        if len(skipped) == len(order):
            raise UserError(f"none of the {len(order):,} images in {images} can be read. Check the files.")
        summary = found.summary
        summary.note(resumed, "shards taken over from an interrupted run")
        order = order[drop_unreadable(folder, found.names, found.labels, skipped, summary)[order]]
        index = write_index(
            folder,
            [part.shard for part in written if part.shard.images],
            np.concatenate([part.entries for part in written]),
            [found.names[at] for at in order],
        )
        return publish(folder, index, found.labels.take(order), found.classes, summary)


def drop_unreadable(
    folder: Location, names: list[str], labels: LabelTable, unreadable: np.ndarray, summary: Summary
) -> np.ndarray:
    """Count and list the samples `unreadable`. Returns bool [len(names)]: which samples are left."""
    summary.unreadable = len(unreadable)
    summary.drop(labels.take(unreadable).stored, "image unreadable")
    if len(unreadable):
        with (folder / _UNREADABLE).create() as scratch:
            scratch.write_text("".join(sorted(f"{names[at]}\n" for at in unreadable)), encoding="utf-8")
        summary.notes.append(f"the unreadable images are listed in {folder / _UNREADABLE}")
    kept = np.ones(len(names), bool)
    kept[unreadable] = False
    return kept


def _mixed_order(names: list[str]) -> np.ndarray:
    """A fixed shuffle, so that adjacent samples are mixed even if the folders are sorted by class."""
    keys = np.fromiter((hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names), "S8")
    return np.argsort(keys.view(">u8"), kind="stable")
