"""JSON of any size, of which only the fields that a type names are kept in memory."""

import codecs
import json
from pathlib import Path
from typing import TypeVar

import msgspec

from sharding.errors import UserError
from sharding.importers.sheet import reading

T = TypeVar("T")


def read_json(path: Path, shape: type[T], expected: str) -> T:
    with reading(path):
        data = Path(path).read_bytes()
    start = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    try:
        try:
            return msgspec.json.decode(memoryview(data)[start:], type=shape)
        except msgspec.DecodeError as error:  # Python writes NaN, which is not JSON, and reads it too.
            if isinstance(error, msgspec.ValidationError) or not (b"NaN" in data or b"Infinity" in data):
                raise
            return msgspec.convert(json.loads(data), shape)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error}. Give {expected}, downloaded in full.") from None
