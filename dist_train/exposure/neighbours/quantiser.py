"""Scalar quantisation: the type in which a search multiplies unit vectors, and its error bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from dist_train.exposure.embeddings import BLOCK

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3}


@dataclass(frozen=True)
class Quantiser:
    encode: Callable[[Tensor], Tensor]
    multiply: Callable[[Tensor, Tensor], Tensor]
    product: torch.dtype
    tolerance: float
    unit: float = 1.0
    """A product times this is a cosine."""
    lowest: float = -torch.inf
    """Below every product."""


def floats(precision: torch.dtype) -> Quantiser:
    return Quantiser(lambda vectors: vectors.to(precision), torch.mm, precision, TOLERANCES[precision])


def integers(width: int) -> Quantiser:
    """8 bits. The range and the tolerance are six standard deviations.

    After a random rotation, the components of any unit vector are about normal. So one step size suits all
    vectors, and their rounding errors are independent.
    """
    step = min(6 / math.sqrt(width), 1) / 127

    @cache  # Not before it is needed: a small slice goes to FAISS.
    def rotation() -> Tensor:
        noise = torch.randn(width, width, generator=torch.Generator().manual_seed(0))
        return torch.linalg.qr(noise).Q / step

    def encode(vectors: Tensor) -> Tensor:
        parts = (part.float() @ rotation() for part in vectors.split(BLOCK))
        return torch.cat([part.round_().clamp_(-127, 127).to(torch.int8) for part in parts])

    return Quantiser(encode, torch._int_mm, torch.int32, 6 * step * math.sqrt(2 / 12), step**2, -(2**31))


def narrowest(device: torch.device, width: int) -> Quantiser:
    """A CPU with VNNI multiplies 8-bit integers four times as fast as float32."""
    if device.type == "cuda":
        return floats(torch.float16)
    return integers(width) if torch.cpu.get_capabilities().get("avx512_vnni") else floats(torch.float32)
