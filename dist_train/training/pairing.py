"""An augmentation for cached tokens: two images' tokens together show the classes of both.

It is to attention pooling what MixUp (Zhang et al., 2018) is to pixels.
"""

import numpy as np
import torch
from torch import Tensor

from dist_train.losses import Evidence
from dist_train.runtime import hardware


def pair(tokens: Tensor, labels: np.ndarray, evidence: Evidence) -> tuple[Tensor, np.ndarray, Evidence]:
    """Join each image with the one before it. A class is present if either has it."""
    absent = hardware.to_device(labels < 0, tokens.device)

    def of_either(own: Tensor) -> Tensor:
        other = own.roll(1, 0)
        return torch.where(absent, other, torch.where(absent.roll(1, 0), own, torch.maximum(own, other)))

    joined = torch.cat([tokens, tokens.roll(1, 0)], 1)
    return joined, np.maximum(labels, np.roll(labels, 1, 0)), evidence.map(of_either)
