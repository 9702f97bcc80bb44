import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from sharding.errors import UserError
from sharding.images import decode, find_images, prepare


def scene(width=96, height=64):
    """Smooth, and different under every turn and mirror."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return Image.fromarray((255 * np.stack([x, y, x * y], 2)).astype(np.uint8))


def encoded(image, format="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def slow_decode(data, size, crop=(0, 0, 1, 1), flip=False):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image = image.crop([round(share * side) for share, side in zip(crop, image.size * 2, strict=True)])
    image = image.resize((size, size), Image.Resampling.BILINEAR)
    return np.asarray(ImageOps.mirror(image) if flip else image)


def distance(a, b):
    return np.abs(a.astype(float) - b).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_crops_are_taken_from_the_upright_image(format, orientation):
    data, crop = encoded(scene(400, 240), format, orientation), (0.1, 0.3, 0.6, 0.9)
    pixels = decode(data, 32, crop, flip=True)
    assert pixels.shape == (32, 32, 3) and pixels.dtype == np.uint8
    assert pixels.flags.c_contiguous and pixels.flags.writeable
    assert distance(pixels, slow_decode(data, 32, crop, flip=True)) < 2.5
    assert distance(decode(prepare(data, max_side=200), 32), slow_decode(data, 32)) < 2.5


def test_fine_detail_is_averaged_and_not_aliased():
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (90, 45)))
    assert np.abs(decode(encoded(stripes, "PNG"), 15).astype(int) - 128).max() < 16


@pytest.mark.parametrize("mode", ["L", "CMYK", "P", "1", "LA", "RGBA"])
def test_every_mode_becomes_rgb(mode):
    data = encoded(scene().convert(mode), "JPEG" if mode in ("L", "CMYK") else "PNG")
    assert distance(decode(data, 24), slow_decode(data, 24)) < 2


def test_sixteen_bits_are_scaled_and_transparency_is_white():
    grey = Image.fromarray(np.full((8, 8), 100 * 257, np.uint16))
    assert (decode(encoded(grey, "PNG"), 4) == 100).all() and (decode(encoded(grey, "TIFF"), 4) == 100).all()
    assert (decode(encoded(Image.new("RGBA", (8, 8)), "PNG"), 4) == 255).all()


def test_one_pixel_and_a_sliver_of_a_crop():
    data = encoded(Image.new("RGB", (1, 1), (9, 8, 7)), "PNG")
    assert (decode(data, 4, (0.99, 0.99, 1, 1)) == (9, 8, 7)).all()


def test_real_odd_images_agree_with_pillow(shared):
    folder = shared / "formats" / "odd-images"
    names = find_images(folder)
    assert len(names) == len(list(folder.iterdir()))
    for name in names:
        data = (folder / name).read_bytes()
        assert prepare(data) == data
        if name not in ("i_trns.png", "16bit.cropped.tif"):  # which Pillow clips
            assert distance(decode(data, 48), slow_decode(data, 48)) < 4, name
            assert distance(slow_decode(prepare(data, max_side=60), 12), slow_decode(data, 12)) < 3, name


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<html>404</html>",
        encoded(scene())[:700],
        encoded(scene(), "PNG")[:200],
        encoded(scene(), "EPS"),
    ],
    ids=["empty", "text", "cut JPEG", "cut PNG", "PostScript"],
)
def test_unreadable_data_is_a_user_error(data):
    for read in lambda: decode(data, 8), lambda: prepare(data), lambda: prepare(data, max_side=16):
        with pytest.raises(UserError, match=r"damaged|known format"):
            read()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    jpeg, png = encoded(scene()), encoded(scene(), "PNG")
    at = jpeg.index(b"\xff\xc0") + 5
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    for data in (
        jpeg[:at] + struct.pack(">HH", side, side) + jpeg[at + 4 :],
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
    ):
        with pytest.raises(UserError, match="limit of 80,000,000 pixels"):
            decode(data, 8)


def test_only_large_images_are_shrunk():
    data = encoded(scene(), orientation=6)
    assert prepare(data, max_side=96) == data
    assert Image.open(io.BytesIO(prepare(data, max_side=48))).size == (32, 48)


def test_finding_follows_links_once_and_leaves_out_hidden_files(pictures):
    folder = pictures("b.JPG", "a/x.y.png", "a/._x.y.png", ".cache/c.jpg", "notes.txt")
    (folder / "a" / "loop").symlink_to(folder)
    (folder / "more").symlink_to(pictures("d.jpg", folder="elsewhere"))
    assert find_images(folder) == ["a/x.y.png", "b.JPG", "more/d.jpg"]
