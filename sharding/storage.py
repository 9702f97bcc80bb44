"""Files on a local disk or behind an fsspec URL, read with bounded retries and named without credentials."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeVar
from urllib.parse import quote, unquote

from sharding import retries, stores
from sharding.atomic import atomic
from sharding.errors import BUGS, Fault, UserError, is_passing
from sharding.stores import HTTP, S3

_URL = re.compile(r"([A-Za-z][\w+.-]*)://(?:([^/?]*)@)?([^/?]*)([^?]*)(?:\?(.*))?", re.DOTALL)
# Passwords hold slashes, so after "user:" all up to the last "@" counts as secret, unless it is a port.
_USER = re.compile(r"(?<=s3://)[^/@:\s]*:\S*@|(?<=://)(?:[^/@:\s]*:(?!\d+/)[^?\s]*@|[^/?\s]*@)")
_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"]*")
_answered: set[tuple[str, str]] = set()
"""The protocols and hosts of the stores that have answered this process or its parent."""

T = TypeVar("T")


def redact(url: str | Path) -> str:
    """`url`, or a text that holds URLs, without user names, passwords and query strings."""
    return _QUERY.sub(r"\1", _USER.sub("", str(url)))


def expanded(path: str | Path) -> Path:
    """`path`, with a leading `~` replaced by that user's home."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise UserError(f"{path}: there is no such user's home folder. Give the whole path.") from None


def resolved(path: str | Path) -> Path:
    """The absolute path behind any links."""
    try:
        return expanded(path).resolve()
    except RuntimeError:
        raise UserError(f"{path} is a link that leads back to itself. Remove or correct the link.") from None


@dataclass(frozen=True)
class Location:
    """A file or folder. Printing it never shows credentials."""

    path: str
    protocol: str = ""  # empty on a local disk
    host: str = ""
    user: str = field(default="", repr=False, compare=False)
    query: str = field(default="", repr=False, compare=False)

    @classmethod
    def parse(cls, text: str | Path) -> Self:
        text = str(text).removeprefix("file://")
        if "://" not in text:
            return cls(str(resolved(text)))
        secret = _USER.search(text)
        parts = _URL.fullmatch(text)
        if parts is None or (secret and "/" in secret[0]):
            raise UserError(f"{redact(text)} is not a plain URL. In a password, write / as %2F.")
        protocol, user, host, path, query = parts.groups(default="")
        path = _unescaped(path) if protocol in HTTP else path
        return cls(posixpath.normpath(path or "/"), protocol, host, user, query)

    def __str__(self) -> str:
        path = quote(self.path, safe="/%") if self.protocol in HTTP else self.path
        return f"{self.protocol}://{self.host}{path}" if self.protocol else path

    def __truediv__(self, name: str) -> "Location":
        """A path below this one, or whatever `relative_to` returned."""
        if "://" in name:
            return Location.parse(name)
        if name.startswith("/"):
            return Location(name)
        name = name.replace("%", "%25") if self.protocol in HTTP else name
        path = posixpath.normpath(f"{self.path.rstrip('/')}/{name}")
        return Location(path, self.protocol, self.host, self.user, self.query)

    def relative_to(self, folder: "Location") -> str:
        """How a manifest in `folder` refers to this: relatively within one store, so both can move."""
        if (self.protocol, self.host) == (folder.protocol, folder.host):
            return posixpath.relpath(self.path, folder.path)
        return str(self)

    @property
    def is_local(self) -> bool:
        return not self.protocol

    @property
    def is_read_only(self) -> bool:
        return self.protocol in HTTP

    @property
    def is_signed(self) -> bool:
        """Whether it is read with a secret that only its URL can carry, and so no manifest."""
        return self.protocol in HTTP and bool(self.user or self.query)

    def size(self) -> int:
        """Bytes in the file. Like every read, raises FileNotFoundError if there is none."""
        if self.is_local:
            return self._attempt(lambda: Path(self.path).stat().st_size)
        return self._attempt(lambda: int(self._store.size(self._key)))

    def read(self) -> bytes:
        if self.is_local:
            return self._attempt(Path(self.path).read_bytes)
        return self._attempt(lambda: self._store.cat_file(self._key))

    def read_range(self, start: int, stop: int) -> bytes:
        """Exactly the bytes from `start` to `stop`."""

        def read() -> bytes:
            if self.is_local:
                with Path(self.path).open("rb") as file:
                    file.seek(start)
                    data = file.read(stop - start)
            else:
                data = stores.read_range(self._store, self._key, start, stop)
            if len(data) > stop - start:
                raise UserError(f"{self}: the server ignores range requests. Use one that supports them.")
            if len(data) < stop - start:
                raise EOFError(f"it ends before byte {stop:,}")
            return data

        return self._attempt(read)

    def download(self, target: Path) -> None:
        self._attempt(lambda: self._store.get_file(self._key, str(target)))

    def children(self) -> list[str]:
        """Names in this folder; none if it does not exist."""
        try:
            if self.is_local:
                return self._attempt(lambda: sorted(child.name for child in Path(self.path).iterdir()))
            found = self._attempt(lambda: self._store.ls(self._key, detail=False))
        except FileNotFoundError:
            return []
        # S3 consoles make a folder by storing an empty object under its name.
        marker = f"{self.host}{self.path.rstrip('/')}/"
        return sorted(posixpath.basename(path.rstrip("/")) for path in found if path != marker)

    @contextmanager
    def create(self) -> Iterator[Path]:
        """Yield a local path to write. The file appears here, whole, if the block succeeds."""
        try:
            if self.is_local:
                Path(self.path).parent.mkdir(parents=True, exist_ok=True)
                with atomic(Path(self.path)) as scratch:
                    yield scratch
                return
            with TemporaryDirectory(prefix="softexposure-") as folder:
                scratch = Path(folder) / "upload"
                yield scratch
                self._attempt(lambda: self._upload(scratch), "write")
        except OSError as error:
            raise self._failure("write", error) from None

    def remove(self) -> None:
        """Delete this file, or this folder if it is local and empty."""
        if not self.is_local:
            self._attempt(lambda: self._store.rm_file(self._key), "delete")
        elif Path(self.path).is_dir():
            self._attempt(Path(self.path).rmdir, "delete")
        else:
            self._attempt(Path(self.path).unlink, "delete")

    def _upload(self, source: Path) -> None:
        if self.protocol not in S3:  # there this would create a mistyped bucket
            self._store.makedirs(posixpath.dirname(self._key), exist_ok=True)
        self._store.put_file(str(source), self._key)

    @property
    def _key(self) -> str:
        if self.protocol in S3:
            return str(self)
        url = str(self).replace("://", f"://{self.user}@", 1) if self.user else str(self)
        return f"{url}?{self.query}" if self.query else url

    @property
    def _store(self) -> Any:
        root = Location("/", self.protocol, self.host, self.user, self.query)
        try:
            return stores.client(self.protocol, root._key, self.user, os.getpid())
        except (ImportError, ValueError) as error:
            raise UserError(f"cannot open {root}: {redact(str(error))}.") from None

    def _attempt(self, action: Callable[[], T], verb: str = "read") -> T:
        store = self.protocol, self.host
        try:
            result = retries.patiently(action, f"{verb} {self}", self.is_local or store in _answered)
        except (UserError, *BUGS):
            raise
        except Exception as error:  # each store has exception types of its own
            # fsspec's HTTP back end reports any failure to find a size, even a refusal, as a missing file.
            failure = error.__cause__ or error if self.protocol in HTTP else error
            if isinstance(failure, FileNotFoundError) or retries.reply_of(failure)[0] == 404:
                raise FileNotFoundError(f"{self} does not exist") from None
            raise self._failure(verb, failure) from None
        _answered.add(store)
        return result

    def _failure(self, verb: str, error: BaseException) -> UserError:
        reason = redact(getattr(error, "strerror", None) or str(error) or type(error).__name__)
        if isinstance(error, EOFError) or "not satisfiable" in reason.lower():
            return UserError(f"cannot {verb} {self}: it is shorter than it was. Restore it.")
        remedy = "the path, its permissions and the disk" if self.is_local else "the address and credentials"
        kind = Fault if self.is_local and is_passing(error) else UserError
        return kind(f"cannot {verb} {self}: {reason}. Check {remedy}.")


def _unescaped(path: str) -> str:
    """An HTTP path as text. `%2F` stays, because it is not a `/`, and so a `%` stays `%25`."""
    whole = re.sub("%(?![0-9A-Fa-f]{2})", "%25", path)
    return unquote(re.sub("%(?=2[Ff5])", "%25", whole))
