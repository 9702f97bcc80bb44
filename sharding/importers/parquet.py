"""Parquet tables, also as Hugging Face writes them: with the images inside, and class numbers for names."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from sharding.errors import UserError, cause, quoted
from sharding.importers.sheet import Sheet, reading
from sharding.importers.tags import LIST_SEPARATOR

_SPLIT = re.compile(r"(.+)-\d{5}-of-\d{5}.*")
_BATCH_IMAGES = 64


@dataclass(frozen=True)
class Parquet:
    sheet: Sheet
    files: list[Path]
    image_columns: list[str]  # those with the images' bytes. In `sheet` they hold a name for each image.
    class_names: dict[int, list[str]]  # by the column's position

    def extract(self, column: str, folder: Path) -> None:
        """Write the image of row n, counted from 1, to `folder/n`. A row without one gets an empty file."""
        from pyarrow import ArrowException
        from pyarrow.parquet import ParquetFile

        line = 0
        for path in self.files:
            try:
                with ParquetFile(path) as file:
                    for batch in file.iter_batches(_BATCH_IMAGES, columns=[column]):
                        for cell in batch.column(0).to_pylist():
                            line += 1
                            image = cell["bytes"] if isinstance(cell, dict) else cell
                            (folder / str(line)).write_bytes(image or b"")
            except OSError as error:
                raise UserError(f"cannot unpack the images of {path} into {folder}: {cause(error)}") from None
            except ArrowException as error:
                raise UserError(f"{path} is not a whole Parquet file: {error}. Fetch it again.") from None


def open_parquet(path: Path) -> Parquet:
    """`path` is a file, or a folder of the files of one table."""
    files = _files(Path(path))
    with reading(path):
        frame = pl.scan_parquet(files, glob=False, hive_partitioning=False)
        schema = frame.collect_schema()
        features = _features(files)
        frame = frame.rename({name: str(at) for at, name in enumerate(schema)}).with_row_index("line", 1)
        columns, image_columns, class_names = [], [], {}
        for at, (name, kind) in enumerate(schema.items()):
            cells = pl.col(str(at))
            if names := _class_names(features.get(name)):
                class_names[at] = names
            fields = kind.to_schema() if isinstance(kind, pl.Struct) else {}
            if "path" in fields and not _has_bytes(frame, cells, fields):  # It only points to files.
                columns.append(cells.struct.field("path").cast(pl.String).alias(str(at)))
            elif kind == pl.Binary or "bytes" in fields:
                cells = cells.struct.field("path") if "path" in fields else pl.lit(None)
                columns.append(_image_names(frame.select("line", path=cells).collect()).alias(str(at)))
                image_columns.append(name)
            else:
                columns.append(_as_text(cells, kind, names).alias(str(at)))
        frame = frame.select("line", *columns)
        frame = frame.collect().lazy() if image_columns else frame
    sheet = Sheet(Path(path), [name.strip() for name in schema], frame, "row")
    return Parquet(sheet, files, image_columns, class_names)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(path.glob("*.parquet"))
    if not files:
        raise UserError(f"{path} is a folder without .parquet files. Give the file of labels.")
    splits = sorted({found[1] if (found := _SPLIT.fullmatch(file.stem)) else file.stem for file in files})
    if len({re.sub(r"[\d_-]+", "", split) for split in splits} & {"train", "test", "val", "validation"}) > 1:
        raise UserError(
            f"{path} holds the splits {quoted(splits)}. Give one file, or a folder with one split."
        )
    return files


def _features(files: list[Path]) -> dict[str, Any]:
    """Hugging Face's description of the columns."""
    found = []
    for file in files:
        try:
            found.append(dict(json.loads(pl.read_parquet_metadata(file)["huggingface"])["info"]["features"]))
        except (KeyError, ValueError, TypeError, RecursionError):
            found.append({})
        if found[-1] != found[0]:
            raise UserError(f"{files[0]} and {file} name their classes differently. Shard each, then merge.")
    return found[0]


def _class_names(feature: Any) -> list[str] | None:
    """Of a ClassLabel, or of a list of them in any of the ways in which that has been written."""
    if isinstance(feature, list) and feature:
        feature = feature[0]
    if isinstance(feature, dict) and isinstance(feature.get("feature"), dict):
        feature = feature["feature"]
    names = feature.get("names") if isinstance(feature, dict) else None
    return list(map(str, names)) if isinstance(names, list) else None


def _has_bytes(frame: pl.LazyFrame, cells: pl.Expr, fields: Container[str]) -> bool:
    first = frame.head(_BATCH_IMAGES)
    return (
        "bytes" in fields and first.select(cells.struct.field("bytes").is_not_null().any()).collect().item()
    )


def _as_text(cells: pl.Expr, kind: pl.DataType, names: list[str] | None) -> pl.Expr:
    if isinstance(kind, pl.List | pl.Array) and not kind.inner.is_nested() and kind.inner != pl.Binary:
        items = cells.cast(pl.List(kind.inner)).list.eval(_named(pl.element(), names))
        return LIST_SEPARATOR + items.list.join(LIST_SEPARATOR) + LIST_SEPARATOR
    return pl.lit(None, pl.String) if kind.is_nested() or kind == pl.Duration else _named(cells, names)


def _named(cells: pl.Expr, names: list[str] | None) -> pl.Expr:
    """The number -1 is how a test split hides its labels."""
    text = cells.cast(pl.String)
    return text.replace({"-1": ""} | {str(at): name for at, name in enumerate(names)}) if names else text


def _image_names(rows: pl.DataFrame) -> pl.Expr:
    """The stored paths, behind the row's number where they are missing or repeat."""
    paths = [posixpath.basename(str(path or "")) for path in rows["path"]]
    counts = Counter(paths)
    names = [
        path if path and counts[path] == 1 else f"{line}/{path}".rstrip("/")
        for line, path in zip(rows["line"], paths, strict=True)
    ]
    return pl.lit(pl.Series(names, dtype=pl.String))
