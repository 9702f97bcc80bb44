"""The accuracy tables and plots of docs/accuracy.md. Run it again and it goes on where it stopped.

python -m benchmarks.accuracy --data DATA --work DIR [--tables default peers ...]
python -m benchmarks.accuracy --data DATA --work DIR --trials default "default train.epochs=2" ...

`--trials` compares settings on held-out training images.
"""

import argparse
import json
import re
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve

from benchmarks import accuracy_labels
from benchmarks.accuracy_cases import MODELS, Case, cases, trials
from benchmarks.accuracy_tables import plot, tables, trials_table
from benchmarks.peers import PEERS
from benchmarks.probe import probe
from dist_train import load_run
from dist_train.config.parsing import configure
from dist_train.exposure.stage import ExposureStage, open_stage
from dist_train.runtime import hardware
from dist_train.runtime.loading import rank_batches
from dist_train.runtime.stopwatch import Stopwatch
from dist_train.runtime.world import World
from dist_train.training import jobs
from dist_train.training.context import resolve
from sharding.dataset import Dataset
from sharding.machine import cores


@dataclass(frozen=True)
class Benchmark:
    data: Path
    work: Path

    def labels(self, name):
        with FileLock(self.work / f"{name}.lock"):
            if not (self.work / name / "manifest.json").exists():
                accuracy_labels.make(
                    name, self.data, self.work, self.labels, lambda other: self.run(Case("default", other))
                )
        return self.work / name

    def place(self, kind, case):
        return self.work / kind / "_".join(map(str, case))

    def config(self, case):
        settings = {"loss.name": case.loss, "train.seed": case.seed, "run.dir": self.place("runs", case)}
        val = self.labels(f"{case.labels.partition('-')[0]}-val")
        settings |= {
            "data.train": self.labels(case.labels),
            "data.val": val,
            "train.validate_every_epochs": 0,
        }
        model, *words = case.model.split()
        return configure(MODELS.get(model, {}) | settings | dict(word.split("=") for word in words))

    def run(self, case):
        folder, config = self.place("runs", case), self.config(case)
        with FileLock(f"{folder}.lock"):
            if not (folder / "model.safetensors").exists():
                jobs.train(config)
                shutil.rmtree(folder / "checkpoints")
        return folder

    def measure(self, case):
        began, source, config = time.perf_counter(), case.labels.partition("-")[0], self.config(case)
        train, val, full = map(
            Dataset.open, map(self.labels, (case.labels, f"{source}-val", f"{source}-full"))
        )
        world = World(hardware.choose_device(config.engine.device))
        resolved, judged = resolve(config, len(train)), accuracy_labels.JUDGED.get(case.labels)
        columns = [at for at, entry in enumerate(val.classes) if not judged or entry.id in judged]
        if case.model in PEERS:
            stages = (ExposureStage(one, resolved, world, Stopwatch(""), ExitStack()) for one in (train, val))
            candidates = PEERS[case.model](*stages)
        elif case.model.startswith("probe"):
            candidates = [probe(config)]
        else:
            trained = load_run(self.run(case))
            batches = trained.loader(val).scan(rank_batches(len(val), trained.world))
            candidates = [torch.cat([trained.logits(batch.images).cpu() for batch in batches])]
        present = val.labels.dense(np.arange(len(val))) > 0
        scored = [at for at in columns if present[:, at].any()]
        results = [_score(logits.numpy()[:, scored], present[:, scored]) for logits in candidates]
        result = max(results, key=lambda one: one["map"])
        truth = (full.labels.positive_counts() - train.labels.positive_counts())[columns].sum()
        if case.loss == "cse" and case.model not in PEERS and truth:
            with open_stage(train, resolved, world, Stopwatch("")) as stage:
                missing = stage.calibration.missing(columns)
            result |= missing._asdict() | {"undetermined": missing.undetermined, "truth": int(truth)}
        result["seconds"] = time.perf_counter() - began
        self.place("results", case).write_text(json.dumps(result))
        return case, result

    def results(self, more=()):
        everything = [case for some in (*cases().values(), more) for case in some]
        files = {case: self.place("results", case) for case in everything}
        return {case: json.loads(file.read_text()) for case, file in files.items() if file.exists()}


def _score(logits, present):
    mean_ap = np.mean([average_precision_score(*pair) for pair in zip(present.T, logits.T, strict=True)])
    precision, recall, _ = precision_recall_curve(present.ravel(), logits.ravel())
    return {
        "map": 100 * mean_ap,
        "f1": 100 * f1_score(present.ravel(), logits.ravel() > 0),
        "best_f1": 100 * (2 * precision * recall / (precision + recall + 1e-12)).max(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds coco/, fashion/ and cifar100.tar.gz")
    parser.add_argument("--work", type=Path, required=True, help="for shards, runs, results and the plot")
    parser.add_argument("--tables", nargs="*", choices=cases(), default=list(cases()))
    parser.add_argument("--trials", nargs="+", default=[], help="models, each with key=value words")
    parser.add_argument("--only", default="", help="a pattern for the cases, such as default_coco-paper10")
    parser.add_argument("--processes", type=int, default=1 if torch.cuda.is_available() else cores())
    options = parser.parse_args()
    benchmark = Benchmark(options.data, options.work.absolute())
    for folder in ("runs", "results"):
        (options.work / folder).mkdir(parents=True, exist_ok=True)
    tried = trials(options.trials)
    done = benchmark.results(tried)
    wanted = dict.fromkeys(tried or (case for table in options.tables for case in cases()[table]))
    wanted = [
        case for case in wanted if case not in done and re.search(options.only, "_".join(map(str, case)))
    ]
    with ProcessPoolExecutor(options.processes, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for case, result in pool.map(benchmark.measure, wanted):
            print(*case, *(f"{key} {value:.1f}" for key, value in result.items()), flush=True)
    print(trials_table(benchmark.results(tried), options.trials) if tried else tables(benchmark.results()))
    plot(benchmark.results(), options.work / "accuracy.png")


if __name__ == "__main__":
    main()
