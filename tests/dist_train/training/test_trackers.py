"""W&B in its offline mode, and MLflow with a folder as its store."""

import importlib.util
import json

import pytest

from sharding.errors import UserError

QUICK = {"loss.name": "ne", "data.val": None, "train.epochs": 1, "checkpoint.every_steps": 5}


def needs(client):
    return pytest.mark.skipif(not importlib.util.find_spec(client), reason=f"needs the `{client}` extra")


def test_a_missing_client_is_refused_at_the_start(job, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(UserError, match="the `wandb` extra"):
        job.config({"run.wandb_project": "p"})


@needs("mlflow")
def test_mlflow_gets_every_step_under_one_run_and_its_failure_ends_nothing(
    job, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    import mlflow

    settings = QUICK | {"run.mlflow_experiment": "trial"}
    job.train(settings)
    for file in job.folder / "model.safetensors", max((job.folder / "checkpoints").iterdir()):
        file.unlink()
    job.train(settings)
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    logged = {entry.step: entry.value for entry in client.get_metric_history(run.info.run_id, "train/loss")}
    assert logged == {row["step"]: row["loss"] for row in job.metrics()}
    assert (run.info.status, run.data.params["loss.name"]) == ("FINISHED", "ne")

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown://store")
    job.train(settings | {"run.dir": tmp_path / "other"})
    assert "Cannot log to run.mlflow_experiment" in capsys.readouterr().out
    assert (tmp_path / "other" / "model.safetensors").exists()


@needs("wandb")
def test_wandb_gets_the_metrics_and_not_the_command_line(job, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("sys.argv", ["softexposure", "data.train=https://me:hush@host/set"])
    import wandb

    job.train(QUICK | {"run.wandb_project": "trial", "data.workers": 1})
    wandb.teardown()
    (tracked,) = json.loads((job.folder / "trackers.json").read_text()).values()
    (record,) = job.folder.glob(f"wandb/offline-*/run-{tracked}.wandb")
    assert all(repr(row["loss"]).encode() in record.read_bytes() for row in job.metrics())
    assert not any(b"hush" in file.read_bytes() for file in job.folder.rglob("*") if file.is_file())
