"""Scoring files, folders and data sets into a table."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import torch

from dist_train.evaluation.evaluator import rank_batches
from dist_train.evaluation.metrics import logits_of
from dist_train.inference import tables
from dist_train.inference.thresholds import Thresholds
from dist_train.inference.trained import TrainedModel
from dist_train.runtime.loading import inference_batch
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.images import find_images
from sharding.manifest import MANIFEST
from sharding.parallel import ordered_map
from sharding.progress import progress

DEFAULT_TOP_K = 5
WRITE_ROWS = 1 << 17
"""Rows and images that wait to be written: about one Parquet row group."""


@dataclass
class Counts:
    images: int = 0
    rows: int = 0
    unreadable: int = 0


def predict(
    trained: TrainedModel,
    inputs: Sequence[str],
    out: Path,
    top_k: int | None = None,
    threshold: float | None = None,
    decide: bool = False,
) -> Counts:
    """Write each image's `top_k` classes (0: all) that reach `threshold`, best first.

    With `decide`, only classes that reach the run's own thresholds take part.
    """
    cuts = _stored_cuts(trained) if decide else None
    if top_k is None:
        top_k = DEFAULT_TOP_K if threshold is None and not decide else 0
    width = min(top_k or len(trained.classes), len(trained.classes))
    sources = [_source(trained, text) for text in dict.fromkeys(inputs)]
    rows, counts = _Rows(trained, out), Counts()
    with (
        tables.table_writer(out, rows.schema) as append,
        progress("Predicting", sum(map(len, sources))) as advance,
    ):

        def skip(error: UserError) -> None:
            print(f"Skipped {error}", file=sys.stderr)
            counts.unreadable += 1
            advance(1)

        for source in sources:
            batches = (
                _stored(trained, source, len(sources) > 1)
                if isinstance(source, Dataset)
                else _loose(trained, source, skip)
            )
            for names, pixels in batches:
                logits = trained.logits(pixels)
                if cuts is not None:
                    logits = logits.masked_fill(logits < cuts, -torch.inf)
                logits, columns = logits.topk(width)
                scores = logits.sigmoid().masked_fill(logits.isinf(), -1)
                counts.rows += rows.add(names, columns.cpu().numpy(), scores.cpu().numpy(), threshold)
                counts.images += len(names)
                advance(len(names))
                if rows.waiting >= WRITE_ROWS:
                    append(rows.take())
        if not counts.images:
            raise UserError(f"None of the {counts.unreadable:,} files could be read. Give image files.")
        if rows.waiting:
            append(rows.take())
    return counts


class _Rows:
    """Rows that wait to be written, as numbers. `name` is a column only where it adds to the id."""

    def __init__(self, trained: TrainedModel, out: Path) -> None:
        self.out = out
        self.ids = tables.text_column(out, [entry.id for entry in trained.classes])
        self.names = tables.text_column(out, [entry.name for entry in trained.classes])
        self.schema = pl.Schema({"image": pl.String, "label": pl.String, "score": pl.Float32})
        if not self.names.equals(self.ids):
            self.schema["name"] = pl.String
        self.images: list[str] = []
        self.parts: list[tuple[np.ndarray, ...]] = []
        self.waiting = 0

    def add(self, images: list[str], columns: np.ndarray, scores: np.ndarray, threshold: float | None) -> int:
        row, rank = np.nonzero(scores >= (threshold or 0))
        self.parts.append((row + len(self.images), columns[row, rank], scores[row, rank]))
        self.images += images
        self.waiting += len(row) + len(images)
        return len(row)

    def take(self) -> pl.DataFrame:
        row, column, score = map(np.concatenate, zip(*self.parts, strict=True))
        images = tables.text_column(self.out, self.images)
        self.images, self.parts, self.waiting = [], [], 0
        columns = {
            "image": images[row],
            "label": self.ids[column],
            "score": score,
            "name": self.names[column],
        }
        return pl.DataFrame(columns).select(self.schema.names())


def _stored_cuts(trained: TrainedModel) -> torch.Tensor:
    if not (stored := Thresholds.load(trained.run)):
        raise UserError(
            f"{trained.run.folder} has no thresholds to decide by. Set them with `softexposure thresholds`, "
            "or give one for all classes with --threshold."
        )
    cuts = logits_of(stored.scores(), len(trained.classes))
    return torch.tensor(cuts, dtype=torch.float32, device=trained.world.device)


def _source(trained: TrainedModel, text: str) -> Dataset | list[str]:
    """A data set, or the paths of image files."""
    if "://" in text or (Path(text, MANIFEST).is_file() and Path(text, "labels").is_dir()):
        return trained.open(text)
    if not os.path.lexists(text):
        raise UserError(f"{text} does not exist. Give image files, folders or a data set.")
    if not Path(text).is_dir():
        return [text]
    if not (names := find_images(text)):
        raise UserError(f"{text} holds no images. Give image files, folders or a data set.")
    return [str(Path(text, name)) for name in names]


def _stored(
    trained: TrainedModel, dataset: Dataset, qualified: bool
) -> Iterator[tuple[list[str], torch.Tensor]]:
    prefix = f"{dataset.location}/" if qualified else ""
    for batch in trained.loader(dataset).scan(rank_batches(len(dataset), trained.world)):
        yield [prefix + name for name in dataset.names(batch.ids)], batch.images


def _loose(
    trained: TrainedModel, files: list[str], skip: Callable[[UserError], None]
) -> Iterator[tuple[list[str], torch.Tensor]]:
    size = inference_batch(trained.world.device)

    def read(start: int) -> tuple[dict[str, np.ndarray], list[UserError]]:
        pixels, errors = {}, []
        for file in files[start : start + size]:
            try:
                pixels[file] = trained.read(Path(file))
            except UserError as error:
                errors.append(error)
        return pixels, errors

    for pixels, errors in ordered_map(read, range(0, len(files), size)):
        for error in errors:
            skip(error)
        if pixels:
            yield list(pixels), trained.stack(list(pixels.values()))
