"""Commands that make and describe data sets."""

import json
from pathlib import Path
from typing import Annotated

import typer

from launcher.commands import data_flags as flags
from sharding.errors import UserError
from sharding.options import Protocol, Reading


def inspect(
    dataset: flags.Source,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also read every image against its checksum.")
    ] = False,
) -> None:
    """Show a data set's counts, label density and rarest classes."""
    from sharding import describe
    from sharding.dataset import Dataset

    opened = Dataset.open(dataset)
    if verify:
        describe.verify(opened)
    facts = describe.describe(opened)
    print(json.dumps(facts, indent=2) if as_json else describe.as_text(facts))


def mask(
    dataset: flags.Source,
    protocol: Annotated[Protocol, typer.Option(help="Which labels stay known.")],
    out: flags.Out,
    keep: Annotated[
        float | None, typer.Option(help="The share to keep, where the protocol takes one.")
    ] = None,
    per_class: Annotated[
        int | None, typer.Option(help="Labels to keep of each class, for per-class and spot-check.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same mask.")] = 0,
    checks: Annotated[int | None, typer.Option(min=1, help="Labels to keep, for likeliest.")] = None,
    scores: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `predict --top-k 0`, where a model chooses.")
    ] = None,
    onto: Annotated[
        str | None, typer.Option(metavar="DATASET", help="An earlier mask, whose labels stay known too.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="Label only this class anew. Repeatable.")
    ] = None,
) -> None:
    """Hide labels. The new data set shares the images of the old one."""
    from sharding import masks

    print(
        masks.mask(
            dataset,
            out,
            protocol,
            keep,
            per_class,
            seed,
            checks=checks,
            scores=scores,
            onto=onto,
            only=only or (),
        )
    )


def relabel(
    dataset: flags.Source,
    labels: Annotated[
        Path, typer.Option(metavar="FILE", help="A table, or an export of Label Studio or CVAT.")
    ],
    out: flags.Out,
    classes: Annotated[Path | None, typer.Option(metavar="FILE", help="Classes to add or describe.")] = None,
    minus_one: flags.MinusOneMeans = None,
    blank: flags.BlankMeans = None,
    image_column: flags.ImageColumn = None,
    label_column: flags.LabelColumns = None,
    value_column: flags.ValueColumn = None,
    class_column: flags.ClassColumns = None,
    ignore_column: flags.IgnoreColumns = None,
    tag_separator: flags.TagSeparator = None,
    skip_missing: flags.SkipMissing = False,
) -> None:
    """Add or correct labels, or make them unknown. The new data set shares the images of the old one."""
    from sharding.relabel import relabel

    columns = (
        image_column,
        label_column or (),
        value_column,
        class_column or (),
        ignore_column or (),
        tag_separator,
    )
    print(
        relabel(dataset, labels, out, classes, Reading(False, minus_one, blank, None, *columns), skip_missing)
    )


def merge(
    datasets: Annotated[list[str], typer.Argument(metavar="DATASET...", help="Two data sets or more.")],
    out: flags.Out,
) -> None:
    """Join data sets without copying their images. Labels in conflict become unknown."""
    from sharding.merge import merge

    print(merge(datasets, out))


def split(
    dataset: flags.Source,
    out_train: Annotated[
        str, typer.Option(metavar="DATASET", help="A new folder or URL for the training set.")
    ],
    out_val: Annotated[str, typer.Option(metavar="DATASET", help="And one for the validation set.")],
    val_share: Annotated[float, typer.Option(help="The share of the images to hold out.")] = 0.2,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same split.")] = 0,
) -> None:
    """Hold out images for validation, without copying them. Duplicates stay together."""
    from sharding.split import split

    print(*split(dataset, out_train, out_val, val_share, seed), sep="\n")


def labels(
    dataset: flags.Source,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new .csv or .parquet file.")],
    classes_out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the classes to this .csv file.")
    ] = None,
    positives_only: Annotated[
        bool, typer.Option("--positives-only", help="Leave the negatives out.")
    ] = False,
    overwrite: flags.Overwrite = False,
) -> None:
    """Write a data set's known labels as image,label,value."""
    from dist_train.inference import tables
    from sharding import label_export
    from sharding.dataset import Dataset

    tables.check_output(out, overwrite)
    if classes_out:
        tables.check_output(classes_out, overwrite, (".csv",))
        if classes_out.absolute() == out.absolute():
            raise UserError("--out and --classes-out are the same file. Give two.")
    opened, count = Dataset.open(dataset), 0
    with tables.table_writer(out, label_export.label_schema(opened)) as append:
        for frame in label_export.label_frames(
            opened, lambda texts: tables.text_column(out, texts), positives_only
        ):
            append(frame)
            count += frame["value"].count()
    if classes_out:
        tables.write_table(classes_out, label_export.class_frame(opened))
    print(f"Wrote {count:,} labels of {len(opened):,} images to {out}")
