"""Where each image lies in its shard, and what it was called."""

import zlib
from collections.abc import Sequence

import numpy as np

from sharding import arrays
from sharding.digests import DIGEST, digest, fingerprint
from sharding.manifest import Images, Shard
from sharding.storage import Location

ENTRY = np.dtype([("offset", "<i8"), ("size", "<u4"), ("crc", "<u4"), ("digest", DIGEST)])


def digests(image: bytes) -> tuple[int, bytes]:
    """A quick checksum for every read, and a strong one for the fingerprint."""
    return zlib.crc32(image), digest(image)


def write_index(
    folder: Location,
    shards: list[Shard],
    entries: np.ndarray,
    names: Sequence[str],
    white_level: int | None = None,
) -> Images:
    """Save the `ENTRY` and the name of each image, in the order of the shards."""
    name_offsets = np.zeros(len(names) + 1, np.int64)
    np.cumsum(np.fromiter((len(name.encode()) for name in names), np.int64), out=name_offsets[1:])
    tables = {
        "offsets": entries["offset"],
        "sizes": entries["size"],
        "crcs": entries["crc"],
        "digests": entries["digest"],
        "names": np.frombuffer("".join(names).encode(), np.uint8),
        "name_offsets": name_offsets,
    }
    total = int(entries["size"].sum(dtype=np.int64))
    return Images(
        fingerprint(entries["digest"]),
        total,
        shards,
        arrays.save(folder, "index", tables),
        white_level or None,
    )
