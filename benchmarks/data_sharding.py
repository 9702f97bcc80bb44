"""`softexposure shard csv` beside a plain webdataset.ShardWriter script, each from start to exit.

    python -m benchmarks.data_sharding [--scale 0.1]

Both prove every image readable, shrink it if asked, and store it with its labels in shuffled order. Only
ours also computes checksums and an index, and flushes to disk. Needs 4 GB of temporary space.
"""

import argparse
import csv
import io
import random
import shutil
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from benchmarks.data_measure import measure, photo

CASES = [  # width, height, images, --max-side
    (256, 256, 5_000, None),
    (256, 256, 50_000, None),
    (1024, 768, 8_000, None),
    (2048, 1536, 1_000, 512),
]


def baseline(folder: Path, max_side: int):
    import webdataset

    labels = defaultdict(dict)
    with (folder / "labels.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            labels[row["image"]][row["label"]] = int(row["value"])
    paths = sorted((folder / "images").iterdir())
    random.Random(0).shuffle(paths)
    (folder / "out").mkdir()
    with webdataset.ShardWriter(str(folder / "out/%06d.tar"), maxsize=256e6, verbose=0) as writer:
        for number, path in enumerate(paths):
            data = path.read_bytes()
            image = Image.open(io.BytesIO(data))
            if max_side:
                image.thumbnail((max_side, max_side))
                image.save(shrunk := io.BytesIO(), "JPEG", quality=92)
                data = shrunk.getvalue()
            else:
                image.load()
            writer.write({"__key__": f"{number:09d}", "jpg": data, "json": labels[path.name]})


def write_input(folder: Path, width: int, height: int, count: int) -> float:
    """Returns an image's mean size in kB."""
    photos = [photo(width, height, seed) for seed in range(4)]
    (folder / "images").mkdir()
    with (folder / "labels.csv").open("w") as file:
        file.write("image,label,value\n")
        for number in range(count):
            (folder / f"images/{number}.jpg").write_bytes(photos[number % 4])
            file.writelines(f"{number}.jpg,class {(number + n) % 80},{n % 2}\n" for n in range(6))
    return sum(map(len, photos)) / 4e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="share of the images")
    parser.add_argument("--baseline", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.baseline:
        return baseline(Path(options.baseline[0]), int(options.baseline[1]))
    costs = []
    # The baseline starts slowly, as webdataset imports torch. That would not matter on a real data set.
    start_up = min(measure("-c", "import webdataset, PIL.Image").seconds for _ in range(3))
    for width, height, count, max_side in CASES:
        count = max(1, int(count * options.scale))
        with TemporaryDirectory() as name:
            folder = Path(name)
            size = write_input(folder, width, height, count)
            plain = measure("-m", __spec__.name, "--baseline", folder, max_side or 0)
            shutil.rmtree(folder / "out")
            flags = [
                "--images",
                folder / "images",
                "--labels",
                folder / "labels.csv",
                "--out",
                folder / "out",
            ]
            flags += ["--max-side", max_side] if max_side else []
            costs.append(measure("-m", "launcher", "shard", "csv", *flags))
        shrunk = f", shrunk to {max_side}" if max_side else ""
        print(f"{count:,} images of {width} x {height} and {size:.0f} kB{shrunk}")
        for who, cost in ("ShardWriter", plain), ("ours", costs[-1]):
            print(f"  {who:12}{cost.seconds:6.1f} s, {cost.cpu_seconds:6.1f} CPU s")
        whole, working = (
            seconds / costs[-1].seconds for seconds in (plain.seconds, plain.seconds - start_up)
        )
        print(f"  {whole:.1f} times as fast, or {working:.1f} without the baseline's start-up (goal: 2)")
    growth = costs[1].seconds / costs[0].seconds
    print(f"Ten times the images take {growth:.1f} times as long (goal: at most 11)")


if __name__ == "__main__":
    main()
