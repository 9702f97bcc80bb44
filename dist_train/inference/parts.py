"""A table of results that all ranks compute together, and that a stopped command goes on with.

Runs of batches are kept as Arrow files in a hidden folder beside the table, and joined at the end.
"""

import itertools
import json
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from dist_train.inference import tables
from dist_train.inference.trained import TrainedModel
from dist_train.runtime.agreement import check_shared
from dist_train.runtime.files import read_json, write_json
from dist_train.runtime.loading import inference_batch
from sharding import locks
from sharding.atomic import atomic
from sharding.errors import UserError

log = logging.getLogger(__name__)
MAX_PART = 64
"""Batches that a stop can cost a rank."""
WRITE_ROWS = 1 << 17
"""Rows that wait to be written: about one Parquet row group."""
Piece = tuple[pl.DataFrame, dict[str, int]]
"""A batch's rows, and what to count of it."""


def write(
    trained: TrainedModel,
    out: Path,
    schema: pl.Schema,
    inputs: dict[str, Any],
    batches: int,
    compute: Callable[[list[int]], Iterator[Piece]],
    check: Callable[[Counter[str]], None] = lambda counts: None,
) -> Counter[str]:
    """Write `out`, unless `check` refuses the summed counts, and return those. All ranks call it.

    `compute` gives a piece for each of a list of batch numbers. Earlier parts are used if the model and
    `inputs`, which must name all else that the rows depend on, are the same.
    """
    world, folder = trained.world, out.with_name(f".{out.name}.parts")
    size = min(max(batches // 32, 1), MAX_PART)
    parts = {folder / str(start): range(batches)[start : start + size] for start in range(0, batches, size)}
    check_shared(out.parent, "--out", world)

    def begin() -> list[Path]:
        folder.mkdir(exist_ok=True)
        refusal = f"Another command is writing {out}. Wait for it, or choose another name."
        stack.enter_context(locks.held_or_refused(folder / "lock", refusal))
        model = [
            trained.run.weights_checksum(),
            trained.network.describe_precision(),
            inference_batch(world.device),
        ]
        _discard_unless(folder, json.dumps([model, inputs]))
        missing = [part for part in parts if not part.with_suffix(".json").exists()]
        if len(missing) < len(parts):
            log.info(f"Resuming: {1 - len(missing) / len(parts):.0%} is done")
        return missing

    def compute_own() -> None:
        pieces = compute([batch for part in own for batch in parts[part]])
        for part in own:
            _save(part, schema, itertools.islice(pieces, len(parts[part])))
        next(pieces, None)  # It closes its loader and its progress bar.

    def finish() -> Counter[str]:
        counts = sum((Counter(read_json(part.with_suffix(".json"))) for part in parts), Counter[str]())
        try:
            check(counts)
        except UserError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        _join(list(parts), out, schema)
        shutil.rmtree(folder, ignore_errors=True)
        return counts

    with ExitStack() as stack:
        own = world.run_on_main(begin)[world.rank :: world.size]
        world.gather(compute_own)
        return world.run_on_main(finish)


def _discard_unless(folder: Path, description: str) -> None:
    file = folder / "inputs"
    if not (file.exists() and file.read_text() == description):
        for stale in folder.glob("[0-9]*"):
            stale.unlink()
        with atomic(file) as scratch:
            scratch.write_text(description)


def _save(part: Path, schema: pl.Schema, pieces: Iterator[Piece]) -> None:
    """The counts are written last, and mark the part as whole."""
    counts, options = Counter[str](), pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    columns = pl.DataFrame(schema=schema).to_arrow().schema
    with atomic(part) as scratch, pa.ipc.new_stream(str(scratch), columns, options=options) as stream:
        for rows, counted in pieces:
            stream.write_table(rows.to_arrow())
            counts.update(counted)
    write_json(part.with_suffix(".json"), counts)


def _join(parts: list[Path], out: Path, schema: pl.Schema) -> None:
    waiting, rows = [], 0
    with tables.table_writer(out, schema) as append:
        for part in parts:
            with pa.ipc.open_stream(part) as stream:
                for batch in stream:
                    waiting.append(batch)
                    if (rows := rows + batch.num_rows) >= WRITE_ROWS:
                        append(pl.DataFrame(pa.Table.from_batches(waiting)))
                        waiting, rows = [], 0
        if rows:
            append(pl.DataFrame(pa.Table.from_batches(waiting)))
