"""The time of each command from start to exit, on 10 images and on all, as a Markdown table.

    python -m benchmarks.commands --run RUN --data DATASET --images FOLDER --work DIR

RUN is a finished run, and DATASET was sharded from FOLDER. The first `suggest` starts with an empty cache of
embeddings, and the rows below it use what it computed. Nothing is left in DIR.
"""

import argparse
import shutil
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.data_measure import measure
from sharding.dataset import Dataset

COMMAND = Path(sysconfig.get_path("scripts"), "softexposure")
FEW = 10


def write_input(dataset: Dataset, images: Path, count: int, folder: Path):
    """`count` of the images with their labels. Those with the most labels, so that ten can be scored."""
    labels = dataset.labels
    stored = np.diff(labels.positives.offsets) + np.diff(labels.negatives.offsets)
    ids = np.argsort(-stored, kind="stable")[:count]
    names, classes = pl.Series(dataset.names(ids)), pl.Series([entry.id for entry in dataset.classes])
    for name in names:
        (folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(images / name, folder / "images" / name)
    parts = []
    for value, rows in (1, labels.positives), (0, labels.negatives):
        row, label = rows.gather(ids)
        parts.append(
            pl.DataFrame({"image": names[row], "label": classes[label], "value": np.full(len(row), value)})
        )
    pl.concat(parts).write_csv(folder / "labels.csv")
    pl.DataFrame({"id": classes, "name": [c.name for c in dataset.classes]}).write_csv(folder / "classes.csv")


def commands(run: Path, folder: Path, exhaustive: bool) -> dict[str, list]:
    data, images, cache = folder / "data", folder / "images", f"--set=exposure.cache_dir={folder / 'cache'}"
    tables = ["--labels", folder / "labels.csv", "--classes", folder / "classes.csv"]
    suggest = ["suggest", run, "--data", data, cache, "--overwrite", "--out", folder / "suggestions.csv"]
    return {
        "`--help`": ["--help"],
        "`shard csv`": ["shard", "csv", "--images", images, *tables, "--out", data]
        + ["--exhaustive"] * exhaustive,
        "`inspect`": ["inspect", data],
        "`evaluate`": ["evaluate", run, "--data", data],
        "`predict`": ["predict", run, images, "--out", folder / "scores.csv"],
        "`suggest`, embedding first": suggest,
        "`suggest`, embeddings cached": suggest,
        "`export`": ["export", run, "--out", folder / "export"],
        "`report --data`": [
            "report",
            run,
            "--data",
            data,
            "--train",
            data,
            cache,
            "--out",
            folder / "report.html",
        ],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for option in ("--run", "--data", "--images", "--work"):
        parser.add_argument(option, type=Path, required=True)
    options = parser.parse_args()
    dataset = Dataset.open(options.data)
    options.work.mkdir(parents=True, exist_ok=True)
    counts = min(FEW, len(dataset)), len(dataset)
    with TemporaryDirectory(dir=options.work) as name:
        few, whole = Path(name, "few"), Path(name, "all")
        for count, folder in zip(counts, (few, whole), strict=True):
            write_input(dataset, options.images, count, folder)
        small, large = (commands(options.run, folder, dataset.labels.exhaustive) for folder in (few, whole))
        measure("-c", "import dist_train.trained")  # so that no row pays for reading torch from disk
        print("| command | {:,} images | {:,} images | peak memory on {:,} |".format(*counts, counts[1]))
        print("| --- | --- | --- | --- |")
        for title in small:
            costs = measure(COMMAND, *small[title]), measure(COMMAND, *large[title])
            times = " | ".join(f"{cost.seconds:.2f} s" for cost in costs)
            print(f"| {title} | {times} | {costs[1].peak_gib:.2f} GiB |", flush=True)


if __name__ == "__main__":
    main()
