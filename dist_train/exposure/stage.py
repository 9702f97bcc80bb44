"""From a data set to the evidence that its loss needs for each batch."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dist_train.config.schema import Config, ExposureConfig
from dist_train.exposure import cache, extraction, names, soft_targets
from dist_train.exposure.calibration.estimate import Calibration
from dist_train.exposure.embeddings import Embeddings
from dist_train.exposure.neighbours.index import Neighbours
from dist_train.exposure.neighbours.lookups import Lookups, open_lookups
from dist_train.exposure.prototypes import class_sums, prototypes_from
from dist_train.exposure.teacher import Teacher
from dist_train.exposure.temperatures import Temperatures
from dist_train.exposure.views import Views
from dist_train.losses import LOSSES, Evidence, Needs
from dist_train.runtime.files import read_json, read_tensors, write_tensors
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.runtime.world import World
from sharding.dataset import Dataset
from sharding.errors import Damaged

log = logging.getLogger(__name__)
TRUSTED = 0.5
"""From this trust on, a name counts as trusted in the log."""


@dataclass(frozen=True)
class Exposure:
    """A loss's source of evidence. By default it has none."""

    evidence: Callable[[np.ndarray], Evidence] = lambda ids: Evidence()
    """For a batch's sample ids."""
    lookups: Lookups | None = None
    estimates: dict[str, Any] = field(default_factory=dict)
    """About the data set, for exposure.json."""
    prevalences: np.ndarray | None = None
    """[C] the estimated share of the images that hold each class."""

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
            if not self.world.is_main:
                return {}
            return {"prototypes": prototypes_from(class_sums(self.embeddings, self.dataset.labels))}

        return self._cached("prototypes", self.embeddings.folder, compute, self._label_inputs())["prototypes"]

    @cached_property
    def names(self) -> Tensor | None:
        """[C, D] text embeddings of the classes, if the backbone has a text tower and may use it."""
        exposure, classes = self.config.exposure, self.dataset.classes
        if not (model := self.world.main_first(lambda: names.text_model(exposure))):
            return None
        inputs = {
            "backbone": exposure.backbone,
            "weights": read_json(self.embeddings.folder / cache.INPUTS)["weights"],
            "prompts": hashlib.sha256(json.dumps(list(map(names.prompts, classes))).encode()).hexdigest(),
        }
        root = self.embeddings.folder.parent
        return self._cached(
            "names", root, lambda: {"names": names.embed_names(model, classes, self.world)}, inputs
        )["names"]

    @cached_property
    def views(self) -> Views:
        neighbours = None if self.embeddings.stored_regions else self.neighbours
        if neighbours:
            _ = self.lookups  # All ranks open them together, and not when one first asks.
        return Views(self.embeddings, len(self.dataset.classes), neighbours)

    @cached_property
    def teacher(self) -> Teacher:
        def compute() -> dict[str, Tensor]:
            if self.views.neighbours:
                with self.stopwatch("index"):
                    self.lookups.fill(soft_targets.fitted_on(self.dataset.labels))
            return vars(soft_targets.fit_teacher(self.views, self.dataset.labels, self.names, self.world))

        return Teacher(**self._cached("teacher", self.embeddings.folder, compute, self._teacher_inputs()))

    @cached_property
    def calibration(self) -> Calibration:
        def compute() -> dict[str, Tensor]:
            return vars(soft_targets.calibrate(self.teacher, self.views, self.dataset.labels, self.world))

        folder = self.embeddings.folder
        return Calibration(**self._cached("calibration", folder, compute, self._teacher_inputs()))

    def neighbours(self, ids: np.ndarray) -> Neighbours:
        with self.stopwatch("waiting for lookups"):
            return self.lookups(ids)

    def for_loss(self) -> Exposure:
        """What the config's loss needs. Where no label is unknown, that is nothing."""
        needs = LOSSES[self.config.loss.name].needs
        return PROVIDERS[needs](self) if needs and _unknowns(self.dataset) else Exposure()

    def _label_inputs(self) -> dict[str, Any]:
        return {"labels": self.dataset.labels_fingerprint, "centre": self.embeddings.centre}

    def _teacher_inputs(self) -> dict[str, Any]:
        exposure = self.config.exposure
        return self._label_inputs() | {
            "templates": names.TEMPLATES if exposure.names else None,
            "k": exposure.k,
            "recall": exposure.recall,
            "constants": soft_targets.constants(),
        }

    def _cached(
        self, kind: str, parent: Path, compute: Callable[[], dict[str, Tensor]], inputs: dict[str, Any]
    ) -> dict[str, Tensor]:
        """All ranks run `compute` if the tensors are missing, and the main rank's result is kept."""
        world = self.world
        path = cache.folder(parent, kind, world, **inputs) / "tensors.safetensors"
        with self.stopwatch(kind):
            if not world.run_on_main(path.exists):
                with cache.filling(path.parent, world):
                    if not world.run_on_main(path.exists):
                        tensors = compute()
                        world.run_on_main(lambda: write_tensors(path, tensors))
            try:
                return {name: tensor.to(world.device) for name, tensor in read_tensors(path).items()}
            except Damaged as error:
                raise Damaged(f"{error}. Delete it to have it made again.") from None


def _soft_targets(stage: ExposureStage) -> Exposure:
    views, teacher, calibration = stage.views, stage.teacher, stage.calibration
    known, missing = stage.dataset.labels.totals()[0], calibration.missing()
    low, high = math.floor(missing.low), math.ceil(missing.high)
    estimates: dict[str, Any] = {
        "known_positives": known,
        "missing_positives": round(missing.estimate),
        "missing_positives_low": low,
        "missing_positives_high": high,
        "undetermined": missing.undetermined,
        "known_share": known / max(known + missing.estimate, 1),
    }
    log.info(
        f"{known:,} positives are known, and an estimated {missing.estimate:,.0f} are missing"
        + (". The labels cannot tell: it may be" if missing.undetermined else ":")
        + f" from {low:,} to {high:,}"
    )
    if len(teacher.names):
        estimates["names_trusted"] = trusted = int((teacher.trust >= TRUSTED).sum())
        log.info(f"{trusted:,} of the {len(teacher.trust):,} class names are trusted")
    return Exposure(
        lambda ids: Evidence(soft_targets=soft_targets.probabilities(ids, teacher, calibration, views)),
        lookups=stage.lookups if views.neighbours else None,
        estimates=estimates | {"constants": soft_targets.constants()},
        prevalences=calibration.prevalences.double().clamp(1e-7, 1 - 1e-7).cpu().numpy(),
    )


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
    priors = stage.calibration.prevalences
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
def open_stage(
    dataset: Dataset, config: Config, world: World, stopwatch: Stopwatch
) -> Iterator[ExposureStage]:
    """All ranks call it, with a resolved config."""
    with ExitStack() as stack:
        yield ExposureStage(dataset, config, world, stopwatch, stack)


def can_teach(dataset: Dataset, exposure: ExposureConfig) -> bool:
    """Whether the teacher has anything to go by: a known positive, or the classes' names."""
    return dataset.labels.totals()[0] > 0 or (_unknowns(dataset) > 0 and bool(names.text_model(exposure)))
