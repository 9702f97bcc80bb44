"""What users of WebDataset, torch's loader and FAISS have reported, tried on this product."""

import json
import os
import zlib
from functools import partial

import numpy as np
import psutil
import pytest
import torch

from dist_train.config.schema import ExposureConfig
from dist_train.exposure import cache
from dist_train.exposure.embeddings import EMBEDDINGS, MEAN
from dist_train.exposure.neighbours.index import IndexSlice
from dist_train.training import loop
from sharding.dataset import Dataset
from sharding.importers.csv import shard_csv
from sharding.index import ENTRY, write_index
from sharding.labels import LabelTable, Rows
from sharding.manifest import Shard
from sharding.options import Options
from sharding.order import Order
from sharding.output import publish
from sharding.storage import Location
from sharding.stream import Augmentation, Loader
from sharding.summary import Summary
from tests.support.forked import Ranks

CPU = torch.device("cpu")


def record_samples(folder, rank):
    original = loop.Loop._accumulate

    def accumulate(self, step, batch, evidence):
        with (folder / f"seen-{rank}").open("a") as file:
            print(batch.ids[batch.real].tolist(), file=file)
        return original(self, step, batch, evidence)

    loop.Loop._accumulate = accumulate


@pytest.mark.parametrize(("shards", "workers"), [("one", 4), ("unequal", 1), ("unequal", 0)])
def test_ranks_take_equal_steps_over_disjoint_samples(job, start, drawn, tmp_path, shards, workers):
    """webdataset#188, #225, #250 and #364."""
    options = Options(shard_mb=256 if shards == "one" else Dataset.open(drawn.full).mean_image_bytes * 120e-6)
    data = tmp_path / "data"
    shard_csv(drawn.source / "images", drawn.source / "labels.csv", data, exhaustive=True, options=options)
    sizes = {shard.images for shard in Dataset.open(data).manifest.images.shards}
    assert sizes == {203} if shards == "one" else len(sizes) > 1
    settings = {"data.train": data, "data.val": data, "data.workers": workers, "train.epochs": 1}
    output = start(settings, 2, partial(record_samples, tmp_path)).finish()
    assert "step 7/7" in output and "on 203 images" in output.partition("The model is in")[2]
    seen = [list(map(json.loads, (tmp_path / f"seen-{rank}").read_text().splitlines())) for rank in (0, 1)]
    assert [len(steps) for steps in seen] == [7, 7]
    assert sorted(sample for steps in seen for ids in steps for sample in ids) == list(range(203))


def print_a_loaders_private_memory(words):
    dataset = Dataset.open(words[0])
    order = Order(len(dataset), 4096, seed=0)
    batches = Loader(dataset, 16, CPU, 1).train(
        order, range(order.steps_per_epoch), range(8), Augmentation(1, False)
    )
    megabytes = []
    for step, _ in enumerate(batches):
        if step % 40 == 0 and step < order.steps_per_epoch - 8:
            megabytes.append(psutil.Process().children()[0].memory_full_info().uss >> 20)
    print(max(megabytes), flush=True)


def test_a_loaders_private_memory_stays_small_over_a_million_samples(drawn, tmp_path):
    """pytorch#20433. Every sample is the same image, but has its own name, offset and labels."""
    source, count, folder = Dataset.open(drawn.full), 1_000_000, Location.parse(tmp_path)
    (image,) = source.read(np.array([0]))
    (tmp_path / "shard").write_bytes(image)
    entries = np.zeros(count, ENTRY)
    entries["size"], entries["crc"] = len(image), zlib.crc32(image)
    index = write_index(folder, [Shard("shard", len(image), count)], entries, list(map(str, range(count))))
    positives = Rows.from_lengths(np.ones(count, np.int64), np.zeros(count, np.int32))
    publish(folder, index, LabelTable(positives, Rows.empty(count), 16, False), source.classes, Summary())
    output = Ranks([os.fspath(tmp_path)], main=print_a_loaders_private_memory).finish()
    assert int(output.split()[-1]) < 64


@pytest.fixture
def embeddings(tmp_path):
    """Stored in `tmp_path`. All three float types hold these values exactly."""
    values = torch.randn(3000, 32, generator=torch.Generator().manual_seed(0)).bfloat16().half().numpy()
    cache.save(tmp_path / EMBEDDINGS, values)
    cache.save(tmp_path / MEAN, np.zeros(32, np.float32))
    return values


@pytest.mark.parametrize("search", ["faiss", "torch"])
def test_half_precision_embeddings_find_the_neighbours_of_their_float32_casts(
    embeddings, tmp_path, device, search
):
    """faiss#2149."""
    index = IndexSlice(tmp_path, range(3000), ExposureConfig(centre=False, search=search), device)
    ids, wide = np.arange(50), embeddings.astype(np.float32)
    unit = wide / np.linalg.norm(wide, axis=1, keepdims=True)
    expected = np.argsort(-unit[ids] @ unit.T)[:, 1:11]
    found, from_wide = (index.lookup(ids, queries[ids]).ids for queries in (embeddings, wide))
    assert np.array_equal(found, from_wide)
    if device.type == "cpu":
        assert np.array_equal(found, expected)
    else:  # It ranks float16 vectors, so near-ties may swap.
        cosines = [(unit[rows] * unit[ids, None]).sum(2) for rows in (found, expected)]
        np.testing.assert_allclose(*cosines, atol=1e-3)


@pytest.mark.gpu
def test_ten_rebuilds_of_the_index_leave_gpu_memory_flat(embeddings, tmp_path):
    """faiss#835."""
    settings, free = ExposureConfig(centre=False, search="faiss", faiss_scratch_mb=64), []
    for _ in range(11):
        IndexSlice(tmp_path, range(3000), settings, torch.device("cuda", 0)).lookup(
            np.arange(8), embeddings[:8]
        )
        free.append(torch.cuda.mem_get_info(0)[0])
    assert free[0] - free[-1] < 64 << 20
