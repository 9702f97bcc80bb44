"""Fitting all classes' parameters together, as a generalised linear mixed model."""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_train.exposure.calibration.likelihood import CHECKING, EXCESS, INTERCEPT, PRIORS, SLOPES, Likelihood

STEPS = 40
FREEDOM = 4.0
"""Of the Student's t that ties a class to the others: heavy tails let a class be unlike them."""


class Posterior(NamedTuple):
    regimes: Tensor
    """[2, C] the probability of each of `Likelihood`'s regimes."""
    variances: Tensor
    """[2, C] of the missing count, given the means over classes."""
    loadings: Tensor
    """[C, P] of the missing count on the errors of those means."""


def fit(likelihood: Likelihood) -> Posterior:
    """Fisher scoring for a mixed model. It leaves `likelihood` at the mode.

    A Schur complement moves the means, MacKay's update learns the spreads, and Laplace's approximation weighs
    each class's two regimes.
    """
    _, means, deviations, guesses = torch.tensor(PRIORS).to(likelihood.counts).T
    means[SLOPES] = likelihood.anchor.slope.median().clamp(0.1, 10).expm1().log()
    theta = likelihood.start(means)
    centre, spread = theta[0].median(0).values, guesses
    shared = torch.ones_like(theta[:, :1], dtype=torch.bool)
    shared[..., INTERCEPT] = shared[1, :, CHECKING] = False
    regime = theta.new_tensor([[0.9], [0.1]]).expand(theta.shape[:2])

    def posterior(theta: Tensor) -> Tensor:
        scale = spread.where(shared, deviations)
        squares = ((theta - centre.where(shared, means)) / scale) ** 2
        return likelihood(theta) - ((FREEDOM + 1) / 2 * (squares / FREEDOM).log1p() + scale.log()).sum(2)

    for step in range(STEPS + 1):
        value = posterior(theta)
        gradient, information, change = likelihood.derivatives()
        offset = theta - centre.where(shared, means)
        pull = (FREEDOM + 1) / (FREEDOM * spread.where(shared, deviations) ** 2 + offset**2)
        root = torch.linalg.cholesky(information + pull.diag_embed())
        covariance = torch.cholesky_inverse(root)
        if step >= 5:  # Before that, neither regime is near its mode.
            evidence = value - root.diagonal(0, 2, 3).log().sum(2)
            evidence[1] += likelihood.anchor.seen.log()
            regime = (evidence + (regime.sum(1, keepdim=True) + 1).log()).softmax(0)
        tie = regime[..., None] * pull * shared
        follow = covariance * (pull * shared)[..., None, :]
        precision = (deviations**-2 + tie.sum((0, 1))).diag() - (tie[..., None] * follow).sum((0, 1))
        if step == STEPS:
            break
        move = (covariance @ (gradient - pull * offset)[..., None])[..., 0]
        shift = torch.linalg.solve(
            precision, (tie * (offset + move)).sum((0, 1)) - (centre - means) / deviations**2
        )
        shift = _limit(shift, 1) / 2
        centre, move = centre + shift, _limit(move + follow @ shift, 2)
        trials = torch.stack([theta + size * move for size in (0, 0.1, 0.4, 1)])
        best = torch.stack([posterior(trial) for trial in trials]).argmax(0)
        theta = trials.take_along_dim(best[None, ..., None], 0)[0]
        if step >= 3:
            learnt = regime[..., None] * shared - tie * covariance.diagonal(0, 2, 3)
            squares = (tie * ((theta - centre) * spread) ** 2).sum((0, 1))
            spread = ((squares + 2 * guesses**2) / (learnt.sum((0, 1)) + 2)).sqrt()

    # The range does not lean on the mixtures being right on average, as the estimate does.
    precision[EXCESS, EXCESS] += 1 - deviations[EXCESS] ** -2
    common = (regime[..., None] * (change[..., None, :] @ follow)[..., 0, :]).sum(0)
    common = torch.linalg.solve_triangular(torch.linalg.cholesky(precision), common.T, upper=False).T
    return Posterior(regime, (change[..., None, :] @ covariance @ change[..., None])[..., 0, 0], common)


def _limit(move: Tensor, most: float) -> Tensor:
    """Shorten a step until no parameter moves by more than `most`."""
    return move / (move.abs().amax(-1, keepdim=True) / most).clamp(min=1)
