import csv
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import sync_playwright

from sharding.dataset import Dataset
from sharding.importers.csv import shard_csv
from sharding.spreadsheet import escape

MARKUP = '</script><img src=x onerror="window.pwned=1"> & $image'
CLASSES = {"=1+1": "=1+1", "007": MARKUP, "owl": "owl"}
IMAGES = ["=2+2.png", 'a, "b" é.png', "sub/-c.png", "turned.jpg", "known.png"]
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    return path


@pytest.fixture(scope="session")
def odd(tmp_path_factory):
    """A data set with awkward names, in which only owls are known, and an audit of it."""
    folder = tmp_path_factory.mktemp("odd")
    (folder / "images/sub").mkdir(parents=True)
    for at, name in enumerate(IMAGES):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if name == "turned.jpg" else 1
        Image.new("RGB", (1000, 500), (50 * at, 90, 200)).save(folder / "images" / name, exif=exif)
    classes = write_csv(folder / "classes.csv", [("id", "name"), *CLASSES.items()])
    known = [("image", "label", "value"), ("known.png", "owl", 1), ("turned.jpg", "owl", 1)]
    shard_csv(folder / "images", write_csv(folder / "known.csv", known), folder / "data", classes, False)
    pairs = [
        (IMAGES[0], "=1+1"),
        (IMAGES[1], "007"),
        (IMAGES[2], "owl"),
        (IMAGES[3], "owl"),
        (IMAGES[0], "=1+1"),
    ]
    rows = [
        [escape(image), escape(label), "", f"0.{at + 1}23456789012345678", "0.8765", "-1.50", "why, 'so'"]
        for at, (image, label) in enumerate(pairs)
    ]
    header = ["image", "label", "value", "probability", "score", "logit", "reason"]
    return SimpleNamespace(
        data=folder / "data",
        audit=write_csv(folder / "audit.csv", [header, *rows]),
        header=header,
        rows=rows,
        pairs=pairs,
        markup=MARKUP,
        write=write_csv,
    )


@pytest.fixture
def relabelled(command, odd, tmp_path):
    """The labels of `odd` that a file changes: 1 for present, -1 for absent, 0 for withdrawn."""

    def run(labels):
        out = tmp_path / f"relabelled-{labels.name}"
        command("relabel", odd.data, "--labels", labels, "--out", out)
        old, new = Dataset.open(odd.data), Dataset.open(out)
        ids = np.arange(len(old))
        values, names = new.labels.dense(ids), new.names(ids)
        changed = np.argwhere(values != old.labels.dense(ids))
        return {(names[row], new.classes[cls].id): values[row, cls] for row, cls in changed}

    return run


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs Chromium on the PATH; .ci/browser installs it")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)
