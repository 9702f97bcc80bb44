"""A finished data set, opened for reading."""

import posixpath
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from sharding import arrays, digests
from sharding.cache import ImageCache
from sharding.decoding import Decoding
from sharding.errors import Fault, UserError
from sharding.index import ENTRY
from sharding.labels import LabelTable, Rows
from sharding.machine import cache_root
from sharding.manifest import Manifest, Shard
from sharding.storage import Location

_CONNECTIONS = 8
# Adjacent images share one request unless this many bytes of other members lie between them.
_MAX_GAP = 16 << 10
_MAX_REQUEST = 32 << 20
_RESTORE = "Restore it, or shard the data again."


class Dataset:
    """Images, labels and classes. Tables are memory-mapped and no file stays open, so it is safe to fork."""

    def __init__(
        self,
        folder: Location,
        cache_dir: str | None = None,
        cache_gb: float = 100.0,
        decoding: Decoding | None = None,
    ) -> None:
        self.folder = folder
        self.location = str(folder)
        self.manifest = Manifest.read(folder)
        self.classes = self.manifest.labels.classes
        self.images_fingerprint = self.manifest.images.fingerprint
        self.decoding = decoding or Decoding(self.manifest.images.white_level)
        self._cache_dir, self._cache_gb = cache_dir, cache_gb
        self._shards = self.manifest.images.shards
        self._shard_ends = np.cumsum([shard.images for shard in self._shards])
        self.is_local = all((folder / shard.path).is_local for shard in self._shards)
        self._cache = None
        if cache_dir and not self.is_local:
            self._cache = ImageCache(cache_root(cache_dir), self.images_fingerprint, int(cache_gb * 1e9))
        self._tables = self.manifest.images.tables | self.manifest.labels.tables
        # Another data set's tables may have been written anew at the same size, so they are read in full.
        self._arrays = {
            name: arrays.load(folder, table, cache_dir, verify=_is_borrowed(table.path))
            for name, table in self._tables.items()
            if name != "digests"
        }
        self.labels = LabelTable(
            Rows(self._arrays["positive_offsets"], self._arrays["positive_classes"]),
            Rows(self._arrays["negative_offsets"], self._arrays["negative_classes"]),
            len(self.classes),
            self.manifest.labels.exhaustive,
        )
        self._check_sources()

    @classmethod
    def open(cls, location: str | Path, cache_dir: str | None = None, cache_gb: float = 100.0) -> Self:
        """Open a path or an fsspec URL. With `cache_dir`, up to `cache_gb` of remote images are kept."""
        return cls(Location.parse(location), cache_dir, cache_gb)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self._cache_dir, self._cache_gb, self.decoding)

    def decoded_as(self, decoding: Decoding) -> Self:
        """This data set, with its images read as a model expects them."""
        view = object.__new__(type(self))  # `copy.copy` would open the files again
        vars(view).update(vars(self), decoding=decoding)
        return view

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def labels_fingerprint(self) -> str:
        return self.manifest.labels.fingerprint

    @cached_property
    def digests(self) -> np.ndarray:
        """`S16` [N]: a hash of each image's bytes. A version 1 set's images are read for it, once a node."""
        if table := self._tables.get("digests"):
            return arrays.load(self.folder, table, self._cache_dir, verify=_is_borrowed(table.path))
        cache = cache_root(self._cache_dir) / "digests"
        return digests.computed(self.read, len(self), self.images_fingerprint, cache)

    @property
    def mean_image_bytes(self) -> float:
        return self.manifest.images.bytes / len(self)

    def names(self, ids: np.ndarray) -> list[str]:
        """The images' original file names, relative to the folder that was sharded."""
        ids = self._checked(ids)
        text, offsets = self._arrays["names"].data, self._arrays["name_offsets"]
        spans = zip(offsets[ids].tolist(), offsets[ids + 1].tolist(), strict=True)
        return [str(text[start:stop], "utf-8") for start, stop in spans]

    def read(self, ids: np.ndarray) -> list[bytes]:
        """The encoded images, in the order asked. Each run of adjacent ids is one ranged read."""
        wanted, order = np.unique(self._checked(ids), return_inverse=True)
        images = [image for run in self._each(self._read_run, self._runs(wanted)) for image in run]
        return [images[at] for at in order.tolist()]

    def check_shards(self) -> None:
        """Fail now, not hours into a run, if a shard is missing or cut or a table has changed."""
        self._each(self._check_size, self._shards)
        for table in self._tables.values():
            arrays.load(self.folder, table, self._cache_dir, verify=True)

    def entries(self, ids: np.ndarray) -> tuple[list[Shard], np.ndarray]:
        """The shards that hold the rising `ids`, each counting only those, and an `ENTRY` for each id."""
        counts = np.diff(np.searchsorted(ids, self._shard_ends), prepend=0).tolist()
        entries = np.empty(len(ids), ENTRY)
        for name in "offset", "size", "crc":
            entries[name] = self._arrays[f"{name}s"][ids]
        entries["digest"] = self.digests[ids]
        return [replace(s, images=n) for s, n in zip(self._shards, counts, strict=True) if n], entries

    def _check_sources(self) -> None:
        """Look at a shard in each local folder that lends some. Every later read is checked as well."""
        lent = {
            posixpath.dirname(shard.path): (shard, end - 1)
            for shard, end in zip(self._shards, self._shard_ends, strict=True)
            if _is_borrowed(shard.path) and (self.folder / shard.path).is_local
        }
        for shard, last in lent.values():
            try:
                self._check_size(shard)
                self._fetch(shard, np.array([last]))
            except Fault:
                raise
            except UserError:
                raise UserError(
                    f"{self.location} takes its images from {self.folder / shard.path}, which is gone or has "
                    "been written anew. Restore that file, or make this data set again."
                ) from None

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        ids = np.asarray(ids, np.int64)
        if len(ids) and not 0 <= ids.min() <= ids.max() < len(self):
            raise IndexError(f"sample ids must lie in 0..{len(self) - 1}")
        return ids

    def _each(self, action: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        if self.is_local or len(items) < 2:
            return [action(item) for item in items]
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            return list(pool.map(action, items))

    def _runs(self, ids: np.ndarray) -> list[np.ndarray]:
        """Cut rising ids into the stretches that one request fetches."""
        if not len(ids):
            return []
        starts = self._arrays["offsets"][ids]
        gaps = starts[1:] - (starts + self._arrays["sizes"][ids])[:-1]
        shards = np.searchsorted(self._shard_ends, ids, side="right")
        cuts = (np.diff(ids) != 1) | (np.diff(shards) != 0) | (gaps > _MAX_GAP)
        cuts |= np.diff(starts // _MAX_REQUEST) != 0
        return np.split(ids, np.flatnonzero(cuts) + 1)

    def _read_run(self, ids: np.ndarray) -> list[bytes]:
        shard = self._shard_of(ids[0])
        if self._cache is None:
            return self._fetch(shard, ids)
        images = self._split(ids, self._cache.read(shard, *self._span(ids)))
        absent = ids[~self._intact(ids, images)]
        for run in self._runs(absent):
            first = run[0] - ids[0]
            images[first : first + len(run)] = self._fetch(shard, run)
        return images

    def _fetch(self, shard: Shard, ids: np.ndarray) -> list[bytes]:
        file = self.folder / shard.path
        start, stop = self._span(ids)
        try:
            data = file.read_range(start, stop)
        except FileNotFoundError:
            raise _missing(file) from None
        except UserError as error:
            if file.is_local and not isinstance(error, Fault):
                self._check_size(shard)
            raise
        images = self._split(ids, data)
        if len(changed := ids[~self._intact(ids, images)]):
            raise UserError(
                f"shard {file} has changed: {self.names(changed)[0]} fails its checksum. {_RESTORE}"
            )
        if self._cache:
            self._cache.write(shard, start, data)
        return images

    def _shard_of(self, sample: int) -> Shard:
        return self._shards[int(np.searchsorted(self._shard_ends, sample, side="right"))]

    def _span(self, ids: np.ndarray) -> tuple[int, int]:
        offsets = self._arrays["offsets"]
        return int(offsets[ids[0]]), int(offsets[ids[-1]] + self._arrays["sizes"][ids[-1]])

    def _split(self, ids: np.ndarray, data: bytes) -> list[bytes]:
        starts = self._arrays["offsets"][ids] - self._arrays["offsets"][ids[0]]
        stops = starts + self._arrays["sizes"][ids]
        return [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def _intact(self, ids: np.ndarray, images: list[bytes]) -> np.ndarray:
        return np.array([zlib.crc32(image) for image in images]) == self._arrays["crcs"][ids]

    def _check_size(self, shard: Shard) -> None:
        file = self.folder / shard.path
        try:
            size = file.size()
        except FileNotFoundError:
            raise _missing(file) from None
        if size != shard.bytes:
            raise UserError(f"shard {file} has {size:,} bytes and should have {shard.bytes:,}. {_RESTORE}")


def _is_borrowed(path: str) -> bool:
    return path.startswith(("../", "/")) or "://" in path


def _missing(shard: Location) -> UserError:
    return UserError(f"shard {shard} is missing. {_RESTORE}")
