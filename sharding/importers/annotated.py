"""The steps that all importers of rows share: from a folder of images and a reader to a data set."""

from collections.abc import Callable
from pathlib import Path

from sharding.classes import Class
from sharding.importers.class_list import read_classes
from sharding.importers.image_names import ImageNames
from sharding.importers.label_file import LabelRows, classes_in, label_samples
from sharding.options import Options, Reading
from sharding.summary import Summary
from sharding.writer import Annotations, write_dataset

Reader = Callable[[ImageNames, list[Class] | None], LabelRows]
"""It gets the images at hand, and the classes if the user has listed them."""


def shard_rows(
    images: Path, read: Reader, out: str | Path, classes: Path | None, reading: Reading, options: Options
) -> Summary:
    def annotate(names: list[str]) -> Annotations:
        return annotations(ImageNames(names, str(images), Path(images)), read, classes, reading, options)

    return write_dataset(images, annotate, out, options)


def annotations(
    images: ImageNames, read: Reader, classes: Path | None, reading: Reading, options: Options
) -> Annotations:
    listed = read_classes(classes) if classes else None
    rows, summary = read(images, listed), Summary()
    vocabulary = listed or classes_in(rows)
    kept, labels = label_samples(rows, images, vocabulary, summary, reading, options.skip_missing)
    return Annotations([images.names[at] for at in kept], vocabulary, labels, summary)
