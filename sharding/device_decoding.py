"""Decoding, cropping and resizing on the training device: nvJPEG on a GPU."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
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
    try:
        found = decode_jpeg([encoded[slot] for slot in slots], device=device) if slots else []
        decoded = dict(zip(slots, found, strict=True))
    except RuntimeError:  # It does not say which image is flawed. The host forgives or names it.
        decoded = {}
    batch = torch.empty(len(encoded), size, size, 3, dtype=torch.uint8, device=device)
    for slot, (crop, flip) in enumerate(views):
        if slot in decoded:
            pixels = decoded[slot][None, :, *images.region(crop, *decoded[slot].shape[1:])]
            batch[slot] = images.resize(pixels.float(), size, flip).round_()
        else:
            batch[slot] = torch.from_numpy(on_host(slot))
    return batch
