"""A run's checkpoints, one safetensors file each."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch

from dist_train.runtime.files import read_tensors, write_tensors
from sharding.errors import UserError

log = logging.getLogger(__name__)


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
                log.warning("%s. Going on from before it.", error)
                self.path(step).replace(self.path(step).with_suffix(".damaged"))
            else:
                return step
        return 0
