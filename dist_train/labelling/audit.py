"""Drawing an audit, and the record of it that the run keeps, so that answers need no second pass."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from dist_train.evaluation.evaluator import model_columns
from dist_train.evaluation.metrics import logits_of
from dist_train.inference.scan import ScoredBatch, scan
from dist_train.inference.thresholds import in_force
from dist_train.inference.trained import TrainedModel
from dist_train.labelling.audit_sample import STRATA, Reservoir, draw
from dist_train.labelling.census import Census
from dist_train.runs.folder import Run
from sharding.atomic import atomic
from sharding.dataset import Dataset
from sharding.digests import among
from sharding.errors import UserError


@dataclass(frozen=True)
class Audit:
    about: dict[str, Any]
    """The model's checksum, and the data set's location, fingerprints, size and classes."""
    checks: list[tuple[str, int, int, int]]
    """Each one's image name, class in the data set, model output, and bin of the score."""
    census: Census

    def save(self, run: Run) -> None:
        record = json.dumps({"about": self.about, "checks": self.checks}).encode()
        run.audits.mkdir(exist_ok=True)
        name = f"{hashlib.sha256(record).hexdigest()[:16]}.npz"
        with atomic(run.audits / name) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, record=np.frombuffer(record, np.uint8), counts=self.census.counts)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with np.load(path, allow_pickle=False) as stored:
                record, counts = json.loads(stored["record"].tobytes()), stored["counts"]
            return cls(record["about"], list(map(tuple, record["checks"])), Census(counts))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
            raise UserError(f"{path} is damaged. Restore it or delete it.") from None


def audit(trained: TrainedModel, dataset: Dataset, checks: int, seed: int) -> tuple[Audit, pl.DataFrame]:
    """The record, and the rows to fill in. A score would sway the answer, so they hold none.

    All ranks call it.
    """
    world, reservoir = trained.world, Reservoir(checks, seed)
    cuts, batches = logits_of(in_force(trained.run), len(trained.classes)), scan(trained, dataset)

    def sampled() -> Iterator[ScoredBatch]:
        for batch in batches:
            reservoir.add(batch)
            yield batch

    census = Census.of(sampled(), len(trained.classes), world)
    if not census.unknown.any():
        raise UserError(
            f"{dataset.location} has no unknown label to check. Score it with `evaluate --data` instead."
        )
    for rank, theirs in enumerate(world.gather(lambda: reservoir.first(np.full(STRATA, checks)))):
        if rank != world.rank:
            reservoir.merge(theirs)
    drawn, probabilities = draw(reservoir, census, cuts)
    place = {column: at for at, column in enumerate(model_columns(dataset, trained.classes).tolist())}
    names, labels = dataset.names(drawn["image"]), [place[column] for column in drawn["column"].tolist()]
    seen = trained.run.trained_on(dataset)
    about = {
        "weights": trained.run.weights_checksum(),
        "location": dataset.location,
        "fingerprints": [dataset.images_fingerprint, dataset.labels_fingerprint],
        "images": len(dataset),
        "training_images": None if seen is None else int(among(dataset.digests, seen).sum()),
        "classes": [[entry.id, entry.name] for entry in dataset.classes],
    }
    rows = {
        "image": names,
        "label": [dataset.classes[at].id for at in labels],
        "value": pl.Series([None] * len(names), dtype=pl.Int8),
        "name": [dataset.classes[at].name for at in labels],
        "probability": probabilities,
    }
    recorded = list(zip(names, labels, drawn["column"].tolist(), drawn["bin"].tolist(), strict=True))
    return Audit(about, recorded, census), pl.DataFrame(rows)
