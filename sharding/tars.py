"""Image files into WebDataset tars, on all cores, continuing after the last whole shard of an earlier run."""

import hashlib
import json
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from io import BytesIO, FileIO
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from sharding.errors import UserError, is_passing
from sharding.images import check_file_size, prepare, white_level
from sharding.index import ENTRY, digests
from sharding.manifest import Shard
from sharding.options import Options
from sharding.output import UNFINISHED
from sharding.parallel import ordered_map
from sharding.progress import progress
from sharding.storage import Location

_CHUNK = 16  # images a task
_BLOCK = tarfile.BLOCKSIZE
# A header with no name, and its checksum without the size field, which takes bytes 124 to 134.
_BLANK = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])


@dataclass(frozen=True)
class Plan:
    """The files to store, in order."""

    root: Path
    names: list[str]
    rotations: np.ndarray  # counter-clockwise degrees
    options: Options
    files: list[str] | None = None  # below `root`, if they are not called by their names


@dataclass(frozen=True)
class Written:
    """One shard, made from the planned files up to `stop`, except those in `unreadable`."""

    shard: Shard
    stop: int
    entries: np.ndarray
    unreadable: list[int]
    white_level: int  # the highest of its images'


class _Sample(NamedTuple):
    stamp: bytes
    members: bytes | None = None  # None if unreadable
    entry: tuple[int, int, bytes] = (0, 0, b"")  # the image's size, CRC and digest
    white_level: int = 0


def write_tars(folder: Location, plan: Plan) -> tuple[list[Written], int]:
    """Returns the shards, and how many of them an earlier run had finished."""
    written: list[Written] = []
    start, total = 0, len(plan.names)
    while start < total and (earlier := _recall(folder, plan, len(written), start)):
        written.append(earlier)
        start = earlier.stop
    resumed = len(written)
    for name in (folder / UNFINISHED).children():  # these must not vouch for shards that are being replaced
        if name.endswith(".npz") and int(name.removesuffix(".npz")) >= resumed:
            (folder / UNFINISHED / name).remove()

    def load(first: int) -> list[_Sample]:
        return [_load(plan, at) for at in range(first, min(first + _CHUNK, total))]

    chunks = ordered_map(load, range(start, total, _CHUNK))
    with closing(chunks), progress("Sharding", total, start) as advance:

        def counted(chunk: list[_Sample]) -> list[_Sample]:
            advance(len(chunk))
            return chunk

        samples = chain.from_iterable(map(counted, chunks))
        while start < total:
            written.append(_write_shard(folder, plan, len(written), start, samples))
            start = written[-1].stop
    wanted = {part.shard.path for part in written if part.shard.images}
    for name in (folder / "shards").children():
        if name.endswith(".tar") and f"shards/{name}" not in wanted:
            (folder / "shards" / name).remove()
    return written, resumed


def _load(plan: Plan, at: int) -> _Sample:
    path, status = _find(plan, at)
    stamp = _stamp(plan, at, status)
    try:
        if status and not stat.S_ISREG(status.st_mode):
            raise UserError("not a regular file")
        check_file_size(status.st_size if status else 0)
        with FileIO(path) as file:
            image = prepare(file.readall(), plan.options.max_side, int(plan.rotations[at]))
        white = white_level(image)
    except (OSError, UserError) as error:
        if is_passing(error):  # The storage has failed, and the image may be sound.
            raise
        if plan.options.skip_unreadable:
            return _Sample(stamp)
        reason = error.strerror if isinstance(error, OSError) else error
        raise UserError(
            f"{plan.names[at] if plan.files else path}: {reason}. Replace it, or pass --skip-unreadable."
        ) from None
    # The key is a number because WebDataset splits names at dots. Labels stay out: masks must hide them.
    about = json.dumps({"name": plan.names[at]}).encode()
    members = b"".join((*_member(b"%09d.jpg" % at, image), *_member(b"%09d.json" % at, about)))
    return _Sample(stamp, members, (len(image), *digests(image)), white)


def _member(name: bytes, content: bytes) -> tuple[bytes, bytes, bytes]:
    """Header, content and padding. `tarfile` would take as long over this as the check of a small image."""
    size = b"%011o" % len(content)
    checksum = b"%06o\0 " % (_BLANK_SUM + sum(name) + sum(size))
    header = name + _BLANK[len(name) : 124] + size + _BLANK[135:148] + checksum + _BLANK[156:]
    return header, content, bytes(-len(content) % _BLOCK)


def _find(plan: Plan, at: int) -> tuple[str, os.stat_result | None]:
    path = f"{plan.root}/{(plan.files or plan.names)[at]}"  # as text, since a Path each is slow
    try:
        return path, os.stat(path)  # noqa: PTH116
    except OSError:
        return path, None


def _stamp(plan: Plan, at: int, status: os.stat_result | None) -> bytes:
    """Changes with anything that would change this sample's bytes."""
    state = status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    options = plan.options.max_side, plan.options.shard_mb
    return repr((at, plan.names[at], state, int(plan.rotations[at]), options)).encode()


def _shard_path(number: int) -> str:
    return f"shards/{number:06d}.tar"


def _record(folder: Location, number: int) -> Location:
    return folder / UNFINISHED / f"{number:06d}.npz"


def _write_shard(
    folder: Location, plan: Plan, number: int, start: int, samples: Iterator[_Sample]
) -> Written:
    entries, unreadable, stamps = [], [], hashlib.sha256()
    stop, size, white = start, 0, 0
    with (folder / _shard_path(number)).create() as scratch, scratch.open("wb") as tar:
        for stop, sample in enumerate(samples, start + 1):
            stamps.update(sample.stamp)
            if sample.members is None:
                unreadable.append(stop - 1)
                continue
            entries.append((size + _BLOCK, *sample.entry))
            size += tar.write(sample.members)
            white = max(white, sample.white_level)
            if size >= plan.options.shard_mb * 1e6:
                break
        size += tar.write(bytes(2 * _BLOCK))
    shard = Shard(_shard_path(number), size, len(entries))
    written = Written(shard, stop, np.array(entries, ENTRY), unreadable, white)
    with _record(folder, number).create() as scratch, scratch.open("wb") as record:
        np.savez(
            record,
            entries=written.entries,
            unreadable=unreadable,
            stop=stop,
            size=size,
            white_level=white,
            stamp=stamps.hexdigest(),
        )
    return written


def _recall(folder: Location, plan: Plan, number: int, start: int) -> Written | None:
    """The shard that an earlier run finished, if it is still what this run would write."""
    try:
        with np.load(BytesIO(_record(folder, number).read()), allow_pickle=False) as saved:
            record = dict(saved)
        size, white = (folder / _shard_path(number)).size(), int(record["white_level"])
    except (FileNotFoundError, KeyError, BadZipFile, ValueError, EOFError):
        return None
    stop, unreadable = int(record["stop"]), record["unreadable"].tolist()
    if size != record["size"] or stop > len(plan.names) or (unreadable and not plan.options.skip_unreadable):
        return None
    stamps = hashlib.sha256(b"".join(_stamp(plan, at, _find(plan, at)[1]) for at in range(start, stop)))
    if stamps.hexdigest() != record["stamp"]:
        return None
    shard = Shard(_shard_path(number), size, len(record["entries"]))
    return Written(shard, stop, record["entries"], unreadable, white)
