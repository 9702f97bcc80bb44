"""A user's table of labels in any layout, read as rows of image, label and value."""

from collections import Counter
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path

import polars as pl

from sharding.classes import Class
from sharding.errors import UserError, quoted
from sharding.importers.image_names import ImageNames
from sharding.importers.label_file import LabelRows, class_test
from sharding.importers.layout import Layout, find_layout, is_familiar, is_plural
from sharding.importers.lookup import plain, plain_path, text
from sharding.importers.parquet import Parquet, open_parquet
from sharding.importers.sheet import Sheet, is_parquet, open_csv, trimmed
from sharding.importers.sheet import reading as reading_file
from sharding.importers.tags import Hints, is_vector, split_tags
from sharding.importers.values import BLANKS
from sharding.options import Reading


def read_rows(
    source: Path | Parquet, images: ImageNames, classes: list[Class] | None, reading: Reading
) -> LabelRows:
    if not isinstance(source, Parquet) and is_parquet(source):
        source = open_parquet(source)
    sheet = source.sheet if isinstance(source, Parquet) else open_csv(source, is_familiar)
    is_class = class_test(classes) if classes else None
    with reading_file(sheet.path):
        layout = find_layout(sheet, images, reading, is_class)
        image, columns = plain_path(sheet.column_at(layout.image)), None
        # Hugging Face's names, which stand for its numbers, are whole and in order.
        stored = source.class_names if isinstance(source, Parquet) else {}
        own = [
            Class(name, name) for name in dict.fromkeys(n for at in layout.labels for n in stored.get(at, ()))
        ]
        if layout.classes:
            columns = _class_columns(sheet, layout, classes)
            rows = _unpivoted(sheet, image, columns, keep_blanks=bool(reading.blank))
            own = [Class(name, name) for name in columns.values()]
        else:
            value = pl.lit("1") if layout.value is None else sheet.column_at(layout.value)
            rows = pl.concat(
                sheet.frame.select("line", image=image, label=plain(sheet.column_at(at)), value=value)
                for at in layout.labels
            )
            if layout.value is None or reading.tag_separator:
                listed = classes or own
                rows = _split(
                    sheet, layout, rows.collect(), listed, class_test(listed) if listed else None, reading
                )
        frame = rows.filter(pl.any_horizontal(pl.exclude("line") != "")).collect(engine="streaming")
    used = {layout.image, layout.value, *layout.labels, *layout.classes}
    ignored = [name for at, name in enumerate(sheet.header) if name and at not in used]
    notes = [f"columns ignored: {quoted(ignored)[1:-1]}"] if ignored else []
    return LabelRows(
        str(sheet.path),
        frame,
        sheet.place,
        own or None,
        notes,
        bool(layout.classes),
        [sheet.header[at] for at in layout.unlisted],
    )


def _class_columns(sheet: Sheet, layout: Layout, classes: list[Class] | None) -> dict[str, str]:
    header = pl.select(plain(pl.lit(text(sheet.header)))).to_series().to_list()
    columns = {str(at): header[at] for at in layout.classes}
    name, count = Counter(columns.values()).most_common(1)[0]
    if count > 1:
        raise UserError(f"{sheet.path} has more than one column named {name}. Remove or rename one.")
    # Passed over, a misspelt column would leave its class without labels, or absent everywhere.
    present = {name.lower() for name in columns.values()}
    others = [name for at, name in enumerate(header) if str(at) not in columns and at != layout.image][:100]
    for entry in [c for c in classes or () if not {c.id.lower(), c.name.lower()} & present][:100]:
        if close := get_close_matches(entry.name, others, 1, 0.8):
            raise UserError(
                f"{sheet.path} has no column for the class {quoted(entry.name)}, but one named "
                f"{quoted(close[0])}. Spell them alike, or remove that column."
            )
    return columns


def _unpivoted(sheet: Sheet, image: pl.Expr, columns: dict[str, str], keep_blanks: bool) -> pl.LazyFrame:
    cells = sheet.frame.select("line", *columns, image=image).filter(pl.col("image") != "")
    stray = sheet.frame.select("line", *columns, image=image).filter(pl.col("image") == "")
    parts = []
    for part, blanks in (cells, keep_blanks), (stray, False):  # An empty row has no blanks to give a meaning.
        long = part.unpivot(index=["line", "image"], variable_name="label").with_columns(
            value=trimmed(pl.col("value"))
        )
        long = long if blanks else long.filter(~pl.col("value").is_in(BLANKS))
        parts.append(long.with_columns(pl.col("label").replace_strict(columns, return_dtype=pl.String)))
    # An image whose cells are all blank must exist all the same.
    return pl.concat([*parts, sheet.frame.select("line", image=image, label=pl.lit(""), value=pl.lit(""))])


def _split(
    sheet: Sheet,
    layout: Layout,
    rows: pl.DataFrame,
    classes: list[Class],
    is_class: Callable[[str], bool] | None,
    reading: Reading,
) -> pl.LazyFrame:
    """A row for each tag. An image without tags keeps one row, with no label."""
    if reading.blank and layout.value is None:
        raise UserError(
            f"{sheet.path} lists only what is present, so --blank has no cells to give a meaning. "
            "If all else is absent, pass --exhaustive."
        )
    cells = [
        cell for cell in rows["label"].unique().sort() if cell not in BLANKS or (is_class and is_class(cell))
    ]
    pairs = rows.filter(pl.col("label") != "").select("image", "label").unique()
    plural = is_plural(sheet.header[layout.labels[0]])
    hints = Hints(str(sheet.path), is_class, plural, pairs["image"].n_unique() < len(pairs))
    tags = split_tags(cells, reading.tag_separator, hints)
    parts: list[tuple[str, str, str | None]]
    if any(map(is_vector, tags.values())) and len({len(own) for own in tags.values()}) == 1:
        if (length := len(tags[cells[0]])) != len(classes):
            raise UserError(
                f"{sheet.path}: {quoted(tags[cells[0]])} has a value for each of {length:,} classes. "
                "List just those, in their order, with --classes."
            )
        parts = [(cell, c.id, v) for cell, own in tags.items() for c, v in zip(classes, own, strict=True)]
    else:
        parts = [(cell, tag, None) for cell, own in tags.items() for tag in own]
    table = pl.DataFrame(parts, dict.fromkeys(["label", "tag", "own"], pl.String), orient="row")
    value = pl.when(pl.col("tag").is_null()).then(pl.lit("")).otherwise(pl.coalesce("own", "value"))
    joined = rows.lazy().join(table.lazy(), on="label", how="left", maintain_order="left")
    return joined.select("line", "image", label=plain(pl.col("tag").fill_null("")), value=value)
