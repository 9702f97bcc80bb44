"""From an image file of any depth and bands to 8-bit RGB.

It needs only NumPy and Pillow, and every export holds a copy, so that a model reads images alike anywhere.
"""

import io
import json
import re
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

_LEVELS = [(1 << bits) - 1 for bits in range(8, 33, 2)]
_UNIT_FLOATS = 2.0  # Floats that stay below this run from 0 to 1, with some overshoot.
_OPAQUE = 250
_MIN_OPAQUE_SHARE = 0.25
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")


def load_image(file: str | Path, export: str | Path = Path(__file__).parent) -> Image.Image:
    """The upright RGB image that the model in the folder `export` expects, ready for timm's transform."""
    config = json.loads(Path(export, "config.json").read_bytes())
    side = config["pretrained_cfg"]["input_size"][1] * config["decoding"]["oversampling"]
    data = Path(file).read_bytes()
    with Image.open(io.BytesIO(data)) as source:
        if source.mode != "CMYK":
            source.draft("RGB", (side, side))
        image = to_rgb(source, data, config["decoding"]["white_level"])
        image.getexif()[ExifTags.Base.Orientation] = source.getexif().get(ExifTags.Base.Orientation, 1)
    return ImageOps.exif_transpose(image)


def to_rgb(image: Image.Image, data: bytes, white_level: int | None = None) -> Image.Image:
    """`image` is `data`, opened and not yet loaded. A deep image is scaled so that `white_level` is 255."""
    declared = image.format != "TIFF" or ExifTags.Base.ExtraSamples in image.getexif()
    if (samples := deep_samples(image, data)) is not None:
        own = own_white_level(samples)
        white = max(own, white_level or 0) if own else 1
        scaled = Image.fromarray((samples * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        image = scaled
    if image.has_transparency_data:
        is_band = image.mode == "RGBA"
        image = image.convert("RGBA")
        if not is_band or (declared and _is_transparency(image)):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")


def deep_samples(image: Image.Image, data: bytes) -> np.ndarray | None:
    """[H, W] or [H, W, 3] if the file has more than 8 bits a sample. `image` is `data`, not yet loaded."""
    if image.mode.startswith(("I", "F")):
        return np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
    tiles = getattr(image, "tile", None)
    layout = tiles and tiles[0].args
    if not (deep := _DEEP_COLOUR.fullmatch(str(layout[0] if isinstance(layout, tuple) else layout))):
        return None
    # Of 16-bit colour Pillow keeps the high bytes. Told that the byte order is the other, it keeps the low.
    if deep[1] == "LA":
        return _unpacked(data, "RGBA").view(">u2")[..., 0]
    low = _unpacked(data, f"{deep[1]};16{'L' if deep[2] == 'B' else 'B'}")
    return (np.asarray(image).astype(np.uint16) << 8 | low)[..., :3]


def own_white_level(samples: np.ndarray) -> int:
    """The top of the fewest of 8, 10, 12 ... bits that hold `samples`, or 0 for floats from 0 to 1."""
    peak = samples.max()
    if samples.dtype.kind == "f" and peak < _UNIT_FLOATS:
        return 0
    return next((level for level in _LEVELS if int(peak) <= level), _LEVELS[-1])


def _unpacked(data: bytes, layout: str) -> np.ndarray:
    with Image.open(io.BytesIO(data)) as twin:
        twin.tile = [
            tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
            for tile in twin.tile
        ]
        return np.asarray(twin)


def _is_transparency(image: Image.Image) -> bool:
    """Writers call any fourth band alpha. Unlike a cut-out, infrared or a stain is seldom at its top."""
    counts = image.getchannel("A").histogram()
    if sum(counts[_OPAQUE:]) > _MIN_OPAQUE_SHARE * sum(counts[1:]):
        return True
    return image.convert("RGB").getcolors(1) is not None  # One colour: the picture is all in the band.
