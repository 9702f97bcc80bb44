"""The jobs that every rank runs: `train`, and `index`, which fills its caches ahead of time."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dist_train import defaults, hardware, model
from dist_train.checkpoints import Checkpoints, read_tensors, write_tensors
from dist_train.config import Config
from dist_train.engines import ENGINES, Engine
from dist_train.evaluation import Evaluation
from dist_train.exposure.stage import Exposure, open_exposure
from dist_train.interrupts import on_signal, stop_now
from dist_train.loop import Loop
from dist_train.run import Run, write_json
from dist_train.starting import starting_network
from dist_train.steplog import StepLog
from dist_train.stopwatch import Stopwatch
from dist_train.world import World, join
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.order import Order, window_for
from sharding.stream import Loader


def index(config: Config) -> None:
    stopwatch = Stopwatch("start-up")
    with (
        _start(config) as (world, dataset, config),
        open_exposure(dataset, config, world, stopwatch) as exposure,
    ):
        if exposure.lookups:
            with stopwatch("lookups"):
                exposure.lookups.fill()
        world.say(f"All that loss.name={config.loss.name} needs is cached. {_format(stopwatch.take())}")


def train(config: Config) -> dict[str, Any] | None:
    """Begin or resume the run in `run.dir`. Returns the content of eval.json, if there is a `data.val`."""
    if not config.run.dir:
        raise UserError("run.dir is not set. Add run.dir=FOLDER, for the model and its checkpoints.")
    run, stopwatch = Run(config.run.dir), Stopwatch("start-up")
    with _start(config) as (world, dataset, config), ExitStack() as stack:
        order = _order(config, dataset, world)
        steps = order.steps_per_epoch * config.train.epochs
        evaluation = None
        if config.data.val:
            loader = _loader(_open(config.data.val, config, world), config, world)
            evaluation = Evaluation(loader, dataset.classes, world)

        world.lead(lambda: stack.enter_context(run.claim(config, dataset)))
        world.gather(lambda: _check_visible(run, world))
        checkpoints = Checkpoints(run.checkpoints, config.checkpoint.keep)
        finished = world.lead(run.weights.exists)
        done = steps if finished else world.lead(checkpoints.newest_good)
        precision = hardware.choose_precision(world.device, config.engine.precision)
        network = starting_network(config, dataset, precision, fresh=not done)
        validation = _Validation(network, evaluation, stopwatch) if evaluation else None
        if finished:
            world.say(f"{run.folder} has finished training")
            weights = read_tensors(run.weights)
        else:
            engine = ENGINES[config.engine.name](network, config, world)
            if done:
                world.say(f"Resuming from step {done}")
                engine.load(read_tensors(checkpoints.path(done)))
            if world.leads:
                run.rewind_metrics(done)
                stack.callback(lambda: print(_format(run.add_timings(stopwatch.take())), flush=True))
            with open_exposure(dataset, config, world, stopwatch) as exposure:
                _announce(config, dataset, world, run, exposure, network)
                loop = Loop(
                    config,
                    world,
                    order,
                    _loader(dataset, config, world),
                    exposure,
                    engine,
                    checkpoints,
                    StepLog(run, world, steps),
                    stopwatch,
                    validation.of(engine) if validation else None,
                )
                with stopwatch("training"):
                    loop.run(range(done, steps))
            weights = engine.weights()
            world.lead(lambda: write_tensors(run.weights, weights))
        world.say(f"The model is in {run.weights}")
        if not validation:
            return None
        result = validation.latest or validation(weights)
        world.lead(lambda: write_json(run.evaluation, result))
        world.say(
            f"mAP {result['map']:.2f} on {result['images']:,} images and {result['classes_scored']:,} classes"
        )
        return result


class _Validation:
    """Scores weights in a model of its own, which no engine has cut up, and which rests on the host."""

    def __init__(self, network: model.Network, evaluation: Evaluation, stopwatch: Stopwatch) -> None:
        self.network, self.evaluation, self.stopwatch = copy.deepcopy(network).eval(), evaluation, stopwatch
        self.latest: dict[str, Any] | None = None

    def __call__(self, weights: dict[str, torch.Tensor]) -> dict[str, Any]:
        with self.stopwatch("validation"):
            self.network.body.load_state_dict(weights)
            self.latest = self.evaluation(self.network.to(self.evaluation.world.device))
            self.network.cpu()
        return self.latest

    def of(self, engine: Engine) -> Any:
        return lambda: self(engine.weights())


@contextmanager
def _start(config: Config) -> Iterator[tuple[World, Dataset, Config]]:
    """The ranks, the training set, and the config with the defaults that depend on that set."""
    if not config.data.train:
        raise UserError("data.train is not set. Add data.train=DATASET, a folder that `shard` wrote.")
    try:
        with on_signal(stop_now), join(config.engine) as world:
            dataset = _open(config.data.train, config, world)
            yield world, dataset, defaults.resolve(config, len(dataset))
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU is out of memory. Lower train.micro_batch_size, or move the index with exposure.actors."
        ) from None


def _open(location: str, config: Config, world: World) -> Dataset:
    dataset = Dataset.open(location, config.data.cache_dir, config.data.cache_gb)
    world.lead(dataset.check_shards)
    return dataset


def _loader(dataset: Dataset, config: Config, world: World) -> Loader:
    workers = hardware.choose_workers(world.device, config.data.workers, world.local_size)
    return Loader(dataset, config.data.image_size, world.device, workers)


def _order(config: Config, dataset: Dataset, world: World) -> Order:
    assert config.train.batch_size
    if not len(dataset.labels.positives.classes):
        raise UserError(f"{dataset.location} has no positive label to learn from. Check its label file.")
    batch_size = min(config.train.batch_size, max(len(dataset), 2 * world.size))
    if batch_size < world.size:
        raise UserError(
            f"train.batch_size={batch_size} counts the images of all {world.size} ranks together. "
            "Raise it, or start fewer."
        )
    return Order(len(dataset), batch_size, config.train.seed, window_for(dataset.mean_image_bytes))


def _check_visible(run: Run, world: World) -> None:
    if not run.description.exists():
        raise UserError(f"Rank {world.rank} cannot see {run.folder}. Put run.dir on shared storage.")


def _announce(
    config: Config, dataset: Dataset, world: World, run: Run, exposure: Exposure, network: model.Network
) -> None:
    if exposure.findings and world.leads:
        write_json(run.findings, exposure.findings)
    world.say(
        f"Training {config.model.name} with {config.loss.name} on {len(dataset):,} images and "
        f"{len(dataset.classes):,} classes: {world.size} × {world.device.type}, "
        f"{str(network.precision).removeprefix('torch.')}, batches of {config.train.batch_size}"
    )


def _format(seconds: dict[str, float]) -> str:
    return "Seconds: " + ", ".join(f"{stage} {value:.1f}" for stage, value in seconds.items())
