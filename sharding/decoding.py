"""The choices in turning a file into pixels, on which training, prediction and exports must agree."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Decoding:
    white_level: int | None = None
    """The value that is white in images of more than 8 bits. A brighter image is scaled by its own depth."""
    oversampling: int = 4
    """A whole JPEG is decoded at a reduced scale only while it stays this many times the model's size.

    The result then hardly differs from resizing the full image, as other programs do.
    """
    pillow_resize: bool = True
    """A whole image is resized by Pillow, as an export's is. torch rounds otherwise, and a ViT notices."""


DEFAULT = Decoding()
VERSION_1 = Decoding(white_level=65535, oversampling=1, pillow_resize=False)
"""What runs of format version 1 were trained and scored with."""
