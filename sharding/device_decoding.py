"""Decoding, cropping and resizing on the training device: nvJPEG on a GPU."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sharding import images
from sharding.errors import UserError


def decode_batch(
    encoded: Sequence[bytes],
    size: int,
    views: Sequence[images.View],
    device: torch.device,
    on_host: Callable[[int], np.ndarray],
) -> Tensor:
    """uint8 [B, size, size, 3]. `on_host` gives the result for a slot whose image nvJPEG cannot read."""
    try:
        from torchcodec.decoders import decode_jpeg
    except ImportError:
        raise UserError(
            "data.decode=device needs TorchCodec. Install the package's `nvjpeg` extra, or leave it out."
        ) from None
    slots = [slot for slot, data in enumerate(encoded) if images.is_plain_jpeg(data)]
    decoded = _decode(lambda files: decode_jpeg(files, device=device), {at: encoded[at] for at in slots})
    batch = torch.empty(len(encoded), size, size, 3, dtype=torch.uint8, device=device)
    for slot, (crop, flip) in enumerate(views):
        if slot in decoded:
            pixels = decoded[slot][None, :, *images.region(crop, *decoded[slot].shape[1:])]
            batch[slot] = images.resize(pixels.float(), size, flip).round_()
        else:
            batch[slot] = torch.from_numpy(on_host(slot))
    return batch


def _decode(decoder: Callable[[list[bytes]], Any], files: dict[int, bytes]) -> dict[int, Tensor]:
    """By slot, without the flawed images, which the host forgives or names. A failing decoder is an error."""
    try:
        return dict(zip(files, decoder(list(files.values())), strict=True)) if files else {}
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # It does not say which image is flawed, or whether any is.
        Image.new("RGB", (64, 64)).save(flawless := io.BytesIO(), "JPEG")
    try:
        decoder([flawless.getvalue()])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise UserError(
            f"data.decode=device cannot decode any image here: {str(error).splitlines()[0]}\n"
            "Install a TorchCodec with nvJPEG for this torch, or set data.decode=host."
        ) from None
    if len(files) == 1:
        return {}
    return {at: image for slot, data in files.items() for at, image in _decode(decoder, {slot: data}).items()}
