"""The GPU benchmarks, on generated input and without downloads. `make gpu` runs them after the GPU tests.

python -m benchmarks.gpu --out gpu-results.json [--small]

`--small` only proves that they run, and does so on a CPU too.
"""

import argparse
import importlib.util
import json
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.data_measure import measure, photo
from dist_train.config.parsing import configure
from dist_train.config.schema import ExposureConfig
from dist_train.exposure import cache, extraction
from dist_train.exposure.embeddings import EMBEDDINGS, MEAN, Embeddings
from dist_train.exposure.neighbours.lookups import open_lookups
from dist_train.models import factory
from dist_train.models.folding import for_inference
from dist_train.runtime import hardware
from dist_train.runtime.files import write_tensors
from dist_train.runtime.loading import inference_batch
from dist_train.runtime.world import World
from dist_train.training.context import resolve
from dist_train.training.engines.engine import open_engine
from sharding.dataset import Dataset
from sharding.importers.folders import shard_folders
from sharding.machine import cores
from sharding.masks import mask
from sharding.merge import shared_index
from sharding.options import Options
from sharding.output import claim, publish
from sharding.summary import Summary


class Size(NamedTuple):
    model: str
    backbone: str
    pixels: int
    batch: int
    images: int
    embeddings: int


FULL, SMALL = (
    Size("resnet50", "vit_base_patch16_siglip_224", 224, 256, 25_600, 1_700_000),
    Size("test_resnet", "test_vit3", 32, 16, 64, 3_000),
)
CLASSES, WORKERS = 10, 16


def write_set(folder, size):
    photos = [photo(500, 375, seed) for seed in range(16)]
    for number in range(size.images):
        (parent := folder / f"images/{number % CLASSES}").mkdir(parents=True, exist_ok=True)
        (parent / f"{number}.jpg").write_bytes(photos[number % len(photos)])
    megabytes = size.images * len(photos[0]) / 1e6
    shard_folders(folder / "images", folder / "set", options=Options(shard_mb=megabytes / (4 * WORKERS)))
    labels = Dataset.open(folder / "set").labels.dense(np.arange(size.images))
    np.savez(folder / "tables.npz", targets=(labels > 0).astype(np.float32))


def repeated(folder, copies):
    dataset = Dataset.open(folder / "set")
    ids, names = np.arange(len(dataset)), list(map(str, range(copies * len(dataset))))
    with claim(out := folder / f"set-{copies}") as place:
        index = shared_index(place, [dataset] * copies, [ids] * copies, names, Summary())
        publish(place, index, dataset.labels.take(np.tile(ids, copies)), dataset.classes, Summary())
    return Dataset.open(out)


def synthetic(values, size, world):
    """Images a second of the same model and engine, on one batch that stays on the device."""
    config = resolve(configure(values), size.images)
    precision = hardware.choose_precision(world.device)
    network = factory.create(size.model, CLASSES, size.pixels, precision, pretrained=False)
    if config.engine.compile:
        network.compile(dynamic=False)
    shape = size.batch, size.pixels, size.pixels, 3
    images = torch.randint(256, shape, dtype=torch.uint8, device=world.device).permute(0, 3, 1, 2)
    with open_engine(network, config, world, {}) as engine:
        for _ in ("warm-up", "timed"):
            began = time.perf_counter()
            for _ in range(size.images // size.batch):
                engine.accumulate(images, lambda logits: logits.square().mean(), True)
                norm = engine.step(1e-4)
            assert norm.isfinite()  # Reading it waits for the device.
    return size.images / (time.perf_counter() - began)


def from_shards(values, size):
    """Images a second in the last epoch of `softexposure train`."""
    shutil.rmtree(run := values["run.dir"], ignore_errors=True)
    measure("-m", "launcher", "train", "--ranks=1", *(f"{key}={value}" for key, value in values.items()))
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return size.images / sum(row["seconds"] for row in rows if row["epoch"] == values["train.epochs"])


def stock(folder, size):
    places = ["--data", folder / "set", "--tables", folder / "tables.npz", "--out", folder / "stock.json"]
    sizes = ["--size", size.pixels, "--batch-size", size.batch, "--workers", min(cores(), WORKERS)]
    measure("-m", "benchmarks.stock", "train", "--untrained", "--model", size.model, *places, *sizes)
    return json.loads((folder / "stock.json").read_text())["images_per_second"]


def all_neighbours(folder, size, world):
    """Seconds to load the index, look up every image exactly and store the answers."""
    rng = np.random.default_rng(0)
    cache.save(folder / EMBEDDINGS, rng.standard_normal((size.embeddings, 512), np.float32).astype("f2"))
    cache.save(folder / MEAN, np.zeros(512, np.float32))
    began = time.perf_counter()
    with open_lookups(
        Embeddings(folder, False, world.device), ExposureConfig(centre=False), world
    ) as lookups:
        lookups.fill()
    return time.perf_counter() - began


def default_job(folder, size, world):
    """The default recipe on the default backbone's architecture, with random weights and no names."""
    precision = hardware.choose_precision(world.device)
    network = factory.create(size.backbone, 0, size.pixels, precision, pretrained=False)
    write_tensors(weights := folder / "backbone.safetensors", network.body.state_dict())
    frozen, batch = for_inference(network).to(world.device), inference_batch(world.device, size.pixels)
    images = torch.randint(256, (batch, size.pixels, size.pixels, 3), dtype=torch.uint8, device=world.device)
    with torch.inference_mode():
        for count in (2, max(size.images // batch // 4, 1)):  # A warm-up, then the timed batches.
            began = time.perf_counter()
            for _ in range(count):
                features = frozen(images.permute(0, 3, 1, 2))
            features.cpu()
    yield "images a second, backbone, synthetic", count * batch / (time.perf_counter() - began)
    mask(folder / "set", folder / "partial", "paper", keep=0.1)
    values = {
        "data.train": folder / "partial",
        "run.dir": folder / "default",
        "exposure.cache_dir": folder / "cache",
        "exposure.backbone": size.backbone,
        "model.name": size.backbone,
        "model.frozen": 0.93,
        "train.epochs": 1,
        **dict.fromkeys(["model.weights", "exposure.weights"], weights),
        **dict.fromkeys(["data.image_size", "exposure.image_size"], size.pixels),
    }
    words = [f"{key}={value}" for key, value in values.items()]
    seconds = []
    for copies in 1, 4:
        config = configure(values | {"exposure.cache_dir": folder / f"plain-{copies}"})
        dataset, began = repeated(folder, copies), time.perf_counter()
        extraction.embed(dataset, config, world)
        seconds.append(time.perf_counter() - began)
    yield "images a second, backbone, from shards to the cache", size.images / seconds[0]
    yield "the same, for each further image", 3 * size.images / (seconds[1] - seconds[0])
    measure("-m", "launcher", "train", "--ranks=1", *words)
    yield "seconds by stage of the default job", json.loads((folder / "default/timings.json").read_text())


def run(folder, size, world):
    """Each result's name and value."""
    yield "device", torch.cuda.get_device_name() if world.device.type == "cuda" else "cpu"
    yield "cores", cores()
    yield f"seconds for the neighbours of {size.embeddings:,} × 512", all_neighbours(folder, size, world)
    write_set(folder, size)
    yield "images a second, stock loop with mixed precision", stock(folder, size)
    values = {
        "data.train": folder / "set",
        "run.dir": folder / "run",
        "data.image_size": size.pixels,
        "model.name": size.model,
        "model.pretrained": False,
        "train.epochs": 2,
        "train.batch_size": size.batch,
        "train.micro_batch_size": size.batch,
    }
    yield from default_job(folder, size, world)
    for mode in ("eager", "compiled") if size is FULL else ("eager",):
        values["engine.compile"] = mode == "compiled"
        yield f"images a second, {mode}, synthetic", synthetic(values, size, world)
        for place in ("host", "device"):
            if place == "device" and (mode == "compiled" or not importlib.util.find_spec("torchcodec")):
                continue
            rate = from_shards(values | {"data.decode": place}, size)
            yield f"images a second, {mode}, from shards, decoded on the {place}", rate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    if not options.small and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU")
    world, results = World(hardware.choose_device()), {}
    hardware.tune(world.device)
    with TemporaryDirectory() as name:
        for title, value in run(Path(name), SMALL if options.small else FULL, world):
            results[title] = value
            print(f"{title}: {value}", flush=True)
            options.out.write_text(json.dumps(results, indent=1, ensure_ascii=False), "utf-8")


if __name__ == "__main__":
    main()
