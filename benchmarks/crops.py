"""Large data sets with real structure: small crops of photos, with made-up labels in 9,605 classes."""

from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image

from sharding.classes import Class
from sharding.index import ENTRY, digests, write_index
from sharding.labels import LabelTable, Rows
from sharding.manifest import Shard
from sharding.output import publish
from sharding.storage import Location
from sharding.summary import Summary

SIZE = 32
SCALES = (64, 96, 128, 192, 256)
"""Photos are shrunk to these sides, so that a crop covers a half to an eighth of their width."""
CLASSES, LABELS = 9_605, 3
"""An image has 3 positives and 3 negatives; Open Images has 6.4 labels on average."""


def crops(photos: Path, count: int, work: Path) -> Path:
    """The data set of `count` crops, which is written once. Its one shard has no tar headers."""
    out = work / f"crops-{count}"
    if (out / "manifest.json").exists():
        return out
    out.mkdir(parents=True, exist_ok=True)
    rng, files = np.random.default_rng(0), sorted(photos.rglob("*.jpg"))
    sources = rng.integers(len(files), size=count)
    entries, images = np.zeros(count, ENTRY), [b""] * count
    by_source = np.split(np.argsort(sources), np.cumsum(np.bincount(sources, minlength=len(files)))[:-1])
    for file, samples in zip(files, by_source, strict=True):
        for sample, image in zip(samples, _cut(file, len(samples), rng), strict=True):
            images[sample], entries[sample] = image, (0, len(image), *digests(image))
    entries["offset"] = np.cumsum(entries["size"]) - entries["size"]
    size = (out / "shard").write_bytes(b"".join(images))
    folder = Location.parse(out)
    index = write_index(folder, [Shard("shard", size, count)], entries, [f"{at}.jpg" for at in range(count)])
    classes = [Class(f"c{at}", f"c{at}") for at in range(CLASSES)]
    publish(folder, index, _labels(sources, len(files), rng), classes, Summary())
    return out


def _cut(file, count, rng):
    with Image.open(file) as photo:
        pyramid = [np.asarray(photo.convert("RGB").resize((side, side))) for side in SCALES]
    for scale, top, left in rng.random((count, 3)):
        pixels = pyramid[int(scale * len(SCALES))]
        top, left = (int(at * (len(pixels) - SIZE + 1)) for at in (top, left))
        yield simplejpeg.encode_jpeg(np.ascontiguousarray(pixels[top : top + SIZE, left : left + SIZE]), 90)


def _labels(sources, photos, rng):
    """Crops of one photo share their positives. Each label is from a range of its own, so none repeats."""
    width = CLASSES // (2 * LABELS)
    common_first = (width * rng.random((photos, LABELS)) ** 2).astype(int)
    drawn = np.hstack([common_first[sources], rng.integers(width, size=(len(sources), LABELS))])
    drawn += width * np.arange(2 * LABELS)
    lengths = np.full(len(sources), LABELS)
    return LabelTable(*(Rows.from_lengths(lengths, part.ravel()) for part in np.hsplit(drawn, 2)), CLASSES)
