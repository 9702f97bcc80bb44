"""From a data set to the evidence that its loss needs for each batch."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from dist_train.config import Config
from dist_train.exposure import classes, embeddings
from dist_train.exposure.index import Neighbours
from dist_train.exposure.neighbours import Lookups, open_lookups
from dist_train.exposure.space import Space
from dist_train.exposure.temperatures import Temperatures
from dist_train.stopwatch import Stopwatch
from dist_train.world import World
from sharding.dataset import Dataset

Evidence = Callable[[np.ndarray, Neighbours | None], torch.Tensor | None]


@dataclass(frozen=True)
class Exposure:
    evidence: Evidence = lambda ids, neighbours: None
    """From a batch's ids and neighbours to what its loss takes."""
    lookups: Lookups | None = None
    findings: dict[str, float] = field(default_factory=dict)
    """What the stage has estimated about the data set."""

    def neighbours(self, batches: Iterable[np.ndarray]) -> Iterator[Neighbours | None]:
        return self.lookups.stream(batches) if self.lookups else itertools.repeat(None)

    def keep_answers(self) -> None:
        """Store the answers so far, so that nobody asks for them again. All ranks call it."""
        if self.lookups:
            self.lookups.table.fold()


@contextmanager
def open_exposure(dataset: Dataset, config: Config, world: World, stopwatch: Stopwatch) -> Iterator[Exposure]:
    """All ranks call it, with a resolved config. Work that the caches hold is not repeated."""
    with ExitStack() as stack:
        yield _prepare(dataset, config, world, stopwatch, stack)


def _prepare(
    dataset: Dataset, config: Config, world: World, stopwatch: Stopwatch, stack: ExitStack
) -> Exposure:
    loss, exposure, labels = config.loss, config.exposure, dataset.labels
    if loss.name != "se":
        return Exposure()
    assert loss.beta is not None and exposure.centre is not None
    with stopwatch("embedding"):
        space = Space(embeddings.embed(dataset, config, world), exposure.centre, world.device)
    with stopwatch("index"):
        lookups = stack.enter_context(open_lookups(space, exposure, world))
        prototypes = classes.prototypes(classes.class_sums(space, labels))
    return Exposure(
        Temperatures(labels, prototypes, exposure.metric, loss.beta, loss.gamma, world.device), lookups
    )
