"""Scores are of images that the model has not seen, and of classes matched rightly."""

import json
import shutil

import pytest

from dist_train import load_run
from sharding.importers.csv import shard_csv
from sharding.merge import merge
from sharding.split import split

QUICK = {"loss.name": "fe", "train.epochs": 1, "engine.precision": "float32"}
METRICS = ("map", "images", "classes_scored", "f1", "micro_f1")


def metrics(summary):
    return pytest.approx([summary[key] for key in METRICS], abs=0.01)


def test_images_trained_on_are_left_out_or_the_result_says_so(job, drawn, command, tmp_path):
    merge([drawn.val, drawn.full], mixed := tmp_path / "mixed")
    stored = job.train(QUICK | {"data.val": mixed})
    assert (stored["images_left_out"], stored["scored_on_training_images"]) == (203, False)
    trained = load_run(job.folder)
    assert [stored[key] for key in METRICS] == metrics(trained.evaluate(drawn.val).summary)
    assert trained.evaluate(mixed).summary == stored
    assert "on 203 training images" in command("evaluate", job.folder, "--data", drawn.full).stdout

    # A run that starts from this one has seen its images too.
    later = tmp_path / "later"
    job.train(
        QUICK
        | {"data.train": drawn.val, "data.val": drawn.full, "model.weights": job.folder, "run.dir": later}
    )
    assert json.loads((later / "eval.json").read_text())["scored_on_training_images"] is True
    command("report", later, "--out", tmp_path / "report.html", "--no-images")
    assert "trained on all of these images" in (tmp_path / "report.html").read_text()


def test_a_run_without_digests_asks_its_training_set(job, drawn, tmp_path):
    split(drawn.full, tmp_path / "train", tmp_path / "val")
    job.train(QUICK | {"data.train": tmp_path / "train", "data.val": None})
    (job.folder / "training-images.npy").unlink()
    assert load_run(job.folder).evaluate(drawn.full).summary["images"] == 41
    shutil.rmtree(tmp_path / "train")
    assert load_run(job.folder).evaluate(drawn.full).summary["scored_on_training_images"] is None


def test_runs_are_compared_on_the_classes_they_share_whatever_their_numbers(job, drawn, command, tmp_path):
    names = (drawn.source / "classes.txt").read_text().splitlines()
    rows = (drawn.source / "labels.csv").read_text().splitlines()
    scores = {}
    for run, own in ("all", names), ("some", names[:4:-1]):
        (tmp_path / "c.csv").write_text(
            "id,name\n" + "".join(f"{at},{name}\n" for at, name in enumerate(own))
        )
        (tmp_path / "l.csv").write_text(
            "\n".join(row for row in rows if row.split(",")[1] in ["label", *own])
        )
        shard_csv(drawn.source / "images", tmp_path / "l.csv", tmp_path / f"{run}-set", tmp_path / "c.csv")
        job.train(
            QUICK | {"data.train": tmp_path / f"{run}-set", "data.val": None, "run.dir": tmp_path / run}
        )
        scores[run] = {row["name"]: row["ap"] for row in load_run(tmp_path / run).evaluate(drawn.val).classes}
    words = ["--data", drawn.val, "--against", tmp_path / "some", "--json"]
    summary = json.loads(command("evaluate", tmp_path / "all", *words).stdout)
    gains = [scores["all"][name] - scores["some"][name] for name in names[5:]]
    assert (summary["classes_scored"], summary["gain_classes"]) == (len(names), len(gains))
    assert summary["gain"] == pytest.approx(sum(gains) / len(gains))
