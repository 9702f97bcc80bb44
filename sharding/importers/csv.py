"""Images and a table of their labels. The images lie in a folder, or inside a Parquet table."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from sharding.errors import UserError, quoted
from sharding.importers.annotated import annotations, shard_rows
from sharding.importers.image_names import ImageNames
from sharding.importers.label_file import LabelRows
from sharding.importers.label_table import read_rows
from sharding.importers.parquet import Parquet, open_parquet
from sharding.importers.sheet import is_parquet
from sharding.options import AS_WRITTEN, DEFAULTS, Options, Reading
from sharding.output import claim
from sharding.summary import Summary
from sharding.writer import write_annotated


def shard_csv(
    images: Path | None,
    labels: Path | None,
    out: str | Path,
    classes: Path | None = None,
    exhaustive: bool = False,
    reading: Reading = AS_WRITTEN,
    options: Options = DEFAULTS,
) -> Summary:
    """Every image under `images` is a sample. A pair with no row is unknown, or absent if `exhaustive`."""
    reading = replace(reading, exhaustive=exhaustive or reading.exhaustive)
    source = open_parquet(labels) if labels and is_parquet(labels) else labels
    if isinstance(source, Parquet) and source.image_columns:
        return _shard_embedded(source, out, classes, reading, options)
    if not images:
        raise UserError("--images is missing. Only a Parquet table that holds its images needs none.")
    if source is not None:
        return shard_rows(images, partial(read_rows, source, reading=reading), out, classes, reading, options)
    if not classes or reading != AS_WRITTEN:
        raise UserError(
            "--labels is missing. For images without any labels, give just --images and --classes."
        )
    return shard_rows(images, lambda *_: LabelRows.of("", [], str), out, classes, reading, options)


def _shard_embedded(
    table: Parquet, out: str | Path, classes: Path | None, reading: Reading, options: Options
) -> Summary:
    sheet = table.sheet
    wanted = reading.image_column or ("image" if "image" in table.image_columns else None)
    columns = [
        name for name in table.image_columns if wanted is None or name.strip().casefold() == wanted.casefold()
    ]
    if len(columns) != 1:
        raise UserError(
            f"{sheet.path} has images in {quoted(table.image_columns)}. Pick one with --image-column."
        )
    column, *_ = columns
    others = tuple(name.strip() for name in table.image_columns if name != column)
    reading = replace(reading, image_column=column.strip(), ignore_columns=(*reading.ignore_columns, *others))
    with claim(out) as folder, TemporaryDirectory(prefix="softexposure-") as scratch:
        lines = dict(sheet.frame.select(sheet.column(column.strip()), "line").collect().rows())
        images = ImageNames(list(lines), str(sheet.path))
        found = annotations(images, partial(read_rows, table, reading=reading), classes, reading, options)
        found.files = [str(lines[name]) for name in found.names]
        table.extract(column, Path(scratch))
        return write_annotated(folder, Path(scratch), found, options)
