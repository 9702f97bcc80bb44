"""The run folder: all that one training run stores."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from safetensors import SafetensorError, safe_open

from dist_train.config.schema import FREE_ON_RESUME, Config
from dist_train.runs import trained_on
from dist_train.runtime.files import parse_json, read_json, write_json
from sharding import locks, retries
from sharding.atomic import PARTIAL, atomic
from sharding.classes import Class
from sharding.dataset import Dataset
from sharding.decoding import VERSION_1, Decoding
from sharding.errors import UserError
from sharding.manifest import checksum
from sharding.storage import Location, expanded, redact

FORMAT = "softexposure-run"
VERSION = 2
LOCK = ".lock"
WEIGHTS_KEYS = ("model.weights", "exposure.weights")


class Run:
    def __init__(self, folder: str | Path) -> None:
        if "://" in str(folder):
            raise UserError(f"{redact(str(folder))} is a URL. A run folder is a local or mounted path.")
        self.folder = expanded(folder)
        self.description = self.folder / "run.json"
        self.config = self.folder / "config.yaml"
        self.metrics = self.folder / "metrics.jsonl"
        self.evaluation = self.folder / "eval.json"
        self.details = self.folder / "eval-details.json"
        self.board = self.folder / "tensorboard"
        self.timings = self.folder / "timings.json"
        self.estimates = self.folder / "exposure.json"
        self.weights = self.folder / "model.safetensors"
        self.training_images = self.folder / "training-images.npy"
        self.checkpoints = self.folder / "checkpoints"
        self.thresholds = self.folder / "thresholds.json"
        self.audits = self.folder / "audits"
        self.audit_result = self.folder / "audit.json"

    def describe(self) -> dict[str, Any]:
        """The content of run.json: format version, settings, the training set's fingerprints and classes."""
        try:
            description = json.loads(retries.reading(self.description, self.description.read_bytes))
            if description["format"] != FORMAT:
                raise ValueError
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise UserError(f"{self.folder} is not a run folder: it has no valid run.json.") from None
        if description["version"] > VERSION:
            raise UserError(
                f"{self.folder} has format version {description['version']}. Upgrade softexposure."
            )
        return description

    def classes(self) -> list[Class]:
        """In the order of the model's outputs."""
        return [Class(**entry) for entry in self.describe()["classes"]]

    def decoding(self) -> Decoding:
        """How the model's images are to be read."""
        stored = self.describe().get("decoding")
        return Decoding(**stored) if stored else VERSION_1

    def trained_on(self, scored: Dataset | None = None) -> np.ndarray | None:
        """The digests of the images that the model has seen. None if a version 1 run can no longer tell."""
        if self.training_images.exists():
            return trained_on.load(self.training_images)
        return trained_on.recover(self.describe(), scored)

    def will_have_seen(self, config: Config, dataset: Dataset) -> np.ndarray:
        """`trained_on` after training on `dataset`. With the images of the run that this one starts from."""
        if self.has_progress() and self.training_images.exists():
            return trained_on.load(self.training_images)
        start = expanded(config.model.weights) if config.model.weights else None
        earlier = Run(start).trained_on() if start and Run(start).description.is_file() else None
        return trained_on.united(dataset.digests, earlier)

    def will_decode(self, dataset: Dataset) -> Decoding:
        """`decoding` after training on `dataset`."""
        return self.decoding() if self.description.exists() and self.has_progress() else dataset.decoding

    def finished_weights(self) -> Path:
        self.describe()
        if not self.weights.exists():
            raise UserError(
                f"{self.folder} has no {self.weights.name} yet. Finish training: the same command resumes it."
            )
        return self.weights

    def weights_checksum(self) -> str:
        """Tells the finished model from any other. It is read from the file's header."""
        try:
            with safe_open(self.finished_weights(), "np") as file:
                return (file.metadata() or {}).get("crc32", "")
        except SafetensorError as error:
            raise UserError(f"{self.weights} cannot be read ({error})") from None

    def has_progress(self) -> bool:
        """Whether a step is stored. Until then nothing can be lost, and any command may take the folder."""
        return self.weights.exists() or any(self.checkpoints.glob("step-*"))

    def defaults_taken(self) -> dict[str, Any]:
        """The values that the run has from the defaults of its day, which it keeps when it resumes."""
        if not (self.description.exists() and self.has_progress()):
            return {}
        description = self.describe()
        return {
            key: value
            for key, value in description["settings"].items()
            if key not in description.get("given", ()) and not key.startswith(FREE_ON_RESUME)
        }

    @contextmanager
    def claim(self, config: Config, given: Collection[str], dataset: Dataset) -> Iterator[None]:
        """Begin the run, or check that it is the one that the folder holds, and keep other jobs out.

        `config` is resolved, and `given` are the keys that the user has set.
        """
        if self.folder.exists() and not self.description.exists() and not self._is_empty():
            raise UserError(f"{self.folder} holds something other than a run. Choose another run.dir.")
        if self.description.exists():
            self.describe()
        self.folder.mkdir(parents=True, exist_ok=True)
        refusal = f"Another job is using {self.folder}. Wait, or choose another run.dir."
        with locks.held_or_refused(self.folder / LOCK, refusal):
            self._begin(config, given, dataset)
            yield

    def append_metrics(self, rows: list[dict[str, Any]]) -> None:
        with self.metrics.open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        """The whole rows so far; a job may be writing the next."""
        if self.metrics.exists():
            with self.metrics.open("rb") as file:
                yield from (parse_json(self.metrics, line) for line in file if line.endswith(b"}\n"))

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
        total = read_json(self.timings)
        for stage, value in seconds.items():
            total[stage] = round(total.get(stage, 0) + value, 3)
        write_json(self.timings, total)
        return total

    def _is_empty(self) -> bool:
        return self.folder.is_dir() and all(
            path.name.startswith(LOCK) or path.suffix == PARTIAL for path in self.folder.iterdir()
        )

    def _begin(self, config: Config, given: Collection[str], dataset: Dataset) -> None:
        settings = {key: _public(value) for key, value in config.flat().items()}
        data = {"images": dataset.images_fingerprint, "labels": dataset.labels_fingerprint}
        weights = {key: _digest(config.flat()[key]) for key in WEIGHTS_KEYS}
        if self.has_progress():
            given = self.describe().get("given", ())
            self._check_unchanged(settings, data)
            weights = self._check_weights(settings, weights)
        for abandoned in self.folder.glob(f"**/.*{PARTIAL}"):
            abandoned.unlink()
        description: dict[str, Any] = {
            "format": FORMAT,
            "version": VERSION,
            "settings": settings,
            "given": sorted(given),
            "data": data,
            "weights": weights,
            "locations": {
                "train": dataset.location,
                "val": str(Location.parse(config.data.val)) if config.data.val else None,
                "backbone": _absolute(config.exposure.weights),
                "cache": _absolute(config.exposure.cache_dir),
            },
            "decoding": vars(self.will_decode(dataset)),
            "images": len(dataset),
            "classes": [entry.record() for entry in dataset.classes],
            "positives": dataset.labels.positive_counts().tolist(),
            "negatives": dataset.labels.negative_counts().tolist(),
        }
        write_json(self.description, description)
        trained_on.save(self.training_images, self.will_have_seen(config, dataset))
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

    def _check_weights(self, settings: dict[str, Any], now: dict[str, str | None]) -> dict[str, str | None]:
        """The digests that the run began with. A file may be gone, since checkpoints hold all the model."""
        before = self.describe().get("weights", now)
        for key, digest in now.items():
            if digest and before[key] and digest != before[key]:
                raise UserError(
                    f"{key}={settings[key]} has changed since {self.folder} began with it. "
                    "Restore it to resume, or choose another run.dir."
                )
        return before


def weights_file(setting: str | None) -> Path | None:
    """The file that `model.weights` or `exposure.weights` stands for: itself, or a run's model."""
    if not setting:
        return None
    path = expanded(setting)
    if path.is_dir():
        return Run(path).finished_weights()
    if not path.is_file():
        raise UserError(
            f"The weights file {redact(setting)} does not exist. Give a local file or run folder."
        )
    return path


def _digest(setting: str | None) -> str | None:
    try:
        return checksum(file) if (file := weights_file(setting)) else None
    except UserError:  # Whatever needs the file will say so.
        return None


def _absolute(setting: str | None) -> str | None:
    return _public(setting if not setting or "://" in setting else str(expanded(setting).absolute()))


def _public(value: Any) -> Any:
    return redact(value) if isinstance(value, str) and "://" in value else value
