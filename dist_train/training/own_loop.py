"""The data set, the exposure lookup and the losses as ordinary PyTorch objects."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from dist_train import losses
from dist_train.config.parsing import configure
from dist_train.exposure.stage import open_stage
from dist_train.runtime import hardware
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.runtime.world import World
from dist_train.training.context import fill_for_loss
from sharding.dataset import Dataset
from sharding.images import decode

Ids = Tensor | np.ndarray | Sequence[int]


class LabelledImages(torch.utils.data.Dataset[tuple[Any, Tensor, int]]):
    """A sharded data set. An item is an image, its int8 [C] labels (+1, -1, or 0 for unknown) and its id."""

    def __init__(
        self,
        location: str | Path,
        image_size: int = 224,
        transform: Callable[[Image.Image], Any] | None = None,
        mean: Sequence[float] = IMAGENET_DEFAULT_MEAN,
        std: Sequence[float] = IMAGENET_DEFAULT_STD,
    ) -> None:
        """`transform` gets an upright RGB square. Without one, images are normalised by `mean` and `std`."""
        self.dataset = Dataset.open(location)
        self.classes = self.dataset.classes
        self.image_size, self.transform = image_size, transform
        self.mean, self.std = torch.tensor(mean), torch.tensor(std)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, Tensor, int]:
        ids = np.array([range(len(self))[index]])
        pixels = decode(self.dataset.read(ids)[0], self.image_size, decoding=self.dataset.decoding)
        image = self.transform(Image.fromarray(pixels)) if self.transform else self._normalised(pixels)
        return image, torch.from_numpy(self.dataset.labels.dense(ids)[0]), int(ids[0])

    def _normalised(self, pixels: np.ndarray) -> Tensor:
        return ((torch.from_numpy(pixels) / 255 - self.mean) / self.std).permute(2, 0, 1)


class ExposureLookup:
    """From sample ids to the [B, C] evidence that `loss.name` takes, or None if it takes none.

    Making one embeds the images and prepares that evidence, or reads both from the cache.
    """

    def __init__(self, data: LabelledImages, settings: Mapping[str, Any] | None = None) -> None:
        config = configure(settings or {})
        self.loss = losses.named(config.loss.name)
        self.config = fill_for_loss(config, len(data))
        device = hardware.choose_device(self.config.engine.device)
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device())
        # Building the backbone draws random numbers, which belong to the caller's loop.
        with (
            torch.random.fork_rng([]),
            open_stage(data.dataset, self.config, World(device), Stopwatch("start-up")) as stage,
        ):
            exposure = stage.for_loss()
            if exposure.lookups:
                exposure.lookups.fill()  # With every answer on disk, the index can close.
        self._exposure, self._images = exposure, len(data)

    def __call__(self, ids: Ids) -> Tensor | None:
        return next((part for part in self.evidence(ids) if part is not None), None)

    def evidence(self, ids: Ids) -> losses.Evidence:
        return self._exposure.evidence(_as_array(ids, self._images))


class PartialLabelLoss(nn.Module):
    """Any of the losses: summed over classes, and averaged over the batch."""

    def __init__(self, data: LabelledImages, settings: Mapping[str, Any] | None = None) -> None:
        """`settings` are by dotted key, such as `{"loss.name": "se"}`."""
        super().__init__()
        self.labels = data.dataset.labels
        self.exposure = ExposureLookup(data, settings)

    def forward(self, logits: Tensor, ids: Ids, epoch: int | None = None) -> Tensor:
        """[B, C] logits for the samples `ids`. Only `llr` needs the `epoch`, counted from 0."""
        config, samples = self.exposure.config.loss, _as_array(ids, len(self.labels))
        if logits.shape != (expected := (len(samples), self.labels.num_classes)):
            raise ValueError(f"Expected logits of shape {expected}, and got {tuple(logits.shape)}.")
        if epoch is None and self.exposure.loss.reads_epoch:
            raise ValueError(f"{config.name} changes with every epoch. Pass epoch=, counted from 0.")
        labels = hardware.to_device(self.labels.dense(samples), logits.device)
        with torch.autocast(logits.device.type, enabled=False):
            evidence = self.exposure.evidence(samples).map(lambda part: part.to(logits.device))
            context = losses.Context(config, evidence, epoch or 0)
            return losses.entry_losses(logits, labels, context).sum(1).mean()


def _as_array(ids: Ids, images: int) -> np.ndarray:
    samples = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
    if (
        samples.ndim != 1
        or samples.dtype.kind not in "iu"
        or not 0 <= samples.min() <= samples.max() < images
    ):
        raise ValueError(f"Expected [B] sample ids from 0 to {images - 1}: the third part of each item.")
    return samples.astype(np.int64)
