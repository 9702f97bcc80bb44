import json
import os
import resource
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import psutil
import pytest
import torch
from sklearn.metrics import average_precision_score, precision_recall_fscore_support

from dist_train import load_run
from dist_train.evaluation.evaluator import Evaluator
from dist_train.runtime.world import World
from sharding.classes import Class
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.labels import LabelTable, Rows
from sharding.stream import Batch, Loader


@pytest.fixture(autouse=True)
def plain_networks(monkeypatch, request):
    """Tests without a real run pass a function in place of a network."""
    if not {"learnt", "job"} & set(request.fixturenames):
        monkeypatch.setattr("dist_train.evaluation.evaluator.for_inference", lambda network: network)


def evaluate(labels, logits, classes=None, **options):
    """Score `logits(ids)` against a label table, with no images."""
    classes = classes or [Class(str(at), str(at)) for at in range(labels.num_classes)]

    class Labelled(SimpleNamespace):
        def __len__(self):
            return len(labels)

    def scan(batches):
        return (Batch(0, np.array(ids), None, torch.tensor(ids), None) for ids in batches)

    facts = dict.fromkeys(["location", "images_fingerprint", "labels_fingerprint"], "made up")
    dataset = Labelled(labels=labels, classes=classes, names=lambda ids: list(map(str, ids)), **facts)
    return Evaluator(SimpleNamespace(dataset=dataset, scan=scan), classes, World(), **options).scorecard(
        logits
    )


def sparse(seed, images=300, classes=8):
    rng = np.random.default_rng(seed)
    values = rng.choice([1, -1, 0], (images, classes), p=[0.15, 0.25, 0.6]).astype(np.int8)
    return values, torch.tensor(rng.normal(values, 1.5), dtype=torch.float32)


def test_every_metric_is_scikit_learns_on_what_predict_writes(learnt, command, tmp_path):
    command("predict", learnt.run, learnt.val, "--top-k", 0, "--out", tmp_path / "scores.parquet")
    words = ["--data", learnt.val, "--json", "--threshold", 0.2, "--per-class", tmp_path / "classes.parquet"]
    summary = json.loads(command("evaluate", learnt.run, *words).stdout)
    val, ids = Dataset.open(learnt.val), np.arange(150)
    scores = {(a, b): score for a, b, score, _ in pl.read_parquet(tmp_path / "scores.parquet").rows()}
    rows, pooled = pl.read_parquet(tmp_path / "classes.parquet"), []
    assert rows.select("label", "name").rows() == learnt.classes
    for row, column in zip(rows.to_dicts(), val.labels.dense(ids).T, strict=True):
        truth = column[column != 0] > 0
        own = np.array([scores[name, row["label"]] for name in val.names(ids[column != 0])])
        rates = precision_recall_fscore_support(truth, own >= 0.2, average="binary", zero_division=0)[:3]
        expected = 100 * np.array([average_precision_score(truth, own), *rates])
        assert [row[name] for name in ("ap", "precision", "recall", "f1")] == pytest.approx(expected)
        assert (row["positives"], row["negatives"]) == (truth.sum(), (~truth).sum())
        pooled.append((truth, own >= 0.2))
    assert (summary["map"], summary["f1"]) == pytest.approx((rows["ap"].mean(), rows["f1"].mean()))
    micro = precision_recall_fscore_support(*np.concatenate(pooled, axis=1), average="binary")[:3]
    assert [summary[f"micro_{name}"] / 100 for name in ("precision", "recall", "f1")] == pytest.approx(micro)
    assert summary["map_low"] < summary["map"] < summary["map_high"]


def test_evaluate_repeats_eval_json_and_writes_nothing_to_the_run(learnt, command):
    before = {path: path.stat().st_mtime_ns for path in learnt.run.rglob("*")}
    printed = command("evaluate", learnt.run, "--data", learnt.val, "--json").stdout
    assert json.loads(printed) == json.loads((learnt.run / "eval.json").read_text())
    assert len(printed) < 1000
    text = command("evaluate", learnt.run, "--data", learnt.val, "--against", learnt.run).stdout
    assert "+0.00 mAP (95% interval +0.00 to +0.00), within the noise" in text
    assert {path: path.stat().st_mtime_ns for path in learnt.run.rglob("*")} == before


def test_scores_at_unknown_entries_change_nothing():
    values, logits = sparse(0)
    flipped = torch.where(torch.tensor(values == 0), -9 * logits, logits)
    labels = LabelTable.from_dense(values)
    assert evaluate(labels, logits.__getitem__) == evaluate(labels, flipped.__getitem__)


def test_classes_without_support_are_left_out_and_counted():
    values, logits = sparse(1)
    values[:, 0], values[:, 1] = values[:, 0].clip(max=0), values[:, 1].clip(min=0)
    values[np.flatnonzero(values[:, 2] > 0)[2:], 2] = 0
    labels = LabelTable.from_dense(values)
    for support, left_out in ((1, [0, 1]), (2, [0, 1]), (3, [0, 1, 2])):
        card = evaluate(labels, logits.__getitem__, min_support=support)
        assert [at for at, row in enumerate(card.classes) if row["ap"] is None] == left_out
        assert card.summary["classes_left_out"] == 8 - card.summary["classes_scored"] == len(left_out)
        assert card.summary["map"] == pytest.approx(
            np.mean([row["ap"] for row in card.classes[len(left_out) :]])
        )
        assert card.classes[2]["positives"] == 2
    with pytest.raises(UserError, match="Lower --min-support"):
        evaluate(labels, logits.__getitem__, min_support=1000)


def test_groups_are_lvis_own_or_go_by_count():
    values = np.where(np.arange(200)[:, None] < np.array([10, 11, 100, 101]), 1, -1).astype(np.int8)
    labels, logits = LabelTable.from_dense(values), sparse(2, 200, 4)[1]
    card = evaluate(labels, logits.__getitem__)
    assert [row["group"] for row in card.classes] == ["rare", "common", "common", "frequent"]
    card = evaluate(
        labels, logits.__getitem__, [Class(str(at), "x", group) for at, group in enumerate("ffrf")]
    )
    assert (card.summary["map_rare"], card.summary["map_common"]) == (card.classes[2]["ap"], None)
    assert card.summary["classes_frequent"] == 3


def test_a_paired_gain_shows_where_the_two_intervals_overlap():
    values, logits = sparse(3)
    labels = LabelTable.from_dense(values)
    worse, better = (
        evaluate(labels, (logits + lift * torch.tensor(values)).__getitem__) for lift in (0, 0.1)
    )
    assert better.summary["map_low"] < worse.summary["map_high"]
    assert better.gain_over(worse)["gain_low"] > 0
    assert better.gain_over(replace(worse, data=worse.data | {"labels": "other"})) is None


def test_the_worst_errors_are_the_most_confident_of_each_class():
    values, logits = sparse(4)
    errors = evaluate(LabelTable.from_dense(values), logits.__getitem__).errors
    worst = np.where(values < 0, logits, -np.inf)
    expected = []
    while worst.max() > 0:
        image, label = np.unravel_index(worst.argmax(), worst.shape)
        expected.append((image, str(label)))
        worst[image], worst[:, label] = -np.inf, -np.inf
    assert len({row["sample"] for row in errors}) == len(errors) == 16
    assert [(row["sample"], row["name"]) for row in errors if not row["present"]] == expected


def test_memory_follows_the_verified_labels(monkeypatch):
    monkeypatch.setattr("dist_train.evaluation.metrics.MAX_WEIGHTS", 1 << 20)
    images, classes = 8000, 9605
    ones, own = np.ones(images, int), np.arange(images) % 50
    labels = LabelTable(Rows.from_lengths(ones, own), Rows.from_lengths(ones, (own + 1) % 50), classes)
    tracemalloc.start()
    card = evaluate(labels, lambda ids: torch.zeros(len(ids), classes))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert card.summary["map"] == 50
    assert peak < images * classes / 4


def test_5000_batches_keep_few_descriptors_open(drawn, monkeypatch):
    monkeypatch.setattr("dist_train.evaluation.evaluator.rank_batches", lambda *_: [range(7, 8)] * 5000)
    dataset, counts = Dataset.open(drawn.val), []

    def network(images):
        counts.append(psutil.Process().num_fds())
        return images[:, 0, 0].float()

    evaluation = Evaluator(Loader(dataset, 16, torch.device("cpu"), 1), dataset.classes, World())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        chunks = evaluation._verified(network, evaluation.basis.classes)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sum(len(chunk.images) for chunk in chunks) == 5000 * evaluation.basis.classes.sum()
    assert max(counts) - min(counts) < 20


def test_101_samples_in_one_shard_score_the_same_on_1_2_and_4_ranks(job, drawn):
    expected = job.train({"loss.name": "fe", "train.epochs": 1})
    assert expected["images"] == 101
    for ranks in (2, 4):
        words = [
            "evaluate",
            job.folder,
            "--data",
            drawn.val,
            "--json",
            f"--ranks={ranks}",
            "--set=engine.device=cpu",
        ]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        printed = subprocess.check_output(
            [sys.executable, "-m", "launcher", *words], env=environment, timeout=600
        )
        assert json.loads(printed) == expected


def test_mistakes_are_named(learnt, drawn, tmp_path):
    with pytest.raises(UserError, match="is not a run folder"):
        load_run(tmp_path)
    with pytest.raises(UserError, match=r"data\.image_size was fixed"):
        load_run(learnt.run, {"data.image_size": 64})
    with pytest.raises(UserError, match="not between 0 and 1"):
        load_run(learnt.run).evaluate(drawn.val, threshold=50)
    (tmp_path / "run.json").write_bytes((learnt.run / "run.json").read_bytes())
    with pytest.raises(UserError, match="Finish training"):
        load_run(tmp_path)
