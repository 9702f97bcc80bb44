"""The jobs that every rank runs: `train`, and `index`, which fills its caches ahead of time."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from filelock import FileLock, Timeout

from dist_train import agreement, hardware, heartbeat, model
from dist_train.checkpoints import Checkpoints, read_tensors, remove_leftovers, write_tensors
from dist_train.config import Config
from dist_train.engines import open_engine
from dist_train.exposure.stage import Exposure, open_exposure
from dist_train.interrupts import Stopped
from dist_train.loop import Loop
from dist_train.run import LOCK, Run, write_json
from dist_train.setting import Setting, begin
from dist_train.starting import starting_network
from dist_train.steplog import StepLog
from dist_train.stopwatch import Stopwatch
from dist_train.validation import Validation
from sharding.errors import UserError
from sharding.order import Order

RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


def index(config: Config) -> None:
    stopwatch = Stopwatch("start-up")
    with begin(config) as job, open_exposure(job.dataset, job.config, job.world, stopwatch) as exposure:
        if exposure.lookups:
            with stopwatch("lookups"):
                exposure.lookups.fill()
        job.world.say(f"All that loss.name={config.loss.name} needs is cached. {_format(stopwatch.take())}")


def train(config: Config) -> dict[str, Any] | None:
    """Begin or resume the run in `run.dir`. Returns the content of eval.json, if there is a `data.val`."""
    if not config.run.dir:
        raise UserError("run.dir is not set. Add run.dir=FOLDER, for the model and its checkpoints.")
    stopwatch = Stopwatch("start-up")
    with begin(config) as job:
        world, order = job.world, job.order()
        validation = Validation(job, stopwatch) if config.data.val else None
        with _claim(job) as run:
            training = _Training(job, run, order, validation, stopwatch)
            if world.lead(run.weights.exists):
                world.say(f"{run.folder} has finished training")
                training.network(fresh=False)
                return training.conclude()
            with _timed(job, run, stopwatch):
                if not (signal := training.take_steps()):
                    return training.conclude()
    # Only here, after all ranks have left together.
    raise Stopped(signal)


@dataclass(frozen=True)
class _Training:
    job: Setting
    run: Run
    order: Order
    validation: Validation | None
    stopwatch: Stopwatch

    def network(self, fresh: bool) -> model.Network:
        job = self.job
        precision = hardware.choose_precision(job.world.device, job.config.engine.precision)
        network = starting_network(job.config, job.dataset, precision, fresh)
        if self.validation:
            self.validation.copy(network)
        return network

    def take_steps(self) -> int:
        """From the newest good checkpoint to the model file, or to a signal, whose number is returned."""
        job, run, validation, stopwatch = self.job, self.run, self.validation, self.stopwatch
        config, world = job.config, job.world
        steps = self.order.steps_per_epoch * config.train.epochs
        checkpoints = Checkpoints(run.checkpoints, config.checkpoint.keep)
        done = world.lead(checkpoints.newest_good)
        if done:
            world.say(f"Resuming from step {done}")
        world.lead(lambda: run.rewind_metrics(done))
        network = self.network(fresh=not done)
        if hardware.choose_compile(world.device, config.engine, steps * self.order.batch_size // world.size):
            network.compile(dynamic=False)
        with (
            open_engine(
                network, config, world, read_tensors(checkpoints.path(done)) if done else {}
            ) as engine,
            open_exposure(job.dataset, config, world, stopwatch) as exposure,
        ):
            self._announce(exposure, network)
            loop = Loop(
                config,
                world,
                self.order,
                job.loader(job.dataset),
                exposure,
                engine,
                checkpoints,
                StepLog(run, world, steps),
                stopwatch,
                (lambda: validation(engine.weights())) if validation else None,
            )
            with stopwatch("training"):
                signal = loop.run(range(done, steps))
            if not signal:
                weights = engine.weights()
                world.lead(lambda: write_tensors(run.weights, weights))
        return signal

    def conclude(self) -> dict[str, Any] | None:
        world, run = self.job.world, self.run
        world.say(f"The model is in {run.weights}")
        if not self.validation:
            return None
        scorecard = self.validation.final(run.weights)
        world.lead(lambda: run.store(scorecard))
        result = scorecard.summary
        world.say(
            f"mAP {result['map']:.2f} on {result['images']:,} images and {result['classes_scored']:,} classes"
        )
        return result

    def _announce(self, exposure: Exposure, network: model.Network) -> None:
        config, dataset, world = self.job.config, self.job.dataset, self.job.world
        if exposure.lookups and not exposure.lookups.index:
            world.say("All neighbours are cached")
        if exposure.findings:
            world.lead(lambda: write_json(self.run.findings, exposure.findings))
        world.say(
            f"Training {config.model.name} with {config.loss.name} on {len(dataset):,} images and "
            f"{len(dataset.classes):,} classes: {world.size} × {world.device.type}, "
            f"{str(network.precision).removeprefix('torch.')}, batches of {config.train.batch_size}"
            + (f", ZeRO stage {config.engine.zero_stage}" if config.engine.name == "deepspeed" else "")
        )


@contextmanager
def _claim(job: Setting) -> Iterator[Run]:
    """The run folder as the first rank spells it, locked against other jobs and seen by all ranks."""
    world, folder = job.world, job.config.run.dir
    assert folder
    run = Run(folder) if world.size == 1 else Run(world.lead(lambda: Run(folder).folder.absolute()))

    def claim() -> None:
        if any(os.environ.get(count, "0") != "0" for count in RESTART_COUNTS) and run.description.exists():
            # The first rank of the attempt before may be cut off, and hold the lock until it learns that.
            seconds = job.config.engine.timeout_seconds + 2 * heartbeat.GRACE_SECONDS
            with suppress(Timeout), FileLock(run.folder / LOCK, timeout=seconds):
                pass
        stack.enter_context(run.claim(job.config, job.dataset))
        remove_leftovers(run.folder)

    with ExitStack() as stack:
        world.lead(claim)
        agreement.check_shared(run.folder, "run.dir", world)
        yield run


@contextmanager
def _timed(job: Setting, run: Run, stopwatch: Stopwatch) -> Iterator[None]:
    try:
        yield
    finally:
        if job.world.leads:
            with suppress(OSError):  # On a full disk, this must not hide the error that ended the job.
                job.world.say(_format(run.add_timings(stopwatch.take())))


def _format(seconds: dict[str, float]) -> str:
    return "Seconds: " + ", ".join(f"{stage} {value:.1f}" for stage, value in seconds.items())
