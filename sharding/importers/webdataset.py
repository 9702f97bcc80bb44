"""WebDataset tars that exist already: indexed where they lie, and never copied or changed."""

import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
from braceexpand import braceexpand

from sharding.errors import UserError
from sharding.images import check_file_size, is_image_name, prepare
from sharding.importers.class_list import read_classes
from sharding.importers.json_file import parse_json
from sharding.importers.label_file import LabelRows, classes_in, read_rows, tabulate
from sharding.importers.lookup import plain, plain_path
from sharding.index import ENTRY, digests, write_index
from sharding.manifest import Shard
from sharding.options import DEFAULTS, MinusOne, Options
from sharding.output import claim, publish
from sharding.parallel import ordered_map
from sharding.progress import progress
from sharding.storage import Location, redact
from sharding.summary import Summary
from sharding.writer import drop_unreadable

_MAX_SHARDS = 1_000_000
_MAX_JSON_BYTES = 16 << 20
_STATEMENTS = {"line": pl.Int64, "label": pl.String, "value": pl.String}


@dataclass
class _Scan:
    """One tar's samples, readable or not."""

    file: Location
    size: int
    names: list[str] = field(default_factory=list)
    entries: np.ndarray = field(default_factory=lambda: np.zeros(0, ENTRY))  # size 0 if unreadable
    statements: pl.DataFrame = field(default_factory=pl.DataFrame)  # `line` is a position in `names`
    imageless: int = 0


def shard_webdataset(
    shards: Sequence[str | Path],
    out: str | Path,
    labels: Path | None = None,
    classes: Path | None = None,
    exhaustive: bool = False,
    minus_one: MinusOne | None = None,
    label_key: str = "labels",
    options: Options = DEFAULTS,
) -> Summary:
    """Labels come from the table `labels`, or else from `label_key` in each sample's JSON member."""
    with claim(out) as folder:
        files = _expand(shards)
        rows = read_rows(labels) if labels else None
        vocabulary = read_classes(classes) if classes else None
        scans = []
        work = ordered_map(lambda file: _scan(file, None if labels else label_key, options), files)
        with closing(work), progress("Indexing", len(files)) as advance:
            for scan in work:
                scans.append(scan)
                advance(1)
        entries = np.concatenate([scan.entries for scan in scans])
        if not entries["size"].any():
            raise UserError(f"there is no readable image in {files[0]} or the other shards. Check --shards.")

        names, summary = _names(scans), Summary()
        rows = rows or _member_rows(scans, names, label_key)
        vocabulary = vocabulary or classes_in(rows)
        table = tabulate(
            rows, names, vocabulary, summary, "the shards", exhaustive, minus_one, options.skip_missing
        )
        summary.note(sum(scan.imageless for scan in scans), "samples left out for having no image")
        summary.notes.append("the shards are read where they lie, and must stay there unchanged")
        kept = drop_unreadable(folder, names, table, np.flatnonzero(entries["size"] == 0), summary)
        adopted = [
            Shard(scan.file.relative_to(folder), scan.size, count)
            for scan in scans
            if (count := int(np.count_nonzero(scan.entries["size"])))
        ]
        index = write_index(folder, adopted, entries[kept], [names[at] for at in np.flatnonzero(kept)])
        return publish(folder, index, table.take(np.flatnonzero(kept)), vocabulary, summary)


def _expand(patterns: Sequence[str | Path]) -> list[Location]:
    """Tars, `{000..123}` patterns, and folders of tars."""
    files: list[Location] = []
    for pattern in map(str, patterns):
        if pattern.startswith("pipe:"):
            raise UserError(
                "pipe: runs a command, which softexposure never does. Give the shards' path or URL."
            )
        try:
            for name in [pattern] if Path(pattern).exists() else braceexpand(pattern, escape=False):
                files += _tars(Location.parse(name))
                if len(files) > _MAX_SHARDS:
                    raise UserError(f"{redact(pattern)} is past the limit of {_MAX_SHARDS:,} shards.")
        except ValueError:
            raise UserError(
                f"{redact(pattern)} has unbalanced braces. Write a range as {{000..123}}."
            ) from None
    return list(dict.fromkeys(files))


def _tars(place: Location) -> list[Location]:
    if place.path.endswith((".gz", ".tgz", ".bz2", ".xz", ".zst")):
        raise UserError(
            f"{place} is compressed, so it cannot be read from the middle. Decompress it to a .tar."
        )
    if place.path.endswith(".tar") or place.is_read_only or (place.is_local and Path(place.path).is_file()):
        return [place]
    if tars := [place / name for name in place.children() if name.endswith(".tar")]:
        return tars
    raise UserError(f"there are no .tar files at {place}. Check --shards.")


@contextmanager
def _local_copy(file: Location) -> Iterator[Path]:
    if file.is_local:
        yield Path(file.path)
        return
    with TemporaryDirectory(prefix="softexposure-") as folder:
        file.download(Path(folder) / "shard")
        yield Path(folder) / "shard"


def _scan(file: Location, label_key: str | None, options: Options) -> _Scan:
    try:
        with _local_copy(file) as path, tarfile.open(path, "r:") as tar:
            scan = _Scan(file, path.stat().st_size)
            _read_samples(tar, scan, label_key, options)
            # Cut between two members, a tar reads like a whole one. Only the closing zeros tell.
            with path.open("rb") as raw:
                raw.seek(tar.offset)
                if raw.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError("its end is missing")
            return scan
    except FileNotFoundError:
        raise UserError(f"shard {file} does not exist. Check --shards.") from None
    except (tarfile.TarError, OSError, UnicodeError) as error:
        raise UserError(
            f"{file} is not a whole, uncompressed tar: {error}. Fetch or write it again."
        ) from None


def _read_samples(tar: tarfile.TarFile, scan: _Scan, label_key: str | None, options: Options) -> None:
    def content(member: tarfile.TarInfo) -> bytes:
        opened = tar.extractfile(member)
        assert opened is not None
        return opened.read()

    entries, statements = [], []
    members = (
        m for m in tar if m.isreg() and not m.issparse() and not PurePosixPath(m.name).name.startswith(".")
    )
    for key, group in groupby(members, lambda member: _key(member.name)):
        sample = list(group)
        pictures = [member for member in sample if is_image_name(member.name)]
        if not pictures:
            scan.imageless += 1
            continue
        image = min(pictures, key=lambda member: member.name.count("."))  # KEY.jpg, not KEY.mask.png
        image.name.encode()
        try:
            check_file_size(image.size)
            entries.append((image.offset_data, image.size, *digests(prepare(content(image)))))
        except UserError as error:
            if not options.skip_unreadable:
                raise UserError(f"{image.name} in {scan.file}: {error}. Pass --skip-unreadable.") from None
            entries.append((0, 0, 0, b""))
        about = next((member for member in sample if member.name == f"{key}.json"), None)
        if label_key and about:
            source = f"{about.name} in {scan.file}"
            if about.size > _MAX_JSON_BYTES:
                raise UserError(f"{source} is past the limit of {_MAX_JSON_BYTES >> 20} MiB. Use --labels.")
            fields = parse_json(content(about), dict[str, Any], source, "Correct it, or use --labels.")
            statements += [(len(scan.names), *pair) for pair in _statements(fields.get(label_key), source)]
        scan.names.append(image.name.removeprefix("./"))
    scan.entries = np.array(entries, ENTRY)
    scan.statements = pl.DataFrame(statements, _STATEMENTS, orient="row")


def _key(name: str) -> str:
    """WebDataset's rule: all before the first dot of the file name."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _statements(labels: Any, source: str) -> list[tuple[str, str]]:
    """(label, value) from one present class, a list of them, or an object of values by class."""
    if isinstance(labels, dict):
        return [(label, "" if value is None else str(value)) for label, value in labels.items()]
    present = [] if labels is None else labels if isinstance(labels, list) else [labels]
    # A vector with an entry a class repeats its values, and would pass for the classes "0" and "1".
    is_vector = len(present) > 2 and all(label in (0, 1, -1) for label in present)
    if is_vector or any(type(label) not in (str, int) for label in present):
        raise UserError(
            f'{source}: the labels are not names or ids of classes. Write ["cat"] or {{"cat": 1, "dog": 0}}, '
            "or use --labels."
        )
    return [(str(label), "1") for label in present]


def _names(scans: list[_Scan]) -> list[str]:
    """Member names, behind their tar's path if keys repeat between tars."""
    names = [name for scan in scans for name in scan.names]
    if len(set(names)) == len(names):
        return names
    paths = [PurePosixPath(scan.file.path) for scan in scans]
    top = next(folder for folder in paths[0].parents if all(path.is_relative_to(folder) for path in paths))
    names = [
        f"{path.relative_to(top)}/{name}"
        for path, scan in zip(paths, scans, strict=True)
        for name in scan.names
    ]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UserError(f"{name} is there {count} times. Give each sample of a tar a key of its own.")
    return names


def _member_rows(scans: list[_Scan], names: list[str], label_key: str) -> LabelRows:
    ends = np.cumsum([len(scan.names) for scan in scans])
    frame = pl.concat(
        scan.statements.with_columns(pl.col("line") + int(end) - len(scan.names))
        for scan, end in zip(scans, ends, strict=True)
    )
    if not len(frame):
        raise UserError(
            f"no JSON member in {scans[0].file} or the other shards has {label_key!r}. "
            "Name the field with --label-key, or give a table with --labels."
        )
    images = pl.Series(names).gather(frame["line"])
    frame = frame.select(
        "line", image=plain_path(pl.lit(images)), label=plain(pl.col("label")), value="value"
    )

    def place(line: int) -> str:
        return f"{scans[np.searchsorted(ends, line, side='right')].file}, {names[line]}"

    return LabelRows("the shards' JSON", frame, place)
