"""WebDataset tars that exist already: indexed where they lie, and never copied or changed."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
from braceexpand import braceexpand

from sharding.classes import Class
from sharding.errors import UserError
from sharding.importers.class_list import read_classes
from sharding.importers.image_names import ImageNames
from sharding.importers.label_file import LabelRows, classes_in, label_samples
from sharding.importers.label_table import read_rows
from sharding.importers.tar_samples import Scan, scan_tar
from sharding.index import write_index
from sharding.manifest import Shard
from sharding.options import AS_WRITTEN, DEFAULTS, Options, Reading
from sharding.output import claim, publish
from sharding.parallel import ordered_map
from sharding.progress import progress
from sharding.storage import Location, redact
from sharding.summary import Summary
from sharding.writer import drop_unreadable, note_images

_MAX_SHARDS = 1_000_000


def shard_webdataset(
    shards: Sequence[str | Path],
    out: str | Path,
    labels: Path | None = None,
    classes: Path | None = None,
    reading: Reading = AS_WRITTEN,
    label_key: str = "labels",
    options: Options = DEFAULTS,
) -> Summary:
    """Labels come from the table `labels`, else from `label_key` in JSON members, else from `.cls` ones."""
    with claim(out) as folder:
        files = _expand(shards)
        listed = read_classes(classes) if classes else None
        if labels:
            Path(labels).stat()  # A mistyped name should not wait for the scan.
        scans = []
        work = ordered_map(lambda file: scan_tar(file, None if labels else label_key, options), files)
        with closing(work), progress("Indexing", len(files)) as advance:
            for scan in work:
                scans.append(scan)
                advance(1)
        entries = np.concatenate([scan.entries for scan in scans])
        if not entries["size"].any():
            raise UserError(f"there is no readable image in {files[0]} or the other shards. Check --shards.")

        images, summary = ImageNames(_names(scans), "the shards"), Summary()
        rows = (
            read_rows(labels, images, listed, reading)
            if labels
            else _member_rows(scans, images.names, label_key, listed)
        )
        vocabulary = listed or classes_in(rows)
        kept, table = label_samples(rows, images, vocabulary, summary, reading, options.skip_missing)
        summary.note(sum(scan.unpaired for scan in scans), "members left out for having no image")
        summary.note(sum(scan.further_images for scan in scans), "further images of a sample, left out")
        summary.note(sum(scan.other_members for scan in scans), "links and members of other kinds, not read")
        summary.note(sum(file.is_signed for file in files), "shards copied, because their URLs hold a secret")
        if not all(file.is_signed for file in files):
            summary.notes.append("the shards are read where they lie, and must stay there unchanged")
        unreadable = np.flatnonzero(entries["size"][kept] == 0)
        readable = np.flatnonzero(
            drop_unreadable(folder, [images.names[at] for at in kept], table, unreadable, summary)
        )
        kept, table = kept[readable], table.take(readable)
        if not len(kept):
            raise UserError(f"no image that {rows.source} names can be read. Check the shards.")
        counts = np.diff(np.searchsorted(kept, np.cumsum([len(scan.names) for scan in scans])), prepend=0)
        adopted = [
            Shard(_adopt(scan.file, folder, number), scan.size, count)
            for number, (scan, count) in enumerate(zip(scans, counts.tolist(), strict=True))
            if count
        ]
        names, white_level = [images.names[at] for at in kept], max(scan.white_level for scan in scans)
        note_images(folder, entries[kept], names, table, white_level, summary)
        index = write_index(folder, adopted, entries[kept], names, white_level)
        return publish(folder, index, table, vocabulary, summary)


def _adopt(file: Location, folder: Location, number: int) -> str:
    """The tar's path for the manifest, which can hold no secret. So a tar that needs one is copied."""
    if not file.is_signed:
        return file.relative_to(folder)
    with (folder / (path := f"shards/{number:06}.tar")).create() as scratch:
        file.download(scratch)
    return path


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


def _names(scans: list[Scan]) -> list[str]:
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


def _member_rows(
    scans: list[Scan], names: list[str], label_key: str, classes: list[Class] | None
) -> LabelRows:
    ends = np.cumsum([len(scan.names) for scan in scans]).tolist()
    from_json = any(scan.statements for scan in scans)
    statements = [
        (end - len(scan.names) + at, label, value)
        for scan, end in zip(scans, ends, strict=True)
        for at, label, value in (scan.statements if from_json else scan.numbers)
    ]
    if not statements:
        raise UserError(
            f"no JSON member in {scans[0].file} or the other shards has {label_key!r}, and there is no .cls "
            "member. Name the field with --label-key, or give a table with --labels."
        )
    # Beside a plain list of names, a number is a position in it, from 0.
    is_plain = classes and all(entry.id == entry.name and not entry.id.isdigit() for entry in classes)
    ids = {str(at): entry.id for at, entry in enumerate(classes or ()) if is_plain and not from_json}

    def place(line: int) -> str:
        return f"{scans[np.searchsorted(ends, line, side='right')].file}, {names[line]}"

    rows = ((line, names[line], ids.get(label, label), value) for line, label, value in statements)
    unread = sum(len(scan.numbers) for scan in scans) * from_json
    notes = [f"the .cls members are not read, as the JSON members have {label_key!r}"] * bool(unread)
    return replace(LabelRows.of("the shards' metadata", rows, place), notes=notes)
