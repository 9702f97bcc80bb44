"""Commands that use a trained model."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from launcher.commands.data_flags import Overwrite
from sharding.errors import UserError

MAX_SUGGESTIONS = 1_000_000
FLOAT32 = {"engine.precision": "float32"}
"""Scores that people keep must not depend on the device, or differ from an export's."""
RunFolder = Annotated[Path, Argument(metavar="RUN", help="The run.dir of a finished training run.")]
Data = Annotated[str, Option(metavar="DATASET", help="A data set's folder or URL.")]
Table = Annotated[Path, Option(metavar="FILE", help="A new .csv or .parquet file.")]
Ranks = Annotated[int, Option(min=1, max=256, help="Share the images among this many ranks, one a GPU.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Such as engine.device=cpu or engine.precision=float32."),
]
AuditFiles = Annotated[
    list[Path] | None,
    Option("--audit", metavar="FILE", help="A file from `audit`, filled in. Repeat it for further audits."),
]
PerClass = Annotated[
    Path | None, Option(metavar="FILE", help="Write each class's results to this .csv or .parquet file.")
]


def evaluate(
    run: RunFolder,
    data: Annotated[str | None, Option(metavar="DATASET", help="A data set's folder or URL.")] = None,
    audit: AuditFiles = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with the fields of eval.json.")] = False,
    per_class: PerClass = None,
    min_support: Annotated[int, Option(min=1, help="Leave out classes with fewer verified positives.")] = 1,
    threshold: Annotated[
        float | None, Option(help="The score from which a class is predicted. Default: the run's, else 0.5.")
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="RUN", help="Also score this run, and tell the gain over it from noise.")
    ] = None,
    ranks: Ranks = 1,
    settings: Settings = None,
    overwrite: Overwrite = False,
) -> None:
    """Score a model on the verified labels of a data set, or on the answers to an audit."""
    check_one_source(data, audit)
    if not data:
        if per_class or against or min_support > 1:
            raise UserError(
                "--per-class, --against and --min-support need --data. An audit pools all classes."
            )
        _evaluate_audit(run, audit or [], threshold, as_json)
        return
    import polars as pl

    from dist_train.inference import tables

    if per_class:
        tables.check_output(per_class, overwrite)
    changes = _changes(settings)
    _spread(ranks)
    from dist_train.inference.comparison import compare
    from dist_train.inference.trained import open_run
    from launcher.commands.scorecard_text import as_text

    with open_run(run, changes) as trained:
        if against:
            card, gain = compare(trained, trained.beside(against, changes), data, min_support, threshold)
        else:
            card, gain = trained.evaluate(data, min_support, threshold), {}
        if per_class and trained.world.is_main:
            tables.write_table(per_class, pl.DataFrame(card.classes, infer_schema_length=None))
        summary = card.summary | gain
        if trained.world.is_main:
            print(json.dumps(summary, indent=1) if as_json else as_text(summary, against))


def predict(
    run: RunFolder,
    images: Annotated[list[str], Argument(metavar="IMAGES...", help="Image files, folders or data sets.")],
    out: Table,
    top_k: Annotated[
        int | None, Option(min=0, help="Classes an image; 0 for all. Default: 5, or all with --threshold.")
    ] = None,
    threshold: Annotated[
        float | None, Option(help="Write only scores of at least this, from 0 to 1.")
    ] = None,
    decide: Annotated[
        bool, Option("--decide", help="Write the classes that reach the run's own thresholds.")
    ] = False,
    ranks: Ranks = 1,
    settings: Settings = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the likeliest classes of each image as image,label,score."""
    from dist_train.inference import tables

    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"--threshold {threshold} is not between 0 and 1. Give one such as 0.5.")
    if decide and threshold is not None:
        raise UserError("--decide uses the run's thresholds, and --threshold your own. Give one of them.")
    tables.check_output(out, overwrite)
    changes = FLOAT32 | _changes(settings)
    _spread(ranks)
    from dist_train.inference.predict import predict
    from dist_train.inference.trained import open_run

    with open_run(run, changes) as trained:
        counts = predict(trained, images, out, top_k, threshold, decide)
        skipped = f"; skipped {counts['unreadable']:,} unreadable" if counts["unreadable"] else ""
        if trained.world.is_main:
            print(f"Wrote {counts['rows']:,} rows for {counts['images']:,} images to {out}{skipped}")


def suggest(
    run: RunFolder,
    data: Data,
    out: Table,
    missing: Annotated[int, Option(min=0, max=MAX_SUGGESTIONS, help="How many unknown labels.")] = 1000,
    wrong: Annotated[
        int, Option(min=0, max=MAX_SUGGESTIONS, help="The most known labels that are likely wrong.")
    ] = 100,
    per_class: Annotated[
        int | None, Option(min=1, help="The most of a kind for one class. Default: unknowns are spread.")
    ] = None,
    likeliest: Annotated[
        bool,
        Option("--likeliest", help="List the likeliest unknowns, not the least certain, which teach most."),
    ] = False,
    model_only: Annotated[
        bool, Option("--model-only", help="Embed nothing: rank by the model's score, without reasons.")
    ] = False,
    ranks: Ranks = 1,
    settings: Settings = None,
    overwrite: Overwrite = False,
) -> None:
    """List the labels that are most worth checking. Fill in the values, then run `relabel`."""
    from dist_train.inference import tables

    tables.check_output(out, overwrite)
    changes = _changes(settings)
    _spread(ranks)
    from dist_train.inference.trained import open_run
    from dist_train.labelling.suggest import Budget, suggest

    with open_run(run, changes) as trained:
        rows = suggest(trained, trained.open(data), Budget(missing, wrong, per_class, likeliest), model_only)
        trained.world.run_on_main(lambda: tables.write_table(out, rows))
        unknown = len(rows.filter(current="unknown"))
        if trained.world.is_main:
            print(
                f"Wrote {unknown:,} unknown and {len(rows) - unknown:,} likely wrong labels to {out}\n"
                "Set value to 1 (present) or 0 (absent) where you have checked, then give the file to "
                "`softexposure relabel`."
            )


def export(
    run: RunFolder,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
    onnx: Annotated[bool, Option(help="Write model.onnx too.")] = True,
) -> None:
    """Write the model as a folder that stock timm loads, and as ONNX."""
    from dist_train.inference.export import export
    from dist_train.inference.trained import load_run

    differences = export(load_run(run, {"engine.device": "cpu"} | FLOAT32), out, onnx)
    checks = " and ".join(f"{difference:.4f} under {name}" for name, difference in differences.items())
    print(f"On test images, the scores are those of `predict` to within {checks}")
    print(f"Wrote {out}. Load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True)")


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Up to 8 run folders, finished or not.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new .html file.")],
    data: Annotated[
        str | None,
        Option(metavar="DATASET", help="Score the runs on this set. Default: each one's data.val."),
    ] = None,
    train: Annotated[
        str | None, Option(metavar="DATASET", help="The training set, if it has moved or is remote.")
    ] = None,
    images: Annotated[bool, Option(help="Put thumbnails of errors and suggestions in the page.")] = True,
    settings: Settings = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one self-contained HTML page about one run, or comparing several."""
    from dist_train.inference import tables

    tables.check_output(out, overwrite, (".html", ".htm"))
    from dist_train.report.page import write_report
    from dist_train.report.run_summary import Request

    for note in write_report(runs, out, Request(data, train, images, _changes(settings))):
        print(note, file=sys.stderr)
    print(f"Wrote {out}")


def check_one_source(data: str | None, audit: list[Path] | None) -> None:
    if bool(data) == bool(audit):
        raise UserError("Give either --data DATASET or --audit FILE. An audit knows its own data set.")


def _evaluate_audit(run: Path, files: list[Path], threshold: float | None, as_json: bool) -> None:
    from dist_train.evaluation.metrics import check_threshold
    from dist_train.labelling.audit_summary import evaluate_audit
    from dist_train.runs.folder import Run
    from launcher.commands.shipping_text import audit_as_text

    check_threshold(threshold)
    summary = evaluate_audit(Run(run), files, threshold)
    print(json.dumps(summary, indent=1) if as_json else audit_as_text(summary))


def _changes(words: list[str] | None) -> dict[str, Any]:
    if bare := [word for word in words or [] if "=" not in word]:
        raise UserError(f"--set {bare[0]} is not KEY=VALUE. Write it like --set engine.device=cpu.")
    return {key: value or None for key, _, value in (word.partition("=") for word in words or [])}


def _spread(ranks: int) -> None:
    """Run this same command as `ranks` ranks and exit, unless this process is one of them."""
    if ranks > 1 and "WORLD_SIZE" not in os.environ:
        from launcher.cluster.local import run_ranks

        raise typer.Exit(run_ranks(sys.argv[1:], ranks))
