"""The calibrated probabilities, and the number of missing positives with its range."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dist_train.exposure.calibration.anchor import above, guess
from dist_train.exposure.calibration.likelihood import INTERCEPT, SLOPES, TAGGING, Likelihood
from dist_train.exposure.calibration.mixed_model import fit

MAX_SLOPE = 2.0
"""Of logit q over the score, for a rare class."""
MODEL_ERROR = 0.15
"""A deviation of the log count that no number of labels removes."""
TOLERANCE = 1.5
"""The labels cannot tell if no number is within this factor of the whole range."""
REFUTED = 0.1
"""The rival that positives go missing at random is dropped if it fits worse by so many nats a known label."""
AS_GOOD = 0.012
"""Up to so many, it fits as well as the model."""
FEW_MISSING = 0.35
"""Labels are nearly complete if the rival misses less than this share of the positives."""
HARD_SHARE = 0.15
"""Of the known positives. With so many below the mixtures' upper parts, not only obvious ones were tagged."""


class Missing(NamedTuple):
    """A number of missing positives, and a range of about 95%."""

    estimate: float
    low: float
    high: float

    @property
    def undetermined(self) -> bool:
        """Whether the labels cannot tell the number to within a factor of `TOLERANCE`."""
        return self.high > TOLERANCE**2 * self.low + 1


@dataclass(frozen=True)
class Calibration:
    coefficients: Tensor
    """[3, C] of 1, t and asinh t in logit q."""
    prevalences: Tensor
    """[C] the share of images in which a class is present, known or not."""
    counts: Tensor
    """[C] the expected number of missing positives."""
    unknowns: Tensor
    """[C] the number of unknown labels."""
    variances: Tensor
    """[C] of `counts`: the part that is each class's own."""
    loadings: Tensor
    """[C, F] of `counts` on independent errors that all classes share."""
    rivals: Tensor
    """[2, C] rival `counts`: the least if positives go missing at random, and what the scores' shape says."""

    def probabilities(self, scores: Tensor) -> Tensor:
        """[B, C] the probability that a class is present, given that it is unknown."""
        intercept, slope, bend = self.coefficients
        return intercept.addcmul(slope, scores).addcmul_(bend, scores.asinh()).sigmoid_()

    def missing(self, classes: slice | list[int] = slice(None)) -> Missing:
        """The delta method on the log of the count, stretched to hold the rivals."""
        count, most = float(self.counts[classes].sum()), float(self.unknowns[classes].sum())
        variance = _variance_of_sum(self.variances[classes], self.loadings[classes])
        factor = float((2 * variance.sqrt() / max(count, 1e-9)).exp())
        low, high = self.rivals[:, classes].sum(1).tolist()
        return Missing(count, min(count / factor, low), min(max(count * factor, high), most))


def calibrate(counts: Tensor, totals: Tensor) -> Calibration:
    """Fit the `histogram` of a random sample. [C, 3] `totals` count the three states in all images."""
    counts, totals = counts.double(), totals.double()
    anchor = guess(counts, totals)
    model, rival = (Likelihood(counts, totals, anchor, at_random) for at_random in (False, True))
    (regimes, variances, common), (rival_regimes, rival_variances, rival_common) = fit(model), fit(rival)

    def mean(values: Tensor, regimes: Tensor = regimes) -> Tensor:
        """Over the two regimes."""
        return torch.einsum("rc,rc...->c...", regimes, values)

    coefficients = mean(model.weights[..., :TAGGING])
    fitted = (model.unknowns * (coefficients @ model.basis[:, :TAGGING].T).sigmoid()).sum(1)
    at_random = mean(rival.missing, rival_regimes)
    misfit = (mean(model.fit) - mean(rival.fit, rival_regimes)).sum() / (counts[..., :2].sum() + 1e-9)
    weight = _nearly_complete(model, at_random, misfit) * (at_random.sum() < fitted.sum())
    missing = fitted ** (1 - weight) * at_random**weight
    present, scale = totals[:, 0] + missing, (missing + 1e-30) / (fitted + 1e-30)
    coefficients = coefficients.lerp(mean(rival.weights[..., :TAGGING], rival_regimes), weight)
    coefficients = _flattened(coefficients, model, missing, present / model.images)
    coefficients[:, 2] -= coefficients[:, 1]
    # Selection on the score is taken as a guide to selection on what the score does not show.
    hidden = missing * (mean(model.selection()) / 2).tanh()
    # Labels bound the count from below only where q comes near 1 among the known positives.
    sure = ((mean(rival.q, rival_regimes) * counts[..., 0]).sum() + 1) / (counts[..., 0].sum() + 1)
    # The rival's error is in the level of q, and so in the count of all positives.
    rival_present = totals[:, 0] + at_random
    variance = _variance_of_sum(mean(rival_variances, rival_regimes), rival_common)
    error = (MODEL_ERROR**2 + variance / (rival_present.sum() + 1e-9) ** 2).sqrt()
    least = (rival_present * (-2 * error).exp() - totals[:, 0]).clamp(min=0)
    least *= (2 * sure).clamp(max=1) ** 2 * (1 - anchor.refuted.mean())
    # The shape has no say over the positives that checking at random found.
    found = (counts[..., 0] + 1e-9) / (counts[..., 0] + 1e-9).sum(1, keepdim=True)
    blind = (found * mean((model.curves[2] - model.finding).exp())).sum(1) * (totals[:, 1] > 0)
    shape = (anchor.most * model.images - totals[:, 0]).clamp(min=0).lerp(missing, blind)
    return Calibration(
        coefficients=coefficients.T.float(),
        prevalences=(present / model.images).float(),
        counts=missing,
        unknowns=totals[:, 2],
        variances=mean(variances + (model.missing - fitted) ** 2) * scale**2,
        loadings=torch.column_stack(
            [common * scale[:, None], hidden, MODEL_ERROR * (missing * present).sqrt()]
        ),
        rivals=torch.stack([missing if misfit > REFUTED else least, shape]),
    )


def _variance_of_sum(variances: Tensor, loadings: Tensor) -> Tensor:
    """Of counts with [C] `variances` of their own, and [C, F] `loadings` on errors that they share."""
    return variances.sum() + loadings.sum(0).square().sum()


def _nearly_complete(model: Likelihood, at_random: Tensor, misfit: Tensor) -> Tensor:
    """From 0 to 1: how far to take the [C] `at_random` counts of missing positives instead of the model's.

    The mixtures give a prevalence to within some tens of percent, which is useless where most positives are
    known. Labels also look complete where only obvious positives were tagged, but then none is a hard one.
    """
    positives, images = model.counts[..., 0], model.density[..., 0]
    ranks = 1 - images.cumsum(1) + images / 2
    hard = (positives * (ranks > model.anchor.share.sigmoid()[:, None])).sum() / (positives.sum() + 1)
    unknown = at_random.sum() / (at_random.sum() + model.totals[:, 0].sum() + 1e-9)
    return above(hard / HARD_SHARE) * (1 - above(unknown / FEW_MISSING)) * (1 - above(misfit / AS_GOOD))


def _flattened(coefficients: Tensor, model: Likelihood, missing: Tensor, prevalences: Tensor) -> Tensor:
    """[C, 3] with capped slopes, and intercepts that keep each class's `missing` count.

    Where labels were chosen by score, their steep rise passes in part for that of q, which would make the
    targets far too sure. A common class may be steeper, since its two modes are fewer deviations apart.
    """
    slopes = coefficients[:, SLOPES].minimum(MAX_SLOPE / (1 - prevalences[:, None]))
    intercepts, rise = coefficients[:, INTERCEPT].clone(), slopes @ model.basis[:, SLOPES].T
    for halving in range(20):
        counts = (model.unknowns * (intercepts[:, None] + rise).sigmoid()).sum(1)
        intercepts += 32 / 2**halving * (missing - counts).sign()
    return torch.column_stack([intercepts, slopes])
