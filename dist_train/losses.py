"""The losses. Each maps [B, C] logits, labels and evidence to a [B, C] float32 loss for each entry.

Labels are +1 (present), -1 (absent) and 0 (unknown). The loop sums over classes and takes the mean
over the global batch.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from dist_train.config import LossConfig


@dataclass(frozen=True)
class Context:
    """What a loss may know beyond logits and labels."""

    config: LossConfig
    evidence: Tensor | None = None
    """[B, C] from the exposure stage."""


def no_exposure(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """Unknowns are left out."""
    return _known(logits, labels, context, unknown=torch.zeros_like(logits))


def full_exposure(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """Unknowns count as absent."""
    return _known(logits, labels, context, unknown=softplus(logits))


def soft_exposure(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """An unknown leans the way of its temperature's sign, and the less the greater the temperature."""
    assert context.evidence is not None
    return _known(logits, labels, context, unknown=softplus(-logits / context.evidence))


def _known(logits: Tensor, labels: Tensor, context: Context, unknown: Tensor) -> Tensor:
    """Cross-entropy where the label is known, and `unknown` elsewhere."""
    weights = torch.where(labels > 0, context.config.positive_weight or 1.0, 1.0)
    return torch.where(labels == 0, unknown, weights * softplus(-labels * logits))


LOSSES: dict[str, Callable[[Tensor, Tensor, Context], Tensor]] = {
    "ne": no_exposure,
    "fe": full_exposure,
    "se": soft_exposure,
}


def entry_losses(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    return LOSSES[context.config.name](logits.float(), labels, context)
