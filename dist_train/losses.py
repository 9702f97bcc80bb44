"""The losses. Each maps [B, C] logits and labels to a [B, C] float32 loss for each entry.

Labels are +1 (present), -1 (absent) and 0 (unknown). The loop sums over classes and takes the mean
over the global batch. docs/method.md has the formulas. To add a loss, write a function and `@declare` it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad, softplus

from dist_train.config.schema import LossConfig
from sharding.errors import UserError

NEGATIVE_FOCUS = 1.0
MARGIN = 0.05


class Needs(Enum):
    """The evidence that a loss can ask the exposure stage for."""

    SOFT_TARGETS = auto()
    PRIORS = auto()
    TEMPERATURES = auto()
    LABEL_TEMPERATURES = auto()
    """From related classes alone."""
    IMAGE_TEMPERATURES = auto()
    """From similar images alone."""


class Evidence(NamedTuple):
    """What the exposure stage says about a batch's unknown labels. The part that a loss needs is [B, C].

    The others are None, and all are where the data set has no unknown label.
    """

    soft_targets: Tensor | None = None
    """The probability that the class is present."""
    temperatures: Tensor | None = None
    priors: Tensor | None = None
    """The share of all images that hold the class."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Evidence":
        return Evidence(*(None if part is None else change(part) for part in self))


@dataclass(frozen=True)
class Context:
    """What a loss may know beyond logits and labels."""

    config: LossConfig
    evidence: Evidence = field(default_factory=Evidence)
    epoch: int = 0
    """Counted from 0."""
    images: float | None = None
    """How many images all ranks hold at once, if that is not B."""
    concatenate: Callable[[Tensor], Tensor] = lambda tensor: tensor
    """Joins all ranks' tensors."""


LossFunction = Callable[[Tensor, Tensor, Context], Tensor]


@dataclass(frozen=True)
class Loss:
    function: LossFunction
    needs: Needs | None
    defaults: dict[str, Any]
    """Of the settings whose best value depends on the loss."""
    reads_epoch: bool


LOSSES: dict[str, Loss] = {}


def declare(
    name: str, needs: Needs | None = None, *, beta: float = 10, centre: bool = True, reads_epoch: bool = False
) -> Callable[[LossFunction], LossFunction]:
    """Make a function available as `loss.name`, with its defaults for `loss.beta` and `exposure.centre`."""

    def register(function: LossFunction) -> LossFunction:
        LOSSES[name] = Loss(function, needs, {"loss.beta": beta, "exposure.centre": centre}, reads_epoch)
        return function

    return register


def named(name: str) -> Loss:
    if name not in LOSSES:
        raise UserError(f"loss.name cannot be {name!r}. It should be one of {', '.join(map(repr, LOSSES))}.")
    return LOSSES[name]


@declare("cse", Needs.SOFT_TARGETS)
def calibrated_soft_exposure(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """Cross-entropy in which an unknown's target is its probability of being present."""
    targets = (labels > 0).float()
    if context.evidence.soft_targets is not None:
        targets = torch.where(labels == 0, context.evidence.soft_targets, targets)
    return binary_cross_entropy_with_logits(logits, targets, reduction="none")


@declare("ne")
def no_exposure(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """NE (Kundu & Tighe, 2020): unknowns are left out."""
    return torch.where(labels == 0, 0, softplus(-labels * logits))


@declare("wne")
def weighted_no_exposure(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """Partial BCE (Durand et al., 2019): an image weighs the more, the fewer of its labels are known."""
    share = (labels != 0).sum(1, keepdim=True).clamp(min=1) / labels.shape[1]
    weights = 5.45 - 4.45 * share if context.config.weighting == "line" else 1 / share
    return weights * no_exposure(logits, labels, context)


@declare("fe")
def full_exposure(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """FE (Kundu & Tighe, 2020), also called assume-negative: unknowns count as absent."""
    return softplus(torch.where(labels > 0, -logits, logits))


@declare("se-i", Needs.IMAGE_TEMPERATURES, beta=5, centre=False)
@declare("se-l", Needs.LABEL_TEMPERATURES, centre=False)
@declare("se", Needs.TEMPERATURES, centre=False)
@declare("ls")
def soft_exposure(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """SE (Kundu & Tighe, 2020): an unknown's logit is divided by a signed temperature.

    The sign says present or absent, and a large temperature says little. `ls` has one for all unknowns.
    """
    given = context.evidence.temperatures
    temperatures = context.config.temperature if given is None else given
    return softplus(-logits / torch.where(labels == 0, temperatures, labels))


@declare("pasl", Needs.PRIORS)
def partial_asymmetric(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """P-ASL (Ben-Baruch et al., 2022): an asymmetric focal loss in which unknowns count as absent.

    The batch's likeliest unknowns, and those of common classes, are ignored.
    """
    config, unknown = context.config, labels == 0
    shifted = (logits.sigmoid() - MARGIN).clamp(min=0)
    focus = shifted.detach() ** torch.where(unknown, config.unknown_focus, NEGATIVE_FOCUS)
    entries = torch.where(labels > 0, softplus(-logits), -focus * torch.log1p(-shifted))
    ignored = _likeliest(logits, unknown, config.ignored_per_image, context)
    if context.evidence.priors is not None:
        ignored |= unknown & (context.evidence.priors > config.max_prior)
    return entries.masked_fill(ignored, 0)


@declare("llr", reads_epoch=True)
def large_loss_rejection(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    """LL-R (Kim et al., 2022): FE without the unknowns of largest loss, whose share grows every epoch."""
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


def entry_losses(logits: Tensor, labels: Tensor, context: Context) -> Tensor:
    entries = LOSSES[context.config.name].function(logits.float(), labels, context)
    weight = context.config.positive_weight
    return entries if weight == 1 else torch.where(labels > 0, weight * entries, entries)
