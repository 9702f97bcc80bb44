"""Running the frozen backbone over a data set, once, on all ranks."""

import hashlib
import itertools
import time
from pathlib import Path

import numpy as np
import torch

from dist_train import hardware, model
from dist_train.config import Config
from dist_train.exposure import cache, space
from dist_train.inference import for_inference
from dist_train.world import World
from sharding.atomic import atomic
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.stream import Loader

MAX_PART = 8192
"""Images that a crash can cost a rank."""
REPORT_SECONDS = 30


def embed(dataset: Dataset, config: Config, world: World) -> Path:
    """The cache folder that holds the embeddings of `dataset`, computing those that are missing."""
    exposure = config.exposure
    precision = world.lead(lambda: hardware.choose_precision(world.device))
    backbone = model.create(
        exposure.backbone, 0, exposure.image_size, precision, pretrained=True, weights=exposure.weights
    )
    folder = cache.folder(
        cache.root(exposure.cache_dir),
        "embeddings",
        world,
        images=dataset.images_fingerprint,
        backbone=exposure.backbone,
        weights=_digest(backbone),
        image_size=exposure.image_size,
        precision=str(precision),
    )
    parts = _parts(len(dataset), folder)
    if world.lead((folder / space.EMBEDDINGS).exists):
        return folder
    with cache.filling(folder, world):
        if not world.lead((folder / space.EMBEDDINGS).exists):
            missing = world.lead(lambda: [path for path in parts if not path.exists()])
            world.say(
                f"Embedding {sum(len(parts[path]) for path in missing):,} images with {exposure.backbone}"
            )
            loader = world.loader(dataset, exposure.image_size, config.data)
            own = {path: parts[path] for path in missing[world.rank :: world.size]}
            world.gather(lambda: _compute(backbone, loader, own, world))
            world.lead(lambda: _assemble(list(parts), len(dataset), folder))
    return folder


def _digest(backbone: model.Network) -> str:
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
def _compute(backbone: model.Network, loader: Loader, parts: dict[Path, range], world: World) -> None:
    backbone = for_inference(backbone).to(world.device)
    size = model.inference_batch(world.device, loader.size)
    cuts = [[ids[start : start + size] for start in range(0, len(ids), size)] for ids in parts.values()]
    batches = loader.scan(list(itertools.chain(*cuts)))
    reported = time.monotonic()
    for done, (path, cut) in enumerate(zip(parts, cuts, strict=True), 1):
        features = torch.cat([backbone(batch.images) for batch in itertools.islice(batches, len(cut))])
        stored = features.half().cpu().numpy()
        if not np.isfinite(stored).all():
            raise UserError("The backbone gives embeddings that are not finite. Check exposure.weights.")
        cache.save(path, stored)
        if time.monotonic() - reported > REPORT_SECONDS:
            world.say(f"Embedding: {done / len(parts):.0%}")
            reported = time.monotonic()


def _assemble(parts: list[Path], images: int, folder: Path) -> None:
    width = cache.load(parts[0]).shape[1]
    total = np.zeros(width)
    with atomic(folder / space.EMBEDDINGS) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f2", "fortran_order": False, "shape": (images, width)}
        )
        for part in map(cache.load, parts):
            file.write(part.data)
            total += part.sum(0, dtype=np.float64)
        cache.save(folder / space.MEAN, (total / images).astype(np.float32))
    for path in parts:
        path.unlink()
