"""A run's metrics in Weights & Biases and MLflow, where its settings ask for that."""

import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dist_train.runs.folder import Run
from dist_train.runtime.files import read_json, write_json
from sharding.storage import redact

log = logging.getLogger(__name__)
IDS = "trackers.json"
"""In a run folder: the run's id in each tracker, under which it resumes."""
TAGS = {
    "loss": "train/loss",
    "grad_norm": "train/grad_norm",
    "learning_rate": "train/learning_rate",
    "map": "validation/map",
    "images_per_second": "speed/images_per_second",
    "data_seconds": "speed/data_seconds",
    "lookup_seconds": "speed/lookup_seconds",
}
Append = Callable[[list[dict[str, Any]]], None]


def scalars(row: dict[str, Any]) -> dict[str, float]:
    return {tag: row[key] for key, tag in TAGS.items() if row.get(key) is not None}


@contextmanager
def open_trackers(run: Run, is_main: bool) -> Iterator[Append]:
    """A function that sends rows to all trackers. One that fails is reported, and never ends the run."""
    settings = run.describe()["settings"] if is_main else {}
    sinks: dict[str, Append] = {}

    def append(rows: list[dict[str, Any]]) -> None:
        for key, sink in sinks.items():
            with _forgiven(key):
                sink(rows)

    with ExitStack() as stack:
        for key, tracker in ("run.wandb_project", _wandb), ("run.mlflow_experiment", _mlflow):
            if settings.get(key):
                with _forgiven(key):
                    sinks[key] = stack.enter_context(tracker(settings[key], run, settings))
        yield append


@contextmanager
def _forgiven(key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each client raises kinds of its own.
        log.warning("Cannot log to %s: %s. metrics.jsonl has every row.", key, redact(str(error)))


def _id(run: Run, place: str, new: Callable[[], str]) -> str:
    ids = read_json(run.folder / IDS)
    if place not in ids:
        ids[place] = new()
        write_json(run.folder / IDS, ids)
    return ids[place]


@contextmanager
def _wandb(project: str, run: Run, settings: dict[str, Any]) -> Iterator[Append]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    # Its metadata holds the command line, and so any password in a data set's URL.
    private = wandb.Settings(
        console="off", x_disable_meta=True, x_disable_machine_info=True, disable_git=True, save_code=False
    )
    tracked = wandb.init(
        project=project,
        name=os.environ.get("WANDB_NAME") or run.folder.name,
        id=_id(run, f"wandb/{project}", lambda: uuid.uuid4().hex),
        resume="allow",
        dir=run.folder,
        config=settings,
        settings=private,
    )
    # W&B drops rows whose own step goes back, as ours does after a crash.
    tracked.define_metric("*", step_metric="step")

    def append(rows: list[dict[str, Any]]) -> None:
        for row in rows:
            tracked.log({"step": row["step"], **scalars(row)})

    status = 1
    try:
        yield append
        status = 0
    finally:
        with _forgiven("run.wandb_project"):
            tracked.finish(status)


@contextmanager
def _mlflow(experiment: str, run: Run, settings: dict[str, Any]) -> Iterator[Append]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow
    from mlflow.entities import Metric, Param

    client = mlflow.MlflowClient()

    def create() -> str:
        found = client.get_experiment_by_name(experiment)
        number = found.experiment_id if found else client.create_experiment(experiment)
        new = client.create_run(number, run_name=run.folder.name).info.run_id
        client.log_batch(new, params=[Param(key, str(value)) for key, value in settings.items()])
        return new

    tracked = _id(run, f"mlflow/{redact(mlflow.get_tracking_uri())}/{experiment}", create)
    client.update_run(tracked, "RUNNING")

    def append(rows: list[dict[str, Any]]) -> None:
        now = round(time.time() * 1000)
        metrics = [Metric(*item, now, row["step"]) for row in rows for item in scalars(row).items()]
        client.log_batch(tracked, metrics, synchronous=False)

    status = "FAILED"
    try:
        yield append
        status = "FINISHED"
    finally:
        with _forgiven("run.mlflow_experiment"):
            client.set_terminated(tracked, status)  # It first waits for the rows that are on their way.
