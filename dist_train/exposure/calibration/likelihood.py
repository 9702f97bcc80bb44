"""The selection model's parameters, their priors and the likelihood of a histogram."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, one_hot, softplus

from dist_train.exposure.calibration.anchor import Anchor
from dist_train.exposure.calibration.histogram import bin_centres

DOUBT = 0.1
"""The share of "no" that checking by score is expected to meet even at the top.

Without it, checking could stand in for tagging in a set without negatives, by making the top entries certain.
"""
MOST_DOUBTS = 10.0
"""The most such answers in a class. Otherwise hundreds of "yes" would look like complete tagging."""
MOST_WEIGHT = 200.0
"""A class's labels weigh as much as so many at most: a power posterior (Miller and Dunson, 2019).

The curves are never quite right. Enough labels would bend q to fit their selection, whatever the priors say.
"""
EDGE_SLOPE, EDGE_LABELS = 8.0, 5.0
"""For the start: how sharply checking by score sets in, and how many labels show that it does."""
NEVER = -30.0
"""Log odds."""

# A row for each parameter: the curve that it adds to, the prior mean and deviation of its average over the
# classes, and a first guess of its spread among them. The curves are 0: logit q, and the log odds of
# 1: tagging, 2: checking at random and 3: checking by score.
PRIORS = (
    (0, -4.0, 10.0, 1.0),  # q: intercept
    (0, 1.0, 1.0, 0.3),  # q: slope in the tails, before a softplus; its mean is taken from the mixtures
    (0, 1.0, 1.0, 0.3),  # q: slope in the bulk, likewise
    (1, -1.0, 2.0, 0.5),  # tagging: level
    (1, 0.0, 0.1, 0.02),  # tagging: liking for the obvious
    (2, -6.0, 5.0, 0.5),  # checking at random: level
    (3, -10.0, 5.0, 3.0),  # checking by score: level
    (3, 2.0, 1.0, 1.0),  # checking by score: slope
    (3, 0.0, 1.0, 0.3),  # checking by score: curvature, for those who ask about the uncertain ones
    (0, 0.0, 0.03, 0.5),  # logit prevalence less the mixture's: right on average, not for each class
    (0, -3.0, 3.0, 1.0),  # logit prevalence
)
INTERCEPT, SLOPES, TAGGING, CHECKING, BY_SCORE, EXCESS, PREVALENCE = 0, slice(1, 3), 3, 5, 6, 9, 10


class Likelihood:
    """The log-likelihood of a [C, BINS, 3] histogram, for [2, C, P] parameters.

    Each class is fitted under two *regimes*: labelled like the others, and only ever checked, never tagged.
    With `at_random` it is the model of Elkan and Noto (2008), in which nothing prefers high scores.
    """

    def __init__(self, counts: Tensor, totals: Tensor, anchor: Anchor, at_random: bool) -> None:
        self.anchor, self.at_random = anchor, at_random
        self.counts, self.totals, self.images = counts, totals, totals.sum(1)
        self.doubt = (MOST_DOUBTS / counts[..., 0].sum(1, keepdim=True)).clamp(max=DOUBT).log()
        self.power = 1 / (1 + totals[:, :2].sum(1) / MOST_WEIGHT)
        self.outside = totals - counts.sum(1)  # Labels outside the sample count as one more bin.
        self.unknowns = counts[..., 2] * (totals[:, 2] / counts[..., 2].sum(1).clamp(min=1))[:, None]
        self.density = counts.sum(2, keepdim=True) / counts.sum((1, 2), keepdim=True)
        t = bin_centres().to(counts)
        one, soft = torch.ones_like(t), 2 * (t / 2).asinh()
        liking = 0 * soft if at_random else soft
        # [BINS, P]: what each parameter multiplies.
        self.basis = torch.stack(
            [one, t - t.asinh(), t.asinh(), one, liking, one, one, soft, -(soft**2) / 2, 0 * one, 0 * one], 1
        )
        self.curve = torch.tensor([row[0] for row in PRIORS], device=t.device)
        self.design = self.basis[..., None] * one_hot(self.curve, 4)
        # Two soft constraints on the logit prevalence: the mixture's share, and its own prior.
        self.anchors = torch.stack([anchor.share, 0 * anchor.share], 1)
        trust = anchor.precision
        self.precisions = torch.stack([trust * (not at_random), torch.full_like(trust, 10)], 1)

    def __call__(self, theta: Tensor) -> Tensor:
        """[2, C] the log-likelihood. It leaves what `derivatives` needs."""
        self.weights, self.chain = theta.clone(), torch.ones_like(theta)
        self.weights[..., SLOPES], self.chain[..., SLOPES] = (
            softplus(theta[..., SLOPES]),
            theta[..., SLOPES].sigmoid(),
        )
        self.curves = torch.einsum("rcp,bpk->krcb", self.weights, self.design).contiguous()
        self.curves[1, 1] = NEVER
        if self.at_random:
            self.curves[3] = NEVER
        logit, _, at_random, by_score = self.curves
        self.q, self.finding = logit.sigmoid(), self.curves[1:].logsumexp(0)
        present, absent = logsigmoid(logit), logsigmoid(-logit)
        self.refusals = absent + at_random, absent + by_score, present + by_score + self.doubt
        positive, negative = present + self.finding, torch.stack(self.refusals).logsumexp(0)
        unknown = logsigmoid(-positive.logaddexp(negative))
        logs = torch.stack([positive + unknown, negative + unknown, unknown], -1)
        self.states = logs.exp()
        self.overall = (self.density * self.states).sum(2) + 1e-30
        self.missing = (self.unknowns * self.q).sum(2)
        self.prevalence = (self.totals[:, 0] + self.missing + 0.5) / (self.images + 1)
        self.residuals = self.prevalence.logit()[..., None] - self.anchors - theta[..., EXCESS:]
        self.fit = (self.counts * logs).sum((2, 3)) + (self.outside * self.overall.log()).sum(2)
        return self.power * self.fit - (self.precisions * self.residuals**2).sum(2) / 2

    def derivatives(self) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient, Fisher information and gradient of `missing`, at the last call's parameters."""
        positive = torch.cat([1 - self.q[None], self.curves[1:].softmax(0)])
        at_random, by_score, doubted = torch.stack(self.refusals).softmax(0)
        negative = torch.stack([doubted - self.q, 0 * doubted, at_random, by_score + doubted])
        mean = self.states[..., 0] * positive + self.states[..., 1] * negative
        rows = torch.stack([positive - mean, negative - mean, -mean], -1).movedim(0, -1)
        rows = rows[..., self.curve] * self.basis[:, None]
        overall = (rows * (self.density * self.states)[..., None]).sum(2) / self.overall[..., None]
        change = (self.unknowns * self.q * (1 - self.q)) @ self.design[..., 0]
        anchors = change / ((self.images + 1) * self.prevalence * (1 - self.prevalence))[..., None]
        anchors = anchors[..., None, :] - torch.eye(len(PRIORS)).to(change)[EXCESS:]
        counts, outside = self.power[:, None, None] * self.counts, self.power[:, None] * self.outside
        inside = (counts.sum(2, keepdim=True) * self.states).flatten(2)
        gradient = information = change.new_zeros(())
        for jacobian, pull, weight in (
            (rows.flatten(2, 3), counts.flatten(1), inside),
            (overall, outside, outside.sum(1, keepdim=True) * self.overall),
            (anchors, -self.precisions * self.residuals, self.precisions),
        ):
            gradient = gradient + (pull[..., None, :] @ jacobian)[..., 0, :]
            information = information + jacobian.mT @ (weight[..., None] * jacobian)
        return (
            gradient * self.chain,
            information * self.chain[..., None] * self.chain[..., None, :],
            change * self.chain,
        )

    def start(self, means: Tensor) -> Tensor:
        """Parameters at which the mixtures' prevalences give the labels' counts."""
        theta, (positives, negatives, _) = means.repeat(2, len(self.totals), 1), self.totals.T
        theta[..., PREVALENCE] = share = self.anchor.share - float(self.at_random)
        missing = (share.sigmoid() * self.images - positives).maximum(positives / 4 + 0.1)
        wanted = torch.stack(
            [
                (missing / (self.images - positives + 1)).logit(1e-9),
                ((positives + 0.5) / (negatives + 1)).log(),
            ]
        )
        rise = softplus(means[SLOPES]) @ self.basis[:, SLOPES].T
        for halving in range(12):  # Bisection for the intercepts that give those prevalences.
            got = (self.density[..., 0] * (theta[..., :1] + rise).sigmoid()).sum(2).logit()
            theta[..., INTERCEPT] += 16 / 2**halving * (wanted - got).sign()
        theta[..., TAGGING] = ((positives + 0.5) / missing).log()
        theta[..., CHECKING] = ((negatives + 0.1) / self.images).log()
        theta[..., BY_SCORE] = theta[..., CHECKING] - 1
        return theta if self.at_random else self._with_edges(theta)

    def _with_edges(self, theta: Tensor) -> Tensor:
        """Where most entries of some bins are known, start as if a class's best had been checked.

        From a start that puts those labels down to tagging, the fit would end at "none is missing".
        """
        known, images = self.counts[..., :2].sum(2), self.counts.sum(2)
        covered = known > (images + 1) / 2
        checked = (known * covered).sum(1)
        from_top = images.sum(1, keepdim=True) - images.cumsum(1) + images
        edge = self.basis[:, BY_SCORE + 1].gather(0, (from_top[:, :-1] > checked[:, None]).sum(1))
        tagged = ((self.counts[..., 0] * ~covered).sum(1) + 0.5) / (self.counts[..., 0].sum(1) + 0.5)
        edged = theta.clone()
        edged[..., TAGGING] += tagged.log()
        edged[..., BY_SCORE], edged[..., BY_SCORE + 1] = -EDGE_SLOPE * edge, EDGE_SLOPE
        return edged.where(checked[:, None] > EDGE_LABELS, theta)

    def selection(self) -> Tensor:
        """[2, C] how much the log odds of being known vary among the positives: 0 if chosen at random."""
        present = self.counts[..., 0] + self.counts[..., 2] * self.q + 1e-30
        present = present / present.sum(2, keepdim=True)
        return (present * (self.finding - (present * self.finding).sum(2, keepdim=True)) ** 2).sum(2).sqrt()
