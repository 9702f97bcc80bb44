"""From a data set to the evidence that its loss needs for each batch."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dist_train import hardware
from dist_train.checkpoints import read_tensors, write_tensors
from dist_train.config import Config
from dist_train.exposure import cache, calibration, classes, embeddings
from dist_train.exposure.index import Neighbours
from dist_train.exposure.neighbours import Lookups, open_lookups
from dist_train.exposure.space import Space
from dist_train.exposure.temperatures import Temperatures
from dist_train.stopwatch import Stopwatch
from dist_train.world import World
from sharding.dataset import Dataset
from sharding.errors import UserError


@dataclass(frozen=True)
class Exposure:
    evidence: Callable[[np.ndarray, Neighbours | None], Tensor | None] = lambda ids, neighbours: None
    """From a batch's ids and neighbours to the [B, C] evidence that its loss takes."""
    lookups: Lookups | None = None
    findings: dict[str, float] = field(default_factory=dict)
    """What the stage has estimated about the data set."""

    def neighbours(self, batches: Iterable[np.ndarray]) -> Iterator[Neighbours | None]:
        return self.lookups.stream(batches) if self.lookups else itertools.repeat(None)

    def keep_answers(self) -> None:
        """Store the answers so far, so that nobody asks for them again. All ranks call it."""
        if self.lookups:
            self.lookups.table.fold()


@dataclass
class Sources:
    """What evidence is made from. Each part is computed, or read from the cache, when first used."""

    dataset: Dataset
    config: Config
    world: World
    stopwatch: Stopwatch
    stack: ExitStack

    @cached_property
    def space(self) -> Space:
        with self.stopwatch("embedding"):
            folder = embeddings.embed(self.dataset, self.config, self.world)
        return Space(folder, bool(self.config.exposure.centre), self.world.device)

    @cached_property
    def lookups(self) -> Lookups:
        with self.stopwatch("index"):
            return self.stack.enter_context(open_lookups(self.space, self.config.exposure, self.world))

    @cached_property
    def prototypes(self) -> Tensor:
        def compute() -> dict[str, Tensor]:
            return {"prototypes": classes.prototypes(classes.class_sums(self.space, self.dataset.labels))}

        return self._cached("prototypes", compute)["prototypes"]

    @cached_property
    def calibration(self) -> calibration.Calibration:
        def compute() -> dict[str, Tensor]:
            found = calibration.calibrate(self.space, self.dataset.labels, self.lookups)
            return {name: torch.as_tensor(value) for name, value in vars(found).items()}

        tensors = self._cached("calibration", compute, calibration.sample(len(self.dataset)))
        share = float(tensors.pop("known_share"))
        return calibration.Calibration(**tensors, known_share=share)

    def _cached(
        self, kind: str, compute: Callable[[], dict[str, Tensor]], look_up: np.ndarray | None = None
    ) -> dict[str, Tensor]:
        """The first rank computes them, once all have shared the lookups for the images in `look_up`."""
        world, space = self.world, self.space
        inputs = {
            "labels": self.dataset.labels_fingerprint,
            "centre": space.centre,
            "k": self.config.exposure.k,
            "recall": self.config.exposure.recall,
        }
        path = cache.folder(space.folder, kind, world, **inputs) / "tensors.safetensors"
        with self.stopwatch(kind):
            if not world.lead(path.exists):
                if look_up is not None:
                    with self.stopwatch("index"):
                        self.lookups.fill(look_up)
                with cache.filling(path.parent, world):
                    world.lead(lambda: None if path.exists() else write_tensors(path, compute()))
            try:
                return {name: tensor.to(world.device) for name, tensor in read_tensors(path).items()}
            except UserError as error:
                raise UserError(f"{error}. Delete it to have it made again.") from None


def _soft_targets(sources: Sources) -> Exposure:
    fitted, space = sources.calibration, sources.space
    known = sources.dataset.labels.totals()[0]
    missing = min(round(known * (1 / fitted.known_share - 1)), _unknowns(sources.dataset))
    sources.world.say(f"{known:,} positives are known, and an estimated {missing:,} are missing")

    def chances(ids: np.ndarray, neighbours: Neighbours | None) -> Tensor:
        assert neighbours
        return fitted.chances(calibration.smooth(space, ids, neighbours))

    findings = {"known_positives": known, "missing_positives": missing, "known_share": fitted.known_share}
    return Exposure(chances, sources.lookups, findings)


def _temperatures(sources: Sources) -> Exposure:
    loss, metric = sources.config.loss, sources.config.exposure.metric
    assert loss.beta is not None
    prototypes = None if loss.name == "se-i" else sources.prototypes
    temperatures = Temperatures(
        sources.dataset.labels, prototypes, metric, loss.beta, loss.gamma, sources.world.device
    )
    return Exposure(temperatures, None if loss.name == "se-l" else sources.lookups)


def _priors(sources: Sources) -> Exposure:
    """The share of the images that hold each class, with the missing positives counted in."""
    if sources.config.loss.max_prior == 1:
        return Exposure()
    known = sources.dataset.labels.positive_counts() / len(sources.dataset)
    priors = hardware.to_device(known / sources.calibration.known_share, sources.world.device).float()
    return Exposure(lambda ids, neighbours: priors.expand(len(ids), -1))


EVIDENCE: dict[str, Callable[[Sources], Exposure]] = {
    "cse": _soft_targets,
    "se": _temperatures,
    "se-l": _temperatures,
    "se-i": _temperatures,
    "pasl": _priors,
}


def _unknowns(dataset: Dataset) -> int:
    return len(dataset) * len(dataset.classes) - sum(dataset.labels.totals())


@contextmanager
def open_exposure(dataset: Dataset, config: Config, world: World, stopwatch: Stopwatch) -> Iterator[Exposure]:
    """All ranks call it, with a resolved config. Where no label is unknown, no evidence is needed."""
    with ExitStack() as stack:
        if config.loss.name in EVIDENCE and _unknowns(dataset):
            yield EVIDENCE[config.loss.name](Sources(dataset, config, world, stopwatch, stack))
        else:
            yield Exposure()
