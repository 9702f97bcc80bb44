"""Whole commands beside the stock scripts of stock.py, each from start to exit, on COCO `paper10`.

python -m benchmarks.speed --data ../shared/data --work DIR [--cases train accuracy embed predict]
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np

from benchmarks.data_measure import measure
from benchmarks.samples import prepare
from dist_train import ExposureLookup, LabelledImages

MODEL = "resnet18.a1_in1k"
CASES = ("train", "accuracy", "embed", "predict")


def write_tables(path, train, val, settings):
    """Labels and `se`'s temperatures for the stock loop, which is not charged for them."""
    data = LabelledImages(train)
    ids = np.arange(len(data))
    temperatures = ExposureLookup(data, settings | {"loss.name": "se"})(ids).cpu().numpy()
    truth = LabelledImages(val).dataset.labels
    np.savez(
        path,
        labels=data.dataset.labels.dense(ids),
        temperatures=temperatures,
        val=truth.dense(np.arange(len(truth))),
    )


class Race:
    def __init__(self, data, work):
        self.data, self.work, self.tables = data, work, work / "tables.npz"
        work.mkdir(parents=True, exist_ok=True)
        self.train_set, self.val = (prepare(name, data, work) for name in ("coco-paper10", "coco-val"))
        self.settings = {
            "data.train": self.train_set,
            "data.val": self.val,
            "model.name": MODEL,
            "exposure.backbone": MODEL,
            "exposure.cache_dir": work / "cache",
            "data.image_size": 128,
            "train.batch_size": 50,
            "train.validate_every_epochs": 0,
        }
        write_tables(self.tables, self.train_set, self.val, self.settings)

    def ours(self, verb, changes):
        """Seconds, with the run folder and any cold cache emptied first."""
        for name in ("run", "cold"):
            shutil.rmtree(self.work / name, ignore_errors=True)
        settings = self.settings | {"run.dir": self.work / "run"} | changes
        return measure("-m", "launcher", verb, *(f"{key}={value}" for key, value in settings.items())).seconds

    def our_training(self, title, changes):
        seconds = self.ours("train", changes)
        return report(title, seconds, json.loads((self.work / "run/eval.json").read_text())["map"])

    def stock_training(self, title, *options):
        out = self.work / "stock.json"
        places = ["--data", self.train_set, "--val", self.val, "--tables", self.tables, "--out", out]
        seconds = measure("-m", "benchmarks.stock", "train", *places, *options).seconds
        return report(title, seconds, json.loads(out.read_text())["map"])

    def train(self):
        settings = {"loss.name": "se", "train.epochs": 3}
        ours = self.our_training("se, ours", settings)
        whole = self.our_training(
            "se, ours, nothing frozen", settings | {"model.frozen": 0, "train.learning_rate": 1e-3}
        )
        for title, options in (("stock", []), ("tuned stock", ["--tuned"])):
            seconds, _ = self.stock_training(f"se, {title}", *options)
            print(f"  {seconds / ours[0]:.2f} times ours; {seconds / whole[0]:.2f} with nothing frozen")

    def accuracy(self):
        """The fewest whole epochs in which the default reaches the mAP of the best peer, from no cache."""
        for title, options in (("tuned stock", []), ("tuned stock, frozen like ours", ["--frozen"])):
            seconds, goal = self.stock_training(
                f"llr, {title}", "--tuned", "--loss=llr", "--epochs=4", *options
            )
            for epochs in range(1, 5):
                settings = {"train.epochs": epochs, "exposure.cache_dir": self.work / "cold"}
                ours, reached = self.our_training(f"cse, ours, {epochs} epoch(s)", settings)
                if reached >= goal:
                    print(f"  {seconds / ours:.2f} times ours")
                    break

    def embed(self):
        ours = self.ours("index", {"loss.name": "se-l", "exposure.cache_dir": self.work / "cold"})
        report("embedding, ours", ours)
        self.stock_inference(ours, "embed", "--size=224", "--data", self.train_set)

    def predict(self):
        images, out = self.data / "coco/train", self.work / "predictions.csv"
        self.ours(
            "train", {"loss.name": "fe", "train.epochs": 1, "data.train": self.val, "data.image_size": 224}
        )
        ours = measure("-m", "launcher", "predict", self.work / "run", images, "--out", out, "--overwrite")
        report("predict, ours", ours.seconds)
        weights = self.work / "run/model.safetensors"
        self.stock_inference(ours.seconds, "predict", "--size=224", "--data", images, "--weights", weights)

    def stock_inference(self, ours, job, *options):
        for title, tuned in (("stock", []), ("tuned stock", ["--tuned"])):
            cost = measure("-m", "benchmarks.stock", job, *options, *tuned, "--out", self.work / "stock.out")
            report(f"{job}, {title}", cost.seconds)
            print(f"  {cost.seconds / ours:.2f} times ours")


def report(title, seconds, score=None):
    print(f"{title}: {seconds:.1f} s" + ("" if score is None else f", mAP {score:.1f}"), flush=True)
    return seconds, score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    race = Race(options.data, options.work)
    for case in options.cases:
        getattr(race, case)()
