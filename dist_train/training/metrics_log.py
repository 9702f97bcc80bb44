"""A row of metrics for every step, fetched from the device only now and then."""

import importlib.util
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dist_train.runs.folder import Run
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.runtime.world import World
from dist_train.training.trackers import open_trackers
from sharding.errors import UserError
from sharding.order import Order
from sharding.progress import progress

log = logging.getLogger(__name__)
FLUSH_STEPS = 20
MAX_SKIPPED = 20
PRINT_SECONDS = 10
STAGES = ("training", "waiting for data", "waiting for lookups")


class MetricsLog:
    def __init__(self, run: Run, world: World, order: Order, steps: int, stopwatch: Stopwatch) -> None:
        self.run, self.world, self.order, self.steps, self.stopwatch = run, world, order, steps, stopwatch
        self.rows: list[dict[str, Any]] = []
        self.values: list[torch.Tensor] = []
        self.skipped = 0
        self.unprinted: list[dict[str, Any]] = []
        self.printed_at = time.monotonic()
        self.board = None
        # A training host may have little more than torch, and metrics.jsonl holds the same numbers.
        if world.is_main and importlib.util.find_spec("tensorboard"):
            from dist_train.training.tensorboard_log import TensorBoardLog

            self.board = TensorBoardLog(run.board)

    @contextmanager
    def running(self, done: int) -> Iterator[None]:
        """Time the steps that follow the first `done`, and show their progress."""
        self.clocks = self.stopwatch.read(*STAGES)
        with (
            open_trackers(self.run, self.world.is_main) as self.track,
            progress("Training", self.steps, done, self.world.is_main) as self.advance,
        ):
            yield

    def add_step(self, step: int, learning_rate: float, loss: torch.Tensor, grad_norm: torch.Tensor) -> None:
        """`loss` is this rank's; the ranks' mean is logged. All ranks call it.

        A step's seconds run from the end of the one before, so that every wait for the device is in one.
        """
        if len(self.rows) >= FLUSH_STEPS:
            self.flush()
        before, self.clocks = self.clocks, self.stopwatch.read(*STAGES)
        computing, data, lookups = (now - then for now, then in zip(self.clocks, before, strict=True))
        images, seconds = self.order.real_samples(step), computing + data + lookups
        self.rows.append(
            {
                "step": step + 1,
                "epoch": step // self.order.steps_per_epoch + 1,
                "learning_rate": learning_rate,
                "images": images,
                "images_per_second": round(images / seconds, 1),
                "seconds": round(seconds, 6),
                "data_seconds": round(data, 6),
                "lookup_seconds": round(lookups, 6),
            }
        )
        self.values.append(torch.stack([loss, grad_norm]))
        self.advance(1)

    def add_validation(self, mean_ap: float) -> None:
        """To the row of the latest step."""
        self.rows[-1]["map"] = mean_ap
        self.flush()

    def flush(self) -> None:
        if not self.rows:
            return
        rows, values = self.rows, self.world.sum(torch.stack(self.values)) / self.world.size
        self.rows, self.values = [], []
        for row, (loss, grad_norm) in zip(rows, values.tolist(), strict=True):
            updated = math.isfinite(grad_norm)
            row["loss"], row["grad_norm"] = (loss, grad_norm) if updated else (None, None)
            self.skipped = 0 if updated else self.skipped + 1
        if self.world.is_main:
            self.run.append_metrics(rows)
            if self.board:
                self.board.append(rows)
            self.track(rows)
            self._print(rows)
        if self.skipped >= min(MAX_SKIPPED, self.steps):
            raise UserError(
                f"The loss or its gradient has not been finite for {self.skipped} steps, up to step "
                f"{rows[-1]['step']}; none of them changed a weight. "
                "Lower train.learning_rate, in a new run.dir."
            )

    def _print(self, rows: list[dict[str, Any]]) -> None:
        self.unprinted += rows
        last = rows[-1]
        if (
            time.monotonic() - self.printed_at < PRINT_SECONDS
            and "map" not in last
            and last["step"] < self.steps
        ):
            return
        rows, self.unprinted, self.printed_at = self.unprinted, [], time.monotonic()
        images, seconds, data, lookups = (
            sum(row[key] for row in rows) for key in ("images", "seconds", "data_seconds", "lookup_seconds")
        )
        losses = [row["loss"] for row in rows if row["loss"] is not None]
        log.info(
            f"epoch {last['epoch']}  step {last['step']}/{self.steps}"
            + (f"  loss {sum(losses) / len(losses):.3f}" if losses else "")
            + f"  {images / seconds:.0f} images/s"
            + f"  waiting: data {data / seconds:.0%}, lookups {lookups / seconds:.0%}"
            + (f"  {len(rows) - len(losses)} steps skipped as not finite" if len(losses) < len(rows) else "")
            + (f"  mAP {last['map']:.1f}" if "map" in last else "")
        )
