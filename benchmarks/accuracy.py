"""The accuracy tables and plots of docs/accuracy.md. Run it again and it goes on where it stopped.

python -m benchmarks.accuracy --data ../shared/data --work /tmp/accuracy
"""

import argparse
import contextlib
import csv
import io
import json
import shutil
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.accuracy_cases import VARIANTS, Case, cases
from benchmarks.accuracy_tables import plot, tables
from benchmarks.probe import probe
from benchmarks.samples import prepare
from dist_train.config.parsing import configure
from dist_train.training import jobs
from sharding.machine import cores

RECIPE = {
    "model.name": "resnet18.a1_in1k",
    "exposure.backbone": "resnet18.a1_in1k",
    "data.image_size": 128,
    "train.epochs": 4,
    "train.batch_size": 50,
    "train.validate_every_epochs": 0,
}


def measure(case: Case, work: Path) -> dict:
    folder = work / "runs" / "-".join(map(str, case))
    places = {
        "data.train": work / case.labels,
        "data.val": work / f"{case.labels.split('-')[0]}-val",
        "run.dir": folder,
    }
    _, changes = VARIANTS.get(case.model, (None, {}))
    config = configure(RECIPE | places | changes | {"loss.name": case.loss, "train.seed": case.seed})
    with contextlib.redirect_stdout(io.StringIO()):
        if case.model == "probe":
            return case._asdict() | {"map": round(probe(config), 2)}
        result = jobs.train(config)
    estimates = (
        json.loads((folder / "exposure.json").read_text()) if (folder / "exposure.json").exists() else {}
    )
    shutil.rmtree(folder)
    return case._asdict() | {"map": round(result["map"], 2), "missing": estimates.get("missing_positives")}


def read(results: Path) -> dict[Case, dict]:
    with results.open(newline="") as file:
        return {Case(r["model"], r["labels"], r["loss"], int(r["seed"])): r for r in csv.DictReader(file)}


def run(wanted: list[Case], data: Path, work: Path, results: Path) -> None:
    """One single-threaded process a core, each taking the next case that `results` lacks."""
    work.mkdir(parents=True, exist_ok=True)
    columns = [*Case._fields, "map", "missing"]
    if not results.exists():
        results.write_text(",".join(columns) + "\n")
    done = read(results)
    remaining = [case for case in wanted if case not in done]
    for case in remaining:
        prepare(case.labels, data, work)
        prepare(f"{case.labels.split('-')[0]}-val", data, work)
    processes = 1 if torch.cuda.is_available() else cores()
    with ProcessPoolExecutor(processes, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for future in as_completed([pool.submit(measure, case, work) for case in remaining]):
            with results.open("a", newline="") as file:
                csv.DictWriter(file, columns, lineterminator="\n").writerow(future.result())
            print(*future.result().values(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds coco/ and cifar100.tar.gz")
    parser.add_argument("--work", type=Path, required=True, help="for shards, runs, results.csv and the plot")
    arguments = parser.parse_args()
    results = arguments.work / "results.csv"
    run(cases(), arguments.data, arguments.work, results)
    print(tables(read(results)))
    plot(read(results), arguments.work / "accuracy.png")


if __name__ == "__main__":
    main()
