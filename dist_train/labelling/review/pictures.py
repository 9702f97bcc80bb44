"""A data set's images as a person should see them: whole, upright and in their own shape."""

import io
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from sharding.dataset import Dataset
from sharding.images import upright
from sharding.parallel import ordered_map
from sharding.progress import progress

# WebP takes about two thirds of JPEG's bytes. Its slower methods save little more.
_ENCODERS: dict[str, dict[str, int]] = {"WEBP": {"quality": 75, "method": 1}, "JPEG": {"quality": 88}}


def picture(dataset: Dataset, sample: int, size: int, kind: str) -> bytes:
    """At most `size` pixels on the longer side. Encoding it anew leaves a photo's metadata behind."""
    pixels = upright(dataset.read(np.array([sample]))[0], size, size, dataset.decoding.white_level)
    image = Image.fromarray(pixels)
    image.thumbnail((size, size), Image.Resampling.BICUBIC)
    image.save(file := io.BytesIO(), kind, **_ENCODERS[kind])
    return file.getvalue()


def pictures(dataset: Dataset, wanted: Sequence[tuple[int, int]], kind: str) -> Iterator[bytes]:
    """The `picture` of each sample and size, in order."""
    with progress("Pictures", len(wanted)) as advance:
        for encoded in ordered_map(lambda one: picture(dataset, *one, kind), wanted):
            yield encoded
            advance(1)
