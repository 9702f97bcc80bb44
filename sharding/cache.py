"""A local copy, with a size cap, of the parts of remote shards that have been read."""

import hashlib
import os
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from sharding import locks
from sharding.errors import UserError
from sharding.manifest import Shard

_IDLE_SECONDS = 3600  # after which another data set's shard may be evicted
_FULL_SECONDS = 60  # for which a full cache is not asked again
_SLACK = 16 << 10  # a write takes whole blocks at both ends, and may grow the file's block map


class ImageCache:
    """A sparse file a shard, shared by all processes of a node.

    Readers take no lock and there is no index: a hole or a torn write fails the image's checksum and counts
    as a miss. A full cache keeps what it has, because an epoch reads everything once, and so evicting the
    least recently used would drop each image just before it is needed again.
    """

    def __init__(self, root: Path, fingerprint: str, cap: int) -> None:
        self._folder, self._cap = root / "images", cap
        self._prefix = _digest(fingerprint)
        self._used = self._folder / "used"
        self._full_until = 0.0
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._lock():
                self._recount(0)
        except OSError as error:
            raise UserError(
                f"cannot cache in {root}: {error.strerror}. Set another data.cache_dir."
            ) from None

    def read(self, shard: Shard, start: int, stop: int) -> bytes:
        """Those bytes as far as they are cached, and zeros or nothing elsewhere."""
        with suppress(OSError), self._path(shard).open("rb") as file:
            os.utime(file.fileno())
            return os.pread(file.fileno(), stop - start, start)
        return b""

    def write(self, shard: Shard, start: int, data: bytes) -> None:
        if time.monotonic() < self._full_until:
            return
        needed = len(data) + _SLACK
        with suppress(OSError), self._lock():  # a full disk costs speed, not the run
            used = int.from_bytes(self._used.read_bytes())
            if used + needed > self._cap and (used := self._recount(needed)) + needed > self._cap:
                self._full_until = time.monotonic() + _FULL_SECONDS
                return
            path = self._path(shard)
            path.touch()
            before = _on_disk(path.stat())
            with path.open("r+b") as file:
                file.seek(start)
                file.write(data)
            self._note(used + _on_disk(path.stat()) - before)

    def _recount(self, needed: int) -> int:
        """Bytes in use, after evicting what may go to make room for `needed` more."""
        files = sorted(
            ((path, path.stat()) for path in self._folder.glob("*.shard")), key=lambda f: f[1].st_mtime
        )
        used = sum(_on_disk(status) for _, status in files)
        for path, status in files:
            idle = not path.name.startswith(self._prefix) and time.time() - status.st_mtime > _IDLE_SECONDS
            if used > self._cap or (idle and used + needed > self._cap):
                path.unlink()
                used -= _on_disk(status)
        self._note(used)
        return used

    def _note(self, used: int) -> None:
        self._used.write_bytes(max(used, 0).to_bytes(8))

    def _lock(self) -> AbstractContextManager[None]:
        return locks.held(self._folder / "lock", poll_seconds=0.002)

    def _path(self, shard: Shard) -> Path:
        # Not the whole path, which differs between a data set and its masks.
        return self._folder / f"{self._prefix}-{_digest(f'{Path(shard.path).name} {shard.bytes}')}.shard"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _on_disk(status: os.stat_result) -> int:
    return status.st_blocks * 512
