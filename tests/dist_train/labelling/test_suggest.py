import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_train import ExposureLookup, LabelledImages, load_run
from dist_train.labelling.shortlist import ENTRY, Shortlist
from dist_train.labelling.suggest import Budget, suggest
from sharding.dataset import Dataset
from sharding.importers.csv import shard_csv
from sharding.relabel import relabel
from sharding.spreadsheet import escape, unescape


def known(location):
    dataset = Dataset.open(location)
    labels, names = dataset.labels.dense(np.arange(len(dataset))), dataset.names(np.arange(len(dataset)))
    return {(names[row], dataset.classes[at].id): int(labels[row, at] > 0) for row, at in np.argwhere(labels)}


@given(st.integers(0, 1000), st.integers(0, 60), st.none() | st.integers(1, 8), st.sampled_from([3, 1000]))
def test_the_shortlist_is_the_top_of_the_whole_table(seed, size, per_class, levels):
    rng = np.random.default_rng(seed)
    scores, shortlist = rng.integers(levels, size=(80, 6)).astype(np.float32), Shortlist(size, 6, per_class)
    for ids in np.split(rng.permutation(80), 16):
        row, label = np.nonzero(scores[ids] >= shortlist.floors)
        shortlist.add(np.rec.fromarrays([ids[row], label, *[scores[ids[row], label]] * 4], ENTRY))
        assert sum(map(len, shortlist._parts)) <= 2 * size
    expected, taken = [], Counter()
    for image, label in sorted(np.ndindex(80, 6), key=lambda place: -scores[place]):
        taken[label] += 1
        if taken[label] <= (per_class or size):
            expected.append((image, label))
    assert shortlist.best()[["image", "label"]].tolist() == expected[:size]


def test_suggestions_are_the_unknowns_on_which_model_and_evidence_agree_most(learnt, device):
    trained, data = load_run(learnt.run, {"engine.device": device.type}), LabelledImages(learnt.partial)
    ids = np.arange(len(data))
    names, evidence = data.dataset.names(ids), ExposureLookup(data, learnt.settings)(ids).numpy()
    scores = np.sqrt(trained.predict(learnt.images / name for name in names) * evidence)
    scores[data.dataset.labels.dense(ids) != 0] = 0
    rows = suggest(trained, data.dataset, Budget(40, 0, likeliest=True))
    np.testing.assert_allclose(rows["score"], np.sort(scores, None)[::-1][:40], rtol=5e-3)
    pairs, labels = rows.select("image", "label").rows(), [label for label, _ in learnt.classes]
    own = [scores[names.index(image), labels.index(label)] for image, label in pairs]
    np.testing.assert_allclose(rows["score"], own, rtol=5e-3)
    assert len(learnt.truth & set(pairs)) >= 8  # Chance gives 3.


def test_by_default_they_are_the_least_certain(learnt):
    trained = load_run(learnt.run)
    dataset = trained.open(learnt.partial)
    everything = suggest(trained, dataset, Budget(10_000, 0, 10_000, likeliest=True))
    worth = [score * (1 - score) for score in everything["score"]]
    expected = everything[np.argsort(worth)[::-1][:15].tolist()]["image", "label"]
    assert set(suggest(trained, dataset, Budget(15, 0))["image", "label"].rows()) == set(expected.rows())


def test_a_reason_names_true_examples_of_the_class(learnt):
    trained, labels = load_run(learnt.run), known(learnt.partial)
    rows = suggest(trained, trained.open(learnt.partial), Budget(30, 0, per_class=2))
    assert max(Counter(rows["label"]).values()) == 2
    examples = [
        (name, row["label"])
        for row in rows.to_dicts()
        for name in re.findall(r'=<b>"\d+\.jpg', row["reason"])
    ]
    assert len(examples) > 30
    assert all(labels.get(pair) == 1 for pair in examples)
    assert rows["reason"].str.starts_with("Of its 10 nearest images").all()
    assert rows["reason"].str.contains("Related classes").any()


def test_a_filled_in_file_goes_into_relabel_with_awkward_names(learnt, command, sheets, tmp_path):
    command(
        "suggest", learnt.run, "--data", learnt.partial, "--out", tmp_path / "check.csv", "--per-class", 5
    )
    rows, answers = sheets.read(tmp_path / "check.csv"), {}
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
    assert {row["value"] for row in rows} == {""}
    for row in rows[:-3]:
        pair = unescape(row["image"]), unescape(row["label"])
        row["value"] = answers[pair] = int(pair in learnt.truth)
    assert {label for _, label in answers} == {label for label, _ in learnt.classes}
    sheets.write(tmp_path / "check.csv", rows)
    command("relabel", learnt.partial, "--labels", tmp_path / "check.csv", "--out", tmp_path / "better")
    assert known(tmp_path / "better") == known(learnt.partial) | answers


def test_labels_that_contradict_the_model_are_listed_as_wrong(learnt, sheets, tmp_path):
    trained, files = load_run(learnt.run), sorted(learnt.images.iterdir())
    scores = trained.predict(files)
    planted = [
        {"image": files[at // 16].name, "label": learnt.classes[at % 16][0], "value": value}
        for at, value in ((scores.argmax(), 0), (scores.argmin(), 1))
    ]
    sheets.write(tmp_path / "flips.csv", [row | {"label": escape(row["label"])} for row in planted])
    relabel(learnt.partial, tmp_path / "flips.csv", tmp_path / "noisy")
    rows = suggest(trained, trained.open(tmp_path / "noisy"), Budget(0, 2), model_only=True)
    expected = [(row["image"], row["label"], ("absent", "present")[row["value"]]) for row in planted]
    assert rows.select("image", "label", "current").rows() == expected


@pytest.mark.parametrize("loss", ["ne", "se"])
def test_a_run_of_any_loss_suggests_with_evidence(job, drawn, loss):
    job.train({"loss.name": loss, "train.epochs": 1, "data.val": None})
    trained = load_run(job.folder)
    rows = suggest(trained, trained.open(drawn.partial), Budget(20, 0))
    assert len(rows.drop_nulls("evidence")) == 20
    assert not set(rows.select("image", "label").rows()) & set(known(drawn.partial))
    assert suggest(trained, trained.open(drawn.full), Budget(20, 0)).is_empty()


def test_a_pool_without_positives_gets_the_models_scores_for_shared_classes(learnt, drawn, tmp_path):
    (tmp_path / "labels.csv").write_text("image,label,value\n00000.jpg,yellow ring,0\n00000.jpg,new,0\n")
    shard_csv(drawn.source / "images", tmp_path / "labels.csv", tmp_path / "pool")
    trained = load_run(learnt.run)
    rows = suggest(trained, trained.open(tmp_path / "pool"), Budget(1000, 0))
    assert (len(rows), set(rows["label"]), rows["evidence"].null_count()) == (202, {"yellow ring"}, 202)


def test_two_ranks_suggest_what_one_does(learnt, tmp_path):
    words = ["suggest", learnt.run, "--data", learnt.partial, "--out", tmp_path / "two.parquet", "--ranks=2"]
    words += ["--missing=50", "--set=engine.device=cpu"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-m", "launcher", *words], env=environment, check=True, timeout=600)
    trained = load_run(learnt.run, {"engine.device": "cpu"})
    one = suggest(trained, trained.open(learnt.partial), Budget(50))
    assert pl.read_parquet(tmp_path / "two.parquet")["image", "label"].equals(one["image", "label"])


def test_a_run_with_relative_paths_suggests_from_another_folder(job, tiny, drawn, tmp_path, monkeypatch):
    shutil.copy(tiny["exposure.weights"], tmp_path / "backbone.safetensors")
    monkeypatch.chdir(tmp_path)
    job.train({"exposure.weights": "backbone.safetensors", "exposure.cache_dir": "cache", "train.epochs": 1})
    monkeypatch.chdir(job.folder)
    monkeypatch.delattr("dist_train.exposure.store._fill_parts")
    trained = load_run(job.folder)
    assert suggest(trained, trained.open(drawn.partial), Budget(5, 0))["evidence"].count() == 5


def test_unknowns_are_spread_over_the_classes_by_default(learnt):
    trained = load_run(learnt.run)
    spread, free = (
        suggest(trained, trained.open(learnt.partial), Budget(320, 0, most, True))["label"].value_counts()[
            "count"
        ]
        for most in (None, 320)
    )
    assert spread.to_list() == [20] * 16
    assert free.max() > 20
