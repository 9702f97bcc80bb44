"""CVAT's XML "for images": tags, and the labels of boxes and other shapes."""

from dataclasses import replace
from pathlib import Path

from sharding.classes import Class
from sharding.errors import UserError, quoted
from sharding.importers.label_file import LabelRows
from sharding.importers.xml_file import read_xml

_EXPECTED = 'the annotations.xml of an export as "CVAT for images 1.1"'


def read_cvat(path: Path) -> LabelRows:
    """An image without any mark gets no row: the file cannot tell whether anyone has looked at it."""
    tree = read_xml(path, "annotations", _EXPECTED)
    images = tree.findall("image")
    if not images or tree.find("track") is not None:
        raise UserError(f"{path} has no images, or has a video's tracks. Give {_EXPECTED}.")
    rows = [
        (at, image.get("name", ""), mark.get("label", ""), "1")
        for at, image in enumerate(images)
        for mark in image
        if "label" in mark.attrib
    ]
    # A skeleton's points are listed as labels too, but are never an image's own.
    declared = [label for label in tree.iterfind("meta/*/labels/label") if label.find("parent") is None]
    names = dict.fromkeys(name for label in declared if (name := label.findtext("name", "").strip()))
    empty, attributes = sum(not len(image) for image in images), len(tree.findall("image/*/attribute"))
    notes = [f"images without a mark in the file: {empty:,}"] * bool(empty)
    notes += [f"attributes ignored: {attributes:,}"] * bool(attributes)
    found = LabelRows.of(str(path), rows, lambda at: f"{path}, image {quoted(images[at].get('name'))}")
    return replace(found, classes=[Class(name, name) for name in names] or None, notes=notes)
