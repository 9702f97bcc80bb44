"""The one writer behind every importer: annotated image files in, a data set out."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sharding.classes import Class
from sharding.duplicates import DUPLICATES, Duplicates
from sharding.errors import UserError
from sharding.importers.lookup import list_images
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
    files: list[str] | None = None  # where the images lie, if not under their names
    copies_add_classes: bool = False  # whether a second copy is how an image is given a second class


def write_dataset(
    images: Path, annotate: Callable[[list[str]], Annotations], out: str | Path, options: Options
) -> Summary:
    """`annotate` gets the names of the images, once `out` is known to be free, since it may take minutes."""
    with claim(out) as folder:
        others: Counter[str] = Counter()
        found = annotate(list_images(images, others))
        kinds = ", ".join(suffix or "no suffix" for suffix, _ in others.most_common(5))
        found.summary.note(others.total(), f"files passed over as not images ({kinds})")
        return write_annotated(folder, images, found, options)


def write_annotated(folder: Location, images: Path, found: Annotations, options: Options) -> Summary:
    """Fill the claimed `folder`."""
    order = _mixed_order(found.names)
    rotations = np.zeros(len(order), np.int16) if found.rotations is None else found.rotations[order]
    files = found.files and [found.files[at] for at in order]
    plan = Plan(Path(images), [found.names[at] for at in order], rotations, options, files)
    written, resumed = write_tars(folder, plan)

    skipped = order[[at for part in written for at in part.unreadable]]
    if len(skipped) == len(order):
        raise UserError(f"none of the {len(order):,} images in {images} can be read. Check the files.")
    summary = found.summary
    summary.note(resumed, "shards taken over from an interrupted run")
    order = order[drop_unreadable(folder, found.names, found.labels, skipped, summary)[order]]
    names, labels = [found.names[at] for at in order], found.labels.take(order)
    entries = np.concatenate([part.entries for part in written])
    if found.copies_add_classes:
        before = labels.stored
        labels = Duplicates.find(entries["digest"], labels).with_shared_positives(labels)
        summary.note(labels.stored - before, "positives added, as the same image is in other folders too")
    white_level = max(part.white_level for part in written)
    note_images(folder, entries, names, labels, white_level, summary)
    shards = [part.shard for part in written if part.shard.images]
    index = write_index(folder, shards, entries, names, white_level)
    return publish(folder, index, labels, found.classes, summary)


def note_images(
    folder: Location,
    entries: np.ndarray,
    names: list[str],
    labels: LabelTable,
    white_level: int,
    summary: Summary,
) -> None:
    """Tell of deep images, and count and list the identical ones."""
    summary.note(white_level, "white level of the images of more than 8 bits")
    duplicates = Duplicates.find(entries["digest"], labels)
    if duplicates.copies:
        duplicates.write(folder, [names[at] for at in duplicates.ids])
        summary.note(duplicates.copies, f"duplicates of another image, kept and listed in {DUPLICATES}")
        summary.note(int(duplicates.contradicted.sum()), "pictures whose duplicates contradict each other")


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
