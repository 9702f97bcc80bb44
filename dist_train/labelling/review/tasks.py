"""Sending checks to a labelling tool, and putting its answers back into their file."""

from pathlib import Path
from tempfile import TemporaryDirectory

from dist_train.labelling.review.check_file import CheckFile
from dist_train.labelling.review.checks import Check
from dist_train.labelling.review.cvat_tasks import write_cvat
from dist_train.labelling.review.label_studio_tasks import write_label_studio
from dist_train.labelling.review.pictures import pictures
from sharding.dataset import Dataset
from sharding.errors import UserError, quoted
from sharding.importers.label_file import LabelRows

WRITERS = {"label-studio": write_label_studio, "cvat": write_cvat}


def write_tasks(tool: str, checks: list[Check], dataset: Dataset, out: Path, size: int) -> None:
    """The folder `out` appears whole or not at all."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} exists already. Give a new or empty folder as --out.")
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        (folder := Path(scratch, "tasks")).mkdir()
        jpegs = pictures(dataset, [(check.sample, size) for check in checks], "JPEG")
        WRITERS[tool](folder, checks, dataset.classes, jpegs)
        folder.replace(out)


def answers_by_row(file: CheckFile, export: LabelRows) -> dict[int, bool]:
    pairs = file.pairs()
    answers: dict[int, bool] = {}
    for line, image, label, value in export.frame.iter_rows():
        if (image, label) not in pairs:
            raise UserError(
                f"{export.place(line)} asks about {quoted(label)} in {quoted(image)}, which "
                f"{file.sheet.path} does not. Give the file that these tasks were made from."
            )
        if value in ("0", "1"):
            answers |= dict.fromkeys(pairs[image, label], value == "1")
    if not answers:
        raise UserError(f"{export.source} has no answer of yes or no. Export it again once there are some.")
    return answers
