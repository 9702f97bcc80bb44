"""The accuracy benchmark's label sets that are made from others: by selection, by answers or by renaming.

Answers are simulated, from the exhaustive labels.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from benchmarks.accuracy_cases import INNER, RANDOM, ROUNDS, rounds
from benchmarks.samples import prepare
from dist_train import load_run
from dist_train.inference import tables
from dist_train.inference.predict import predict
from dist_train.labelling.suggest import Budget, suggest
from sharding.dataset import Dataset
from sharding.labels import LabelTable, Rows
from sharding.masks import mask
from sharding.merge import shared_index
from sharding.output import claim, publish, publish_derived
from sharding.relabel import relabel
from sharding.summary import Summary

CHECKS = 300
LATE = ["bicycle", "bus", "dog", "umbrella", "bottle", "pizza", "chair", "tv"]
JUDGED = {"coco-late": LATE, "coco-person": ["person"]}
"""The classes that a label set is about, where those are not all."""


def make(name, data, work, other, run_on):
    """Write the data set `name`. `other(labels)` gives another's folder, and `run_on` a default run's."""
    out, (source, _, kind) = work / name, name.partition("-")
    if kind == "full" and not source.endswith(INNER):
        return prepare(name, data, work)

    def scores(labels):
        predict(load_run(run_on(labels)), [str(full)], file := work / f"{name}.parquet", top_k=0)
        return file

    full = other(f"{source.removesuffix(INNER)}-full")
    if source.endswith(INNER):
        _hold_out(Dataset.open(full if kind == "val" else other(name.replace(INNER, ""))), kind == "val", out)
    elif "+" in kind:
        _rename(Dataset.open(other(name.partition("+")[0])), kind.partition("+")[2], out)
    elif kind == "none":
        dataset = Dataset.open(full)
        _publish(
            dataset, LabelTable(*[Rows.empty(len(dataset))] * 2, len(dataset.classes)), dataset.classes, out
        )
    elif kind == "obvious":
        mask(full, out, "obvious", keep=0.15, scores=scores(f"{source}-none"))
    elif kind == "merged":
        mask(full, out, "merged", scores=scores(f"{source}-none"))
    elif name in JUDGED:
        checked = 80 if kind == "late" else len(Dataset.open(full)) // 10
        mask(full, out, "spot-check", per_class=checked, onto=other(f"{source}-paper10"), only=JUDGED[name])
    elif name[:-1] in ROUNDS:
        before = rounds(name[:-1])[int(name[-1]) - 1]
        if kind.startswith("likeliest"):
            mask(full, out, "likeliest", checks=1000, scores=scores(before), onto=work / before)
        elif kind.startswith("uncertain"):
            table = pl.read_parquet(file := scores(before))
            table.with_columns(score=-(pl.col("score") - 0.5).abs()).write_parquet(file)
            mask(full, out, "likeliest", checks=CHECKS, scores=file, onto=work / before)
        else:
            budget = Budget(CHECKS, 0, likeliest=kind.startswith("suggested"))
            _answer_suggestions(load_run(run_on(before)), work / before, Dataset.open(full), budget, out)
    elif name in RANDOM:
        base, checks = RANDOM[name]
        mask(full, out, "spot-check", per_class=checks // len(Dataset.open(full).classes), onto=other(base))
    else:
        prepare(name, data, work)


def _hold_out(dataset, held, out):
    """Every fifth image, or the rest."""
    ids = np.flatnonzero((np.arange(len(dataset)) % 5 == 0) == held)
    with claim(out) as folder:
        index = shared_index(folder, [dataset], [ids], dataset.names(ids), Summary())
        publish(folder, index, dataset.labels.take(ids), dataset.classes, Summary())


def _answer_suggestions(trained, labels, full, budget, out):
    rows = suggest(trained, trained.open(labels), budget).select("image", "label")
    images = {name: at for at, name in enumerate(full.names(np.arange(len(full))))}
    classes = {entry.id: at for at, entry in enumerate(full.classes)}
    truth = [full.labels.dense(np.array([images[image]]))[0, classes[label]] for image, label in rows.rows()]
    tables.write_table(file := out.with_suffix(".csv"), rows.with_columns(value=(np.array(truth) > 0) * 1))
    relabel(labels, file, out)


def _rename(dataset, how, out):
    rng = np.random.default_rng(0)
    order = rng.permutation(len(dataset.classes))
    names = {at: dataset.classes[other].name for at, other in zip(order, np.roll(order, 1), strict=True)}
    if how == "codes":
        names = {at: f"K{rng.integers(10_000):04}" for at in order}
    _publish(
        dataset, dataset.labels, [replace(c, name=names[at]) for at, c in enumerate(dataset.classes)], out
    )


def _publish(dataset, labels, classes, out):
    with claim(out) as folder:
        publish_derived(folder, dataset, labels, classes, Summary())
