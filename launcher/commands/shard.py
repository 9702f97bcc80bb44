"""`softexposure shard`: a command for each importer."""

from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.commands import data_flags as flags
from sharding.options import DEFAULTS, Flavour, Options, Reading

app = typer.Typer(no_args_is_help=True, help="Make a data set from images and their labels.")


def _file(help: str) -> Any:
    return typer.Option(metavar="FILE", help=help)


@app.command()
def csv(
    out: flags.Out,
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder of images, unless the table holds them.")
    ] = None,
    labels: Annotated[
        Path | None, _file("The table, or a folder of Parquet files. Without it, give --classes.")
    ] = None,
    classes: flags.Classes = None,
    exhaustive: flags.Exhaustive = False,
    unlisted: flags.UnlistedImages = None,
    minus_one: flags.MinusOneMeans = None,
    blank: flags.BlankMeans = None,
    image_column: flags.ImageColumn = None,
    label_column: flags.LabelColumns = None,
    value_column: flags.ValueColumn = None,
    class_column: flags.ClassColumns = None,
    ignore_column: flags.IgnoreColumns = None,
    tag_separator: flags.TagSeparator = None,
    max_side: flags.MaxSide = None,
    skip_missing: flags.SkipMissing = False,
    skip_unreadable: flags.SkipUnreadable = False,
    shard_mb: flags.ShardMb = DEFAULTS.shard_mb,
) -> None:
    """From a CSV or Parquet table: a row a label, a column a class, or tags in a cell."""
    from sharding.importers.csv import shard_csv

    columns = (
        image_column,
        label_column or (),
        value_column,
        class_column or (),
        ignore_column or (),
        tag_separator,
    )
    reading = Reading(exhaustive, minus_one, blank, unlisted, *columns)
    options = Options(max_side, skip_missing, skip_unreadable, shard_mb)
    print(shard_csv(images, labels, out, classes, reading=reading, options=options))


@app.command("label-studio")
def label_studio(
    images: flags.Images,
    labels: flags.Labels,
    out: flags.Out,
    classes: flags.Classes = None,
    exhaustive: flags.Exhaustive = False,
    unlisted: flags.UnlistedImages = None,
    label_key: Annotated[
        list[str] | None, typer.Option(help="Read only the control of this name. Repeatable.")
    ] = None,
    max_side: flags.MaxSide = None,
    skip_missing: flags.SkipMissing = False,
    skip_unreadable: flags.SkipUnreadable = False,
    shard_mb: flags.ShardMb = DEFAULTS.shard_mb,
) -> None:
    """From Label Studio's JSON or JSON-MIN export."""
    from sharding.importers.annotated import shard_rows
    from sharding.importers.label_studio import read_label_studio

    reading, fields = Reading(exhaustive, unlisted=unlisted), tuple(label_key or ())
    options = Options(max_side, skip_missing, skip_unreadable, shard_mb)
    print(
        shard_rows(
            images,
            lambda names, _: read_label_studio(labels, names, exhaustive, fields),
            out,
            classes,
            reading,
            options,
        )
    )


@app.command()
def cvat(
    images: flags.Images,
    labels: flags.Labels,
    out: flags.Out,
    classes: flags.Classes = None,
    exhaustive: flags.Exhaustive = False,
    unlisted: flags.UnlistedImages = None,
    max_side: flags.MaxSide = None,
    skip_missing: flags.SkipMissing = False,
    skip_unreadable: flags.SkipUnreadable = False,
    shard_mb: flags.ShardMb = DEFAULTS.shard_mb,
) -> None:
    """From the XML of an export as "CVAT for images"."""
    from sharding.importers.annotated import shard_rows
    from sharding.importers.cvat import read_cvat

    reading = Reading(exhaustive, unlisted=unlisted)
    options = Options(max_side, skip_missing, skip_unreadable, shard_mb)
    print(shard_rows(images, lambda *_: read_cvat(labels), out, classes, reading, options))


@app.command()
def voc(
    images: flags.Images,
    labels: Annotated[Path, typer.Option(metavar="DIR", help="ImageSets/Main, or a folder of XML files.")],
    out: flags.Out,
    split: Annotated[str | None, typer.Option(help="Such as train, val or trainval.")] = None,
    classes: flags.Classes = None,
    max_side: flags.MaxSide = None,
    skip_missing: flags.SkipMissing = False,
    skip_unreadable: flags.SkipUnreadable = False,
    shard_mb: flags.ShardMb = DEFAULTS.shard_mb,
) -> None:
    """From Pascal VOC's lists or XML files."""
    from sharding.importers.voc import shard_voc

    print(
        shard_voc(
            images, labels, out, split, classes, Options(max_side, skip_missing, skip_unreadable, shard_mb)
        )
    )


@app.command()
def openimages(
    images: flags.Images,
    labels: flags.Labels,
    out: flags.Out,
    classes: flags.Classes = None,
    descriptions: Annotated[Path | None, _file("The class descriptions, for display names.")] = None,
    hierarchy: Annotated[Path | None, _file("Add the labels that this hierarchy JSON implies.")] = None,
    rotations: Annotated[Path | None, _file("Turn images by the Rotation column of this image list.")] = None,
    max_side: flags.MaxSide = None,
    skip_unreadable: flags.SkipUnreadable = False,
    shard_mb: flags.ShardMb = DEFAULTS.shard_mb,
) -> None:
    """From the human-verified image-level labels of Open Images V4 to V7."""
    from sharding.importers.openimages import Extras, shard_openimages

    options = Options(max_side, skip_unreadable=skip_unreadable, shard_mb=shard_mb)
    print(shard_openimages(images, labels, out, Extras(classes, descriptions, hierarchy, rotations), options))


def _add_coco_command(flavour: Flavour, help: str) -> None:
    @app.command(flavour, help=help)
    def command(
        images: flags.Images,
        labels: flags.Labels,
        out: flags.Out,
        classes: Annotated[Path | None, _file("Keep only these categories: an id or name a line.")] = None,
        max_side: flags.MaxSide = None,
        skip_missing: flags.SkipMissing = False,
        skip_unreadable: flags.SkipUnreadable = False,
        shard_mb: flags.ShardMb = DEFAULTS.shard_mb,
    ) -> None:
        from sharding.importers.coco import shard_coco

        options = Options(max_side, skip_missing, skip_unreadable, shard_mb)
        print(shard_coco(images, labels, out, flavour, classes, options))


_add_coco_command("lvis", "From the JSON of LVIS v0.5 or v1.")
_add_coco_command("coco", "From COCO's instances JSON.")
_add_coco_command("coco-panoptic", "From COCO's panoptic JSON.")


@app.command()
def folders(
    images: flags.Images,
    out: flags.Out,
    parents: Annotated[Path | None, _file("A table of label,parent. Parents become classes too.")] = None,
    max_side: flags.MaxSide = None,
    skip_unreadable: flags.SkipUnreadable = False,
    shard_mb: flags.ShardMb = DEFAULTS.shard_mb,
) -> None:
    """From a folder a class."""
    from sharding.importers.folders import shard_folders

    options = Options(max_side, skip_unreadable=skip_unreadable, shard_mb=shard_mb)
    print(shard_folders(images, out, parents, options))


# An option takes one value, so the rest of `--shards a.tar b.tar` arrives as extra arguments.
@app.command(context_settings={"allow_extra_args": True})
def webdataset(
    context: typer.Context,
    shards: Annotated[
        list[str],
        typer.Option(metavar="URLS...", help="Tars, folders of tars, or patterns like {000..123}.tar."),
    ],
    out: flags.Out,
    labels: Annotated[Path | None, _file("A table of labels, instead of the .json or .cls members.")] = None,
    label_key: Annotated[
        str, typer.Option(help="The field of the JSON members that holds labels.")
    ] = "labels",
    classes: flags.Classes = None,
    exhaustive: flags.Exhaustive = False,
    unlisted: flags.UnlistedImages = None,
    minus_one: flags.MinusOneMeans = None,
    blank: flags.BlankMeans = None,
    image_column: flags.ImageColumn = None,
    label_column: flags.LabelColumns = None,
    value_column: flags.ValueColumn = None,
    class_column: flags.ClassColumns = None,
    ignore_column: flags.IgnoreColumns = None,
    tag_separator: flags.TagSeparator = None,
    skip_missing: flags.SkipMissing = False,
    skip_unreadable: flags.SkipUnreadable = False,
) -> None:
    """Adopt WebDataset tars where they lie, without copying them."""
    from sharding.importers.webdataset import shard_webdataset

    columns = (
        image_column,
        label_column or (),
        value_column,
        class_column or (),
        ignore_column or (),
        tag_separator,
    )
    reading = Reading(exhaustive, minus_one, blank, unlisted, *columns)
    options = Options(skip_missing=skip_missing, skip_unreadable=skip_unreadable)
    print(shard_webdataset(shards + context.args, out, labels, classes, reading, label_key, options))
