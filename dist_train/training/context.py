"""What every job begins with: its ranks, its training set and its resolved config."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from dist_train import losses
from dist_train.config import defaults
from dist_train.config.parsing import configure
from dist_train.config.schema import PER_HOST, Config
from dist_train.models import factory, pooling
from dist_train.runs.folder import Run
from dist_train.runtime import agreement
from dist_train.runtime.interrupts import on_signal, stop_now
from dist_train.runtime.loading import make_loader
from dist_train.runtime.rendezvous import join
from dist_train.runtime.world import World
from sharding.dataset import Dataset
from sharding.errors import Fault, UserError
from sharding.order import Order, window_for
from sharding.stream import Loader


@dataclass(frozen=True)
class JobContext:
    config: Config
    world: World
    dataset: Dataset
    given: frozenset[str]
    """The keys that the user has set."""

    def loader(self, dataset: Dataset) -> Loader:
        data = self.config.data
        return make_loader(dataset, data.image_size, self.world, data.workers, data.decode)

    def order(self) -> Order:
        train, dataset, ranks = self.config.train, self.dataset, self.world.size
        assert train.batch_size
        batch_size = min(train.batch_size, max(len(dataset), 2 * ranks))
        if batch_size < ranks:
            raise UserError(
                f"train.batch_size={batch_size} counts the images of all {ranks} ranks together. "
                "Raise it, or start fewer."
            )
        return Order(len(dataset), batch_size, train.seed, window_for(dataset.mean_image_bytes))


@contextmanager
def begin(config: Config) -> Iterator[JobContext]:
    if not config.data.train:
        raise UserError("data.train is not set. Add data.train=DATASET, a folder that `shard` wrote.")
    losses.named(config.loss.name)
    with (
        on_signal(stop_now),
        join(config.engine.device, config.engine.timeout_seconds) as world,
        _explained(),
    ):
        common = {key: value for key, value in config.flat().items() if not key.startswith(PER_HOST)}
        agreement.check_same(common | {"data.val": bool(config.data.val)}, world)
        dataset = open_dataset("data.train", config, world)
        given = {key: value for key, value in config.given().items() if value is not None}
        kept = world.run_on_main(lambda: Run(config.run.dir).defaults_taken() if config.run.dir else {})
        merged = configure(kept | given)
        # A run that has begun has all its values, and the folder that its model came from may be gone.
        complete = kept and all(merged.flat()[key] is not None for key in defaults.RECIPE_KEYS)
        resolved = world.run_on_main(
            lambda: (
                fill_for_loss(merged, len(dataset)) if complete else resolve(merged, len(dataset), world.size)
            )
        )
        yield JobContext(resolved, world, dataset, frozenset(given))


def resolve(config: Config, images: int, ranks: int = 1) -> Config:
    """`config` with a value for every setting that decides the result of training on so many images."""
    outline = factory.outline(config.model.name, config.data.image_size)
    stages = len(outline.stages()) if pooling.has_attention_pool(outline.body) else 0
    traits = defaults.ModelTraits(
        outline.is_batchnorm_convnet(), round(1 - 1 / stages, 2) if stages else None
    )
    return fill_for_loss(defaults.fill(config, defaults.for_training(config, images, ranks, traits)), images)


def fill_for_loss(config: Config, images: int) -> Config:
    return defaults.fill(config, losses.named(config.loss.name).defaults | defaults.for_exposure(images))


def open_dataset(key: str, config: Config, world: World) -> Dataset:
    """The data set that the setting `key` names. Each host may have a copy of its own."""
    opened: list[Dataset] = []
    location, data = config.flat()[key], config.data
    world.gather(lambda: opened.append(Dataset.open(location, data.cache_dir, data.cache_gb)))
    (dataset,) = opened
    agreement.check_same({key: (dataset.images_fingerprint, dataset.labels_fingerprint)}, world)
    world.run_on_main(dataset.check_shards)
    return dataset


@contextmanager
def _explained() -> Iterator[None]:
    """Turn torch's words for a lack of memory into a remedy."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU is out of memory. Lower train.micro_batch_size, set "
            "engine.activation_checkpointing=true, or cut up the index with exposure.actors."
        ) from None
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker"):
            raise
        raise Fault(
            "A loader process was killed, as happens when memory or /dev/shm runs out. "
            "The same command resumes; if it happens again, lower data.workers."
        ) from None
