"""Checks as a CVAT task: a frame for each, with one tag whose attribute takes the answer."""

import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent
from zipfile import ZipFile

from PIL import Image

from dist_train.labelling.review.checks import Check
from sharding.classes import Class
from sharding.importers.answers import ANSWER, CHECK_ATTRIBUTE

MAX_LABEL = 64  # CVAT cuts longer names.
_UNANSWERED = "unanswered"


def write_cvat(folder: Path, checks: list[Check], classes: list[Class], jpegs: Iterable[bytes]) -> None:
    names = _label_names({check.cls: classes[check.cls].name for check in checks})
    labels = list(map(_label, names.values()))
    (folder / "labels.json").write_text(json.dumps(labels, indent=1) + "\n")
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    root.append(_meta(labels, len(checks)))
    with ZipFile(folder / "images.zip", "w") as archive:
        for at, (check, jpeg) in enumerate(zip(checks, jpegs, strict=True)):
            name = f"check-{at:05}.jpg"  # CVAT sorts frames by name.
            archive.writestr(name, jpeg)
            width, height = map(str, Image.open(io.BytesIO(jpeg)).size)
            frame = SubElement(root, "image", id=str(at), name=name, width=width, height=height)
            tag = SubElement(frame, "tag", label=names[check.cls], source="manual")
            SubElement(tag, "attribute", name=ANSWER).text = _UNANSWERED
            SubElement(tag, "attribute", name=CHECK_ATTRIBUTE).text = json.dumps(check.pair)
    indent(root)
    ElementTree(root).write(folder / "annotations.xml", "utf-8", xml_declaration=True)


def _label(name: str) -> dict[str, Any]:
    attributes = [(ANSWER, "radio", [_UNANSWERED, "yes", "no"]), (CHECK_ATTRIBUTE, "text", [""])]
    return {
        "name": name,
        "type": "tag",
        "attributes": [
            {"name": key, "mutable": False, "input_type": kind, "default_value": values[0], "values": values}
            for key, kind, values in attributes
        ],
    }


def _meta(labels: list[dict[str, Any]], frames: int) -> Element:
    """The labels once more, as Datumaro and other readers of the format want them."""
    meta = Element("meta")
    task = SubElement(meta, "task")
    SubElement(task, "size").text = str(frames)
    SubElement(task, "mode").text = "annotation"
    listed = SubElement(task, "labels")
    for label in labels:
        entry = SubElement(listed, "label")
        SubElement(entry, "name").text = label["name"]
        attributes = SubElement(entry, "attributes")
        for fields in label["attributes"]:
            attribute = SubElement(attributes, "attribute")
            for key, value in (fields | {"values": "\n".join(fields["values"])}).items():
                SubElement(attribute, key).text = str(value)
    return meta


def _label_names(names: dict[int, str]) -> dict[int, str]:
    """Distinct names that CVAT and XML can hold. They are only shown, and never read back."""
    taken: dict[str, int] = {}
    for cls, name in names.items():
        printable = "".join(mark if mark.isprintable() else " " for mark in name).strip() or "class"
        short, number = printable[:MAX_LABEL].rstrip(), 1
        while short in taken:
            number += 1
            short = f"{printable[: MAX_LABEL - 8]} ({number})"
        taken[short] = cls
    return {cls: short for short, cls in taken.items()}
