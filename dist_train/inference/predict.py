"""Scoring files, folders and data sets into a table."""

import hashlib
import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import torch

from dist_train.evaluation.metrics import logits_of
from dist_train.inference import parts, tables
from dist_train.inference.thresholds import Thresholds
from dist_train.inference.trained import TrainedModel
from dist_train.runtime.loading import all_batches
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.images import find_images
from sharding.manifest import MANIFEST
from sharding.parallel import ordered_map
from sharding.progress import progress

DEFAULT_TOP_K = 5


class _Images(NamedTuple):
    """The readable images of a batch."""

    names: list[str]
    pixels: torch.Tensor | None


def predict(
    trained: TrainedModel,
    inputs: Sequence[str],
    out: Path,
    top_k: int | None = None,
    threshold: float | None = None,
    decide: bool = False,
) -> Counter[str]:
    """Write each image's `top_k` classes (0: all) that reach `threshold`, best first. All ranks call it.

    With `decide`, only classes that reach the run's own thresholds take part. Returns the numbers of `rows`,
    `images` and `unreadable` files.
    """
    if top_k is None:
        top_k = DEFAULT_TOP_K if threshold is None and not decide else 0
    rows = _Rows(trained, out, top_k, threshold or 0, _stored_cuts(trained) if decide else None)
    sources = _sources(trained, list(dict.fromkeys(inputs)))
    batches = [(source, ids) for source in sources for ids in all_batches(len(source), trained.world)]

    def compute(numbers: list[int]) -> Iterator[parts.Piece]:
        own = [batches[number] for number in numbers]
        with progress("Predicting", sum(len(ids) for _, ids in own), show=trained.world.is_main) as advance:
            for source, pairs in itertools.groupby(own, lambda pair: pair[0]):
                ranges = [ids for _, ids in pairs]
                for ids, images in zip(ranges, source.read(ranges), strict=True):
                    table, read = rows.of(images), len(images.names)
                    advance(len(ids))
                    yield table, {"rows": len(table), "images": read, "unreadable": len(ids) - read}

    def check(counts: Counter[str]) -> None:
        if not counts["images"]:
            raise UserError(f"None of the {counts['unreadable']:,} files could be read. Give image files.")

    described = trained.world.run_on_main(lambda: [source.describe() for source in sources])
    cuts = None if rows.cuts is None else rows.cuts.tolist()
    settings = {"predict": described, "top_k": top_k, "threshold": threshold, "cuts": cuts}
    return parts.write(trained, out, rows.schema, settings, len(batches), compute, check)


class _Rows:
    """`name` is a column only where it adds to the id."""

    def __init__(
        self, trained: TrainedModel, out: Path, top_k: int, threshold: float, cuts: torch.Tensor | None
    ) -> None:
        self.trained, self.out, self.threshold, self.cuts = trained, out, threshold, cuts
        self.width = min(top_k or len(trained.classes), len(trained.classes))
        self.ids = tables.text_column(out, [entry.id for entry in trained.classes])
        self.names = tables.text_column(out, [entry.name for entry in trained.classes])
        self.schema = pl.Schema({"image": pl.String, "label": pl.String, "score": pl.Float32})
        if not self.names.equals(self.ids):
            self.schema["name"] = pl.String

    def of(self, images: _Images) -> pl.DataFrame:
        if images.pixels is None:
            return pl.DataFrame(schema=self.schema)
        logits = self.trained.logits(images.pixels)
        if self.cuts is not None:
            logits = logits.masked_fill(logits < self.cuts, -torch.inf)
        logits, columns = logits.topk(self.width)
        scores = logits.sigmoid().masked_fill(logits.isinf(), -1).cpu().numpy()
        row, rank = np.nonzero(scores >= self.threshold)
        column = columns.cpu().numpy()[row, rank]
        found = {
            "image": tables.text_column(self.out, images.names)[row],
            "label": self.ids[column],
            "score": scores[row, rank],
            "name": self.names[column],
        }
        return pl.DataFrame({name: found[name] for name in self.schema})


def _stored_cuts(trained: TrainedModel) -> torch.Tensor:
    if not (stored := Thresholds.load(trained.run)):
        raise UserError(
            f"{trained.run.folder} has no thresholds to decide by. Set them with `softexposure thresholds`, "
            "or give one for all classes with --threshold."
        )
    cuts = logits_of(stored.scores(), len(trained.classes))
    return torch.tensor(cuts, dtype=torch.float32, device=trained.world.device)


class _Stored:
    def __init__(self, trained: TrainedModel, dataset: Dataset, qualified: bool) -> None:
        self.dataset, self.loader = dataset, trained.loader(dataset)
        self.prefix = f"{dataset.location}/" if qualified else ""

    def __len__(self) -> int:
        return len(self.dataset)

    def describe(self) -> list[str]:
        return [self.prefix, self.dataset.location, self.dataset.images_fingerprint]

    def read(self, batches: list[range]) -> Iterator[_Images]:
        for batch in self.loader.scan(batches):
            yield _Images([self.prefix + name for name in self.dataset.names(batch.ids)], batch.images)


class _Loose:
    def __init__(self, trained: TrainedModel, files: list[str]) -> None:
        self.trained, self.files = trained, files

    def __len__(self) -> int:
        return len(self.files)

    def describe(self) -> list[str]:
        digest = hashlib.sha256()
        for file in self.files:
            digest.update(os.fsencode(file) + b"\0")
            with suppress(OSError):
                status = Path(file).stat()
                digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
        return [digest.hexdigest()]

    def read(self, batches: list[range]) -> Iterator[_Images]:
        for pixels, errors in ordered_map(self._decode, batches):
            for error in errors:
                print(f"Skipped {error}", file=sys.stderr)
            yield _Images(list(pixels), self.trained.stack(list(pixels.values())) if pixels else None)

    def _decode(self, batch: range) -> tuple[dict[str, np.ndarray], list[UserError]]:
        pixels, errors = {}, []
        for file in self.files[batch.start : batch.stop]:
            try:
                pixels[file] = self.trained.read(Path(file))
            except UserError as error:
                errors.append(error)
        return pixels, errors


def _sources(trained: TrainedModel, inputs: list[str]) -> list[_Stored | _Loose]:
    """In the order given. Files that follow each other share their batches."""
    sources: list[_Stored | _Loose] = []
    listed = trained.world.run_on_main(lambda: list(map(_files, inputs)))
    for stored, group in itertools.groupby(zip(inputs, listed, strict=True), lambda pair: pair[1] is None):
        if stored:
            sources += [_Stored(trained, trained.open(text), len(inputs) > 1) for text, _ in group]
        else:
            sources.append(
                _Loose(trained, list(dict.fromkeys(file for _, some in group for file in some or ())))
            )
    return sources


def _files(text: str) -> list[str] | None:
    """The paths of the image files, or None for a data set."""
    if "://" in text or (Path(text, MANIFEST).is_file() and Path(text, "labels").is_dir()):
        return None
    if not os.path.lexists(text):
        raise UserError(f"{text} does not exist. Give image files, folders or a data set.")
    if not Path(text).is_dir():
        return [text]
    if not (names := find_images(text)):
        raise UserError(f"{text} holds no images. Give image files, folders or a data set.")
    return [str(Path(text, name)) for name in names]
