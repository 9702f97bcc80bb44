"""From a data set to the evidence that its loss needs for each batch."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from dist_train.config.schema import Config
from dist_train.exposure import cache, calibration, extraction
from dist_train.exposure.embeddings import Embeddings
from dist_train.exposure.neighbours.index import Neighbours
from dist_train.exposure.neighbours.lookups import Lookups, open_lookups
from dist_train.exposure.prototypes import class_sums, prototypes_from
from dist_train.exposure.temperatures import Temperatures
from dist_train.losses import LOSSES, Evidence, Needs
from dist_train.runtime import hardware
from dist_train.runtime.files import read_tensors, write_tensors
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.runtime.world import World
from sharding.dataset import Dataset
from sharding.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exposure:
    """A loss's source of evidence. By default it has none."""

    evidence: Callable[[np.ndarray], Evidence] = lambda ids: Evidence()
    """For a batch's sample ids."""
    lookups: Lookups | None = None
    estimates: dict[str, float] = field(default_factory=dict)
    """About the data set, for exposure.json."""

    @property
    def lookahead(self) -> int:
        return self.lookups.lookahead if self.lookups else 0

    def prefetch(self, ids: np.ndarray) -> None:
        if self.lookups:
            self.lookups.prefetch(ids)

    def save_neighbours(self) -> None:
        """Store those found so far, so that nobody searches for them again. All ranks call it."""
        if self.lookups:
            self.lookups.table.merge_journals()


@dataclass
class ExposureStage:
    """What evidence is made from. Each part is computed, or read from the cache, when first used."""

    dataset: Dataset
    config: Config
    world: World
    stopwatch: Stopwatch
    stack: ExitStack

    @cached_property
    def embeddings(self) -> Embeddings:
        with self.stopwatch("embedding"):
            folder = extraction.embed(self.dataset, self.config, self.world)
        return Embeddings(folder, bool(self.config.exposure.centre), self.world.device)

    @cached_property
    def lookups(self) -> Lookups:
        with self.stopwatch("index"):
            return self.stack.enter_context(open_lookups(self.embeddings, self.config.exposure, self.world))

    @cached_property
    def prototypes(self) -> Tensor:
        def compute() -> dict[str, Tensor]:
            return {"prototypes": prototypes_from(class_sums(self.embeddings, self.dataset.labels))}

        return self._cached("prototypes", compute)["prototypes"]

    @cached_property
    def calibration(self) -> calibration.Calibration:
        def compute() -> dict[str, Tensor]:
            found = calibration.calibrate(self.embeddings, self.dataset.labels, self.lookups)
            return {name: torch.as_tensor(value) for name, value in vars(found).items()}

        tensors = self._cached("calibration", compute, calibration.sample(len(self.dataset)))
        share = float(tensors.pop("known_share"))
        return calibration.Calibration(**tensors, known_share=share)

    def neighbours(self, ids: np.ndarray) -> Neighbours:
        with self.stopwatch("waiting for lookups"):
            return self.lookups(ids)

    def soft_targets(self, ids: np.ndarray) -> Tensor:
        """[B, C] the probability that a class is present, where its label is unknown."""
        return self.calibration.probabilities(calibration.smooth(self.embeddings, ids, self.neighbours(ids)))

    def for_loss(self) -> Exposure:
        """What the config's loss needs. Where no label is unknown, that is nothing."""
        needs = LOSSES[self.config.loss.name].needs
        return PROVIDERS[needs](self) if needs and _unknowns(self.dataset) else Exposure()

    def _cached(
        self, kind: str, compute: Callable[[], dict[str, Tensor]], look_up: np.ndarray | None = None
    ) -> dict[str, Tensor]:
        """The main rank computes them, once all have shared the lookups for the images in `look_up`."""
        world, embeddings = self.world, self.embeddings
        inputs = {
            "labels": self.dataset.labels_fingerprint,
            "centre": embeddings.centre,
            "k": self.config.exposure.k,
            "recall": self.config.exposure.recall,
        }
        path = cache.folder(embeddings.folder, kind, world, **inputs) / "tensors.safetensors"
        with self.stopwatch(kind):
            if not world.run_on_main(path.exists):
                if look_up is not None:
                    with self.stopwatch("index"):
                        self.lookups.fill(look_up)
                with cache.filling(path.parent, world):
                    world.run_on_main(lambda: None if path.exists() else write_tensors(path, compute()))
            try:
                return {name: tensor.to(world.device) for name, tensor in read_tensors(path).items()}
            except UserError as error:
                raise UserError(f"{error}. Delete it to have it made again.") from None


def _soft_targets(stage: ExposureStage) -> Exposure:
    fitted = stage.calibration
    known = stage.dataset.labels.totals()[0]
    missing = min(round(known * (1 / fitted.known_share - 1)), _unknowns(stage.dataset))
    log.info(f"{known:,} positives are known, and an estimated {missing:,} are missing")
    estimates = {"known_positives": known, "missing_positives": missing, "known_share": fitted.known_share}
    return Exposure(lambda ids: Evidence(soft_targets=stage.soft_targets(ids)), stage.lookups, estimates)


def _temperatures(stage: ExposureStage, by_labels: bool, by_images: bool) -> Exposure:
    loss, metric = stage.config.loss, stage.config.exposure.metric
    assert loss.beta is not None
    prototypes = stage.prototypes if by_labels else None
    compute = Temperatures(
        stage.dataset.labels, prototypes, metric, loss.beta, loss.gamma, stage.world.device
    )
    return Exposure(
        lambda ids: Evidence(temperatures=compute(ids, stage.neighbours(ids) if by_images else None)),
        stage.lookups if by_images else None,
    )


def _priors(stage: ExposureStage) -> Exposure:
    """The share of the images that hold each class, with the missing positives counted in."""
    if stage.config.loss.max_prior == 1:
        return Exposure()
    known = stage.dataset.labels.positive_counts() / len(stage.dataset)
    priors = hardware.to_device(known / stage.calibration.known_share, stage.world.device).float()
    return Exposure(lambda ids: Evidence(priors=priors.expand(len(ids), -1)))


PROVIDERS: dict[Needs, Callable[[ExposureStage], Exposure]] = {
    Needs.SOFT_TARGETS: _soft_targets,
    Needs.PRIORS: _priors,
    Needs.TEMPERATURES: partial(_temperatures, by_labels=True, by_images=True),
    Needs.LABEL_TEMPERATURES: partial(_temperatures, by_labels=True, by_images=False),
    Needs.IMAGE_TEMPERATURES: partial(_temperatures, by_labels=False, by_images=True),
}


def _unknowns(dataset: Dataset) -> int:
    return len(dataset) * len(dataset.classes) - sum(dataset.labels.totals())


@contextmanager
def open_exposure(dataset: Dataset, config: Config, world: World, stopwatch: Stopwatch) -> Iterator[Exposure]:
    """All ranks call it, with a resolved config."""
    with ExitStack() as stack:
        yield ExposureStage(dataset, config, world, stopwatch, stack).for_loss()
