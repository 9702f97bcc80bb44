"""A finished run, loaded to score images."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dist_train.config.parsing import configure
from dist_train.config.schema import Config
from dist_train.evaluation.evaluator import Evaluator, check_finite
from dist_train.evaluation.scorecard import Scorecard
from dist_train.exposure import extraction
from dist_train.inference.thresholds import in_force
from dist_train.models import factory
from dist_train.models.folding import for_inference
from dist_train.runs.folder import Run
from dist_train.runtime import hardware
from dist_train.runtime.files import read_tensors
from dist_train.runtime.loading import inference_batch, make_loader
from dist_train.runtime.rendezvous import join
from dist_train.runtime.world import World
from dist_train.training.initialisation import stored_network
from sharding import images
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.machine import cache_root
from sharding.stream import Loader

CHANGEABLE = (
    "engine.device",
    "engine.precision",
    "engine.timeout",
    "data.workers",
    "data.decode",
    "data.cache_",
    "exposure.",
)
"""The settings that a trained model may be used with. The rest are facts about how it was trained."""
NOT_INHERITED = (
    "engine.name",
    "engine.device",
    "data.workers",
    "data.decode",
    "data.cache_",
    "exposure.actor",
    "exposure.ray",
    "run.mlflow",
    "run.wandb",
)
"""These describe the cluster that trained the run, which must not be contacted unasked."""


class TrainedModel:
    def __init__(self, run: Run, config: Config, world: World) -> None:
        self.run, self.config, self.world = run, config, world
        self.classes = run.classes()
        """In the order of the scores' columns."""
        self.image_size = config.data.image_size
        self.decoding = run.decoding()
        precision = hardware.choose_precision(world.device, config.engine.precision)
        weights = read_tensors(run.finished_weights())
        network = stored_network(run, config, len(self.classes), precision)
        self.architecture = factory.Architecture.of(network)
        try:
            network.body.load_state_dict(weights)
        except RuntimeError:
            raise UserError(
                f"{run.weights} is not the model that {run.description} describes. Restore both."
            ) from None
        self.network = network.to(world.device).eval()
        self._scorer = for_inference(self.network)

    def predict(self, files: Iterable[str | os.PathLike[str]]) -> np.ndarray:
        """float32 [files, C] scores from 0 to 1."""
        if isinstance(files, str | os.PathLike):
            files = [files]
        pixels = (self.read(Path(file)) for file in files)
        scores = [np.zeros((0, len(self.classes)), np.float32)]
        while batch := list(islice(pixels, inference_batch(self.world.device))):
            scores.append(self.logits(self.stack(batch)).sigmoid().cpu().numpy())
        return np.concatenate(scores)

    def evaluate(self, data: str | Path, min_support: int = 1, threshold: float | None = None) -> Scorecard:
        """Without a `threshold`, classes are predicted by the run's thresholds, or else from 0.5."""
        return self.evaluator(data, min_support, threshold).scorecard(self.network)

    def evaluator(self, data: str | Path, min_support: int, threshold: float | None) -> Evaluator:
        dataset = self.open(data)
        seen = self.run.trained_on(dataset)
        used = in_force(self.run, threshold)
        return Evaluator(self.loader(dataset), self.classes, self.world, min_support, used, seen)

    def beside(self, folder: str | Path, settings: Mapping[str, Any]) -> "TrainedModel":
        """Another run's model, on the same ranks."""
        return TrainedModel(Run(folder), _config(Run(folder), settings), self.world)

    @torch.no_grad()
    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        """[B, C] from [B, 3, S, S] uint8 images on the model's device."""
        logits = self._scorer(pixels)
        check_finite(logits.sum().cpu().numpy())
        return logits

    def read(self, file: Path) -> np.ndarray:
        """uint8 [S, S, 3], as in validation."""
        try:
            images.check_file_size(file.stat().st_size)
            if not file.is_file():  # Reading a pipe would wait for ever.
                raise UserError("not a regular file")
            return images.decode(file.read_bytes(), self.image_size, decoding=self.decoding)
        except (OSError, UserError) as error:
            raise UserError(f"{file}: {getattr(error, 'strerror', error)}") from None

    def stack(self, pixels: list[np.ndarray]) -> torch.Tensor:
        return hardware.to_device(np.stack(pixels), self.world.device).permute(0, 3, 1, 2)

    def open(self, data: str | Path) -> Dataset:
        return Dataset.open(data, self.config.data.cache_dir, self.config.data.cache_gb).decoded_as(
            self.decoding
        )

    def loader(self, dataset: Dataset) -> Loader:
        """For `logits`. Where training has cached the trunk's tokens of these images, it gives those."""
        data, root = self.config.data, cache_root(self.config.exposure.cache_dir)
        tokens = extraction.cached_tokens(dataset, self.network, self.image_size, root, self.world)
        return tokens or make_loader(dataset, self.image_size, self.world, data.workers, data.decode)


def load_run(folder: str | Path, settings: Mapping[str, Any] | None = None) -> TrainedModel:
    """For this process alone. `settings` are by dotted key, such as `{"engine.device": "cpu"}`."""
    run = Run(folder)
    config = _config(run, settings or {})
    device = hardware.choose_device(config.engine.device, int(os.environ.get("LOCAL_RANK", 0)))
    return TrainedModel(run, config, World(device))


@contextmanager
def open_run(folder: str | Path, settings: Mapping[str, Any]) -> Iterator[TrainedModel]:
    """For a command, on each of its ranks."""
    run = Run(folder)
    config = _config(run, settings)
    with join(config.engine.device, config.engine.timeout_seconds) as world:
        yield TrainedModel(run, config, world)


def _config(run: Run, changes: Mapping[str, Any]) -> Config:
    known = Config().flat()
    description = run.describe()
    locations = description["locations"]  # Whole paths, because the run may be used from another folder.
    stored = description["settings"] | {
        "exposure.weights": locations["backbone"],
        "exposure.cache_dir": locations["cache"],
    }
    kept = {key: value for key, value in stored.items() if key in known and not key.startswith(NOT_INHERITED)}
    if not Path(kept["exposure.cache_dir"] or "").is_dir():
        kept["exposure.cache_dir"] = None
    config = configure(kept | dict(changes))
    if fixed := [key for key in changes if not key.startswith(CHANGEABLE)]:
        raise UserError(
            f"{fixed[0]} was fixed when {run.folder} was trained. "
            f"You can set the keys that begin with {', '.join(CHANGEABLE)}"
        )
    return config
