"""A file from `suggest` or `audit`, read so that it can be written again with only its values changed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import polars as pl

from dist_train.inference.tables import table_writer
from sharding.errors import UserError, quoted
from sharding.importers.lookup import plain, plain_paths, text
from sharding.importers.sheet import Sheet, is_parquet, open_sheet, reading
from sharding.importers.values import Value, meaning, number
from sharding.options import AS_WRITTEN
from sharding.spreadsheet import escape, unescape

MAX_ROWS = 20_000
Pair = tuple[str, str]
"""An image and a label, as the file names them."""


@dataclass(frozen=True)
class CheckFile:
    sheet: Sheet
    lines: list[int]
    rows: list[list[str]]  # each cell as a CSV file must hold it

    @classmethod
    def read(cls, path: Path) -> Self:
        sheet = open_sheet(path, {"image", "label", "value"}.issubset, "the columns image, label and value")
        columns = [str(at) for at in range(len(sheet.header))]
        with reading(path):
            filled = sheet.frame.filter(pl.any_horizontal(pl.col(columns) != ""))
            frame = filled.select("line", pl.col(columns).fill_null("")).head(MAX_ROWS + 1).collect()
        if len(frame) > MAX_ROWS:
            raise UserError(
                f"{path} is past the limit of {MAX_ROWS:,} rows. Split it, or ask for fewer checks."
            )
        names, escaped = {sheet.position("image"), sheet.position("label")}, not is_parquet(path)
        rows = [
            [_csv_cell(cell, at in names, escaped) for at, cell in enumerate(row)]
            for row in frame.drop("line").iter_rows()
        ]
        return cls(sheet, frame["line"].to_list(), rows)

    @property
    def is_audit(self) -> bool:
        return self.sheet.has("probability")

    @property
    def header(self) -> list[str]:
        return [escape(unescape(name)) for name in self.sheet.header]

    def place(self, row: int) -> str:
        return self.sheet.place(self.lines[row])

    def column(self, name: str) -> list[str]:
        """The texts that the cells stand for. All are empty if there is no such column."""
        if not self.sheet.has(name):
            return [""] * len(self.rows)
        at = self.sheet.position(name)
        return [unescape(row[at]).strip() for row in self.rows]

    def pairs(self) -> dict[Pair, list[int]]:
        """The rows of each pair. A row without a label asks nothing."""
        labels = pl.select(plain(pl.lit(text(self.column("label"))))).to_series()
        found: dict[Pair, list[int]] = {}
        for row, (image, label) in enumerate(zip(plain_paths(self.column("image")), labels, strict=True)):
            if label:
                found.setdefault((image, label), []).append(row)
        if not found:
            raise UserError(f"{self.sheet.path} has no checks. Give a file from `suggest` or `audit`.")
        return found

    def answer(self, rows: list[int]) -> bool | None:
        """What the rows of one pair say already."""
        at, said = self.sheet.position("value"), set()
        for row in rows:
            cell = self.rows[row][at].strip()
            if (value := meaning(cell, AS_WRITTEN)) is None:
                raise UserError(f"{self.place(row)} has the value {quoted(cell)}. Write 1, 0 or nothing.")
            if value <= Value.PRESENT:
                said.add(value == Value.PRESENT)
            if len(said) > 1:
                raise UserError(f"{self.place(row)} contradicts an earlier row. Keep one of the values.")
        return said.pop() if said else None

    def write(self, out: Path, answers: Mapping[int, bool]) -> None:
        """The file with `answers` in those rows. Only a Parquet file has the types to be written as one."""
        at = self.sheet.position("value")
        if out.suffix.lower() == ".csv":
            rows = [list(row) for row in self.rows]
            for row, answer in answers.items():
                rows[row][at] = str(int(answer))
            schema = dict.fromkeys(self.header, pl.String)
            if len(schema) < len(self.header):
                raise UserError(f"{self.sheet.path} has two columns of one name. Remove or rename one.")
            frame = pl.DataFrame(rows, schema, orient="row").select(pl.all().replace("", None))
        else:
            frame = pl.read_parquet(self.sheet.path, glob=False)
            values = frame.to_series(at)
            values = values.cast(pl.Int8) if values.dtype == pl.Null else values
            filled = pl.Series([int(answer) for answer in answers.values()]).cast(values.dtype)
            frame.replace_column(at, values.scatter([self.lines[row] - 1 for row in answers], filled))
        with table_writer(out, frame.schema) as append:
            append(frame)


def _csv_cell(cell: str, is_name: bool, escaped: bool) -> str:
    """A negative number stays a number, unless it names an image or a class."""
    if (escaped and cell.startswith("'")) or (not is_name and number(cell) is not None):
        return cell
    return escape(cell)
