"""Time and memory from annotations the size of Open Images and LVIS to a saved label table.

    python -m benchmarks.data_labels [--scale 0.1]

Each runs at a tenth of the size too, to show how the time grows. Needs 3 GB of temporary space.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.data_measure import measure
from sharding import arrays
from sharding.importers.coco import read_coco
from sharding.importers.openimages import Extras, read_openimages
from sharding.storage import Location

ROWS, IDS, CLASSES = 58_000_000, 9_000_000, 9_605
LVIS_IMAGES, LVIS_OBJECTS, LVIS_CLASSES = 100_170, 1_270_000, 1_203


def write_openimages(folder: Path, scale: float):
    """Rows in no order at all, which is harder than the real file's order by image."""
    rng = np.random.default_rng(0)
    count = int(IDS * scale)
    ids = pl.Series(np.frombuffer(rng.bytes(8 * count).hex().encode(), "S16")).cast(pl.String)
    classes = pl.Series([f"/m/0{number:05x}" for number in range(CLASSES)])
    (folder / "classes.txt").write_text("\n".join(classes))
    (folder / "files.txt").write_text("\n".join(ids + ".jpg"))
    sources, confidences = (
        pl.Series(["verification"] * 5 + ["crowdsource-verification"]),
        pl.Series(["0", "0.0", "1"]),
    )
    with (folder / "labels").open("wb") as file:
        for part in range(20):
            rows = int(ROWS * scale) // 20
            columns = {
                "ImageID": ids.gather(rng.integers(count, size=rows)),
                "Source": sources.gather(rng.integers(6, size=rows)),
                "LabelName": classes.gather((CLASSES * rng.random(rows) ** 3).astype(int)),
                "Confidence": confidences.gather(rng.integers(3, size=rows)),
            }
            pl.DataFrame(columns).write_csv(file, include_header=part == 0)


def write_lvis(folder: Path, scale: float):
    rng = np.random.default_rng(0)
    count, objects = int(LVIS_IMAGES * scale), int(LVIS_OBJECTS * scale)
    files = [f"train2017/{number:012d}.jpg" for number in range(count)]
    (folder / "files.txt").write_text("\n".join(files))
    images = [
        {
            "id": number,
            "coco_url": f"http://images.example/{name}",
            "neg_category_ids": rng.integers(LVIS_CLASSES, size=7).tolist(),
            "not_exhaustive_category_ids": [],
        }
        for number, name in enumerate(files)
    ]
    categories = [{"id": n, "name": f"class {n}", "frequency": "rcf"[n % 3]} for n in range(LVIS_CLASSES)]
    outline = json.dumps([rng.uniform(100, 640, 88).round(2).tolist()])
    pairs = zip(
        rng.integers(count, size=objects).tolist(),
        rng.integers(LVIS_CLASSES, size=objects).tolist(),
        strict=True,
    )
    with (folder / "labels").open("w") as file:
        file.write(
            f'{{"images": {json.dumps(images)}, "categories": {json.dumps(categories)}, "annotations": ['
        )
        for number, (image, category) in enumerate(pairs):
            file.write(
                f'{"," * bool(number)}{{"id": {number}, "area": 959.73, "bbox": [12.1, 245.0, 32.5, 37.5], '
                f'"segmentation": {outline}, "image_id": {image}, "category_id": {category}}}'
            )
        file.write("]}")


def to_table(name: str, folder: Path):
    """What `shard` does, apart from listing and storing the images."""
    files = (folder / "files.txt").read_text().split("\n")
    if name == "lvis":
        found = read_coco(folder / "labels", "lvis", files)
    else:
        found = read_openimages(folder / "labels", files, Extras(folder / "classes.txt"))
    labels = found.labels.take(np.random.default_rng(0).permutation(len(found.names)))
    for side, rows in ("positives", labels.positives), ("negatives", labels.negatives):
        arrays.save(Location.parse(folder), side, vars(rows))


WRITERS = {"openimages": write_openimages, "lvis": write_lvis}
GOALS = {"openimages": "60 s and 4 GiB on two cores", "lvis": "3 GiB"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="share of the real size")
    parser.add_argument("--step", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        step, name, folder = options.step
        return WRITERS[name](Path(folder), options.scale) if step == "write" else to_table(name, Path(folder))
    for name, goal in GOALS.items():
        costs = []
        for scale in options.scale / 10, options.scale:
            with TemporaryDirectory() as folder:
                measure("-m", __spec__.name, "--scale", scale, "--step", "write", name, folder)
                costs.append(measure("-m", __spec__.name, "--step", "read", name, folder))
                size = (Path(folder) / "labels").stat().st_size / 1e9
            print(f"{name:10} {size:5.2f} GB: {costs[-1]}", flush=True)
        growth = costs[1].seconds / costs[0].seconds
        print(
            f"  ten times the input takes {growth:.1f} times as long (goals: 11 times; at full size, {goal})"
        )


if __name__ == "__main__":
    main()
