import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

from dist_train import load_run
from dist_train.runs.folder import Run
from dist_train.runtime.files import read_json, write_json
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.spreadsheet import unescape


@pytest.fixture
def run(learnt, tmp_path):
    return shutil.copytree(learnt.run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))


@pytest.fixture
def fill(learnt, run, command, sheets, tmp_path):
    """Draws an audit, and answers it from the truth."""

    def filled(checks, name="audit.csv", data=learnt.partial):
        command("audit", run, "--data", data, "--checks", checks, "--out", tmp_path / name)
        rows = [row | {"value": int(pair(row) in learnt.truth)} for row in sheets.read(tmp_path / name)]
        sheets.write(tmp_path / name, rows)
        return tmp_path / name

    return filled


@pytest.fixture
def figures(run, command):
    return lambda *words: json.loads(command("evaluate", run, "--json", "--audit", *words).stdout)


@pytest.fixture
def fitted(learnt, run, command):
    """The run's thresholds by class, of which the first is held back."""
    command("thresholds", run, "--data", learnt.full, "--f1")
    stored = read_json(Run(run).thresholds)
    stored["classes"][0] |= {"threshold": None, "reason": "uncertain"}
    write_json(Run(run).thresholds, stored)
    return {row["label"]: row["threshold"] or 2 for row in stored["classes"]}


def pair(row):
    return unescape(row["image"]), unescape(row["label"])


def known(location):
    dataset = Dataset.open(location)
    labels, names = dataset.labels.dense(np.arange(len(dataset))), dataset.names(np.arange(len(dataset)))
    return {(names[row], dataset.classes[at].id): labels[row, at] > 0 for row, at in np.argwhere(labels)}


def scores(command, run, data, folder):
    command("predict", run, data, "--top-k", 0, "--out", folder / "all.parquet")
    return {(a, b): score for a, b, score, _ in pl.read_parquet(folder / "all.parquet").rows()}


def test_a_whole_audit_gives_the_true_figures_and_serves_as_labels(
    learnt, run, fill, figures, command, tmp_path
):
    file = fill(5000)
    audited, true = figures(file), load_run(run).evaluate(learnt.full).summary
    for name in "micro_precision", "micro_recall":
        assert audited[f"{name}_low"] == audited[f"{name}_high"] == pytest.approx(true[name])
    assert audited["missing_positives"] == len(learnt.truth) - sum(known(learnt.partial).values())
    assert "trained on 150 of these images" in command("evaluate", run, "--audit", file).stdout
    command("relabel", learnt.partial, "--labels", file, "--out", tmp_path / "more")
    assert known(tmp_path / "more") == known(learnt.full)


def test_a_file_means_the_same_however_it_is_saved(fill, figures, sheets, tmp_path):
    file = fill(120)
    rows, expected = sheets.read(file), figures(file)
    assert list(rows[0]) == ["image", "label", "value", "name", "probability"]
    assert all(row["image"].startswith("'=") for row in rows)
    with (tmp_path / "saved.csv").open("w", newline="", encoding="utf-8-sig") as saved:
        writer = csv.writer(saved, delimiter=";")
        writer.writerows([["Checked in May"], ["Value", "Label", "IMAGE", "Probability"]])
        writer.writerows(
            [["No", "YES"][int(r["value"])], r["label"], pair(r)[0], "0,1"] for r in sorted(rows, key=pair)
        )
    assert figures(tmp_path / "saved.csv") == expected

    sheets.write(tmp_path / "blank.csv", rows[:80] + [row | {"value": ""} for row in rows[80:]])
    sheets.write(tmp_path / "cut.csv", rows[:80])
    partly = figures(tmp_path / "blank.csv")
    assert partly == figures(tmp_path / "cut.csv")
    assert (partly["checks"], partly["checks_blank"]) == (80, 40) and "blank" in partly["warnings"][0]
    assert partly["if_blanks_absent"]["missing_positives"] < partly["if_blanks_present"]["missing_positives"]

    sheets.write(tmp_path / "added.csv", [*rows, rows[0] | {"image": "chosen.png"}])
    added = figures(tmp_path / "added.csv")
    assert (added["rows_ignored"], added["missing_positives"]) == (1, expected["missing_positives"])


def test_audits_of_one_set_add_up_and_those_of_another_stay_apart(learnt, fill, figures, sheets):
    files = fill(60, "first.csv"), fill(60, "second.csv")
    other = fill(60, "other.csv", learnt.val)
    both = figures(files[0], "--audit", files[1])
    assert both["checks"] == len({pair(row) for file in files for row in sheets.read(file)}) > 60
    assert [(one["checks"], one["checks_blank"], one["data"]) for one in map(figures, (files[0], other))] == [
        (60, 0, str(learnt.partial)),
        (60, 0, str(learnt.val)),
    ]


def test_mistakes_are_refused(learnt, run, fill, figures, command, sheets, tmp_path):
    file = fill(100)
    rows = sheets.read(file)
    for changed, complaint in (
        ([row | {"value": ""} for row in rows], "no value filled in"),
        ([row | {"value": row["value"].replace("0", "")} for row in rows], "write 0 for absent"),
        ([rows[0] | {"value": "maybe"}, *rows[1:]], "line 2.*maybe"),
        ([row | {"image": "other.png"} for row in rows], "not drawn by an audit"),
    ):
        sheets.write(tmp_path / "changed.csv", changed)
        with pytest.raises(UserError, match=complaint):
            figures(tmp_path / "changed.csv")
    out = ["--out", tmp_path / "out.csv"]
    for words, complaint in (
        (["evaluate", run], "either --data"),
        (["evaluate", learnt.run, "--audit", file], "drawn no audit"),
        (["audit", run, "--data", learnt.full, *out], "no unknown label"),
        (["thresholds", run, "--data", learnt.partial], "was trained on the labels"),
        (["thresholds", run, "--audit", file, "--precision", 80], "between 0 and 1"),
        (["thresholds", run, "--audit", file, "--precision", 0.999], "No class can ship.*99.9%"),
        (["predict", run, learnt.full, "--decide", *out], "no thresholds"),
    ):
        with pytest.raises(UserError, match=complaint):
            command(*words)
    write_json(Run(run).thresholds, {"weights": "00000000"})
    with pytest.raises(UserError, match="another model"):
        command("evaluate", run, "--data", learnt.val)


def test_thresholds_from_an_audit_keep_their_word(learnt, run, fill, figures, command, tmp_path):
    file = fill(600)
    text = command("thresholds", run, "--audit", file, "--precision", 0.3).stdout
    assert "classes have a threshold for a precision of 30%" in text
    command("complete", run, "--data", learnt.partial, "--out", tmp_path / "tags.parquet")
    added = pl.read_parquet(tmp_path / "tags.parquet").filter(source="predicted")["image", "label"].rows()
    assert np.mean([tag in learnt.truth for tag in added]) >= 0.3
    assert (figures(file)["threshold"], figures(file)["predicted_unknowns"]) == (None, len(added))


def test_predict_evaluate_and_the_export_decide_alike(learnt, run, fitted, command, tmp_path):
    passing = {
        tag for tag, score in scores(command, run, learnt.full, tmp_path).items() if score >= fitted[tag[1]]
    }
    command("predict", run, learnt.full, "--decide", "--out", tmp_path / "tags.parquet")
    assert set(pl.read_parquet(tmp_path / "tags.parquet")["image", "label"].rows()) == passing
    summary = json.loads(command("evaluate", run, "--data", learnt.full, "--json").stdout)
    assert summary["micro_precision"] == pytest.approx(100 * len(passing & learnt.truth) / len(passing))

    command("export", run, "--out", tmp_path / "model")
    assert [value or 2 for value in read_json(tmp_path / "model/config.json")["thresholds"]] == [
        *fitted.values()
    ]
    session = onnxruntime.InferenceSession(tmp_path / "model/model.onnx")
    images = torch.randn(16, 3, 32, 32, generator=torch.Generator().manual_seed(0)).numpy()
    found, decisions = session.run(["scores", "decisions"], {"images": images})
    assert decisions.any() and (decisions == (found >= [*fitted.values()])).all()


def test_complete_fills_in_only_what_is_unknown(learnt, run, fitted, command, sheets, tmp_path):
    labels = known(learnt.val)
    passing = {
        tag for tag, score in scores(command, run, learnt.val, tmp_path).items() if score >= fitted[tag[1]]
    }
    assert any(not labels.get(tag, True) for tag in passing)
    expected = dict.fromkeys(passing - labels.keys(), "predicted") | {
        t: "known" for t, v in labels.items() if v
    }
    for name, *words in ["long.csv"], ["wide.csv", "--wide"]:
        command("complete", run, "--data", learnt.val, "--out", tmp_path / name, *words)
    long, wide = sheets.read(tmp_path / "long.csv"), sheets.read(tmp_path / "wide.csv")
    assert list(long[0])[:4] == ["image", "label", "score", "source"]
    assert {pair(row): row["source"] for row in long} == expected and len(long) == len(expected)
    assert len(wide) == 150 and expected == {
        (unescape(row["image"]), label): source
        for row in wide
        for source in ("known", "predicted")
        for label in filter(None, unescape(row[source]).split("|"))
    }
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("verb", ["audit --seed=3", "complete --threshold=0.2"])
def test_two_ranks_write_what_one_does(learnt, run, command, tmp_path, verb):
    words = [*verb.split(), run, "--data", learnt.partial, "--set=engine.device=cpu", "--out"]
    command(*words, tmp_path / "one.csv")
    two = [sys.executable, "-m", "launcher", *words, tmp_path / "two.csv", "--ranks=2"]
    subprocess.run(two, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, timeout=600)
    # The number of threads changes a score's last digit.
    assert_frame_equal(*(pl.read_csv(tmp_path / name) for name in ("two.csv", "one.csv")), abs_tol=1e-6)
