"""Open Images V4 to V7: human-verified image-level labels, the class hierarchy and rotations."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from msgspec import Struct, field

from sharding.classes import Class
from sharding.errors import UserError, quoted
from sharding.importers.class_list import read_classes
from sharding.importers.hierarchy import Edge, expand
from sharding.importers.json_file import read_json
from sharding.importers.lookup import AMBIGUOUS, lookup, text, without_folders, without_suffix
from sharding.importers.sheet import Sheet, open_sheet, reading
from sharding.options import DEFAULTS, Options
from sharding.pairs import pack, settle
from sharding.summary import Summary
from sharding.writer import Annotations, write_dataset

_BATCH_ROWS = 1 << 20


@dataclass(frozen=True)
class Extras:
    """The optional files of a download."""

    classes: Path | None = None  # the classes to keep: the trainable ids, or a file of descriptions
    descriptions: Path | None = None  # display names
    hierarchy: Path | None = None
    rotations: Path | None = None  # the image list, with its Rotation column


class _Node(Struct):
    id: str = field(name="LabelName")
    children: list["_Node"] = field(name="Subcategory", default_factory=list)


def shard_openimages(
    images: Path, labels: Path, out: str | Path, extras: Extras | None = None, options: Options = DEFAULTS
) -> Summary:
    """The samples are the images under `images` that have a verified row. Missing images are counted."""
    return write_dataset(
        images, lambda files: read_openimages(labels, files, extras or Extras()), out, options
    )


def read_openimages(path: Path, files: list[str], extras: Extras) -> Annotations:
    """`files` are the names of the images at hand."""
    columns = {"imageid", "labelname", "confidence"}
    sheet = open_sheet(
        path, columns.issubset, "the columns ImageID, Source, LabelName and Confidence", published=True
    )
    edges = _read_hierarchy(extras.hierarchy) if extras.hierarchy else []
    classes = _vocabulary(sheet, extras)
    # A class that is not kept can still imply one that is.
    ids = list(dict.fromkeys([*(entry.id for entry in classes), *(name for edge in edges for name in edge)]))
    images = lookup(without_suffix(without_folders(text(files))))
    rotations = _read_rotations(extras.rotations, images, len(files)) if extras.rotations else None

    summary = Summary()
    statements, listed = _read_statements(sheet, images, lookup(text(ids)), len(files), summary)
    del images
    given = sum(map(len, statements))
    settled = settle(statements, len(files), len(ids))
    summary.drop(given - settled.labels.stored, "repeated or in conflict")
    kept = np.flatnonzero(listed)
    labels = settled.labels if listed.all() else settled.labels.take(kept)
    summary.conflicts = settled.conflicts
    summary.note(len(files) - len(kept), "images left out for having no verified row")
    if edges:
        given = sum(
            int(rows.counts(len(ids))[: len(classes)].sum()) for rows in (labels.positives, labels.negatives)
        )
        summary.drop(labels.stored - given, "class only in the hierarchy")
        labels, conflicts = expand(labels, ids, edges, len(classes))
        summary.conflicts += conflicts
        summary.note(labels.stored - given, "labels implied by the hierarchy")
    if not labels.stored:
        raise UserError(f"{path} has no verified label for these images and classes. Check --classes.")
    names = files if listed.all() else [files[at] for at in kept]
    return Annotations(names, classes, labels, summary, None if rotations is None else rotations[kept])


def _rows(sheet: Sheet) -> pl.LazyFrame:
    source = sheet.column("Source") if sheet.has("Source") else pl.lit("")
    rows = sheet.frame.select(
        "line",
        image=sheet.column("ImageID"),
        label=sheet.column("LabelName"),
        confidence=sheet.column("Confidence").cast(pl.Float32, strict=False),
        machine=source == "machine",
        crowd=source == "crowdsource-verification",
    )
    verified = ~pl.col("machine") & ((pl.col("confidence") == 0) | (pl.col("confidence") == 1))
    return rows.filter((pl.col("image") != "") | (pl.col("label") != "")).with_columns(verified=verified)


def _vocabulary(sheet: Sheet, extras: Extras) -> list[Class]:
    if extras.classes:
        classes = read_classes(extras.classes)
    else:
        with reading(sheet.path):
            used = _rows(sheet).filter("verified").select("label").unique().collect(engine="streaming")
        classes = [Class(name, name) for name in sorted(used["label"])]
    names = (
        {entry.id: entry.name for entry in read_classes(extras.descriptions)} if extras.descriptions else {}
    )
    return [Class(entry.id, names.get(entry.id, entry.name)) for entry in classes]


def _read_statements(
    sheet: Sheet, images: pl.DataFrame, classes: pl.DataFrame, num_files: int, summary: Summary
) -> tuple[list[np.ndarray], np.ndarray]:
    """Stream the file. Also returns which files have a verified row."""
    rows = (
        _rows(sheet)
        .with_columns(key=_digest(pl.col("image")))
        .join(
            images.lazy().select(key=_digest(pl.col("key")), row="at"),
            "key",
            "left",
            build_side="force_right",
        )
        .join(classes.lazy().select(label="key", cls="at"), "label", "left", build_side="force_right")
        .select(
            "line",
            "row",
            "cls",
            "verified",
            "crowd",
            present=pl.col("confidence") == 1,
            broken=~pl.col("confidence").is_between(0, 1).fill_null(False)
            | (pl.col("image") == "")
            | (pl.col("label") == ""),
            hash=pl.col("image").hash(),
        )
    )
    statements, missing = [], [np.zeros(0, np.uint64)]
    listed = np.zeros(num_files, bool)
    unverified = imageless = classless = 0
    with reading(sheet.path):
        for batch in rows.collect_batches(chunk_size=_BATCH_ROWS, maintain_order=False, engine="streaming"):
            _check(sheet, batch)
            verified = batch.filter("verified")
            at_hand = verified.drop_nulls("row")
            kept = at_hand.drop_nulls("cls")
            unverified += len(batch) - len(verified)
            imageless += len(verified) - len(at_hand)
            classless += len(at_hand) - len(kept)
            missing.append(verified.filter(pl.col("row").is_null())["hash"].unique().to_numpy())
            listed[at_hand["row"].to_numpy()] = True
            statements.append(pack(*(kept[name].to_numpy() for name in ("row", "cls", "present", "crowd"))))
    if not listed.any():
        remedy = "Give the labels of the same split." if imageless else "Give the human-verified labels."
        raise UserError(f"{sheet.path} has no verified row for any image under --images. {remedy}")
    summary.missing = pl.Series(np.concatenate(missing)).n_unique()
    summary.drop(unverified, "machine-generated")
    summary.drop(imageless, "image missing")
    summary.drop(classless, "class not in --classes")
    return statements, listed


def _digest(text: pl.Expr) -> pl.Expr:
    """128 bits, which rule out collisions and join twice as fast as the text against millions of ids."""
    return text.hash(0).cast(pl.UInt128) * pl.lit(1 << 64, pl.UInt128) + text.hash(1).cast(pl.UInt128)


def _check(sheet: Sheet, batch: pl.DataFrame) -> None:
    if len(lines := batch.filter("broken")["line"]):
        raise UserError(
            f"{sheet.place(lines.sort()[0])} needs an ImageID, a LabelName and a Confidence from 0 to 1. "
            "Correct the row; if it is the last, the download was cut short."
        )
    if len(lines := batch.filter(row=AMBIGUOUS)["line"]):
        raise UserError(
            f"{sheet.place(lines.sort()[0])}: several files under --images have this ImageID. Keep one."
        )


def _read_hierarchy(path: Path) -> list[Edge]:
    """Only `Subcategory` implies anything: a wheel, which is a `Part` of a car, does not show a car."""
    root = read_json(path, _Node, "the hierarchy's JSON file")
    edges, nodes = [], list(root.children)  # the root stands for everything, and is no label
    while nodes:
        node = nodes.pop()
        edges += [(child.id, node.id) for child in node.children]
        nodes += node.children
    return edges


def _read_rotations(path: Path, images: pl.DataFrame, num_files: int) -> np.ndarray:
    sheet = open_sheet(
        path, {"imageid", "rotation"}.issubset, "the columns ImageID and Rotation", published=True
    )
    rows = sheet.frame.select("line", key=sheet.column("ImageID"), text=sheet.column("Rotation"))
    rows = rows.filter(~pl.col("text").str.to_lowercase().is_in(["", "nan", "0", "0.0"]))
    with reading(path):
        turned = rows.with_columns(degrees=pl.col("text").cast(pl.Float32, strict=False)).collect(
            engine="streaming"
        )
    if len(odd := turned.filter(~pl.col("degrees").is_in([0.0, 90.0, 180.0, 270.0]).fill_null(False))):
        raise UserError(
            f"{sheet.place(odd['line'][0])}: the Rotation is {quoted(odd['text'][0])}. "
            "Write 0, 90, 180, 270 or nothing."
        )
    turned = turned.join(images.filter(pl.col("at") != AMBIGUOUS), on="key")
    rotations = np.zeros(num_files, np.int16)
    rotations[turned["at"].to_numpy()] = turned["degrees"].to_numpy()
    return rotations
