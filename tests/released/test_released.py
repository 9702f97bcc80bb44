"""Data sets, runs and exports that a release has stored open, score the same and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest
import timm
import torch

from dist_train import load_run
from dist_train.config.parsing import parse
from dist_train.config.schema import FREE_ON_RESUME
from dist_train.labelling.suggest import Budget, suggest
from dist_train.report.page import write_report
from dist_train.report.run_summary import Request
from dist_train.runs.folder import Run
from dist_train.training import jobs
from sharding import describe
from sharding.dataset import Dataset
from sharding.decoding import VERSION_1
from sharding.errors import UserError
from sharding.images import decode

DRAWN = "data.train=masked data.val=full model.name=test_efficientnet model.pretrained=false "
DRAWN += "data.image_size=32 engine.precision=float32"
PHOTOS = "data.train=masked data.val=full model.name=test_resnet model.pretrained=false "
PHOTOS += "exposure.backbone=resnet18.a1_in1k exposure.image_size=64 data.image_size=48"
COMMANDS = {
    "drawn": {
        "finished": f"{DRAWN} loss.name=llr train.epochs=20 train.validate_every_epochs=0",
        "stopped": f"{DRAWN} exposure.backbone=test_efficientnet exposure.weights=finished model.frozen=0.8",
    },
    "photos": {
        "finished": f"{PHOTOS} train.epochs=6",
        "stopped": f"{PHOTOS} train.epochs=60 train.validate_every_epochs=0",
    },
}
FLOAT32 = {"engine.device": "cpu", "engine.precision": "float32"}


@pytest.fixture(params=COMMANDS)
def commands(request, tmp_path, monkeypatch):
    """Changes to a copy of a release's files, and returns the commands that trained its runs."""
    here = request.param == "drawn"
    source = Path(__file__).with_name("v1") if here else request.getfixturevalue("shared") / "released/v1"
    copy = shutil.copytree(source, tmp_path / "v1", copy_function=shutil.copyfile)
    for folder in (copy, *filter(Path.is_dir, copy.rglob("*"))):
        folder.chmod(0o755)
    monkeypatch.chdir(copy)
    return {run: [*words.split(), f"run.dir={run}"] for run, words in COMMANDS[request.param].items()}


def stored_scores(names, classes):
    scores = {(Path(image).name, label): score for image, label, score in pl.read_csv("scores.csv").rows()}
    return np.array([[scores[name, label] for label in classes] for name in names])


def test_the_data_sets_open_whole(commands):
    full, masked = Dataset.open("full"), Dataset.open("masked")
    ids = np.arange(len(full))
    for dataset in (full, masked):
        describe.verify(dataset)
        assert dataset.read(ids) == [Path("images", name).read_bytes() for name in dataset.names(ids)]
    known = masked.labels.dense(ids)
    assert np.array_equal(known[known != 0], full.labels.dense(ids)[known != 0])
    stored = Run("finished").describe()
    assert masked.labels.positive_counts().tolist() == stored["positives"]
    assert {"images": masked.images_fingerprint, "labels": masked.labels_fingerprint} == stored["data"]


def test_the_finished_run_scores_the_same(commands):
    trained, files = load_run("finished", FLOAT32), sorted(Path("images").iterdir())
    expected = stored_scores([file.name for file in files], [entry.id for entry in trained.classes])
    np.testing.assert_allclose(trained.predict(files), expected, atol=1e-4)
    stored = json.loads(Path("finished/eval.json").read_text())
    assert trained.evaluate("full").summary["map"] == pytest.approx(stored["map"], abs=0.5)


def test_the_finished_runs_command_trains_nothing_again(commands):
    before = Path("finished/model.safetensors").read_bytes()
    assert jobs.train(parse(commands["finished"]))["images"] == len(Dataset.open("full"))
    assert Path("finished/model.safetensors").read_bytes() == before


def test_the_export_scores_the_same(commands):
    model, files = (
        timm.create_model("local-dir:export", pretrained=True).eval(),
        sorted(Path("images").iterdir()),
    )
    config = model.pretrained_cfg
    pixels = torch.tensor(
        np.stack([decode(file.read_bytes(), config["input_size"][1], decoding=VERSION_1) for file in files])
    )
    images = ((pixels / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])).permute(0, 3, 1, 2)
    (from_onnx,) = onnxruntime.InferenceSession("export/model.onnx").run(
        ["scores"], {"images": images.numpy()}
    )
    expected = stored_scores([file.name for file in files], config["label_names"])
    for scores in (model(images).sigmoid().detach().numpy(), from_onnx):
        np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_the_stopped_run_resumes_with_its_own_command_and_settings(commands, capsys):
    run = Run("stopped")
    rows, settings = list(run.read_metrics()), run.describe()["settings"]
    with pytest.raises(UserError, match=r"train\.seed=0 \(now 1\)"):
        jobs.train(parse([*commands["stopped"], "train.seed=1"]))
    jobs.train(parse(commands["stopped"]))
    assert f"Resuming from step {len(rows)}\n" in capsys.readouterr().out
    after = list(run.read_metrics())
    assert after[: len(rows)] == rows and after[-1]["epoch"] == settings["train.epochs"]
    assert [row["step"] for row in after] == list(range(1, len(after) + 1))
    now = run.describe()["settings"]
    assert all(now[key] == value for key, value in settings.items() if not key.startswith(FREE_ON_RESUME))
    assert load_run("stopped").evaluate("full").summary["images"] == len(Dataset.open("full"))


def test_the_report_and_suggest_take_the_runs(commands):
    notes = write_report([Path("finished"), Path("stopped")], Path("report.html"), Request("full", "masked"))
    assert len(notes) == 1 and "has not finished" in notes[0]
    trained = load_run("finished")
    assert len(suggest(trained, trained.open("masked"), Budget(5, 0), model_only=True)) == 5
