"""A finished data set, opened for reading."""

import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from sharding import arrays
from sharding.errors import UserError
from sharding.labels import LabelTable, Rows
from sharding.manifest import Manifest, Shard
from sharding.storage import Location

_CONNECTIONS = 8
# Adjacent images share one request unless this many bytes of other members lie between them.
_MAX_GAP = 16 << 10
_MAX_REQUEST = 32 << 20
_RESTORE = "Restore it, or shard the data again."


class Dataset:
    """Images, labels and classes. Tables are memory-mapped and no file stays open, so it is safe to fork."""

    def __init__(self, folder: Location, cache_dir: str | None = None, cache_gb: float = 100.0) -> None:
        self.folder = folder
        self.location = str(folder)
        self.manifest = Manifest.read(folder)
        self.classes = self.manifest.labels.classes
        self.images_fingerprint = self.manifest.images.fingerprint
        self._cache_dir, self._cache_gb = cache_dir, cache_gb
        self._shards = self.manifest.images.shards
        self._shard_ends = np.cumsum([shard.images for shard in self._shards])
        self._is_remote = any(not (folder / shard.path).is_local for shard in self._shards)
        self._tables = self.manifest.images.tables | self.manifest.labels.tables
        self._arrays = {name: arrays.load(folder, table, cache_dir) for name, table in self._tables.items()}
        self.labels = LabelTable(
            Rows(self._arrays["positive_offsets"], self._arrays["positive_classes"]),
            Rows(self._arrays["negative_offsets"], self._arrays["negative_classes"]),
            len(self.classes),
            self.manifest.labels.exhaustive,
        )

    @classmethod
    def open(cls, location: str | Path, cache_dir: str | None = None, cache_gb: float = 100.0) -> Self:
        """Open a path or an fsspec URL. With `cache_dir`, up to `cache_gb` of remote images are kept."""
        return cls(Location.parse(location), cache_dir, cache_gb)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self._cache_dir, self._cache_gb)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def labels_fingerprint(self) -> str:
        return self.manifest.labels.fingerprint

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

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        ids = np.asarray(ids, np.int64)
        if len(ids) and not 0 <= ids.min() <= ids.max() < len(self):
            raise IndexError(f"sample ids must lie in 0..{len(self) - 1}")
        return ids

    def _each(self, action: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        if not self._is_remote or len(items) < 2:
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
        shard = self._shards[int(np.searchsorted(self._shard_ends, ids[0], side="right"))]
        file = self.folder / shard.path
        starts, sizes, crcs = (self._arrays[name][ids].tolist() for name in ("offsets", "sizes", "crcs"))
        try:
            data = file.read_range(starts[0], starts[-1] + sizes[-1])
        except (FileNotFoundError, UserError):
            self._check_size(shard)  # the plainer message, if that is the cause
            raise
        images = [data[at - starts[0] : at - starts[0] + n] for at, n in zip(starts, sizes, strict=True)]
        for sample, image, crc in zip(ids, images, crcs, strict=True):
            if zlib.crc32(image) != crc:
                name = self.names(np.array([sample]))[0]
                raise UserError(f"shard {file} has changed: {name} fails its checksum. {_RESTORE}")
        return images

    def _check_size(self, shard: Shard) -> None:
        file = self.folder / shard.path
        try:
            size = file.size()
        except FileNotFoundError:
            raise UserError(f"shard {file} is missing. {_RESTORE}") from None
        if size != shard.bytes:
            raise UserError(f"shard {file} has {size:,} bytes and should have {shard.bytes:,}. {_RESTORE}")
