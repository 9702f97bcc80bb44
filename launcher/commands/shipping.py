"""Commands that lead from a trained model to tags of a stated precision."""

from typing import Annotated

from typer import Option

from launcher.commands.data_flags import Overwrite
from launcher.commands.model import (
    AuditFiles,
    Data,
    PerClass,
    Ranks,
    RunFolder,
    Settings,
    Table,
    _changes,
    _spread,
    check_one_source,
)
from sharding.errors import UserError

MAX_CHECKS = 20_000
"""As many as a review page holds."""
DEFAULT_PRECISION = 0.8


def audit(
    run: RunFolder,
    data: Data,
    out: Table,
    checks: Annotated[int, Option(min=1, max=MAX_CHECKS, help="How many unknown labels to draw.")] = 300,
    seed: Annotated[
        int | None, Option(min=0, help="Default: the number of audits that the run has drawn so far.")
    ] = None,
    ranks: Ranks = 1,
    settings: Settings = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw a random sample of unknown labels to check, which shows how good the model is."""
    from dist_train.inference import tables

    tables.check_output(out, overwrite)
    changes = _changes(settings)
    _spread(ranks)
    from dist_train.inference.trained import open_run
    from dist_train.labelling.audit import audit

    with open_run(run, changes) as trained:
        world = trained.world
        earlier = world.run_on_main(lambda: len(list(trained.run.audits.glob("*.npz"))))
        record, rows = audit(trained, trained.open(data), checks, earlier if seed is None else seed)
        world.run_on_main(lambda: record.save(trained.run))
        world.run_on_main(lambda: tables.write_table(out, rows))
        if world.is_main:
            print(
                f"Wrote {len(rows):,} checks, drawn from {record.census.unknown.sum():,} unknown labels, "
                f"to {out}\n"
                "Set value to 1 (present) or 0 (absent), from the top down, then give the file to "
                "`softexposure evaluate --audit`."
            )


def thresholds(
    run: RunFolder,
    data: Annotated[str | None, Option(metavar="DATASET", help="Labelled images, not trained on.")] = None,
    audit: AuditFiles = None,
    precision: Annotated[
        float | None, Option(help=f"The share of tags that must be right. Default: {DEFAULT_PRECISION}.")
    ] = None,
    f1: Annotated[bool, Option("--f1", help="Aim for each class's best F1 instead.")] = False,
    per_class: PerClass = None,
    ranks: Ranks = 1,
    settings: Settings = None,
    overwrite: Overwrite = False,
) -> None:
    """Set a threshold for each class, and store them with the run."""
    check_one_source(data, audit)
    if f1 and precision is not None:
        raise UserError("--precision and --f1 are two aims. Give one of them.")
    if precision is not None and not 0 < precision < 1:
        raise UserError(f"--precision {precision:g} is not between 0 and 1. Give one such as 0.8.")
    target = None if f1 else precision or DEFAULT_PRECISION
    import polars as pl

    from dist_train.inference import tables

    if per_class:
        tables.check_output(per_class, overwrite)
    changes = _changes(settings)
    _spread(ranks if data else 1)
    from dist_train.inference.trained import open_run
    from dist_train.labelling.thresholds import from_audit, from_data
    from dist_train.runs.folder import Run
    from launcher.commands.shipping_text import thresholds_as_text

    folder = Run(run)
    if data:
        with open_run(run, changes) as trained:
            fitted = from_data(trained, trained.open(data), target)
            if not trained.world.is_main:
                return
    else:
        fitted = from_audit(folder, audit or [], target)
    fitted.save(folder)
    if per_class:
        tables.write_table(per_class, pl.DataFrame(fitted.classes, infer_schema_length=None))
    print(f"{thresholds_as_text(fitted)}\nStored in {folder.thresholds}")


def complete(
    run: RunFolder,
    data: Data,
    out: Table,
    wide: Annotated[bool, Option("--wide", help="One row an image: image,tags,known,predicted.")] = False,
    threshold: Annotated[
        float | None, Option(help="One threshold for all classes. Default: the run's thresholds, else 0.5.")
    ] = None,
    ranks: Ranks = 1,
    settings: Settings = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a data set's tags in full, known and predicted, as image,label,score,source."""
    from dist_train.inference import tables

    tables.check_output(out, overwrite)
    changes = _changes(settings)
    _spread(ranks)
    from dist_train.evaluation.metrics import check_threshold
    from dist_train.inference.complete import complete
    from dist_train.inference.thresholds import Thresholds, in_force
    from dist_train.inference.trained import open_run
    from launcher.commands.shipping_text import promise

    check_threshold(threshold)
    with open_run(run, changes) as trained:
        dataset, used = trained.open(data), in_force(trained.run, threshold)
        added = complete(trained, dataset, out, used, wide)
        stored = Thresholds.load(trained.run) if threshold is None else None
        if trained.world.is_main:
            print(f"Wrote {added['known']:,} known and {added['predicted']:,} predicted tags to {out}")
            print(
                promise(stored)
                if stored
                else f"Tags are predicted from a score of {used:g}, at an unstated precision. "
                "`softexposure thresholds` sets one."
            )
