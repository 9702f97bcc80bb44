"""Running a frozen network over a data set, once, on all ranks."""

import functools
import hashlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_train.config.schema import Config
from dist_train.exposure import cache, regions, store
from dist_train.exposure.embeddings import BLOCK, EMBEDDINGS, MEAN
from dist_train.exposure.tokens import TOKENS, TokenLoader
from dist_train.models import factory, pooling
from dist_train.models.folding import for_inference
from dist_train.models.network import Network
from dist_train.runs.folder import weights_file
from dist_train.runtime import hardware
from dist_train.runtime.loading import inference_batch, make_loader
from dist_train.runtime.world import World
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.machine import cache_root
from sharding.order import split_range
from sharding.progress import progress
from sharding.stream import Loader

log = logging.getLogger(__name__)
REPORT_SECONDS = 30
Outputs = Callable[[Network, Tensor], dict[str, Tensor]]
"""From a batch of images to its rows of each array, by file name."""


def embed(dataset: Dataset, config: Config, world: World) -> Path:
    """The cache folder of the backbone's embeddings of `dataset`, computing those that are missing."""
    exposure, data, root = config.exposure, config.data, cache_root(config.exposure.cache_dir)
    precision = world.run_on_main(lambda: hardware.choose_precision(world.device, config.engine.precision))
    size, weights = exposure.image_size, weights_file(exposure.weights)
    backbone = world.main_first(
        lambda: factory.create(exposure.backbone, 0, size, precision, pretrained=True, weights=weights)
    )
    factory.check_input(backbone.eval(), exposure.backbone, size, 2)
    inputs = _inputs(dataset, backbone, backbone.body.state_dict(), size)
    folder = cache.folder(root, "embeddings", world, backbone=exposure.backbone, **inputs)
    loader = make_loader(dataset, size, world, data.workers, data.decode)
    loader = cached_tokens(dataset, backbone, size, root, world) or loader
    verb = "Pooling the regions of" if isinstance(loader, TokenLoader) else "Embedding"
    _extract(folder, backbone, _embeddings, loader, world, verb, exposure.backbone)
    if not world.run_on_main((folder / MEAN).exists):
        total = np.sum(world.gather(lambda: _column_sums(cache.load(folder / EMBEDDINGS), world)), 0)
        with cache.filling(folder, world):
            world.run_on_main(lambda: cache.save(folder / MEAN, (total / len(dataset)).astype(np.float32)))
    return folder


def cache_tokens(dataset: Dataset, network: Network, config: Config, world: World) -> TokenLoader:
    """A loader of what the trunk of `network` makes of each image, computing what is missing."""
    data = config.data
    inputs = _inputs(dataset, network, network.trunk(), data.image_size)
    folder = cache.folder(cache_root(config.exposure.cache_dir), "tokens", world, **inputs)
    loader = make_loader(dataset, data.image_size, world, data.workers, data.decode)
    _extract(folder, network, _tokens, loader, world, "Embedding", config.model.name)
    return TokenLoader(dataset, data.image_size, world.device, folder=folder)


def cached_tokens(
    dataset: Dataset, network: Network, image_size: int, root: Path, world: World
) -> TokenLoader | None:
    """A loader of the tokens, if the cache has them already. All ranks call it."""

    def find() -> Path | None:
        if not pooling.has_attention_pool(network.body):
            return None
        folder = cache.path_for(root, "tokens", **_inputs(dataset, network, network.trunk(), image_size))
        return folder if store.is_complete(folder) else None

    folder = world.run_on_main(find)
    visible = folder and all(world.gather(lambda: folder.exists()))
    return TokenLoader(dataset, image_size, world.device, folder=folder) if folder and visible else None


def _tokens(network: Network, images: Tensor) -> dict[str, Tensor]:
    return {TOKENS: network.tokens(images)}


def _embeddings(network: Network, images: Tensor) -> dict[str, Tensor]:
    if not pooling.has_attention_pool(network.body):
        return {EMBEDDINGS: network(images).half()}
    tokens = images if images.ndim == 3 else network.tokens(images)
    with hardware.autocast(images.device, network.precision):
        parts = pooling.pool_regions(network.body.attn_pool, tokens.to(network.precision))
    return {EMBEDDINGS: network(tokens).half()} | regions.pack(parts)


def _inputs(dataset: Dataset, network: Network, weights: Mapping[str, Tensor], size: int) -> dict[str, Any]:
    digest = hashlib.sha256()
    for tensor in (network.scale, network.shift, *weights.values()):
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    architecture = factory.Architecture.of(network)
    return {
        "images": dataset.images_fingerprint,
        "architecture": [architecture.name, architecture.model_args],
        "weights": digest.hexdigest(),
        "image_size": size,
        "decoding": vars(dataset.decoding),
        "precision": network.describe_precision(),
    }


def _extract(
    folder: Path, network: Network, outputs: Outputs, loader: Loader, world: World, verb: str, name: str
) -> None:
    frozen = functools.cache(lambda: for_inference(network).to(world.device))
    size = inference_batch(world.device, loader.size)

    @torch.inference_mode()
    def run(images: Tensor) -> dict[str, Tensor]:
        return outputs(frozen(), images)

    def example() -> store.Rows:
        blank = torch.zeros(2, 3, loader.size, loader.size, dtype=torch.uint8, device=world.device)
        return _on_host([run(blank)])

    def compute(parts: list[np.ndarray]) -> Iterator[store.Rows]:
        total, done, reported = sum(map(len, parts)), 0, time.monotonic()
        log.info(f"{verb} {total:,} images{' on each rank' * (world.size > 1)} with {name}")
        cuts = [np.split(ids, range(size, len(ids), size)) for ids in parts]
        batches = loader.scan(list(itertools.chain(*cuts)))
        with progress(verb.split()[0], total, show=world.is_main) as advance:
            for cut in cuts:
                results = []
                for ids, batch in zip(cut, batches, strict=False):
                    assert np.array_equal(batch.ids, ids)
                    results.append(run(batch.images))
                    advance(len(ids))
                    done += len(ids)
                yield _on_host(results)
                if time.monotonic() - reported > REPORT_SECONDS:
                    log.info(f"{verb.split()[0]}: {done / total:.0%}")
                    reported = time.monotonic()

    store.fill(folder, loader.dataset, world, example, compute)


def _on_host(batches: list[dict[str, Tensor]]) -> store.Rows:
    joined = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    if not all(rows.isfinite().all() for rows in joined.values()):
        raise UserError("The network gives embeddings that are not finite. Check its weights.")
    return {name: rows.cpu().numpy() for name, rows in joined.items()}


def _column_sums(stored: np.ndarray, world: World) -> np.ndarray:
    """Of this rank's share of the rows. float64 adds float16 numbers exactly, in any order."""
    own = split_range(range(len(stored)), world.rank, world.size)
    total = np.zeros(stored.shape[1])
    for start in own[::BLOCK]:
        total += (
            torch.tensor(stored[start : min(start + BLOCK, own.stop)]).sum(0, dtype=torch.float64).numpy()
        )
    return total
