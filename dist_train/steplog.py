"""A row of metrics for every step, fetched from the device only now and then."""

import importlib.util
import time
from typing import Any

import torch

from dist_train.run import Run
from dist_train.world import World
from sharding.errors import UserError

FLUSH_STEPS = 20
MAX_SKIPPED = 20
PRINT_SECONDS = 10


class StepLog:
    def __init__(self, run: Run, world: World, steps: int) -> None:
        self.run, self.world, self.steps = run, world, steps
        self.rows: list[dict[str, Any]] = []
        self.values: list[torch.Tensor] = []
        self.skipped = 0
        self.unprinted: list[dict[str, Any]] = []
        self.printed_at = time.monotonic()
        self.board = None
        # A training host may have little more than torch, and metrics.jsonl holds the same numbers.
        if world.leads and importlib.util.find_spec("tensorboard"):
            from dist_train.board import Board

            self.board = Board(run.board)

    def add(self, row: dict[str, Any], loss: torch.Tensor, updated: torch.Tensor) -> None:
        """`loss` is this rank's; the ranks' mean is logged. All ranks call it."""
        self.rows.append(row)
        self.values.append(torch.stack([loss, updated.to(loss)]))
        if len(self.rows) >= FLUSH_STEPS:
            self.flush()

    def flush(self) -> None:
        if not self.rows:
            return
        rows, values = self.rows, self.world.sum(torch.stack(self.values)) / self.world.size
        self.rows, self.values = [], []
        for row, (loss, updated) in zip(rows, values.tolist(), strict=True):
            row["loss"] = loss if updated else None
            self.skipped = 0 if updated else self.skipped + 1
        if self.world.leads:
            self.run.append_metrics(rows)
            if self.board:
                self.board.append(rows)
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
        self.world.say(
            f"epoch {last['epoch']}  step {last['step']}/{self.steps}"
            + (f"  loss {sum(losses) / len(losses):.3f}" if losses else "")
            + f"  {images / seconds:.0f} images/s"
            + f"  waiting: data {data / seconds:.0%}, lookups {lookups / seconds:.0%}"
            + (f"  {len(rows) - len(losses)} steps skipped as not finite" if len(losses) < len(rows) else "")
            + (f"  mAP {last['map']:.1f}" if "map" in last else "")
        )
