"""Checkpoints: one safetensors file each, written atomically and checked when read."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sharding.atomic import atomic
from sharding.errors import UserError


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


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self.keep = folder, keep

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09}.safetensors"

    def steps(self) -> list[int]:
        return sorted(int(path.stem[5:]) for path in self.folder.glob(f"step-{'[0-9]' * 9}.safetensors"))

    def save(self, step: int, state: Mapping[str, torch.Tensor]) -> None:
        """Older checkpoints go only once the new one is whole."""
        self.folder.mkdir(exist_ok=True)
        try:
            write_tensors(self.path(step), state)
        except UserError as error:
            kept = "".join(f" The checkpoint of step {last} is kept." for last in self.steps()[-1:])
            raise UserError(f"{error}{kept}") from None
        for old in self.steps()[: -self.keep]:
            self.path(old).unlink()

    def newest_good(self) -> int:
        """The step to resume from, or 0. Damaged checkpoints are set aside, with a message."""
        for step in reversed(self.steps()):
            try:
                read_tensors(self.path(step))
            except UserError as error:
                print(f"{error}. Going on from before it.", flush=True)
                self.path(step).replace(self.path(step).with_suffix(".damaged"))
            else:
                return step
        return 0
