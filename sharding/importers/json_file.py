"""JSON of any size, of which only the fields that a type names are kept in memory."""

import codecs
from pathlib import Path
from typing import TypeVar

import msgspec

from sharding.errors import UserError
from sharding.importers.sheet import reading

T = TypeVar("T")


def read_json(path: Path, shape: type[T], expected: str) -> T:
    with reading(path):
        data = Path(path).read_bytes()
    return parse_json(data, shape, str(path), f"Give {expected}, downloaded in full.")


def parse_json(data: bytes, shape: type[T], source: str, remedy: str) -> T:
    start = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(memoryview(data)[start:], type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{source}: {error}. {remedy}") from None
