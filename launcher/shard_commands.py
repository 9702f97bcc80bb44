"""`softexposure shard`: a command for each importer."""

import typer

from launcher import data_flags as flags
from sharding.options import DEFAULTS, Options

app = typer.Typer(no_args_is_help=True, help="Make a data set from images and their labels.")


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
