"""Time and memory of merge, split, labels and relabel: `python benchmarks/data_growth.py IMAGES`."""

import contextlib
import io
import resource
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

from launcher.commands.data import labels
from sharding.classes import Class
from sharding.digests import DIGEST
from sharding.index import ENTRY, write_index
from sharding.labels import LabelTable, Rows
from sharding.manifest import Shard
from sharding.merge import merge
from sharding.output import publish
from sharding.relabel import relabel
from sharding.split import split
from sharding.storage import Location
from sharding.summary import Summary

CLASSES = 9605


def generate(path, images, classes, seed):
    """Three positives and four negatives an image, with a long tail of classes. No command reads pixels."""
    rng, folder = np.random.default_rng(seed), Location.parse(path)
    path.mkdir()
    (path / "shard").write_bytes(b"x")
    entries = np.zeros(images, ENTRY)
    entries["size"], entries["crc"] = 1, zlib.crc32(b"x")
    entries["digest"] = np.frombuffer(rng.bytes(DIGEST.itemsize * images), DIGEST)
    first = (rng.random(images) ** 4 * (classes - 8)).astype(int)[:, None]
    rows = (
        Rows.from_lengths(np.full(images, len(own)), (first + own).ravel())
        for own in ([0, 1, 2], [3, 4, 5, 6])
    )
    index = write_index(
        folder, [Shard("shard", 1, images)], entries, [f"{seed}{at:015}.jpg" for at in range(images)]
    )
    vocabulary = [Class(f"/m/{at}", f"c{at}") for at in range(classes)]
    publish(folder, index, LabelTable(*rows, classes), vocabulary, Summary())


def main(images, work):
    generate(work / "old", images, CLASSES, 0)
    generate(work / "new", images // 50, CLASSES + 2, 1)
    steps = {
        "merge": lambda: merge([work / "old", work / "new"], work / "all"),
        "split": lambda: split(work / "all", work / "train", work / "val"),
        "labels": lambda: labels(str(work / "all"), work / "labels.csv"),
        "relabel": lambda: relabel(work / "all", work / "labels.csv", work / "relabelled"),
    }
    for name, step in steps.items():
        start = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            step()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"{name}: {time.process_time() - start:.1f} CPU seconds, {peak:,} MB at the peak so far")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]), Path(folder))
