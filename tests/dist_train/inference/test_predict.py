import os
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from dist_train import load_run
from dist_train.inference import parts
from dist_train.inference.trained import TrainedModel
from sharding.errors import UserError
from sharding.importers.csv import shard_csv
from sharding.spreadsheet import unescape


@pytest.fixture
def predict(learnt, command, tmp_path):
    def run(*words):
        command("predict", learnt.run, *words, "--out", tmp_path / "out.parquet", "--overwrite")
        return pl.read_parquet(tmp_path / "out.parquet").with_columns(pl.col("image").str.replace(".*/", ""))

    return run


def assert_same(found, expected):
    found, expected = (rows.sort("image", "label") for rows in (found, expected))
    assert found.drop("score").equals(expected.drop("score"))
    np.testing.assert_allclose(found["score"], expected["score"], atol=1e-5)


def test_files_folders_data_sets_and_python_agree(learnt, predict, device, monkeypatch):
    monkeypatch.setattr(parts, "WRITE_ROWS", 500)
    files, options = sorted(learnt.images.iterdir()), ["--top-k", 0, f"--set=engine.device={device.type}"]
    scores = load_run(learnt.run, {"engine.device": device.type}).predict(files)
    expected = pl.DataFrame(
        [
            {"image": file.name, "label": label, "score": float(score), "name": name}
            for file, row in zip(files, scores, strict=True)
            for (label, name), score in zip(learnt.classes, row, strict=True)
        ]
    )
    for inputs in (files, [learnt.images], [learnt.partial]):
        assert_same(predict(*inputs, *options), expected)


def test_top_k_and_threshold_select_from_all_scores(learnt, predict):
    everything = predict(learnt.full, "--top-k", 0)
    assert everything.filter(pl.col("score").diff().over("image") > 0).is_empty()
    place, likely = pl.int_range(pl.len()).over("image"), pl.col("score") >= 0.125
    assert_same(predict(learnt.full), everything.filter(place < 5))
    assert_same(predict(learnt.full, "--top-k", 99), everything)
    assert_same(predict(learnt.full, "--threshold", 0.125), everything.filter(likely))
    assert_same(
        predict(learnt.full, "--threshold", 0.125, "--top-k", 2), everything.filter(likely, place < 2)
    )
    assert predict(learnt.full, "--threshold", 1).is_empty()


def test_names_stay_text_in_a_csv(learnt, command, sheets, tmp_path):
    command("predict", learnt.run, learnt.full, "--top-k", 0, "--out", tmp_path / "new" / "out.csv")
    rows = sheets.read(tmp_path / "new" / "out.csv")
    assert list(rows[0]) == ["image", "label", "score", "name"]
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
    assert {(unescape(row["label"]), unescape(row["name"])) for row in rows} == set(learnt.classes)
    assert {unescape(row["image"]) for row in rows} == {file.name for file in learnt.images.iterdir()}


def test_odd_images_are_read_as_in_training(shared, predict, tmp_path):
    odd = shared / "formats" / "odd-images"
    (tmp_path / "labels.csv").write_text("image,label,value\nhopper.gif,x,1\n")
    shard_csv(odd, tmp_path / "labels.csv", tmp_path / "set")
    found = predict(odd, "--top-k", 0)
    assert set(found["image"]) == {file.name for file in odd.iterdir()}
    assert_same(found, predict(tmp_path / "set", "--top-k", 0))


def test_unreadable_files_are_named_and_counted(learnt, command, sheets, tmp_path):
    folder, good = tmp_path / "mixed", next(learnt.images.iterdir())
    folder.mkdir()
    (folder / "cut.jpg").write_bytes(good.read_bytes()[:300])
    (folder / "text.png").write_text("no image")
    (folder / "link.jpg").symlink_to("nowhere")
    os.mkfifo(folder / "pipe.jpg")
    with pytest.raises(UserError, match="None of the 4 files"):
        command("predict", learnt.run, folder, "--out", tmp_path / "out.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["mixed"]
    shutil.copy(good, folder / "good.jpg")
    result = command("predict", learnt.run, folder, "--out", tmp_path / "out.csv")
    assert "skipped 4 unreadable" in result.stdout
    assert all(name in result.stderr for name in ("cut.jpg", "text.png", "link.jpg", "pipe.jpg"))
    assert {row["image"] for row in sheets.read(tmp_path / "out.csv")} == {str(folder / "good.jpg")}


def test_mistakes_are_refused_and_no_file_is_replaced(learnt, command, tmp_path):
    (mine := tmp_path / "labels.csv").write_text("mine")
    for words, complaint in (
        ([learnt.images, "--out", mine], "--overwrite"),
        ([learnt.images, "--out", tmp_path / "out.xlsx"], r"\.csv or \.parquet"),
        ([learnt.images, "--out", mine, "--overwrite", "--threshold", 50], "between 0 and 1"),
        ([tmp_path / "typo", "--out", mine, "--overwrite"], "typo does not exist"),
        ([tmp_path, "--out", mine, "--overwrite"], "holds no images"),
    ):
        with pytest.raises(UserError, match=complaint):
            command("predict", learnt.run, *words)
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(mine, "mine")]


def test_two_ranks_write_the_same_file_as_one(learnt, command, tmp_path):
    words = ["predict", learnt.run, learnt.images, learnt.full, "--out"]
    command(*words, tmp_path / "one.csv")
    said = subprocess.check_output(
        [sys.executable, "-m", "launcher", *words, tmp_path / "two.csv", "--ranks=2"], text=True
    )
    assert said.count("Wrote 1,500 rows for 300 images") == 1
    assert_same(*(pl.read_csv(tmp_path / name) for name in ("two.csv", "one.csv")))
    assert pl.read_csv(tmp_path / "two.csv")["image"].equals(pl.read_csv(tmp_path / "one.csv")["image"])


@pytest.mark.parametrize(("change", "batches"), [("nothing", 4), ("option", 10), ("photo", 10)])
def test_a_stopped_command_goes_on_unless_its_input_has_changed(
    learnt, command, tmp_path, monkeypatch, change, batches
):
    photos, calls, logits = shutil.copytree(learnt.images, tmp_path / "photos"), [], TrainedModel.logits

    def stopping(trained, pixels):
        calls.append(len(pixels))
        if len(calls) == 7:
            raise OSError("stopped")
        return logits(trained, pixels)

    monkeypatch.setattr(TrainedModel, "logits", stopping)
    words = ["predict", learnt.run, photos, "--out", tmp_path / "out.csv"]
    with pytest.raises(OSError, match="stopped"):
        command(*words)
    assert not (tmp_path / "out.csv").exists()
    if change == "photo":
        shutil.copy(max(photos.iterdir()), min(photos.iterdir()))
    words += ["--top-k", 2] * (change == "option")
    command(*words)
    assert len(calls) == 7 + batches
    resumed = (tmp_path / "out.csv").read_bytes()
    command(*words, "--overwrite")
    assert (tmp_path / "out.csv").read_bytes() == resumed
    assert {path.name for path in tmp_path.iterdir()} == {"photos", "out.csv"}
