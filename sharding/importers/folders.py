"""A folder a class, made multi-label by an optional table of parent classes."""

from pathlib import Path

import numpy as np
import polars as pl

from sharding.classes import Class
from sharding.errors import UserError
from sharding.importers.hierarchy import Edge, expand
from sharding.importers.lookup import look_alikes, plain, text
from sharding.importers.sheet import open_sheet, reading
from sharding.labels import LabelTable, Rows
from sharding.options import DEFAULTS, Options
from sharding.summary import Summary
from sharding.writer import Annotations, write_dataset


def shard_folders(
    images: Path, out: str | Path, parents: Path | None = None, options: Options = DEFAULTS
) -> Summary:
    """An image has the class of its top folder and that class's ancestors. All other classes are absent.

    An image that lies in several folders has the classes of all.
    """
    return write_dataset(images, lambda names: _annotate(images, names, parents), out, options)


def _annotate(images: Path, names: list[str], parents: Path | None) -> Annotations:
    if loose := next((name for name in names if "/" not in name), None):
        raise UserError(
            f"{Path(images) / loose} is in no class's folder. Move it into one, or use `shard csv`."
        )
    folders = pl.select(plain(pl.lit(text([name.partition("/")[0] for name in names])))).to_series()
    own = set(folders.unique())
    edges = _read_parents(parents, own) if parents else []
    ids = sorted(own) + sorted({name for edge in edges for name in edge} - own)
    positives = Rows.from_lengths(
        np.ones(len(names), np.int64), folders.cast(pl.Enum(ids)).to_physical().to_numpy()
    )
    labels, _ = expand(LabelTable(positives, Rows.empty(len(names)), len(ids), True), ids, edges, len(ids))
    return Annotations(names, [Class(name, name) for name in ids], labels, copies_add_classes=True)


def _read_parents(path: Path, folders: set[str]) -> list[Edge]:
    sheet = open_sheet(path, {"label", "parent"}.issubset, "the columns label and parent")
    with reading(path):
        rows = (
            sheet.frame.select(a=plain(sheet.column("label")), b=plain(sheet.column("parent")))
            .collect()
            .rows()
        )
    # Left unnoticed, a mistyped name would make the true parent a verified negative.
    listed = {name for row in rows for name in row if name}
    if alike := look_alikes(sorted(listed)):
        raise UserError(f"{path} has both {alike[0]!r} and {alike[1]!r}. Spell them alike, or rename one.")
    if unlisted := sorted(folders - listed):
        raise UserError(
            f"{path} does not list the folder {unlisted[0]!r}. Add a row for it; its parent may be blank."
        )
    return [(child, parent) for child, parent in rows if child and parent]
