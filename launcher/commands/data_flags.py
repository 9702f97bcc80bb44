"""Options that several data commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sharding.options import Meaning, Unlisted

Source = Annotated[str, Argument(metavar="DATASET", help="A data set's folder or URL.")]
Out = Annotated[str, Option("--out", metavar="DATASET", help="A new folder or URL for the data set.")]
Images = Annotated[Path, Option("--images", metavar="DIR", help="The folder of images, with any subfolders.")]
Labels = Annotated[Path, Option("--labels", metavar="FILE", help="The file of labels or annotations.")]
Classes = Annotated[
    Path | None,
    Option(
        "--classes", metavar="FILE", help="The classes, one a line, or a CSV of id, name and description."
    ),
]
Exhaustive = Annotated[bool, Option("--exhaustive", help="A label that is not given is absent, not unknown.")]
MinusOneMeans = Annotated[
    Meaning | None,
    Option("--minus-one", help="What the value -1 means. If it is absent, then 0 means unknown."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output file if it exists.")]
UnlistedImages = Annotated[
    Unlisted | None,
    Option("--unlisted", help="Images that have no row: leave them out, or take all their labels for this."),
]


def _table(flag: str, help: str, metavar: str | None = "NAME") -> Any:
    return Option(flag, metavar=metavar, help=help, rich_help_panel="Where the table can be read in two ways")


BlankMeans = Annotated[Meaning | None, _table("--blank", "What an empty value means.", None)]
ImageColumn = Annotated[str | None, _table("--image-column", "The column that names the images.")]
LabelColumns = Annotated[
    list[str] | None, _table("--label-column", "A column that names classes. Repeatable.")
]
ValueColumn = Annotated[str | None, _table("--value-column", "The column that says present or absent.")]
ClassColumns = Annotated[list[str] | None, _table("--class-column", "A column that is a class. Repeatable.")]
IgnoreColumns = Annotated[list[str] | None, _table("--ignore-column", "A column to pass over. Repeatable.")]
TagSeparator = Annotated[
    str | None,
    _table("--tag-separator", "What stands between tags in a cell: a mark, space, or none.", "MARK"),
]
MaxSide = Annotated[
    int | None,
    Option("--max-side", min=16, help="Shrink larger images to this many pixels on the longer side."),
]
SkipMissing = Annotated[bool, Option("--skip-missing", help="Count images that are not found, and go on.")]
SkipUnreadable = Annotated[bool, Option("--skip-unreadable", help="Count unreadable images, and go on.")]
ShardMb = Annotated[float, Option("--shard-mb", min=0.001, help="Megabytes in a shard.")]
