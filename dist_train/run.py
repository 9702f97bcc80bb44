"""The run folder: all that one training run stores."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from dist_train.config import FREE_ON_RESUME, Config
from sharding.atomic import PARTIAL, atomic
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.storage import redact

FORMAT = "softexposure-run"
VERSION = 1
LOCK = ".lock"


class Run:
    def __init__(self, folder: str | Path) -> None:
        if "://" in str(folder):
            raise UserError(f"{redact(str(folder))} is a URL. A run folder is a local or mounted path.")
        self.folder = Path(folder).expanduser()
        self.description = self.folder / "run.json"
        self.config = self.folder / "config.yaml"
        self.metrics = self.folder / "metrics.jsonl"
        self.evaluation = self.folder / "eval.json"
        self.timings = self.folder / "timings.json"
        self.findings = self.folder / "exposure.json"
        self.weights = self.folder / "model.safetensors"
        self.checkpoints = self.folder / "checkpoints"

    def describe(self) -> dict[str, Any]:
        """The content of run.json: format version, settings, the training set's fingerprints and classes."""
        try:
            description = json.loads(self.description.read_bytes())
            if description["format"] != FORMAT:
                raise ValueError
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{self.folder} is not a run folder: it has no valid run.json.") from None
        if description["version"] > VERSION:
            raise UserError(
                f"{self.folder} has format version {description['version']}. Upgrade softexposure."
            )
        return description

    @contextmanager
    def claim(self, config: Config, dataset: Dataset) -> Iterator[None]:
        """Begin the run, or check that it is the one that the folder holds, and keep other jobs out."""
        if self.folder.exists() and not self.description.exists() and not self._is_empty():
            raise UserError(f"{self.folder} holds something other than a run. Choose another run.dir.")
        if self.description.exists():
            self.describe()
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / LOCK, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"Another job is using {self.folder}. Wait, or choose another run.dir.") from None
        try:
            self._begin(config, dataset)
            yield
        finally:
            lock.release()

    def append_metrics(self, rows: list[dict[str, Any]]) -> None:
        with self.metrics.open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def rewind_metrics(self, step: int) -> None:
        """Drop the rows of steps that will be taken again, and any row that a crash cut short."""
        with self.metrics.open("ab+") as file:
            file.seek(0)
            end = 0
            for line in file:
                if not line.endswith(b"}\n") or json.loads(line)["step"] > step:
                    break
                end += len(line)
            file.truncate(end)

    def add_timings(self, seconds: Mapping[str, float]) -> dict[str, float]:
        """Add to the seconds by stage of earlier starts."""
        total = json.loads(self.timings.read_bytes()) if self.timings.exists() else {}
        for stage, value in seconds.items():
            total[stage] = round(total.get(stage, 0) + value, 3)
        write_json(self.timings, total)
        return total

    def _is_empty(self) -> bool:
        return self.folder.is_dir() and all(
            path.name == LOCK or path.suffix == PARTIAL for path in self.folder.iterdir()
        )

    def _begin(self, config: Config, dataset: Dataset) -> None:
        settings = {key: _public(value) for key, value in config.flat().items()}
        data = {"images": dataset.images_fingerprint, "labels": dataset.labels_fingerprint}
        # Until a step is stored there is nothing to lose, and a corrected command may take the folder.
        if self.weights.exists() or any(self.checkpoints.glob("step-*")):
            self._check_unchanged(settings, data)
        for abandoned in self.folder.glob(f"**/.*{PARTIAL}"):
            abandoned.unlink()
        description = {"format": FORMAT, "version": VERSION, "settings": settings, "data": data}
        write_json(self.description, description | {"classes": [asdict(entry) for entry in dataset.classes]})
        nested = {name: {key: settings[f"{name}.{key}"] for key, _ in section} for name, section in config}
        with atomic(self.config) as scratch:
            scratch.write_text(yaml.safe_dump(nested, sort_keys=False))

    def _check_unchanged(self, settings: dict[str, Any], data: dict[str, str]) -> None:
        before = self.describe()
        for part, fingerprint in data.items():
            if fingerprint != before["data"][part]:
                raise UserError(
                    f"data.train has other {part} than {self.folder} was trained on "
                    f"({before['settings']['data.train']}). Give that data set, or choose another run.dir."
                )
        changes = [
            f"{key}={old} (now {settings[key]})"
            for key, old in before["settings"].items()
            if not key.startswith(FREE_ON_RESUME) and settings[key] != old
        ]
        if changes:
            raise UserError(
                f"{self.folder} was trained with {', '.join(changes)}. "
                "Restore that to resume, or choose another run.dir."
            )


def write_json(path: Path, content: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1) + "\n")


def _public(value: Any) -> Any:
    return redact(value) if isinstance(value, str) and "://" in value else value
