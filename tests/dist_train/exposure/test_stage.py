import csv
import json

import numpy as np
import pytest
import torch

from dist_train.losses import LOSSES
from sharding.dataset import Dataset
from sharding.importers.csv import shard_csv


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_trains(job, name, device):
    job.train({"loss.name": name, "data.val": None, "engine.device": device.type})
    assert all(np.isfinite(row["loss"]) for row in job.metrics())


def test_the_default_loss_reports_the_missing_positives(job, drawn):
    job.train()
    estimates = json.loads((job.folder / "exposure.json").read_text())
    assert estimates["known_positives"] == Dataset.open(drawn.partial).labels.totals()[0]
    assert estimates["missing_positives"] > 0


def test_with_exhaustive_labels_the_default_is_cross_entropy_and_embeds_nothing(job, drawn, tmp_path):
    changes = {
        "data.train": drawn.full,
        "exposure.cache_dir": tmp_path / "cache",
        "engine.precision": "float32",
    }
    job.train(changes)
    job.train(changes | {"loss.name": "fe", "run.dir": tmp_path / "fe"})
    losses = [[row["loss"] for row in job.metrics(folder)] for folder in (job.folder, tmp_path / "fe")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("name", ["cse", "se"])
def test_hidden_labels_reach_neither_training_nor_the_exposure_stage(job, drawn, tmp_path, name):
    """A mask trains to the same bits as a data set that never had the hidden labels."""
    masked = Dataset.open(drawn.partial)
    ids = np.arange(len(masked))
    names, dense = masked.names(ids), masked.labels.dense(ids)
    with (tmp_path / "visible.csv").open("w", newline="") as file:
        rows = [(names[x], masked.classes[c].id, int(dense[x, c] > 0)) for x, c in np.argwhere(dense)]
        csv.writer(file).writerows([("image", "label", "value"), *rows])
    shard_csv(
        drawn.source / "images", tmp_path / "visible.csv", tmp_path / "never", drawn.source / "classes.txt"
    )

    job.train({"loss.name": name, "exposure.cache_dir": tmp_path / "one"})
    never = {"data.train": tmp_path / "never", "run.dir": tmp_path / "other"}
    job.train({"loss.name": name, "exposure.cache_dir": tmp_path / "two"} | never)
    torch.testing.assert_close(job.weights(), job.weights(tmp_path / "other"), rtol=0, atol=0)
