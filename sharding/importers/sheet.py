"""Tables as people save them, in CSV or Parquet, as lazy Polars frames that know their line numbers."""

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import polars as pl

from sharding.errors import UserError

SEPARATORS = ",;\t"
_HEAD_LINES = 50  # how far down a header may stand
_MAX_LINE = 1 << 22


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    frame: pl.LazyFrame  # "line", and a column for each header cell, named by its position
    unit: str = "line"

    def has(self, name: str) -> bool:
        return name.casefold() in _folded(self.header)

    def column(self, name: str) -> pl.Expr:
        places = [at for at, cell in enumerate(_folded(self.header)) if cell == name.casefold()]
        if len(places) > 1:
            raise UserError(f"{self.path} has more than one column named {name}. Remove or rename one.")
        return self.column_at(places[0])

    @staticmethod
    def column_at(position: int) -> pl.Expr:
        """Trimmed text, with "" for an empty cell."""
        return pl.col(str(position)).cast(pl.String).str.strip_chars().fill_null("")

    def place(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line}"

    def check_width(self) -> None:
        extra = self.frame.filter(self.column_at(len(self.header)) != "").select("line").head(1).collect()
        if len(extra):
            raise UserError(
                f"{self.place(extra.item())} has more cells than the header. "
                "Put quotes around a name that holds the separator."
            )


def is_parquet(path: Path) -> bool:
    return Path(path).suffix.lower() in (".parquet", ".pq")


def open_sheet(path: Path, is_header: Callable[[set[str]], bool], expected: str) -> Sheet:
    """Open the table whose header, in lower case, passes `is_header`. `expected` describes such a header."""
    path = Path(path)
    with reading(path):
        if is_parquet(path):
            sheet = _open_parquet(path)
            if is_header(set(_folded(sheet.header))):
                return sheet
            raise UserError(f"{path} has the columns {', '.join(sheet.header[:10])}. It needs {expected}.")
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(islice(iter(lambda: file.readline(_MAX_LINE), ""), _HEAD_LINES))
        # A title can look like a header, but is narrower than the real one.
        candidates = [
            (sum(map(bool, cells)), -number, separator, cells)
            for number, line in enumerate(lines, 1)
            for separator in SEPARATORS
            if is_header(set(_folded(cells := _split(line, separator))))
        ]
    if not candidates:
        first = next((line.strip()[:60] for line in lines if line.strip()), "")
        raise UserError(f"{path} starts with {first!r} and has no header that fits. It needs {expected}.")
    _, number, separator, header = max(candidates)
    frame = pl.scan_csv(
        path,
        has_header=False,
        separator=separator,
        eol_char="\r" if lines[-number - 1].endswith("\r") else "\n",
        skip_lines=-number,
        # One more than the header has, to tell a cell too many from a separator at the line's end.
        schema={str(at): pl.String for at in range(len(header) + 1)},
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        raise_if_empty=False,
        glob=False,
    )
    return Sheet(path, header, frame.with_row_index("line", 1 - number))


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name `path` in whatever goes wrong while it is read."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}. Check the path.") from None
    except (UnicodeDecodeError, csv.Error, pl.exceptions.PolarsError) as error:
        reason = str(error).splitlines()[0][:120]
        raise UserError(
            f"cannot read {path}: {reason}. Text must be saved as UTF-8, with every quote closed."
        ) from None


def _open_parquet(path: Path) -> Sheet:
    frame = pl.scan_parquet(path, glob=False)
    header = frame.collect_schema().names()
    frame = frame.select(pl.nth(at).alias(str(at)) for at in range(len(header)))
    frame = frame.with_columns(pl.lit(None, pl.String).alias(str(len(header))))
    return Sheet(path, [cell.strip() for cell in header], frame.with_row_index("line", 1), "row")


def _folded(cells: list[str]) -> list[str]:
    return [cell.casefold() for cell in cells]
