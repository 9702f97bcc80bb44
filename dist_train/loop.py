"""The training loop."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from dist_train import hardware, losses, optimiser
from dist_train.checkpoints import Checkpoints
from dist_train.config import Config
from dist_train.engines import Engine, state_of
from dist_train.exposure.stage import Exposure
from dist_train.interrupts import on_signal
from dist_train.steplog import StepLog
from dist_train.stopwatch import Stopwatch
from dist_train.world import World
from sharding.order import Draw, Order, share, uniform
from sharding.stream import Augmentation, Batch, Loader


@dataclass(frozen=True)
class Loop:
    config: Config
    world: World
    order: Order
    loader: Loader
    exposure: Exposure
    engine: Engine
    checkpoints: Checkpoints
    log: StepLog
    stopwatch: Stopwatch
    validate: Callable[[], dict[str, Any]] | None

    def run(self, steps: range) -> int:
        """Take `steps` and return 0, or save at a signal and return its number."""
        config, world, order, stopwatch = self.config, self.world, self.order, self.stopwatch
        lanes = share(range(order.batch_size), world.rank, world.size)
        batches = self.loader.train(
            order, steps, lanes, Augmentation(config.data.min_crop_area, config.data.flip)
        )
        signals: list[int] = []
        saved_at = time.monotonic()
        with on_signal(signals.append), closing(batches):
            for step in steps:
                epoch, position = divmod(step, order.steps_per_epoch)
                if position == 0 or step == steps.start:
                    rest = range(step, (epoch + 1) * order.steps_per_epoch)
                    lookups = self.exposure.neighbours(
                        i for part in order.rounds(rest, lanes) for i in part.ids
                    )
                # Signals and clocks differ between ranks, so they vote on when to save and to stop.
                overdue = time.monotonic() - saved_at > 60 * config.checkpoint.every_minutes
                votes = world.vote(max(signals, default=0), overdue)

                began = time.perf_counter()
                with stopwatch("waiting for data"):
                    batch = next(batches)
                loaded = time.perf_counter()
                with stopwatch("waiting for lookups"):
                    neighbours = next(lookups)
                answered = time.perf_counter()
                loss = self._accumulate(step, batch, self.exposure.evidence(batch.ids, neighbours))
                learning_rate = optimiser.rate_at(step, steps.stop, config.train)
                updated = self.engine.step(learning_rate)
                stop, save = votes()
                seconds = time.perf_counter() - began

                row = {
                    "step": step + 1,
                    "epoch": epoch + 1,
                    "learning_rate": learning_rate,
                    "images": order.real_samples(step),
                    "images_per_second": round(order.real_samples(step) / seconds, 1),
                    "seconds": round(seconds, 6),
                    "data_seconds": round(loaded - began, 6),
                    "lookup_seconds": round(answered - loaded, 6),
                }
                if position + 1 == order.steps_per_epoch:
                    row |= self._end_epoch(epoch + 1)
                self.log.add(row, loss, updated)
                if "map" in row:
                    self.log.flush()
                every = config.checkpoint.every_steps
                if stop or save or step + 1 == steps.stop or (every and (step + 1) % every == 0):
                    self._save(step + 1)
                    saved_at = time.monotonic()
                if stop and step + 1 < steps.stop:
                    world.say(f"Stopped and saved at step {step + 1}. The same command resumes.")
                    return stop
        return 0

    def _accumulate(self, step: int, batch: Batch, evidence: torch.Tensor | None) -> torch.Tensor:
        """Gradients of this rank's part of the batch. The ranks' mean of the result is the batch's loss."""
        config, world, order = self.config, self.world, self.order
        # Dropout draws from the step's own seed, so that a resumed run draws the same.
        torch.manual_seed(int(uniform(config.train.seed, Draw.MODEL, step, world.rank)[0] * 2**53))
        labels = self.loader.dataset.labels.dense(batch.ids)
        labels[~batch.real] = -1  # A repeat must not compete with real unknowns in the losses that select.
        epoch, images = step // order.steps_per_epoch, order.real_samples(step)
        weights = (batch.real * world.size / images).astype(np.float32)
        # All ranks cut their parts into as many micro-batches, none of them empty.
        most = world.size * config.train.micro_batch_size
        count = min(-(-order.batch_size // most), order.batch_size // world.size)

        def loss(rows: slice, logits: torch.Tensor) -> torch.Tensor:
            own = None if evidence is None else evidence[rows]
            context = losses.Context(config.loss, own, epoch, images / count, world.concatenate)
            entries = losses.entry_losses(logits, hardware.to_device(labels[rows], world.device), context)
            total = entries.sum(1) @ hardware.to_device(weights[rows], world.device)
            # Engines judge a step by its gradient. The factor is 1, or NaN if the loss is not finite.
            return total * (1 + 0 * total.detach())

        values = []
        for number in range(count):
            part = share(range(len(batch.ids)), number, count)
            rows = slice(part.start, part.stop)
            values.append(
                self.engine.accumulate(batch.images[rows], partial(loss, rows), number + 1 == count)
            )
        return torch.stack(values).sum()

    def _end_epoch(self, epochs_done: int) -> dict[str, float]:
        self.exposure.keep_answers()
        train = self.config.train
        due = train.validate_every_epochs and epochs_done % train.validate_every_epochs == 0
        if self.validate and (due or epochs_done == train.epochs):
            return {"map": self.validate()["map"]}
        return {}

    def _save(self, step: int) -> None:
        with self.stopwatch("checkpoints"):
            self.log.flush()
            self.exposure.keep_answers()
            state = state_of(self.engine, self.world)
            self.world.lead(lambda: self.checkpoints.save(step, state))
