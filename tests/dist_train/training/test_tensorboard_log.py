import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dist_train.training.tensorboard_log import TensorBoardLog


def scalars(folder, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


@pytest.mark.parametrize(("key", "tag"), [("loss", "train/loss"), ("map", "validation/map")])
def test_tensorboard_reads_a_runs_metrics(learnt, job, key, tag):
    expected = [(row["step"], pytest.approx(row[key])) for row in job.metrics(learnt.run) if key in row]
    assert scalars(learnt.run / "tensorboard", tag) == expected


def test_steps_taken_again_replace_those_of_the_job_that_crashed(tmp_path):
    TensorBoardLog(tmp_path).append([{"step": step, "loss": 1} for step in (1, 2, 3, 4)])
    TensorBoardLog(tmp_path).append([{"step": 3, "loss": 2}, {"step": 4, "loss": None}])
    assert scalars(tmp_path, "train/loss") == [(1, 1), (2, 1), (3, 2)]


def test_training_runs_without_tensorboard(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert job.train({"loss.name": "fe", "train.epochs": 1})["images"] == 101
    assert not (job.folder / "tensorboard").exists()
