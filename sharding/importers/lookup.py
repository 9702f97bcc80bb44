"""Matching the text in annotations to image files and to classes."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import polars as pl

from sharding.errors import UserError
from sharding.images import SUFFIXES, find_images

AMBIGUOUS = -1


def list_images(folder: Path, others: Counter[str] | None = None) -> list[str]:
    names = find_images(folder, others)
    if not names:
        raise UserError(f"{folder} holds no images ({' '.join(sorted(SUFFIXES))}). Check --images.")
    try:
        "".join(names).encode()
    except UnicodeEncodeError as error:
        name = next(name for name in names if error.object[error.start] in name)
        raise UserError(f"the name of {name!a} in {folder} is not UTF-8. Rename the file.") from None
    return names


def lookup(*spellings: pl.Series) -> pl.DataFrame:
    """A frame of `key` and `at`: the item that each text stands for, or AMBIGUOUS.

    Each series spells every item in one way. Where two ways give the same text, the earlier one counts.
    """
    found = pl.DataFrame(schema={"key": pl.String, "at": pl.Int32})
    for spelling in spellings:
        keys = pl.DataFrame({"key": spelling}).with_columns(at=pl.int_range(pl.len(), dtype=pl.Int32))
        if spelling.n_unique() < len(spelling):
            shared = pl.col("key").is_duplicated()
            keys = keys.with_columns(at=pl.when(shared).then(AMBIGUOUS).otherwise("at")).unique("key")
        found = pl.concat([found, keys.join(found, on="key", how="anti")]) if len(found) else keys
    return found


def look_alikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Two of the distinct `names` that differ only by a slip: in case, width, spacing or a last full stop."""
    seen: dict[str, str] = {}
    for name in names:
        essence = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".\0")
        if (other := seen.setdefault(essence, name)) != name:
            return other, name
    return None


def text(values: Sequence[str]) -> pl.Series:
    return pl.Series(values, dtype=pl.String)


def plain(text: pl.Expr) -> pl.Expr:
    """One spelling of a text: macOS stores accents apart from their letters."""
    return text.str.strip_chars().str.normalize("NFC")


def plain_path(path: pl.Expr) -> pl.Expr:
    return plain(path).str.replace_all("\\", "/", literal=True).str.strip_prefix("./")


def plain_paths(names: Sequence[str]) -> pl.Series:
    return pl.select(plain_path(pl.lit(text(names)))).to_series()


def without_folders(paths: pl.Series) -> pl.Series:
    return paths.str.replace(r"(?s)^.*/", "")


def without_suffix(paths: pl.Series) -> pl.Series:
    return paths.str.replace(r"\.[^./]*$", "")
