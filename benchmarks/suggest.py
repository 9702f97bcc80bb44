"""How good `suggest` is: its precision, and the mAP that checking its rows buys against random checks.

    python -m benchmarks.suggest RUN --data PARTIAL --val VAL --truth train.full.csv --work DIR

RUN was trained on PARTIAL. Each way to spend the checks trains once more, with RUN's settings.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

from dist_train import load_run
from dist_train.config.parsing import parse
from dist_train.inference import tables
from dist_train.labelling.suggest import Budget, suggest
from dist_train.training import jobs
from sharding.relabel import relabel

CHECKS = 1000
FLIPPED = 0.03
CASES = ("precision", "random", "suggested", "unspread", "wrong")


class Experiment:
    def __init__(self, options):
        self.options, self.trained = options, load_run(options.run)
        self.dataset = self.trained.open(options.data)
        self.truth = pl.read_csv(options.truth).filter(value=1)

    def answered(self, rows):
        """`rows` as a person who makes no mistake would fill them in."""
        rows = rows.select("image", "label").join(
            self.truth, ["image", "label"], "left", maintain_order="left"
        )
        return rows.fill_null(0)

    def random_entries(self, known, count):
        labels = self.dataset.labels.dense(np.arange(len(self.dataset)))
        image, label = np.random.default_rng(0).choice(np.argwhere((labels != 0) == known), count, False).T
        ids = [self.dataset.classes[at].id for at in label]
        return pl.DataFrame({"image": self.dataset.names(image), "label": ids})

    def retrained(self, name, rows):
        folder = self.options.work / name
        if not (folder / "data").exists():
            folder.mkdir(parents=True, exist_ok=True)
            tables.write_table(folder / "labels.csv", rows)
            relabel(self.options.data, folder / "labels.csv", folder / "data")
        places = {"data.train": folder / "data", "data.val": self.options.val, "run.dir": folder / "run"}
        words = [f"{key}={value}" for key, value in places.items()]
        jobs.train(parse([str(self.trained.run.config), *words, "train.validate_every_epochs=0"]))
        return load_run(folder / "run")

    def spend(self, name, rows):
        rows = self.answered(rows)
        after = self.retrained(name, rows).evaluate(self.options.val)
        gain = after.gain_over(self.trained.evaluate(self.options.val))
        print(
            f"{name}: {rows['value'].sum()} of {len(rows)} present; mAP {after.summary['map']:.1f}, "
            "{gain:+.1f} ({gain_low:+.1f} to {gain_high:+.1f})".format(**gain)
        )

    def precision(self):
        for title, model_only in (("model and evidence", False), ("model only", True)):
            hits = self.answered(suggest(self.trained, self.dataset, Budget(CHECKS, 0), model_only))["value"]
            print(f"{title}: precision {hits[:100].mean():.1%} at 100, {hits.mean():.1%} at {CHECKS:,}")

    def random(self):
        self.spend("random", self.random_entries(False, CHECKS))

    def suggested(self):
        self.spend("suggested", suggest(self.trained, self.dataset, Budget(CHECKS, 0)))

    def unspread(self):
        self.spend("unspread", suggest(self.trained, self.dataset, Budget(CHECKS, 0, CHECKS)))

    def wrong(self):
        """Train on labels of which some are flipped, and look for those."""
        flipped = self.answered(self.random_entries(True, round(FLIPPED * self.dataset.labels.stored)))
        trained = self.retrained("wrong", flipped.with_columns(value=1 - pl.col("value")))
        rows = suggest(trained, trained.open(self.options.work / "wrong" / "data"), Budget(0, 100))
        for current, truth in (("absent", 1), ("present", 0)):
            listed, planted = rows.filter(current=current), flipped.filter(value=truth)
            found = len(listed.join(planted, ["image", "label"]))
            print(f"wrongly {current}: {len(planted)} planted, {len(listed)} listed, {found} of them rightly")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    for option in ("--data", "--val", "--truth", "--work"):
        parser.add_argument(option, type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    experiment = Experiment(parser.parse_args())
    for case in experiment.options.cases:
        getattr(experiment, case)()
