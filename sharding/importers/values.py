"""How tables spell present, absent and unknown."""

from enum import IntEnum

import polars as pl

from sharding.options import Reading

BLANKS = ["", "NaN", "nan", "NA"]  # as Parquet floats, NumPy and R write a missing value
_WORDS = {
    "true": 1.0,
    "yes": 1.0,
    "y": 1.0,
    "present": 1.0,
    "positive": 1.0,
    "false": 0.0,
    "no": 0.0,
    "n": 0.0,
    "absent": 0.0,
    "negative": 0.0,
}
_UNKNOWN = ("unknown", "?")


class Value(IntEnum):
    ABSENT = 0
    PRESENT = 1
    UNKNOWN = 2  # said to be so, whatever else is assumed or stored
    OPEN = 3  # nothing is said


def meaning(cell: str, reading: Reading) -> Value | None:
    """None if it has none."""
    if cell in BLANKS:
        return {"absent": Value.ABSENT, "unknown": Value.UNKNOWN, None: Value.OPEN}[reading.blank]
    if cell.casefold() in _UNKNOWN:
        return Value.UNKNOWN
    # Only where silence means absent must these be set apart from it. To `relabel` they say nothing.
    unknown = Value.UNKNOWN if reading.exhaustive else Value.OPEN
    meanings: dict[float | None, Value] = {1: Value.PRESENT, 0: Value.ABSENT}
    if reading.minus_one:
        meanings |= {0: unknown, -1: Value.ABSENT} if reading.minus_one == "absent" else {-1: unknown}
    return meanings.get(number(cell))


def number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return _WORDS.get(cell.casefold())


def is_value(cells: pl.Expr) -> pl.Expr:
    """Whether each cell has a meaning under some flags."""
    numbers = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return numbers.is_in([1.0, 0.0, -1.0]).fill_null(False) | cells.str.to_lowercase().is_in(
        [*_WORDS, *_UNKNOWN]
    )
