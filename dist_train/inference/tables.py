"""Files of results, which appear whole or not at all, and never replace another file unasked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from sharding import spreadsheet
from sharding.atomic import atomic
from sharding.errors import UserError

SUFFIXES = (".csv", ".parquet")


def check_output(path: Path, overwrite: bool, suffixes: tuple[str, ...] = SUFFIXES) -> None:
    """Call it before the work, so that a mistake costs no time."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UserError(f"Cannot write to {path}. Give a file name that ends in {' or '.join(suffixes)}.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists already. Choose another name, or pass --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)


def text_column(path: Path, texts: list[str]) -> pl.Series:
    """Users' texts as the table at `path` must hold them: in a CSV, safe to open in a spreadsheet."""
    texts = [
        text.encode(errors="backslashreplace").decode() for text in texts
    ]  # File names may be any bytes.
    return pl.Series(list(map(spreadsheet.escape, texts)) if _is_csv(path) else texts, dtype=pl.String)


@contextmanager
def table_writer(path: Path, schema: pl.Schema) -> Iterator[Callable[[pl.DataFrame], object]]:
    """Yield a function that appends rows, whose texts have been through `text_column`."""
    empty = pl.DataFrame(schema=schema)
    with atomic(path) as scratch, scratch.open("wb") as file:
        if _is_csv(path):
            empty.write_csv(file)
            yield lambda rows: rows.write_csv(file, include_header=False)
        else:
            from pyarrow.parquet import ParquetWriter

            with ParquetWriter(file, empty.to_arrow().schema, compression="zstd") as parquet:
                yield lambda rows: parquet.write_table(rows.to_arrow())


def write_table(path: Path, rows: pl.DataFrame) -> None:
    texts = [name for name, kind in rows.schema.items() if kind == pl.String]
    with table_writer(path, rows.schema) as append:
        append(rows.with_columns(**{name: text_column(path, rows[name].to_list()) for name in texts}))


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"
