"""The manifest: what a data set holds and where. Its presence is what marks a data set as complete."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from sharding.classes import Class
from sharding.decoding import VERSION_1
from sharding.errors import UserError
from sharding.storage import Location

MANIFEST = "manifest.json"
FORMAT = "softexposure"
VERSION = 2


@dataclass(frozen=True)
class Shard:
    path: str  # relative to the manifest, or the address in another store
    bytes: int
    images: int


@dataclass(frozen=True)
class Table:
    """A .npy file."""

    path: str
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Images:
    """The half of a data set that `mask` and `relabel` share with their source."""

    fingerprint: str
    bytes: int
    shards: list[Shard]
    tables: dict[str, Table]
    white_level: int | None = None  # of the images of more than 8 bits, if there are any

    def seen_from(self, home: Location, other: Location) -> Self:
        """These entries of the manifest in `home`, as the manifest in `other` must write them."""

        def moved(path: str) -> str:
            return (home / path).relative_to(other)

        return replace(
            self,
            shards=[replace(shard, path=moved(shard.path)) for shard in self.shards],
            tables={name: replace(table, path=moved(table.path)) for name, table in self.tables.items()},
        )


@dataclass(frozen=True)
class Labels:
    exhaustive: bool
    positives: int
    negatives: int
    tables: dict[str, Table]
    classes: list[Class]

    @property
    def fingerprint(self) -> str:
        checksums = {name: table.sha256 for name, table in self.tables.items()}
        content = [self.exhaustive, checksums, [entry.record() for entry in self.classes]]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Manifest:
    images: Images
    labels: Labels
    counts: dict[str, int] = field(default_factory=dict)  # of what was read and not kept, for `inspect`

    def write(self, folder: Location) -> None:
        with (folder / MANIFEST).create() as scratch:
            content: dict[str, Any] = {"format": FORMAT, "version": VERSION, **asdict(self)}
            content["labels"]["classes"] = [entry.record() for entry in self.labels.classes]
            scratch.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Location) -> Self:
        file = folder / MANIFEST
        try:
            content = json.loads(file.read())
            if content["format"] != FORMAT:
                raise ValueError(content["format"])
            if content["version"] > VERSION:
                raise UserError(
                    f"{file} has format version {content['version']}, and this release reads up to "
                    f"{VERSION}. Upgrade softexposure."
                )
            images, labels = content["images"], content["labels"]
            for part in (images, labels):
                part["tables"] = {name: Table(**table) for name, table in part["tables"].items()}
            images["shards"] = [Shard(**shard) for shard in images["shards"]]
            labels["classes"] = [Class(**entry) for entry in labels["classes"]]
            if content["version"] == 1:
                images["white_level"] = VERSION_1.white_level
            return cls(Images(**images), Labels(**labels), dict(content.get("counts", {})))
        except FileNotFoundError:
            raise UserError(
                f"{folder} is not a data set: it has no {MANIFEST}. Make one with `softexposure shard`; "
                "if that was interrupted, run it again."
            ) from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise UserError(
                f"{file} is damaged or is not a softexposure manifest. Restore it, or shard the data again."
            ) from None


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
