"""Tables as people save them, as lazy Polars frames that know their line numbers."""

import csv
import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median_low

import polars as pl

from sharding.errors import UserError, cause, quoted

SEPARATORS = ",;\t"
_HEAD_LINES = 50  # how far down a header may stand
_MAX_CELL = 1 << 24  # characters, in a header line too
_CHUNK_CELLS = 1 << 20
_PARQUET_MAGIC = b"PAR1"
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    frame: pl.LazyFrame  # "line", and a column of text for each header cell, named by its position
    unit: str = "line"

    def has(self, name: str) -> bool:
        return name.casefold() in _folded(self.header)

    def position(self, name: str) -> int:
        places = [at for at, cell in enumerate(_folded(self.header)) if cell == name.casefold()]
        if len(places) > 1:
            raise UserError(f"{self.path} has more than one column named {name}. Remove or rename one.")
        if not places:
            raise UserError(
                f"{self.path} has no column {quoted(name)}. Its columns are {quoted(self.header)}."
            )
        return places[0]

    def column(self, name: str) -> pl.Expr:
        return self.column_at(self.position(name))

    @staticmethod
    def column_at(position: int) -> pl.Expr:
        """Trimmed text, with "" for an empty cell."""
        return trimmed(pl.col(str(position)))

    def place(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line}"


def trimmed(cells: pl.Expr) -> pl.Expr:
    return cells.str.strip_chars().fill_null("")


def is_parquet(path: Path) -> bool:
    if Path(path).is_dir() or Path(path).suffix.lower() in (".parquet", ".pq"):
        return True
    with reading(path), Path(path).open("rb") as file:
        return file.read(5) == _PARQUET_MAGIC + b"\x15"


def open_sheet(
    path: Path, is_header: Callable[[set[str]], bool], expected: str, published: bool = False
) -> Sheet:
    """Open the table whose header, in lower case, passes `is_header`. `expected` describes such a header.

    A `published` file was written by a program, so it is streamed without a search for slips of the hand.
    """
    if is_parquet(path):
        from sharding.importers.parquet import open_parquet

        sheet = open_parquet(path).sheet
        if is_header(set(_folded(sheet.header))):
            return sheet
        raise UserError(f"{path} has the columns {quoted(sheet.header)}. It needs {expected}.")
    lines = _head(path)
    fitting = [found for found in _candidates(lines) if is_header(set(_folded(found.cells)))]
    # A title can look like a header, but is narrower than the real one.
    return _open_text(Path(path), lines, max(fitting, key=_Header.filled, default=None), expected, published)


def open_csv(path: Path, familiar: Callable[[str], bool]) -> Sheet:
    """Open a table whose header may be anything. `familiar` names help to tell it from a title."""
    lines = _head(path)
    candidates = [found for found in _candidates(lines) if any(found.cells[1:])]

    def likelihood(found: _Header) -> tuple[bool, int, int]:
        """The header is the first line as wide as most below it, split at the mark that most lines have."""
        below = [
            other for other in candidates if other.separator == found.separator and other.line > found.line
        ]
        # A title is narrower than the rows, or than the line with familiar names right below it.
        widths = [other.span() for other in below[:1] if any(map(familiar, other.cells))]
        is_title = below and found.span() < max([median_low(other.span() for other in below), *widths])
        return not is_title or sum(map(familiar, found.cells)) > 1, len(below), found.filled()

    best = max(candidates, key=likelihood, default=None)
    return _open_text(
        Path(path), lines, best, "a header, with a column of images and at least one more", False
    )


def csv_rows(
    path: Path, lines: Iterable[str], separator: str, above: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Each row with its first line's number, of which `above` come before `lines`."""
    csv.field_size_limit(_MAX_CELL)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line, width = above + 1, 2
    try:
        for cells in reader:
            width = max(width, len(cells))
            if above + reader.line_num > line and any(_holds_rows(cell, separator, width) for cell in cells):
                raise UserError(
                    f"{path}, line {line}: a quote opens here and takes in the rows down to line "
                    f'{above + reader.line_num}. Close or remove it; a lone quote is written """".'
                )
            yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        problem = f"a cell is past the limit of {_MAX_CELL:,} characters, or " * ("limit" in str(error))
        raise UserError(
            f"{path}, line {line}: {problem}a quote opens here and is not closed at the end of its cell. "
            "Close or remove it."
        ) from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name `path`, and the cause, in whatever goes wrong while it is read."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {path}: {cause(error)}") from None
    except (UnicodeDecodeError, pl.exceptions.PolarsError) as error:
        reason = str(error).partition("\n")[0][:120]
        if isinstance(error, UnicodeDecodeError) or "utf-8" in reason.lower():
            raise UserError(f"cannot read {path}: it is not UTF-8 text. Save it as UTF-8.") from None
        raise UserError(f"cannot read {path}: {reason}. Check that the file is whole.") from None


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    cells: list[str]

    def filled(self) -> int:
        return sum(map(bool, self.cells))

    def span(self) -> int:
        """The cells up to the last that is filled."""
        return next((len(self.cells) - at for at, cell in enumerate(reversed(self.cells)) if cell), 0)


def _head(path: Path) -> list[str]:
    with reading(path):
        with Path(path).open("rb") as raw:
            if raw.read(4).startswith(_WORKBOOK_MAGIC):
                raise UserError(f"{path} is a workbook or an archive, not text. Save or unpack it as CSV.")
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            lines = list(islice(iter(lambda: file.readline(_MAX_CELL), ""), _HEAD_LINES))
    if any(len(line) == _MAX_CELL for line in lines):
        raise UserError(f"{path} has a line past the limit of {_MAX_CELL:,} characters. Use Parquet for it.")
    if Path(path).suffix.lower() in (".json", ".xml"):
        raise UserError(
            f"{path} is not a table. `softexposure shard --help` lists importers of JSON and XML."
        )
    return lines


def _candidates(lines: list[str]) -> Iterator[_Header]:
    csv.field_size_limit(_MAX_CELL)
    for number, line in enumerate(lines, 1):
        for separator in SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            yield _Header(number, separator, [cell.strip() for cell in cells])


def _open_text(path: Path, lines: list[str], header: _Header | None, expected: str, published: bool) -> Sheet:
    if not header:
        first = next((line.strip()[:60] for line in lines if line.strip()), "")
        raise UserError(f"{path} starts with {first!r} and has no header that fits. It needs {expected}.")
    with reading(path):
        # Polars is far faster, but misreads a stray quote and cannot tell on which line a row began.
        if published or not _has_quotes(path):
            frame = _scanned(path, header, "\r" if lines[header.line - 1].endswith("\r") else "\n")
        else:
            frame = pl.concat(_parsed(path, header)).lazy()
        sheet = Sheet(path, header.cells, frame)
        extra = frame.filter(sheet.column_at(len(header.cells)) != "").select("line").head(1)
        if not published and len(found := extra.collect()):
            raise UserError(
                f"{sheet.place(found.item())} has more cells than the header. "
                "Put quotes around a name or a list that holds the separator."
            )
    return sheet


def _has_quotes(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(b'"') >= 0


def _schema(header: _Header) -> dict[str, type[pl.String]]:
    """One column more than the header has, to tell a cell too many from a separator at the line's end."""
    return {str(at): pl.String for at in range(len(header.cells) + 1)}


def _scanned(path: Path, header: _Header, line_end: str) -> pl.LazyFrame:
    frame = pl.scan_csv(
        path,
        has_header=False,
        separator=header.separator,
        eol_char=line_end,
        skip_lines=header.line,
        schema=_schema(header),
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        raise_if_empty=False,
        glob=False,
    )
    return frame.with_row_index("line", header.line + 1)


def _parsed(path: Path, header: _Header) -> Iterator[pl.DataFrame]:
    schema, width = pl.Schema({"line": pl.UInt32} | _schema(header)), len(header.cells)
    yield pl.DataFrame(schema=schema)
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv_rows(path, islice(file, header.line, None), header.separator, header.line)
        even = (
            (line, *cells[:width], *[""] * (width - len(cells)), "".join(cells[width:]))
            for line, cells in rows
        )
        while chunk := list(islice(even, max(_CHUNK_CELLS // width, 256))):
            yield pl.DataFrame(list(zip(*chunk, strict=True)), schema, orient="col")


def _holds_rows(cell: str, separator: str, width: int) -> bool:
    """Whether a cell of several lines is rows between two stray quotes, such as ditto marks, and no note."""
    later = cell.splitlines()[1:]
    return bool(later) and (
        cell.endswith(separator) or any(line.count(separator) >= width - 1 for line in later)
    )


def _folded(cells: list[str]) -> list[str]:
    return [cell.casefold() for cell in cells]
