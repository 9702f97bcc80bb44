"""The training loader on one core, from shards to normalised batches, beside WebDataset and LitData.

python -m benchmarks.loader --data ../shared/data     # needs the `benchmarks` extra
"""

import argparse
import os
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torchvision.transforms import v2

from benchmarks import stock
from benchmarks.data_measure import photo
from dist_train.models.network import normalise
from sharding.dataset import Dataset
from sharding.importers.folders import shard_folders
from sharding.order import Order, window_for
from sharding.stream import Augmentation, Loader

BATCH = 50


def ours(folder, size):
    dataset = Dataset.open(folder / "set")
    order = Order(len(dataset), BATCH, 0, window_for(dataset.mean_image_bytes))
    loader = Loader(dataset, size, torch.device("cpu"))
    shift, scale = torch.ones(2, 1, 3, 1, 1)
    for batch in loader.train(order, range(order.steps_per_epoch), range(BATCH), Augmentation(0.7, True)):
        yield normalise(batch.images, scale, shift)  # As the model does first.


def webdataset(folder, size):
    return (images for images, _ in stock.batches(folder / "set", size, BATCH, True, 0))


def litdata(folder, size):
    from litdata import StreamingDataset

    crop = v2.Compose([v2.RandomResizedCrop(size, (0.7, 1)), v2.RandomHorizontalFlip()])
    samples = StreamingDataset(str(folder / "litdata"), shuffle=True, transform=crop)
    return (stock.NORMALISE(images / 255) for images in torch.utils.data.DataLoader(samples, BATCH))


def store(folder, images, count):
    from litdata.streaming import Cache
    from PIL import Image

    (folder / "images/class").mkdir(parents=True)
    chunks = Cache(str(folder / "litdata"), chunk_bytes="64MB")
    for number in range(count):
        (file := folder / f"images/class/{number}.jpg").write_bytes(images[number % len(images)])
        with Image.open(file) as image:
            chunks[number] = image
    chunks.done()
    chunks.merge()
    shard_folders(folder / "images", folder / "set")


def images_per_second(batches):
    start = time.perf_counter()
    return sum(map(len, batches())) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    inputs = {
        "COCO, 256 × 256": (list(map(Path.read_bytes, (data / "coco/val").iterdir())), 1200),
        "photos, about 500 × 375": (list(map(Path.read_bytes, (data / "formats/photos").glob("*.jpg"))), 600),
        "generated, 1024 × 768": ([photo(1024, 768, seed) for seed in range(4)], 300),
    }
    for title, (images, count) in inputs.items():
        with TemporaryDirectory() as name:
            store(Path(name), images, count)
            for size in (128, 224):
                loaders = [partial(loader, Path(name), size) for loader in (ours, webdataset, litdata)]
                rounds = [list(map(images_per_second, loaders)) for _ in range(3)]
                own, plain, lit = map(max, zip(*rounds, strict=True))
                print(
                    f"{title} to {size}: ours {own:.0f}/s, "
                    f"WebDataset {plain:.0f}/s ({own / plain:.1f} times), "
                    f"LitData {lit:.0f}/s ({own / lit:.1f} times)"
                )


if __name__ == "__main__":
    main()
