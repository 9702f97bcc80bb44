import json

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from dist_train.exposure.stage import open_stage
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.runtime.world import World
from dist_train.training.context import resolve
from sharding.dataset import Dataset
from sharding.masks import mask


def test_without_data_val_the_teachers_figure_is_reported_and_costs_the_model_nothing(
    job, siglip, drawn, tmp_path, capsys
):
    job.train(siglip | {"data.val": None})
    assert "where chance is" in capsys.readouterr().out
    figures, dataset = json.loads((job.folder / "held-out.json").read_text()), Dataset.open(drawn.partial)
    ids = np.arange(len(dataset))
    with open_stage(dataset, resolve(job.config(siglip), len(ids)), World(), Stopwatch("")) as stage:
        scores = stage.teacher.held_out_scores(stage.views.block(ids, dataset.labels.positives))
    known = dataset.labels.dense(ids) > 0
    assert figures["map"] == pytest.approx(100 * average_precision_score(known, scores), abs=0.5)
    assert figures["map_chance"] == pytest.approx(100 * known.mean())
    assert figures["map"] > figures["map_names"]  # The tiny text tower knows nothing.

    mask(drawn.val, tmp_path / "val", "positives", keep=0.5)
    result = job.train(siglip | {"data.val": tmp_path / "val", "run.dir": tmp_path / "scored"})
    assert {"map", "map_chance", "map_names"} <= set(result)
    torch.testing.assert_close(job.weights(), job.weights(tmp_path / "scored"), rtol=0, atol=0)
