"""The neighbours of all images beside FAISS, on the embeddings of crops that scale.py has left in DIR.

python -m benchmarks.search --data ../shared/data --work DIR [--images 100000 1000000]

Ours builds its index, looks up every image and stores the answers. FAISS builds its index and looks up a
sample, whose time is scaled up. Its IVF and HNSW get the cheapest setting that reaches a recall of 0.95.
"""

import shutil
import time
from contextlib import ExitStack

import faiss
import numpy as np
import torch

from benchmarks import scale
from dist_train.config.parsing import configure
from dist_train.exposure.stage import ExposureStage
from dist_train.runtime import hardware
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.runtime.world import World
from dist_train.training.context import resolve
from sharding.dataset import Dataset

K, SAMPLE, GOAL = 10, 2048, 0.95


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


class Contest:
    def __init__(self, values):
        dataset = Dataset.open(values["data.train"])
        config = resolve(configure(values), len(dataset))
        self.ids = np.random.default_rng(1).choice(len(dataset), SAMPLE, False)
        with ExitStack() as stack:
            sources = ExposureStage(dataset, config, World(), Stopwatch(""), stack)
            for table in sources.embeddings.folder.glob("neighbours-*"):
                shutil.rmtree(table)
            _, self.ours = timed(lambda: sources.lookups.fill())
            found = sources.lookups(self.ids).ids
        self.vectors = torch.cat([vectors for _, vectors in sources.embeddings.blocks()]).numpy()
        self.approximate = config.exposure.recall < 1

        flat, building = self.build("Flat")
        exact, seconds = self.search(flat)
        self.least = self.similarities(exact).min(1, keepdims=True)
        print(f"  ours: {self.ours:.1f} s, recall {self.recall(found):.4f}")
        self.report("IndexFlatIP", building, seconds, exact)

    def build(self, description):
        def build():
            index = faiss.index_factory(self.vectors.shape[1], description, faiss.METRIC_INNER_PRODUCT)
            index.train(self.vectors[: 64 * int(len(self.vectors) ** 0.5)])
            index.add(self.vectors)
            return index

        return timed(build)

    def search(self, index):
        """The sample's neighbours, and the time that all images would take."""
        (_, rows), seconds = timed(lambda: index.search(self.vectors[self.ids], K + 1))
        others_first = np.argsort(rows == self.ids[:, None], axis=1, kind="stable")
        return np.take_along_axis(rows, others_first[:, :K], 1), seconds * len(self.vectors) / SAMPLE

    def similarities(self, rows):
        return np.where(rows < 0, -1, (self.vectors[rows] * self.vectors[self.ids, None]).sum(2))

    def recall(self, rows):
        """By similarity, since copies of an image tie."""
        return float((self.similarities(rows) >= self.least - 1e-6).mean())

    def tuned(self, description, knob, setting):
        index, building = self.build(description)
        while True:
            faiss.ParameterSpace().set_index_parameter(index, knob, setting)
            rows, seconds = self.search(index)
            if self.recall(rows) >= GOAL:
                return self.report(f"{description}, {knob}={setting}", building, seconds, rows)
            setting += max(setting // 4, 1)

    def report(self, title, building, seconds, rows):
        print(
            f"  {title}: {building:.0f} s to build, {seconds:.0f} s to search, "
            f"recall {self.recall(rows):.4f}; {(building + seconds) / self.ours:.1f} times ours",
            flush=True,
        )


if __name__ == "__main__":
    options = scale.parser(__doc__, [100_000, 1_000_000]).parse_args()
    hardware.tune(torch.device("cpu"))
    for count in options.images:
        print(f"{count:,} images", flush=True)
        contest = Contest(scale.settings(options.data, options.work, count))
        if contest.approximate:
            contest.tuned(f"IVF{2 * int(count**0.5)},Flat", "nprobe", 8)
            contest.tuned("HNSW32,Flat", "efSearch", 16)
