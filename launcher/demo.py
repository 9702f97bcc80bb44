"""The whole path on drawn images: shard, hide labels, train with and without soft exposure."""

import contextlib
import logging
import tempfile
from pathlib import Path

from dist_train.config.parsing import configure
from dist_train.runtime.logs import LOGGER
from dist_train.training.jobs import train
from launcher.drawings import draw_set
from sharding.errors import UserError
from sharding.importers.csv import shard_csv
from sharding.masks import mask

IMAGES = {"train": 1000, "val": 250}
KEEP = 0.1
SETTINGS = {
    "model.name": "resnet18.a1_in1k",
    "exposure.backbone": "resnet18.a1_in1k",
    "exposure.image_size": 96,
    "data.image_size": 64,
    "data.min_crop_area": 0.9,
    "train.epochs": 2,
    "train.batch_size": 50,
    "train.validate_every_epochs": 0,
}
RUNS = {
    "ne": "unknown labels ignored",
    "fe": "unknown labels counted as absent",
    "se": "soft exposure, as published",
    "cse": "calibrated soft exposure, the default",
}


def run_demo(out: Path | None) -> None:
    if out and out.exists():
        raise UserError(f"{out} exists already. Give --out a new folder.")
    LOGGER.setLevel(logging.WARNING)
    with contextlib.nullcontext(out) if out else tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"Drawing {sum(IMAGES.values()):,} images, and hiding {1 - KEEP:.0%} of the training positives")
        for seed, (part, count) in enumerate(IMAGES.items()):
            drawn = folder / f"{part}-drawn"
            draw_set(drawn, count, seed)
            shard_csv(drawn / "images", drawn / "labels.csv", folder / part, drawn / "classes.txt", True)
        mask(folder / "train", folder / "partial", "paper", keep=KEEP)
        places = {
            "data.train": folder / "partial",
            "data.val": folder / "val",
            "exposure.cache_dir": folder / "cache",
        }
        print(f"\n{'loss':<6}{'mAP':>5}")
        for loss, meaning in RUNS.items():
            result = train(configure(SETTINGS | places | {"loss.name": loss, "run.dir": folder / loss}))
            assert result
            print(f"{loss:<6}{result['map']:>5.1f}  {meaning}", flush=True)
