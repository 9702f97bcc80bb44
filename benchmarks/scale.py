"""The exposure stage, the pool and the stream on 100,000 and 1,000,000 images with 9,605 classes.

python -m benchmarks.scale --data ../shared/data --work DIR [--images 100000 1000000]

It leaves the embeddings in DIR, for search.py and step.py.
"""

import argparse
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from benchmarks import crops
from sharding.dataset import Dataset
from sharding.order import Order, window_for
from sharding.stream import Augmentation, Loader

MODEL = "resnet18.a1_in1k"
SLOTS = 16
"""The stream is timed as one of 16 ranks, over a whole epoch."""


def settings(data: Path, work: Path, images: int) -> dict:
    return {
        "data.train": crops.crops(data / "coco", images, work),
        "model.name": MODEL,
        "exposure.backbone": MODEL,
        "exposure.image_size": crops.SIZE,
        "exposure.cache_dir": work / f"cache-{images}",
    }


def start(verb, values):
    words = [f"{key}={value}" for key, value in values.items()]
    return psutil.Popen([sys.executable, "-m", "launcher", verb, *words], stdout=subprocess.PIPE, text=True)


def private_gib(process):
    """Anonymous memory: mapped files are shared, and the system takes them back when it must."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 2**30


def index(values):
    shutil.rmtree(values["exposure.cache_dir"], ignore_errors=True)
    began, job, peaks = time.perf_counter(), start("index", values | {"exposure.actors": 2}), Counter()
    while job.poll() is None:
        with suppress(psutil.Error):
            actors = [child for child in job.children(recursive=True) if "SliceActor" in child.name()]
            for kind, process in [("rank", job), *(("actor", actor) for actor in actors)]:
                peaks[kind] = max(peaks[kind], private_gib(process))
        time.sleep(0.5)
    assert job.returncode == 0
    print(f"  index with 2 actors: {time.perf_counter() - began:.1f} s. {job.stdout.readlines()[-1].strip()}")
    print(f"  its peak private memory: rank {peaks['rank']:.2f} GiB, actor {peaks['actor']:.2f} GiB")


def first_step(values, run):
    """The time until a step is on record, and the memory 20 steps later."""
    shutil.rmtree(run, ignore_errors=True)
    recipe = {"data.image_size": 128, "train.batch_size": 50, "model.frozen": 0, "checkpoint.every_steps": 1}
    began, job = time.perf_counter(), start("train", values | recipe | {"run.dir": run})
    metrics, seconds = run / "metrics.jsonl", []
    for steps in (1, 21):
        while not metrics.exists() or metrics.read_text().count("\n") < steps:
            assert job.poll() is None
            time.sleep(0.05)
        seconds.append(time.perf_counter() - began)
    print(f"  first step after {seconds[0]:.1f} s; a rank's private memory: {private_gib(job):.2f} GiB")
    job.send_signal(signal.SIGTERM)
    job.wait()


def stream(location):
    dataset, began = Dataset.open(location), time.perf_counter()
    order = Order(len(dataset), 16 * SLOTS, 0, window_for(dataset.mean_image_bytes))
    loader = Loader(dataset, crops.SIZE, torch.device("cpu"))
    batches = loader.train(order, range(order.steps_per_epoch), range(SLOTS), Augmentation(0.7, True))
    print(f"  stream: {sum(len(b.ids) for b in batches):,} images in {time.perf_counter() - began:.1f} s")


def parser(description, images):
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    found.add_argument("--data", type=Path, required=True)
    found.add_argument("--work", type=Path, required=True)
    found.add_argument("--images", type=int, nargs="+", default=images)
    return found


if __name__ == "__main__":
    options = parser(__doc__, [100_000, 1_000_000]).parse_args()
    for count in options.images:
        print(f"{count:,} images", flush=True)
        values = settings(options.data, options.work, count)
        index(values)
        first_step(values, options.work / "run")
        stream(values["data.train"])
