"""`softexposure shard`: a command for each importer."""

from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.commands import data_flags as flags
from sharding.options import DEFAULTS, Flavour, Options

app = typer.Typer(no_args_is_help=True, help="Make a data set from images and their labels.")


def _file(help: str) -> Any:
    return typer.Option(metavar="FILE", help=help)


@app.command()
def csv(
    images: flags.Images,
    labels: flags.Labels,
    out: flags.Out,
    classes: flags.Classes = None,
    exhaustive: flags.Exhaustive = False,
    minus_one: flags.MinusOneMeans = None,
    max_side: flags.MaxSide = None,
    skip_missing: flags.SkipMissing = False,
    skip_unreadable: flags.SkipUnreadable = False,
    shard_mb: flags.ShardMb = DEFAULTS.shard_mb,
) -> None:
    """From a CSV or Parquet table of image,label,value, or with a column a class."""
    from sharding.importers.csv import shard_csv

    options = Options(max_side, skip_missing, skip_unreadable, shard_mb)
    print(shard_csv(images, labels, out, classes, exhaustive, minus_one, options))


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
    labels: Annotated[Path | None, _file("A table of labels, instead of the JSON members.")] = None,
    label_key: Annotated[
        str, typer.Option(help="The field of the JSON members that holds labels.")
    ] = "labels",
    classes: flags.Classes = None,
    exhaustive: flags.Exhaustive = False,
    minus_one: flags.MinusOneMeans = None,
    skip_missing: flags.SkipMissing = False,
    skip_unreadable: flags.SkipUnreadable = False,
) -> None:
    """Adopt WebDataset tars where they lie, without copying them."""
    from sharding.importers.webdataset import shard_webdataset

    options = Options(skip_missing=skip_missing, skip_unreadable=skip_unreadable)
    print(
        shard_webdataset(
            shards + context.args, out, labels, classes, exhaustive, minus_one, label_key, options
        )
    )
