"""How often audits and thresholds keep their word, with simulated answers read from the full labels.

    python -m benchmarks.audit RUN --data PARTIAL --truth FULL --val VAL --work DIR

RUN was trained on PARTIAL. FULL has the same images, and it and VAL are labelled exhaustively.
The model's logits are computed once, and kept in DIR.
"""

import argparse
from pathlib import Path

import numpy as np

from dist_train import load_run
from dist_train.inference.scan import ScoredBatch, scan
from dist_train.labelling import threshold_search
from dist_train.labelling.audit_estimates import Answers, estimate
from dist_train.labelling.audit_sample import Reservoir, draw
from dist_train.labelling.census import Census
from sharding.dataset import Dataset

UNIFORM_CHECKS = 3000
CASES = ("audit", "thresholds")


def labels_of(location):
    dataset = Dataset.open(location)
    return dataset.labels.dense(np.arange(len(dataset)))


def scored(run, location, file):
    if not file.exists():
        trained = load_run(run)
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, np.concatenate([batch.logits for batch in scan(trained, trained.open(location))]))
    logits = np.load(file)
    return ScoredBatch(np.arange(len(logits)), np.arange(logits.shape[1]), labels_of(location), logits)


def census_of(batch):
    census = Census.empty(len(batch.columns))
    census.add(batch)
    return census


def simulated_audits(train, truth, checks, trials):
    census = census_of(train)
    for seed in range(trials):
        reservoir = Reservoir(checks, seed)
        for rows in np.array_split(train.ids, 16):
            reservoir.add(train.take(rows))
        drawn, _ = draw(reservoir, census, np.zeros(len(train.columns)))
        yield Answers(census, drawn["column"], drawn["bin"], truth[drawn["image"], drawn["column"]])


def audit(train, truth, checks, trials):
    said, present, unknown = train.logits >= 0, truth > 0, train.labels == 0
    true = {
        "micro_precision": 100 * present[said].mean(),
        "micro_recall": 100 * said[present].mean(),
        "unknown_precision": 100 * present[said & unknown].mean(),
        "unknown_recall": 100 * said[present & unknown].mean(),
        "missing_positives": (present & unknown).sum(),
    }
    cuts = np.zeros(len(train.columns))
    results = [estimate(answers, cuts) for answers in simulated_audits(train, truth, checks, trials)]
    for name, value in true.items():
        middle, low, high = (np.array([r[name + end] for r in results]) for end in ("", "_low", "_high"))
        print(
            f"{name}: truth {value:.1f}, mean {middle.mean():.1f}, "
            f"RMSE {np.sqrt(np.mean((middle - value) ** 2)):.2f}, interval ±{np.mean(high - low) / 2:.1f}, "
            f"held in {np.mean((low <= value) & (value <= high)):.1%}"
        )
    # Uniform checks of the unknown labels, scaled up and added to the known ones.
    cells = np.array([(unknown & part).sum() for part in (present & said, present & ~said, ~present)])
    counts = np.random.default_rng(0).multinomial(UNIFORM_CHECKS, cells / cells.sum(), 10_000)
    found, missed, _ = counts.T * cells.sum() / UNIFORM_CHECKS
    recalls = (
        100 * (found + (present & said & ~unknown).sum()) / (found + missed + (present & ~unknown).sum())
    )
    print(
        f"recall from {UNIFORM_CHECKS} uniform checks: RMSE {recalls.std():.2f}, ±{1.96 * recalls.std():.1f}"
    )
    # The best that stratified sampling can do: all checks go to the missed positives, at known rates.
    strata = np.floor(train.logits[unknown & ~said])
    groups = [present[unknown & ~said][strata == stratum] for stratum in np.unique(strata)]
    deviation = sum(len(group) * group.std() for group in groups) / np.sqrt(checks)
    margin = 1.96 * true["micro_recall"] * deviation / present.sum()
    print(f"recall from {checks} checks under Neyman allocation with hindsight: ±{margin:.1f}")


def hindsight_recall(batch, target):
    """Pooled, if each class has the lowest threshold that meets the target on these very images."""
    correct = np.take_along_axis(batch.labels > 0, np.argsort(-batch.logits, 0), 0).cumsum(0)
    precise = correct >= target * np.arange(1, len(correct) + 1)[:, None]
    return (correct * precise).max(0).sum() / correct[-1].sum()


def judge(title, target, trials):
    rows = []
    for choice, unseen in trials:
        said, present = unseen.logits >= choice.cuts, unseen.labels > 0
        precision, recall = present[said].mean() if said.any() else np.nan, said[present].mean()
        rows.append(
            [precision, recall, recall / hindsight_recall(unseen, target), np.isfinite(choice.cuts).sum()]
        )
    precision, recall, kept, classes = np.transpose(rows)
    shipped = np.isfinite(precision)
    print(
        f"{title}: tags in {shipped.sum()} of {len(rows)} trials, "
        f"{(precision >= target).sum()} of them on target; "
        f"precision {precision[shipped].mean() if shipped.any() else 0:.1%}, recall {recall.mean():.1%}, "
        f"{kept.mean():.1%} of hindsight's, {classes.mean():.0f} classes"
    )


def thresholds(train, truth, val, target, checks, trials):
    halves = (np.array_split(np.random.default_rng(seed).permutation(val.ids), 2) for seed in range(trials))
    judge(
        "from half of VAL, on the other half",
        target,
        ((threshold_search.from_labels(census_of(val.take(a)), target), val.take(b)) for a, b in halves),
    )
    audits = simulated_audits(train, truth, checks, trials)
    judge(
        f"from {checks} checks of PARTIAL, on VAL",
        target,
        ((threshold_search.choose(one.posterior(), one.census, target), val) for one in audits),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    for name in ("--data", "--truth", "--val", "--work"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--checks", type=int, default=300)
    parser.add_argument("--precision", type=float, default=0.8)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    train, truth = scored(options.run, options.data, options.work / "train.npy"), labels_of(options.truth)
    if "audit" in options.cases:
        audit(train, truth, options.checks, options.trials)
    if "thresholds" in options.cases:
        val = scored(options.run, options.val, options.work / "val.npy")
        thresholds(train, truth, val, options.precision, options.checks, options.trials)


if __name__ == "__main__":
    main()
