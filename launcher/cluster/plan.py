"""A job as it is handed to a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dist_train.config.parsing import parse
from sharding.errors import UserError

PATHS = ("data.train", "data.val", "data.cache_dir", "exposure.cache_dir", "run.dir")
GPU_CORES = 8


@dataclass(frozen=True)
class Plan:
    settings: dict[str, Any]
    """All that the user gave, with whole paths: a later edit of the YAML file cannot reach a waiting job."""
    nodes: int
    ranks: int
    """On each node, like `gpus` and `cpus`."""
    gpus: int
    cpus: int

    @classmethod
    def make(cls, words: Sequence[str], nodes: int, ranks: int, cpus_per_rank: int | None) -> Self:
        from dist_train import losses

        config = parse(words)
        losses.named(config.loss.name)
        settings = config.given()
        for key in ("data.train", "run.dir"):
            if not settings.get(key):
                raise UserError(f"{key} is not set. Add {key}=FOLDER, on storage that all nodes share.")
        if "://" in settings["run.dir"]:
            raise UserError("run.dir is a URL. Give a folder on storage that all nodes share.")
        for key in PATHS:
            if settings.get(key) and "://" not in settings[key]:
                settings[key] = Path(settings[key]).expanduser().absolute()
        gpus = 0 if config.engine.device == "cpu" else ranks
        if gpus:  # With `auto`, a rank that finds no GPU would train on the CPU, in a job that pays for GPUs.
            settings["engine.device"] = "cuda"
        settings.setdefault("exposure.actors", nodes * max(gpus, 1))
        return cls(settings, nodes, ranks, gpus, ranks * (cpus_per_rank or (GPU_CORES if gpus else 1)))

    def words(self) -> list[str]:
        return [f"{key}={'' if value is None else value}" for key, value in self.settings.items()]
