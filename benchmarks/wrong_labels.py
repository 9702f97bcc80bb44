"""The search for wrong labels beside cleanlab's, after some of a data set's known labels have been flipped.

    python -m benchmarks.wrong_labels --data PARTIAL --work DIR

cleanlab gets what its guide asks for: out-of-sample probabilities, here of a logistic regression for each
class on the default backbone's embeddings. As a second peer it gets the probabilities that `suggest` uses.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
import torch
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from dist_train import load_run
from dist_train.config.parsing import configure
from dist_train.inference import tables
from dist_train.labelling.scoring import score_batches, stage_for
from dist_train.labelling.suggest import Budget, suggest
from dist_train.runtime.loading import rank_batches
from dist_train.training import jobs
from sharding.dataset import Dataset
from sharding.relabel import relabel

FLIPPED, LISTED, FOLDS = 0.03, 100, 5


def flip(data, work):
    """Write the data set WORK/data, and return its flipped labels as pairs of an image and a class id."""
    dataset = Dataset.open(data)
    labels = dataset.labels.dense(np.arange(len(dataset)))
    known = np.argwhere(labels)
    image, label = np.random.default_rng(0).choice(known, round(FLIPPED * len(known)), False).T
    rows = pairs(dataset, image, label).with_columns(value=(labels[image, label] < 0) * 1)
    if not (work / "data").exists():
        work.mkdir(parents=True, exist_ok=True)
        tables.write_table(work / "flipped.csv", rows)
        relabel(data, work / "flipped.csv", work / "data")
    return rows.drop("value")


def pairs(dataset, image, label):
    return pl.DataFrame({"image": dataset.names(image), "label": [dataset.classes[at].id for at in label]})


def cross_validated(features, labels, inverse_penalty):
    """[N, C] for the known labels. A class with too few of either kind keeps its labels."""
    probabilities = (labels > 0).astype(float)
    for column, own in zip(labels.T, probabilities.T, strict=True):
        if (folds := min(FOLDS, (column > 0).sum(), (column < 0).sum())) > 1:
            model, known = LogisticRegression(C=inverse_penalty, class_weight="balanced"), column != 0
            own[known] = cross_val_predict(
                model, features[known], column[known] > 0, cv=folds, method="predict_proba"
            )[:, 1]
    return probabilities


def by_cleanlab(dataset, labels, probabilities):
    """The labels that confident learning flags, worst first, and then the others by their quality score."""
    image, label = np.nonzero(labels)
    given, present = (labels[image, label] > 0) * 1, probabilities[image, label]
    both = np.stack([1 - present, present], 1)
    flagged = find_label_issues(given, both, n_jobs=1)
    order = np.lexsort((get_label_quality_scores(given, both), ~flagged))[:LISTED]
    return pairs(dataset, image[order], label[order])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for option in ("--data", "--work"):
        parser.add_argument(option, type=Path, required=True)
    options = parser.parse_args()
    flipped = flip(options.data, options.work)

    def report(title, rows):
        found = len(rows.join(flipped, ["image", "label"]))
        print(f"{title}: {found} of {len(rows)} listed, of {len(flipped)} flipped")

    jobs.train(configure({"data.train": options.work / "data", "run.dir": options.work / "run"}))
    trained = load_run(options.work / "run")
    dataset = trained.open(options.work / "data")
    labels = dataset.labels.dense(np.arange(len(dataset)))
    report("suggest", suggest(trained, dataset, Budget(0, LISTED)))
    with stage_for(trained, dataset) as stage:
        features = torch.nn.functional.normalize(torch.tensor(stage.embeddings.stored).float()).numpy()
        batches = score_batches(trained, dataset, stage, rank_batches(len(dataset), trained.world))
        evidence = torch.cat(
            [batch.log_probabilities(True, True)[2].exp().cpu() for batch in batches]
        ).numpy()
    for inverse_penalty in (1, 10, 100):
        probabilities = cross_validated(features, labels, inverse_penalty)
        report(f"cleanlab, C={inverse_penalty}", by_cleanlab(dataset, labels, probabilities))
    report("cleanlab on our evidence", by_cleanlab(dataset, labels, evidence))


if __name__ == "__main__":
    main()
