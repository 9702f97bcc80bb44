"""A folder of images and a table of their labels."""

from pathlib import Path

from sharding.importers.class_list import read_classes
from sharding.importers.label_file import classes_in, read_rows, tabulate
from sharding.importers.lookup import list_images
from sharding.options import DEFAULTS, MinusOne, Options
from sharding.summary import Summary
from sharding.writer import Annotations, write_dataset


def shard_csv(
    images: Path,
    labels: Path,
    out: str | Path,
    classes: Path | None = None,
    exhaustive: bool = False,
    minus_one: MinusOne | None = None,
    options: Options = DEFAULTS,
) -> Summary:
    """Every image under `images` is a sample. A pair with no row is unknown, or absent if `exhaustive`."""

    def annotate() -> Annotations:
        names, rows, summary = list_images(images), read_rows(labels), Summary()
        vocabulary = read_classes(classes) if classes else classes_in(rows)
        table = tabulate(
            rows, names, vocabulary, summary, str(images), exhaustive, minus_one, options.skip_missing
        )
        return Annotations(names, vocabulary, table, summary)

    return write_dataset(images, annotate, out, options)
