"""The COCO, fashion and CIFAR-100 samples as data sets, sharded once into a work folder."""

import tarfile
from pathlib import Path

from benchmarks import textures
from sharding.importers.csv import shard_csv
from sharding.importers.folders import shard_folders
from sharding.masks import mask


def prepare(name: str, data: Path, work: Path) -> Path:
    """The data set SOURCE-LABELS. SOURCE is `coco`, `fashion`, `cifar` or `textures`.

    LABELS is `val`, `full`, a label file's name, or `keep<percent>` for a new mask by the paper's protocol.
    """
    out = work / name
    source, labels = name.split("-")
    if (out / "manifest.json").exists():
        return out
    if labels.startswith("keep"):
        mask(prepare(f"{source}-full", data, work), out, "paper", keep=int(labels[4:]) / 100)
    elif source == "textures":
        textures.draw(folder := work / f"{name}-drawn", *((250, 1) if labels == "val" else (700, 0)))
        shard_csv(folder / "images", folder / "labels.csv", out, folder / "classes.txt", exhaustive=True)
    elif source == "cifar":
        folder = work / "cifar100"
        if not folder.exists():
            with tarfile.open(data / "cifar100.tar.gz") as archive:
                archive.extractall(work, filter="data")
        shard_folders(folder / ("test" if labels == "val" else "train"), out, folder / "superclasses.csv")
    else:
        images, file = ("val", "val.full.csv") if labels == "val" else ("train", f"train.{labels}.csv")
        folder = data / source
        shard_csv(folder / images, folder / file, out, folder / "classes.txt", exhaustive="full" in file)
    return out
