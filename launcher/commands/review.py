"""Commands that put checks before a person, and collect the answers."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from launcher.commands import data_flags as flags
from sharding.errors import UserError


class Tool(StrEnum):
    LABEL_STUDIO = "label-studio"
    CVAT = "cvat"


Checks = Annotated[Path, Argument(metavar="FILE", help="A .csv or .parquet file from `suggest` or `audit`.")]
Data = Annotated[str, Option("--data", metavar="DATASET", help="The data set that the file was made from.")]


def review(
    file: Checks,
    data: Data,
    out: Annotated[Path, Option(metavar="FILE", help="A new .html file.")],
    image_size: Annotated[
        int | None,
        Option(min=64, max=4096, help="Pixels on a picture's longer side: 768, or 512 past 1,000 images."),
    ] = None,
    examples: Annotated[int, Option(min=0, max=12, help="Known examples to show of each class.")] = 4,
    overwrite: flags.Overwrite = False,
) -> None:
    """Make one offline page on which a person answers the checks."""
    from dist_train.inference.tables import check_output
    from dist_train.labelling.review import page
    from dist_train.labelling.review.check_file import CheckFile
    from dist_train.labelling.review.checks import find_checks
    from sharding.dataset import Dataset

    check_output(out, overwrite, (".html",))
    table, dataset = CheckFile.read(file), Dataset.open(data)
    checks = find_checks(table, dataset)
    page.write_page(table, checks, dataset, out, image_size or page.default_size(checks), examples)
    print(
        f"Wrote {len(checks):,} checks to {out} ({out.stat().st_size / 1e6:,.1f} MB). Open it in a browser. "
        f"It saves the answers as {file.stem}.answered.csv."
    )


def tasks(
    file: Checks,
    data: Data,
    tool: Annotated[Tool, Option(help="The labelling tool.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the files to import.")],
    image_size: Annotated[int, Option(min=64, max=4096, help="Pixels on a picture's longer side.")] = 1024,
) -> None:
    """Write the unanswered checks as tasks for Label Studio or CVAT."""
    from dist_train.labelling.review.check_file import CheckFile
    from dist_train.labelling.review.checks import find_checks
    from dist_train.labelling.review.tasks import write_tasks
    from sharding.dataset import Dataset

    table, dataset = CheckFile.read(file), Dataset.open(data)
    checks = [check for check in find_checks(table, dataset) if check.answer is None]
    if not checks:
        raise UserError(f"every check in {file} has a value. Clear those that should be asked again.")
    write_tasks(tool, checks, dataset, out, image_size)
    steps = {
        Tool.LABEL_STUDIO: "Create a project with interface.xml as its template, and import tasks-*.json.",
        Tool.CVAT: "Create a task with labels.json as its raw labels and images.zip as its files, "
        'then upload annotations.xml as "CVAT 1.1".',
    }
    print(f"Wrote {len(checks):,} checks to {out}. {steps[tool]}")


def answers(
    file: Checks,
    export: Annotated[
        Path, Option(metavar="FILE", help="Label Studio's .json export, or CVAT's .zip or .xml.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="A new .csv file, or .parquet for a Parquet file.")],
    overwrite: flags.Overwrite = False,
) -> None:
    """Fill in a file of checks from the export of its tasks, as `evaluate --audit` needs."""
    from dist_train.inference.tables import SUFFIXES, check_output
    from dist_train.labelling.review.check_file import CheckFile
    from dist_train.labelling.review.tasks import answers_by_row
    from sharding.importers.exports import read_checks
    from sharding.importers.sheet import is_parquet

    check_output(out, overwrite, SUFFIXES if is_parquet(file) else (".csv",))
    table, replies = CheckFile.read(file), read_checks(export)
    filled = answers_by_row(table, replies)
    table.write(out, filled)
    print(f"Wrote {out}, with {len(filled):,} of its {len(table.rows):,} rows answered by {export}")
    for note in replies.notes:
        print(f"  {note}")
