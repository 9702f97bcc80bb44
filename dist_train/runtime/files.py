"""JSON and safetensors files, written atomically and checked when read."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sharding.atomic import atomic
from sharding.errors import UserError


def read_json(path: Path) -> Any:
    """An empty dict if there is no such file."""
    return parse_json(path, path.read_bytes()) if path.exists() else {}


def write_json(path: Path, content: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1) + "\n")


def parse_json(path: Path, text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise UserError(f"{path} is damaged: it is not valid JSON. Restore it or delete it.") from None


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            save_file(plain, scratch, {"format": "pt", "crc32": _checksum(plain)})
        except SafetensorError as error:
            raise UserError(f"Cannot write {path}: {error}. Free some space and run again.") from None
        scratch.chmod(mode)  # safetensors ignores the umask.


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            expected = (file.metadata() or {}).get("crc32")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} cannot be read ({error})") from None
    if _checksum(tensors) != expected:
        raise UserError(f"{path} is damaged: it fails its checksum")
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
