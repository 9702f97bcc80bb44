"""CVAT's XML "for images": tags, and the labels of boxes and other shapes."""

import zlib
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree.ElementTree import Element
from zipfile import BadZipFile, ZipFile

import msgspec

from sharding.classes import Class
from sharding.errors import UserError, quoted
from sharding.importers.answers import ANSWER, CHECK_ATTRIBUTE, answered_rows
from sharding.importers.label_file import LabelRows
from sharding.importers.sheet import reading
from sharding.importers.xml_file import read_xml

_EXPECTED = 'the annotations.xml of an export as "CVAT for images 1.1"'
MAX_UNPACKED_BYTES = 1 << 30


def read_cvat(path: Path) -> LabelRows:
    """An image without any mark gets no row: the file cannot tell whether anyone has looked at it."""
    tree = _read_tree(path)
    declared_attributes = {name.text for name in tree.iterfind("meta//attribute/name")}
    if len((checks := _checks(path, tree)).frame) or CHECK_ATTRIBUTE in declared_attributes:
        return checks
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


def read_cvat_checks(path: Path) -> LabelRows:
    """A row for each tag that `softexposure tasks` wrote."""
    return _checks(path, _read_tree(path))


def _checks(path: Path, tree: Element) -> LabelRows:
    """Such a tag only asks. Its being there says nothing, and neither does its being deleted."""
    images, replies, others = tree.findall("image"), [], 0

    def place(at: int) -> str:
        return f"{path}, image {quoted(images[at].get('name'))}"

    for at, image in enumerate(images):
        for mark in image:
            attributes = {one.get("name"): (one.text or "").strip() for one in mark.iterfind("attribute")}
            if not attributes.get(CHECK_ATTRIBUTE):
                others += 1
                continue
            try:
                pair = msgspec.json.decode(attributes[CHECK_ATTRIBUTE], type=tuple[str, str])
            except msgspec.DecodeError:
                raise UserError(
                    f"{place(at)}: {CHECK_ATTRIBUTE} has been edited. Restore it, or delete the tag."
                ) from None
            replies.append((at, *pair, [attributes.get(ANSWER, "")]))
    rows = answered_rows(str(path), replies, place)
    return replace(
        rows, notes=rows.notes + [f"marks ignored, as they are no checks: {others:,}"] * bool(others)
    )


def _read_tree(path: Path) -> Element:
    """`path` is the XML, or the archive in which CVAT hands it out."""
    if Path(path).suffix.lower() != ".zip":
        return read_xml(path, "annotations", _EXPECTED)
    with TemporaryDirectory() as scratch:
        try:
            with reading(path), ZipFile(path) as archive:
                member = archive.getinfo("annotations.xml")
                if member.file_size > MAX_UNPACKED_BYTES:
                    raise UserError(
                        f"{path}: annotations.xml is past the limit of 1 GiB. Export it job by job."
                    )
                unpacked = Path(archive.extract(member, scratch))
        except (BadZipFile, KeyError, RuntimeError, zlib.error):
            raise UserError(
                f"{path} is no archive with a readable annotations.xml. Give {_EXPECTED}."
            ) from None
        try:
            return read_xml(unpacked, "annotations", _EXPECTED)
        except UserError as error:
            raise UserError(str(error).replace(scratch, str(path))) from None
