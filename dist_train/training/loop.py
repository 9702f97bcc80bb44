"""The training loop."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from dist_train import losses
from dist_train.config.schema import Config
from dist_train.exposure.stage import Exposure
from dist_train.runs.checkpoints import Checkpoints
from dist_train.runtime import hardware
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.runtime.world import World
from dist_train.training import optimiser
from dist_train.training.engines.engine import Engine, state_of
from dist_train.training.metrics_log import MetricsLog
from dist_train.training.pairing import pair
from dist_train.training.triggers import Triggers
from sharding.order import Order, Purpose, split_range, uniform
from sharding.stream import Augmentation, Batch, Loader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    config: Config
    world: World
    order: Order
    loader: Loader
    exposure: Exposure
    engine: Engine
    checkpoints: Checkpoints
    metrics: MetricsLog
    stopwatch: Stopwatch
    score: Callable[[], dict[str, Any]] | None
    """Scores the current weights on the validation set, if there is one."""

    def run(self, steps: range) -> int:
        """Take `steps` and return 0, or save at a signal and return its number."""
        config, world = self.config, self.world
        slots = split_range(range(self.order.batch_size), world.rank, world.size)
        augmentation = Augmentation(config.data.min_crop_area, config.data.flip)
        batches = self.loader.train(self.order, steps, slots, augmentation)
        triggers = Triggers(steps, config.checkpoint, world)
        with triggers.catching_signals(), closing(batches), self.metrics.running(steps.start):
            for step in triggers:
                self._step(step, batches, steps.stop)
                if self._validation_due(step):
                    self._validate()
                if triggers.save_due(step):
                    self._save(step + 1)
        if triggers.signal:
            log.info("Stopped and saved at step %d. The same command resumes.", step + 1)
        return triggers.signal

    def _step(self, step: int, batches: Iterator[Batch], total_steps: int) -> None:
        with self.stopwatch("waiting for data"):
            batch = next(batches)
        self.exposure.prefetch(batch.upcoming)
        loss = self._accumulate(step, batch, self.exposure.evidence(batch.ids))
        learning_rate = optimiser.rate_at(step, total_steps, self.config.train)
        self.metrics.add_step(step, learning_rate, loss, self.engine.step(learning_rate))
        if (step + 1) % self.order.steps_per_epoch == 0:
            self.exposure.save_neighbours()

    def _accumulate(self, step: int, batch: Batch, evidence: losses.Evidence) -> torch.Tensor:
        """Gradients of this rank's part of the batch. The ranks' mean of the result is the batch's loss."""
        config, world, order = self.config, self.world, self.order
        # Dropout draws from the step's own seed, so that a resumed run draws the same.
        torch.manual_seed(int(uniform(config.train.seed, Purpose.MODEL, step, world.rank)[0] * 2**53))
        inputs, labels = batch.images, self.loader.dataset.labels.dense(batch.ids)
        if inputs.ndim == 3 and uniform(config.train.seed, Purpose.PAIRING, step)[0] < config.train.pairing:
            inputs, labels, evidence = pair(inputs, labels, evidence)
        labels[~batch.real] = -1  # A repeat must not compete with real unknowns in the losses that select.
        epoch, images = step // order.steps_per_epoch, order.real_samples(step)
        weights = (batch.real * world.size / images).astype(np.float32)
        count = micro_batches(order.batch_size, config.train.micro_batch_size, world.size)

        def loss(rows: slice, logits: torch.Tensor) -> torch.Tensor:
            own = evidence.map(lambda part: part[rows])
            context = losses.Context(config.loss, own, epoch, images / count, world.concatenate)
            entries = losses.entry_losses(logits, hardware.to_device(labels[rows], world.device), context)
            total = entries.sum(1) @ hardware.to_device(weights[rows], world.device)
            # Engines judge a step by its gradient. The factor is 1, or NaN if the loss is not finite.
            return total * (1 + 0 * total.detach())

        values = []
        for number in range(count):
            part = split_range(range(len(batch.ids)), number, count)
            rows = slice(part.start, part.stop)
            values.append(self.engine.accumulate(inputs[rows], partial(loss, rows), number + 1 == count))
        return torch.stack(values).sum()

    def _validation_due(self, step: int) -> bool:
        epochs, within = divmod(step + 1, self.order.steps_per_epoch)
        every = self.config.train.validate_every_epochs
        return not within and (epochs == self.config.train.epochs or bool(every and epochs % every == 0))

    def _validate(self) -> None:
        if self.score:
            self.metrics.add_validation(self.score()["map"])

    def _save(self, step: int) -> None:
        with self.stopwatch("checkpoints"):
            self.metrics.flush()
            self.exposure.save_neighbours()
            state = state_of(self.engine, self.world)
            self.world.run_on_main(lambda: self.checkpoints.save(step, state))


def micro_batches(batch_size: int, micro_batch_size: int, ranks: int) -> int:
    """All ranks cut their parts of a batch into this many, none of them empty."""
    return min(-(-batch_size // (ranks * micro_batch_size)), batch_size // ranks)
