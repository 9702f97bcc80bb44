"""Whole commands beside the scripts of stock.py, each from start to exit, on COCO `paper10`.

python -m benchmarks.speed --data DATA --work DIR [--avx2] [--cases default predict resnet train]

`--avx2` holds torch, oneDNN and MKL to AVX2. `predict` needs the run that `default` leaves in DIR.
"""

import argparse
import json
import os
import shutil
from pathlib import Path

import numpy as np

from benchmarks.data_measure import AVX2, measure
from benchmarks.samples import prepare
from dist_train import ExposureLookup, LabelledImages
from dist_train.config.schema import SIGLIP2
from sharding.dataset import Dataset
from sharding.relabel import relabel

RESNET = "resnet18.a1_in1k"
SMALL = {"model.name": RESNET, "exposure.backbone": RESNET}
CASES = ("default", "predict", "resnet", "train")
QUICK_SIZE, ANSWERS = 112, 300


class Race:
    def __init__(self, data, work):
        self.data, self.work, self.tables = data, work, work / "tables.npz"
        work.mkdir(parents=True, exist_ok=True)
        self.train_set, self.val = (prepare(name, data, work) for name in ("coco-paper10", "coco-val"))
        self.labels = {"labels": dense(self.train_set), "val": dense(self.val)}
        np.savez(self.tables, **self.labels)

    def ours(self, title, run, settings, verb="train", cold=False):
        """Seconds, and the mAP. Runs whose names begin with the same word share a cache."""
        folder, cache = self.work / f"run-{run}", self.work / f"cache-{run.partition('-')[0]}"
        for stale in (folder, cache) if cold else (folder,):
            shutil.rmtree(stale, ignore_errors=True)
        places = {"data.train": self.train_set, "data.val": self.val, "run.dir": folder}
        settings = places | {"exposure.cache_dir": cache} | settings
        words = (f"{key}={value}" for key, value in settings.items() if value is not None)
        seconds = measure("-m", "launcher", verb, *words).seconds
        result = json.loads((folder / "eval.json").read_text()) if verb == "train" else {}
        return report(f"{title}, ours", seconds, result.get("map"))

    def stock(self, title, job, *options, scored=False):
        places = ["--data", self.train_set, "--val", self.val, "--tables", self.tables]
        seconds = measure(
            "-m", "benchmarks.stock", job, *places, "--out", self.work / "stock", *options
        ).seconds
        self.result = json.loads((self.work / "stock").read_text()) if scored else {}
        return report(f"{title}, stock", seconds, self.result.get("map"))

    def default(self):
        first = self.ours("the default job", "default", {}, cold=True)
        stages = json.loads((self.work / "run-default/timings.json").read_text())
        print(f"  by stage: {stages}")
        answers, relabelled = self.work / "answers.csv", self.work / "relabelled"
        rows = (self.data / "coco/train.paper50.csv").read_text().splitlines()
        answers.write_text("\n".join(rows[: 1 + ANSWERS]))
        shutil.rmtree(relabelled, ignore_errors=True)
        relabel(self.train_set, answers, relabelled)
        ratio(first, self.ours("again after relabel", "default-again", {"data.train": relabelled}))
        sizes = dict.fromkeys(["data.image_size", "exposure.image_size"], QUICK_SIZE)
        quick = self.ours(f"at {QUICK_SIZE} px", "quick", sizes, cold=True)
        stock = self.stock("open_clip and scikit-learn", "probe", "--model", SIGLIP2, scored=True)
        ratio(stock, first, "the default job")
        ratio(stock, quick, f"at {QUICK_SIZE} px")
        ratio(self.result["embedding"], stages["embedding"], "embedding alone")

    def predict(self):
        self.race_predict("default", "vit_base_patch16_siglip_224", self.data / "fashion/val")

    def resnet(self):
        settings = SMALL | {"loss.name": "se-l", "data.val": None}
        ours = self.ours("embedding", "resnet", settings, "index", cold=True)
        ratio(self.stock("embedding", "embed", "--size=224"), ours)
        quick = {"loss.name": "fe", "train.epochs": 1, "data.train": self.val}
        self.ours("a model to predict with", "resnet", SMALL | quick)
        self.race_predict("resnet", RESNET, self.data / "coco/train")

    def race_predict(self, run, model, images):
        folder = self.work / f"run-{run}"
        options = [
            "--size=224",
            "--model",
            model,
            "--data",
            images,
            "--weights",
            folder / "model.safetensors",
        ]
        stock = self.stock("predict", "predict", *options)
        for title, more in ("predict", []), ("predict, fastest precision", ["--set=engine.precision=auto"]):
            words = [folder, images, "--out", self.work / "scores.csv", "--overwrite", *more]
            ratio(stock, report(f"{title}, ours", measure("-m", "launcher", "predict", *words).seconds))

    def train(self):
        """Both sides learn the same soft targets, which are cached beforehand."""
        settings = SMALL | {"data.image_size": 128, "train.batch_size": 50, "train.validate_every_epochs": 0}
        cache = {"exposure.cache_dir": self.work / "cache-resnet"}
        labels = self.labels["labels"]
        soft = ExposureLookup(LabelledImages(self.train_set), settings | cache)(np.arange(len(labels)))
        np.savez(self.tables, **self.labels, targets=np.where(labels, labels > 0, soft.cpu().numpy()))
        for title, changes, options in (
            ("frozen", {}, ["--frozen"]),
            ("nothing frozen", {"model.frozen": 0}, []),
        ):
            ours = self.ours(title, "resnet-trained", settings | changes)
            ratio(self.stock(title, "train", "--epochs=10", *options, scored=True), ours)


def dense(location):
    dataset = Dataset.open(location)
    return dataset.labels.dense(np.arange(len(dataset)))


def report(title, seconds, score=None):
    print(f"{title}: {seconds:.1f} s" + ("" if score is None else f", mAP {score:.1f}"), flush=True)
    return seconds


def ratio(theirs, ours, title="ratio"):
    print(f"  {title}: {theirs / ours:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    if options.avx2:
        os.environ.update(AVX2)
    race = Race(options.data, options.work)
    for case in options.cases:
        getattr(race, case)()
