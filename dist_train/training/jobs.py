"""The jobs that every rank runs: `train`, and `index`, which fills its caches ahead of time."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from filelock import Timeout

from dist_train import losses
from dist_train.config.schema import Config
from dist_train.evaluation import held_out
from dist_train.exposure import extraction, names
from dist_train.exposure.stage import Exposure, ExposureStage, can_teach, open_stage
from dist_train.exposure.tokens import TokenLoader
from dist_train.models import factory, pooling
from dist_train.models.factory import Architecture
from dist_train.models.network import Network
from dist_train.runs.checkpoints import Checkpoints
from dist_train.runs.folder import LOCK, Run
from dist_train.runtime import agreement, hardware, heartbeat
from dist_train.runtime.files import read_json, read_tensors, remove_leftovers, write_json, write_tensors
from dist_train.runtime.interrupts import Stopped
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.training.context import JobContext, begin, open_dataset
from dist_train.training.engines.engine import choose_compile, open_engine
from dist_train.training.initialisation import (
    ARCHITECTURE,
    init_head,
    new_network,
    stored_network,
)
from dist_train.training.loop import Loop, micro_batches
from dist_train.training.metrics_log import MetricsLog
from dist_train.training.validation import Validation
from sharding import locks, retries
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.order import Order
from sharding.stream import Loader

log = logging.getLogger(__name__)
HELD_OUT = "held-out.json"


def index(config: Config) -> None:
    stopwatch = Stopwatch("start-up")
    with begin(config) as job, open_stage(job.dataset, job.config, job.world, stopwatch) as stage:
        network = _new_network(job)
        loader = _loader(job, job.dataset, network, stopwatch)
        if job.config.data.val:
            _loader(job, open_dataset("data.val", job.config, job.world), network, stopwatch)
        exposure = stage.for_loss()
        init_head(network, stage, exposure, embedded=isinstance(loader, TokenLoader))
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
        world.run_on_main(lambda: _check_learnable(job))
        validation = Validation(job, stopwatch) if config.data.val else None
        with _claim(job) as run:
            training = _Training(job, run, order, validation, stopwatch)
            if world.run_on_main(run.weights.exists):
                log.info(f"{run.folder} has finished training")
                training.prepare_validation(training.stored_network(read_tensors(run.weights)))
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

    def stored_network(self, weights: dict[str, torch.Tensor]) -> Network:
        job = self.job
        precision = hardware.choose_precision(job.world.device, job.config.engine.precision)
        network = stored_network(self.run, job.config, len(job.dataset.classes), precision)
        network.body.load_state_dict(weights)
        network.freeze(job.config.model.frozen or 0)
        return network

    def prepare_validation(self, network: Network) -> None:
        if self.validation:
            evaluator = self.validation.evaluation
            evaluator.loader = _loader(self.job, evaluator.loader.dataset, network, self.stopwatch)
            self.validation.copy(network)

    def take_steps(self) -> int:
        """From the newest good checkpoint to the model file, or to a signal, whose number is returned."""
        job, run, validation, stopwatch = self.job, self.run, self.validation, self.stopwatch
        config, world = job.config, job.world
        steps = self.order.steps_per_epoch * config.train.epochs
        checkpoints = Checkpoints(run.checkpoints, config.checkpoint.keep)
        done = world.run_on_main(checkpoints.newest_good)
        world.run_on_main(lambda: run.rewind_metrics(done))
        state = read_tensors(checkpoints.path(done)) if done else {}
        if done:
            log.info(f"Resuming from step {done}")
            names = [name for name in state if name.startswith("model/")]
            network = self.stored_network({name.removeprefix("model/"): state.pop(name) for name in names})
        else:
            network = _new_network(job)
            world.run_on_main(lambda: write_json(run.folder / ARCHITECTURE, vars(Architecture.of(network))))
        loader = _loader(job, job.dataset, network, stopwatch)
        self.prepare_validation(network)
        with open_stage(job.dataset, config, world, stopwatch) as stage:
            exposure = stage.for_loss()
            if not done:
                init_head(network, stage, exposure, embedded=isinstance(loader, TokenLoader))
            if choose_compile(world.device, config.engine, steps * self.order.batch_size // world.size):
                network.compile(dynamic=False)
            if not validation and (exposure.prevalences is not None or isinstance(loader, TokenLoader)):
                self._score_teacher(stage)
            self._announce(exposure, network)
            with open_engine(network, config, world, state) as engine:
                loop = Loop(
                    config,
                    world,
                    self.order,
                    replace(loader, lookahead=exposure.lookahead),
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
            if figures := world.run_on_main(lambda: read_json(run.folder / HELD_OUT)):
                log.info(
                    "There is no data.val. The model's teacher ranks held-out known positives with "
                    f"{held_out.describe(figures)}.\n{held_out.CANNOT_SHOW} "
                    "A small model does worse than its teacher."
                )
            else:
                log.info("There is no data.val to score it on. `softexposure split` makes one.")
            return None
        scorecard = self.validation.final(run.weights)
        result = scorecard.summary
        if self.validation.positives_only:
            result |= {"positives_only": True} | self._names_on(self.validation.evaluation.loader.dataset)
        world.run_on_main(lambda: scorecard.save(run))
        if self.validation.positives_only:
            log.info(
                "data.val has no verified negatives. The model ranks its known positives with "
                f"{held_out.describe(result)}.\n{held_out.CANNOT_SHOW} "
                "If the label file lists all that is present, shard it with --exhaustive."
            )
            return result
        log.info(
            f"mAP {result['map']:.2f} on {result['images']:,} images and {result['classes_scored']:,} classes"
        )
        return result

    def _names_on(self, val: Dataset) -> dict[str, float]:
        """Only under a loss that has used the backbone, since it may be a large download."""
        config, world = self.job.config, self.job.world
        if not world.run_on_main(
            lambda: self.run.estimates.exists() and bool(names.text_model(config.exposure))
        ):
            return {}
        with open_stage(val, config, world, self.stopwatch) as stage:
            return held_out.of_names(stage)

    def _score_teacher(self, stage: ExposureStage) -> None:
        with self.stopwatch("validation"):
            if not self.job.world.run_on_main((path := self.run.folder / HELD_OUT).exists):
                figures = held_out.of_teacher(stage)
                self.job.world.run_on_main(lambda: write_json(path, figures))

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


def _check_learnable(job: JobContext) -> None:
    dataset, config = job.dataset, job.config
    from_names = losses.named(config.loss.name).needs is losses.Needs.SOFT_TARGETS
    if not (dataset.labels.totals()[0] or (from_names and can_teach(dataset, config.exposure))):
        raise UserError(
            f"{dataset.location} has no positive label to learn from. Check its label file. "
            "Only the default loss and backbone can learn unknown labels from the class names alone."
        )


def _new_network(job: JobContext) -> Network:
    config, world = job.config, job.world
    precision = hardware.choose_precision(world.device, config.engine.precision)
    network = world.main_first(lambda: new_network(config, job.dataset, precision))
    network.freeze(config.model.frozen or 0)
    factory.check_input(network, config.model.name, config.data.image_size, _fewest_images(job))
    return network


def _fewest_images(job: JobContext) -> int:
    """In any micro-batch."""
    order, ranks = job.order(), job.world.size
    return (
        order.batch_size // ranks // micro_batches(order.batch_size, job.config.train.micro_batch_size, ranks)
    )


def _loader(job: JobContext, dataset: Dataset, network: Network, stopwatch: Stopwatch) -> Loader:
    """A frozen trunk gives the same tokens in every epoch unless images are augmented, so they are cached."""
    data = job.config.data
    if (
        pooling.has_attention_pool(network.body)
        and not any(weight.requires_grad for weight in network.trunk().values())
        and (data.min_crop_area, data.flip) == (1, False)
    ):
        with stopwatch("embedding"):
            return extraction.cache_tokens(dataset, network, job.config, job.world)
    return job.loader(dataset)


@contextmanager
def _claim(job: JobContext) -> Iterator[Run]:
    """The run folder as the main rank spells it, locked against other jobs and seen by all ranks."""
    world, folder = job.world, job.config.run.dir
    assert folder
    run = Run(folder) if world.size == 1 else Run(world.run_on_main(lambda: Run(folder).folder.absolute()))

    def claim() -> None:
        if retries.is_restart() and run.description.exists():
            # The main rank of the attempt before may be cut off, and hold the lock until it learns that.
            seconds = job.config.engine.timeout_seconds + 2 * heartbeat.GRACE_SECONDS
            with suppress(Timeout), locks.held(run.folder / LOCK, timeout=seconds):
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
