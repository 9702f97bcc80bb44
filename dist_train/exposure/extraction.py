"""Running the frozen backbone over a data set, once, on all ranks."""

import hashlib
import itertools
import logging
import time
from pathlib import Path

import numpy as np
import torch

from dist_train.config.schema import Config
from dist_train.exposure import cache
from dist_train.exposure.embeddings import EMBEDDINGS, MEAN
from dist_train.models import factory
from dist_train.models.folding import for_inference
from dist_train.models.network import Network
from dist_train.runs.folder import weights_file
from dist_train.runtime import hardware
from dist_train.runtime.loading import inference_batch, make_loader
from dist_train.runtime.world import World
from sharding.atomic import atomic
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.machine import cache_root
from sharding.progress import progress
from sharding.stream import Loader

log = logging.getLogger(__name__)
MAX_PART = 8192
"""Images that a crash can cost a rank."""
REPORT_SECONDS = 30


def embed(dataset: Dataset, config: Config, world: World) -> Path:
    """The cache folder that holds the embeddings of `dataset`, computing those that are missing."""
    exposure = config.exposure
    precision = world.run_on_main(lambda: hardware.choose_precision(world.device))
    backbone = factory.create(
        exposure.backbone,
        0,
        exposure.image_size,
        precision,
        pretrained=True,
        weights=weights_file(exposure.weights),
    )
    folder = cache.folder(
        cache_root(exposure.cache_dir),
        "embeddings",
        world,
        images=dataset.images_fingerprint,
        backbone=exposure.backbone,
        weights=_digest(backbone),
        image_size=exposure.image_size,
        precision=str(precision),
    )
    parts = _parts(len(dataset), folder)
    if world.run_on_main((folder / EMBEDDINGS).exists):
        return folder
    with cache.filling(folder, world):
        if not world.run_on_main((folder / EMBEDDINGS).exists):
            missing = world.run_on_main(lambda: [path for path in parts if not path.exists()])
            log.info(
                f"Embedding {sum(len(parts[path]) for path in missing):,} images with {exposure.backbone}"
            )
            loader = make_loader(dataset, exposure.image_size, world, config.data.workers, config.data.decode)
            own = {path: parts[path] for path in missing[world.rank :: world.size]}
            world.gather(lambda: _compute(backbone, loader, own, world))
            world.run_on_main(lambda: _assemble(list(parts), len(dataset), folder))
    return folder


def _digest(backbone: Network) -> str:
    digest = hashlib.sha256()
    for tensor in (backbone.scale, backbone.shift, *backbone.state_dict().values()):
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def _parts(images: int, folder: Path) -> dict[Path, range]:
    """The cut does not depend on the number of ranks, so neither does any rounding."""
    size = int(np.clip(images // (1024 * 128) * 128, 128, MAX_PART))
    return {
        folder / f"part-{start}.npy": range(images)[start : start + size] for start in range(0, images, size)
    }


@torch.inference_mode()
def _compute(backbone: Network, loader: Loader, parts: dict[Path, range], world: World) -> None:
    backbone = for_inference(backbone).to(world.device)
    size = inference_batch(world.device, loader.size)
    cuts = [[ids[start : start + size] for start in range(0, len(ids), size)] for ids in parts.values()]
    batches = loader.scan(list(itertools.chain(*cuts)))
    reported = time.monotonic()
    with progress("Embedding", sum(map(len, parts.values())), show=world.is_main) as advance:
        for done, ((path, ids), cut) in enumerate(zip(parts.items(), cuts, strict=True), 1):
            found, features = [], []
            for batch in itertools.islice(batches, len(cut)):
                found.append(batch.ids)
                features.append(backbone(batch.images))
                advance(len(batch.ids))
            assert np.array_equal(np.concatenate(found), ids)
            stored = torch.cat(features).half().cpu().numpy()
            if not np.isfinite(stored).all():
                raise UserError("The backbone gives embeddings that are not finite. Check exposure.weights.")
            cache.save(path, stored)
            if time.monotonic() - reported > REPORT_SECONDS:
                log.info(f"Embedding: {done / len(parts):.0%}")
                reported = time.monotonic()


def _assemble(parts: list[Path], images: int, folder: Path) -> None:
    width = cache.load(parts[0]).shape[1]
    total = np.zeros(width)
    with atomic(folder / EMBEDDINGS) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f2", "fortran_order": False, "shape": (images, width)}
        )
        for part in map(cache.load, parts):
            file.write(part.data)
            total += part.sum(0, dtype=np.float64)
        cache.save(folder / MEAN, (total / images).astype(np.float32))
    for path in parts:
        path.unlink()
