"""Checks as a Label Studio project: its labelling interface, and tasks that hold their own pictures."""

import base64
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from dist_train.labelling.review.checks import Check
from sharding.classes import Class
from sharding.importers.answers import ANSWER, IMAGE_FIELD, LABEL_FIELD

FILE_BYTES = 50_000_000  # Label Studio takes up to 250 MB in one upload.
# Users' names stand in the tasks alone, never in this markup.
INTERFACE = f"""<View>
  <Header value="$question"/>
  <Choices name="{ANSWER}" toName="image" choice="single-radio" showInline="true" required="true">
    <Choice value="Yes" hotkey="1"/>
    <Choice value="No" hotkey="2"/>
    <Choice value="Cannot tell" hotkey="3"/>
  </Choices>
  <Image name="image" value="$image" zoom="true" zoomControl="true" maxHeight="65vh"/>
</View>
"""


def write_label_studio(
    folder: Path, checks: list[Check], classes: list[Class], jpegs: Iterable[bytes]
) -> None:
    (folder / "interface.xml").write_text(INTERFACE)
    tasks = (_task(check, classes[check.cls], jpeg) for check, jpeg in zip(checks, jpegs, strict=True))
    for number, some in enumerate(_uploads(tasks), 1):
        (folder / f"tasks-{number:03}.json").write_text("[\n" + ",\n".join(some) + "\n]\n")


def _task(check: Check, entry: Class, jpeg: bytes) -> str:
    data = {
        "question": f"Does this show {entry.name}?" + f" ({entry.description})" * bool(entry.description),
        "image": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}",
        IMAGE_FIELD: check.pair[0],
        LABEL_FIELD: check.pair[1],
    }
    return json.dumps({"data": data})


def _uploads(tasks: Iterable[str]) -> Iterator[list[str]]:
    some: list[str] = []
    size = 0
    for task in tasks:
        if some and size + len(task) > FILE_BYTES:
            yield some
            some, size = [], 0
        some.append(task)
        size += len(task)
    yield some
