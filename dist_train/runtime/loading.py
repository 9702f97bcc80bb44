"""A rank's data loader, and its share of the images for inference."""

import torch

from dist_train.runtime.world import World
from sharding.dataset import Dataset
from sharding.machine import cores
from sharding.stream import Loader

MAX_WORKERS = 16


def make_loader(dataset: Dataset, image_size: int, world: World, workers: int | None, decode: str) -> Loader:
    """`workers` and `decode` are the settings `data.workers` and `data.decode`."""
    on_device = decode == "device"
    workers = 0 if on_device else choose_workers(world.device, workers, world.local_size)
    return Loader(dataset, image_size, world.device, workers, on_device)


def choose_workers(device: torch.device, wanted: int | None, local_ranks: int = 1) -> int:
    """On a CPU the model needs every core, and a loader process would only disturb its threads."""
    if wanted is not None:
        return wanted
    return 0 if device.type == "cpu" else min(max(cores() // local_ranks - 1, 1), MAX_WORKERS)


def inference_batch(device: torch.device, image_size: int = 224) -> int:
    """A CPU is fastest while a batch's activations stay in its cache."""
    return 128 if device.type == "cuda" else min(max(16 * 224**2 // image_size**2, 16), 128)


def all_batches(images: int, world: World) -> list[range]:
    """Of sample ids. The cut ignores the number of ranks, and so does any rounding."""
    size, ids = inference_batch(world.device), range(images)
    return [ids[start : start + size] for start in ids[::size]]


def rank_batches(images: int, world: World) -> list[range]:
    return all_batches(images, world)[world.rank :: world.size]
