"""The samples in one WebDataset tar: its images, each paired with the members that hold its labels."""

import json
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from sharding.errors import UserError
from sharding.images import check_file_size, is_image_name, prepare, white_level
from sharding.index import ENTRY, digests
from sharding.options import Options
from sharding.storage import Location

_MAX_LABEL_BYTES = 16 << 20
_LABEL_SUFFIXES = ("json", "cls")


@dataclass
class Scan:
    """One tar's samples, readable or not."""

    file: Location
    size: int
    names: list[str] = field(default_factory=list)
    entries: np.ndarray = field(default_factory=lambda: np.zeros(0, ENTRY))  # size 0 if unreadable
    statements: list[tuple[int, str, str]] = field(default_factory=list)  # position in `names`, label, value
    numbers: list[tuple[int, str, str]] = field(default_factory=list)  # likewise, from `.cls` members
    white_level: int = 0
    unpaired: int = 0  # members with labels and without an image
    further_images: int = 0
    other_members: int = 0


def scan_tar(file: Location, label_key: str | None, options: Options) -> Scan:
    """Labels are read only with a `label_key`."""
    try:
        with _local_copy(file) as path, tarfile.open(path, "r:") as tar:
            scan = Scan(file, path.stat().st_size)
            members = [m for m in tar if not m.isdir() and not PurePosixPath(m.name).name.startswith(".")]
            # Cut between two members, a tar reads like a whole one. Only the closing zeros tell.
            with path.open("rb") as raw:
                raw.seek(tar.offset)
                if raw.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError("its end is missing")
            _read_samples(tar, members, scan, label_key, options)
            return scan
    except FileNotFoundError:
        raise UserError(f"shard {file} does not exist. Check --shards.") from None
    except (tarfile.TarError, OSError, UnicodeError) as error:
        raise UserError(
            f"{file} is not a whole, uncompressed tar: {error}. Fetch or write it again."
        ) from None


@contextmanager
def _local_copy(file: Location) -> Iterator[Path]:
    if file.is_local:
        yield Path(file.path)
        return
    with TemporaryDirectory(prefix="softexposure-") as folder:
        file.download(Path(folder) / "shard")
        yield Path(folder) / "shard"


def _read_samples(
    tar: tarfile.TarFile, members: list[tarfile.TarInfo], scan: Scan, label_key: str | None, options: Options
) -> None:
    """Members are paired by name, wherever they lie: plain `tar` does not keep a sample's together."""
    files = [member for member in members if member.isreg() and not member.issparse()]
    notes: dict[str, dict[str, tarfile.TarInfo]] = defaultdict(dict)
    for member in files:
        stem, suffix = _parts(member)
        if suffix in _LABEL_SUFFIXES and notes[stem].setdefault(suffix, member) is not member:
            raise UserError(f"{member.name} is in {scan.file} twice. Give each sample a key of its own.")
    pictures = [member for member in files if is_image_name(member.name)]
    keys = _keys(pictures, set(notes))
    scan.further_images = len(pictures) - len(keys)
    scan.other_members = len(members) - len(pictures) - sum(map(len, notes.values()))
    scan.unpaired = sum(len(notes[stem]) for stem in notes.keys() - set(keys.values()))
    entries = []
    for at, (image, key) in enumerate(keys.items()):
        image.name.encode()
        scan.names.append(image.name.removeprefix("./"))
        try:
            check_file_size(image.size)
            data = prepare(_content(tar, image))
            scan.white_level = max(scan.white_level, white_level(data))
            entries.append((image.offset_data, image.size, *digests(data)))
        except UserError as error:
            if not options.skip_unreadable:
                raise UserError(f"{image.name} in {scan.file}: {error}. Pass --skip-unreadable.") from None
            entries.append((0, 0, 0, b""))
        for suffix, member in notes.get(key, {}).items() if label_key else ():
            source = f"{member.name} in {scan.file}"
            if member.size > _MAX_LABEL_BYTES:
                raise UserError(f"{source} is past the limit of {_MAX_LABEL_BYTES >> 20} MiB. Use --labels.")
            if suffix == "cls":
                scan.numbers += [(at, *pair) for pair in _numbers(_content(tar, member), source)]
            elif (labels := _field(_content(tar, member), label_key or "", source)) is not None:
                scan.statements += [(at, *pair) for pair in [("", ""), *_statements(labels, source)]]
    scan.entries = np.array(entries, ENTRY)


def _parts(member: tarfile.TarInfo) -> tuple[str, str]:
    stem, _, suffix = member.name.removeprefix("./").rpartition(".")
    return stem, suffix.lower()


def _keys(pictures: list[tarfile.TarInfo], labelled: set[str]) -> dict[tarfile.TarInfo, str]:
    """The images that are samples, in the tar's order, each with the stem of its other members.

    WebDataset's key ends at the first dot, which makes `a.mask.png` a part of `a.jpg`. But names hold dots
    too, so an image is a part only if it has no labels of its own and a shorter name is an image's.
    """
    stems = {_parts(member)[0] for member in pictures}
    keys, taken = {}, set()
    for member in sorted(pictures, key=lambda member: member.name.count(".")):
        stem, name = _parts(member)[0], member.name.removeprefix("./")
        folder, slash, file = stem.rpartition("/")
        short = folder + slash + file.partition(".")[0]
        own = next((key for key in (name, stem) if key in labelled), None)
        key = own or (short if short in stems or short in labelled else stem)
        if key not in taken or (key, name) in taken:  # A name that is there twice is refused later.
            keys[member] = key
            taken |= {key, (key, name)}
    return {member: keys[member] for member in pictures if member in keys}


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    opened = tar.extractfile(member)
    assert opened is not None
    return opened.read()


def _field(content: bytes, key: str, source: str) -> Any:
    try:
        fields = json.loads(content)  # Python's reader takes the NaN that Python's writer puts in.
        return fields if isinstance(fields, list) else fields.get(key)
    except (ValueError, RecursionError, AttributeError) as error:
        raise UserError(f"{source} is not a JSON object ({error}). Correct it, or use --labels.") from None


def _numbers(content: bytes, source: str) -> list[tuple[str, str]]:
    """The classes in a `.cls` member: one number or several, or a name. -1 is how a test split hides them."""
    text = content.decode(errors="replace").strip()
    words = text.replace(",", " ").split()
    if words == ["-1"]:
        return []
    labels = [int(word) for word in words] if all(w.isdecimal() and len(w) < 10 for w in words) else [text]
    return [("", ""), *_statements(labels, source)]


def _statements(labels: Any, source: str) -> list[tuple[str, str]]:
    """(label, value) from one present class, a list of them, or an object of values by class."""
    if isinstance(labels, dict):
        return [(label, "" if value is None else str(value)) for label, value in labels.items()]
    present = labels if isinstance(labels, list) else [labels]
    # A vector with an entry a class repeats its values, and would pass for the classes "0" and "1".
    is_vector = len(present) > 2 and all(label in (0, 1, -1) for label in present)
    if is_vector or any(type(label) not in (str, int) for label in present):
        raise UserError(
            f'{source}: the labels are not names or ids of classes. Write ["cat"] or {{"cat": 1, "dog": 0}}, '
            "or use --labels."
        )
    return [(str(label), "1") for label in present]
