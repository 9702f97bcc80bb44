import json
import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from sklearn.metrics import average_precision_score

from dist_train import losses
from dist_train.config import defaults
from dist_train.config.parsing import parse
from dist_train.runtime.interrupts import Stopped
from dist_train.training import jobs
from dist_train.training.engines import ddp
from sharding.dataset import Dataset
from sharding.errors import Fault, UserError
from sharding.images import decode
from sharding.importers.csv import shard_csv
from sharding.masks import mask

NO_BATCHNORM = {"model.name": "test_vit", "engine.precision": "float32", "train.head_learning_rate": 1e-3}


def stop_at(monkeypatch, step):
    """Send this process SIGTERM during `step`."""
    calls, original = iter(range(1, 10**6)), ddp.DdpEngine.step

    def step_and_signal(self, rate):
        if next(calls) == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, rate)

    monkeypatch.setattr(ddp.DdpEngine, "step", step_and_signal)


def test_a_run_learns_and_leaves_its_folder(job, drawn, device):
    result = job.train({"data.train": drawn.full, "train.epochs": 12, "engine.device": device.type})
    assert result == json.loads((job.folder / "eval.json").read_text())
    assert (result["images"], result["classes_scored"]) == (101, 16)
    assert result["map"] > 25  # Chance is about 16.
    rows = job.metrics()
    assert [row["step"] for row in rows] == list(range(1, 12 * 7 + 1))
    assert sum(row["images"] for row in rows) == 12 * 203
    assert rows[-1]["map"] == result["map"]
    assert {"images_per_second", "data_seconds", "lookup_seconds"} <= set(rows[0])
    assert parse([str(job.folder / "config.yaml")]).train.learning_rate
    assert list((job.folder / "checkpoints").iterdir())


def test_validation_counts_verified_labels_only_and_matches_classes_by_id(job, drawn, tmp_path):
    backwards = tmp_path / "classes.txt"
    backwards.write_text("\n".join(reversed((drawn.source / "classes.txt").read_text().splitlines())))
    shard_csv(drawn.source / "images", drawn.source / "labels.csv", tmp_path / "whole", backwards, True)
    mask(tmp_path / "whole", tmp_path / "val", "random", keep=0.4)
    result = job.train({"data.val": tmp_path / "val", "engine.precision": "float32"})

    stock = timm.create_model("test_resnet", num_classes=16).eval()
    stock.load_state_dict(job.weights())
    val, ids = Dataset.open(tmp_path / "val"), np.arange(203)
    pixels = torch.tensor(np.stack([decode(data, 32) for data in val.read(ids)])) / 255
    mean, std = (torch.tensor(stock.pretrained_cfg[key]) for key in ("mean", "std"))
    scores = stock(((pixels - mean) / std).permute(0, 3, 1, 2)).detach().flip(1).numpy()
    expected = [
        average_precision_score(column[column != 0] > 0, score[column != 0])
        for column, score in zip(val.labels.dense(ids).T, scores.T, strict=True)
    ]
    assert result["map"] == pytest.approx(100 * np.mean(expected), abs=0.02)


@pytest.mark.parametrize("step", [3, 7, 9])
def test_a_stopped_run_resumes_to_the_same_bits(job, tmp_path, monkeypatch, step):
    job.train({"run.dir": tmp_path / "unbroken"})
    fresh_cache = {"exposure.cache_dir": tmp_path / "other-cache"}
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, step - 1)
        job.train(fresh_cache)
    assert len(job.metrics()) == step
    job.train(fresh_cache | {"data.workers": 1})
    torch.testing.assert_close(job.weights(), job.weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert [row["loss"] for row in job.metrics()] == [
        row["loss"] for row in job.metrics(tmp_path / "unbroken")
    ]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(job, capsys):
    job.train({"checkpoint.every_steps": 5})
    expected = {name: tensor.clone() for name, tensor in job.weights().items()}
    (job.folder / "model.safetensors").unlink()
    newest = max((job.folder / "checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-4] + b"oops")
    job.train({"checkpoint.every_steps": 5})
    assert "Resuming from step 10" in capsys.readouterr().out
    assert [row["step"] for row in job.metrics()] == list(range(1, 15))
    torch.testing.assert_close(job.weights(), expected, rtol=0, atol=0)


def test_ranks_and_accumulation_do_not_change_the_loss_curve(job, tmp_path):
    result = job.train(NO_BATCHNORM)
    job.train(NO_BATCHNORM | {"run.dir": tmp_path / "parts", "train.micro_batch_size": 7})
    done = job.run(NO_BATCHNORM | {"run.dir": tmp_path / "ranks", "train.micro_batch_size": 6}, ranks=3)
    assert done.returncode == 0, done.stderr
    for other in (tmp_path / "parts", tmp_path / "ranks"):
        curve = [row["loss"] for row in job.metrics(other)]
        assert curve == pytest.approx([row["loss"] for row in job.metrics()], rel=1e-4)
        assert json.loads((other / "eval.json").read_text()) == pytest.approx(result, abs=0.1)


def test_a_changed_setting_or_data_set_is_refused_and_nothing_is_touched(job, drawn):
    result = job.train()
    before = {path: path.read_bytes() for path in job.folder.rglob("*.*") if path.name != ".lock"}
    with pytest.raises(UserError, match=r"train\.seed=0 \(now 1\)"):
        job.train({"train.seed": 1})
    with pytest.raises(UserError, match=r"data\.train has other labels"):
        job.train({"data.train": drawn.full})
    assert job.train() == result
    assert {path: path.read_bytes() for path in before} == before


def test_a_folder_that_holds_something_else_is_left_alone(job):
    job.folder.mkdir()
    (job.folder / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="holds something other than a run"):
        job.train()
    assert [(path.name, path.read_text()) for path in job.folder.iterdir()] == [("config.yaml", "mine")]


def test_a_run_of_a_later_format_is_refused(job):
    job.folder.mkdir()
    (job.folder / "run.json").write_text('{"format": "softexposure-run", "version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        job.train()


def test_a_corrected_command_may_take_a_folder_in_which_nothing_was_trained(job):
    with pytest.raises(UserError, match="timm has no model"):
        job.train({"exposure.backbone": "resnet81"})
    assert job.train()["images"] == 101


def test_a_validation_set_without_negatives_gives_a_figure_that_says_what_it_is(job, drawn, tmp_path, capsys):
    mask(drawn.val, tmp_path / "val", "positives", keep=1.0)
    result = job.train({"data.val": tmp_path / "val"})
    assert "no verified negatives" in capsys.readouterr().out
    assert result == json.loads((job.folder / "eval.json").read_text()) and result["positives_only"]
    assert result["map"] == pytest.approx(job.train()["map"])


def test_a_loss_that_is_not_finite_changes_no_weight_and_ends_the_run(job, monkeypatch):
    spoilt = replace(losses.LOSSES["ne"], function=lambda logits, labels, context: logits * torch.nan)
    monkeypatch.setitem(losses.LOSSES, "ne", spoilt)
    seen, original = [], ddp.DdpEngine.step

    def step(self, rate):
        finite = original(self, rate)
        seen.append(torch.cat([value.detach().flatten() for value in self.network.parameters()]))
        return finite

    monkeypatch.setattr(ddp.DdpEngine, "step", step)
    with pytest.raises(UserError, match="not been finite"):
        job.train({"loss.name": "ne", "train.epochs": 10})
    assert torch.equal(seen[0], seen[-1])
    assert not (job.folder / "model.safetensors").exists()


def test_index_leaves_training_nothing_to_compute(job, capsys):
    jobs.index(job.config({"run.dir": None}))
    assert "Embedding 203 images" in capsys.readouterr().out
    job.train({"exposure.actors": 2})
    printed = capsys.readouterr().out
    assert "All neighbours are cached" in printed
    assert "Embedding" not in printed


@pytest.mark.parametrize("error", [ConnectionResetError, EOFError, FileNotFoundError])
def test_a_loader_that_dies_while_it_hands_a_batch_over_is_a_fault_worth_a_restart(job, monkeypatch, error):
    def broken(_self):
        raise error

    monkeypatch.setattr("multiprocessing.resource_sharer.DupFd.detach", broken)
    with pytest.raises(Fault, match="A loader process was killed"):
        job.train({"data.workers": 1, "loss.name": "ne"})


def test_a_run_resumes_with_its_command_after_a_default_has_changed(job, tmp_path, monkeypatch):
    job.train({"run.dir": tmp_path / "unbroken"})
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 3)
        job.train()
    changed = defaults.for_training(job.config(), 203, 1, defaults.ModelTraits(True)) | {
        "train.learning_rate": 0.1
    }
    monkeypatch.setattr(defaults, "for_training", lambda *_: changed)
    job.train()
    torch.testing.assert_close(job.weights(), job.weights(tmp_path / "unbroken"), rtol=0, atol=0)


def test_leaving_out_a_setting_that_the_run_was_given_is_refused(job):
    job.train({"train.seed": 1})
    with pytest.raises(UserError, match=r"train\.seed=1 \(now 0\)"):
        job.train()
