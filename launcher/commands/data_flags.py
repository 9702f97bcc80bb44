"""Options that several data commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sharding.options import MinusOne

Source = Annotated[str, Argument(metavar="DATASET", help="A data set's folder or URL.")]
Out = Annotated[str, Option("--out", metavar="DATASET", help="A new folder or URL for the data set.")]
Images = Annotated[Path, Option("--images", metavar="DIR", help="The folder of images, with any subfolders.")]
Labels = Annotated[Path, Option("--labels", metavar="FILE", help="The file of labels or annotations.")]
Classes = Annotated[
    Path | None,
    Option("--classes", metavar="FILE", help="The classes, one a line, or a CSV of ids and names."),
]
Exhaustive = Annotated[bool, Option("--exhaustive", help="A label that is not given is absent, not unknown.")]
MinusOneMeans = Annotated[
    MinusOne | None,
    Option("--minus-one", help="What the value -1 means. If it is absent, then 0 means unknown."),
]
MaxSide = Annotated[
    int | None,
    Option("--max-side", min=16, help="Shrink larger images to this many pixels on the longer side."),
]
SkipMissing = Annotated[bool, Option("--skip-missing", help="Count images that are not found, and go on.")]
SkipUnreadable = Annotated[bool, Option("--skip-unreadable", help="Count unreadable images, and go on.")]
ShardMb = Annotated[float, Option("--shard-mb", min=0.001, help="Megabytes in a shard.")]
