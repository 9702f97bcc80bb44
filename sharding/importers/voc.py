"""Pascal VOC: a list of images for each class and split, or an XML file for each image."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sharding.classes import Class
from sharding.errors import UserError, quoted
from sharding.importers.annotated import shard_rows
from sharding.importers.label_file import LabelRows
from sharding.importers.sheet import reading
from sharding.importers.xml_file import read_xml
from sharding.options import DEFAULTS, Options, Reading
from sharding.summary import Summary

# In the lists, 0 marks an image whose only objects of the class are "difficult", which VOC does not score.
_VALUES = {"1": "1", "-1": "0", "0": "unknown"}
_LINE_BITS = 32


def shard_voc(
    images: Path,
    labels: Path,
    out: str | Path,
    split: str | None = None,
    classes: Path | None = None,
    options: Options = DEFAULTS,
) -> Summary:
    """`labels` is `ImageSets/Main` or `Annotations`. The samples are the images that it names."""
    labels = Path(labels)
    if not labels.is_dir():
        raise UserError(f"{labels} is not a folder. Give VOC's ImageSets/Main, and --split.")
    if is_xml := any(labels.glob("*.xml")):
        rows = _read_objects(labels, split)
    else:
        rows = _read_lists(labels, split)
    return shard_rows(
        images, lambda *_: rows, out, classes, Reading(exhaustive=is_xml, unlisted="skip"), options
    )


def _read_lists(folder: Path, split: str | None) -> LabelRows:
    lists = sorted(path for path in folder.glob("*_*.txt") if not path.name.startswith("."))
    splits = sorted({path.stem.rpartition("_")[2] for path in lists})
    if not splits:
        raise UserError(
            f"{folder} has no lists such as cat_train.txt, and no XML. Give VOC's ImageSets/Main."
        )
    split = split or (splits[0] if len(splits) == 1 else None)
    if not (files := [path for path in lists if split and path.stem.endswith(f"_{split}")]):
        raise UserError(f"{folder} has the splits {quoted(splits)}. Pick one with --split.")
    names = [path.stem.removesuffix(f"_{split}") for path in files]

    def place(line: int) -> str:
        return f"{files[line >> _LINE_BITS]}, line {line % (1 << _LINE_BITS)}"

    def rows() -> Iterator[tuple[int, str, str, str]]:
        for at, (path, name) in enumerate(zip(files, names, strict=True)):
            for line, text in enumerate(_lines(path), (at << _LINE_BITS) + 1):
                if not (words := text.rsplit(None, 1)):
                    continue
                if len(words) != 2 or words[1] not in _VALUES:
                    raise UserError(f"{place(line)} is {quoted(text)}. Write an image, and 1, -1 or 0.")
                yield line, words[0], name, _VALUES[words[1]]

    return replace(LabelRows.of(str(folder), rows(), place), classes=[Class(name, name) for name in names])


def _read_objects(folder: Path, split: str | None) -> LabelRows:
    files = sorted(path for path in folder.glob("*.xml") if not path.name.startswith("."))
    if split:
        listed = _lines(folder.absolute().parent / "ImageSets/Main" / f"{split}.txt")
        files = [folder / f"{name}.xml" for name in dict.fromkeys(map(str.strip, listed)) if name]
    rows = []
    for at, path in enumerate(files):
        # The file's own name is used, as <filename> is often left behind when images are renamed.
        rows.append((at, path.stem, "", ""))
        for found in read_xml(path, "annotation", "Pascal VOC's XML").iterfind("object"):
            is_difficult = found.findtext("difficult", "").strip().lower() in ("1", "true")
            rows.append((at, path.stem, found.findtext("name", ""), "unknown" if is_difficult else "1"))
    return LabelRows.of(str(folder), rows, lambda at: str(files[at]))


def _lines(path: Path) -> list[str]:
    with reading(path):
        return path.read_text(encoding="utf-8-sig").split("\n")
