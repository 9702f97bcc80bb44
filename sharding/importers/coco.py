"""The JSON of COCO detection, COCO panoptic and LVIS, which share one layout."""

from collections.abc import Iterable
from pathlib import Path
from typing import Generic, Literal, TypeVar

import numpy as np
import polars as pl
from msgspec import Struct

from sharding.classes import Class
from sharding.errors import UserError
from sharding.importers.class_list import read_classes
from sharding.importers.json_file import read_json
from sharding.importers.lookup import AMBIGUOUS, lookup, plain_paths, text, without_folders
from sharding.options import DEFAULTS, Flavour, Options
from sharding.pairs import pack, settle
from sharding.summary import Summary
from sharding.writer import Annotations, write_dataset

_Id = int | str
_A = TypeVar("_A")


class _Image(Struct, gc=False):
    id: _Id
    file_name: str = ""
    coco_url: str | None = None
    neg_category_ids: list[_Id] | None = None
    not_exhaustive_category_ids: list[_Id] = []


class _Category(Struct):
    id: _Id
    name: str
    frequency: Literal["r", "c", "f"] | None = None


class _Object(Struct, gc=False):
    image_id: _Id
    category_id: _Id


class _Segment(Struct, gc=False):
    category_id: _Id


class _Scene(Struct, gc=False):
    image_id: _Id
    segments_info: list[_Segment]


class _File(Struct, Generic[_A]):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_A]


def shard_coco(
    images: Path,
    labels: Path,
    out: str | Path,
    flavour: Flavour = "coco",
    classes: Path | None = None,
    options: Options = DEFAULTS,
) -> Summary:
    """The samples are the images that `labels` lists. `classes` picks some of its categories."""
    return write_dataset(
        images, lambda files: read_coco(labels, flavour, files, classes, options), out, options
    )


def read_coco(
    path: Path, flavour: Flavour, files: list[str], classes: Path | None = None, options: Options = DEFAULTS
) -> Annotations:
    """`files` are the names of the images at hand."""
    listed, categories, positives = _parse(path, flavour)
    negatives = [(image.id, category) for image in listed for category in image.neg_category_ids or ()]
    found = _locate(path, listed, files, options.skip_missing)
    vocabulary = [Class(str(entry.id), entry.name, entry.frequency) for entry in categories]
    chosen = _choose(vocabulary, classes, path)
    summary = Summary(missing=int((found < 0).sum()))
    summary.note(len(files) - int((found >= 0).sum()), "images left out, as the file does not list them")

    image_at = _positions(path, "image", (image.id for image in listed))
    category_at = _positions(path, "category", (entry.id for entry in categories))
    statements = []
    for present, pairs in (True, positives), (False, negatives):
        row = _look_up(path, "image", image_at, (image for image, _ in pairs))
        cls = _look_up(path, "category", category_at, (category for _, category in pairs))
        statements.append(pack(row, cls, present, rank=0 if present else 1))  # a drawn object is proof
    settled = settle(statements, len(listed), len(vocabulary), exhaustive=flavour != "lvis")
    summary.conflicts = settled.conflicts

    at_hand = settled.labels.take(np.flatnonzero(found >= 0))
    summary.drop(settled.labels.stored - at_hand.stored, "image missing")
    table = at_hand.transpose().take(chosen).transpose()
    summary.drop(at_hand.stored - table.stored, "class not in --classes")
    return Annotations(
        [files[at] for at in found[found >= 0]], [vocabulary[at] for at in chosen], table, summary
    )


def _parse(path: Path, flavour: Flavour) -> tuple[list[_Image], list[_Category], list[tuple[_Id, _Id]]]:
    content: _File[_Scene] | _File[_Object]
    if flavour == "coco-panoptic":
        content = read_json(path, _File[_Scene], "a panoptic_*.json of COCO")
        pairs = [
            (scene.image_id, part.category_id)
            for scene in content.annotations
            for part in scene.segments_info
        ]
    else:
        expected = "an lvis_*.json" if flavour == "lvis" else "an instances_*.json of COCO"
        content = read_json(path, _File[_Object], expected)
        pairs = [(entry.image_id, entry.category_id) for entry in content.annotations]
    if not (content.images and content.categories):
        raise UserError(f"{path} lists no images or no categories. Give the file of annotations.")
    # Read as COCO, LVIS would have all its unknown labels turned into negatives.
    is_lvis = any(image.neg_category_ids is not None for image in content.images)
    if is_lvis and flavour != "lvis":
        raise UserError(f"{path} has neg_category_ids, so it is partly labelled. Use `shard lvis`.")
    if flavour == "lvis" and not is_lvis:
        raise UserError(f"{path} has no neg_category_ids, so it is not LVIS. Use `shard coco`.")
    pairs += [
        (image.id, category) for image in content.images for category in image.not_exhaustive_category_ids
    ]
    return content.images, content.categories, pairs


def _locate(path: Path, listed: list[_Image], files: list[str], skip_missing: bool) -> np.ndarray:
    """Each listed image's position in `files`, or -1."""
    paths = plain_paths(files)
    anywhere = dict(lookup(paths, _last_two(paths), without_folders(paths)).iter_rows())
    on_top = {name: at for at, name in enumerate(paths) if "/" not in name}
    given = plain_paths([image.file_name for image in listed])
    # LVIS v1 has only the address, whose last two parts are COCO's folder and file.
    addressed = _last_two(text([image.coco_url or "" for image in listed]))
    found, wanted = [], []
    for image, *names in zip(listed, given, addressed, strict=True):
        # A listed folder may be left out, but never stands for another.
        matches = [*map(anywhere.get, names), *(on_top.get(name.rpartition("/")[2]) for name in names)]
        found.append(next((at for at in matches if at is not None), None))
        wanted.append(names[0] or names[1] or f"the image with id {image.id}")
    if AMBIGUOUS in found:
        name = wanted[found.index(AMBIGUOUS)]
        raise UserError(f"{path}: {name} is in several subfolders. Give the right one as --images.")
    if (missing := found.count(None)) and (not skip_missing or missing == len(found)):
        raise UserError(
            f"{path}: {missing:,} of {len(found):,} images are missing, such as {wanted[found.index(None)]}. "
            "Give a folder that holds them all as --images (LVIS needs both train2017 and val2017), "
            "or pass --skip-missing."
        )
    owner: dict[int | None, int] = {}
    for number, at in enumerate(found):
        if at is not None and (first := owner.setdefault(at, number)) != number:
            raise UserError(
                f"{path}: images {listed[first].id} and {listed[number].id} are both the file {files[at]}. "
                "Give each a file of its own."
            )
    return np.array([-1 if at is None else at for at in found])


def _last_two(paths: pl.Series) -> pl.Series:
    return paths.str.extract(r"([^/]*/?[^/]*)$")


def _choose(vocabulary: list[Class], classes: Path | None, path: Path) -> np.ndarray:
    if classes is None:
        return np.arange(len(vocabulary))
    known = dict(lookup(text([c.id for c in vocabulary]), text([c.name for c in vocabulary])).iter_rows())
    chosen = []
    for entry in read_classes(classes):
        if known.get(entry.id, AMBIGUOUS) == AMBIGUOUS:
            raise UserError(
                f"{classes}: {entry.id!r} is not one category of {path}. Give its id or exact name."
            )
        chosen.append(known[entry.id])
    return np.array(list(dict.fromkeys(chosen)))


def _positions(path: Path, what: str, ids: Iterable[_Id]) -> dict[str, int]:
    positions: dict[str, int] = {}
    for at, key in enumerate(ids):
        if positions.setdefault(str(key), at) != at:
            raise UserError(
                f"{path}: the {what} id {key} is listed twice. Give each {what} an id of its own."
            )
    return positions


def _look_up(path: Path, what: str, positions: dict[str, int], ids: Iterable[_Id]) -> np.ndarray:
    try:
        return np.fromiter((positions[str(key)] for key in ids), np.int64)
    except KeyError as error:
        raise UserError(
            f"{path}: a label refers to the {what} id {error.args[0]}, which is not listed. "
            "Add it, or remove the label."
        ) from None
