"""JSON and safetensors files, written atomically and checked when read."""

import json
import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sharding import retries
from sharding.atomic import atomic
from sharding.errors import Damaged, Fault, UserError, cause, is_passing


def read_json(path: Path) -> Any:
    """An empty dict if there is no such file."""
    try:
        return parse_json(path, retries.reading(path, path.read_bytes))
    except (FileNotFoundError, NotADirectoryError):
        return {}


def write_json(path: Path, content: Any) -> None:
    def write() -> None:
        with atomic(path) as scratch:
            scratch.write_text(json.dumps(content, indent=1) + "\n")

    retries.patiently(write, f"write {path}")


def parse_json(path: Path, text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise Damaged(f"{path} is damaged: it is not valid JSON. Restore it or delete it.") from None


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}

    def write() -> None:
        with atomic(path) as scratch:
            scratch.touch()
            mode = scratch.stat().st_mode
            try:
                save_file(plain, scratch, {"format": "pt", "crc32": _checksum(plain)})
            except SafetensorError as error:
                number = int(found[1]) if (found := re.search(r"os error (\d+)", str(error))) else 0
                if is_passing(failure := OSError(number, os.strerror(number))):
                    raise failure from None
                raise UserError(f"Cannot write {path}: {error}. Free some space and run again.") from None
            scratch.chmod(mode)  # safetensors ignores the umask.

    retries.patiently(write, f"write {path}")


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Raises `Damaged` only for a file of which every byte can be read, and which is wrong twice."""

    def read() -> dict[str, torch.Tensor]:
        with suppress(Damaged, OSError, RuntimeError):
            return _checked_tensors(path)
        # safetensors hides why a file does not open or map. A plain read tells.
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
        try:
            return _checked_tensors(path)
        except (OSError, RuntimeError) as error:
            if is_passing(error):
                raise
            raise Fault(f"Cannot map {path} into memory: {error}. The same command resumes.") from None

    try:
        return retries.reading(path, read)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {cause(error)}") from None


def _checked_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            expected = (file.metadata() or {}).get("crc32")
    except SafetensorError as error:
        raise Damaged(f"{path} cannot be read ({error})") from None
    if _checksum(tensors) != expected:
        raise Damaged(f"{path} is damaged: it fails its checksum")
    return tensors


def _checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def remove_leftovers(folder: Path) -> None:
    """safetensors writes through a temporary file of its own, which a killed process leaves behind."""
    for leftover in folder.glob("**/.tmp??????"):
        leftover.unlink()
