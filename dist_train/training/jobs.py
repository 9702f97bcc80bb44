"""The jobs that every rank runs: `train`, and `index`, which fills its caches ahead of time."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from filelock import FileLock, Timeout

from dist_train.config.schema import Config
from dist_train.exposure.stage import Exposure, open_exposure
from dist_train.models.network import Network
from dist_train.runs.checkpoints import Checkpoints
from dist_train.runs.folder import LOCK, Run
from dist_train.runtime import agreement, hardware, heartbeat
from dist_train.runtime.files import read_tensors, remove_leftovers, write_json, write_tensors
from dist_train.runtime.interrupts import Stopped
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.training.context import JobContext, begin
from dist_train.training.engines.engine import choose_compile, open_engine
from dist_train.training.initialisation import starting_network
from dist_train.training.loop import Loop
from dist_train.training.metrics_log import MetricsLog
from dist_train.training.validation import Validation
from sharding.errors import UserError
from sharding.order import Order

log = logging.getLogger(__name__)
RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


def index(config: Config) -> None:
    stopwatch = Stopwatch("start-up")
    with begin(config) as job, open_exposure(job.dataset, job.config, job.world, stopwatch) as exposure:
        if exposure.lookups:
            with stopwatch("lookups"):
                exposure.lookups.fill()
        log.info(f"All that loss.name={config.loss.name} needs is cached. {_format(stopwatch.take())}")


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
            if world.run_on_main(run.weights.exists):
                log.info(f"{run.folder} has finished training")
                training.network(fresh=False)
                return training.conclude()
            with _timed(job, run, stopwatch):
                if not (signal := training.take_steps()):
                    return training.conclude()
    # Only here, after all ranks have left together.
    raise Stopped(signal)


@dataclass(frozen=True)
class _Training:
    job: JobContext
    run: Run
    order: Order
    validation: Validation | None
    stopwatch: Stopwatch

    def network(self, fresh: bool) -> Network:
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
        done = world.run_on_main(checkpoints.newest_good)
        if done:
            log.info(f"Resuming from step {done}")
        world.run_on_main(lambda: run.rewind_metrics(done))
        network = self.network(fresh=not done)
        if choose_compile(world.device, config.engine, steps * self.order.batch_size // world.size):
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
                replace(job.loader(job.dataset), lookahead=exposure.lookahead),
                exposure,
                engine,
                checkpoints,
                MetricsLog(run, world, self.order, steps, stopwatch),
                stopwatch,
                (lambda: validation(engine.weights())) if validation else None,
            )
            with stopwatch("training"):
                signal = loop.run(range(done, steps))
            if not signal:
                weights = engine.weights()
                world.run_on_main(lambda: write_tensors(run.weights, weights))
        return signal

    def conclude(self) -> dict[str, Any] | None:
        world, run = self.job.world, self.run
        log.info(f"The model is in {run.weights}")
        if not self.validation:
            return None
        scorecard = self.validation.final(run.weights)
        world.run_on_main(lambda: scorecard.save(run))
        result = scorecard.summary
        log.info(
            f"mAP {result['map']:.2f} on {result['images']:,} images and {result['classes_scored']:,} classes"
        )
        return result

    def _announce(self, exposure: Exposure, network: Network) -> None:
        config, dataset, world = self.job.config, self.job.dataset, self.job.world
        if exposure.lookups and not exposure.lookups.index:
            log.info("All neighbours are cached")
        if exposure.estimates:
            world.run_on_main(lambda: write_json(self.run.estimates, exposure.estimates))
        log.info(
            f"Training {config.model.name} with {config.loss.name} on {len(dataset):,} images and "
            f"{len(dataset.classes):,} classes: {world.size} × {world.device.type}, "
            f"{str(network.precision).removeprefix('torch.')}, batches of {config.train.batch_size}"
            + (f", ZeRO stage {config.engine.zero_stage}" if config.engine.name == "deepspeed" else "")
        )


@contextmanager
def _claim(job: JobContext) -> Iterator[Run]:
    """The run folder as the main rank spells it, locked against other jobs and seen by all ranks."""
    world, folder = job.world, job.config.run.dir
    assert folder
    run = Run(folder) if world.size == 1 else Run(world.run_on_main(lambda: Run(folder).folder.absolute()))

    def claim() -> None:
        if any(os.environ.get(count, "0") != "0" for count in RESTART_COUNTS) and run.description.exists():
            # The main rank of the attempt before may be cut off, and hold the lock until it learns that.
            seconds = job.config.engine.timeout_seconds + 2 * heartbeat.GRACE_SECONDS
            with suppress(Timeout), FileLock(run.folder / LOCK, timeout=seconds):
                pass
        stack.enter_context(run.claim(job.config, job.given, job.dataset))
        remove_leftovers(run.folder)

    with ExitStack() as stack:
        world.run_on_main(claim)
        agreement.check_shared(run.folder, "run.dir", world)
        yield run


@contextmanager
def _timed(job: JobContext, run: Run, stopwatch: Stopwatch) -> Iterator[None]:
    try:
        yield
    finally:
        if job.world.is_main:
            with suppress(OSError):  # On a full disk, this must not hide the error that ended the job.
                log.info(_format(run.add_timings(stopwatch.take())))


def _format(seconds: dict[str, float]) -> str:
    return "Seconds: " + ", ".join(f"{stage} {value:.1f}" for stage, value in seconds.items())
