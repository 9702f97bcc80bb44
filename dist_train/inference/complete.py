"""A data set's tags in full: its known positives, and the model's where nothing is known."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from dist_train.evaluation.evaluator import model_columns
from dist_train.evaluation.metrics import logits_of
from dist_train.inference import tables
from dist_train.inference.scan import ScoredBatch, scan
from dist_train.inference.trained import TrainedModel
from dist_train.runtime.agreement import check_shared
from sharding.atomic import PARTIAL
from sharding.dataset import Dataset

SOURCES = ("known", "predicted")
SEPARATOR = "|"
WRITE_ROWS = 1 << 17
"""Rows that wait to be written: about one Parquet row group."""


@dataclass(frozen=True)
class Added:
    known: int
    predicted: int


def complete(
    trained: TrainedModel, dataset: Dataset, out: Path, threshold: float | np.ndarray, wide: bool = False
) -> Added:
    """All ranks call it. Each streams its batches to a file, and the main rank deals them back into order."""
    world, rows = trained.world, _Rows(trained, dataset, out, threshold, wide)
    check_shared(out.parent, "--out", world)
    scratch = out.with_name(world.run_on_main(lambda: f".{out.name}.{uuid.uuid4().hex[:8]}{PARTIAL}"))
    parts, batches = [scratch / str(rank) for rank in range(world.size)], scan(trained, dataset)

    def write_own() -> np.ndarray:
        scratch.mkdir(exist_ok=True)
        schema = pl.DataFrame(schema=rows.schema).to_arrow().schema
        with parts[world.rank].open("wb") as file, pa.ipc.new_stream(file, schema) as stream:
            for batch in batches:
                table = rows.of(batch).to_arrow()
                stream.write_batch(pa.record_batch([c.combine_chunks() for c in table.columns], schema))
        return rows.counts

    def join() -> None:
        with tables.table_writer(out, rows.schema) as append:
            for frame in _in_order(parts):
                append(frame)

    try:
        counts = np.sum(world.gather(write_own), 0)
        world.run_on_main(join)
    finally:
        if world.is_main:
            shutil.rmtree(scratch, ignore_errors=True)
    return Added(*map(int, counts))


class _Rows:
    def __init__(
        self, trained: TrainedModel, dataset: Dataset, out: Path, threshold: float | np.ndarray, wide: bool
    ) -> None:
        self.dataset, self.out, self.wide = dataset, out, wide
        self.shared = model_columns(dataset, trained.classes) >= 0
        self.cuts = logits_of(threshold, len(trained.classes))
        self.labels = [entry.id for entry in dataset.classes]
        self.as_json = any(SEPARATOR in label for label in self.labels)
        self.ids = tables.text_column(out, self.labels)
        self.names = tables.text_column(out, [entry.name for entry in dataset.classes])
        self.counts = np.zeros(len(SOURCES), np.int64)
        self.schema = pl.Schema(dict.fromkeys(["image", "tags", *SOURCES], pl.String))
        if not wide:
            named = {} if self.names.equals(self.ids) else {"name": pl.String}
            self.schema = pl.Schema(
                {"image": pl.String, "label": pl.String, "score": pl.Float32, "source": pl.String} | named
            )

    def of(self, batch: ScoredBatch) -> pl.DataFrame:
        """An image's known tags come first, and then the others, best first."""
        labels = self.dataset.labels.dense(batch.ids)
        logits, tagged = np.full(labels.shape, np.nan, np.float32), labels > 0
        logits[:, self.shared] = batch.logits
        tagged[:, self.shared] |= (batch.labels == 0) & (batch.logits >= self.cuts[batch.columns])
        row, label = np.nonzero(tagged)
        order = np.lexsort((-logits[row, label], -labels[row, label], row))
        row, label = row[order], label[order]
        source = (labels[row, label] == 0).astype(np.int64)
        self.counts += np.bincount(source, minlength=len(SOURCES))
        images = tables.text_column(self.out, self.dataset.names(batch.ids))
        if self.wide:
            chosen = {"tags": source >= 0} | {name: source == at for at, name in enumerate(SOURCES)}
            lists = {name: self._lists(row[own], label[own], len(images)) for name, own in chosen.items()}
            return pl.DataFrame({"image": images} | lists)
        with np.errstate(over="ignore"):
            scores = pl.Series(1 / (1 + np.exp(-logits[row, label]))).fill_nan(None)
        columns = {"image": images[row], "label": self.ids[label], "name": self.names[label], "score": scores}
        return pl.DataFrame(columns | {"source": pl.Series(SOURCES)[source]}).select(self.schema.names())

    def _lists(self, row: np.ndarray, label: np.ndarray, images: int) -> pl.Series:
        lists = [
            [self.labels[at] for at in own] for own in np.split(label, row.searchsorted(range(1, images)))
        ]
        cells = [
            json.dumps(own, ensure_ascii=False) if self.as_json else SEPARATOR.join(own) for own in lists
        ]
        return tables.text_column(self.out, cells)


def _in_order(parts: list[Path]) -> Iterator[pl.DataFrame]:
    """Batches were dealt to the ranks in turn."""
    with ExitStack() as files:
        streams = [pa.ipc.open_stream(files.enter_context(part.open("rb"))) for part in parts]
        waiting, count = [], 0
        for turn in zip_longest(*streams):
            filled = [batch for batch in turn if batch is not None and batch.num_rows]
            waiting += filled
            count += sum(batch.num_rows for batch in filled)
            if count >= WRITE_ROWS:
                yield pl.DataFrame(pa.Table.from_batches(waiting))
                waiting, count = [], 0
        if waiting:
            yield pl.DataFrame(pa.Table.from_batches(waiting))
