"""The review page: one HTML file that holds the checks, their pictures and the file to save."""

import base64
import hashlib
import json
from importlib import resources
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from dist_train.labelling.review.check_file import CheckFile
from dist_train.labelling.review.checks import Check, known_examples
from dist_train.labelling.review.pictures import picture, pictures
from sharding.atomic import atomic
from sharding.dataset import Dataset
from sharding.errors import UserError

MAX_BYTES = 500_000_000
EXAMPLE_SIZE = 384
_PROBES = 32  # pictures from which the page's size is estimated


def default_size(checks: list[Check]) -> int:
    """Smaller pictures keep a long page light enough to send."""
    return 768 if len({check.sample for check in checks}) <= 1000 else 512


def write_page(
    file: CheckFile, checks: list[Check], dataset: Dataset, out: Path, size: int, examples: int
) -> None:
    shown = known_examples(checks, dataset, examples)
    # Pictures follow the script in the order of use, so the page works while the browser is still reading it.
    sizes: dict[int, int] = {}
    for cls, own in groupby(checks, lambda check: check.cls):
        for sample in shown[cls]:
            sizes.setdefault(sample, min(size, EXAMPLE_SIZE))
        sizes |= {check.sample: size for check in own}
    wanted = list(sizes.items())
    _check_bytes(dataset, wanted)
    content = _content(file, checks, dataset, shown, {sample: at for at, sample in enumerate(sizes)})
    files = resources.files(__package__)
    script = (files / "page.js").read_text("utf-8")
    template = jinja2.Environment(autoescape=True).from_string((files / "page.html").read_text("utf-8"))
    parts = template.generate(
        title=file.sheet.path.name,
        content=content,
        style=(files / "page.css").read_text("utf-8"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        pictures=(base64.b64encode(encoded).decode() for encoded in pictures(dataset, wanted, "WEBP")),
    )
    with atomic(out) as scratch, scratch.open("w", encoding="utf-8", errors="replace", newline="") as page:
        page.writelines(parts)


def _content(
    file: CheckFile,
    checks: list[Check],
    dataset: Dataset,
    examples: dict[int, list[int]],
    places: dict[int, int],
) -> dict[str, Any]:
    """What page.js reads. `places` has each sample's position among the pictures."""
    groups = {cls: at for at, cls in enumerate(examples)}
    hints = _hints(file)
    identity = [file.header, file.rows, [check.rows for check in checks], dataset.images_fingerprint]
    return {
        "id": hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32],
        "saveAs": f"{file.sheet.path.stem}.answered.csv",
        "header": file.header,
        "rows": file.rows,
        "valueColumn": file.sheet.position("value"),
        "classes": [
            {
                "name": dataset.classes[cls].name,
                "description": dataset.classes[cls].description or "",
                "examples": [places[sample] for sample in samples],
            }
            for cls, samples in examples.items()
        ],
        "checks": [
            {
                "group": groups[check.cls],
                "picture": places[check.sample],
                "image": check.pair[0],
                "hint": hints[check.rows[0]],
                "rows": check.rows,
            }
            for check in checks
        ],
        "given": "".join({True: "y", False: "n", None: "."}[check.answer] for check in checks),
    }


def _hints(file: CheckFile) -> list[str]:
    """Why each row was suggested. An audit tells nothing, since that would sway the answer."""
    if file.is_audit:
        return [""] * len(file.rows)
    hints = []
    for current, score, reason in zip(*map(file.column, ("current", "score", "reason")), strict=True):
        said = f"Labelled {current} now." if current in ("present", "absent") else ""
        try:
            scored = f"Score for {'absent' if current == 'present' else 'present'}: {float(score):.2f}."
        except ValueError:
            scored = ""
        hints.append(" ".join(filter(None, (said, scored, reason))))
    return hints


def _check_bytes(dataset: Dataset, wanted: list[tuple[int, int]]) -> None:
    probes = wanted[:: len(wanted) // _PROBES + 1]
    mean = sum(len(picture(dataset, *probe, "WEBP")) for probe in probes) / len(probes)
    if (total := mean * len(wanted) * 4 / 3) > MAX_BYTES:
        raise UserError(
            f"{len(wanted):,} pictures would make a page of about {total / 1e6:,.0f} MB, past the limit of "
            f"{MAX_BYTES / 1e6:,.0f} MB. Lower --image-size or --examples, or split the file."
        )
