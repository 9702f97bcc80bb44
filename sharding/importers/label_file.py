"""Rows of image, label and value from any importer, checked and made a label table."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any, Self

import numpy as np
import polars as pl

from sharding.classes import Class
from sharding.errors import UserError, quoted
from sharding.importers.image_names import ImageNames
from sharding.importers.lookup import AMBIGUOUS, look_alikes, lookup, plain, plain_path, text
from sharding.importers.values import Value, meaning, number
from sharding.labels import LabelTable, Rows
from sharding.options import Reading
from sharding.overlay import Layer, overlay, unknown_layers
from sharding.pairs import pack, settle
from sharding.spreadsheet import unescape
from sharding.summary import Summary

MAX_NAME = 1000  # characters of a class's id or name
# A list of positives has no row for an image that shows nothing: 1% of COCO's. A split leaves out more.
_FEW_UNLISTED = 0.03
_ROW = {"line": pl.Int64, "image": pl.String, "label": pl.String, "value": pl.String}


@dataclass(frozen=True)
class LabelRows:
    """Statements as text, wherever they came from. A row with no label only says that its image was seen."""

    source: str
    frame: pl.DataFrame  # line, image, label, value
    place: Callable[[int], str]  # names a line for the user
    classes: list[Class] | None = None  # if the source lists them
    notes: list[str] = field(default_factory=list)
    is_wide: bool = False
    unlisted_columns: list[str] = field(default_factory=list)  # of values, but not among the classes
    lists_empty_images: bool = False  # whether an image that shows no class would have a row

    @classmethod
    def of(cls, source: str, rows: Iterable[tuple[int, str, str, str]], place: Callable[[int], str]) -> Self:
        """From a source that has an entry for each image that was looked at."""
        frame = pl.DataFrame(list(rows), _ROW, orient="row")
        frame = frame.with_columns(plain_path(pl.col("image")), plain(pl.col("label")))
        return cls(source, frame, place, lists_empty_images=True)

    def first(self, condition: pl.Expr) -> dict[str, Any] | None:
        found = self.frame.filter(condition).sort("line").head(1)
        return found.row(0, named=True) if len(found) else None


@dataclass(frozen=True)
class Stated:
    """What the rows say, with a row of each table for each image."""

    labels: LabelTable
    unknown: Rows  # the pairs that are said to be unknown
    listed: np.ndarray  # bool: whether the image has a row


def classes_in(rows: LabelRows) -> list[Class]:
    """The classes that the rows name, for when there is no list of them."""
    if row := rows.first(pl.col("label").str.len_chars() > MAX_NAME):
        raise UserError(
            f"{rows.place(row['line'])}: the label {quoted(row['label'])} is past the limit of {MAX_NAME:,} "
            "characters. Shorten it."
        )
    labels = rows.frame["label"]
    classes = rows.classes or [Class(name, name) for name in labels.filter(labels != "").unique().sort()]
    if not classes:
        raise UserError(f"{rows.source} has no labels. Add some, or list the classes with --classes.")
    if alike := look_alikes(entry.id for entry in classes):
        raise UserError(
            f"{rows.source} has both {quoted(alike[0])} and {quoted(alike[1])}. Spell them alike, "
            "or list both with --classes if they are two classes."
        )
    return classes


def class_test(classes: list[Class]) -> Callable[[str], bool]:
    """Whether a text names one of `classes`."""
    words = {word.lower() for entry in classes for word in (entry.id, entry.name)}
    return lambda cell: cell.lower() in words or unescape(cell).lower() in words


def label_samples(
    rows: LabelRows,
    images: ImageNames,
    classes: list[Class],
    summary: Summary,
    reading: Reading,
    skip_missing: bool,
) -> tuple[np.ndarray, LabelTable]:
    """The positions of the images that become samples, and their labels."""
    stated = tabulate(rows, images, classes, summary, reading, skip_missing)
    labels, unlisted = stated.labels, np.flatnonzero(~stated.listed)
    choice = reading.unlisted or _default_for_unlisted(rows, images, stated, reading)
    if choice == "absent" and not reading.exhaustive:
        raise UserError("--unlisted absent says that all without a row is absent. Pass --exhaustive too.")
    kept = np.flatnonzero(stated.listed) if choice == "skip" else np.arange(len(labels))
    if not len(kept):
        raise UserError(f"{rows.source} names no image that is in {images.within}. Check the names in it.")
    summary.note(len(labels) - len(kept), "images left out for having no row")
    summary.without_rows = len(unlisted) - (len(labels) - len(kept))
    if not reading.exhaustive:
        return kept, labels if len(kept) == len(labels) else labels.take(kept)
    asked = kept if choice == "absent" else np.flatnonzero(stated.listed)
    complete = LabelTable(labels.positives.take(asked), Rows.empty(len(asked)), len(classes), exhaustive=True)
    if len(asked) == len(kept) and not len(stated.unknown.classes):
        return kept, complete
    layers = [
        *unknown_layers(stated.unknown.take(kept), len(classes)),
        Layer(complete, 1, np.searchsorted(kept, asked)),
    ]
    return kept, overlay(layers, len(kept), len(classes)).labels


def tabulate(
    rows: LabelRows,
    images: ImageNames,
    classes: list[Class],
    summary: Summary,
    reading: Reading,
    skip_missing: bool,
) -> Stated:
    frame = rows.frame.join(images.find(rows.frame["image"].unique()), on="image", how="left")
    frame = frame.join(_match_classes(frame["label"].unique(), classes), on="label", how="left")
    _check_labels_given(rows)
    frame = frame.with_columns(state=_states(rows, reading))
    matched = replace(rows, frame=frame)
    _check_classes(matched, classes)
    _check_images(matched, images.within, skip_missing)

    summary.notes += rows.notes
    summary.missing = frame.filter(pl.col("row").is_null())["image"].n_unique()
    listed = np.zeros(len(images.names), bool)
    listed[frame["row"].drop_nulls().to_numpy()] = True
    frame = frame.filter(pl.col("label") != "").select("line", "row", "cls", "state")
    known = frame.filter(pl.col("state") <= Value.PRESENT)
    summary.note(len(frame) - len(known), "rows that leave the value open")
    summary.drop(known["row"].null_count(), "image missing")
    if summary.dropped and not listed.any():
        raise UserError(f"{rows.source} names no image that is in {images.within}. Check the names in it.")
    known = known.drop_nulls("row")
    shape = len(images.names), len(classes)
    settled = settle([pack(*(known[column].to_numpy() for column in ("row", "cls", "state")))], *shape)
    if settled.first_conflict:
        row, cls = settled.first_conflict
        both = known.filter(row=row, cls=cls).sort("line").unique("state", keep="first", maintain_order=True)
        raise UserError(
            f"{rows.place(both['line'][1])}: {quoted(classes[cls].name)} for {images.names[row]} contradicts "
            f"{rows.place(both['line'][0])}. Keep one of them. Pairs in conflict: {settled.conflicts:,}."
        )
    summary.drop(len(known) - settled.labels.stored, "repeated")
    # Another row may know the value, such as a second opinion.
    unknown = frame.filter(state=Value.UNKNOWN).drop_nulls("row").join(known, on=["row", "cls"], how="anti")
    pairs = settle(
        [pack(unknown["row"].to_numpy(), unknown["cls"].to_numpy(), True)], *shape
    ).labels.positives
    return Stated(settled.labels, pairs, listed)


def _default_for_unlisted(rows: LabelRows, images: ImageNames, stated: Stated, reading: Reading) -> str:
    unlisted = np.flatnonzero(~stated.listed)
    if not reading.exhaustive:
        return "unknown"
    can_list_them = rows.lists_empty_images or bool((rows.frame["label"] == "").any())
    if not len(unlisted) or (not can_list_them and len(unlisted) < _FEW_UNLISTED * len(stated.listed)):
        return "absent"
    raise UserError(
        f"{rows.source} has no labels for {len(unlisted):,} of the {len(stated.listed):,} images in "
        f"{images.within}, such as {images.names[unlisted[0]]}. Pass --unlisted skip if they belong to "
        "another split, --unlisted absent if they show none of the classes, or --unlisted unknown if "
        "nobody has looked at them."
    )


def _states(rows: LabelRows, reading: Reading) -> pl.Expr:
    """Each row's `Value`."""
    spelled = {"1": int(Value.PRESENT)}  # Polars needs an entry, even if there are no rows.
    for value in rows.frame["value"].unique(maintain_order=True):
        if (found := meaning(value, reading)) is not None:
            spelled[value] = int(found)
        elif row := rows.first(pl.col("value") == value):
            remedy = (
                "-1 means unknown in some data sets and absent in others. Pass --minus-one unknown "
                "(0 is then absent) or --minus-one absent (0 is then unknown)."
                if number(value) == -1
                else "Write 1 for present, 0 for absent, or nothing for unknown."
                + " If that column is not a class, pass --ignore-column." * rows.is_wide
            )
            raise UserError(
                f"{rows.place(row['line'])}: {quoted(row['label'])} has the value {quoted(value)}. {remedy}"
            )
    return pl.col("value").replace_strict(spelled, return_dtype=pl.Int8)


def _match_classes(labels: pl.Series, classes: list[Class]) -> pl.DataFrame:
    """`cls` for each `label`: by id, else by name, else by either in another case or without its escape."""
    spellings = pl.DataFrame({"id": text([c.id for c in classes]), "name": text([c.name for c in classes])})
    exact = lookup(*spellings.select(plain(pl.all()))).select(label="key", exact="at")
    folded = lookup(*spellings.select(plain(pl.all()).str.to_lowercase())).select(lower="key", folded="at")
    found = labels.to_frame().with_columns(lower=text(list(map(unescape, labels))).str.to_lowercase())
    found = found.join(exact, on="label", how="left").join(folded, on="lower", how="left")
    return found.select("label", cls=pl.coalesce("exact", "folded"))


def _check_labels_given(rows: LabelRows) -> None:
    if row := rows.first((pl.col("label") == "") & (pl.col("value") != "")):
        raise UserError(f"{rows.place(row['line'])} has a value but no label. Fill it in or remove the row.")


def _check_classes(rows: LabelRows, classes: list[Class]) -> None:
    if row := rows.first(pl.col("cls").is_null() & (pl.col("label") != "")):
        close = get_close_matches(
            row["label"][:MAX_NAME], {word for c in classes for word in (c.id, c.name)}, 1
        )
        guess = f"Did you mean {quoted(close[0])}? " if close else ""
        raise UserError(
            f"{rows.place(row['line'])}: unknown class {quoted(row['label'])}. {guess}"
            "Correct it, or add it with --classes."
        )
    if row := rows.first(
        (pl.col("cls") == AMBIGUOUS) & (pl.col("state") != Value.OPEN) & (pl.col("label") != "")
    ):
        ids = ", ".join(entry.id for entry in classes if entry.name.lower() == row["label"].lower())
        raise UserError(
            f"{rows.place(row['line'])}: several classes are named {quoted(row['label'])}. Use an id: {ids}."
        )


def _check_images(rows: LabelRows, within: str, skip_missing: bool) -> None:
    if row := rows.first(pl.col("image") == ""):
        raise UserError(f"{rows.place(row['line'])} names no image. Fill it in or remove the row.")
    if row := rows.first(pl.col("row") == AMBIGUOUS):
        raise UserError(
            f"{rows.place(row['line'])}: {quoted(row['image'])} fits several images in {within}. "
            "Give its full name."
        )
    if not skip_missing and (row := rows.first(pl.col("row").is_null())):
        count = rows.frame.filter(pl.col("row").is_null())["image"].n_unique()
        raise UserError(
            f"{rows.place(row['line'])}: there is no image {quoted(row['image'])} in {within} "
            f"({count:,} missing in all). Give each name with its subfolders, or pass --skip-missing."
        )
