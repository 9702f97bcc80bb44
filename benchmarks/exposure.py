"""The default loss's teacher and calibration on 100,000 and 1,000,000 images with 9,605 named classes.

    python -m benchmarks.exposure --work DIR [--images 100000 1000000] [--classes 9605]

Generated embeddings, of the default backbone's shape, stand in for it and for its names. They take 12.6 kB
an image in DIR. Start it with torchrun for several ranks.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.nn.functional import normalize

from dist_train.exposure import regions, soft_targets
from dist_train.exposure.embeddings import EMBEDDINGS, Embeddings
from dist_train.exposure.views import Views
from dist_train.runtime.rendezvous import join
from sharding.labels import LabelTable, Rows

WIDTH, REGIONS, CHUNK, BATCH = 768, 49, 10_000, 128
PRESENT, KNOWN = 6, 3
"""An image shows 6 classes, of which 3 are known, and has 3 verified negatives."""


def draw_classes(images, classes):
    """[N, PRESENT + KNOWN]: those present, then the negatives. Each is from a range of its own."""
    rng, span = np.random.default_rng(0), classes // (PRESENT + KNOWN)
    ranges = rng.permuted(np.tile(np.arange(PRESENT + KNOWN), (images, 1)), axis=1)
    return span * ranges + (span * rng.random(ranges.shape) ** 2).astype(int)


def generate(folder, present, names):
    folder.mkdir(parents=True, exist_ok=True)
    example = regions.pack(torch.randn(1, REGIONS, WIDTH)) | {EMBEDDINGS: torch.zeros(1, WIDTH).half()}
    files = {
        name: np.lib.format.open_memmap(
            folder / name, "w+", row.numpy().dtype, (len(present), *row.shape[1:])
        )
        for name, row in example.items()
    }
    noise = regions.pack(torch.randn(1000, REGIONS, WIDTH))
    for start in range(0, len(present), CHUNK):
        rows = slice(start, start + CHUNK)
        shown = torch.nn.functional.embedding_bag(torch.from_numpy(present[rows]), names, mode="sum")
        whole = normalize(shown + 0.3 * torch.randn_like(shown)).half().numpy()
        files[EMBEDDINGS][rows], files[regions.MEANS][rows] = whole, whole[:, None]
        for name in (regions.CODES, regions.STEPS):
            files[name][rows] = noise[name].numpy()[np.arange(start, start + len(whole)) % 1000]


def measure(folder, images, classes, world):
    """Each stage's name and seconds."""
    torch.manual_seed(0)
    drawn, names = draw_classes(images, classes), normalize(torch.randn(classes, WIDTH))
    world.run_on_main(lambda: generate(folder, drawn[:, :PRESENT], names))
    known = (np.sort(part, 1).ravel() for part in (drawn[:, :KNOWN], drawn[:, PRESENT:]))
    labels = LabelTable(*(Rows.from_lengths(np.full(images, KNOWN), part) for part in known), classes)
    views, began = Views(Embeddings(folder, True, world.device), classes), time.perf_counter()
    teacher = soft_targets.fit_teacher(views, labels, names.to(world.device), world)
    trust = teacher.trust.mean().item()
    yield "seconds for the teacher", time.perf_counter() - began
    began = time.perf_counter()
    calibration = soft_targets.calibrate(teacher, views, labels, world)
    missing = calibration.missing().estimate
    yield "seconds for the calibration", time.perf_counter() - began
    began = time.perf_counter()
    for ids in np.random.default_rng(0).integers(images, size=(5, BATCH)):
        targets = soft_targets.probabilities(ids, teacher, calibration, views)
    targets.cpu()
    yield f"seconds for the targets of {BATCH} images", (time.perf_counter() - began) / 5
    yield "mean trust", trust
    yield "estimated over true missing positives", missing / (images * (PRESENT - KNOWN))
    memory = psutil.Process().memory_info()
    yield "GiB of private memory", (memory.rss - memory.shared) / 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--images", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--classes", type=int, default=9605)
    options = parser.parse_args()
    with join("auto", 1200) as world:
        for images in options.images:
            for title, value in measure(options.work, images, options.classes, world):
                if world.is_main:
                    print(f"{images:,} images: {title}: {value:.3f}", flush=True)


if __name__ == "__main__":
    main()
