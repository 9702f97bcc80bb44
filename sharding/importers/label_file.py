"""A user's labels, long (image, label, value) or wide (a column a class), checked and made a label table."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import polars as pl

from sharding.classes import Class
from sharding.errors import UserError
from sharding.importers.lookup import (
    AMBIGUOUS,
    look_alikes,
    lookup,
    plain,
    plain_path,
    plain_paths,
    text,
    without_suffix,
)
from sharding.importers.sheet import Sheet, open_sheet, reading
from sharding.labels import LabelTable
from sharding.options import MinusOne
from sharding.pairs import pack, settle
from sharding.summary import Summary

_LONG = {"image", "label", "value"}
_EXPECTED = "the columns image, label and value, or image and then a column a class"
_BLANKS = ["", "NaN", "nan", "NA"]  # as Parquet floats, NumPy and R write a missing value
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@dataclass(frozen=True)
class LabelRows:
    """Statements as text, wherever they came from."""

    source: str
    frame: pl.DataFrame  # line, image, label, value
    place: Callable[[int], str]  # names a line for the user
    columns: list[str] | None = None  # the classes of a wide table

    def first(self, condition: pl.Expr) -> dict[str, Any] | None:
        found = self.frame.filter(condition).sort("line").head(1)
        return found.row(0, named=True) if len(found) else None


def read_rows(path: Path) -> LabelRows:
    sheet = open_sheet(path, _is_header, _EXPECTED)
    image, columns = plain_path(sheet.column("image")), None
    with reading(path):
        sheet.check_width()
        if sheet.has("label"):
            rows = sheet.frame.select(
                "line", image=image, label=plain(sheet.column("label")), value=sheet.column("value")
            )
        else:
            rows, columns = _unpivot(sheet, image)
        frame = rows.filter(pl.any_horizontal(pl.exclude("line") != "")).collect(engine="streaming")
    return LabelRows(str(path), frame, sheet.place, columns)


def classes_in(rows: LabelRows) -> list[Class]:
    """The classes that the rows name, for when there is no list of them."""
    ids = rows.columns or rows.frame["label"].filter(rows.frame["label"] != "").unique().sort().to_list()
    if not ids:
        raise UserError(f"{rows.source} has no labels. Add some, or list the classes with --classes.")
    if alike := look_alikes(ids):
        raise UserError(
            f"{rows.source} has both {alike[0]!r} and {alike[1]!r}. Spell them alike, "
            "or list both with --classes if they are two classes."
        )
    return [Class(label, label) for label in ids]


def tabulate(
    rows: LabelRows,
    names: list[str],
    classes: list[Class],
    summary: Summary,
    within: str,
    exhaustive: bool = False,
    minus_one: MinusOne | None = None,
    skip_missing: bool = False,
) -> LabelTable:
    """The table whose row i is the image `names[i]`. `within` tells the user where the images are."""
    if exhaustive and minus_one:
        raise UserError("--minus-one reads some values as unknown, but --exhaustive allows none. Drop one.")
    paths = plain_paths(names)
    images = lookup(paths, without_suffix(paths)).rename({"key": "image", "at": "row"})
    frame = rows.frame.join(images, on="image", how="left")
    frame = frame.join(_match_classes(frame["label"].unique(), classes), on="label", how="left")
    _check_labels_given(rows)
    frame = frame.with_columns(present=_presence(rows, minus_one))
    matched = LabelRows(rows.source, frame, rows.place)
    _check_classes(matched, classes)
    _check_images(matched, within, skip_missing)

    summary.missing = frame.filter(pl.col("row").is_null())["image"].n_unique()
    known = frame.filter(pl.col("present").is_not_null())
    summary.note(len(frame.filter(pl.col("label") != "")) - len(known), "rows that leave the value open")
    summary.drop(known["row"].null_count(), "image missing")
    known = known.drop_nulls("row")
    if summary.dropped and not len(known):
        raise UserError(f"{rows.source} names no image that is in {within}. Check the names in it.")
    statements = pack(*(known[column].to_numpy() for column in ("row", "cls", "present")))
    settled = settle([statements], len(names), len(classes), exhaustive)
    if settled.first_conflict:
        row, cls = settled.first_conflict
        both = (
            known.filter(row=row, cls=cls).sort("line").unique("present", keep="first", maintain_order=True)
        )
        raise UserError(
            f"{rows.place(both['line'][1])}: {both['label'][1]!r} for {names[row]} contradicts "
            f"{rows.place(both['line'][0])}. Keep one of them. Pairs in conflict: {settled.conflicts:,}."
        )
    return settled.labels


def _is_header(cells: set[str]) -> bool:
    # With only one of label and value, it is a long table that lacks a column and not a wide one.
    return cells >= _LONG or (cells & _LONG == {"image"} and len(cells - {""}) > 1)


def _unpivot(sheet: Sheet, image: pl.Expr) -> tuple[pl.LazyFrame, list[str]]:
    header = pl.select(plain(pl.lit(text(sheet.header)))).to_series().to_list()
    columns = {str(at): name for at, name in enumerate(header) if name and name.casefold() != "image"}
    if len(set(columns.values())) < len(columns):
        twice = next(name for name in columns.values() if header.count(name) > 1)
        raise UserError(f"{sheet.path} has more than one column named {twice}. Remove or rename one.")
    cells = sheet.frame.select("line", *(sheet.column_at(int(at)) for at in columns), image=image)
    long = cells.unpivot(index=["line", "image"], variable_name="label")
    long = long.filter(~pl.col("value").is_in(_BLANKS))
    long = long.with_columns(pl.col("label").replace_strict(columns, return_dtype=pl.String))
    # An image whose cells are all blank must exist all the same.
    listed = sheet.frame.select("line", image=image, label=pl.lit(""), value=pl.lit(""))
    return pl.concat([long, listed]), list(columns.values())


def _presence(rows: LabelRows, minus_one: MinusOne | None) -> pl.Expr:
    """True, false, or null for unknown."""
    meanings: dict[float | None, bool | None] = {1: True, 0: False}
    if minus_one:
        meanings = {1: True, 0: None, -1: False} if minus_one == "absent" else meanings | {-1: None}
    spelled: dict[str, bool | None] = dict.fromkeys(_BLANKS)
    for value in rows.frame["value"].unique(maintain_order=True):
        number = _number(value)
        if number in meanings:
            spelled[value] = meanings[number]
        elif value not in spelled and (row := rows.first(pl.col("value") == value)):
            remedy = (
                "-1 means unknown in some data sets and absent in others. Pass --minus-one unknown "
                "(0 is then absent) or --minus-one absent (0 is then unknown)."
                if number == -1
                else "Write 1 for present, 0 for absent, or nothing for unknown."
            )
            remedy += " Remove any column that is not a class." * bool(rows.columns and number is None)
            raise UserError(f"{rows.place(row['line'])}: {row['label']!r} has the value {value!r}. {remedy}")
    return pl.col("value").replace_strict(spelled, return_dtype=pl.Boolean)


def _number(value: str) -> float | None:
    try:
        return float(value.replace(",", "."))
    except ValueError:
        return _WORDS.get(value.casefold())


def _match_classes(labels: pl.Series, classes: list[Class]) -> pl.DataFrame:
    """`cls` for each `label`: by id, else by name, else by either in another case."""
    spellings = pl.DataFrame({"id": text([c.id for c in classes]), "name": text([c.name for c in classes])})
    exact = lookup(*spellings.select(plain(pl.all()))).select(label="key", exact="at")
    folded = lookup(*spellings.select(plain(pl.all()).str.to_lowercase())).select(lower="key", folded="at")
    found = labels.to_frame().with_columns(lower=pl.col("label").str.to_lowercase())
    found = found.join(exact, on="label", how="left").join(folded, on="lower", how="left")
    return found.select("label", cls=pl.coalesce("exact", "folded"))


def _check_labels_given(rows: LabelRows) -> None:
    if row := rows.first((pl.col("label") == "") & (pl.col("value") != "")):
        raise UserError(f"{rows.place(row['line'])} has a value but no label. Fill it in or remove the row.")


def _check_classes(rows: LabelRows, classes: list[Class]) -> None:
    if row := rows.first(pl.col("cls").is_null() & (pl.col("label") != "")):
        close = get_close_matches(row["label"], {word for c in classes for word in (c.id, c.name)}, 1)
        guess = f"Did you mean {close[0]!r}? " if close else ""
        raise UserError(
            f"{rows.place(row['line'])}: unknown class {row['label']!r}. {guess}"
            "Correct it, or add it with --classes."
        )
    if row := rows.first((pl.col("cls") == AMBIGUOUS) & pl.col("present").is_not_null()):
        ids = ", ".join(entry.id for entry in classes if entry.name.lower() == row["label"].lower())
        raise UserError(
            f"{rows.place(row['line'])}: several classes are named {row['label']!r}. Use an id: {ids}."
        )


def _check_images(rows: LabelRows, within: str, skip_missing: bool) -> None:
    if row := rows.first(pl.col("image") == ""):
        raise UserError(f"{rows.place(row['line'])} names no image. Fill it in or remove the row.")
    if row := rows.first(pl.col("row") == AMBIGUOUS):
        raise UserError(
            f"{rows.place(row['line'])}: {row['image']!r} fits several images in {within}. "
            "Give its full name."
        )
    if not skip_missing and (row := rows.first(pl.col("row").is_null())):
        count = rows.frame.filter(pl.col("row").is_null())["image"].n_unique()
        raise UserError(
            f"{rows.place(row['line'])}: there is no image {row['image']!r} in {within} "
            f"({count:,} missing in all). Give each name with its subfolders, or pass --skip-missing."
        )
