"""The losses. Each maps [B, C] logits, labels and evidence to a [B, C] float32 loss for each entry.

Labels are +1 (present), -1 (absent) and 0 (unknown). The loop sums over classes and takes the mean
over the global batch. docs/method.md has the formulas and their sources.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad, softplus

from dist_train.config import LossConfig

NEGATIVE_FOCUS = 1.0
MARGIN = 0.05


@dataclass(frozen=True)
class Context:
    """What a loss may know beyond logits and labels."""

    config: LossConfig
    evidence: Tensor | None = None
    """[B, C] from the exposure stage: chances, temperatures or class priors. None if nothing is unknown."""
    epoch: int = 0
    """Counted from 0."""
    images: float | None = None
    """How many images all ranks hold at once, if that is not B."""
    concatenate: Callable[[Tensor], Tensor] = lambda tensor: tensor
    """Joins all ranks' tensors."""


def calibrated_soft_exposure(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """An unknown's target is its chance of being present."""
    targets = (labels > 0).float()
    if context.evidence is not None:
        targets = torch.where(labels == 0, context.evidence, targets)
    return binary_cross_entropy_with_logits(logits, targets, reduction="none")


def no_exposure(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """Unknowns are left out."""
    return torch.where(labels == 0, 0, softplus(-labels * logits))


def weighted_no_exposure(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """An image weighs the more, the fewer of its labels are known."""
    share = (labels != 0).sum(1, keepdim=True).clamp(min=1) / labels.shape[1]
    weights = 5.45 - 4.45 * share if context.config.weighting == "line" else 1 / share
    return weights * no_exposure(logits, labels, context)


def full_exposure(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """Unknowns count as absent."""
    return softplus(torch.where(labels > 0, -logits, logits))


def soft_exposure(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """An unknown leans the way of its temperature's sign, and the less the greater the temperature."""
    temperatures = context.config.temperature if context.evidence is None else context.evidence
    return softplus(-logits / torch.where(labels == 0, temperatures, labels))


def partial_asymmetric(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """A focal loss in which unknowns count as absent, except the likeliest and those of common classes."""
    config, unknown = context.config, labels == 0
    shifted = (logits.sigmoid() - MARGIN).clamp(min=0)
    focus = shifted.detach() ** torch.where(unknown, config.unknown_focus, NEGATIVE_FOCUS)
    entries = torch.where(labels > 0, softplus(-logits), -focus * torch.log1p(-shifted))
    ignored = _likeliest(logits, unknown, config.ignored_per_image, context)
    if context.evidence is not None:
        ignored |= unknown & (context.evidence > config.max_prior)
    return entries.masked_fill(ignored, 0)


def large_loss_rejection(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """Full exposure, less a share of the unknowns with the largest loss that grows every epoch."""
    share = min(context.config.rejection_growth * context.epoch, 1)
    rejected = _likeliest(logits, labels == 0, share * labels.shape[1], context)
    return full_exposure(logits, labels, context).masked_fill(rejected, 0)


def _likeliest(logits: Tensor, unknown: Tensor, per_image: float, context: Context) -> Tensor:
    """The unknowns with the greatest logits in all ranks' images together, with any that tie with them."""
    count = math.ceil(round(per_image * (context.images or len(logits)), 6))
    if not count:
        return torch.zeros_like(unknown)
    scores = logits.detach().masked_fill(~unknown, -torch.inf).flatten()
    own = pad(scores, (0, max(count - len(scores), 0)), value=-torch.inf).topk(count, sorted=False).values
    return unknown & (logits >= context.concatenate(own).topk(count, sorted=False).values.min())


LOSSES: dict[str, Callable[[Tensor, Tensor, Context], Tensor]] = {
    "cse": calibrated_soft_exposure,
    "ne": no_exposure,
    "wne": weighted_no_exposure,
    "fe": full_exposure,
    "ls": soft_exposure,
    "se": soft_exposure,
    "se-l": soft_exposure,
    "se-i": soft_exposure,
    "pasl": partial_asymmetric,
    "llr": large_loss_rejection,
}


def entry_losses(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    entries = LOSSES[context.config.name](logits.float(), labels, context)
    weight = context.config.positive_weight
    return entries if weight == 1 else torch.where(labels > 0, weight * entries, entries)
