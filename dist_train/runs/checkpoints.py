"""A run's checkpoints, one safetensors file each."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

import torch

from dist_train.runtime.files import read_tensors, write_tensors
from sharding.errors import Damaged, Fault, UserError
from sharding.storage import Location

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self.keep = folder, keep

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09}.safetensors"

    def steps(self) -> list[int]:
        # Not `glob`, to which a folder that cannot be read is an empty one.
        names = Location(str(self.folder)).children()
        return [
            int(found[1]) for name in names if (found := re.fullmatch(r"step-(\d{9})\.safetensors", name))
        ]

    def save(self, step: int, state: Mapping[str, torch.Tensor]) -> None:
        """Older checkpoints go only once the new one is whole."""
        self.folder.mkdir(exist_ok=True)
        try:
            write_tensors(self.path(step), state)
        except Fault:
            raise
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
            except Damaged as error:
                log.warning("%s. Going on from before it.", error)
                self.path(step).replace(self.path(step).with_suffix(".damaged"))
            else:
                return step
        return 0
