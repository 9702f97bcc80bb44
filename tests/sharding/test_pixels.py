"""Images of more than 8 bits, and bands that only look like transparency."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from sharding.dataset import Dataset
from sharding.decoding import Decoding
from sharding.images import decode
from sharding.importers.csv import shard_csv
from sharding.options import Options

RAMP = np.linspace(0, 1, 32 * 32).reshape(32, 32)


def saved(samples, format="PNG"):
    Image.fromarray(samples).save(file := io.BytesIO(), format)
    return file.getvalue()


def deep_png(samples):
    """Pillow writes no 16-bit colour."""
    height, width, bands = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks
    )


FORMS = {
    "grey PNG": lambda share: saved((share * 4095).astype(np.uint16)),
    "10 bits in TIFF": lambda share: saved((share * 1023).astype(np.uint16), "TIFF"),
    "32-bit integers": lambda share: saved((share * 4095).astype(np.int32), "TIFF"),
    "floats to 1": lambda share: saved(share.astype(np.float32), "TIFF"),
    "floats to 255": lambda share: saved((share * 255).astype(np.float32), "TIFF"),
    "colour": lambda share: deep_png(np.dstack([share * 4095] * 3)),
    "four bands": lambda share: deep_png(np.dstack([share * 4095] * 4)),
    "grey and alpha": lambda share: deep_png(np.dstack([share * 4095, np.full_like(share, 65535)])),
}


@pytest.mark.parametrize("max_side", [None, 16])
@pytest.mark.parametrize("form", FORMS)
def test_one_white_level_holds_for_the_whole_set(file, tmp_path, out, form, max_side):
    file("bright.png", FORMS[form](RAMP)), file("dim.png", FORMS[form](RAMP / 8))
    shard_csv(tmp_path, None, out, file("classes.txt", "mass"), options=Options(max_side))
    dataset = Dataset.open(out)
    for name, data in zip(dataset.names([0, 1]), dataset.read([0, 1]), strict=True):
        expected = 255 * RAMP.reshape(8, 4, 8, 4).mean((1, 3)) / (8 if name == "dim.png" else 1)
        assert np.abs(decode(data, 8, decoding=dataset.decoding) - expected[..., None]).mean() < 2


def test_an_image_brighter_than_the_white_level_is_not_clipped():
    pixels = decode(saved((RAMP * 65535).astype(np.uint16)), 32, decoding=Decoding(4095))
    assert np.abs(pixels[..., 0] - 255 * RAMP).max() <= 1


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize(
    "band", [RAMP * 255, RAMP * 0, (RAMP > 0.9) * RAMP * 200], ids=["infrared", "empty", "stain"]
)
def test_a_fourth_band_that_is_no_cut_out_leaves_the_colours_alone(band, format):
    colours = np.random.default_rng(0).integers(256, size=(32, 32, 3))
    assert np.array_equal(decode(saved(np.dstack([colours, band]).astype(np.uint8), format), 32), colours)


def test_a_cut_out_and_a_drawing_in_the_alpha_band_lie_on_white():
    colours, inside = np.random.default_rng(0).integers(256, size=(32, 32, 3)), RAMP > 0.8
    pixels = decode(saved(np.dstack([colours, 255 * inside]).astype(np.uint8)), 32)
    assert np.array_equal(pixels, np.where(inside[..., None], colours, 255))
    pixels = decode(saved(np.dstack([0 * colours, 100 * inside]).astype(np.uint8)), 32)
    assert np.array_equal(pixels[..., 0], 255 - 100 * inside)


@pytest.mark.parametrize("shape", [(384, 254), (50, 70)])
def test_a_whole_image_has_exactly_the_pixels_of_pillow(shape):
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    expected = Image.fromarray(pixels).resize((224, 224), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(decode(saved(pixels), 224), expected)
