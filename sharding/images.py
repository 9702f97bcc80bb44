"""Finding image files, and the one decoder behind sharding, training, embedding and prediction."""

import io
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from sharding.decoding import DEFAULT, Decoding
from sharding.errors import UserError
from sharding.pixels import deep_samples, own_white_level, to_rgb

if TYPE_CHECKING:
    from torch import Tensor

MAX_PIXELS = 80_000_000  # below the size at which Pillow starts to warn
MAX_FILE_BYTES = 512 << 20
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"}
)
# Pillow knows more formats, but hands some of them (PostScript) to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_START_OF_JPEG = b"\xff\xd8"
_START_OF_SCAN = 0xDA

Crop = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the image."""
View = tuple[Crop, bool]
"""A crop, and whether it is mirrored."""
WHOLE = (0.0, 0.0, 1.0, 1.0)


def find_images(folder: str | Path, others: Counter[str] | None = None) -> list[str]:
    """Sorted relative names of the images below `folder`. Links are followed and hidden files left out.

    The files that are not images are counted in `others`, by suffix.
    """
    if not Path(folder).is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the images.")
    return sorted(_walk(Path(folder), "", (), Counter() if others is None else others))


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def _walk(folder: Path, prefix: str, above: tuple[Path, ...], others: Counter[str]) -> Iterator[str]:
    real = folder.resolve()
    if real in above:  # a link back up
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                if _is_folder(entry):
                    yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", (*above, real), others)
                elif is_image_name(entry.name):
                    yield prefix + entry.name
                else:
                    others[Path(entry.name).suffix.lower()] += 1
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}. Check its permissions.") from None


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that loops. With an image's name, it is reported when it is read.
        return False


def decode(
    data: bytes, size: int, crop: Crop = WHOLE, flip: bool = False, decoding: Decoding = DEFAULT
) -> np.ndarray:
    """uint8 [size, size, 3]: `crop` of the upright image."""
    import torch  # here, so that sharding starts without it

    left, top, right, bottom = crop
    side = size * decoding.oversampling if crop == WHOLE else size
    pixels = upright(data, side / (right - left), side / (bottom - top), decoding.white_level)
    pixels = np.require(pixels[region(crop, *pixels.shape[:2])], requirements=["C", "W"])
    if crop == WHOLE and decoding.pillow_resize:
        whole = np.array(Image.fromarray(pixels).resize((size, size), Image.Resampling.BILINEAR))
        return np.ascontiguousarray(whole[:, ::-1] if flip else whole)
    # On channels-last uint8, torch has a SIMD kernel that is several times as fast as Pillow's.
    resized = resize(torch.from_numpy(pixels).unsqueeze(0).permute(0, 3, 1, 2), size, flip)
    return np.ascontiguousarray(resized.numpy())


def region(crop: Crop, height: int, width: int) -> tuple[slice, slice]:
    """The crop's rows and columns."""
    left, top, right, bottom = crop
    return _span(top, bottom, height), _span(left, right, width)


def resize(pixels: "Tensor", size: int, flip: bool) -> "Tensor":
    """From [1, 3, H, W] to [size, size, 3]."""
    from torch.nn.functional import interpolate

    pixels = interpolate(pixels, (size, size), mode="bilinear", antialias=True)
    return (pixels.flip(3) if flip else pixels)[0].permute(1, 2, 0)


def is_plain_jpeg(data: bytes) -> bool:
    """Whether any JPEG decoder gives the colours that `decode` does."""
    try:
        _plain_jpeg_size(data)
    except (ValueError, UserError):
        return False
    return True


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UserError(f"the file is past the limit of {MAX_FILE_BYTES >> 20} MiB")


def _span(start: float, stop: float, length: int) -> slice:
    first = min(round(start * length), length - 1)
    return slice(first, max(round(stop * length), first + 1))


def prepare(data: bytes, max_side: int | None = None, rotation: int = 0) -> bytes:
    """The bytes to store: `data` itself, proven readable, unless it must be shrunk or turned.

    `rotation` is counter-clockwise degrees from the stored pixels, and replaces the EXIF orientation.
    """
    if max_side or rotation:
        with _opened(data) as source:
            longest = min(max_side or MAX_PIXELS, max(source.size))
            if longest < max(source.size) or rotation:
                if not rotation and (samples := deep_samples(source, data)) is not None:
                    return _shrunk_deep(_turn(samples, _orientation(source)), longest) or data
                source.draft("RGB", _scaled(source.size, longest))
                image = to_rgb(
                    source, data
                )  # which turns a TIFF upright, so the orientation is read after it
                image = image.resize(_scaled(image.size, longest), Image.Resampling.BICUBIC)
                pixels = np.asarray(image)
                pixels = np.rot90(pixels, rotation // 90) if rotation else _turn(pixels, _orientation(source))
                return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 92, colorsubsampling="420")
    upright(data, 1, 1)
    return data


def white_level(data: bytes) -> int:
    """The value that is white by this image alone; 0 if it has 8 bits, or floats from 0 to 1."""
    if data.startswith(_START_OF_JPEG):
        return 0
    with _opened(data) as source:
        samples = deep_samples(source, data)
        return 0 if samples is None else own_white_level(samples)


def _shrunk_deep(samples: np.ndarray, longest: int) -> bytes | None:
    """The depth is kept, as the set's white level is not known yet. Pillow can write only grey like that."""
    if samples.ndim > 2:
        return None
    image = Image.fromarray(samples.astype(np.float32))
    image = image.resize(_scaled(image.size, longest), Image.Resampling.BILINEAR)  # which never overshoots
    if samples.dtype.kind == "u" and samples.dtype.itemsize == 2:
        image = Image.fromarray(np.asarray(image).round().astype(np.uint16))
    image.save(file := io.BytesIO(), "TIFF" if image.mode == "F" else "PNG")
    return file.getvalue()


def _scaled(size: tuple[int, int], longest: int) -> tuple[int, int]:
    width, height = (max(1, round(side * longest / max(size))) for side in size)
    return width, height


def upright(data: bytes, width: float, height: float, white: int | None = None) -> np.ndarray:
    """uint8 [H, W, 3], at the smallest cheap scale that still has `width` and `height`."""
    try:
        return _upright_jpeg(data, width, height)
    except ValueError:  # another format, CMYK, or a flaw that Pillow forgives or names
        with _opened(data) as source:
            return _turn(np.asarray(to_rgb(source, data, white)), _orientation(source))


def _plain_jpeg_size(data: bytes) -> tuple[int, int]:
    rows, columns, space, _ = simplejpeg.decode_jpeg_header(data)
    if space not in ("YCbCr", "Gray"):
        raise ValueError(space)
    _check_pixels(columns, rows)
    return rows, columns


def _upright_jpeg(data: bytes, width: float, height: float) -> np.ndarray:
    rows, columns = _plain_jpeg_size(data)
    orientation = 1
    if _has_exif(data):
        with _opened(data) as source:
            orientation = _orientation(source)
    if orientation > 4:
        width, height = height, width
    # Only these reductions have SIMD code in libjpeg-turbo.
    step = next((n for n in (8, 4, 2) if columns >= n * width and rows >= n * height), 1)
    pixels = simplejpeg.decode_jpeg(
        data, min_width=math.ceil(columns / step), min_height=math.ceil(rows / step)
    )
    return _turn(pixels, orientation)


def _has_exif(jpeg: bytes) -> bool:
    """Hop over the segments before the pixels, which is far cheaper than opening the file with Pillow."""
    at = 2
    while at + 4 < len(jpeg) and jpeg[at + 1] != _START_OF_SCAN:
        if jpeg[at] != 0xFF or jpeg[at + 1] == 0xFF or jpeg.startswith(b"Exif", at + 4):
            return True  # or padding between segments, which Pillow can see past
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    return False


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            _check_pixels(*image.size)
            yield image
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(f"the image has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"not an image in a known format ({', '.join(_FORMATS)})") from None
    except Exception as error:  # Pillow's parsers raise many kinds on damaged files
        raise UserError(f"the image is damaged: {error}") from None


def _check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(f"the image is {width} x {height}, past the limit of {MAX_PIXELS:,} pixels")


def _orientation(image: Image.Image) -> int:
    value = image.getexif().get(ExifTags.Base.Orientation)
    return int(value) if value and value in range(1, 9) else 1


def _turn(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF orientation."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
