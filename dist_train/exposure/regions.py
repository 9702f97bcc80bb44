"""The embeddings of an image's regions, stored in 2 bits a number.

Each region is kept as its difference from the image's mean region, rounded to one of four even steps.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from dist_train.runtime import hardware

CODES, MEANS, STEPS = "region-codes.npy", "region-means.npy", "region-steps.npy"


def pack(regions: Tensor) -> dict[str, Tensor]:
    """From [B, R, D] to rows for each file."""
    unit = torch.nn.functional.normalize(regions.float(), dim=2)
    means = unit.mean(1, keepdim=True)
    steps = (unit - means).std(2, keepdim=True) + 1e-6
    levels = (((unit - means) / steps).floor().clamp(-2, 1) + 2).byte().unflatten(2, (-1, 4))
    codes = (levels << torch.arange(0, 8, 2, device=unit.device).byte()).sum(3).byte()
    return {CODES: codes, MEANS: means.half(), STEPS: steps.half()}


def unpack(rows: dict[str, np.ndarray], device: torch.device) -> Tensor:
    """[B, R, D] float32, each of about unit length."""
    codes, means, steps = (hardware.to_device(rows[name], device) for name in (CODES, MEANS, STEPS))
    levels = ((torch.arange(256, device=device)[:, None] >> torch.arange(0, 8, 2, device=device)) & 3) - 1.5
    return embedding(codes.long(), levels).flatten(2).mul_(steps.float()).add_(means.float())
